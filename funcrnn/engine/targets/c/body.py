"""Writes a program's instructions as vector code, and notes when each buffer is in use."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence

from funcrnn.engine.passes.layout import Layouts
from funcrnn.engine.passes.plan import Tiling
from funcrnn.engine.passes.schedule import NestSchedule, length_in_full
from funcrnn.engine.passes.scratch import Room, rooms_for
from funcrnn.engine.passes.unrolling import written_out
from funcrnn.engine.program import tensors as ir
from funcrnn.engine.targets.c.code import Place
from funcrnn.engine.targets.c.functions import Operations
from funcrnn.engine.targets.c.nests import NestWriter

FOR_EVER = (0, math.inf)


class BodyWriter:
    """Nests of up to `limit` instructions are written out. Its clock ticks once for each instruction."""

    def __init__(
        self, tiling: Tiling, ops: Operations, layouts: Layouts, schedules: dict[ir.Nest, NestSchedule], limit: int
    ) -> None:
        self._tiling, self._types, self._layouts, self._schedules = tiling, ops.types, layouts, schedules
        self._lengths = {nest: length_in_full(nest, own.vector, ops.types.lanes) for nest, own in schedules.items()}
        self._limit = limit
        self._outside = (*tiling.program.operands, *tiling.program.results)
        self._code = ops.code
        self._nests = NestWriter(ops, layouts, set(self._outside))
        self._clock = 0
        self._lives: dict[ir.Buffer, tuple[float, float]] = {}
        self._blocks: list[tuple[int, int]] = []
        self._open_loops: list[ir.Repeat] = []

    def _write(self, body: Sequence[ir.Instruction]) -> None:
        for part in body:
            self._clock += 1
            if isinstance(part, ir.Nest):
                self._nests.write(part, self._schedules[part])
                self._use([*ir.buffers_of(part), *self._nests.staged])
            elif isinstance(part, ir.Repeat) and (count := written_out(part, self._lengths, self._limit)):
                for turn in reversed(range(count)) if part.reverse else range(count):
                    self._nests.counters[part.counter] = ir.Index(turn)
                    self._write(part.body)
            elif isinstance(part, ir.Repeat | ir.While | ir.Branch):
                self._write_block(part)
            else:
                self._write_other(part)

    def _write_other(self, part: ir.Instruction) -> None:
        raise TypeError(f"This target has no {type(part).__name__}.")

    def _use(self, buffers: Iterable[ir.Buffer]) -> None:
        """What is filled in a loop and read after it must outlast every turn, so it lives from the loop's start."""
        for buffer in buffers:
            born = self._lives.get(buffer, (self._clock,))[0]
            starts = (start for start, end in self._blocks if start < born <= end)
            self._lives[buffer] = min(starts, default=born), self._clock

    def _rooms(self, buffers: Sequence[ir.Buffer], size_of: Callable[[ir.Buffer], int]) -> dict[ir.Buffer, Room]:
        lives = {buffer: self._lives.get(buffer, FOR_EVER) for buffer in buffers}
        return rooms_for({buffer: size_of(buffer) for buffer in buffers}, lives)

    def _write_block(self, part: ir.Repeat | ir.While | ir.Branch) -> None:
        written, start = ir.written_by(part.body), self._clock
        if isinstance(part, ir.Repeat):
            self._write_repeat(part, written)
        else:
            self._write_test(part, written)
        self._nests.memory.forget(written)
        # What came from before the loop is needed again at each turn.
        self._use([buffer for buffer, (born, last) in self._lives.items() if born < start <= last])
        self._blocks.append((start, self._clock))

    def _write_repeat(self, loop: ir.Repeat, written: set[ir.Buffer]) -> None:
        bounds = [self._nests.index(bound) for bound in (loop.count, loop.start)]
        self._use(ir.buffers_of(loop))
        count = "{1}" if loop.per == 1 else f"({{1}} + {loop.per - 1}) / {loop.per}"
        count = f"({count} < {loop.most} ? {count} : {loop.most})" if loop.most else count
        turns = f"{count} - 1; {{0}} >= {{2}}; --{{0}}" if loop.reverse else f"{{2}}; {{0}} < {count}; ++{{0}}"
        self._nests.memory.forget(written)
        self._open_loops.append(loop)
        header = f"for (ptrdiff_t {{0}} = {turns})"
        with self._code.block(header, ir.Index.of(loop.counter), *bounds, counter=loop.counter):
            self._write(loop.body)
        self._open_loops.pop()

    def _write_test(self, part: ir.While | ir.Branch, written: set[ir.Buffer]) -> None:
        code, memory, test = self._code, self._nests.memory, self._types.lane("{0}", 0)
        repeats = isinstance(part, ir.While)
        memory.forget(written)
        with code.block("for (int again = 1; again && (again = 0, 1);)" if repeats else ""):
            code.floor = code.scope
            self._use([part.flag])
            flag = memory.load(Place(part.flag, ir.Index(), ir.Index(), 1))
            with code.block(f"if ((again = {test} != 0))" if repeats else f"if ({test})", flag):
                self._write(part.body)
