"""What the passes know of the machine, and what they have decided so far."""

from __future__ import annotations

import dataclasses
import math
from typing import NamedTuple

from funcrnn.engine.program import tensors as ir
from funcrnn.engine.program.products import InstructionSet


class Machine(NamedTuple):
    """`cache_bytes` is what a core's second cache keeps from step to step. Without `kernels`, products stay nests."""

    vector_bytes: int
    registers: int
    threads: int
    cache_bytes: int = 0
    kernels: InstructionSet | None = None


class Cut(NamedTuple):
    """`extent` rows in tiles of `size`. A task has the tile `number`, which starts at the row `first`.

    If it `overlaps`, the last tile starts early enough to be whole, and repeats some rows. Otherwise it is shorter.
    """

    extent: int
    size: int
    number: ir.Axis
    first: ir.Axis
    overlaps: bool = True


class RowOrder(NamedTuple):
    """Rows are given to the tiles by their lengths, so that those of a tile end in turn.

    Attributes:
        operand: the row for each place in the tiles. The caller makes it, and passes it after the other operands.
        ranks: for each place, how many rows are to be longer than its own.
    """

    operand: ir.Buffer
    ranks: tuple[int, ...]


@dataclasses.dataclass(frozen=True)
class Tiling:
    """A program that is cut into tasks.

    Attributes:
        program: one task. Its operands and results are whole, and in the order of the original's.
        innermost: the dimension of a buffer that should be contiguous, where that is not simply its last.
        shares: the dimensions that a result has gained, over which it must be summed.
        cycles: for one step of all tasks.
        rows: the cut of the batch, if any pass needs to know it.
        row_axes: the axes and counters that count the rows of that tile.
        setup: what runs once, before the tasks.
        members: the threads that share the work inside one task's step.
    """

    program: ir.TensorProgram
    cuts: tuple[Cut, ...]
    innermost: dict[ir.Buffer, int]
    shares: dict[ir.Buffer, tuple[int, ...]]
    cycles: float = 0
    rows: Cut | None = None
    row_axes: frozenset[ir.Axis] = frozenset()
    order: RowOrder | None = None
    setup: tuple[ir.Call, ...] = ()
    members: int = 1

    @property
    def tasks(self) -> int:
        return math.prod(cut.number.extent or 1 for cut in self.cuts)

    def with_body(self, body: tuple[ir.Instruction, ...]) -> Tiling:
        return dataclasses.replace(self, program=dataclasses.replace(self.program, body=body))


def last_dimension(buffer: ir.Buffer) -> int | None:
    return next((i for i in reversed(range(len(buffer.shape))) if buffer.shape[i] != 1), None)


def fixed_operands(program: ir.TensorProgram) -> set[ir.Buffer]:
    return {buffer for buffer in program.operands if None not in buffer.shape}


def widest_float(program: ir.TensorProgram) -> int:
    """In bytes. Every vector has as many lanes as one of these numbers."""
    stores = (store for nest in ir.nests_of(program.body) for store in nest.stores)
    return 8 if any(part.dtype == ir.FLOAT64 for store in stores for part in store.parts) else 4


def lanes_for(program: ir.TensorProgram, machine: Machine) -> int:
    return max(1, machine.vector_bytes // widest_float(program))
