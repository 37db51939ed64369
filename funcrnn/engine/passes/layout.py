"""Where the elements of each buffer lie in memory."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from typing import NamedTuple

from funcrnn.engine.passes.plan import Tiling, fixed_operands, last_dimension
from funcrnn.engine.passes.products import points_of
from funcrnn.engine.passes.schedule import NestSchedule
from funcrnn.engine.program import tensors as ir
from funcrnn.values import round_up

_SMALL = 8 << 10  # A matrix of so many bytes stays in the first cache in any order.
_HUGE = 4 << 20  # One of more comes from memory. If a step reads it only once, no order is quicker than its own.
_FEWEST_VECTORS_ALIGNED = 3  # In a row. Shorter ones are mostly their two ends.


class BufferLayout(NamedTuple):
    """Attributes:
    order: the dimensions, from the outermost.
    width: the innermost is padded to a multiple of this.
    panels: the innermost is instead cut into strips of `width`, each of which holds all other dimensions.
    lead: the elements that are left free before the first.
    """

    order: tuple[int, ...]
    width: int = 1
    panels: bool = False
    lead: int = 0

    def elements(self, buffer: ir.Buffer) -> int:
        *outer, inner = [buffer.shape[i] for i in self.order] or [1]
        return self.lead + math.prod(outer) * round_up(inner, self.width)

    def address(self, buffer: ir.Buffer, indices: Sequence[ir.Index]) -> ir.Index:
        """Where a size is the number of steps, a term becomes a pair `(STEPS, term)`: their product."""
        return self.distance(buffer, indices).plus(self.lead)

    def distance(self, buffer: ir.Buffer, indices: Sequence[ir.Index]) -> ir.Index:
        """From the first element."""
        total, strip = ir.Index(), ir.Index()
        for i in self.order:
            size, index = buffer.shape[i], indices[i]
            if i == self.order[-1] and self.panels:
                whole, rest = divmod(index.offset, self.width)
                strip = ir.Index(whole, tuple((term, factor // self.width) for term, factor in index.terms))
                size, index = self.width, ir.Index(rest)
            elif i == self.order[-1] and size is not None:
                size = round_up(size, self.width)
            if size is None:
                terms = tuple(((ir.STEPS, term), factor) for term, factor in total.terms)
                total = ir.Index(0, terms).plus(ir.Index.of(ir.STEPS).times(total.offset)).plus(index)
            else:
                total = total.times(size).plus(index)
        if self.panels:
            total = total.plus(strip.times(self.width * math.prod(buffer.shape[i] for i in self.order[:-1])))
        return total


class Layouts(dict[ir.Buffer, BufferLayout]):
    """A temporary is padded to whole vectors if some nest writes it in vectors.

    A stencil writes all but a border of its grid. Such a temporary starts so that those vectors are aligned.
    """

    def __init__(self, tiling: Tiling, schedules: dict[ir.Nest, NestSchedule], lanes: int) -> None:
        super().__init__()
        self._innermost, outside = tiling.innermost, {*tiling.program.operands, *tiling.program.results}
        outside.update(buffer for call in ir.calls_of(tiling.program.body) for buffer in call.buffers)
        swaps = [part for part in ir.walk(tiling.program.body) if isinstance(part, ir.Swap)]
        for swap in swaps * len(swaps):  # What takes the place of a routine's buffer cannot be padded either.
            if swap.one in outside or swap.other in outside:
                outside.update((swap.one, swap.other))
        for nest, schedule in schedules.items():
            for target in (store.target for store in nest.stores if store.target.buffer not in outside):
                order = self[target.buffer].order
                if order and (nest.stores[0].combine or schedule.vector in dict(target.indices[order[-1]].terms)):
                    self[target.buffer] = BufferLayout(
                        order, lanes if target.buffer.size > 1 and schedule.vector else 1
                    )
        for buffer, start in self._starts(schedules, lanes).items():
            if buffer not in outside:
                self[buffer] = self[buffer]._replace(lead=-start % lanes)
        for swap in swaps * len(swaps):  # A width may have to pass along a chain of them.
            self[swap.one] = self[swap.other] = max(self[swap.one], self[swap.other])

    def _starts(self, schedules: dict[ir.Nest, NestSchedule], lanes: int) -> dict[ir.Buffer, int]:
        """Where in a row the vectors start, for each buffer whose long rows are written from past their start."""
        starts = {}
        for nest, schedule in sorted(schedules.items(), key=lambda pair: points_of(pair[0].axes)):
            if schedule.vector is None or (schedule.vector.extent or 0) < _FEWEST_VECTORS_ALIGNED * lanes:
                continue
            for target in (store.target for store in nest.stores if self[store.target.buffer].order):
                index = target.indices[self[target.buffer].order[-1]]
                if dict(index.terms).get(schedule.vector) == 1 and 0 < index.offset < lanes:
                    starts[target.buffer] = index.offset
        return starts

    def __missing__(self, buffer: ir.Buffer) -> BufferLayout:
        innermost = self._innermost.get(buffer, last_dimension(buffer))
        self[buffer] = BufferLayout(tuple(sorted(range(len(buffer.shape)), key=lambda i: i == innermost)))
        return self[buffer]


class Packing:
    """Copies the operands that are read at every step into the order in which they are read.

    Attributes:
        shared: the copies that a thread makes once.
        own: those that depend on the rows of the task.
    """

    def __init__(self, tiling: Tiling, schedules: dict[ir.Nest, NestSchedule], layouts: Layouts, lanes: int) -> None:
        self._schedules, self._layouts, self._lanes = schedules, layouts, lanes
        self._fixed = fixed_operands(tiling.program)
        self._rows: Collection[ir.Axis] = {cut.first for cut in tiling.cuts}
        self._ragged = {cut.first for cut in tiling.cuts if not cut.overlaps}  # A copy would read past their end.
        self._copies: dict[object, ir.Buffer] = {}
        self.shared: list[ir.Nest] = []
        self.own: list[ir.Nest] = []

    def applied_to(self, body: Sequence[ir.Instruction]) -> tuple[ir.Instruction, ...]:
        return tuple(ir.map_nests([part], self._nest)[0] if isinstance(part, ir.Block) else part for part in body)

    def _nest(self, nest: ir.Nest) -> ir.Nest:
        schedule = self._schedules[nest]
        if not any(self._gains(access, schedule) for access in nest.accesses):
            return nest

        def relocate(_: ir.Load, access: ir.Load) -> ir.Load:
            return self._packed(access, schedule) if self._gains(access, schedule) else access

        packed = ir.relocated(nest, relocate)
        self._schedules[packed] = schedule
        return packed

    def _gains(self, access: ir.Load, schedule: NestSchedule) -> bool:
        vector, buffer = schedule.vector, access.buffer
        if buffer not in self._fixed or vector is None or any(index.computed for index in access.indices):
            return False
        if not self._ragged.isdisjoint(ir.axes_in(access)):
            return False
        stride = dict(self._layouts[buffer].address(buffer, access.indices).terms).get(vector, 0)
        ragged = (vector.extent or 0) % self._lanes
        in_strips = _reads_strips(schedule) and schedule.blocks[vector] * self._lanes < (vector.extent or 0)
        size = buffer.size * buffer.dtype.itemsize
        reread = not ir.axes_in(access) >= set(schedule.blocks)
        return bool(stride) and (
            stride != 1 or bool(ragged) or (in_strips and size > _SMALL and (reread or size < _HUGE))
        )

    def _packed(self, access: ir.Load, schedule: NestSchedule) -> ir.Load:
        vector = schedule.vector
        assert vector is not None
        used = dict.fromkeys(term for index in access.indices for term, _ in index.terms if term not in self._rows)
        outer = [axis for axis in used if axis not in schedule.blocks]
        axes = [*outer, *(axis for axis in schedule.blocks if axis in used and axis is not vector), vector]
        place = {axis: i for i, axis in enumerate(axes)}
        pattern = tuple((index.offset, *((place.get(t, t), by) for t, by in index.terms)) for index in access.indices)
        layout = BufferLayout(tuple(range(len(axes))), self._lanes)
        if _reads_strips(schedule):
            layout = layout._replace(width=schedule.blocks[vector] * self._lanes, panels=True)
        key = access.buffer, pattern, tuple(axis.extent for axis in axes), layout
        if key not in self._copies:
            self._copies[key] = copy = ir.Buffer(key[2], access.dtype, f"packed_{access.buffer.name}")
            self._layouts[copy] = layout
            own = [ir.Axis(axis.extent) for axis in axes]
            store = ir.Store(ir.Load(copy, tuple(map(ir.Index.of, axes))), access)
            nest = ir.Nest(tuple(own), (ir.rewritten(store, dict(zip(axes, map(ir.Index.of, own), strict=True))),))
            blocks = {own[-1]: schedule.blocks[vector], **dict.fromkeys(own[:-1], 1)}
            self._schedules[nest] = NestSchedule(own[-1], blocks)
            (self.shared if ir.axes_in(access).isdisjoint(self._rows) else self.own).append(nest)
        return ir.Load(self._copies[key], tuple(map(ir.Index.of, axes)))


def _reads_strips(schedule: NestSchedule) -> bool:
    """Whether some loop runs inside that of the vectors, as in a product, which goes down one strip of its matrix."""
    return list(schedule.blocks)[-1] is not schedule.vector
