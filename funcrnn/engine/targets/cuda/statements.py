"""The CUDA statements that one lane runs.

Node n is the variable `vn`. `nextn` is its value at the coming step, and `keptn` its value at the step just finished.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Iterator

import numpy as np

from funcrnn.engine.targets.cuda.lanes import (
    AHEAD,
    FIXED,
    Fold,
    LaneNumber,
    LaneOperation,
    LanePiece,
    ProductColumns,
    Read,
)
from funcrnn.engine.targets.cuda.layout import KernelLayout
from funcrnn.engine.targets.cuda.rows import program as ir

STORED_TYPES = {"bool": "boolean", **{name: name for name in ("bfloat16", "float16", "float32", "float64")}}
_NEUTRAL = {"add": "real(-0.0)", "max": "-infinity()", "min": "infinity()"}


class Statements:
    def __init__(self, layout: KernelLayout) -> None:
        self.layout, self.lanes, self.program = layout, layout.lanes, layout.lanes.program
        self.ahead = self.lanes.of_kind(object, AHEAD)
        self.written = sorted({piece.node for pieces in self.lanes.outputs for piece in pieces})

    def declare(self) -> Iterator[str]:
        for prefix, nodes in (("v", self.lanes.live), ("next", self.ahead), ("kept", self.written)):
            yield from (f"real {prefix}{n} = 0;" for n in nodes)

    def begin(self) -> Iterator[str]:
        """Reads what is fixed for a row, and its first states."""
        return self._assign([*self.lanes.of_kind(object, FIXED), *self.lanes.of_kind(Read, 0)])

    def request(self, step: str) -> Iterator[str]:
        """Starts to fetch a step's streams."""
        yield _moment(step)
        for n, read in self.lanes.of_kind(Read, AHEAD).items():
            yield f"Queue{n}::request({step}, input{read.source.index}, {self._in_stream(read)});"
        yield "close_copy_group();"

    def look_ahead(self, step: str, later_requests: str) -> Iterator[str]:
        """Takes a step's streams, and computes all that needs no state."""
        yield from (f"await_copy_groups<{later_requests}>();", _moment(step))
        for n, read in self.lanes.of_kind(Read, AHEAD).items():
            yield f"next{n} = Queue{n}::take({step}, {self._in_stream(read)});"
        for n, node in self.lanes.of_kind(LaneOperation, AHEAD).items():
            names = (f"next{a}" if a in self.ahead else f"v{a}" for a in node.arguments)
            yield f"next{n} = op_{node.operation}({', '.join(names)});"

    def enter_step(self) -> Iterator[str]:
        return (f"v{n} = next{n};" for n in self.ahead)

    def compute(self, phase: int) -> Iterator[str]:
        return self._assign(n for n in self.lanes.of_kind(object, phase) if not isinstance(self.lanes.nodes[n], Read))

    def publish(self, phase: int) -> Iterator[str]:
        """Puts the operands of a phase's products and reductions in their outboxes."""
        for i, product in enumerate(self.layout.products):
            terms = product.matmul.terms if product.matmul.phase == phase else ()
            for term, offset in zip(terms, self.layout.offsets(terms), strict=False):
                node = self._before_rounding(term.node, product.tiling.element)
                yield f"Ends{i}::put<{self._spread(term.width)}>(turn, {offset}, v{node});"
        for n, fold in self.lanes.of_kind(Fold, phase).items():
            yield f"Fold{n}::put(turn, {self._folded(fold)});"

    def leave_step(self) -> Iterator[str]:
        pairs = [(piece.node, new) for state in self.lanes.states for piece, new in state]
        yield from (f"kept{n} = v{n};" for n in self.written)
        yield from (f"const real new{old} = v{new};" for old, new in pairs)
        yield from (f"v{old} = new{old};" for old, _ in pairs)

    def write_outputs(self, step: str) -> Iterator[str]:
        yield _moment(step)
        for i, ((stream, _), pieces) in enumerate(zip(self.program.outputs, self.lanes.outputs, strict=True)):
            for piece in pieces:
                value = f"{stored_type(stream)}::of(kept{piece.node})"
                yield self._store(f"output{i}", _position(stream), stream.width, piece, value)

    def write_states(self) -> Iterator[str]:
        for i, (span, pairs) in enumerate(zip(self.program.next_states, self.lanes.states, strict=True)):
            yield from (self._store(f"final{i}", "row", span.width, piece, f"v{piece.node}") for piece, _ in pairs)

    def _assign(self, nodes: Iterable[int]) -> Iterator[str]:
        return (f"v{n} = {self._expression(n)};" for n in nodes)

    def _expression(self, n: int) -> str:
        match node := self.lanes.nodes[n]:
            case LaneNumber():
                return _literal(float(node.text))
            case LaneOperation():
                return f"op_{node.operation}({', '.join(f'v{a}' for a in node.arguments)})"
            case Fold():
                return f"Fold{n}::get(turn, {_NEUTRAL[node.operation]})"
            case ProductColumns():
                return next(
                    f"Ends{i}::get<{self._spread(piece.width)}>({offset})"
                    for i, matmul in enumerate(self.lanes.matmuls)
                    for piece, offset in zip(matmul.results, self.layout.offsets(matmul.results), strict=False)
                    if piece.node == n
                )
            case Read(source=source):
                row = "0" if isinstance(source, ir.Vector) else "row"
                return f"{type(source).__name__.lower()}{source.index}[{self._element(row, source.width, node)}]"

    def _folded(self, fold: Fold) -> str:
        neutral = _NEUTRAL[fold.operation]
        terms = (f"{self._spread(term.width)}::has_column() ? v{term.node} : {neutral}" for term in fold.terms)
        return functools.reduce(lambda left, right: f"op_{fold.operation}({left}, {right})", terms)

    def _before_rounding(self, n: int, element: str) -> int:
        """Skips a rounding that sending the operand would repeat."""
        node = self.lanes.nodes[n]
        return node.arguments[0] if isinstance(node, LaneOperation) and node.operation == f"round_{element}" else n

    def _store(self, array: str, row: str, row_width: int, piece: LanePiece, value: str) -> str:
        place = self._element(row, row_width, piece)
        return f"if (has_row && {self._spread(piece.width)}::has_column()) {array}[{place}] = {value};"

    def _in_stream(self, read: Read) -> str:
        stream = self.program.streams[read.source.index]
        return self._element(_position(stream), stream.width, read)

    def _element(self, row: str, row_width: int, piece: LanePiece | Read) -> str:
        return f"element({row}, {row_width}, {self._spread(piece.width)}::column()) + {piece.start}"

    def _spread(self, width: int) -> str:
        return f"Spread<{width}, {self.layout.share(width)}>"


def stored_type(stream: ir.Stream) -> str:
    return STORED_TYPES[np.dtype(stream.dtype).name]


def _moment(step: str) -> str:
    return f"const Moment at(row, rows, {step}, steps);"


def _position(stream: ir.Stream) -> str:
    return "at.time_major" if stream.time_major else "at.batch_major"


def _literal(number: float) -> str:
    if math.isnan(number):
        return "not_a_number()"
    return f"real({number!r})" if math.isfinite(number) else f"{'-' if number < 0 else ''}infinity()"
