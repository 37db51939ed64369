"""From a tensor program to the C source of one task."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

import numpy as np

from funcrnn.engine.passes import cost
from funcrnn.engine.passes.fuse import fused
from funcrnn.engine.passes.layout import Layouts, Packing
from funcrnn.engine.passes.reuse import without_copies
from funcrnn.engine.passes.schedule import NestSchedule, length_in_full, schedule, turns_of
from funcrnn.engine.passes.scratch import Room, lowest_room
from funcrnn.engine.passes.tiles import Tiling, fixed_operands, last_dimension, tiled
from funcrnn.engine.program import tensors as ir
from funcrnn.engine.targets.c.code import Code, Place
from funcrnn.engine.targets.c.functions import Operations
from funcrnn.engine.targets.c.nests import NestWriter
from funcrnn.engine.targets.c.render import Renderer
from funcrnn.engine.targets.c.vectors import VectorTypes
from funcrnn.values import round_up

_LINE = 64
_MEMORY_LATENCY, _FURTHEST_AHEAD = 800, 16
_LONGEST_SCALAR_STEP, _MOST_VECTORS_ONCE = 250, 24
# The C compiler's time grows faster than the code's length, so the longest nests keep their loops.
_LONGEST_PROGRAM, _LONGEST_NESTS, _LONGEST_REPEAT = 6000, (160, 64, 24, 8, 0), 600
_IS_FIRST = ir.Axis()
_SERVICES = """typedef struct Services {
  int (*call)(struct Services *, int64_t routine, void *const *buffers, const int64_t *settings);
} Services;"""


class Machine(NamedTuple):
    vector_bytes: int
    registers: int
    threads: int


@dataclasses.dataclass(frozen=True)
class TaskSource:
    """Defines `funcrnn_task(buffers, scratch, steps, task, is_first, services)`.

    `is_first` says that the scratch is new. The code calls each of `routines` by its place in that list.
    """

    text: str
    scratch_bytes: int
    layouts: Layouts
    routines: tuple[str, ...]


def _widest_float(program: ir.TensorProgram) -> int:
    stores = (store for nest in ir.nests_of(program.body) for store in nest.stores)
    return 8 if any(part.dtype == ir.FLOAT64 for store in stores for part in store.parts) else 4


def plan(program: ir.TensorProgram, private: Collection[ir.Buffer], machine: Machine) -> Tiling:
    return tiled(without_copies(program), private, machine.vector_bytes // _widest_float(program), machine.threads)


class Scheduled(NamedTuple):
    """A program's fused nests, each with its schedule. Those of up to `limit` instructions are written out."""

    body: tuple[ir.Instruction, ...]
    types: VectorTypes
    schedules: dict[ir.Nest, NestSchedule]
    limit: int


def scheduled(tiling: Tiling, machine: Machine, fixed: Collection[ir.Buffer], most: float = math.inf) -> Scheduled:
    """The `fixed` operands will be packed. No nest of over `most` instructions is written out."""
    program, itemsize = tiling.program, _widest_float(tiling.program)
    lanes = max(1, machine.vector_bytes // itemsize)

    def vector_axis(nest: ir.Nest) -> ir.Axis | None:
        shape = cost.shape_of(nest, lambda buffer: tiling.innermost.get(buffer, last_dimension(buffer)), fixed)
        place = cost.cheapest(shape, tuple(axis.extent or 1 for axis in nest.axes), lanes)[1]
        return None if place is None else nest.axes[place]

    vector_of = {nest: vector_axis(nest) for nest in ir.nests_of(program.body)}
    if _is_better_in_scalars(nests := _of_steps(program.body), vector_of):
        vector_of |= dict.fromkeys(nests)
    longest = max((axis.extent or 1 for nest in nests if (axis := vector_of[nest])), default=1)
    lanes = min(lanes, max(16 // itemsize, 1 << (longest - 1).bit_length()))
    body = fused(program.body, vector_of)
    lengths = {nest: length_in_full(nest, vector_of[nest], lanes) for nest in ir.nests_of(body)}
    limit = next(n for n in _LONGEST_NESTS if not n or (n <= most and _length(body, lengths, n) <= _LONGEST_PROGRAM))
    repeated = set(_of_steps(body))

    def scheduled_nest(nest: ir.Nest) -> NestSchedule:
        turns = turns_of(nest, vector_of[nest], lanes)
        if nest in repeated or nest.stores[0].combine or math.prod(turns.values()) <= _MOST_VECTORS_ONCE:
            return schedule(nest, vector_of[nest], lanes, machine.registers, limit)
        return NestSchedule(vector_of[nest], dict.fromkeys(turns, 1))

    schedules = {nest: scheduled_nest(nest) for nest in lengths}
    return Scheduled(body, VectorTypes(lanes, np.dtype(f"i{itemsize}")), schedules, limit)


def _of_steps(body: Sequence[ir.Instruction]) -> list[ir.Nest]:
    """The nests that run at every step."""
    return ir.nests_of([part for part in body if isinstance(part, ir.Repeat) and part.count.terms] or body)


def _is_better_in_scalars(nests: Sequence[ir.Nest], vector_of: dict[ir.Nest, ir.Axis | None]) -> bool:
    """A short step that builds its vectors a number at a time would spend its time on shuffles."""
    by_number = ir.written_by(nest for nest in nests if vector_of[nest] is None)
    loads = (load for nest in nests if vector_of[nest] for load in nest.stores[0].loads)
    joins = any(load.buffer in by_number and load.buffer.size > 1 for load in loads)
    points = (math.prod(axis.extent or 1 for axis in nest.axes) * cost.instructions_of(nest) for nest in nests)
    return joins and sum(points) <= _LONGEST_SCALAR_STEP and max(a.buffer.size for n in nests for a in n.accesses) <= 16


def generate(tiling: Tiling, machine: Machine) -> TaskSource:
    body, types, schedules, limit = scheduled(tiling, machine, fixed_operands(tiling.program))
    layouts = Layouts(tiling, schedules, types.lanes)
    packing = Packing(tiling, schedules, layouts, types.lanes)
    body = packing.applied_to(body)
    writer = _TaskWriter(tiling, Operations(Code(), types), layouts, schedules, limit)
    return writer.source(packing.shared, (*packing.own, *body))


def _length(body: Sequence[ir.Instruction], lengths: dict[ir.Nest, int], limit: int) -> int:
    """Of the code, if nests of up to `limit` instructions are written out."""
    total = 0
    for part in body:
        if isinstance(part, ir.Nest):
            total += min(lengths[part], max(limit, 32))
        elif isinstance(part, ir.Block):
            total += _length(part.body, lengths, limit) * (_written_out(part, lengths, limit) or 1)
    return total


def _written_out(part: ir.Instruction, lengths: dict[ir.Nest, int], limit: int) -> int | None:
    """The count of a `Repeat` that is short enough to need no loop."""
    if not isinstance(part, ir.Repeat) or part.count.terms or part.count.offset > 8:
        return None
    short = all(lengths[nest] <= limit for nest in ir.nests_of(part.body))
    return part.count.offset if short and _length(part.body, lengths, limit) <= _LONGEST_REPEAT else None


class BodyWriter:
    """Writes instructions as code, and notes from when to when each buffer is in use."""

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
        self._routines: dict[str, int] = {}
        self._lives: dict[ir.Buffer, tuple[float, float]] = {}
        self._blocks: list[tuple[int, int]] = []

    def _write(self, body: Sequence[ir.Instruction]) -> None:
        for part in body:
            self._clock += 1
            if isinstance(part, ir.Nest):
                self._nests.write(part, self._schedules[part])
                self._use([*(access.buffer for access in part.accesses), *self._nests.staged])
            elif isinstance(part, ir.Call):
                self._write_call(part)
            elif isinstance(part, ir.Repeat) and (count := _written_out(part, self._lengths, self._limit)):
                for turn in reversed(range(count)) if part.reverse else range(count):
                    self._nests.counters[part.counter] = ir.Index(turn)
                    self._write(part.body)
            else:
                self._write_block(part)

    def _write_call(self, call: ir.Call) -> None:
        number = self._routines.setdefault(call.routine, len(self._routines))
        settings = [self._nests.index(ir.Index(s) if isinstance(s, int) else s) for s in call.settings]
        pointers = "".join(f"(void *){{{i}}}, " for i in range(len(call.buffers)))
        integers = "".join(f"{{{len(call.buffers) + i}}}, " for i in range(len(settings)))
        arrays = f"(void *[]){{{{{pointers}0}}}}, (int64_t[]){{{{{integers}0}}}}"  # C has no empty array
        self._code.act(f"if (services->call(services, {number}, {arrays})) return;", *call.buffers, *settings)
        self._nests.memory.forget(call.results)
        self._use(call.buffers)

    def _use(self, buffers: Sequence[ir.Buffer]) -> None:
        """What is filled in a loop and read after it must outlast every turn, so it lives from the loop's start."""
        for buffer in buffers:
            born = self._lives.get(buffer, (self._clock,))[0]
            starts = (start for start, end in self._blocks if start < born <= end)
            self._lives[buffer] = min(starts, default=born), self._clock

    def _rooms(self, buffers: Sequence[ir.Buffer], size_of: Callable[[ir.Buffer], int]) -> dict[ir.Buffer, Room]:
        lives, rooms = {buffer: self._lives.get(buffer, (0, math.inf)) for buffer in buffers}, {}
        for buffer in sorted(buffers, key=lives.__getitem__):
            rooms[buffer] = lowest_room(rooms.values(), size_of(buffer), *lives[buffer])
        return rooms

    def _write_block(self, part: ir.Repeat | ir.While | ir.Branch) -> None:
        memory, code, written, start = self._nests.memory, self._code, ir.written_by(part.body), self._clock
        if isinstance(part, ir.Repeat):
            count = "{1}" if part.per == 1 else f"({{1}} + {part.per - 1}) / {part.per}"
            count = f"({count} < {part.most} ? {count} : {part.most})" if part.most else count
            turns = f"{count} - 1; {{0}} >= 0; --{{0}}" if part.reverse else f"0; {{0}} < {count}; ++{{0}}"
            block = code.block(
                f"for (ptrdiff_t {{0}} = {turns})", ir.Index.of(part.counter), part.count, counter=part.counter
            )
        else:
            block = code.block("for (int again = 1; again && (again = 0, 1);)" if isinstance(part, ir.While) else "")
        memory.forget(written)
        with block:
            if isinstance(part, ir.Repeat):
                self._write(part.body)
            else:
                code.floor = code.scope
                self._use([part.flag])
                flag = memory.load(Place(part.flag, ir.Index(), ir.Index(), 1))
                test = self._types.lane("{0}", 0)
                with code.block(f"if ((again = {test} != 0))" if isinstance(part, ir.While) else f"if ({test})", flag):
                    self._write(part.body)
        memory.forget(written)
        self._use([buffer for buffer, (born, last) in self._lives.items() if born < start <= last])
        self._blocks.append((start, self._clock))


class _TaskWriter(BodyWriter):
    def source(self, shared: Sequence[ir.Nest], body: Sequence[ir.Instruction]) -> TaskSource:
        program, cuts, types = self._tiling.program, self._tiling.cuts, self._types
        kept = ir.written_by(shared)
        with self._code.block("if ({0})", ir.Index.of(_IS_FIRST)):
            self._write(shared)
        self._nests.memory.forget(kept)
        self._write(body)
        self._lives.update(dict.fromkeys(kept, (0, math.inf)))

        names: dict[object, str] = {buffer: f"{buffer.name or 'array'}_{i}" for i, buffer in enumerate(self._outside)}
        names |= {ir.STEPS: "steps", _IS_FIRST: "is_first"}
        head, below = [], 1
        for i, cut in reversed(list(enumerate(cuts))):
            names |= {cut.number: f"tile{i}", cut.first: f"row{i}"}
            last = cut.extent - cut.size
            head.append(f"  ptrdiff_t tile{i} = task / {below} % {cut.number.extent};")
            head.append(f"  ptrdiff_t row{i} = tile{i} * {cut.size} < {last} ? tile{i} * {cut.size} : {last};")
            below *= cut.number.extent or 1
        renderer = Renderer(types, self._code, [], names, program.results, kept, self._lookahead(body))
        lines = renderer.lines()
        rooms = self._rooms(renderer.in_memory, self._bytes_of)
        total = max((room.end for room in rooms.values()), default=0) + 2 * _LINE  # A load may run past the end.
        for buffer, room in rooms.items():
            scalar = types.scalar(buffer.dtype)
            head.append(f"  {scalar} *{renderer.name(buffer, 't')} = ({scalar} *)(scratch + {room.start});")
        pointers = [
            "const " * (buffer in program.operands)
            + f"{types.scalar(ir.UINT8 if buffer.dtype == ir.BOOL else buffer.dtype)} *restrict {names[buffer]}"
            for buffer in self._outside
        ]
        rest = "ptrdiff_t steps, ptrdiff_t task, int is_first, Services *services"
        passed = "".join(f"buffers[{i}], " for i in range(len(pointers)))
        text = [
            *(f"#include <{header}.h>" for header in ("math", "stddef", "stdint")),
            _SERVICES,
            *types.definitions.values(),
            f"static __attribute__((noinline)) void run({', '.join([*pointers, 'char *restrict scratch', rest])}) {{",
            *head,
            *lines,
            "}",
            f"void funcrnn_task(void *const *buffers, char *scratch, {rest}) {{",
            f"  run({passed}scratch, steps, task, is_first, services);",
            "}\n",
        ]
        return TaskSource("\n".join(text), total, self._layouts, tuple(self._routines))

    def _lookahead(self, body: Sequence[ir.Instruction]) -> dict[ir.Axis, int]:
        steps = min(math.ceil(_MEMORY_LATENCY * self._tiling.tasks / max(self._tiling.cycles, 1)), _FURTHEST_AHEAD)
        loops = (part for part in ir.walk(body) if isinstance(part, ir.Repeat) and part.count.terms and part.per == 1)
        return {part.counter: -steps if part.reverse else steps for part in loops}

    def _bytes_of(self, buffer: ir.Buffer) -> int:
        size = round_up(self._layouts[buffer].elements(buffer) * self._types.held_as(buffer.dtype).itemsize, _LINE)
        # Arrays a multiple of 4 KB apart would be taken for each other by the processor's store buffer.
        return size + 5 * _LINE * (size % 2048 == 0)
