"""The interpreter's form of a row program: instructions that read and write columns of buffers. See native/plan.h."""

from __future__ import annotations

import collections
import enum
from dataclasses import dataclass, field
from typing import NamedTuple

from funcrnn.engine.graph.reach import leading_to, reachable
from funcrnn.engine.program.rows import Span
from funcrnn.engine.targets.cpu.formats import Format


class RowLayout(enum.IntEnum):
    """Where a buffer's rows lie: the first four in an array of the call, the others in scratch memory."""

    SHARED = 0
    PER_ROW = 1
    TIME_MAJOR = 2
    BATCH_MAJOR = 3
    TILE = 4
    SLOT = 5
    BLOCK = 6


class Phase(enum.IntEnum):
    """START and FINISH run once. BEFORE and AFTER run on a block of steps at once, around the steps of the LOOP."""

    START = 0
    BEFORE = 1
    LOOP = 2
    AFTER = 3
    FINISH = 4


@dataclass
class RowBuffer:
    """Some columns for each row. A temporary has no layout until its lifetime is known."""

    width: int
    layout: RowLayout | None = None
    array: int | None = None


@dataclass(eq=False)
class Instruction:
    """Here the `value` of a span is the number of a buffer. Only sums have no target."""

    target: Span | None
    sources: list[Span]
    phase: Phase = field(default=Phase.LOOP, kw_only=True)

    @property
    def spans(self) -> list[Span]:
        return [self.target, *self.sources] if self.target else self.sources

    @property
    def is_rowwise(self) -> bool:
        return not isinstance(self, MatrixProducts | OuterProducts)


@dataclass(eq=False)
class RowOperation(Instruction):
    """An entry of the library's table."""

    operation: str


@dataclass(eq=False)
class Formula(RowOperation):
    """One whose name is an expression, such as "add(mul(_,_),_)". It may write over a source."""


@dataclass(eq=False)
class Copy(Formula):
    operation: str = "copy(_)"


@dataclass(eq=False)
class Join(Instruction):
    """The sources side by side. It becomes copies before it is encoded."""


@dataclass(eq=False)
class Narrow(Instruction):
    """Makes the words that a matrix unit takes for its left factor."""

    format: Format


class Factor(NamedTuple):
    """The right factor of a product. `scales` is the array, and the place in it, of a factor for each column."""

    array: int
    transposed: bool
    depth: int
    scales: tuple[int, int] | None = None


@dataclass(eq=False)
class MatrixProducts(Instruction):
    """A source for each matrix, and then perhaps an addend."""

    matrices: list[Factor]
    format: Format


@dataclass(eq=False)
class ColumnSum(Instruction):
    """Adds its source, over all rows and steps, to the array `result`."""

    result: int


@dataclass(eq=False)
class OuterProducts(Instruction):
    """The right factor, and then a left factor for each of the arrays to which a sum goes."""

    results: list[int]
    format: Format


@dataclass
class Plan:
    """Each instruction follows those that it reads from. Until storage is shared, a temporary has one writer."""

    buffers: list[RowBuffer] = field(default_factory=list)
    instructions: list[Instruction] = field(default_factory=list)
    states: set[int] = field(default_factory=set)
    """The buffers that are carried. The last instructions of the loop copy the next states into them."""
    active: int | None = None

    def new_buffer(self, width: int, layout: RowLayout | None = None, array: int | None = None) -> Span:
        self.buffers.append(RowBuffer(width, layout, array))
        return Span(len(self.buffers) - 1, 0, width)

    def is_temporary(self, span: Span | None) -> bool:
        return span is not None and self.buffers[span.value].layout is None

    def is_whole(self, span: Span) -> bool:
        return span.width == self.buffers[span.value].width

    def updates_state(self, instruction: Instruction) -> bool:
        return instruction.target is not None and instruction.target.value in self.states

    def private_writers(self) -> dict[Span, Instruction]:
        """The writer of each temporary that is read once, and whole."""
        reads = collections.Counter(span.value for each in self.instructions for span in each.sources)
        return {
            each.target: each
            for each in self.instructions
            if each.target and self.is_temporary(each.target) and reads[each.target.value] == 1
        }

    def downstream(self, buffers: set[int]) -> set[int]:
        """These buffers, and the temporaries computed from them within a step."""
        writers = self._writers()
        return leading_to(buffers, writers, lambda buffer: (span.value for span in writers[buffer].sources))

    def upstream(self, wanted: list[Instruction]) -> set[Instruction]:
        """These instructions, and those of the same step that they need."""
        writers = self._writers()
        return reachable(wanted, lambda each: (writers[span.value] for span in each.sources if span.value in writers))

    def _writers(self) -> dict[int, Instruction]:
        return {each.spans[0].value: each for each in self.instructions if self.is_temporary(each.target)}

    def prune(self) -> None:
        """Drops the instructions that lead to no result."""
        live = self.upstream([each for each in self.instructions if not self.is_temporary(each.target)])
        self.instructions = [each for each in self.instructions if each in live]
