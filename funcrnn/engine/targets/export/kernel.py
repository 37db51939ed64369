"""The loop of a stream, for one width of vector."""

from __future__ import annotations

import collections
import dataclasses
import math
import re
from collections.abc import Mapping, Sequence

import numpy as np

from funcrnn.engine.passes.layout import BufferLayout, Layouts
from funcrnn.engine.passes.schedule import NestSchedule
from funcrnn.engine.passes.tiles import Tiling
from funcrnn.engine.program import tensors as ir
from funcrnn.engine.program.stream import StreamProgram
from funcrnn.engine.targets.c.code import Code
from funcrnn.engine.targets.c.functions import Operations
from funcrnn.engine.targets.c.source import BodyWriter, Machine, scheduled
from funcrnn.engine.targets.export.constants import Packed
from funcrnn.engine.targets.export.printing import ReadableRenderer
from funcrnn.engine.targets.export.scalars import ScalarOperations, ScalarTypes
from funcrnn.values import round_up

PLAIN = Machine(vector_bytes=0, registers=16, threads=1)
_LONGEST_PLAIN_NEST = 24  # Flash is scarce.
_MOST_VECTORS_COPIED = 8
_LARGE_MATRIX = 2048


@dataclasses.dataclass(frozen=True)
class Kernel:
    """Attributes:
    lines: the body of a function that has `steps`, the buffers by their names, and the scratch.
    scratch: for each type, the length of an array that is named by `scratch_name`.
    strips: the width of the strips of each constant that is cut into them.
    """

    lanes: int
    definitions: tuple[str, ...]
    lines: tuple[str, ...]
    scratch: dict[np.dtype, int]
    strips: dict[ir.Buffer, int] = dataclasses.field(default_factory=dict)

    @property
    def scratch_bytes(self) -> int:
        return sum(dtype.itemsize * length for dtype, length in self.scratch.items())


def c_type(dtype: np.dtype) -> str:
    """Of an array that is not a temporary."""
    return ScalarTypes().scalar(ir.UINT8 if dtype == ir.BOOL else dtype)


def scratch_name(dtype: np.dtype) -> str:
    return f"scratch_{dtype.name}"


def kernel(packed: Packed, machine: Machine, names: Mapping[ir.Buffer, str], in_strips: bool = False) -> Kernel:
    """A padded constant of several dimensions is declared as a matrix, and any other as a vector.

    With `in_strips`, a large one is a vector too, in the very order in which this width reads it.
    """
    stream, plain = packed.stream, not machine.vector_bytes
    body, homes = _with_large_states_in_place(stream, _MOST_VECTORS_COPIED * max(machine.vector_bytes // 4, 1))
    operands = (*stream.inputs, *(buffer for buffer in stream.constants if buffer not in packed.padded))
    tiling = Tiling(ir.TensorProgram(operands, (*stream.states, *stream.outputs), body), (), {}, {}, 0)
    body, types, schedules, limit = scheduled(tiling, machine, (), _LONGEST_PLAIN_NEST if plain else math.inf)
    ops = ScalarOperations(Code(), ScalarTypes()) if plain else Operations(Code(), types)
    layouts = Layouts(tiling, schedules, types.lanes)
    layouts.update((buffer, BufferLayout(tuple(range(len(buffer.shape))), types.lanes)) for buffer in packed.padded)
    strips = _strips(packed, schedules, types.lanes) if in_strips else {}
    layouts.update((buffer, layouts[buffer]._replace(width=width, panels=True)) for buffer, width in strips.items())
    row_lengths = {b: round_up(b.shape[-1], types.lanes) for b in packed.padded - set(strips) if len(b.shape) > 1}
    stems = {
        own: "state_" + names[state].rpartition(">")[2].removeprefix("state_") + "_" for own, state in homes.items()
    }
    written = _KernelWriter(tiling, ops, layouts, schedules, limit).kernel(body, names, row_lengths, stems)
    return dataclasses.replace(written, strips=strips)


def _strips(packed: Packed, schedules: Mapping[ir.Nest, NestSchedule], lanes: int) -> dict[ir.Buffer, int]:
    widths: dict[ir.Buffer, set[int]] = collections.defaultdict(set)
    for nest, (vector, blocks, _) in schedules.items():
        for load in nest.accesses:
            if load.buffer in packed.padded and len(load.indices) > 1 and load.buffer.size > _LARGE_MATRIX:
                widths[load.buffer].add(blocks[vector] * lanes if vector and load.indices[-1].axis is vector else 0)
    return {buffer: min(own) for buffer, own in widths.items() if len(own) == 1 and 0 < min(own) < buffer.shape[-1]}


def _with_large_states_in_place(
    stream: StreamProgram, largest: int
) -> tuple[tuple[ir.Instruction, ...], dict[ir.Buffer, ir.Buffer]]:
    """The body, and the state of which each temporary is a copy. A copy of a small one stays in registers."""
    homes = {
        store.target.buffer: load.buffer
        for part in stream.body
        if isinstance(part, ir.Nest) and (store := part.stores[0]).target.buffer not in stream.states
        for load in store.loads
    }
    large = {own: state for own, state in homes.items() if own.shape == state.shape and own.size > largest}
    needed = [p for p in stream.body if not isinstance(p, ir.Nest) or all(a.buffer not in large for a in p.accesses)]
    return ir.renamed(needed, large), homes


class _KernelWriter(BodyWriter):
    def kernel(
        self,
        body: Sequence[ir.Instruction],
        names: Mapping[ir.Buffer, str],
        row_lengths: Mapping[ir.Buffer, int],
        stems: Mapping[ir.Buffer, str],
    ) -> Kernel:
        types, results = self._types, self._tiling.program.results
        self._write(body)
        renderer = ReadableRenderer(types, self._code, {**names, ir.STEPS: "steps"}, results, row_lengths, stems)
        lines, head, scratch = renderer.lines(), [], {}
        for dtype in dict.fromkeys(types.held_as(buffer.dtype) for buffer in renderer.in_memory):
            rooms = self._rooms([b for b in renderer.in_memory if types.held_as(b.dtype) == dtype], self._length_of)
            scratch[dtype] = max(room.end for room in rooms.values()) + types.lanes - 1  # A load may run past the end.
            head += (
                f"  {types.scalar(dtype)} *const {renderer.name(buffer, 't')} = {scratch_name(dtype)} + {room.start};"
                for buffer, room in rooms.items()
            )
        words, definitions = _words("\n".join(lines)), []
        for name, definition in reversed(types.definitions.items()):
            if {name, f"{name}_in_memory"} & words:
                words |= _words(definition)
                definitions.append(definition)
        stems_of_names = dict.fromkeys(["steps", *(name.partition("-")[0] for name in names.values())])
        head += (f"  (void){name};" for name in stems_of_names if name not in words)
        return Kernel(types.lanes, tuple(reversed(definitions)), (*head, *lines), scratch)

    def _length_of(self, buffer: ir.Buffer) -> int:
        return round_up(self._layouts[buffer].elements(buffer), self._types.lanes)


def _words(text: str) -> set[str]:
    return set(re.findall(r"\w+", text))
