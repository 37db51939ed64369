"""The row program as one thread sees it.

Every value is cut into pieces, wherever a span or a concatenation has an edge, so that a `Map` only ever joins whole
pieces of one width. A *lane* then holds the same column of every piece: for an LSTM, one unit's four gates and its two
states. Lanes meet only in products and reductions, and those split the step into *phases*.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

from funcrnn.engine.graph.reach import reachable
from funcrnn.engine.targets.cuda.cuts import between, cuts_of, placed
from funcrnn.engine.targets.cuda.rows import program as ir

AHEAD = -1
"""The phase of what depends on this step's streams but on no state, and so is computed during the step before."""
FIXED = -2
"""The phase of what is the same at every step."""


class LanePiece(NamedTuple):
    """`width` columns from `start` of some wider row, and the node that holds them."""

    node: int
    start: int
    width: int


@dataclass(frozen=True)
class Read:
    """Columns of a stream, a context, a vector or a state. Every lane reads the one column of a narrow stream."""

    source: ir.Input | ir.Context | ir.Vector | ir.Carried
    start: int
    width: int


@dataclass(frozen=True)
class LaneNumber:
    """A literal, as text, so that -0.0 and 0.0 differ and NaN equals NaN."""

    text: str


@dataclass(frozen=True)
class LaneOperation:
    operation: str
    arguments: tuple[int, ...]


@dataclass(frozen=True)
class Fold:
    """A reduction over the pieces. Every lane of the row gets the result."""

    operation: str
    terms: tuple[LanePiece, ...]


@dataclass(frozen=True)
class ProductColumns:
    """Some columns of a product's result."""

    product: ir.Product
    terms: tuple[LanePiece, ...]
    start: int
    width: int


LaneNode = Read | LaneNumber | LaneOperation | Fold | ProductColumns
_Kind = TypeVar("_Kind")


class Matmul(NamedTuple):
    """A product, with the pieces of its operand and those pieces of its result that are used."""

    product: ir.Product
    terms: tuple[LanePiece, ...]
    results: tuple[LanePiece, ...]
    phase: int


class Lanes:
    """A program's nodes, in the order of their computation, with the pieces of each state and each output."""

    def __init__(self, program: ir.Program) -> None:
        self.program = program
        self.nodes: list[LaneNode] = []
        self.phases: list[int] = []
        self._same_in_row: list[bool] = []
        self._known: dict[LaneNode, int] = {}
        self._cuts = cuts_of(program)
        self._built: list[list[LanePiece]] = []
        for value, cuts in zip(program.values, self._cuts, strict=False):
            self._built.append(list(self._build(value, cuts)))
        self.states = [self._next_state(index, span) for index, span in enumerate(program.next_states)]
        """For each state, pairs of the piece that is read and the node that replaces it."""
        self.outputs = [
            tuple(
                piece._replace(node=self._if_active(piece.node, self._add(LaneNumber("0.0"))))
                for piece in self._of(span)
            )
            for _, span in program.outputs
        ]
        self.live = self._live_nodes()
        self.matmuls = self._matmuls()

    def of_kind(self, kind: type[_Kind], phase: int | None = None) -> dict[int, _Kind]:
        """The live nodes of a kind, by number, in one phase or in all."""
        nodes = ((n, self.nodes[n]) for n in self.live if phase in (None, self.phases[n]))
        return {n: node for n, node in nodes if isinstance(node, kind)}

    @property
    def last_phase(self) -> int:
        return max([0, *(self.phases[n] for n in self.live)])

    @property
    def widths(self) -> list[int]:
        """The widths of the pieces that are spread over lanes."""
        ends = [*itertools.chain(*self.outputs), *(piece for state in self.states for piece, _ in state)]
        terms = [term for n in self.live for term in getattr(self.nodes[n], "terms", ())]
        return sorted({piece.width for piece in (*ends, *terms)} | {1})

    def _add(self, node: LaneNode) -> int:
        if node not in self._known:
            self._known[node] = len(self.nodes)
            self.nodes.append(node)
            self.phases.append(self._phase(node))
            self._same_in_row.append(self._is_same_in_row(node))
        return self._known[node]

    def _phase(self, node: LaneNode) -> int:
        if isinstance(node, Read):
            return {ir.Input: AHEAD, ir.Carried: 0}.get(type(node.source), FIXED)
        latest = max((self.phases[n] for n in arguments_of(node)), default=FIXED)
        return max(latest, 0) + 1 if isinstance(node, Fold | ProductColumns) else latest

    def _is_same_in_row(self, node: LaneNode) -> bool:
        if isinstance(node, Read):
            return node.width == 1 and not isinstance(node.source, ir.Carried)
        if isinstance(node, LaneOperation):
            return all(self._same_in_row[n] for n in node.arguments)
        return not isinstance(node, ProductColumns)

    def _build(self, value: ir.Value, cuts: set[int]) -> Iterator[LanePiece]:
        for start, width in between(cuts, 0, value.width):
            match value:
                case ir.Map():
                    node = self._add(
                        LaneOperation(value.operation, tuple(self._at(s, start, width) for s in value.operands))
                    )
                case ir.Reduce():
                    node = self._add(Fold(value.operation, self._of(value.operand)))
                case ir.Product():
                    node = self._add(ProductColumns(value, self._of(value.operand), start, width))
                case ir.Concat():
                    offset, span = [(at, span) for at, span in placed(value) if at <= start][-1]
                    node = self._at(span, start - offset, width)
                case ir.Literal():
                    node = self._add(LaneNumber(repr(float(value.number))))
                case _:
                    node = self._add(Read(value, start, width))
            yield LanePiece(node, start, width)

    def _at(self, span: ir.Span, start: int, width: int) -> int:
        """The node of one piece of a span."""
        first = span.start + (0 if span.repeated else start)
        node = next(piece.node for piece in self._built[span.value] if piece.start == first)
        if span.repeated and width > 1 and not self._same_in_row[node]:
            return self._add(Fold("add", (LanePiece(node, 0, 1),)))
        return node

    def _of(self, span: ir.Span) -> tuple[LanePiece, ...]:
        cuts = () if span.repeated else self._cuts[span.value]
        return tuple(
            LanePiece(self._at(span, at, width), at, width) for at, width in between(cuts, span.start, span.width)
        )

    def _next_state(self, index: int, span: ir.Span) -> list[tuple[LanePiece, int]]:
        pairs = []
        for start, width in between(self._cuts[len(self.program.values) + index], 0, span.width):
            old = self._add(Read(ir.Carried(index, span.width), start, width))
            pairs.append((LanePiece(old, start, width), self._if_active(self._at(span, start, width), old)))
        return pairs

    def _if_active(self, node: int, otherwise: int) -> int:
        if self.program.active is None:
            return node
        return self._add(
            LaneOperation("select", (self._add(Read(ir.Input(self.program.active, 1), 0, 1)), otherwise, node))
        )

    def _live_nodes(self) -> list[int]:
        live = {piece.node for pieces in self.outputs for piece in pieces}
        live |= {n for state in self.states for piece, new in state for n in (piece.node, new)}
        return sorted(reachable(live, lambda n: arguments_of(self.nodes[n])))

    def _matmuls(self) -> list[Matmul]:
        results: dict[tuple[ir.Product, tuple[LanePiece, ...], int], list[LanePiece]] = {}
        for n, node in self.of_kind(ProductColumns).items():
            piece = LanePiece(n, node.start, node.width)
            results.setdefault((node.product, node.terms, self.phases[n]), []).append(piece)
        return [Matmul(product, terms, tuple(pieces), phase) for (product, terms, phase), pieces in results.items()]


def arguments_of(node: LaneNode) -> tuple[int, ...]:
    """The nodes that a node reads."""
    if isinstance(node, Fold | ProductColumns):
        return tuple(term.node for term in node.terms)
    return node.arguments if isinstance(node, LaneOperation) else ()
