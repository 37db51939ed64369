"""Decides what runs before a loop, in it and after it."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence

from funcrnn.engine.graph.jaxprs import inner_nodes
from funcrnn.engine.graph.loop import Loop
from funcrnn.engine.graph.nodes import GraphNode, Var
from funcrnn.engine.graph.operations import EXACT, FUSIBLE

MEMORY_BUDGET = 128 << 20
"""The bytes that work outside the loop may take; or `_TIMES_OWN` times the loop's xs and ys, if that is more."""
_TIMES_OWN = 8
_WIDEST_STACKED_VALUE = 64
_MOST_STEPS_APART = 256  # What totals lose grows with their steps. Fewer would be felt in the cost of each call.


class LoopSplit:
    """A backend says what its loop can compute, and the rest is computed for all steps at once, before it or after it.

    No value that is rounded is computed in two places. The last bits would differ, and `z >= max(z)` could be false.

    Args:
        loop: an opened loop.
        able: the values that the backend can compute in the loop.
        inner: those that it must: the next carry, and whatever else it writes or totals.
        outer: the values that are wanted for every step: the ys, and what the other sums are made from.
        apart: whether terms that may cancel are totalled apart, in plain floating point. See `SumPlan.meeting`.

    Attributes:
        ceded: those of `able` that are computed before the loop in any case, so the loop must read them instead.
        fixed, streamed: what the loop reads from before it: the same at every step, and not.
        stacked: what the loop writes at every step.
        outside: the values that are computed for all steps at once.
    """

    def __init__(
        self, loop: Loop, able: Collection[Var], inner: Sequence[Var], outer: Sequence[Var], *, apart: bool
    ) -> None:
        self._loop, self._apart, graph = loop, apart, loop.body
        made = _outputs(graph.upstream([*inner, *outer]))
        early = graph.upstream(var for var in made if var not in able and var not in loop.carried)
        self.ceded = {var for var in _outputs(early, rounded=True) if var in able}
        before = {*graph.inputs, *graph.producer} - loop.carried - (set(able) - self.ceded - set(loop.xs))

        # What was transposed only for a later product is stacked as it was before, which others may need too.
        transposed = _outputs([node for node in graph.nodes if node.name == "transpose"])
        written = ({var for var in able if var in loop.carried} - set(transposed)) | (
            set(inner) & loop.varying - before
        )
        in_loop = graph.upstream([*inner, *graph.frontier(outer, written)], before)
        self.stacked = graph.frontier(outer, written | set(_outputs(in_loop, rounded=True)))

        read = graph.frontier([*inner, *self.stacked], before)
        self.fixed = [var for var in read if var not in loop.varying]
        self.streamed = [var for var in read if var in loop.varying]
        outside = _outputs(graph.upstream([*self.streamed, *outer], set(self.stacked)))
        self.outside = [var for var in outside if var in loop.varying]

    @property
    def remakes_weights(self) -> bool:
        """Whether work outside the loop makes, for each step, an array far larger than the batch's own."""
        loop = self._loop
        own = sum(var.aval.size for var in (*loop.carry, *loop.xs, *loop.ys))
        return any(v.aval.size > _WIDEST_STACKED_VALUE * own and v.shape[:1] != (loop.rows,) for v in self.outside)

    @property
    def steps_at_once(self) -> int:
        """The most steps for which the work outside the loop stays within the memory budget, and keeps its digits."""
        loop = self._loop
        own = {*loop.xs, *loop.ys}
        # XLA fuses the rest, but may hold all the results of products, sorts and the like at the same time.
        unfused = (var for var in self.outside if loop.body.producer[var].name not in FUSIBLE)
        kept = {*self.streamed, *self.stacked, *unfused} - own
        # Mapping a branch or an inner loop over steps can make a copy of anything that it reads, weights too.
        nested = [node for var in self.outside for node in inner_nodes(loop.body.producer[var])]
        hidden = (var for node in nested for var in (*node.inputs, *node.outputs))
        passing = max((var.nbytes for var in {*self.outside, *hidden} - kept - own), default=0)
        extra = sum(var.nbytes for var in kept) + passing
        allowed = MEMORY_BUDGET // math.prod(level.size for level in loop.maps)
        allowed = max(allowed, _TIMES_OWN * loop.steps * sum(var.nbytes for var in own))
        return min(max(allowed // max(extra, 1), 1), loop.steps, _MOST_STEPS_APART if self._apart else loop.steps)


def movable_products(loop: Loop) -> set[GraphNode]:
    """The products that are no part of the recurrence."""
    feeding = set(loop.body.upstream(loop.next_carry))
    products = (node for node in loop.body.nodes if node.name == "dot_general")
    return {node for node in products if node not in feeding or node.outputs[0] not in loop.carried}


def _outputs(nodes: Sequence[GraphNode], *, rounded: bool = False) -> list[Var]:
    return [var for node in nodes if not (rounded and node.name in EXACT) for var in node.outputs]
