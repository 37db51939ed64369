"""Cuts a program into tasks, each for one thread if that is small enough, and otherwise for one block.

The estimates only compare cuts with each other. They come from the chip's description, and are fitted to no timing.
"""

from __future__ import annotations

import collections
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from funcrnn.engine.passes import cost
from funcrnn.engine.passes.reuse import without_copies
from funcrnn.engine.passes.rows import Direction, directions_of
from funcrnn.engine.passes.tiles import Tiling, cut_into_tasks
from funcrnn.engine.program import tensors as ir
from funcrnn.engine.targets.cuda.device import Device
from funcrnn.engine.targets.cuda.layout import WARP
from funcrnn.values import ceil_div

_MOST_DIRECTIONS = 4
_BUSY_THREADS = 512  # A multiprocessor has 128 lanes, and an instruction takes four cycles.
_POINTS_A_THREAD = 4
_BARRIER = 12  # In instructions, and one more for each warp.
# One thread's nests are written out in full, so that its arrays can be registers.
_MOST_POINTS_ALONE, _MOST_INSTRUCTIONS_ALONE, _MOST_BYTES_ALONE = 128, 12_000, 32 << 10
# The tasks' shares of sums go to memory: in elements, those of each step, and those of the whole loop.
_FEW_STEP_SHARES, _MOST_LOOP_SHARES = 1 << 10, 1 << 26

Sizes = tuple[int, ...]


class Tasks(NamedTuple):
    """`team` threads run one task: a single thread, or a whole block."""

    tiling: Tiling
    team: int

    @property
    def threads(self) -> int:
        """Of a block."""
        return max(self.team, WARP)

    @property
    def blocks(self) -> int:
        return ceil_div(self.tiling.tasks * self.team, self.threads)


def tasks_of(program: ir.TensorProgram, device: Device) -> Tasks:
    program = without_copies(program)
    directions = [d for d in directions_of(program) if _can_cut(d)][:_MOST_DIRECTIONS]
    model = _Model(program, directions, device)

    def cut(sizes: Sizes) -> Tiling:
        return cut_into_tasks(program, {d: size for d, size in zip(directions, sizes, strict=True) if size < d.extent})

    sizes = model.best(lambda _: 1)
    if max(model.points(sizes), default=0) <= _MOST_POINTS_ALONE and _fits_a_thread((tiling := cut(sizes)).program):
        return Tasks(tiling, 1)
    sizes = model.best(model.block)
    return Tasks(cut(sizes), model.block(sizes))


def temporaries_of(program: ir.TensorProgram) -> list[ir.Buffer]:
    outside = {*program.operands, *program.results}
    used = (access.buffer for nest in ir.nests_of(program.body) for access in nest.accesses)
    return [buffer for buffer in dict.fromkeys(used) if buffer not in outside]


def _can_cut(direction: Direction) -> bool:
    """Shares of snapshots would have a stride that the kernel is not told."""
    return direction.apart and not any(buffer.name == "snapshots" for buffer in direction.summed)


def _fits_a_thread(program: ir.TensorProgram) -> bool:
    nests = ir.nests_of(program.body)
    length = sum(math.prod(a.extent or 1 for a in nest.axes) * (1 + cost.instructions_of(nest)) for nest in nests)
    held = sum(buffer.size * buffer.dtype.itemsize for buffer in temporaries_of(program))
    return length <= _MOST_INSTRUCTIONS_ALONE and held <= _MOST_BYTES_ALONE


class _Model:
    """What a program costs if each direction is cut into tiles of a given size."""

    def __init__(self, program: ir.TensorProgram, directions: Sequence[Direction], device: Device) -> None:
        self._directions, self._results = directions, program.results
        self._lanes = device.processors * _BUSY_THREADS
        outside = (*program.operands, *program.results)
        streamed = sum(buffer.size for buffer in outside if None in buffer.shape and buffer.name != "snapshots")
        self._most_step_shares = max(2 * streamed, _FEW_STEP_SHARES)
        number = {axis: i for i, direction in enumerate(directions) for axis in direction.axes}
        self._nests: dict[tuple[int, tuple[tuple[int, int], ...]], float] = collections.defaultdict(float)
        for nest, weight in cost.weighted_nests(program.body):
            axes = tuple((number.get(axis, -1), axis.extent or 1) for axis in nest.axes)
            self._nests[1 + cost.instructions_of(nest), axes] += weight

    def best(self, team: Callable[[Sizes], int]) -> Sizes:
        """Improves one direction at a time. Of tiles that are nearly as good, it takes the largest."""
        sizes = tuple(direction.extent for direction in self._directions)
        for i in [*range(len(sizes))] * 2:
            tried = [(*sizes[:i], size, *sizes[i + 1 :]) for size in _tile_sizes(self._directions[i])]
            times = {own: self._time(own, team(own)) for own in tried if self._shares_fit(own)}
            sizes = max(own for own, time in times.items() if time <= 1.03 * min(times.values()))
        return sizes

    def points(self, sizes: Sizes) -> list[int]:
        """Of each kind of nest, in one task."""
        return [math.prod(extent if i < 0 else sizes[i] for i, extent in axes) for _, axes in self._nests]

    def block(self, sizes: Sizes) -> int:
        wanted = max(max(self.points(sizes), default=0) // _POINTS_A_THREAD, WARP)
        return min(1 << (wanted - 1).bit_length(), _BUSY_THREADS)

    def _tiles(self, sizes: Sizes) -> dict[Direction, int]:
        return {d: ceil_div(d.extent, size) for d, size in zip(self._directions, sizes, strict=True)}

    def _time(self, sizes: Sizes, team: int) -> float:
        nests = zip(self._nests.items(), self.points(sizes), strict=True)
        barrier = _BARRIER + team // WARP if team > 1 else 0
        task = sum(weight * (length * ceil_div(points, team) + barrier) for ((length, _), weight), points in nests)
        return task * max(1, math.prod(self._tiles(sizes).values()) * team / self._lanes)

    def _shares_fit(self, sizes: Sizes) -> bool:
        tiles, added = self._tiles(sizes), {True: 0, False: 0}
        for buffer in self._results:
            shares = math.prod(count for direction, count in tiles.items() if buffer in direction.summed)
            added[None in buffer.shape] += (shares - 1) * buffer.size
        return added[True] <= self._most_step_shares and added[False] <= _MOST_LOOP_SHARES


def _tile_sizes(direction: Direction) -> set[int]:
    extent = direction.extent
    sizes = {extent, *(1 << shift for shift in range(extent.bit_length()))}
    if direction.summed:  # the last tile repeats rows, which would count twice
        return {next(size for size in range(least, extent + 1) if extent % size == 0) for least in sizes}
    return sizes
