"""Finds the tangents and cotangents that are always zero. Computing with them would turn 0 · ∞ into NaN."""

from __future__ import annotations

import collections
from collections.abc import Iterator, Sequence

from funcrnn.engine.graph.jaxprs import graph_of, has_custom_vjp, scan_counts
from funcrnn.engine.graph.loop import Loop, pick
from funcrnn.engine.graph.nodes import GraphNode, StepGraph, Var
from funcrnn.engine.graph.operations import ELEMENTWISE, REMAT_CALLS
from funcrnn.engine.graph.reach import reachable
from funcrnn.engine.graph.sums import is_blank, linear_operands


def moving_operands(loop: Loop, has_tangent: Sequence[bool]) -> list[bool]:
    """The operands that have a tangent, and the parts of the carry that get one at some step."""
    body = loop.body
    stopped = {var for node in body.nodes if node.name == "stop_gradient" for var in node.outputs}
    # A hand-written pass may send a gradient where the step shows no way.
    starts = [*pick(body.inputs, has_tangent), *([] if loop.reverse_mode is body else loop.carry)]
    return loop.reached(starts, lambda var: var.is_inexact and var not in stopped)


def idle_results(loop: Loop, given: Sequence[bool]) -> set[int]:
    """The results that no cotangent reaches from those `given`, if they are all that some `custom_vjp` leads to."""
    body, paths = loop.body, collections.defaultdict[Var, list[Var]](list)
    paths.update((old, [new]) for old, new in zip(loop.carry, loop.next_carry, strict=True))
    nodes = list(_following_gradients(body, paths))

    def sources(var: Var) -> list[Var]:
        return [source for source in paths[var] if source.is_inexact]

    # A hand-written pass may send a gradient where the step shows no way.
    starts = pick(body.outputs, given) + (loop.carry if loop.reverse_mode is not body else [])
    live = reachable(starts, sources)
    unused = {i for i, on in enumerate(given) if not on} - {i for i, var in enumerate(loop.carry) if var in live}
    idle = reachable((body.outputs[i] for i in unused if body.outputs[i].is_inexact), sources) - live
    nodes = [node for node in nodes if not idle.isdisjoint(node.outputs) and live.isdisjoint(node.outputs)]
    return unused if has_custom_vjp(nodes) else set()


def _following_gradients(graph: StepGraph, paths: dict[Var, list[Var]]) -> Iterator[GraphNode]:
    """Adds to `paths` where each value's cotangent goes. Yields the nodes, with bodies and branches taken apart."""
    for node in graph.nodes:
        bodies, constants, carries = _bodies_of(node)
        if not bodies:
            paths.update((var, [] if node.name == "stop_gradient" else list(node.inputs)) for var in node.outputs)
            yield node
        for body in bodies:
            carry = body.inputs[constants:][:carries]
            for var, source in (
                *zip(node.outputs, body.outputs, strict=True),
                *zip(body.inputs, node.inputs[node.name == "cond" :], strict=True),
                *zip(node.outputs, carry, strict=False),
                *zip(carry, body.outputs, strict=False),
            ):
                paths[var].append(source)
            yield from _following_gradients(body, paths)


def _bodies_of(node: GraphNode) -> tuple[list[StepGraph], int, int]:
    """The graphs that a node is differentiated through, and for a loop its numbers of constants and of carries."""
    if isinstance(inner := node.params.get("loop"), Loop) and inner.reverse_mode is inner.body:
        return [inner.body], inner.constants, inner.carries
    if node.name == "scan":
        return [graph_of(node.params["jaxpr"])], *scan_counts(node)
    if node.name in REMAT_CALLS:
        return [graph_of(node.params["jaxpr"])], 0, 0
    return list(map(graph_of, node.params["branches"] if node.name == "cond" else ())), 0, 0


def zero_values(graph: StepGraph, cotangents: Sequence[Var], absent: Sequence[Var]) -> list[Var]:
    """The values of a backward step that are zero because the `absent` ones among its cotangents are."""
    backward, zero = graph.downstream(cotangents), set(absent)
    for node in graph.nodes:
        if zero.isdisjoint(node.inputs):
            continue
        linear = linear_operands(node, zero)
        if linear is not None:
            vanishes = all(node.inputs[i] in zero or is_blank(graph, node.inputs[i]) for i in linear)
        else:
            # A custom rule can bend a cotangent, as clipping does. Any other operation here is a transposed one.
            bends = node.name in ELEMENTWISE or not all(var.is_inexact for var in node.outputs)
            vanishes = not bends and all(var in zero for var in node.inputs if var in backward)
        zero.update(node.outputs if vanishes else ())
    return [var for var in graph.producer if var in zero]
