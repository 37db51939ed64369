"""Runs one long series in parallel in time, with the result of the plain loop.

Most filters forget their start, to the last bit. So time is cut into chunks, one for each lane of each thread's
vectors, and each starts from a guess. `runtime/native/time/chunks.h` then proves at run time that they join up, and
runs in order whatever does not.

This package makes the code that it calls. `stages` sets counters and running totals apart, and `lanes` gives the rest
a chunk in each lane. `plan` decides whether to try, from the estimates of `worth`. `call` builds and calls it all.
"""

from funcrnn.engine.targets.time.call import ParallelLoop, steps_in_parallel
from funcrnn.engine.targets.time.plan import TimePlan, forced, may_be_tried, plan_for

__all__ = ["ParallelLoop", "TimePlan", "forced", "may_be_tried", "plan_for", "steps_in_parallel"]
