"""Writes the CUDA source of one loop. The parts that do not depend on the cell are the headers in kernel/."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from typing import TypeVar

import numpy as np

from funcrnn.engine import program as ir
from funcrnn.engine.cuda.lanes import AHEAD, FIXED, Apply, Columns, Fold, Number, Read
from funcrnn.engine.cuda.layout import POLLS_AT_ONCE, RING_TURNS, Layout, Message, PlacedProduct

STORED_TYPES = {"bool": "boolean", **{name: name for name in ("bfloat16", "float16", "float32", "float64")}}
_NEUTRAL = {"add": "real(-0.0)", "max": "-infinity()", "min": "infinity()"}

Lines = Iterable[str]
_Kind = TypeVar("_Kind")


def source_of(layout: Layout) -> str:
    """The source. Its kernel, `loop`, takes the arrays that `parameters_of` lists, and then B and T."""
    writer = _Writer(layout)
    parameters = ", ".join([*(f"{kind} {name}" for kind, name in parameters_of(layout)), "int rows", "int steps"])
    return "\n".join([*writer.declarations(), *_block(f"KERNEL(THREADS) loop({parameters})", writer.kernel()), ""])


def reads_of(layout: Layout, kind: type) -> list[int]:
    """The indices of the streams, states, contexts or vectors that the kernel reads."""
    nodes = (layout.lanes.nodes[n] for n in layout.lanes.live)
    return sorted({node.source.index for node in nodes if isinstance(node, Read) and type(node.source) is kind})


def parameters_of(layout: Layout) -> list[tuple[str, str]]:
    """The type and name of each array: the operands, and then the results."""
    program, ring = layout.lanes.program, layout.team.scope == "grid"
    return [
        *((f"const {_stored(program.streams[i])}*", f"input{i}") for i in reads_of(layout, ir.Input)),
        *(("const real*", f"carried{i}") for i in reads_of(layout, ir.Carried)),
        *(("const real*", f"context{i}") for i in reads_of(layout, ir.Context)),
        *(("const real*", f"vector{i}") for i in reads_of(layout, ir.Vector)),
        *(("const Chunk*", f"packed{i}") for i in range(len(layout.products))),
        *(("real*", f"final{i}") for i in range(len(program.next_states))),
        *((f"{_stored(stream)}*", f"output{i}") for i, (stream, _) in enumerate(program.outputs)),
        *([("Chunk*", "rings")] if ring else []),
    ]


class _Writer:
    """Node n is the variable `vn`. `nextn` is its value at the coming step, and `keptn` at the step just finished."""

    def __init__(self, layout: Layout) -> None:
        self.layout, self.lanes, self.program = layout, layout.lanes, layout.lanes.program
        self.scope = layout.team.scope
        self.ahead = self.lanes.having(object, AHEAD)
        self.written = sorted({piece.node for pieces in self.lanes.outputs for piece in pieces})

    def declarations(self) -> Iterator[str]:
        layout = self.layout
        sizes = {
            **{"BLOCKS": layout.team.blocks, "ROWS": layout.team.rows, "UNITS": layout.units, "SEGMENT": layout.segment},
            **{"THREADS": layout.threads, "LANE_THREADS": layout.lane_threads, "FIRST_WORKER": layout.first_worker},
            **{"DEPTH": layout.depth, "REVERSE": int(self.program.reverse), "POLLS_AT_ONCE": POLLS_AT_ONCE},
            **{"RING_TURNS": RING_TURNS, "RING_BYTES": layout.ring_bytes},
        }
        yield f"using real = {'float' if layout.real_bytes == 4 else 'double'};"
        yield from (f"constexpr int {name} = {size};" for name, size in sizes.items())
        yield from (f'#include "{name}.cuh"' for name in ("hardware", "maths", "lanes", "exchange", "product"))
        for m in layout.messages:
            yield f"using {_name(m)} = Message<{self.scope.upper()}, {m.part_bytes}, {m.inbox_bytes}, {m.at}, {m.ring_at}>;"
        for i, p in enumerate(layout.products):
            tiling = p.tiling
            yield f"using Ends{i} = Ends<{_name(p.message)}, {tiling.element}, {tiling.splits}, {tiling.pitch}, {p.partials_at}>;"
        for phase, m in layout.folds.items():
            for i, n in enumerate(self.lanes.having(Fold, phase)):
                yield f"using Fold{n} = Fold<{_name(m)}, {m.part_bytes}, {i}, op_{self._node(n, Fold).operation}>;"
        for n, at in layout.queues.items():
            yield f"using Queue{n} = Queue<{_stored(self.program.streams[self._node(n, Read).source.index])}, {at}>;"

    def kernel(self) -> Iterator[str]:
        layout = self.layout
        yield "const int team = block_index() / BLOCKS, teams = block_count() / BLOCKS;"
        yield f"Chunk* const ring = {'rings + element(team, RING_TURNS * RING_BYTES / 16, 0)' if self.scope == 'grid' else 'nullptr'};"
        yield f"clear_shared({layout.cleared_bytes});"
        for i, p in enumerate(layout.products):
            yield f"Weights<{p.tiling.workers}, {p.tiling.slots}, {p.in_registers}, {p.spilled_at}> weights{i};"
            yield f"weights{i}.load(packed{i});"
        if self.scope == "cluster":
            yield from (*(f"{_name(m)}::open();" for m in layout.messages), "sync_cluster();")
        yield "unsigned turn = 0;"
        yield from _block("for (int first = team * ROWS; first < rows; first += teams * ROWS)", self._sequence())
        if self.scope == "cluster":
            yield "sync_cluster();"

    def _sequence(self) -> Iterator[str]:
        lanes = self.lanes
        yield "const int row = smaller(first + lane_row(), rows - 1);"
        yield "const bool has_row = first + lane_row() < rows;"
        yield from (f"real v{n} = 0;" for n in lanes.live)
        yield from (*(f"real next{n} = 0;" for n in self.ahead), *(f"real kept{n} = 0;" for n in self.written))
        yield from _in_lanes(self._beginning())
        yield "#pragma unroll 1"
        yield from _block("for (int step = 0; step < steps; ++step, ++turn)", self._step())
        yield from _in_lanes(self._ending())

    def _beginning(self) -> Iterator[str]:
        yield from _block("for (int step = 0; step < DEPTH; ++step)", self._request("step"))
        yield from self._compute([*self.lanes.having(object, FIXED), *self.lanes.having(Read, 0)])
        yield from self._look_ahead("0", "DEPTH - 1")

    def _ending(self) -> Iterator[str]:
        yield from self._write("steps - 1")
        for i, pairs in enumerate(self.lanes.states):
            for piece, _ in pairs:
                place = self._element("row", self.program.next_states[i].width, piece.start, piece.width)
                yield f"if (has_row && {self._spread(piece.width)}::has_column()) final{i}[{place}] = v{piece.node};"
        yield "await_copy_groups<0>();"

    def _step(self) -> Iterator[str]:
        """Streams are read and written while the first product's operand travels, when lanes would otherwise wait."""
        waiting = min((p.matmul.phase for p in self.layout.products), default=self.lanes.last_phase)
        yield from (f"v{n} = next{n};" for n in self.ahead)
        for phase in range(self.lanes.last_phase + 1):
            yield from self._exchange(phase, _in_lanes(self._streams()) if phase == waiting else ())
            nodes = [n for n in self.lanes.having(object, phase) if not isinstance(self.lanes.nodes[n], Read)]
            yield from _in_lanes([*self._compute(nodes), *self._publish(phase + 1)])
        yield from self._advance()
        if self.scope == "grid":
            yield "end_turn(turn);"

    def _exchange(self, phase: int, meanwhile: Lines) -> Iterator[str]:
        messages = [_name(message) for message in self.layout.messages if message.phase == phase]
        travelling = messages if self.scope != "block" else []
        products = [(i, p) for i, p in enumerate(self.layout.products) if p.matmul.phase == phase]
        if messages and self.scope == "cluster":
            yield from ("#ifdef BULK", "fence_for_bulk();", "#endif")
        yield from ["sync_block();"] if messages else []
        yield from (f"{message}::send(turn, ring);" for message in travelling)
        yield from meanwhile
        yield from (f"{message}::receive(turn, ring);" for message in travelling)
        yield from ["sync_block();"] if messages and self.scope == "grid" else []
        yield from (self._multiply(i, product) for i, product in products)
        yield from ["sync_block();"] if products else []

    def _multiply(self, i: int, product: PlacedProduct) -> str:
        tiling = product.tiling
        name, how = ("plainly", self.layout.rows_together)
        if tiling.on_tensor_cores:
            name, how = ("on_tensor_cores", f"mma_{tiling.element}")
        sizes = f"{tiling.groups}, {tiling.across}, {tiling.splits}, {tiling.chunks}"
        return f"multiply_{name}<{sizes}, {how}, Ends{i}>({_name(product.message)}::inbox(turn), weights{i});"

    def _publish(self, phase: int) -> Iterator[str]:
        for i, matmul in enumerate(self.lanes.matmuls):
            for term, offset in zip(matmul.terms, self.layout.offsets(matmul.terms), strict=False):
                if matmul.phase == phase:
                    yield f"Ends{i}::put<{self._spread(term.width)}>(turn, {offset}, v{term.node});"
        for n in self.lanes.having(Fold, phase):
            fold = self._node(n, Fold)
            terms = [f"{self._spread(t.width)}::has_column() ? v{t.node} : {_NEUTRAL[fold.operation]}" for t in fold.terms]
            yield f"Fold{n}::put(turn, {f'op_{fold.operation}(' * (len(terms) - 1)}{terms[0]}{''.join(f', {t})' for t in terms[1:])});"

    def _streams(self) -> Iterator[str]:
        yield from _block("if (step > 0)", self._write("step - 1"))
        yield from self._look_ahead("step + 1", "DEPTH - 2")
        yield from _block("", self._request("step + DEPTH"))

    def _request(self, step: str) -> Iterator[str]:
        yield f"const Moment at(row, rows, {step}, steps);"
        for n in self.layout.queues:
            read = self._node(n, Read)
            yield f"Queue{n}::request({step}, input{read.source.index}, {self._in_stream(read)});"
        yield "close_copy_group();"

    def _look_ahead(self, step: str, unfinished: str) -> Iterator[str]:
        yield from (f"await_copy_groups<{unfinished}>();", f"const Moment at(row, rows, {step}, steps);")
        for n in self.ahead:
            if isinstance(node := self.lanes.nodes[n], Read):
                yield f"next{n} = Queue{n}::take({step}, {self._in_stream(node)});"
            else:
                names = [f"next{a}" if a in self.ahead else f"v{a}" for a in self._node(n, Apply).arguments]
                yield f"next{n} = op_{self._node(n, Apply).operation}({', '.join(names)});"

    def _write(self, step: str) -> Iterator[str]:
        yield f"const Moment at(row, rows, {step}, steps);"
        for i, ((stream, _), pieces) in enumerate(zip(self.program.outputs, self.lanes.outputs, strict=True)):
            for piece in pieces:
                place = self._element(_position(stream), stream.width, piece.start, piece.width)
                value = f"{_stored(stream)}::of(kept{piece.node})"
                yield f"if (has_row && {self._spread(piece.width)}::has_column()) output{i}[{place}] = {value};"

    def _advance(self) -> Iterator[str]:
        pairs = [(piece.node, new) for state in self.lanes.states for piece, new in state]
        yield from (f"kept{n} = v{n};" for n in self.written)
        yield from (f"const real new{old} = v{new};" for old, new in pairs)
        yield from (f"v{old} = new{old};" for old, _ in pairs)

    def _compute(self, nodes: Iterable[int]) -> Iterator[str]:
        return (f"v{n} = {self._expression(n)};" for n in nodes)

    def _expression(self, n: int) -> str:
        match node := self.lanes.nodes[n]:
            case Number():
                return _literal(float(node.text))
            case Apply():
                return f"op_{node.operation}({', '.join(f'v{a}' for a in node.arguments)})"
            case Fold():
                return f"Fold{n}::get(turn, {_NEUTRAL[node.operation]})"
            case Columns():
                i, results = next((i, m.results) for i, m in enumerate(self.lanes.matmuls) if n in [p.node for p in m.results])
                offset = self.layout.offsets(results)[[piece.node for piece in results].index(n)]
                return f"Ends{i}::get<{self._spread(node.width)}>({offset})"
            case Read(source=source):
                row = "0" if isinstance(source, ir.Vector) else "row"
                return f"{type(source).__name__.lower()}{source.index}[{self._element(row, source.width, node.start, node.width)}]"

    def _in_stream(self, read: Read) -> str:
        stream = self.program.streams[read.source.index]
        return self._element(_position(stream), stream.width, read.start, read.width)

    def _element(self, row: str, row_width: int, start: int, width: int) -> str:
        return f"element({row}, {row_width}, {self._spread(width)}::column()) + {start}"

    def _spread(self, width: int) -> str:
        return f"Spread<{width}, {self.layout.share(width)}>"

    def _node(self, n: int, kind: type[_Kind]) -> _Kind:
        node = self.lanes.nodes[n]
        assert isinstance(node, kind)
        return node


def _block(head: str, body: Lines) -> Iterator[str]:
    lines = [f"  {line}" for line in body]
    yield from (f"{head} {{".lstrip(), *lines, "}") if lines else ()


def _in_lanes(body: Lines) -> Iterator[str]:
    return _block("if (in_lane_warp())", body)


def _name(message: Message) -> str:
    return f"Message{message.at}"


def _stored(stream: ir.Stream) -> str:
    return STORED_TYPES[np.dtype(stream.dtype).name]


def _position(stream: ir.Stream) -> str:
    return "at.time_major" if stream.time_major else "at.batch_major"


def _literal(number: float) -> str:
    if math.isnan(number):
        return "not_a_number()"
    return f"real({number!r})" if math.isfinite(number) else f"{'-' if number < 0 else ''}infinity()"
