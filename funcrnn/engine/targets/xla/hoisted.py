"""A better scan for accelerators: only the recurrence stays in the loop.

Products of the inputs run before it as one large product each, and the products that do not feed the carry (weight and
input gradients) run after it in the same way.
"""

from __future__ import annotations

from typing import Any

from jax.lax import scan  # by name, since a user may put `fr.scan` in its place

from funcrnn.engine.graph.all_steps import AllSteps
from funcrnn.engine.graph.loop import Loop
from funcrnn.engine.graph.operations import FUSIBLE
from funcrnn.engine.graph.split import LoopSplit, movable_products
from funcrnn.engine.graph.sums import SumPlan, term_inputs

UNROLL = 8


class HoistedScan:
    """A scan that keeps the recurrence, and whatever else XLA can fuse into it."""

    def __init__(self, loop: Loop) -> None:
        self.loop = loop = loop.opened()
        graph = loop.body
        self._sums = SumPlan(loop, lambda var: var in graph.producer and graph.producer[var].name == "reduce_sum")
        late = graph.downstream(var for node in movable_products(loop) for var in node.outputs if var in loop.carried)
        fusible = {var for node in graph.nodes if node.name in FUSIBLE for var in node.outputs} & loop.varying
        wanted = [*loop.ys, *(var for term in self._sums.terms for var in term_inputs(graph, term))]
        able = (loop.carried | fusible) - late if loop.carries else set()
        apart = bool(self._sums.meeting or self._sums.meeting_in_tables)
        self.split = split = LoopSplit(loop, able, loop.next_carry, wanted, apart=apart)
        self._step = graph.between((*split.fixed, *loop.carry, *split.streamed), (*loop.next_carry, *split.stacked))

    def __call__(self, loop: Loop, *operands: Any) -> list[Any]:
        """Runs `self.loop`, or the same with fewer steps."""
        values = AllSteps(loop, operands)
        carry = loop.split_operands(operands)[1]
        if carry:
            fixed = [values.once(var) for var in self.split.fixed]

            def step(carry: list[Any], streamed: list[Any]) -> tuple[list[Any], list[Any]]:
                results = self._step(*fixed, *carry, *streamed)
                return results[: loop.carries], results[loop.carries :]

            streamed = [values.stacked(var, 0) for var in self.split.streamed]
            carry, stacked = scan(step, carry, streamed, loop.steps, loop.reverse, unroll=UNROLL)
            for var, array in zip(self.split.stacked, stacked, strict=True):
                values.provide(var, array, 0)
        ys = [values.stacked(var, axis) for var, axis in zip(loop.ys, loop.y_axes, strict=True)]
        return [*carry, *ys, *values.sums(self._sums, {}, has_float64=False)]  # A TPU has none.
