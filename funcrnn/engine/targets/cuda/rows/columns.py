"""Builds the values of a row program from arrays of column numbers.

Each column of each value has a number. An array in the step is described by the number of the column that holds each of
its elements, so slicing, joining, reshaping and transposing it emit nothing: they only rearrange numbers.
"""

from __future__ import annotations

import bisect
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from funcrnn.engine.program.unfit import Unfit
from funcrnn.engine.targets.cuda.rows import program as ir

MOST_PIECES = 128
MIXES_ROWS = "works across the rows of the batch"


class Row(NamedTuple):
    """An array of the step, for one row of the batch.

    `columns` has the array's shape, but for size 1 on `axis`, which holds the rows. In a batch of one row `axis` is
    None: there the whole array belongs to that row, whatever its shape.
    """

    columns: np.ndarray
    axis: int | None


def one_row(shape: Sequence[int], axis: int | None) -> tuple[int, ...]:
    return tuple(1 if i == axis else size for i, size in enumerate(shape))


class Columns:
    """The values emitted so far."""

    def __init__(self) -> None:
        self.values: list[ir.Value] = []
        self._starts = [0]
        self._known: dict[str, int] = {}

    def emit(self, value: ir.Value) -> np.ndarray:
        """The columns of this value, which is added unless it is already there."""
        index = self._known.setdefault(repr(value), len(self.values))  # by repr, since 0.0 == -0.0 and nan != nan
        if index == len(self.values):
            self.values.append(value)
            self._starts.append(self._starts[-1] + value.width + 1)  # the gap keeps a run from spanning two values
        return self._starts[index] + np.arange(value.width)

    def literal(self, number: float) -> np.ndarray:
        return self.emit(ir.Literal(float(number))).reshape(())

    def map(self, operation: str, *operands: np.ndarray) -> np.ndarray:
        """An elementwise operation, with NumPy's broadcasting."""
        operands = tuple(np.broadcast_arrays(*operands))
        runs = [self._map_run(operation, spans) for spans in self._runs([operand.ravel() for operand in operands])]
        return np.concatenate(runs).reshape(operands[0].shape)

    def reduce(self, operation: str, groups: np.ndarray) -> np.ndarray:
        """Reduces the second of two axes: each group alone, or all side by side, whichever takes fewer values."""
        count, size = groups.shape
        alone, side_by_side = count * _pieces(groups[0]), size * _pieces(groups[:, 0])
        limit(count if alone < side_by_side else size)
        if alone < side_by_side:
            return np.concatenate([self.emit(ir.Reduce(operation, self.contiguous(group))) for group in groups])
        result = groups[:, 0]
        for column in groups.T[1:]:
            result = self.map(operation, result, column)
        return result

    def span(self, columns: np.ndarray) -> ir.Span:
        """One span that holds these columns in order."""
        pieces = [spans[0] for spans in self._runs([columns.ravel()])]
        return pieces[0] if len(pieces) == 1 else self._joined(pieces)

    def contiguous(self, columns: np.ndarray) -> ir.Span:
        """Like `span`, but never a repeated one."""
        span = self.span(columns)
        return self._joined([span]) if span.repeated else span

    def _joined(self, pieces: Sequence[ir.Span]) -> ir.Span:
        width = sum(piece.width for piece in pieces)
        return self._span_at(int(self.emit(ir.Concat(tuple(pieces), width))[0]), width, False)

    def _span_at(self, column: int, width: int, repeated: bool) -> ir.Span:
        value = bisect.bisect_right(self._starts, column) - 1
        return ir.Span(value, column - self._starts[value], width, repeated)

    def _columns_of(self, span: ir.Span) -> np.ndarray:
        return self._starts[span.value] + span.start + np.arange(span.width) * (not span.repeated)

    def _runs(self, operands: Sequence[np.ndarray]) -> Iterator[list[ir.Span]]:
        """Cuts equally long operands into the longest runs over which each is a span."""
        table = np.stack(operands)
        if not table.size:
            raise Unfit("has an empty operand")
        strides = np.diff(table, axis=1)
        start = count = 0
        while start < table.shape[1]:
            rest = strides[:, start:]
            regular = ((rest == rest[:, :1]) & ((rest == 0) | (rest == 1))).all(0)
            width = 1 + (len(regular) if regular.all() else int(regular.argmin()))
            yield [
                self._span_at(int(row[start]), width, width > 1 and bool(row[start] == row[start + 1])) for row in table
            ]
            start, count = start + width, count + 1
            limit(count)

    def _map_run(self, operation: str, spans: list[ir.Span]) -> np.ndarray:
        unchanged = self._unchanged_operand(operation, spans)
        if unchanged is not None:
            return self._columns_of(unchanged)
        width = spans[0].width
        if all(span.repeated for span in spans):
            single = tuple(span._replace(width=1, repeated=False) for span in spans)
            return self.emit(ir.Map(operation, single, 1)).repeat(width)
        return self.emit(ir.Map(operation, tuple(spans), width))

    def _unchanged_operand(self, operation: str, spans: list[ir.Span]) -> ir.Span | None:
        numbers = [getattr(self.values[span.value], "number", None) for span in spans]
        if operation == "select" and numbers[0] is not None:
            return spans[2 if numbers[0] else 1]
        neutral = {"add": 0, "sub": 0, "mul": 1, "div": 1}.get(operation)
        if neutral is not None and numbers[1] == neutral:
            return spans[0]
        return spans[1] if operation in ("add", "mul") and numbers[0] == neutral else None


def _pieces(columns: np.ndarray) -> int:
    """About how many spans these columns make."""
    return 1 + int(np.isin(np.diff(columns), (0, 1), invert=True).sum())


def limit(pieces: int) -> None:
    if pieces > MOST_PIECES:
        raise Unfit(f"breaks a row into more than {MOST_PIECES} pieces")
