"""The loop, `(constants, carry, xs) -> (carry, ys, sums)`, and the `vmap`s around it."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple, TypeVar

import jax

from funcrnn.engine.graph import jaxprs
from funcrnn.engine.graph.avals import allowing_wide_types, reshaped
from funcrnn.engine.graph.nodes import StepGraph, Var
from funcrnn.engine.graph.reach import reachable
from funcrnn.values import ceil_div

Item = TypeVar("Item")
FlatFunction = Callable[..., Sequence[Any]]
SNAPSHOT_INTERVAL = 16
_LONG_ROW = 256
_WIDE_TYPES = frozenset({"int64", "uint64", "float64", "complex128"})


class Mapped(NamedTuple):
    """One `vmap` around a loop. Mapped operands, and all results but shared sums, have its axis first."""

    size: int
    operands: tuple[bool, ...]
    shares_sums: bool = False

    @property
    def axes(self) -> tuple[int | None, ...]:
        """The operands' axes, as `jax.vmap` takes them."""
        return tuple(0 if on else None for on in self.operands)


class Repeated(NamedTuple):
    """A bounded `while`: one step of it, and all of it in a slower form that JAX itself can differentiate."""

    step: StepGraph
    as_scans: FlatFunction


@dataclasses.dataclass(frozen=True, eq=False)
class Loop:
    """A step and how to run it.

    Attributes:
        body: one step. Its sums are added up over all steps.
        constants, carries: how many of each the body takes.
        x_axes, y_axes: where the time axis is in each stacked input and output.
        has_rows: whether it is a cell's, whose carry and ys all start with the `rows`. Otherwise those are a guess.
        active: the input that says which rows count at a step. Elsewhere the body holds the carry, and whatever it
            outputs or adds to a sum is zero or goes unused, and no row meets another. So a backend may skip the work.
        maps: the `vmap`s around the loop, outermost first.
        reverse_mode: the body again, for `jax.vjp`, which gives the backward loop. None for a loop that is itself part
            of a derivative: its own derivatives are those of the scan.
        residuals: how many of the ys, from the last, only a backward loop reads.
        stored: the inputs that are such residuals. The two loops may lay them out as they like.
        snapshots: how many of the ys, from the last, are kept at one step in `SNAPSHOT_INTERVAL`, in running order.
        replayed: how many of the carries, from the last, are large states of the forward loop. They run the opposite
            way, from their snapshots, which are their operands. Their results are zeros.
        repeated: for a loop whose one step is a bounded `while`, what transformations need to know of that.
        is_run_again: whether a gradient runs its steps, or those of a loop inside it, again from a checkpoint.
    """

    body: StepGraph
    constants: int
    carries: int
    x_axes: tuple[int, ...]
    y_axes: tuple[int, ...]
    rows: int
    steps: int
    reverse: bool
    backend: str
    active: int | None = None
    maps: tuple[Mapped, ...] = ()
    reverse_mode: FlatFunction | None = None
    residuals: int = 0
    stored: tuple[int, ...] = ()
    snapshots: int = 0
    replayed: int = 0
    has_rows: bool = False
    repeated: Repeated | None = None
    is_run_again: bool = False

    def __repr__(self) -> str:
        return f"Loop({self.steps} steps of {len(self.body.nodes)} operations, reverse={self.reverse})"

    def split_operands(self, items: Sequence[Item]) -> list[list[Item]]:
        """Constants, carry, xs."""
        return split(items, self.constants, self.carries)

    def split_results(self, items: Sequence[Item]) -> list[list[Item]]:
        """Carry, ys, sums."""
        return split(items, self.carries, len(self.y_axes))

    @property
    def carry(self) -> list[Var]:
        return self.split_operands(self.body.inputs)[1]

    @property
    def xs(self) -> list[Var]:
        return self.split_operands(self.body.inputs)[2]

    @property
    def next_carry(self) -> list[Var]:
        return self.split_results(self.body.outputs)[0]

    @property
    def ys(self) -> list[Var]:
        return self.split_results(self.body.outputs)[1]

    @property
    def sums(self) -> list[Var]:
        return self.split_results(self.body.outputs)[2]

    @property
    def is_hand_written(self) -> bool:
        """Whether its backward pass is one of its own, rather than JAX's derivative of the body."""
        return self.reverse_mode not in (None, self.body)

    @property
    def has_inner_loop(self) -> bool:
        return any(node.name in ("while", "scan") for node in jaxprs.with_inner_nodes(self.body.nodes))

    @functools.cached_property
    def carried(self) -> set[Var]:
        """The values that depend on the carry, or on an effect, which must happen at each step in turn too."""
        return self.body.downstream([*self.carry, *(v for n in self.body.nodes if n.effects for v in n.outputs)])

    @functools.cached_property
    def varying(self) -> set[Var]:
        """The values that change from step to step."""
        return self.carried | self.body.downstream(self.xs)

    def usual_time_axis(self, var: Var) -> int:
        """Where a value is stacked over the steps. With no carry it keeps the caller's layout, to spare transposes."""
        return 0 if self.carries else min(max((*self.x_axes, 0)), len(var.shape))

    def time_axis_for(self, var: Var) -> int:
        """Where generated code stacks a value over the steps.

        Long rows stay ahead of the steps if they are so in the xs, which spares transposing them. Short ones go after,
        since a task takes many at each step.
        """
        rows = (self.rows,)
        are_ahead = any(x.shape[:axis] == rows for x, axis in zip(self.xs, self.x_axes, strict=True))
        are_long = sum(part.aval.size for part in self.carry) >= _LONG_ROW * self.rows
        return int(are_ahead and are_long and var.shape[:1] == rows)

    def keeping_types(self) -> contextlib.AbstractContextManager[Any]:
        """For work on a step that was traced under a `jax.enable_x64` which has ended since."""
        return allowing_wide_types(self._has_wide_types)

    @functools.cached_property
    def _has_wide_types(self) -> bool:
        nodes = jaxprs.with_inner_nodes(self.body.nodes)
        values = (*self.body.inputs, *self.body.outputs, *(v for node in nodes for v in (*node.inputs, *node.outputs)))
        return any(getattr(getattr(var.aval, "dtype", None), "name", None) in _WIDE_TYPES for var in values)

    def reached(self, starts: Iterable[Var], passes: Callable[[Var], bool] = lambda _: True) -> list[bool]:
        """The operands that the starts reach at some step, by way of the values that `passes` accepts."""
        pairs = list(zip(self.carry, self.next_carry, strict=True))

        def onward(var: Var) -> Iterable[Var]:
            made = (v for node in self.body.readers.get(var, ()) for v in node.outputs)
            return filter(passes, (*made, *(old for old, new in pairs if new is var)))

        found = reachable(filter(passes, starts), onward)
        return [var in found for var in self.body.inputs]

    def opened(self) -> Loop:
        """The loop with every call in its body inlined, once no more derivatives will be taken."""
        return dataclasses.replace(self, body=jaxprs.opened(self.body), reverse_mode=None)

    def result_avals(self) -> list[Any]:
        carry, ys, sums = self.carry, self.ys, self.sums
        sizes = [level.size for level in self.maps]
        own_sums = [level.size for level in self.maps if not level.shares_sums]
        chunks = ceil_div(self.steps, SNAPSHOT_INTERVAL)
        lengths = [self.steps] * (len(ys) - self.snapshots) + [chunks] * self.snapshots
        shapes = [(*y.shape[:a], length, *y.shape[a:]) for y, a, length in zip(ys, self.y_axes, lengths, strict=True)]
        avals = [
            *(reshaped(var.aval, (*sizes, *var.shape)) for var in carry),
            *(reshaped(var.aval, (*sizes, *shape)) for var, shape in zip(ys, shapes, strict=True)),
            *(reshaped(var.aval, (*own_sums, *var.shape)) for var in sums),
        ]
        if self.has_rows:  # A cell's state is fed back in, and must not drift between weak and strong.
            return avals
        return [aval.update(weak_type=var.aval.weak_type) for aval, var in zip(avals, self.body.outputs, strict=True)]

    @functools.cached_property
    def fingerprint(self) -> Hashable:
        functions = "body", "reverse_mode", "repeated"
        names = [field.name for field in dataclasses.fields(self) if field.name not in functions]
        return jaxprs.fingerprint(self.body), *(getattr(self, name) for name in names)


def split(items: Sequence[Item], *sizes: int) -> list[list[Item]]:
    """Consecutive groups of these sizes, and then the rest."""
    rest = iter(items)
    return [*([next(rest) for _ in range(size)] for size in sizes), list(rest)]


def pick(items: Iterable[Item], chosen: Iterable[bool]) -> list[Item]:
    return [item for item, keep in zip(items, chosen, strict=True) if keep]


def merge(chosen: Sequence[bool], these: Iterable[Item], others: Iterable[Item]) -> list[Item]:
    """The opposite of `pick`: `others`, with `these` in the chosen places."""
    rest = iter(these)
    return [next(rest) if on else other for other, on in zip(others, chosen, strict=True)]


def under_maps(loop: Loop, run: FlatFunction) -> FlatFunction:
    """`run`, which knows nothing of `loop.maps`, inside all of them."""
    for level in reversed(loop.maps):
        run = _under_map(loop, level, run)
    return run


def _under_map(loop: Loop, level: Mapped, run: FlatFunction) -> FlatFunction:
    def mapped(*operands: Any) -> list[Any]:
        # The carry is always mapped, so that whatever runs the steps sees each of the maps in turn.
        constants, carry, xs = loop.split_operands(operands)
        on_constants, on_carry, on_xs = loop.split_operands(level.operands)
        carry = [a if on else jax.lax.broadcast(a, (level.size,)) for a, on in zip(carry, on_carry, strict=True)]
        axes = [0 if on else None for on in (*on_constants, *[True] * len(carry), *on_xs)]
        carry, ys, sums = loop.split_results(jax.vmap(run, axes, axis_size=level.size)(*constants, *carry, *xs))
        return [*carry, *ys, *(total.sum(0) if level.shares_sums else total for total in sums)]

    return mapped
