"""Estimates what running in parallel in time would gain. No result depends on these figures, only the time taken."""

from __future__ import annotations

import collections
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from funcrnn.engine.passes import cost
from funcrnn.engine.program import tensors as ir
from funcrnn.engine.targets.time.flow import is_over_steps, is_stream, outer_size
from funcrnn.engine.targets.time.stages import TimeStages

# Measured on a Zen 5, with the series of `benchmarks/long_series.py`. The estimates are within a factor of two.
_LATENCIES = {
    **dict.fromkeys(ir.FUNCTIONS, 50),
    "rem": 15,
    "div": 11,
    "sqrt": 15,
    "fma": 4,
    "mul": 3,
    "neg": 0,
    "bitcast": 0,
}
_PLAIN_LATENCY = 2
_INSTRUCTIONS_PER_CYCLE = 2
_PLAIN_SHARE = 0.55  # Of the cycles that the tiling counts: it takes no account of one step overlapping the next.
# Into a lane or out of one: for streams that fit the second cache, and for longer ones.
_CYCLES_PER_NEAR_NUMBER, _CYCLES_PER_FAR_NUMBER, _NEAR_NUMBERS = 0.35, 0.8, 200_000
_NUMBERS_PER_ROW_APART = 1.5  # Each row that lies apart in memory costs as much again as so many numbers.


class Cycles(NamedTuple):
    """For one step of the plain loop; for one step of a thread's chunks; and for one step of the other stages."""

    plain: float
    chunks: float
    in_order: float


def estimate(
    program: ir.TensorProgram, plain_work: float, stages: TimeStages, lanes: int, width: int, steps: int
) -> Cycles:
    """`plain_work` is the cycles that one step of the plain loop keeps the processor busy."""
    # A branch may be costly and seldom taken, and the chunks must run it at every step.
    outside_branches = _instructions(program.body) / max(_instructions(program.body, branches=True), 1)
    chain = max(_chain(program.body), 1)
    plain = min(max(_PLAIN_SHARE * plain_work * outside_branches, chain), chain + _instructions(program.body) / 3)
    own = stages.chunks
    streams = [buffer for buffer in (*own.operands, *own.results) if is_stream(buffer)]
    moved = sum(stream.size + _NUMBERS_PER_ROW_APART * (outer_size(stream) - 1) for stream in streams)
    work = _instructions(own.body) / _INSTRUCTIONS_PER_CYCLE * math.ceil(width / lanes)
    each = _CYCLES_PER_NEAR_NUMBER if moved * steps <= _NEAR_NUMBERS else _CYCLES_PER_FAR_NUMBER
    chunks = math.hypot(work, _chain(own.body)) + moved * width * each
    others = (stage.body for stage in (stages.ahead, stages.after) if stage)
    return Cycles(plain, chunks, sum(max(_chain(body), _instructions(body) / lanes, 1) for body in others))


def waits_for_itself(program: ir.TensorProgram) -> bool:
    """Whether a step has so little to do beside its chain that a second vector of chunks would cost little."""
    return _instructions(program.body) / _INSTRUCTIONS_PER_CYCLE <= 0.75 * _chain(program.body)


def _step(body: Sequence[ir.Instruction], branches: bool = False, times: int = 0) -> Iterator[tuple[ir.Nest, int]]:
    """The nests of one step, and how often each runs."""
    for part in body:
        if isinstance(part, ir.Nest) and times:
            yield part, times
        elif isinstance(part, ir.Repeat):
            inner = int(part.per == 1) if is_over_steps(part) else times * part.count.offset
            yield from _step(part.body, branches, inner)
        elif isinstance(part, ir.Branch) and branches:
            yield from _step(part.body, branches, times)


def _points(nest: ir.Nest) -> int:
    return math.prod(axis.extent or 1 for axis in nest.axes)


def _instructions(body: Sequence[ir.Instruction], branches: bool = False) -> int:
    return sum(times * _points(nest) * cost.instructions_of(nest) for nest, times in _step(body, branches))


def _chain(body: Sequence[ir.Instruction]) -> float:
    """The cycles by which each step must lag the one before it, however much the processor does at once."""
    ready: dict[ir.Buffer, float] = collections.defaultdict(float)

    def ready_at(value: ir.Expression, known: dict[ir.Expression, float]) -> float:
        if not isinstance(value, ir.Apply):
            return ready[value.buffer] if isinstance(value, ir.Load) else 0
        if value not in known:
            latest = max(ready_at(argument, known) for argument in value.arguments)
            known[value] = latest + _LATENCIES.get(value.operation, _PLAIN_LATENCY if value.dtype.kind == "f" else 1)
        return known[value]

    ends = []
    for _ in range(4):
        for nest, _ in _step(body):
            store, target = nest.stores[0], nest.stores[0].target.buffer
            terms = _points(nest) / max(target.size, 1) if store.combine else 1
            ready[target] = max(ready[target], ready_at(store.value, {}) + 4 * math.log2(max(terms, 1)))
        ends.append(dict(ready))
    return max(((ends[3][buffer] - ends[1][buffer]) / 2 for buffer in ends[1]), default=0)
