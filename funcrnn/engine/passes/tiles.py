"""Cuts a program into tasks, and picks the direction that runs along the vectors.

A task takes a *tile* of the rows through all steps, so its state stays in registers or in the first cache.
"""

from __future__ import annotations

import collections
import dataclasses
import functools
import math
from collections.abc import Collection, Sequence
from typing import NamedTuple

from funcrnn.engine.passes import cost
from funcrnn.engine.passes.rows import Direction, directions_of
from funcrnn.engine.program import tensors as ir

_MOST_DIRECTIONS = 4
_FIRST_CACHE, _SECOND_CACHE = 32 << 10, 768 << 10
_CYCLES_PER_SHARE = 8  # For a number that goes out to memory, to be added to those of other tasks.
_LATENCY, _SHORT_STEP = 4, 120  # The cycles lost for each nest of a step that has too few to overlap them.


class Cut(NamedTuple):
    """`extent` rows in tiles of `size`. The last tile starts early enough to be whole, and repeats some rows."""

    extent: int
    size: int
    number: ir.Axis
    first: ir.Axis


@dataclasses.dataclass(frozen=True)
class Tiling:
    """Attributes:
    program: one task. Its operands and results are whole, and in the order of the original's.
    innermost: the dimension of a buffer that should be contiguous, where that is not simply its last.
    shares: the dimensions that a result has gained, over which it must be summed.
    cycles: for one step of all tasks.
    """

    program: ir.TensorProgram
    cuts: tuple[Cut, ...]
    innermost: dict[ir.Buffer, int]
    shares: dict[ir.Buffer, tuple[int, ...]]
    cycles: float = 0

    @property
    def tasks(self) -> int:
        return math.prod(cut.number.extent or 1 for cut in self.cuts)


def last_dimension(buffer: ir.Buffer) -> int | None:
    return next((i for i in reversed(range(len(buffer.shape))) if buffer.shape[i] != 1), None)


def fixed_operands(program: ir.TensorProgram) -> set[ir.Buffer]:
    return {buffer for buffer in program.operands if None not in buffer.shape}


def tiled(program: ir.TensorProgram, private: Collection[ir.Buffer], lanes: int, threads: int) -> Tiling:
    """The cheapest tiling by `cost`. The caller lays out the `private` operands and results as the tiling asks."""
    directions = directions_of(program)
    main = directions[:_MOST_DIRECTIONS]
    models = [_TileCosts(program, private, main, favoured, lanes, threads) for favoured in main or [None]]
    (_, sizes), model = min(((model.best(), model) for model in models), key=lambda pair: pair[0][0])
    cuts = {d: size for d, size in zip(main, sizes, strict=True) if size < d.extent}
    by_row = model.favoured if model.favoured and model.lanes_are_rows and model.favoured.summed else None
    cycles = model.tasks(sizes) * model.task_cycles(tuple(sizes))
    return dataclasses.replace(cut_into_tasks(program, cuts, by_row, model.innermost), cycles=cycles)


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
    ) -> None:
        self.directions, self.favoured, self.lanes, self.threads = directions, favoured, lanes, threads
        self.streams = {buffer for buffer in program.results if None in buffer.shape}
        outside, fixed = {*program.operands, *program.results}, fixed_operands(program)
        nests = list(cost.weighted_nests(program.body))
        self.innermost = self._layouts([nest for nest, _ in nests], outside, private)
        for buffer in (buffer for call in ir.calls_of(program.body) for buffer in call.buffers):
            self.innermost.pop(buffer, None)  # a routine takes it in row-major order
        self.lanes_are_rows = favoured is not None and favoured.apart and self.streams.isdisjoint(favoured.summed)
        number = {axis: i for i, direction in enumerate(directions) for axis in direction.axes}
        self._nests: collections.Counter[tuple[cost.NestShape, tuple[tuple[int, int], ...]]] = collections.Counter()
        footprint, self._shared_streams = {}, []
        for nest, weight in nests:
            shape = cost.shape_of(nest, lambda buffer: self.innermost.get(buffer, last_dimension(buffer)), fixed)
            if favoured and self.lanes_are_rows and nest.stores[0].target.buffer in favoured.summed:
                shape = shape._replace(reductions=())
            self._nests[shape, tuple((number.get(a, -1), a.extent or 1) for a in nest.axes)] += weight  # pyright: ignore
            if (target := nest.stores[0].target).buffer in self.streams:
                summing = [i for i, direction in enumerate(directions) if target.buffer in direction.summed]
                axes = [(number.get(a, -1), a.extent or 1) for a in ir.axes_in(target) if a in nest.axes]
                self._shared_streams.append((summing, axes, weight))
            for access in nest.accesses if weight >= 1 else ():
                if access.buffer in fixed or access.buffer not in outside:
                    axes = sorted((number.get(a, -1), a.extent or 1) for a in ir.axes_in(access) if a in nest.axes)
                    footprint[access.buffer] = access.buffer.dtype.itemsize, tuple(axes), access.buffer in fixed
        self._footprint = collections.Counter(footprint.values())
        self._latency = _LATENCY * (len(nests) < _SHORT_STEP)

    def _layouts(
        self, nests: Sequence[ir.Nest], outside: set[ir.Buffer], private: Collection[ir.Buffer]
    ) -> dict[ir.Buffer, int]:
        """The favoured dimension if there is one; else the last that holds no rows."""
        rank = {axis: -1 for direction in self.directions if direction.apart for axis in direction.axes}
        rank |= dict.fromkeys(self.favoured.axes if self.favoured else (), 1)
        ranks: dict[ir.Buffer, dict[int, int]] = collections.defaultdict(dict)
        for access in (access for nest in nests for access in nest.accesses):
            if access.buffer in private or access.buffer not in outside:
                ranks[access.buffer].update((i, rank[x.axis]) for i, x in enumerate(access.indices) if x.axis in rank)
        return {
            buffer: max((known.get(i, 0), i) for i, size in enumerate(buffer.shape) if size not in (1, None))[1]
            for buffer, known in ranks.items()
            if known
        }

    def best(self) -> tuple[float, list[int]]:
        sizes = [self._sizes(direction)[0] for direction in self.directions]
        for i in [*range(len(sizes))] * 2:
            times = [(self.time((*sizes[:i], size, *sizes[i + 1 :])), size) for size in self._sizes(self.directions[i])]
            least = min(time for time, _ in times)
            sizes[i] = next(size for time, size in times if time <= 1.03 * least)
        return self.time(tuple(sizes)), sizes

    def _sizes(self, direction: Direction) -> list[int]:
        extent = direction.extent
        if not direction.apart:
            return [extent]
        unit = self.lanes if direction is self.favoured else 1
        wanted = {unit << shift for shift in range(6)} | {-(-extent // (self.threads * unit)) * unit}
        sizes = {min(size, extent) for size in (*wanted, extent)}
        if direction.summed and not self.shares_by_row(direction):  # a repeated row would count twice
            sizes = {next(s for s in range(size, extent + 1) if extent % s == 0) for size in sizes}
        return sorted(sizes)

    def shares_by_row(self, direction: Direction) -> bool:
        """Whether each row, rather than each tile, keeps its own share of a sum: a lane then never meets another."""
        return direction is self.favoured and self.lanes_are_rows

    def tasks(self, sizes: Sequence[int]) -> int:
        return math.prod(-(-d.extent // size) for d, size in zip(self.directions, sizes, strict=True))

    def time(self, sizes: tuple[int, ...]) -> float:
        """Work counts a little even on a spare thread, or tasks would repeat nearly all of it for a trifling gain."""
        return (-(-self.tasks(sizes) // self.threads) + self.tasks(sizes) / self.threads / 2) * self.task_cycles(sizes)

    @functools.cache  # noqa: B019
    def task_cycles(self, sizes: tuple[int, ...]) -> float:
        def extents(axes: Sequence[tuple[int, int]]) -> tuple[int, ...]:
            return tuple(extent if i < 0 else sizes[i] for i, extent in axes)

        arrays = [
            (size * math.prod(extents(axes)), count, fixed) for (size, axes, fixed), count in self._footprint.items()
        ]
        # Temporaries take turns in the same memory.
        live = sum(size * (count if fixed else min(count, 4)) for size, count, fixed in arrays)
        memory = 1 if live <= _FIRST_CACHE else 2 if live <= _SECOND_CACHE else 4
        shares = sum(
            weight * math.prod(extents(axes))
            for summing, axes, weight in self._shared_streams
            if any(sizes[i] < self.directions[i].extent for i in summing)
        )
        return _CYCLES_PER_SHARE * shares + sum(
            weight * math.hypot(cost.cheapest(shape, extents(axes), self.lanes, memory)[0], self._latency)
            for (shape, axes), weight in self._nests.items()
        )


def cut_into_tasks(
    program: ir.TensorProgram,
    sizes: dict[Direction, int],
    by_row: Direction | None = None,
    contiguous: dict[ir.Buffer, int] | None = None,
) -> Tiling:
    """Along `by_row`, each row keeps its own share of a sum. `contiguous` is `Tiling.innermost` before the cut."""
    cuts = {d: Cut(d.extent, size, ir.Axis(-(-d.extent // size)), ir.Axis()) for d, size in sizes.items()}
    cut_of = {axis: cut for direction, cut in cuts.items() for axis in direction.axes}
    results, innermost = set(program.results), {}
    shares: dict[ir.Buffer, tuple[int, ...]] = {}

    @functools.cache
    def moved(buffer: ir.Buffer) -> tuple[ir.Buffer, list[Cut], dict[int, Cut]]:
        """The buffer of a task, the cuts whose tile numbers index it first, and the dimensions that are cut."""
        whole = buffer in results or buffer in program.operands
        ahead = [cut for d, cut in cuts.items() if whole and buffer in d.summed and d is not by_row]
        own = {d.dimensions[buffer]: cut for d, cut in cuts.items() if buffer in d.dimensions}
        shape, inner = list(buffer.shape), (contiguous or {}).get(buffer)
        spread = by_row is not None and buffer in by_row.summed
        if by_row and spread:
            inner = len(shape)
            shape.append(by_row.extent)
            own |= {inner: cuts[by_row]} if by_row in cuts and not whole else {}
        shape = [*(cut.number.extent for cut in ahead), *(own[i].size if i in own else s for i, s in enumerate(shape))]
        new = ir.Buffer(tuple(shape), buffer.dtype, buffer.name) if ahead or own or spread else buffer
        shares[new] = (*range(len(ahead)), *[len(shape) - 1] * spread)
        if inner is not None and shape[len(ahead) + inner] != 1:
            innermost[new] = len(ahead) + inner
        return new, ahead, own

    def cut_nest(nest: ir.Nest) -> ir.Nest:
        (store,), axes, row = nest.stores, list(nest.axes), None
        if by_row and store.target.buffer in by_row.summed:
            row = next((axis for axis in axes if axis in by_row.axes), None) or ir.Axis(by_row.extent)
            axes += [row] * (row not in axes)
            cut_of.update({row: cuts[by_row]} if by_row in cuts else {})
        short = {axis: ir.Axis(cut_of[axis].size) for axis in axes if axis in cut_of}
        replaced = {
            axis: ir.Index.of(cut_of[axis].first).plus(ir.Index.of(own) if own.extent != 1 else 0)
            for axis, own in short.items()
        }

        def relocate(_: ir.Load, access: ir.Load) -> ir.Load:
            buffer, ahead, own = moved(access.buffer)
            indices = list(access.indices)
            if row and by_row and access.buffer in by_row.summed:
                indices.append(replaced.get(row) or ir.Index.of(row))
            for i, cut in own.items():
                indices[i] = indices[i].plus(ir.Index.of(cut.first).times(-1))
            return ir.Load(buffer, (*(ir.Index.of(cut.number) for cut in ahead), *indices))

        kept = tuple(axis for axis in (short.get(axis, axis) for axis in axes) if axis.extent != 1)
        store = ir.rewritten(store, replaced, relocate)
        reduces = store.combine and not ir.axes_in(store.target) >= set(kept)
        return ir.Nest(kept, (store if reduces else ir.Store(store.target, store.value),))

    body = ir.map_nests(program.body, cut_nest)
    operands, outputs = (tuple(moved(buffer)[0] for buffer in group) for group in (program.operands, program.results))
    return Tiling(ir.TensorProgram(operands, outputs, body), tuple(cuts.values()), innermost, shares)
