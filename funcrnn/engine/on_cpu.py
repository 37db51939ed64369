"""Takes a loop to native code on the CPU: lowers it, arranges the program, and builds that."""

from __future__ import annotations

import contextlib
import functools

from funcrnn.engine.graph.adaptive import must_be_repeatable
from funcrnn.engine.graph.loop import FlatFunction, Loop
from funcrnn.engine.graph.mapped import around_mapped, with_maps_inside
from funcrnn.engine.lower.loop import TensorLowering
from funcrnn.engine.lower.padding import RowMask, row_mask
from funcrnn.engine.lower.rules.callbacks import in_order
from funcrnn.engine.passes.pipeline import Watcher
from funcrnn.engine.program.unfit import Unfit
from funcrnn.engine.runtime.cores import cores
from funcrnn.engine.targets import c, time
from funcrnn.engine.targets.xla.chunks import in_chunks


class CpuLoop:
    """Decides all that comes before the C compiler, or raises `Unfit`. `watch` is shown the plan after each pass.

    Attributes:
        in_time: how it is tried in parallel in time, or None if it takes its steps in order.
    """

    def __init__(self, loop: Loop, watch: Watcher | None = None) -> None:
        self._loop, self._watch = loop, watch
        self._inside, self._levels = with_maps_inside(loop)
        self._is_repeatable = must_be_repeatable(loop)
        self.in_time: time.TimePlan | None = None
        mask = row_mask(loop, self._levels)

        # Running in parallel in time gains more than skipping padding does, so it is tried first, on every row.
        state = sum(var.aval.size for var in self._inside.carry)
        tries_time = time.may_be_tried(loop.steps, state) and not self._is_repeatable
        self._plan(None if tries_time else mask)
        if tries_time:
            with contextlib.suppress(Unfit):
                program, steps = self.lowering.program, self.lowering.steps_at_once
                self.in_time = time.plan_for(program, self.compiled.tiling, steps, loop.reverse)
            if mask and not self.in_time:
                self._plan(mask)

    def _plan(self, mask: RowMask | None) -> None:
        self.lowering = lowering = TensorLowering(self._inside, cores(), mask, is_repeatable=self._is_repeatable)
        self.compiled = c.CompiledLoop(lowering.program, lowering.private, lowering.steps_at_once, self._watch)
        # An adaptive solve and its gradient must both be native code, or neither, and only one of them may be large.
        is_adaptive_solve = self._is_repeatable and self._loop.has_inner_loop
        may_decline = self._loop.backend == "auto" and not self._loop.replayed and not is_adaptive_solve
        if may_decline and (slower := self.compiled.slower_than_scan()):
            raise Unfit(slower)

    def build(self) -> FlatFunction:
        """The function that runs the loop. Raises `CompilerError`."""
        lowering, backend = self.lowering, self.compiled
        if self.in_time:
            backend = time.ParallelLoop(self.in_time, self.compiled)
        else:
            self.compiled.build()
        run = in_chunks(lowering.loop, lowering.steps_at_once, functools.partial(lowering.run, backend))
        return around_mapped(self._loop, self._levels, in_order(self._loop, run))
