"""Cuts a program into tasks, and picks the direction that runs along the vectors.

A task takes a *tile* of the rows through all steps, so its state stays in registers or in the first cache. Each of the
largest directions is tried as the one along the vectors. For each, the sizes of the tile are chosen one at a time, by
the estimated time until the last thread is done.
"""

from __future__ import annotations

import collections
import dataclasses
import math
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from funcrnn.engine.passes import cost
from funcrnn.engine.passes.plan import Cut, Tiling, fixed_operands, last_dimension
from funcrnn.engine.passes.rows import Direction, directions_of
from funcrnn.engine.program import tensors as ir
from funcrnn.values import ceil_div, round_up

_MOST_DIRECTIONS = 4  # Batch, head and the two sides of a matrix. Each more is another search.
_SHORT_STEP = 120  # A step with fewer nests has too few for the processor to overlap their latencies.
_NEARLY = 1.03  # The estimates are no better than this, so among sizes within it the smallest is taken.
_MOST_SHARING_A_ROOM = 4  # Temporaries take turns in the same memory. About so many of one size are alive at once.


class _Span(NamedTuple):
    """An axis: the number of its direction, if that may be cut, and its whole extent."""

    direction: int
    extent: int


_UNCUT = -1


class _Work(NamedTuple):
    shape: cost.NestShape
    spans: tuple[_Span, ...]


class _Array(NamedTuple):
    itemsize: int
    spans: tuple[_Span, ...]
    is_fixed: bool


class _Output(NamedTuple):
    """What a nest writes at each step. If any of the directions in `summing` is cut, each task writes a share of it."""

    summing: tuple[int, ...]
    spans: tuple[_Span, ...]
    weight: float


def tiled(
    program: ir.TensorProgram,
    private: Collection[ir.Buffer],
    lanes: int,
    threads: int,
    directions: Sequence[Direction] | None = None,
    padded: Direction | None = None,
) -> Tiling:
    """The cheapest tiling by `cost`. The caller lays out the `private` operands and results as the tiling asks.

    `padded` holds the rows that may end early.
    """
    main = list((directions_of(program) if directions is None else directions)[:_MOST_DIRECTIONS])
    main += [padded] if padded and padded not in main else []
    models = [_TileCosts(program, private, main, favoured, lanes, threads, padded) for favoured in main or [None]]
    model, sizes = min(((model, model.best_sizes()) for model in models), key=lambda pair: pair[0].time(pair[1]))
    cuts = {d: size for d, size in zip(main, sizes, strict=True) if size < d.extent or d is padded}
    by_row = model.favoured if model.favoured and model.lanes_are_rows and model.favoured.summed else None
    tiling = cut_into_tasks(program, cuts, by_row, model.innermost, rows=padded)
    return dataclasses.replace(tiling, cycles=model.tasks(sizes) * model.task_cycles(sizes))


def best_layout(
    program: ir.TensorProgram, directions: Sequence[Direction], rows: Direction | None, lanes: int
) -> tuple[dict[ir.Buffer, int], float]:
    """For a program whose `rows` must not run along the vectors: `Tiling.innermost`, and the cycles of a step."""
    main = directions[:_MOST_DIRECTIONS]
    whole = tuple(direction.extent for direction in main)
    models = [_TileCosts(program, (), main, d, lanes, 1, None) for d in [None, *main] if d is None or d is not rows]
    model = min(models, key=lambda model: model.task_cycles(whole))
    return model.innermost, model.task_cycles(whole)


class _TileCosts:
    """The cost of a program whose buffers have `favoured` innermost."""

    def __init__(
        self,
        program: ir.TensorProgram,
        private: Collection[ir.Buffer],
        directions: Sequence[Direction],
        favoured: Direction | None,
        lanes: int,
        threads: int,
        padded: Direction | None,
    ) -> None:
        self.directions, self.favoured, self.lanes, self.threads = directions, favoured, lanes, threads
        self._padded = padded
        self._streams = {buffer for buffer in program.results if None in buffer.shape}
        self._outside, self._fixed = {*program.operands, *program.results}, fixed_operands(program)
        self._numbers = {axis: i for i, direction in enumerate(directions) for axis in direction.axes}
        nests = list(cost.weighted_nests(program.body))
        self.innermost = self._layouts([nest for nest, _ in nests], private)
        for buffer in (buffer for call in ir.calls_of(program.body) for buffer in call.buffers):
            self.innermost.pop(buffer, None)  # a routine takes it in row-major order
        self.lanes_are_rows = favoured is not None and favoured.apart and self._streams.isdisjoint(favoured.summed)

        self._work: dict[_Work, float] = collections.defaultdict(float)
        for nest, weight in nests:
            self._work[self._work_of(nest)] += weight
        writing = [(nest, weight) for nest, weight in nests if nest.stores[0].target.buffer in self._streams]
        self._outputs = [self._output_of(nest, weight) for nest, weight in writing]
        self._arrays = self._arrays_of(nest for nest, weight in nests if weight >= 1)
        self._latency = cost.LATENCY if len(nests) < _SHORT_STEP else 0
        self._cycles: dict[tuple[int, ...], float] = {}

    def _spans(self, axes: Iterable[ir.Axis]) -> tuple[_Span, ...]:
        return tuple(_Span(self._numbers.get(axis, _UNCUT), axis.extent or 1) for axis in axes)

    def _spans_of(self, access: ir.Load, nest: ir.Nest) -> tuple[_Span, ...]:
        return tuple(sorted(self._spans(ir.axes_in(access).intersection(nest.axes))))

    def _work_of(self, nest: ir.Nest) -> _Work:
        shape = cost.shape_of(nest, lambda buffer: self.innermost.get(buffer, last_dimension(buffer)), self._fixed)
        if self.favoured and self.lanes_are_rows and nest.stores[0].target.buffer in self.favoured.summed:
            shape = shape._replace(reductions=())  # each lane keeps a sum of its own
        return _Work(shape, self._spans(nest.axes))

    def _output_of(self, nest: ir.Nest, weight: float) -> _Output:
        target = nest.stores[0].target
        summing = tuple(i for i, direction in enumerate(self.directions) if target.buffer in direction.summed)
        return _Output(summing, self._spans_of(target, nest), weight)

    def _arrays_of(self, nests: Iterable[ir.Nest]) -> collections.Counter[_Array]:
        """Those that the cache must hold from step to step."""
        arrays = {}
        for nest in nests:
            for access in nest.accesses:
                buffer = access.buffer
                if buffer in self._fixed or buffer not in self._outside:
                    arrays[buffer] = _Array(buffer.dtype.itemsize, self._spans_of(access, nest), buffer in self._fixed)
        return collections.Counter(arrays.values())

    def _layouts(self, nests: Sequence[ir.Nest], private: Collection[ir.Buffer]) -> dict[ir.Buffer, int]:
        """The favoured dimension if there is one; else the last that holds no rows."""
        rank = {axis: -1 for direction in self.directions if direction.apart for axis in direction.axes}
        rank |= dict.fromkeys(self.favoured.axes if self.favoured else (), 1)
        ranks: dict[ir.Buffer, dict[int, int]] = collections.defaultdict(dict)
        for access in (access for nest in nests for access in nest.accesses):
            if access.buffer in private or access.buffer not in self._outside:
                ranks[access.buffer].update((i, rank[x.axis]) for i, x in enumerate(access.indices) if x.axis in rank)
        return {
            buffer: max((known.get(i, 0), i) for i, size in enumerate(buffer.shape) if size not in (1, None))[1]
            for buffer, known in ranks.items()
            if known
        }

    def best_sizes(self) -> tuple[int, ...]:
        sizes = [self._sizes(direction)[0] for direction in self.directions]
        for i in [*range(len(sizes))] * 2:
            times = {size: self.time((*sizes[:i], size, *sizes[i + 1 :])) for size in self._sizes(self.directions[i])}
            sizes[i] = min(size for size, time in times.items() if time <= _NEARLY * min(times.values()))
        return tuple(sizes)

    def _sizes(self, direction: Direction) -> list[int]:
        extent = direction.extent
        if not direction.apart:
            return [extent]
        unit = self.lanes if direction is self.favoured else 1
        wanted = {unit << shift for shift in range(6)} | {round_up(ceil_div(extent, self.threads), unit)}
        sizes = {min(size, extent) for size in (*wanted, extent)}
        if direction.summed and not self._shares_by_row(direction):  # a repeated row would count twice
            sizes = {next(s for s in range(size, extent + 1) if extent % s == 0) for size in sizes}
        return sorted(sizes)

    def _shares_by_row(self, direction: Direction) -> bool:
        """Whether each row, rather than each tile, keeps its own share of a sum: a lane then never meets another."""
        return direction is self.favoured and self.lanes_are_rows

    def tasks(self, sizes: Sequence[int]) -> int:
        return math.prod(ceil_div(d.extent, size) for d, size in zip(self.directions, sizes, strict=True))

    def time(self, sizes: tuple[int, ...]) -> float:
        """Work counts a little even on a spare thread, or tasks would repeat nearly all of it for a trifling gain."""
        tasks = self.tasks(sizes)
        load = tasks * self._share_of_steps(sizes) / self.threads
        longest = max(load, 1) if self._padded else ceil_div(tasks, self.threads)
        return (longest + load / 2) * self.task_cycles(sizes)

    def _share_of_steps(self, sizes: tuple[int, ...]) -> float:
        """That the average task runs, if the rows' lengths are spread evenly from none to all."""
        if self._padded is None:
            return 1
        size = sizes[self.directions.index(self._padded)]
        if self._padded is self.favoured:  # such rows are not sorted, so a tile is as long as the longest of any few
            return size / (size + 1)
        return (1 + size / self._padded.extent) / 2

    def task_cycles(self, sizes: tuple[int, ...]) -> float:
        if sizes not in self._cycles:
            self._cycles[sizes] = self._share_cycles(sizes) + self._nest_cycles(sizes)
        return self._cycles[sizes]

    def _nest_cycles(self, sizes: tuple[int, ...]) -> float:
        held = 0
        for array, count in self._arrays.items():
            copies = count if array.is_fixed else min(count, _MOST_SHARING_A_ROOM)
            held += copies * array.itemsize * math.prod(_extents(array.spans, sizes))
        cycles_per_load = 1 if held <= cost.FIRST_CACHE else 2 if held <= cost.SECOND_CACHE else 4
        total = 0.0
        for work, weight in self._work.items():
            cycles, _ = cost.cheapest(work.shape, _extents(work.spans, sizes), self.lanes, cycles_per_load)
            total += weight * math.hypot(cycles, self._latency)
        return total

    def _share_cycles(self, sizes: tuple[int, ...]) -> float:
        shared = (own for own in self._outputs if any(sizes[i] < self.directions[i].extent for i in own.summing))
        return cost.CYCLES_PER_SHARE * sum(own.weight * math.prod(_extents(own.spans, sizes)) for own in shared)


def _extents(spans: Iterable[_Span], sizes: Sequence[int]) -> tuple[int, ...]:
    return tuple(span.extent if span.direction == _UNCUT else sizes[span.direction] for span in spans)


def cut_into_tasks(
    program: ir.TensorProgram,
    sizes: dict[Direction, int],
    by_row: Direction | None = None,
    contiguous: dict[ir.Buffer, int] | None = None,
    *,
    rows: Direction | None = None,
    overlaps: bool = True,
) -> Tiling:
    """The program for one tile of these sizes.

    Args:
        by_row: along this, each row keeps its own share of a sum.
        contiguous: `Tiling.innermost` before the cut.
        rows: the direction whose cut is `Tiling.rows`.
        overlaps: as in `Cut`.
    """
    cuts: dict[Direction, Cut] = {}
    for direction, size in sizes.items():
        number = ir.Axis(ceil_div(direction.extent, size))
        cuts[direction] = Cut(direction.extent, size, number, ir.Axis(), overlaps)
    cutter = _TileCutter(program, cuts, by_row, contiguous or {})
    body = ir.map_nests(program.body, cutter.nest)
    task = dataclasses.replace(program, results=tuple(cutter.home(old).buffer for old in program.results), body=body)
    for operand in program.operands:
        cutter.home(operand)
    row_cut = cuts[rows] if rows else None
    row_axes = frozenset(axis for axis, cut in cutter.short_axes.items() if cut is row_cut)
    return Tiling(task, tuple(cuts.values()), cutter.innermost, cutter.shares, rows=row_cut, row_axes=row_axes)


class _Home(NamedTuple):
    """A buffer as a task has it.

    Attributes:
        shared_by: the cuts whose tiles each have a share of it. Their numbers are its first indices.
        cut: its dimensions that hold only the rows of the tile.
    """

    buffer: ir.Buffer
    shared_by: list[Cut]
    cut: dict[int, Cut]


class _TileCutter:
    def __init__(
        self,
        program: ir.TensorProgram,
        cuts: dict[Direction, Cut],
        by_row: Direction | None,
        contiguous: dict[ir.Buffer, int],
    ) -> None:
        self._cuts, self._by_row, self._contiguous = cuts, by_row, contiguous
        self._outside = {*program.operands, *program.results}
        self._cut_of = {axis: cut for direction, cut in cuts.items() for axis in direction.axes}
        self._homes: dict[ir.Buffer, _Home] = {}
        self.innermost: dict[ir.Buffer, int] = {}
        self.shares: dict[ir.Buffer, tuple[int, ...]] = {}
        self.short_axes: dict[ir.Axis, Cut] = {}

    def home(self, buffer: ir.Buffer) -> _Home:
        if buffer not in self._homes:
            self._homes[buffer] = self._new_home(buffer)
        return self._homes[buffer]

    def _new_home(self, buffer: ir.Buffer) -> _Home:
        cuts, by_row, is_outside = self._cuts, self._by_row, buffer in self._outside
        shared_by = [cut for d, cut in cuts.items() if is_outside and buffer in d.summed and d is not by_row]
        own = {d.dimensions[buffer]: cut for d, cut in cuts.items() if buffer in d.dimensions}
        shape, inner = list(buffer.shape), self._contiguous.get(buffer)
        has_row_shares = by_row is not None and buffer in by_row.summed
        if by_row and has_row_shares:  # They go in a new last dimension, along the vectors.
            inner = len(shape)
            shape.append(by_row.extent)
            if by_row in cuts and not is_outside:
                own[inner] = cuts[by_row]
        shape = [own[i].size if i in own else size for i, size in enumerate(shape)]
        shape = [*(cut.number.extent for cut in shared_by), *shape]

        new = ir.Buffer(tuple(shape), buffer.dtype, buffer.name) if shared_by or own or has_row_shares else buffer
        self.shares[new] = (*range(len(shared_by)), *([len(shape) - 1] if has_row_shares else []))
        if inner is not None and shape[len(shared_by) + inner] != 1:
            self.innermost[new] = len(shared_by) + inner
        return _Home(new, shared_by, own)

    def nest(self, nest: ir.Nest) -> ir.Nest:
        (store,), axes, by_row, row = nest.stores, list(nest.axes), self._by_row, None
        if by_row and store.target.buffer in by_row.summed:
            row = next((axis for axis in axes if axis in by_row.axes), None)
            if row is None:
                axes.append(row := ir.Axis(by_row.extent))
            if by_row in self._cuts:
                self._cut_of[row] = self._cuts[by_row]
        short = {axis: ir.Axis(self._cut_of[axis].size) for axis in axes if axis in self._cut_of}
        self.short_axes.update((own, self._cut_of[axis]) for axis, own in short.items())
        replaced = {
            axis: ir.Index.of(self._cut_of[axis].first).plus(ir.Index.of(own) if own.extent != 1 else 0)
            for axis, own in short.items()
        }

        def relocate(_: ir.Load, access: ir.Load) -> ir.Load:
            home, indices = self.home(access.buffer), list(access.indices)
            if row and by_row and access.buffer in by_row.summed:
                indices.append(replaced.get(row) or ir.Index.of(row))
            for i, cut in home.cut.items():
                indices[i] = indices[i].plus(ir.Index.of(cut.first).times(-1))
            return ir.Load(home.buffer, (*(ir.Index.of(cut.number) for cut in home.shared_by), *indices))

        kept = tuple(axis for axis in (short.get(axis, axis) for axis in axes) if axis.extent != 1)
        store = ir.rewritten(store, replaced, relocate)
        reduces = store.combine and not ir.axes_in(store.target) >= set(kept)
        return ir.Nest(kept, (store if reduces else ir.Store(store.target, store.value),))
