"""Turns a scheduled nest into vector code."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Container, Iterator, Sequence
from typing import NamedTuple

from funcrnn.engine.passes.layout import Layouts
from funcrnn.engine.passes.schedule import NestSchedule
from funcrnn.engine.program import tensors as ir
from funcrnn.engine.targets.c.code import Place, Value
from funcrnn.engine.targets.c.functions import Operations
from funcrnn.engine.targets.c.memory import Memory

_MOST_CHOICES = 4  # A computed index into a dimension this short picks among registers.
_LANE = ir.Axis()
Spans = dict[ir.Axis, tuple[ir.Index, int]]
"""For each axis, where the current block starts and how many points it has."""


class Point(NamedTuple):
    """One vector's worth of a nest: the index of each axis, and the lanes that count."""

    indices: dict[ir.Axis, ir.Index]
    lanes: int


class NestWriter:
    """Attributes:
    counters: the index that stands for the counter of each `Repeat` around the nest.
    staged: buffers that the nest needed besides the program's.
    """

    def __init__(self, ops: Operations, layouts: Layouts, outside: Container[ir.Buffer]) -> None:
        self.ops, self._layouts, self._outside = ops, layouts, outside
        self.memory, self._lanes = Memory(ops, outside), ops.types.lanes
        self.counters: dict[ir.Axis, ir.Index] = {}
        self.staged: list[ir.Buffer] = []

    def write(self, nest: ir.Nest, schedule: NestSchedule) -> None:
        self.ops.code.floor = self.ops.code.scope
        self._nest, self._schedule, self._order = nest, schedule, list(schedule.blocks)
        self._reductions = {store: self._reduction(store) for store in nest.stores if store.combine}
        self.staged = [r.staging for r in self._reductions.values() if r.staging]
        self.memory.changing = {*(store.target.buffer for store in nest.stores), *self.staged}
        self._totals: dict[ir.Store, dict[tuple[ir.Index, ...], list[Place]]] = {}
        self._terms: dict[tuple[ir.Store, tuple[ir.Index, ...]], int] = {}  # How many each total has had.
        for store, reduction in self._reductions.items():
            if reduction.in_parts:
                self._each_output(store, reduction, functools.partial(self._clear, store, reduction))
        self._level(0, {})
        for store, reduction in self._reductions.items():
            if reduction.staging:
                self._each_output(store, reduction, functools.partial(self._fold, store, reduction), by_vector=True)
        self.memory.changing = set()

    def index(self, index: ir.Index) -> ir.Index:
        """An index that stands outside any nest, with the expressions among its terms evaluated."""
        self.ops.code.floor = self.ops.code.scope
        return self._index(index, Point(dict(self.counters), 1), {})

    # Loops

    def _width(self, axis: ir.Axis) -> int:
        return self._schedule.blocks[axis] * (self._lanes if axis is self._schedule.vector else 1)

    def _blocks(self, extent: int, width: int) -> Iterator[tuple[ir.Index, int]]:
        """Yields each block that needs code of its own, from inside its loop."""
        count, rest = divmod(extent, width)
        if count > 1:
            counter = ir.Axis(count)
            self.memory.forget(self.memory.changing)
            header = f"for (ptrdiff_t {{0}} = 0; {{0}} < {count}; ++{{0}})"
            with self.ops.code.block(header, ir.Index.of(counter), counter=counter):
                yield ir.Index.of(counter).times(width), width
            self.memory.forget(self.memory.changing)
        elif count:
            yield ir.Index(), width
        if rest:
            yield ir.Index(count * width), rest

    def _level(self, depth: int, spans: Spans) -> None:
        starting = [store for store, reduction in self._reductions.items() if reduction.depth == depth]
        whole: Spans = {axis: (ir.Index(), axis.extent or 1) for axis in self._order[depth:]}
        for store in starting:
            self._start_totals(store, spans | whole)
        if depth == len(self._order):
            for point in self._points(spans, self._schedule.vector):
                self._run(point)
        else:
            axis = self._order[depth]
            for span in self._blocks(axis.extent or 1, self._width(axis)):
                self._level(depth + 1, {**spans, axis: span})
        for store in starting:
            self._finish_totals(store, spans | whole)

    def _points(self, spans: Spans, vector: ir.Axis | None) -> Iterator[Point]:
        # The longer side of a register tile goes outside, so that the loads of the shorter side stay in registers.
        order = list(spans)
        if self._reductions:
            order.sort(key=lambda axis: -math.ceil(spans[axis][1] / (self._lanes if axis is vector else 1)))
        for offsets in itertools.product(*(range(0, spans[a][1], self._lanes if a is vector else 1) for a in order)):
            indices, lanes = dict(self.counters), 1
            for axis, offset in zip(order, offsets, strict=True):
                indices[axis] = spans[axis][0].plus(offset)
                if axis is vector and (lanes := min(self._lanes, spans[axis][1] - offset)) > 1:
                    indices[axis] = indices[axis].plus(ir.Index.of(_LANE))
            yield Point(indices, lanes)

    def _run(self, point: Point) -> None:
        for store in self._nest.stores:
            known: dict[ir.Expression, Value] = {}
            if store.combine:
                self._add_term(store, point, known)
            else:
                value = self._evaluate(store.value, point, known)
                self.memory.store(self._target(store.target, point, known), value)

    # Expressions

    def _evaluate(self, expression: ir.Expression, point: Point, known: dict[ir.Expression, Value]) -> Value:
        if expression not in known:
            ops, dtype = self.ops, expression.dtype
            if isinstance(expression, ir.Number):
                value = ops.number(expression.value, dtype)
            elif isinstance(expression, ir.Position):
                value = ops.convert(self._position(self._index(expression.index, point, known)), dtype)
            elif isinstance(expression, ir.Load):
                value = self._load(expression.buffer, [self._index(i, point, known) for i in expression.indices], point)
            else:
                value = ops.apply(
                    expression.operation, dtype, *(self._evaluate(a, point, known) for a in expression.arguments)
                )
            known[expression] = value
        return known[expression]

    def _index(self, index: ir.Index, point: Point, known: dict[ir.Expression, Value]) -> ir.Index:
        if (axis := index.axis) is not None:
            return point.indices.get(axis, index)
        total = ir.Index(index.offset)
        for term, factor in index.terms:
            if isinstance(term, ir.Axis):
                own = point.indices.get(term) or ir.Index.of(term)
            else:
                value = self._evaluate(term, point, known)
                own = ir.Index.of(value) if value.number is None else ir.Index(value.number)
            total = total.plus(own.times(factor))
        return total

    def _position(self, index: ir.Index) -> Value:
        ops = self.ops
        counters = tuple(pair for pair in index.terms if isinstance(pair[0], ir.Axis) and pair[0] is not _LANE)
        total = ops.number(index.offset, ir.INT32)
        if counters:
            total = ops.code.value(ops.types.splat(ir.INT32) + "({0})", ir.INT32, ir.Index(index.offset, counters))
        for term, factor in (pair for pair in index.terms if pair not in counters):
            own = ops.lane_numbers(ir.INT32) if term is _LANE else ops.convert(term, ir.INT32)
            total = ops.apply("add", ir.INT32, total, ops.apply("mul", ir.INT32, own, ops.number(factor, ir.INT32)))
        return total

    def _load(self, buffer: ir.Buffer, indices: list[ir.Index], point: Point) -> Value:
        for i, index in enumerate(indices):
            if index.computed and (size := buffer.shape[i]) is not None and size <= _MOST_CHOICES:
                which = self._position(index)
                cases = [self._load(buffer, [*indices[:i], ir.Index(k), *indices[i + 1 :]], point) for k in range(size)]
                for k, case in enumerate(cases[1:], 1):
                    cases[0] = self.ops.select(
                        self.ops.apply("eq", ir.BOOL, which, self.ops.like(which, k)), cases[0], case
                    )
                return cases[0]
        return self.memory.load(self._place(buffer, indices, point.lanes, whole=buffer not in self._outside))

    def _place(self, buffer: ir.Buffer, indices: Sequence[ir.Index], lanes: int, whole: bool) -> Place:
        layout = self._layouts[buffer]
        if not any(term is _LANE for index in indices for term, _ in index.terms):
            place = Place(buffer, layout.address(buffer, indices), ir.Index(), lanes, whole)
            return place if place.is_gathered else place._replace(lanes=1, whole=False)
        starts = [
            ir.Index(index.offset, tuple(pair for pair in index.terms if pair[0] is not _LANE)) for index in indices
        ]
        steps = [ir.Index(dict(index.terms).get(_LANE, 0)) for index in indices]
        return Place(buffer, layout.address(buffer, starts), layout.distance(buffer, steps), lanes, whole)

    def _target(self, target: ir.Load, point: Point, known: dict[ir.Expression, Value]) -> Place:
        buffer, layout = target.buffer, self._layouts[target.buffer]
        axis = target.indices[layout.order[-1]].axis if layout.width > 1 else None
        padded = axis is not None and axis.extent == buffer.shape[layout.order[-1]]
        return self._place(buffer, [self._index(index, point, known) for index in target.indices], point.lanes, padded)

    # Reductions

    def _reduction(self, store: ir.Store) -> Reduction:
        kept, vector = ir.axes_in(store.target), self._schedule.vector
        free = [axis for axis in self._order if axis in kept]
        loops = [i for i, axis in enumerate(self._order) if self._width(axis) < (axis.extent or 1)]
        depth = max((i + 1 for i in loops if self._order[i] in kept), default=0)
        in_parts = any(i < depth and self._order[i] not in kept for i in loops)
        across, staging = vector is not None and vector not in kept, None
        if across and (in_parts or math.prod(axis.extent or 1 for axis in free) > 2):
            staging = ir.Buffer((*(axis.extent for axis in free), self._lanes), store.target.dtype)
        return Reduction(free, depth, in_parts, across, staging)

    def _outputs(self, store: ir.Store, spans: Spans) -> Iterator[tuple[tuple[ir.Index, ...], Point]]:
        free = self._reductions[store].free
        for point in self._points({axis: spans[axis] for axis in free}, self._schedule.vector):
            yield tuple(point.indices[axis] for axis in free), point

    def _identity(self, store: ir.Store) -> Value:
        return self.ops.number(ir.identity_of(store.combine or "", store.target.dtype), store.target.dtype)

    def _combine(self, store: ir.Store, a: Value, b: Value) -> Value:
        identity = self._identity(store)
        return b if a is identity else a if b is identity else self.ops.apply(store.combine or "", a.dtype, a, b)

    def _start_totals(self, store: ir.Store, spans: Spans) -> None:
        self._totals[store] = {}
        for key, point in self._outputs(store, spans):
            lanes = self._lanes if self._reductions[store].across else point.lanes
            totals = [ir.Buffer((self._lanes,), store.target.dtype) for _ in range(self._schedule.copies)]
            self._totals[store][key] = [Place(total, ir.Index(), ir.Index(int(lanes > 1)), lanes) for total in totals]
            self._terms[store, key] = 0
            self.memory.changing.update(totals)
            for place in self._totals[store][key]:
                self.memory.store(place, self._identity(store))

    def _add_term(self, store: ir.Store, point: Point, known: dict[ir.Expression, Value]) -> None:
        ops, reduction, term = self.ops, self._reductions[store], store.value
        key = tuple(point.indices[axis] for axis in reduction.free)
        places = self._totals[store][key]
        place = places[self._terms[store, key] % len(places)]
        self._terms[store, key] += 1
        total = self.memory.load(place)
        is_product = isinstance(term, ir.Apply) and term.operation == "mul" and term.dtype.kind == "f"
        if isinstance(term, ir.Apply) and is_product and store.combine == "add" and total is not self._identity(store):
            new = ops.apply("fma", term.dtype, *(self._evaluate(a, point, known) for a in term.arguments), total)
        else:
            new = self._combine(store, total, self._evaluate(term, point, known))
        if reduction.across and point.lanes < self._lanes:
            lanes = ops.lane_numbers(ops.types.mask)
            new = ops.select(ops.compare("<", lanes, ops.like(lanes, point.lanes)), total, new)
        self.memory.store(place, new)

    def _finish_totals(self, store: ir.Store, spans: Spans) -> None:
        reduction = self._reductions[store]
        for key, point in self._outputs(store, spans):
            values = [self.memory.load(place) for place in self._totals[store][key]]
            while len(values) > 1:
                values = [*values[2:], self._combine(store, *values[:2])]
            self.memory.changing.difference_update(place.buffer for place in self._totals[store][key])
            place, total = self._output(store, reduction, point), values[0]
            if reduction.in_parts:
                total = self._combine(store, self.memory.load(place), total)
            self.memory.store(
                place, self._across_lanes(store, total) if reduction.across and not reduction.staging else total
            )

    def _output(self, store: ir.Store, reduction: Reduction, point: Point) -> Place:
        if reduction.staging is None:
            return self._target(store.target, point, {})
        indices = [*(point.indices[axis] for axis in reduction.free), ir.Index.of(_LANE)]
        return self._place(reduction.staging, indices, self._lanes, True)

    def _across_lanes(self, store: ir.Store, total: Value) -> Value:
        """Every lane gets the same result, since each operation is commutative."""
        for step in (1 << power for power in range(self._lanes.bit_length() - 1)):
            total = self._combine(store, total, self.ops.shuffle(total, total, [i ^ step for i in range(self._lanes)]))
        return self.ops.code.value("{0}", total.dtype, total, uniform=True)

    def _each_output(
        self, store: ir.Store, reduction: Reduction, action: functools.partial[None], by_vector: bool = False
    ) -> None:
        """Loops over the results of a reduction; with `by_vector`, a vector at a time along the target's memory."""
        vector, free = self._schedule.vector, reduction.free
        if by_vector:
            inner = store.target.indices[self._layouts[store.target.buffer].order[-1]].axis if free else None
            vector = inner if inner in free else None
        small = math.prod(axis.extent or 1 for axis in free) <= 2 * self._lanes

        def level(depth: int, spans: Spans) -> None:
            if depth == len(free):
                for point in self._points(spans, vector):
                    action(point)
                return
            axis, extent = free[depth], free[depth].extent or 1
            for span in self._blocks(extent, extent if small else self._lanes if axis is vector else 1):
                level(depth + 1, {**spans, axis: span})

        level(0, {})

    def _clear(self, store: ir.Store, reduction: Reduction, point: Point) -> None:
        self.memory.store(self._output(store, reduction, point), self._identity(store))

    def _fold(self, store: ir.Store, reduction: Reduction, point: Point) -> None:
        """Reduces one staged vector for each lane of the target, two of them with each operation."""

        def staged(lane: int) -> Value:
            indices = {
                axis: index.plus(ir.Index(lane, ((_LANE, -1),))) if _LANE in dict(index.terms) else index
                for axis, index in point.indices.items()
            }
            return self.memory.load(self._output(store, reduction, Point(indices, 1)))

        values = [staged(lane) for lane in range(point.lanes)]
        for _ in range(self._lanes.bit_length() - 1 if point.lanes > 1 else 0):
            pairs = [(values[i], values[min(i + 1, len(values) - 1)]) for i in range(0, len(values), 2)]
            halves = [[self.ops.shuffle(a, b, range(odd, 2 * self._lanes, 2)) for odd in (0, 1)] for a, b in pairs]
            values = [self._combine(store, *half) for half in halves]
        total = values[0] if point.lanes > 1 else self._across_lanes(store, values[0])
        self.memory.store(self._target(store.target, point, {}), total)


class Reduction(NamedTuple):
    """How a store that reduces is carried out.

    Attributes:
        free: the axes of its target.
        depth: the loops from this one inwards keep its running totals in registers.
        in_parts: a loop further out reduces too, so the totals are added to memory.
        across: it reduces along the lanes.
        staging: holds a vector for each result, if many are reduced along the lanes, so that they share that work.
    """

    free: list[ir.Axis]
    depth: int
    in_parts: bool
    across: bool
    staging: ir.Buffer | None
