"""From a row program to the plainest instructions that run it, and the arrays of the native call."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from funcrnn.engine.program import rows as ir
from funcrnn.engine.program.rows import Span
from funcrnn.engine.targets.cpu import formats, library
from funcrnn.engine.targets.cpu.code import (
    ColumnSum,
    Copy,
    Factor,
    Formula,
    Instruction,
    Join,
    MatrixProducts,
    OuterProducts,
    Phase,
    Plan,
    RowLayout,
    RowOperation,
)


class Translation:
    """The call's arrays are numbered: streams, states, contexts, vectors, matrices, literals, and then the results."""

    def __init__(self, program: ir.Program, operands: ir.Operands) -> None:
        self.program, self.operands, self.code = program, operands, Plan()
        self.arguments: list[Any] = []
        self.results: list[jax.ShapeDtypeStruct] = []
        self._values: list[Span] = []
        self._computed: dict[Any, Span] = {}
        self._pieces: dict[int, list[Span]] = {}

        self._streams = [self._argument(a, _layout(s)) for a, s in zip(operands.streams, program.streams, strict=True)]
        self._states = [self._first_state(state) for state in operands.states]
        self._contexts = [self._argument(context, RowLayout.PER_ROW) for context in operands.contexts]
        self._vectors = [self._argument(vector, RowLayout.SHARED) for vector in operands.vectors]
        self._first_matrix = len(self.arguments)
        self._offered = library.loaded().formats[library.chosen_instruction_set()]
        self.arguments += [m if program.dtype == np.float32 else m.astype(program.dtype) for m in operands.matrices]
        self.formats = {
            index: formats.of_product(value, self.arguments[self._first_matrix + value.matrix].dtype, self._offered)
            for index, value in enumerate(program.values)
            if isinstance(value, ir.Product)
        }
        self._literals = self._literal_rows()
        self.code.active = None if program.active is None else self._streams[program.active].value

        for value in program.values:
            self._values.append(self._translate(value))
        last_states = [self._result_rows(state.width, program.dtype, RowLayout.PER_ROW) for state in self._states]
        for stream, span in program.outputs:
            self._output(stream, self._read(span))
        for term in program.sums:
            self._sum(term)
        self._next_states()
        for last, state in zip(last_states, self._states, strict=True):
            self.code.instructions.append(Copy(last, [state], phase=Phase.FINISH))
        self.code.prune()

    def _argument(self, array: Any, layout: RowLayout) -> Span:
        self.arguments.append(array)
        return self.code.new_buffer(array.shape[-1], layout, len(self.arguments) - 1)

    def _result(self, shape: tuple[int, ...], dtype: np.dtype) -> int:
        self.results.append(jax.ShapeDtypeStruct(shape, dtype))
        return len(self.arguments) + len(self.results) - 1

    def _result_rows(self, width: int, dtype: np.dtype, layout: RowLayout) -> Span:
        rows, steps = self.operands.rows, self.operands.steps
        leading = {
            RowLayout.PER_ROW: (rows,),
            RowLayout.TIME_MAJOR: (steps, rows),
            RowLayout.BATCH_MAJOR: (rows, steps),
        }[layout]
        return self.code.new_buffer(width, layout, self._result((*leading, width), dtype))

    def _first_state(self, array: Any) -> Span:
        first = self._argument(array, RowLayout.PER_ROW)
        state = self.code.new_buffer(first.width, RowLayout.SLOT)
        self.code.states.add(state.value)
        self.code.instructions.append(Copy(state, [first], phase=Phase.START))
        return state

    def _literal_rows(self) -> dict[int, Span]:
        """Each literal, repeated as often as any reader needs it, in one more argument."""
        program = self.program
        widths = {index: 1 for index, value in enumerate(program.values) if isinstance(value, ir.Literal)}
        spans = [span for value in program.values for span in ir.operands_of(value)]
        for span in [*spans, *program.next_states, *(span for _, span in program.outputs)]:
            if span.value in widths:
                widths[span.value] = max(widths[span.value], span.width)
        if not widths:
            return {}
        padded = [-(-width // 16) * 16 for width in widths.values()]  # Each starts on a cache line.
        numbers = [value.number for value in program.values if isinstance(value, ir.Literal)]
        with np.errstate(over="ignore"):
            row = self._argument(np.repeat(np.asarray(numbers, program.dtype), padded), RowLayout.SHARED)
        starts = np.cumsum([0, *padded]).tolist()
        return {index: Span(row.value, start, 1) for index, start in zip(widths, starts, strict=False)}

    def _compute(self, kind: Callable[..., Instruction], width: int, sources: list[Span], *details: Any) -> Span:
        key = (kind, width, *sources, repr(details))
        if key not in self._computed:
            self._computed[key] = self.code.new_buffer(width)
            self.code.instructions.append(kind(self._computed[key], sources, *details))
        return self._computed[key]

    def _read(self, span: Span) -> Span:
        whole = self._values[span.value]
        if span.value in self._literals:
            return whole._replace(width=span.width)
        columns = self._narrowed(Span(whole.value, whole.start + span.start, 1 if span.repeated else span.width))
        return columns if columns.width == span.width else self._compute(RowOperation, span.width, [columns], "repeat")

    def _narrowed(self, span: Span) -> Span:
        """Columns that lie within one piece of a concatenation are read from that piece."""
        start = span.start
        for piece in self._pieces.get(span.value, ()):
            if 0 <= start <= piece.width - span.width:
                return self._narrowed(Span(piece.value, piece.start + start, span.width))
            start -= piece.width
        return span

    def _translate(self, value: ir.Value) -> Span:
        sources = [self._read(span) for span in ir.operands_of(value)]
        match value:
            case ir.Input():
                dtype, stream = np.dtype(self.program.streams[value.index].dtype), self._streams[value.index]
                if dtype == self.program.dtype:
                    return stream
                return self._compute(RowOperation, value.width, [stream], f"from_{dtype}")
            case ir.Carried():
                return self._states[value.index]
            case ir.Context():
                return self._contexts[value.index]
            case ir.Vector():
                return self._vectors[value.index]
            case ir.Literal():
                return self._literals[len(self._values)]
            case ir.Map():
                formula = f"{value.operation}({','.join('_' * len(sources))})"
                return self._compute(Formula, value.width, sources, formula)
            case ir.Reduce():
                return self._compute(Formula, 1, sources, f"reduce_{value.operation}(_)")
            case ir.Concat():
                joined = self._compute(Join, value.width, sources)
                self._pieces[joined.value] = sources
                return joined
            case ir.Product():
                matrix = Factor(self._first_matrix + value.matrix, value.transposed, value.operand.width)
                return self._compute(MatrixProducts, value.width, sources, [matrix], self.formats[len(self._values)])

    def _output(self, stream: ir.Stream, source: Span) -> None:
        dtype = np.dtype(stream.dtype)
        if dtype.itemsize == 2:
            source = self._compute(Formula, source.width, [source], f"round_{dtype}(_)")
        target = self._result_rows(stream.width, dtype, _layout(stream))
        write = Copy(target, [source]) if dtype == self.program.dtype else RowOperation(target, [source], f"to_{dtype}")
        self.code.instructions.append(write)

    def _sum(self, term: ir.Sum) -> None:
        factors = [self._read(span) for span in (term.right, term.left) if span]
        result = self._result(tuple(factor.width for factor in reversed(factors)), self.program.dtype)
        format = formats.of_sum(term, self.program.dtype, self._offered)
        self.code.instructions.append(
            OuterProducts(None, factors, [result], format) if term.left else ColumnSum(None, factors, result)
        )

    def _next_states(self) -> None:
        changed = [
            (s, n) for s, n in zip(self._states, map(self._read, self.program.next_states), strict=True) if s != n
        ]
        # All change at once, so a state that becomes another is set aside first.
        sources = [self._compute(Copy, n.width, [n]) if n.value in self.code.states else n for _, n in changed]
        self.code.instructions += [Copy(s, [n]) for (s, _), n in zip(changed, sources, strict=True)]


def _layout(stream: ir.Stream) -> RowLayout:
    return RowLayout.TIME_MAJOR if stream.time_major else RowLayout.BATCH_MAJOR
