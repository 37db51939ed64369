"""Prints a task as a C file: one function for the loop, and one for each of its parts."""

from __future__ import annotations

import collections
import dataclasses
import math
import re
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from funcrnn.engine.passes import cost
from funcrnn.engine.passes.layout import Layouts
from funcrnn.engine.passes.pipeline import Plan
from funcrnn.engine.passes.plan import widest_float
from funcrnn.engine.passes.scratch import Room
from funcrnn.engine.program import tensors as ir
from funcrnn.engine.runtime import installed
from funcrnn.engine.targets.c.body import FOR_EVER, BodyWriter
from funcrnn.engine.targets.c.code import Code
from funcrnn.engine.targets.c.functions import Operations
from funcrnn.engine.targets.c.nests import NestWriter
from funcrnn.engine.targets.c.render import Renderer
from funcrnn.engine.targets.c.vectors import VectorTypes
from funcrnn.values import round_up

# `runtime/native/task.h` declares the same.
_SERVICES = """typedef struct Services {
  int (*call)(struct Services *, int64_t routine, void *const *buffers, const int64_t *settings);
  void (*share)(struct Services *, int (*work)(const void *, ptrdiff_t), const void *frame, ptrdiff_t pieces);
} Services;"""
_IS_FIRST, _TASK = ir.Axis(), ir.Axis()


@dataclasses.dataclass(frozen=True)
class TaskSource:
    """Defines `funcrnn_task(buffers, scratch, steps, task, is_first, services)`.

    `is_first` says that the scratch is new, and task -1 is the setup. The code calls each of `routines` by its place
    in that list, and reads no operand in `unused`.
    """

    text: str
    scratch_bytes: int
    layouts: Layouts
    routines: tuple[str, ...]
    unused: frozenset[ir.Buffer]
    tasks: int
    has_setup: bool

    def words(self, library: np.ndarray, workers: int = 1, members: int = 1) -> np.ndarray:
        """All that `runtime/native/generated.h` needs: for so many threads with tasks, each in a team of `members`."""
        names = installed.as_words(self.routines)
        header = self.tasks, workers, members, self.scratch_bytes, self.has_setup, len(self.routines), len(names)
        return np.concatenate([np.array(header, np.int64), names, library])


class _Parameter(NamedTuple):
    """`thing` is the buffer or the axis that it stands for, if any."""

    type: str
    name: str
    thing: Any = None

    @property
    def declaration(self) -> str:
        return f"{self.type}restrict {self.name}" if self.type.endswith("*") else f"{self.type} {self.name}"


class _Function(NamedTuple):
    """It gives 1 if a routine has failed. `temporaries` has the names of those that it finds in the scratch."""

    name: str
    parameters: list[_Parameter]
    temporaries: dict[ir.Buffer, str]
    lines: list[str]
    pieces: int = 1


class TaskWriter(BodyWriter):
    def __init__(self, plan: Plan) -> None:
        types = VectorTypes(plan.lanes, np.dtype(f"i{widest_float(plan.tiling.program)}"))
        ops = Operations(Code(), types, is_repeatable=plan.tiling.program.is_repeatable)
        super().__init__(plan.tiling, ops, plan.layouts, plan.schedules, plan.limit)
        self._once, body = plan.once, plan.body
        self._routines: dict[str, int] = {}
        self._parts: list[_Function] = []
        self._copies: dict[ir.Buffer, int] = {}  # Of the temporaries that each thread of a part needs for itself.
        self._uses = _count_uses([*plan.once, *body])
        swaps = (part for part in ir.walk(body) if isinstance(part, ir.Swap))
        self._swapped = dict.fromkeys(buffer for swap in swaps for buffer in (swap.one, swap.other))
        self._ahead = self._lookahead(body)

        self._names: dict[Any, str] = {own: f"{own.name or 'array'}_{i}" for i, own in enumerate(self._outside)}
        self._numbers = {ir.STEPS: "steps"}
        for i, cut in enumerate(plan.tiling.cuts):
            self._numbers |= {cut.number: f"tile{i}", cut.first: f"row{i}"}

    def source(self) -> TaskSource:
        main = self._main()
        functions = [*self._parts, main]
        temporaries = list(dict.fromkeys(buffer for function in functions for buffer in function.temporaries))
        rooms = self._rooms(temporaries, lambda buffer: self._bytes_of(buffer) * self._copies.get(buffer, 1))
        scratch_bytes = max((room.end for room in rooms.values()), default=0) + 2 * cost.LINE  # A load may run over.

        places = {buffer: f"buffers[{i}]" for i, buffer in enumerate(self._outside)}
        arguments = ", ".join(places.get(own.thing, own.name) for own in main.parameters)
        rest = "char *scratch, ptrdiff_t steps, ptrdiff_t task, int is_first, Services *services"
        text = [
            *(f"#include <{header}.h>" for header in ("math", "stddef", "stdint")),
            _SERVICES,
            *self._types.definitions.values(),
            *(line for function in functions for line in self._definition(function, rooms)),
            f"void funcrnn_task(void *const *buffers, {rest}) {{",
            f"  run({arguments});",
            "}\n",
        ]
        unused = set(self._tiling.program.operands) - {own.thing for own in main.parameters}
        described = tuple(self._routines), frozenset(unused), self._tiling.tasks, bool(self._tiling.setup)
        return TaskSource("\n".join(text), scratch_bytes, self._layouts, *described)

    # The function for the whole loop

    def _main(self) -> _Function:
        tiling, kept = self._tiling, ir.written_by(self._once)
        if tiling.setup:
            with self._code.block("if ({0} < 0)", ir.Index.of(_TASK)):
                self._write(tiling.setup)
                self._code.act("return 0;")
        with self._code.block("if ({0})", ir.Index.of(_IS_FIRST)):
            self._write(self._once)
        self._nests.memory.forget(kept)
        self._write(tiling.program.body)
        self._lives.update(dict.fromkeys([*kept, *self._swapped], FOR_EVER))

        names = {**self._names, **self._numbers, _IS_FIRST: "is_first", _TASK: "task"}
        renderer = Renderer(self._types, self._code, [], names, tiling.program.results, kept, self._ahead)
        lines = [*self._tile_numbers(), *renderer.lines()]
        words = _words(lines)
        parameters = [self._pointer(own, names[own]) for own in self._outside if names[own] in words]
        parameters += [_Parameter("char *", "scratch"), _Parameter("Services *", "services")]
        parameters += [_Parameter("ptrdiff_t", name) for name in ("steps", "task", "is_first")]
        named = {buffer: renderer.name(buffer, "t") for buffer in renderer.in_memory}
        return _Function("run", parameters, {own: name for own, name in named.items() if name in words}, lines)

    def _tile_numbers(self) -> list[str]:
        lines, below = [], 1
        for i, cut in reversed(list(enumerate(self._tiling.cuts))):
            first, last = f"tile{i} * {cut.size}", cut.extent - cut.size
            lines.append(f"  ptrdiff_t tile{i} = task / {below} % {cut.number.extent};")
            lines.append(f"  ptrdiff_t row{i} = {f'{first} < {last} ? {first} : {last}' if cut.overlaps else first};")
            below *= cut.number.extent or 1
        return lines

    def _lookahead(self, body: Sequence[ir.Instruction]) -> dict[ir.Axis, int]:
        """For each counter of steps, how far ahead its arrays are fetched."""
        cycles = max(self._tiling.cycles / self._tiling.tasks, 1)
        steps = min(math.ceil(cost.MEMORY_LATENCY / cycles), cost.FURTHEST_AHEAD)
        loops = [part for part in ir.walk(body) if isinstance(part, ir.Repeat) and part.follows_steps]
        return {loop.counter: -steps if loop.reverse else steps for loop in loops if loop.per == 1}

    # Instructions

    def _write_other(self, part: ir.Instruction) -> None:
        if isinstance(part, ir.Call):
            self._write_call(part)
        elif isinstance(part, ir.Swap):
            self._code.act("{{ void *other = {0}; {0} = {1}; {1} = other; }}", part.one, part.other)
        elif isinstance(part, ir.Part):
            self._write_part(part)
        else:
            super()._write_other(part)
        self._nests.memory.forget(ir.written_by([part]))
        self._use(ir.buffers_of(part))

    def _write_call(self, call: ir.Call) -> None:
        number = self._routines.setdefault(call.routine, len(self._routines))
        settings = [self._nests.index(ir.Index(s) if isinstance(s, int) else s) for s in call.settings]
        pointers = _braced(f"(void *){{{i}}}" for i in range(len(call.buffers)))
        integers = _braced(f"{{{len(call.buffers) + i}}}" for i in range(len(settings)))
        calling = f"services->call(services, {number}, (void *[]){pointers}, (int64_t[]){integers})"
        self._code.act(f"if ({calling}) return 1;", *call.buffers, *settings)

    def _write_part(self, part: ir.Part) -> None:
        uses = _count_uses(part.body)
        shared = [own for own in uses if uses[own] < self._uses[own] and own not in self._names]
        function = self._function_for(part, shared)
        self._parts.append(function)

        parameters = function.parameters[:-1]  # The last is the piece.
        things = [ir.Index.of(own.thing) if isinstance(own.thing, ir.Axis) else own.thing for own in parameters]
        arguments = [own.name if own.thing is None else f"{{{i}}}" for i, own in enumerate(parameters)]
        if function.pieces == 1:
            statement = f"if ({function.name}({', '.join([*arguments, '0'])})) return 1;"
        else:
            frame = _braced(f"(intptr_t)({argument})" for argument in arguments)
            statement = f"services->share(services, {function.name}_piece, (intptr_t[]){frame}, {function.pieces});"
        self._code.act(statement, *(ir.Index() if thing is None else thing for thing in things), *shared)

    def _function_for(self, part: ir.Part, shared: Sequence[ir.Buffer]) -> _Function:
        """The `shared` temporaries are used outside it too."""
        outer, start = (self._code, self._nests), self._clock
        self._code = code = Code()
        ops = Operations(code, self._types, is_repeatable=self._tiling.program.is_repeatable)
        self._nests = NestWriter(ops, self._layouts, set(self._outside))
        self._nests.counters = outer[1].counters
        self._write(part.body)
        self._code, self._nests = outer

        numbers = self._numbers | {loop.counter: f"turn{i}" for i, loop in enumerate(self._open_loops)}
        named = {buffer: f"shared{i}" for i, buffer in enumerate(shared)}
        names = {**self._names, **numbers, **named, part.piece: "piece"}
        in_steps = any(loop.follows_steps for loop in self._open_loops)
        outputs = [*self._tiling.program.results, *shared]
        renderer = Renderer(self._types, code, [], names, outputs, (), self._ahead, in_steps)
        lines = renderer.lines()
        words = _words(lines)
        named |= {buffer: renderer.name(buffer, "t") for buffer in renderer.in_memory}

        passed = [own for own in (*self._outside, *self._swapped) if names.get(own) in words]
        parameters = [self._pointer(own, names[own]) for own in passed]
        parameters += [_Parameter("ptrdiff_t", name, axis) for axis, name in numbers.items() if name in words]
        parameters += [_Parameter("char *", "scratch"), _Parameter("Services *", "services")]
        temporaries = {own: name for own, name in named.items() if name in words and own not in self._swapped}
        pieces = part.piece.extent or 1
        if pieces > 1:
            self._keep_apart(part, renderer.in_memory, start)
        piece = _Parameter("ptrdiff_t", "piece")
        return _Function(f"part{len(self._parts)}", [*parameters, piece], temporaries, lines, pieces)

    def _keep_apart(self, part: ir.Part, in_memory: Iterable[ir.Buffer], start: int) -> None:
        """Threads do not keep pace, so nothing in their part may take the room of anything else in it."""
        for buffer, (born, last) in self._lives.items():
            if last >= start:
                self._lives[buffer] = min(born, start), self._clock
        flags = {inner.flag for inner in ir.walk(part.body) if isinstance(inner, ir.Branch)}
        in_bands = ir.used_by(part.body) - flags
        self._copies.update((buffer, part.piece.extent or 1) for buffer in in_memory if buffer not in in_bands)

    # Text

    def _pointer(self, buffer: ir.Buffer, name: str) -> _Parameter:
        is_outside = buffer in self._names
        scalar = self._types.scalar(ir.UINT8 if buffer.dtype == ir.BOOL and is_outside else buffer.dtype)
        if buffer.dtype.name in ("bfloat16", "float16"):  # Only a routine reads those.
            scalar = "void"
        return _Parameter(
            f"const {scalar} *" if buffer in self._tiling.program.operands else f"{scalar} *", name, buffer
        )

    def _definition(self, function: _Function, rooms: dict[ir.Buffer, Room]) -> list[str]:
        declared = ", ".join(parameter.declaration for parameter in function.parameters)
        lines = [f"static __attribute__((noinline)) int {function.name}({declared}) {{"]
        for buffer, name in function.temporaries.items():
            scalar, start = self._types.scalar(buffer.dtype), str(rooms[buffer].start)
            if buffer in self._copies:
                start += f" + piece * {self._bytes_of(buffer)}"
            lines.append(f"  {scalar} *{name} = ({scalar} *)(scratch + {start});")
        lines += [*function.lines, "  return 0;", "}"]
        if function.pieces > 1:
            unpacked = [f"({own.type})given[{i}]" for i, own in enumerate(function.parameters[:-1])]
            lines += [
                f"static int {function.name}_piece(const void *frame, ptrdiff_t piece) {{",
                "  const intptr_t *given = frame;",
                f"  return {function.name}({', '.join([*unpacked, 'piece'])});",
                "}",
            ]
        return lines

    def _bytes_of(self, buffer: ir.Buffer) -> int:
        size = self._layouts[buffer].elements(buffer) * self._types.held_as(buffer.dtype).itemsize
        size = round_up(size, cost.LINE)
        # Arrays a multiple of 4 KB apart would be taken for each other by the processor's store buffer.
        return size + 5 * cost.LINE * (size % 2048 == 0)


def _count_uses(body: Sequence[ir.Instruction]) -> collections.Counter[ir.Buffer]:
    return collections.Counter(buffer for part in ir.walk(body) for buffer in ir.buffers_of(part))


def _braced(items: Iterable[str]) -> str:
    """An array's initialiser, as part of a template. C has no empty one."""
    return "{{" + (", ".join(items) or "0") + "}}"


def _words(lines: Sequence[str]) -> set[str]:
    return set(re.findall(r"\w+", "\n".join(lines)))
