"""How the work is cut up, from the sizes of the program and of the processor. No choice changes the meaning."""

from __future__ import annotations

import functools
import math
import pathlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from funcrnn.engine.program import rows as ir
from funcrnn.engine.runtime.cores import cores
from funcrnn.engine.targets.cpu import library
from funcrnn.engine.targets.cpu.code import Phase
from funcrnn.engine.targets.cpu.formats import Format

# Work is counted in multiply-adds, of which a core does some 50,000 in a microsecond.
_COLUMN_WORK, _WEIGHT_READ_WORK = 6, 4
_WORK_PER_THREAD, _WORK_PER_HANDOVER = 2_500_000, 100_000
_MOST_THREADS, _MOST_ROWS_AT_ONCE, _BLOCK_ROWS = 256, 48, 128
_MOST_ROWS_UNPACKED, _MOST_STEPS_UNPACKED = 16, 32  # A single row gains least from packing.
_TILE_BYTES = 64 << 10
_SUM_BYTES = 256 << 20  # For the private sums of all groups.


@dataclass(frozen=True)
class Tuning:
    """The choices for one call.

    Attributes:
        groups: the rows are split into this many groups, which never wait for each other.
        members: the threads of each group. They share the columns of each product, unless `pipelined`.
        pipelined: one member runs the loop, and the others what comes before and after it.
        rows_at_once: a group takes this many rows through all steps, and then the next.
        block_rows: the rows of as many steps as fit in this number form a block.
        tile_columns: a run of row operations takes as many rows at a time as keep about this many numbers in use.
        packs_in_loop, packs_outside: the matrices of those products are copied into the order in which they are read.
            A short call reads them in place.
        hoist: products that need no state run before the loop, on a block at a time.
        lean_loop: so does every other operation that the recurrence does not wait for, before or after it.
    """

    groups: int
    members: int
    pipelined: bool
    rows_at_once: int
    block_rows: int
    tile_columns: int
    packs_in_loop: bool
    packs_outside: bool
    hoist: bool
    lean_loop: bool

    def packs(self, phase: Phase) -> bool:
        return self.packs_in_loop if phase == Phase.LOOP else self.packs_outside


class Workload(NamedTuple):
    """The size of a program, in numbers. A weight in a narrow format counts for its share of a number's bytes."""

    weights: int
    step_weights: int
    """Those on the way to the next state."""
    loop_weights: int
    """Those between one state and the next."""
    sums: int
    columns: int
    """Computed by row operations, for one row and step."""
    operations: int
    """With one for each piece that is joined."""

    @classmethod
    def of(cls, program: ir.Program, formats: Mapping[int, Format] | None = None) -> Workload:
        values = list(enumerate(program.values))
        recurrent, feeding = ir.recurrent(program.values), ir.needed_by(program.next_states, program.values)
        sizes = {index: value.operand.width * value.width for index, value in values if isinstance(value, ir.Product)}
        sizes |= {index: sizes[index] // format.in_a_word for index, format in (formats or {}).items()}
        return cls(
            *(sum(sizes.get(index, 0) for index in among) for among in (sizes, feeding, feeding & recurrent)),
            sums=sum(term.left.width * term.right.width for term in program.sums if term.left),
            columns=sum(max(ir.operands_of(v)[0].width, 16) for _, v in values if isinstance(v, ir.Map | ir.Reduce)),
            operations=sum(len(v.pieces) if isinstance(v, ir.Concat) else bool(ir.operands_of(v)) for _, v in values),
        )

    def work(self, rows: int, steps: int) -> int:
        reading = _WEIGHT_READ_WORK * (self.weights + self.sums + (steps - 1) * self.loop_weights)
        return reading + steps * rows * (self.weights + self.sums + _COLUMN_WORK * self.columns)


@functools.cache
def _cache_bytes() -> int:
    """What a core's second cache can be trusted to keep from one step to the next."""
    try:
        kilobytes = int(pathlib.Path("/sys/devices/system/cpu/cpu0/cache/index2/size").read_text().rstrip("K\n"))
    except (OSError, ValueError):
        kilobytes = 512
    return kilobytes * 1024 * 3 // 4


def slower_than_scan(program: ir.Program, rows: int, steps: int, narrow: bool = False) -> str | None:
    """Why `lax.scan` is the faster for this program and these sizes, or None. `benchmarks/auto.py` checks the rule.

    `narrow` says that some weights have 16 or 8 bits, which XLA would widen at every call.
    """
    load = Workload.of(program)
    if steps == 1 and not (narrow and load.weights >= 200_000):
        return "one step is quicker as plain XLA code than as a native call"
    if all(span.width <= 2 for span in program.next_states) and load.weights < 100 and rows * steps >= 128:
        return "states of one or two numbers leave the fused loop's vectors empty, and XLA fills its own with rows"
    if load.operations >= 400 and load.columns <= 16 * load.operations:
        return "the step breaks a row into hundreds of narrow pieces, which XLA takes as whole arrays"
    return None


def choose(program: ir.Program, rows: int, steps: int, formats: Mapping[int, Format]) -> Tuning:
    """`formats` has that of each product, by its place among the values."""
    load, itemsize = Workload.of(program, formats), np.dtype(program.dtype).itemsize
    threads = min(max(load.work(rows, steps) // _WORK_PER_THREAD, 1), cores(), _MOST_THREADS)
    groups = _groups(load, itemsize, rows, steps, threads)
    group_rows = math.ceil(rows / groups)
    rows_at_once = math.ceil(group_rows / math.ceil(group_rows / _MOST_ROWS_AT_ONCE))

    spare = threads // groups
    sharing = min(spare, load.loop_weights * (rows_at_once + _WEIGHT_READ_WORK) // _WORK_PER_HANDOVER)
    pipelined = sharing < 2 <= spare and steps * rows_at_once > _BLOCK_ROWS
    members = min(spare, 3) if pipelined else sharing if sharing > 1 else spare
    block_rows = _BLOCK_ROWS // 4 if pipelined and not load.sums else _BLOCK_ROWS
    # A matrix unit needs packed weights. It makes the packing smaller and the product quicker, each by its group.
    group = max((format.in_a_word for format in formats.values() if format != format.widened), default=1)
    block_rows *= group if load.sums else 1
    unpacked = [max(most // group**2, 2) for most in (_MOST_ROWS_UNPACKED, _MOST_STEPS_UNPACKED)]
    lean_loop = steps > 1 and rows_at_once < 4
    return Tuning(
        groups=groups,
        members=members,
        pipelined=pipelined,
        rows_at_once=rows_at_once,
        block_rows=rows_at_once * min(steps, max(1, block_rows // rows_at_once)),
        tile_columns=_TILE_BYTES // itemsize,
        packs_in_loop=rows * steps > unpacked[rows == 1],
        packs_outside=rows * steps > unpacked[0],
        hoist=lean_loop or (steps > 1 and (rows_at_once < 6 or load.step_weights * itemsize > _cache_bytes())),
        lean_loop=lean_loop,
    )


def _groups(load: Workload, itemsize: int, rows: int, steps: int, threads: int) -> int:
    """As many as have rows enough to pay for reading all the weights, and for keeping sums of their own."""
    wide = library.loaded().instruction_sets[library.chosen_instruction_set()] == "avx512"
    fewest_rows = 1 if load.loop_weights * itemsize <= _cache_bytes() else 16 if wide else 8
    if (load.weights + load.sums) * itemsize > _cache_bytes():
        fewest_rows = max(fewest_rows, _BLOCK_ROWS // steps)
    most = max(1, min(threads, rows // fewest_rows, _SUM_BYTES // max(load.sums * itemsize, 1)))
    if fewest_rows == 1:
        return most
    return max(range((most + 1) // 2, most + 1), key=lambda groups: (threads // groups * groups, groups))
