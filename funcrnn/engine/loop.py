"""The loop, `(constants, carry, xs) -> (carry, ys, sums)`, and its meaning: `lax.scan`."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp

from funcrnn.engine.graph import Graph, reshaped, zeros

Item = TypeVar("Item")
FlatFunction = Callable[..., Sequence[Any]]


class Mapped(NamedTuple):
    """One `vmap` around a loop. Mapped operands, and all results but shared sums, have its axis first."""

    size: int
    operands: tuple[bool, ...]
    shares_sums: bool = False


@dataclasses.dataclass(frozen=True, eq=False)
class Loop:
    """A step and how to run it.

    Attributes:
        body: one step. Its sums are added up over all steps.
        constants, carries: how many of each the body takes.
        x_axes, y_axes: where the time axis is in each stacked input and output.
        active: the input that says which rows count at a step. Elsewhere the body holds the carry, and whatever it
            outputs or adds to a sum is zero or goes unused, so a backend may skip the work.
        unwritten: inputs that an earlier loop may have left as zeros where it skipped.
        maps: the `vmap`s around the loop, outermost first.
        reverse_mode: the body again, for `jax.vjp`, which gives the backward loop. None for a loop that is itself part
            of a derivative: its own derivatives are those of the scan.
    """

    body: Graph
    constants: int
    carries: int
    x_axes: tuple[int, ...]
    y_axes: tuple[int, ...]
    rows: int
    steps: int
    reverse: bool
    backend: str
    active: int | None = None
    unwritten: tuple[int, ...] = ()
    maps: tuple[Mapped, ...] = ()
    reverse_mode: FlatFunction | None = None

    def __repr__(self) -> str:
        return f"Loop({self.steps} steps of {len(self.body.nodes)} operations, reverse={self.reverse})"

    def split_operands(self, items: Sequence[Item]) -> list[list[Item]]:
        """Constants, carry, xs."""
        return split(items, self.constants, self.carries)

    def split_results(self, items: Sequence[Item]) -> list[list[Item]]:
        """Carry, ys, sums."""
        return split(items, self.carries, len(self.y_axes))

    def result_avals(self) -> list[Any]:
        _, carry, _ = self.split_operands(self.body.inputs)
        _, ys, sums = self.split_results(self.body.outputs)
        sizes = [level.size for level in self.maps]
        own_sums = [level.size for level in self.maps if not level.shares_sums]
        shapes = [(*y.shape[:axis], self.steps, *y.shape[axis:]) for y, axis in zip(ys, self.y_axes, strict=True)]
        return [
            *(reshaped(var.aval, (*sizes, *var.shape)) for var in carry),
            *(reshaped(var.aval, (*sizes, *shape)) for var, shape in zip(ys, shapes, strict=True)),
            *(reshaped(var.aval, (*own_sums, *var.shape)) for var in sums),
        ]

    def keeping(self, used: Sequence[bool]) -> Loop:
        """The loop without the ys and sums that are not used."""
        function = self.reverse_mode
        body = self.body.between(self.body.inputs, pick(self.body.outputs, used), effects=True)
        pruned = function and (lambda *operands: pick(function(*operands), used))
        return dataclasses.replace(
            self,
            body=body,
            y_axes=tuple(pick(self.y_axes, self.split_results(used)[1])),
            reverse_mode=body if function is self.body else pruned,
        )

    def fingerprint(self) -> Hashable:
        names = [field.name for field in dataclasses.fields(self) if field.name not in ("body", "reverse_mode")]
        return self.body.fingerprint(), *(getattr(self, name) for name in names)


def split(items: Sequence[Item], *sizes: int) -> list[list[Item]]:
    """Consecutive groups of these sizes, and then the rest."""
    rest = iter(items)
    return [*([next(rest) for _ in range(size)] for size in sizes), list(rest)]


def pick(items: Iterable[Item], chosen: Iterable[bool]) -> list[Item]:
    return [item for item, keep in zip(items, chosen, strict=True) if keep]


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


def scan(loop: Loop, *operands: Any) -> list[Any]:
    """The loop as it stands, on `lax.scan`."""
    constants, carry, xs = loop.split_operands(operands)
    terms = loop.split_results(loop.body.outputs)[2]

    def step(carried: Any, x: Any) -> Any:
        carry, ys, sums = loop.split_results(loop.body(*constants, *carried[0], *x))
        return (carry, [total + term.astype(total.dtype) for total, term in zip(carried[1], sums, strict=True)]), ys

    totals = [zeros(term.aval).astype(accumulator_dtype(term.dtype)) for term in terms]
    xs = [jnp.moveaxis(x, axis, 0) for x, axis in zip(xs, loop.x_axes, strict=True)]
    (carry, totals), ys = jax.lax.scan(step, (carry, totals), xs, length=loop.steps, reverse=loop.reverse)
    ys = [jnp.moveaxis(y, 0, axis) for y, axis in zip(ys, loop.y_axes, strict=True)]
    return [*carry, *ys, *(total.astype(term.dtype) for total, term in zip(totals, terms, strict=True))]


def accumulator_dtype(dtype: Any) -> Any:
    return jnp.dtype(jnp.float32) if jnp.dtype(dtype).itemsize < 4 else dtype


def with_unwritten_filled(loop: Loop, run: FlatFunction) -> FlatFunction:
    """`run`, for a backend that computes on skipped rows too: a zero there could turn into NaN, and 0 · NaN is NaN."""

    def filled(*operands: Any) -> Sequence[Any]:
        constants, carry, xs = loop.split_operands(operands)
        if loop.active is not None:
            active = jnp.moveaxis(xs[loop.active], loop.x_axes[loop.active], 0)
            for i in loop.unwritten:
                # With one row, a residual need not have a row axis.
                xs[i] = fill_inactive(xs[i], active[:, 0] if loop.rows == 1 else active)
        return run(*constants, *carry, *xs)

    return filled


def fill_inactive(array: jax.Array, active: jax.Array) -> jax.Array:
    """`array`, with a gradient-free copy of its first active entry wherever `active`, on its leading axes, is false."""
    if not isinstance(active.size, int) or active.size:
        first = jnp.unravel_index(jnp.argmax(active), active.shape)
        sample = jax.lax.stop_gradient(array)[first]
        if jnp.issubdtype(array.dtype, jnp.inexact):
            sample = jnp.where(active.any() & jnp.isfinite(sample), sample, jnp.ones_like(sample))
        elif jnp.issubdtype(array.dtype, jnp.integer):
            sample = jnp.where(active.any(), sample, jnp.zeros_like(sample))
        where = jnp.expand_dims(active, range(active.ndim, array.ndim))
        return jnp.where(where, array, jnp.expand_dims(sample, range(active.ndim)))
    return array
