"""How the work is cut up, from the sizes of the program and the number of cores. No choice changes the meaning."""

from __future__ import annotations

import os
from dataclasses import dataclass

import numpy as np

from funcrnn.engine import program as ir
from funcrnn.engine.cpu.code import OUTER, PRODUCT, Code

_CACHE_BYTES = 384 << 10  # What a core's second cache can be trusted to keep from one step to the next.
_TILE_BYTES = 32 << 10  # The first cache.
_SUM_BYTES = 256 << 20  # For the private sums of all groups.
# Work is counted in multiply-adds, of which a core does some 50,000 in a microsecond.
_ROW_OPERATION_WORK, _WEIGHT_READ_WORK = 4, 4
_WORK_PER_THREAD, _WORK_PER_HANDOVER = 3_000_000, 100_000


@dataclass(frozen=True)
class Tuning:
    """Attributes:
    groups: the rows are dealt to this many groups, which never wait for each other.
    members: the threads of each group. They share the columns of each product, unless `pipelined`.
    pipelined: one member runs the loop, and the others what comes before and after it.
    rows_at_once: a group takes this many rows through all steps, and then the next.
    block_rows: the rows of as many steps as fit in this number form a block.
    tile_columns: a run of row operations takes as many rows at a time as keep about this many numbers in use.
    packs: the matrices are copied into the order in which they are read. A short call reads them in place.
    hoist: products that need no state run before the loop, on a block at a time.
    lean_loop: so does every other operation that the recurrence does not wait for, before or after it.
    """

    groups: int
    members: int
    pipelined: bool
    rows_at_once: int
    block_rows: int
    tile_columns: int
    packs: bool
    hoist: bool
    lean_loop: bool


def cores() -> int:
    """The cores that this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def choose(code: Code, program: ir.Program, rows: int, steps: int) -> Tuning:
    """The tuning for code that has not been fused yet."""
    itemsize = np.dtype(program.dtype).itemsize
    recurrent = code.downstream(code.states)
    feeding = code.upstream([each for each in code.instructions if code.updates_state(each)])
    products = {each: each.spans[0].width * each.spans[1].width for each in code.instructions if not each.is_rowwise}
    weights = sum(size for each, size in products.items() if each.operation == PRODUCT)
    sums = sum(size for each, size in products.items() if each.operation == OUTER)
    step_weights = sum(size for each, size in products.items() if each in feeding)
    loop_weights = sum(size for each, size in products.items() if each in feeding and each.spans[0].value in recurrent)
    widths = [each.spans[0].width for each in code.instructions if each.is_rowwise] or [1]

    row_work = weights + sums + _ROW_OPERATION_WORK * sum(max(width, 16) for width in widths)
    work = steps * (rows * row_work + _WEIGHT_READ_WORK * loop_weights)
    threads = min(max(work // _WORK_PER_THREAD, 1), cores(), 256)

    # Every group reads all the weights at every step. Where they overflow its cache, it needs rows enough to hide that.
    fewest_rows = 1 if loop_weights * itemsize <= _CACHE_BYTES else 8
    groups = max(1, min(threads, rows // fewest_rows, _SUM_BYTES // max(sums * itemsize, 1)))
    group_rows = -(-rows // groups)
    rows_at_once = -(-group_rows // -(-group_rows // 48))
    members = min(threads // groups, loop_weights * (rows_at_once + _WEIGHT_READ_WORK) // _WORK_PER_HANDOVER)
    pipelined = members < 2 <= threads // groups
    members = min(threads // groups, 3) if pipelined else max(members, 1)

    block_steps = min(steps, max(1, (32 if pipelined and not sums else 128) // rows_at_once))
    lean_loop = rows_at_once < 4 and steps > 1
    return Tuning(
        groups=groups,
        members=members,
        pipelined=pipelined,
        rows_at_once=rows_at_once,
        block_rows=block_steps * rows_at_once,
        tile_columns=_TILE_BYTES // itemsize,
        packs=rows * steps > 32,
        hoist=lean_loop or (steps > 1 and (rows_at_once < 6 or step_weights * itemsize > _CACHE_BYTES)),
        lean_loop=lean_loop,
    )
