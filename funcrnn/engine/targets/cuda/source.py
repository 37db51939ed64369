"""Writes the CUDA source of one loop. The parts that do not depend on the cell are the headers in kernel/."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from funcrnn.engine.targets.cuda.lanes import AHEAD, Fold, Read
from funcrnn.engine.targets.cuda.layout import POLLS_AT_ONCE, RING_TURNS, KernelLayout, Message, PlacedProduct
from funcrnn.engine.targets.cuda.rows import program as ir
from funcrnn.engine.targets.cuda.statements import Statements, stored_type

Lines = Iterable[str]


def source_of(layout: KernelLayout) -> str:
    """The source. Its kernel, `loop`, takes the arrays that `parameters_of` lists, and then B and T."""
    parameters = ", ".join([*(f"{kind} {name}" for kind, name in parameters_of(layout)), "int rows", "int steps"])
    kernel = braced(f"KERNEL(THREADS) loop({parameters})", _kernel(layout))
    return "\n".join([*_sizes(layout), *_types(layout), *kernel, ""])


def reads_of(layout: KernelLayout, kind: type) -> list[int]:
    """The indices of the streams, states, contexts or vectors that the kernel reads."""
    return sorted({read.source.index for read in layout.lanes.of_kind(Read).values() if type(read.source) is kind})


def parameters_of(layout: KernelLayout) -> list[tuple[str, str]]:
    """The type and name of each array: the operands, and then the results."""
    program = layout.lanes.program
    return [
        *((f"const {stored_type(program.streams[i])}*", f"input{i}") for i in reads_of(layout, ir.Input)),
        *(("const real*", f"carried{i}") for i in reads_of(layout, ir.Carried)),
        *(("const real*", f"context{i}") for i in reads_of(layout, ir.Context)),
        *(("const real*", f"vector{i}") for i in reads_of(layout, ir.Vector)),
        *(("const Chunk*", f"packed{i}") for i in range(len(layout.products))),
        *(("real*", f"final{i}") for i in range(len(program.next_states))),
        *((f"{stored_type(stream)}*", f"output{i}") for i, (stream, _) in enumerate(program.outputs)),
        *([("Chunk*", "rings")] if layout.team.scope == "grid" else []),
    ]


def _sizes(layout: KernelLayout) -> Iterator[str]:
    sizes = {
        "BLOCKS": layout.team.blocks,
        "ROWS": layout.team.rows,
        "UNITS": layout.units,
        "SEGMENT": layout.segment,
        "THREADS": layout.threads,
        "LANE_THREADS": layout.lane_threads,
        "FIRST_WORKER": layout.first_worker,
        "DEPTH": layout.depth,
        "REVERSE": int(layout.lanes.program.reverse),
        "POLLS_AT_ONCE": POLLS_AT_ONCE,
        "RING_TURNS": RING_TURNS,
        "RING_BYTES": layout.ring_bytes,
    }
    yield f"using real = {'float' if layout.real_bytes == 4 else 'double'};"
    yield from (f"constexpr int {name} = {size};" for name, size in sizes.items())


def _types(layout: KernelLayout) -> Iterator[str]:
    lanes, scope = layout.lanes, layout.team.scope.upper()
    yield from (f'#include "{name}.cuh"' for name in ("hardware", "maths", "lanes", "exchange", "product"))
    for m in layout.messages:
        yield f"using {_name(m)} = {_template('Message', scope, m.part_bytes, m.inbox_bytes, m.at, m.ring_at)};"
    for i, p in enumerate(layout.products):
        ends = _template("Ends", _name(p.message), p.tiling.element, p.tiling.splits, p.tiling.pitch, p.partials_at)
        yield f"using Ends{i} = {ends};"
    for phase, m in layout.folds.items():
        for i, (n, fold) in enumerate(lanes.of_kind(Fold, phase).items()):
            yield f"using Fold{n} = {_template('Fold', _name(m), m.part_bytes, i, f'op_{fold.operation}')};"
    for n, read in lanes.of_kind(Read, AHEAD).items():
        yield f"using Queue{n} = Queue<{stored_type(lanes.program.streams[read.source.index])}, {layout.queues[n]}>;"


def _kernel(layout: KernelLayout) -> Iterator[str]:
    scope = layout.team.scope
    ring = "rings + element(team, RING_TURNS * RING_BYTES / 16, 0)" if scope == "grid" else "nullptr"
    yield "const int team = block_index() / BLOCKS, teams = block_count() / BLOCKS;"
    yield f"Chunk* const ring = {ring};"
    yield f"clear_shared({layout.cleared_bytes});"
    for i, p in enumerate(layout.products):
        yield f"{_template('Weights', p.tiling.workers, p.tiling.slots, p.in_registers, p.spilled_at)} weights{i};"
        yield f"weights{i}.load(packed{i});"
    if scope == "cluster":
        yield from (*(f"{_name(message)}::open();" for message in layout.messages), "sync_cluster();")
    yield "unsigned turn = 0;"
    yield from braced("for (int first = team * ROWS; first < rows; first += teams * ROWS)", _sequence(layout))
    if scope == "cluster":
        yield "sync_cluster();"


def _sequence(layout: KernelLayout) -> Iterator[str]:
    lane = Statements(layout)
    yield "const int row = smaller(first + lane_row(), rows - 1);"
    yield "const bool has_row = first + lane_row() < rows;"
    yield from lane.declare()
    first_requests = braced("for (int step = 0; step < DEPTH; ++step)", lane.request("step"))
    yield from _in_lanes(*first_requests, *lane.begin(), *lane.look_ahead("0", "DEPTH - 1"))
    yield "#pragma unroll 1"
    yield from braced("for (int step = 0; step < steps; ++step, ++turn)", _step(layout, lane))
    yield from _in_lanes(*lane.write_outputs("steps - 1"), *lane.write_states(), "await_copy_groups<0>();")


def _step(layout: KernelLayout, lane: Statements) -> Iterator[str]:
    """Streams are read and written while the first product's operand travels, when lanes would otherwise wait."""
    waiting = min((product.matmul.phase for product in layout.products), default=layout.lanes.last_phase)
    streams = [*braced("if (step > 0)", lane.write_outputs("step - 1")), *lane.look_ahead("step + 1", "DEPTH - 2")]
    requests = braced("", lane.request("step + DEPTH"))
    # A grid's polls would queue behind requests that go all the way to memory.
    meanwhile, afterwards = (streams, requests) if layout.team.scope == "grid" else ([*streams, *requests], [])
    yield from lane.enter_step()
    for phase in range(layout.lanes.last_phase + 1):
        yield from _exchange(layout, phase, *((meanwhile, afterwards) if phase == waiting else ((), ())))
        yield from _in_lanes(*lane.compute(phase), *lane.publish(phase + 1))
    yield from lane.leave_step()
    if layout.team.scope == "grid":
        yield "end_turn(turn);"


def _exchange(layout: KernelLayout, phase: int, meanwhile: Lines, afterwards: Lines) -> Iterator[str]:
    scope = layout.team.scope
    messages = [_name(message) for message in layout.messages if message.phase == phase]
    travelling = messages if scope != "block" else []
    products = [_multiply(layout, i, p) for i, p in enumerate(layout.products) if p.matmul.phase == phase]
    yield from ["sync_block();"] if messages else []
    yield from (f"{message}::send(turn, ring);" for message in travelling)
    yield from _in_lanes(*meanwhile)
    yield from (f"{message}::receive(turn, ring);" for message in travelling)
    yield from ["sync_block();"] if messages and scope == "grid" else []
    yield from _in_lanes(*afterwards)
    yield from [*products, "sync_block();"] if products else []


def _multiply(layout: KernelLayout, i: int, product: PlacedProduct) -> str:
    tiling = product.tiling
    sizes = (tiling.groups, tiling.across, tiling.splits, tiling.chunks)
    if tiling.on_tensor_cores:
        function = _template("multiply_on_tensor_cores", *sizes, f"mma_{tiling.element}", f"Ends{i}")
    else:
        function = _template("multiply_plainly", *sizes, layout.rows_together, f"Ends{i}")
    return f"{function}({_name(product.message)}::inbox(turn), weights{i});"


def braced(head: str, body: Lines) -> list[str]:
    lines = [f"  {line}" for line in body]
    return [f"{head} {{".lstrip(), *lines, "}"] if lines else []


def _in_lanes(*body: str) -> list[str]:
    return braced("if (in_lane_warp())", body)


def _template(name: str, *arguments: object) -> str:
    return f"{name}<{', '.join(map(str, arguments))}>"


def _name(message: Message) -> str:
    return f"Message{message.at}"
