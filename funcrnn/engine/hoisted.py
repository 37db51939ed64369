"""A better scan for accelerators: only the recurrence stays in the loop.

Products of the inputs run before it as one large product each, and the products that do not feed the carry (weight and
input gradients) run after it in the same way.
"""

from __future__ import annotations

from typing import Any

import jax

from funcrnn.engine import elementwise, rearranging
from funcrnn.engine.all_steps import AllSteps, SumPlan, term_inputs, too_wide_to_stack
from funcrnn.engine.graph import Graph, Node, Var
from funcrnn.engine.loop import Loop

UNROLL = 8
_FUSIBLE = frozenset({*elementwise.RULES, *rearranging.RULES})


def movable_products(graph: Graph, loop: Loop) -> set[Node]:
    """The products that are no part of the recurrence."""
    carried = graph.downstream(loop.split_operands(graph.inputs)[1])
    feeding = set(graph.upstream(loop.split_results(graph.outputs)[0]))
    products = (node for node in graph.nodes if node.name == "dot_general")
    return {node for node in products if node not in feeding or node.outputs[0] not in carried}


class HoistedScan:
    """A loop split into what runs before the scan, in it and after it."""

    def __init__(self, loop: Loop) -> None:
        self._loop, self._graph = loop, (graph := loop.body.opened())
        _, carry, xs = loop.split_operands(graph.inputs)
        next_carry, self._ys, sums = loop.split_results(graph.outputs)
        varying, carried = graph.downstream((*carry, *xs)), graph.downstream(carry)
        self._sums = SumPlan(graph, sums, varying, self._is_reduction)
        wanted = [*self._ys, *(var for term in self._sums.terms for var in term_inputs(graph, term))]

        movable = graph.downstream(
            var for node in movable_products(graph, loop) for var in node.outputs if var in carried
        )
        inside = carried - movable - self._only_rearranged(set(graph.upstream(next_carry)))
        after = graph.upstream(wanted, inside)
        self._stacked = _unique(var for var in (*wanted, *(v for n in after for v in n.inputs)) if var in inside)

        early = {var for node in graph.nodes if node.name not in _FUSIBLE for var in node.outputs} - carried
        given = {*graph.inputs, *early, *(var for var in graph.producer if var not in varying)}
        targets = (*next_carry, *self._stacked)
        read = (*targets, *(var for node in graph.upstream(targets, given) for var in node.inputs))
        self._fixed = _unique(var for var in read if var in given and var not in varying)
        self._streamed = _unique(var for var in read if var in given and var in varying and var not in carried)
        self._step = graph.between((*self._fixed, *carry, *self._streamed), targets)
        self.too_wide = too_wide_to_stack(graph, loop, (*wanted, *self._streamed), inside)

    def _is_reduction(self, var: Var) -> bool:
        return var in self._graph.producer and self._graph.producer[var].name == "reduce_sum"

    def _only_rearranged(self, feeding: set[Node]) -> set[Var]:
        """Transposes made only for a later product: stacking their operand instead stores one copy, not two."""
        moved = (node for node in self._graph.nodes if node.name == "transpose" and node not in feeding)
        return self._graph.downstream(node.outputs[0] for node in moved)

    def __call__(self, *operands: Any) -> list[Any]:
        loop = self._loop
        values = AllSteps(self._graph, loop, operands)
        carry = loop.split_operands(operands)[1]
        if carry:
            fixed = [values.once(var) for var in self._fixed]

            def step(carry: list[Any], streamed: list[Any]) -> tuple[list[Any], list[Any]]:
                results = self._step(*fixed, *carry, *streamed)
                return results[: loop.carries], results[loop.carries :]

            streamed = [values.stacked(var, 0) for var in self._streamed]
            carry, stacked = jax.lax.scan(step, carry, streamed, loop.steps, loop.reverse, unroll=UNROLL)
            for var, array in zip(self._stacked, stacked, strict=True):
                values.provide(var, array, 0)
        ys = [values.stacked(var, axis) for var, axis in zip(self._ys, loop.y_axes, strict=True)]
        return [*carry, *ys, *values.sums(self._sums, {})]


def _unique(variables: Any) -> list[Var]:
    return list(dict.fromkeys(variables))
