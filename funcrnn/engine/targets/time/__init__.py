"""Runs one long series in parallel in time, with the result of the plain loop.

Most filters forget their start, to the last bit. So time is cut into chunks, one for each lane of each thread's
vectors, and each starts from a guess. `runtime/native/time/chunks.h` then proves at run time that they join up, and
runs in order whatever does not.

This package makes the code that it calls. `stages` sets counters and running totals apart, and `lanes` gives the rest
a chunk in each lane. `plan` decides whether to try, from the estimates of `worth`. `call` builds and calls it all.
"""

from __future__ import annotations

from funcrnn.engine.program import tensors as ir
from funcrnn.engine.program.unfit import Unfit
from funcrnn.engine.targets.c import CompiledLoop
from funcrnn.engine.targets.time.call import ParallelLoop, steps_in_parallel
from funcrnn.engine.targets.time.plan import forced, may_be_tried, plan_for

__all__ = ["ParallelLoop", "forced", "in_parallel", "may_be_tried", "steps_in_parallel"]


def in_parallel(program: ir.TensorProgram, plain: CompiledLoop, steps: int, reverse: bool) -> ParallelLoop | None:
    """The loop in parallel in time, built together with `plain`, which runs `program`; or None if it would not gain."""
    try:
        plan = plan_for(program, plain.tiling, steps, reverse)
    except Unfit:
        return None
    return ParallelLoop(plan, plain)
