"""What composites share: named members, their parameters and states, and masked outputs."""

from __future__ import annotations

import contextlib
import dataclasses
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, Self

import jax
from jax import Array

from funcrnn.built_in import members
from funcrnn.cell import Cell, Params, PyTree, State, Timeline, call_step, member_key
from funcrnn.display import describe
from funcrnn.layers.base import Builtin, settings
from funcrnn.layers.function import as_layer
from funcrnn.layers.sliding import zero_unless
from funcrnn.retiming import LastState, Marked, Pace, Steps


class Composite(Builtin):
    """A layer made of layers."""

    arity = 1, None
    wrap_members = True
    why_no_step: Any = "each output depends on later inputs"

    def step(self, params: Params, x: PyTree, state: State = None, *, key: Array | None = None) -> tuple[Any, Any]:
        raise TypeError(f"{self!r} has no step: {self.why_no_step}. Run it on whole sequences with `fr.unroll`.")

    @property
    def draws_noise(self) -> bool:
        return any(isinstance(member, Cell) and member.draws_noise for member in members(self))


@settings
class NamedMembers(Composite):
    """A composite of named members: a stack or a graph."""

    members: tuple[tuple[str, Any], ...]

    member_noun = "member"

    @property
    def takes_marks(self) -> bool:  # pyright: ignore[reportIncompatibleVariableOverride]
        return not isinstance(self, Cell)

    @property
    def streams(self) -> bool:
        return all(layer.streams for _, layer in self.members)

    def map_members(self, change: Callable[[Any], Any]) -> Self:
        return dataclasses.replace(self, members=tuple((name, change(layer)) for name, layer in self.members))

    def step(self, params: Params, x: PyTree, state: State = None, *, key: Array | None = None) -> tuple[Any, Any]:
        if not isinstance(self, Cell):
            return super().step(params, x)
        return self.run(lambda name, *arguments: call_step(*arguments, key=member_key(key, name)), params, x, state)

    def run(self, run_member: Callable[..., Any], params: Params, x: PyTree, state: State) -> tuple[PyTree, State]:
        """A step or a sequence, as `run_member(name, layer, params, x, state)` takes one or the other."""
        raise NotImplementedError

    @property
    def why_no_step(self) -> str:
        name, layer = next((name, layer) for name, layer in self.members if not isinstance(layer, Cell))
        return f"its {self.member_noun} {name!r}, {layer!r}, needs the whole sequence"


@settings
class Wrapper(Composite):
    """A layer around one other. It has that layer's name, parameters and state, so adding it moves no path."""

    layer: Any

    def __post_init__(self) -> None:
        self._settle(layer=as_layer(self.layer, self.constructor))

    @property
    def kind(self) -> str:
        return self.layer.kind

    def init(self, key: Array, xs: PyTree) -> Params:
        return self.layer.init(key, xs)

    def initial_state(self, params: Params, x: PyTree) -> State:
        return self.layer.initial_state(params, x)

    def check_values(self, xs: PyTree, mask: Any) -> None:
        self.layer.check_values(xs, mask)

    def paces(self, incoming: PyTree) -> PyTree:
        return self.layer.paces(incoming)

    def map_members(self, change: Callable[[Any], Any]) -> Self:
        return dataclasses.replace(self, layer=change(self.layer))


def entries(owner: Builtin, names: Collection[str], params: Params, state: State) -> dict[str, tuple[Params, State]]:
    """Each member's parameters and state. A missing entry is no parameters, or the initial state."""
    if not isinstance(params, Mapping):
        raise TypeError(
            f"A {owner.constructor}'s parameters are a dict by member, from {list(names)}; "
            f"received {describe(params)}. Pass what its `init` returned."
        )
    warn_of_unused(owner, names, params)
    state = {} if state is None else state
    if not isinstance(state, Mapping) or _unknown_entries(state, names):
        raise ValueError(
            f"A {owner.constructor}'s state is a dict by member, from {list(names)}; received {describe(state)}. "
            "Pass None to start, or the state that the last call returned."
        )
    return {name: (params.get(name, {}), state.get(name)) for name in names}


def _unknown_entries(state: Mapping[str, State], names: Collection[str]) -> list[str]:
    """An encoder may end in `last`, and hand its state to a decoder that has none."""
    return [name for name, part in state.items() if name not in names and not isinstance(part, LastState)]


def warn_of_unused(owner: Builtin, names: Collection[str], params: Params) -> None:
    if unused := [name for name, tree in params.items() if name not in names and jax.tree.leaves(tree)]:
        warnings.warn(
            f"The parameters have {unused}, which this {owner.constructor} does not use: its members are "
            f"{list(names)}. Is it the model that they were made for? If so, leave those entries out.",
            stacklevel=1,
        )


def present(by_name: Mapping[str, PyTree]) -> dict[str, PyTree]:
    """Leaves out the members that have no arrays."""
    return {name: tree for name, tree in by_name.items() if jax.tree.leaves(tree)}


@contextlib.contextmanager
def blaming(where: str) -> Iterator[None]:
    """Adds the member's name to an error that it raises."""
    try:
        yield
    except Exception as error:
        error.add_note(f"In {where}.")
        raise


def masked(timeline: Timeline | Steps, ys: PyTree) -> PyTree:
    """`ys` with zeros at the steps that do not count. A marked sequence has them already."""
    mask = timeline.mask
    if mask is None:
        return ys
    return jax.tree.map(lambda y: y if isinstance(y, Marked) else zero_unless(mask, y), ys)


def check_one_pace(where: str, paces: frozenset[Pace]) -> None:
    """Sequences are joined step for step. In a stream, that needs each pair of steps to be complete at once."""
    if len(paces) > 1:
        each = " and ".join(f"every {stride} inputs from number {delay + 1}" for delay, stride in sorted(paces))
        raise ValueError(
            f"{where} cannot stream: it joins sequences whose steps come at different times, {each}. "
            "Give the branches windows of one span and stride, or run the whole sequence in one call."
        )


def member_noise(key: Array, name: str, cell: Any, params: Params, x: PyTree, state: State) -> tuple[Cell, Params]:
    return cell.draw_noise(member_key(key, name), params, x, cell.initial_state(params, x) if state is None else state)
