"""Reads and writes at places that are computed. As in XLA, a read is moved into range, and a write there is dropped."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from funcrnn.engine.graph.nodes import GraphNode
from funcrnn.engine.lower.builder import Builder, place_in
from funcrnn.engine.lower.tensor import Indices, Tensor, apply, cast, constant, mapped
from funcrnn.engine.lower.types import NARROW_FLOATS
from funcrnn.engine.program import tensors as ir

MODES = ("CLIP", "FILL_OR_DROP", "PROMISE_IN_BOUNDS")
_SCATTERS = {"scatter": None, **{f"scatter-{name}": name for name in ("add", "sub", "mul", "min", "max")}}
_SCATTERS |= {f"scatter_{name}": name for name in ("add", "sub", "mul", "min", "max")}
WRITES = (*_SCATTERS, "dynamic_update_slice")


def _start(value: ir.Expression, last: int, fold: bool = True) -> tuple[ir.Index, ir.Expression]:
    """`value` moved to between 0 and `last`, and whether it was there already."""
    clamped = _within(value, last)
    if fold and isinstance(value, ir.Number):
        return ir.Index(min(max(int(value.value), 0), last)), constant(0 <= value.value <= last, ir.BOOL)
    return ir.Index.of(cast(clamped, ir.INT32)), apply("eq", clamped, value)


def _within(value: ir.Expression, last: int) -> ir.Expression:
    return apply("min", apply("max", value, 0), min(last, np.iinfo(value.dtype).max))


def _clamped(value: ir.Expression, last: int) -> ir.Expression:
    return cast(_within(value, last), ir.INT32)


def _starts(b: Builder, a: Tensor, shape: Sequence[int], starts: Sequence[Tensor]) -> list[ir.Index]:
    triples = zip(starts, a.shape, shape, strict=True)
    return [_start(b.detached(s).at([]), size - own)[0] if own < size else ir.Index() for s, size, own in triples]


def _dynamic_slice(b: Builder, node: GraphNode, a: Tensor, *starts: Tensor) -> Tensor:
    shape = node.outputs[0].shape
    return b.copy(a.window(_starts(b, a, shape, starts), shape))


def _dynamic_update_slice(b: Builder, _: GraphNode, a: Tensor, update: Tensor, *starts: Tensor) -> Tensor:
    corner, update = _starts(b, a, update.shape, starts), b.copy(update)
    return b.updated(a, update.size, lambda target: b.write(update, target.window(corner, update.shape)))


class _Windows:
    """What a gather and a scatter share: from a point of the windows to a place in the operand."""

    def __init__(self, numbers: Any, shape: Sequence[int], sizes: Sequence[int], indices: Tensor, fold: bool) -> None:
        self._window_axes, dropped, self._indexed, self._batch, self._batch_of_indices = numbers
        self._kept = [axis for axis in range(len(shape)) if axis not in (*dropped, *self._batch)]
        self._room = [size - own for size, own in zip(shape, sizes, strict=True)]
        self._indices, self._fold = indices, fold

    def stored_starts(self, b: Builder) -> list[Tensor]:
        """For each indexed axis, where the windows start once they are moved into range."""
        columns = [self._indices.row(ir.Index(i), len(self._indices.shape) - 1) for i in range(len(self._indexed))]
        clamps = [functools.partial(_clamped, last=self._room[axis]) for axis in self._indexed]
        return [b.copy(mapped(clamp, ir.INT32, column)) for clamp, column in zip(clamps, columns, strict=True)]

    def place(self, at: Indices, starts: Sequence[Tensor] = ()) -> tuple[list[ir.Index], ir.Expression]:
        """The place, and whether its whole window is in range."""
        which = [index for axis, index in enumerate(at) if axis not in self._window_axes]
        place, inside = [ir.Index()] * len(self._room), constant(True, ir.BOOL)
        for axis, own in zip(self._kept, self._window_axes, strict=True):
            place[axis] = at[own]
        for axis, own in zip(self._batch, self._batch_of_indices, strict=True):
            place[axis] = which[own]
        for i, axis in enumerate(self._indexed):
            start, fits = _start(self._indices.at([*which, ir.Index(i)]), self._room[axis], self._fold)
            start = ir.Index.of(starts[i].at(which)) if starts else start
            place[axis], inside = place[axis].plus(start), apply("and", inside, fits)
        return place, inside


def _gather(b: Builder, node: GraphNode, a: Tensor, indices: Tensor) -> Tensor:
    p, a = node.params, b.stored(a)
    windows = _Windows(p["dimension_numbers"], a.shape, p["slice_sizes"], b.stored(indices), fold=True)

    def element(at: Indices) -> ir.Expression:
        place, inside = windows.place(at)
        if p["mode"].name != "FILL_OR_DROP":
            return a.at(place)
        fill = constant(p["fill_value"], node.outputs[0].dtype).value  # which may have 16 bits
        return apply("select", inside, constant(fill, a.dtype), a.at(place))

    return b.copy(Tensor(node.outputs[0].shape, a.dtype, element))


def _scatter(combine: str | None, b: Builder, node: GraphNode, a: Tensor, indices: Tensor, updates: Tensor) -> Tensor:
    numbers = window_axes, dropped, _, batch, batch_of_indices = node.params["dimension_numbers"]
    own = (updates.shape[axis] for axis in window_axes)
    sizes = [1 if axis in (*dropped, *batch) else next(own) for axis in range(len(a.shape))]
    # Windows that may meet must be written in order, which a program promises only for a computed index.
    single = math.prod(size for i, size in enumerate(indices.shape[:-1]) if i not in batch_of_indices) == 1
    windows = _Windows(numbers, a.shape, sizes, b.detached(indices), fold=single)
    drops, starts, dtype = node.params["mode"].name != "CLIP", [], node.outputs[0].dtype
    if combine and not single:
        # The writes are made one by one, so all else is done before them, in vectors.
        updates = _neutral_outside(combine, windows, b.readable(updates)) if drops else updates
        drops, starts = False, windows.stored_starts(b)
    updates = b.copy(updates)

    def element(target: Tensor, at: Indices) -> ir.Load:
        place = windows.place(at, starts)[0]
        return place_in(target, place if single else _in_order(place))

    def write(target: Tensor, at: Indices) -> ir.Store:
        old = element(target, at)
        new = apply(combine, old, updates.at(at)) if combine else updates.at(at)
        return ir.Store(old, apply("select", windows.place(at)[1], old, new) if drops else new)

    def narrow(target: Tensor, at: Indices) -> ir.Store:
        old = element(target, at)
        return ir.Store(old, apply(f"round_{dtype.name}", old))

    def update(target: Tensor) -> None:
        b.nest(updates.shape, functools.partial(write, target))
        if combine and dtype in NARROW_FLOATS:
            b.nest(updates.shape, functools.partial(narrow, target))

    return b.updated(a, updates.size, update)


def _neutral_outside(combine: str, windows: _Windows, updates: Tensor) -> Tensor:
    """The updates, with those that are to be dropped replaced by a number that changes nothing."""
    nothing = {"add": -0.0, "sub": 0.0}.get(combine, ir.identity_of(combine, updates.dtype))
    return Tensor(
        updates.shape, updates.dtype, lambda at: apply("select", windows.place(at)[1], nothing, updates.at(at))
    )


def _in_order(place: list[ir.Index]) -> list[ir.Index]:
    if any(index.computed for index in place):
        return place
    return [place[0].plus(ir.Index.of(constant(0, ir.INT32))), *place[1:]]


RULES: dict[str, Callable[..., Any]] = {
    **{name: functools.partial(_scatter, combine) for name, combine in _SCATTERS.items()},
    "gather": _gather,
    "dynamic_slice": _dynamic_slice,
    "dynamic_update_slice": _dynamic_update_slice,
}
