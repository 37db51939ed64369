"""Decides whether a loop is tried in parallel in time, and with what settings."""

from __future__ import annotations

import contextlib
import contextvars
import dataclasses
import math
from collections.abc import Iterator
from typing import NamedTuple

from funcrnn.engine.passes import changing
from funcrnn.engine.passes.layout import Layouts
from funcrnn.engine.passes.tiles import Tiling, fixed_operands
from funcrnn.engine.program import tensors as ir
from funcrnn.engine.program.unfit import Unfit
from funcrnn.engine.runtime.cores import cores
from funcrnn.engine.targets.c import source, this_machine
from funcrnn.engine.targets.time import worth
from funcrnn.engine.targets.time.flow import is_stream, named, outer_size
from funcrnn.engine.targets.time.lanes import without_branches
from funcrnn.engine.targets.time.rounding import rounded_as
from funcrnn.engine.targets.time.stages import TimeStages, in_stages

FEWEST_STEPS = 2048
"""Sixteen chunks, each about as long as a quick filter takes to forget."""
# An LSTM's 16 numbers meet in every bit after 1,000 steps, and 32 after 5,000. A Kalman filter's covariance is easier.
_LARGEST_STATE = 128
_LARGEST_TOTALS = 8192  # With a copy for each lane, they fill half of the second cache.
_LEAST_GAIN = 1.6  # The estimates are rough, and some chunks run twice.
_LOST_SHARE = 0.055  # Of the plain loop's time, on one that does not forget.
_CALL_CYCLES = 15_000  # What a call of a jitted function takes with no steps at all.
_SINGLE_STEP_CYCLES = 120  # What it costs to call the plain loop for just one step.
_CYCLES_PER_THREAD = 100_000  # Waking one takes some 20 microseconds.
_BLOCK_BYTES, _LONGEST_BLOCK, _SHORTEST_BLOCK = 16 << 10, 128, 16
_PASSED_BYTES = 4 << 20
_MANY_STEPS = 100_000  # With fewer, twice the chunks lose more to their overlaps than they gain.

_is_forced = contextvars.ContextVar("is_forced", default=False)


@contextlib.contextmanager
def forced() -> Iterator[None]:
    """For tests. A loop that is compiled meanwhile runs in chunks however short it is, and until they all join up."""
    token = _is_forced.set(True)
    try:
        yield
    finally:
        _is_forced.reset(token)


class TimeSettings(NamedTuple):
    """The words of `Settings` in `runtime/native/time/plan.h`, which explains them."""

    steps: int
    reverse: int
    width: int
    vector_bytes: int
    block: int
    threads: int
    settling: int
    probe: int
    allowance: int
    price: int
    most_steps: int
    forced: int


@dataclasses.dataclass(frozen=True)
class TimePlan:
    """The operands and results of `program` are laid out as those of the plain loop."""

    program: ir.TensorProgram
    stages: TimeStages
    settings: TimeSettings


def plan_for(program: ir.TensorProgram, plain: Tiling, steps: int, reverse: bool) -> TimePlan:
    """Raises `Unfit`, with the reason, if the loop is not to be tried. `plain` is the tiling of the plain loop."""
    _check(program, plain, steps)
    program = _laid_out_as(plain, program)
    stages = in_stages(without_branches(program), reverse)

    machine = this_machine()
    vector_bytes = machine.vector_bytes
    stores = (store for nest in ir.nests_of(stages.chunks.body) for store in nest.stores)
    lanes = vector_bytes // (8 if any(part.dtype == ir.FLOAT64 for store in stores for part in store.parts) else 4)
    width = 2 * lanes if steps >= _MANY_STEPS and worth.waits_for_itself(stages.chunks) else lanes
    if _is_forced.get():
        width = min(width, max(2, 1 << (steps.bit_length() - 2)))

    plain_threads = min(cores(), plain.tasks)
    cycles = worth.estimate(program, plain.cycles / plain_threads, stages, lanes, width, steps)
    threads = min(cores(), 1 + int(steps / width * cycles.chunks / _CYCLES_PER_THREAD))
    in_parallel = cycles.chunks / (width * threads) + cycles.in_order
    if cycles.plain < _LEAST_GAIN * in_parallel and not _is_forced.get():
        raise Unfit("the plain loop fills the vectors and the threads about as well")

    allowance = _LOST_SHARE * (steps + _CALL_CYCLES / cycles.plain)
    # The probe stays on one thread. And where rows lie apart, the plain loop starts again if it fails.
    lies_apart = any(is_stream(b) and outer_size(b) > 1 for b in (*program.operands, *program.results))
    probe = allowance / (2 * plain_threads - 1 + lies_apart)
    settling = min(probe / 2 * cycles.plain / (_SINGLE_STEP_CYCLES + lies_apart * cycles.plain), steps / 3)
    # Only now, since this takes a while and most of what is declined is large.
    scheduled = source.scheduled(plain, machine, fixed_operands(plain.program))
    stages = in_stages(without_branches(rounded_as(program, scheduled.schedules, scheduled.types.lanes)), reverse)
    settings = TimeSettings(
        steps=steps,
        reverse=reverse,
        width=width,
        vector_bytes=vector_bytes,
        block=_block(stages.chunks, width),
        threads=cores() if _is_forced.get() else threads,
        settling=math.ceil(settling),
        probe=math.ceil(probe),
        allowance=math.ceil(allowance),
        price=math.ceil(256 * cycles.chunks / cycles.plain),
        most_steps=_PASSED_BYTES // _bytes(stages.passed) if stages.passed else steps,
        forced=_is_forced.get(),
    )
    return TimePlan(program, stages, settings)


def may_be_tried(steps: int, state_size: int) -> bool:
    """What can be told before the loop is lowered."""
    return _is_forced.get() or (steps >= FEWEST_STEPS and state_size <= _LARGEST_STATE)


def _check(program: ir.TensorProgram, plain: Tiling, steps: int) -> None:
    if steps < (2 if _is_forced.get() else FEWEST_STEPS):
        raise Unfit(f"there are fewer than {FEWEST_STEPS} steps")
    # A guess may be a state that the true run never meets. A while loop might not end on it, and a routine might fail.
    if not all(isinstance(part, ir.Nest | ir.Repeat | ir.Branch) for part in ir.walk(program.body)):
        raise Unfit("the step has a while loop or calls a routine, which must not run on a guess")
    if ir.calls_of([*plain.setup, *plain.program.body]) or changing.has_large_products(plain.program):
        raise Unfit("the step is mostly large products, which the plain loop shares among threads")
    if named((*program.operands, *program.results), "snapshots"):
        raise Unfit("the state is replayed from snapshots")
    totals = [buffer for buffer in program.results if is_total(buffer)]
    is_large = sum(buffer.size for buffer in named(program.operands, "first")) > _LARGEST_STATE
    if (is_large or sum(buffer.size for buffer in totals) > _LARGEST_TOTALS) and not _is_forced.get():
        raise Unfit("the state is too large for two runs to meet in every bit")
    if any(plain.shares.get(buffer) for buffer in plain.program.results if not is_total(buffer)):
        raise Unfit("the plain loop's tasks each make a share of an output")
    if any(buffer.dtype.kind != "f" for buffer in totals):
        raise Unfit("the loop adds up integers")


def is_total(result: ir.Buffer) -> bool:
    return result.name in ("total", ir.SETTLED)


def _laid_out_as(plain: Tiling, program: ir.TensorProgram) -> ir.TensorProgram:
    """The program with the dimensions of its streams in the order that the plain loop has chosen for them."""
    layouts = Layouts(plain, {}, 1)
    pairs = zip((*program.operands, *program.results), (*plain.program.operands, *plain.program.results), strict=True)
    orders = {own: layouts[theirs].order for own, theirs in pairs if not is_total(own)}
    moved = {
        buffer: ir.Buffer(tuple(buffer.shape[i] for i in order), buffer.dtype, buffer.name)
        for buffer, order in orders.items()
        if list(order) != sorted(order)
    }

    def relocate(_: ir.Load, access: ir.Load) -> ir.Load:
        if access.buffer not in moved:
            return access
        return ir.Load(moved[access.buffer], tuple(access.indices[i] for i in orders[access.buffer]))

    def changed(nest: ir.Nest) -> ir.Nest:
        return ir.relocated(nest, relocate) if any(access.buffer in moved for access in nest.accesses) else nest

    operands = tuple(moved.get(buffer, buffer) for buffer in program.operands)
    results = tuple(moved.get(buffer, buffer) for buffer in program.results)
    return ir.TensorProgram(operands, results, ir.map_nests(program.body, changed))


def _bytes(streams: tuple[ir.Buffer, ...]) -> int:
    return max(sum(buffer.size * buffer.dtype.itemsize for buffer in streams), 1)


def _block(chunks: ir.TensorProgram, width: int) -> int:
    """As many steps as keep their streams in the first cache; but more if each block must start and end many totals."""
    streams = _bytes(tuple(filter(is_stream, (*chunks.operands, *chunks.results))))
    totals = _bytes(tuple(filter(is_total, chunks.results)))
    steps = max(_BLOCK_BYTES // (streams * width), totals // 64)
    return min(max(steps // _SHORTEST_BLOCK, 1) * _SHORTEST_BLOCK, _LONGEST_BLOCK)
