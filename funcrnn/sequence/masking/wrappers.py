"""Masks, resets and per-step states, each a wrapper from a step to a step, so alike for every cell and backend."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from funcrnn.cell import Cell, FunctionCell, Layer, Params, PyTree, State, call_step
from funcrnn.sequence.masking import padding
from funcrnn.sequence.masking.guards import guarded
from funcrnn.values import by_row


class StepInputs(NamedTuple):
    """One step's share of everything that runs along time. All but `x` may be None."""

    x: PyTree
    mask: Any = None
    reset: Any = None
    probe: Any = None
    key: Any = None


class StepConstants(NamedTuple):
    """What is the same at every step. Under a mask, `x` and `state` are those of a valid step, if `any_valid`."""

    params: Params
    key: Any
    x: PyTree = None
    state: State = None
    any_valid: Any = None


Step = Callable[[StepConstants, StepInputs, State], tuple[PyTree, State]]


def plain(cell: Cell) -> Step:
    return lambda fixed, now, state: jax.tree.map(jnp.asarray, call_step(cell, fixed.params, now.x, state, now.key))


def also_giving(step: Step, values: Any) -> Step:
    """Pairs the output with `values` of the leaves of the input and the state."""

    def giving_step(fixed: StepConstants, now: StepInputs, state: State) -> tuple[PyTree, State]:
        y, new = step(fixed, now, state)
        return (y, values(*jax.lax.stop_gradient(jax.tree.leaves((now.x, state))))), new

    return giving_step


def masked(step: Step, mixing: padding.Mixing, *, handwritten: bool) -> Step:
    """Holds the state, and outputs zeros, in the rows whose mask is false."""

    def masked_step(fixed: StepConstants, now: StepInputs, state: State) -> tuple[PyTree, State]:
        def run(x: PyTree, state: State) -> tuple[PyTree, State]:
            return step(fixed, now._replace(x=x), state)

        running = padding.state_to_run(state, now.mask, fixed.state, mixing)
        y, new = guarded(run, now.x, running, now.mask, fixed.any_valid, exact=not handwritten)
        return by_row(now.mask, y, jax.tree.map(jnp.zeros_like, y)), by_row(now.mask, new, state)

    return masked_step


def probed(step: Step) -> Step:
    """Adds a probe of zeros to the state that leaves the step. Its gradient is what later steps send to that state."""

    def probed_step(fixed: StepConstants, now: StepInputs, state: State) -> tuple[PyTree, State]:
        y, state = step(fixed, now, state)
        return y, add_probe(state, now.probe)

    return probed_step


def add_probe(state: State, probe: State) -> State:
    return jax.tree.map(lambda leaf, zeros: leaf if zeros is None else leaf + zeros, state, probe)


def resetting(step: Step, cell: Cell, reverse: bool) -> Step:
    """Replaces the state that crosses the boundary between this step and the one before it in time."""

    def resetting_step(fixed: StepConstants, now: StepInputs, state: State) -> tuple[PyTree, State]:
        def reset(state: State) -> State:
            return by_row(now.reset, or_zeros(cell.initial_state(fixed.params, now.x), state), state)

        y, state = step(fixed, now, state if reverse else reset(state))
        return y, reset(state) if reverse else state

    return resetting_step


def or_zeros(initial: State, like: State) -> State:
    """The initial state, typed like the running one, with zeros for the bare functions, which have none."""
    if initial is None:
        return jax.tree.map(jnp.zeros_like, like)
    if isinstance(initial, dict) and isinstance(like, dict):
        return {name: or_zeros(initial.get(name), part) for name, part in like.items()}
    leaves, structure = jax.tree.flatten(like)
    pairs = zip(jax.tree.leaves(initial), leaves, strict=True)
    return structure.unflatten(jnp.broadcast_to(jnp.asarray(a).astype(b.dtype), b.shape) for a, b in pairs)


def with_states(cell: Cell | Callable[..., Any]) -> Cell:
    """A cell whose output is `(y, state)`, so that `unroll` returns every step's state, differentiably.

    It has the parameters and the state of `cell`. Like every output, the states are zero at masked steps.

    >>> import funcrnn as fr, jax, jax.numpy as jnp
    >>> cell, xs = fr.lstm(4), jnp.ones((2, 5, 3))
    >>> (ys, states), last = fr.unroll(fr.with_states(cell), cell.init(jax.random.key(0), xs), xs)
    >>> states.c.shape
    (2, 5, 4)
    """
    if not isinstance(cell, Cell) and (isinstance(cell, Layer) or not callable(cell)):
        raise TypeError(
            f"with_states takes a cell or a step function; received {cell!r}, which has no step. "
            "Wrap its members instead, as in bidirectional(with_states(cell))."
        )
    return WithStates(cell if isinstance(cell, Cell) else FunctionCell(cell))


@dataclasses.dataclass(frozen=True, repr=False)
class WithStates(Cell):
    cell: Cell

    wrap_members = True  # so that under zoneout the states shown are those carried

    def __repr__(self) -> str:
        return f"with_states({self.cell!r})"

    @property
    def kind(self) -> str:
        return self.cell.kind

    def init(self, key: jax.Array, xs: PyTree) -> Params:
        return self.cell.init(key, xs)

    def initial_state(self, params: Params, x: PyTree) -> State:
        return self.cell.initial_state(params, x)

    def step(self, params: Params, x: PyTree, state: State = None, *, key: jax.Array | None = None) -> tuple[Any, Any]:
        y, state = call_step(self.cell, params, x, state, key)
        return (y, state), state

    def draw_noise(self, key: jax.Array, params: Params, x: PyTree, state: State) -> tuple[Cell, Params]:
        cell, params = self.cell.draw_noise(key, params, x, state)
        return WithStates(cell), params

    def map_members(self, change: Callable[[Any], Any]) -> WithStates:
        return WithStates(change(self.cell))

    def check_values(self, xs: PyTree, mask: Any) -> None:
        self.cell.check_values(xs, mask)
