"""Puts the factors and the target of a product where a kernel can take them."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from funcrnn.engine.passes import cost
from funcrnn.engine.passes.plan import Tiling
from funcrnn.engine.passes.products import axes_of, strides_of
from funcrnn.engine.program import tensors as ir
from funcrnn.values import round_up

Point = dict[ir.Axis, int]


class Operand(NamedTuple):
    """A factor or a target in a temporary, with its rows evenly spaced."""

    place: ir.Load
    last_row: ir.Axis | None

    def settings(self, block: Point) -> tuple[int, int]:
        """The offset of its first row, and the stride, in bytes."""
        return offset_at(strides_of(self.place), block) * self.place.dtype.itemsize, self.bytes_along(self.last_row)

    def bytes_along(self, axis: ir.Axis | None) -> int:
        return dict(strides_of(self.place).terms).get(axis, 0) * self.place.dtype.itemsize


def offset_at(place: ir.Index, block: Point) -> int:
    return place.offset + sum(factor * block.get(axis, 0) for axis, factor in place.terms)


def points_in(axes: Sequence[ir.Axis]) -> Iterator[Point]:
    for point in itertools.product(*(range(axis.extent or 1) for axis in axes)):
        yield dict(zip(axes, point, strict=True))


def with_spaced_rows(tiling: Tiling, values: Iterable[ir.Expression]) -> Tiling:
    """Widens the temporaries that these values are, since kernels will read or write them."""
    program = tiling.program
    kept = {*program.operands, *program.results, *(b for call in ir.calls_of(program.body) for b in call.buffers)}
    buffers = {value.buffer for value in values if isinstance(value, ir.Load)} - kept
    return tiling.with_body(ir.renamed(program.body, {old: _spaced(old.shape, old) for old in buffers}))


def _spaced(shape: Sequence[int], like: ir.Buffer | ir.Expression) -> ir.Buffer:
    """Its rows are whole cache lines, and no large power of two, which would put them in one set of the cache."""
    line = cost.LINE // like.dtype.itemsize
    if len(shape) < 2 or shape[-1] < line:
        return ir.Buffer(tuple(shape), like.dtype)
    width = round_up(shape[-1], line)
    return ir.Buffer((*shape[:-1], width + line * (width % (16 * line) == 0)), like.dtype)


class OperandMaker:
    """Makes the operands of one task's calls.

    Attributes:
        row_axes: the tiling's, and those of the nests that are made here.
    """

    def __init__(self, tiling: Tiling) -> None:
        self._outside = {*tiling.program.operands, *tiling.program.results}
        self.row_axes = set(tiling.row_axes)

    def factor(
        self,
        value: ir.Expression,
        rows: Sequence[ir.Axis],
        blocks: Sequence[ir.Axis],
        along: ir.Axis,
        may_be_transposed: bool = False,
    ) -> tuple[Operand, list[ir.Nest]]:
        """The value as an operand whose numbers lie side by side `along` an axis, and the nest that stores it, if any.

        If it `may_be_transposed`, its rows may lie side by side instead.
        """
        own_blocks = [axis for axis in blocks if axis in axes_of(value)]
        last_row = rows[-1] if rows else None
        axes = [*rows, *own_blocks, along]
        if may_be_transposed and last_row and _runs_along(value, last_row):
            axes = [along, *own_blocks, *rows]
        if self._is_usable(value, rows, axes) and isinstance(value, ir.Load):
            return Operand(value, last_row), []
        place = _temporary(axes, value)
        return Operand(place, last_row), [self._nest(axes, place, value)]

    def target(
        self, wanted: ir.Load, rows: Sequence[ir.Axis], blocks: Sequence[ir.Axis], column: ir.Axis
    ) -> tuple[Operand, list[ir.Nest]]:
        """Where a kernel is to write, and the nest that takes the result from there, if any."""
        axes, last_row = [*rows, *blocks, column], rows[-1] if rows else None
        if self._is_usable(wanted, rows, axes):
            return Operand(wanted, last_row), []
        place = _temporary(axes, wanted)
        return Operand(place, last_row), [self._nest(axes, wanted, place)]

    def _nest(self, axes: Sequence[ir.Axis], target: ir.Load, value: ir.Expression) -> ir.Nest:
        own = {axis: ir.Axis(axis.extent) for axis in axes}
        self.row_axes.update(new for old, new in own.items() if old in self.row_axes)
        store = ir.rewritten(ir.Store(target, value), {old: ir.Index.of(new) for old, new in own.items()})
        return ir.Nest(tuple(own.values()), (store,))

    def _is_usable(self, value: ir.Expression, rows: Sequence[ir.Axis], axes: Sequence[ir.Axis]) -> bool:
        """Whether a kernel can take it where it is. Its numbers run along the last of the `axes`."""
        if not isinstance(value, ir.Load) or value.buffer in self._outside:
            return False
        strides = dict(strides_of(value).terms)
        if strides.keys() != set(axes) or strides[axes[-1]] != 1:
            return False
        return all(strides[outer] == strides[inner] * (inner.extent or 1) for outer, inner in itertools.pairwise(rows))


def _temporary(axes: Sequence[ir.Axis], like: ir.Expression) -> ir.Load:
    return ir.Load(_spaced([axis.extent or 1 for axis in axes], like), tuple(map(ir.Index.of, axes)))


def _runs_along(value: ir.Expression, axis: ir.Axis) -> bool:
    return isinstance(value, ir.Load) and (axis, 1) in value.indices[-1].terms
