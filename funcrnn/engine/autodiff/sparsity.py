"""Finds the tangents and cotangents that are always zero. Computing with them would turn 0 · ∞ into NaN."""

from __future__ import annotations

from collections.abc import Sequence

from funcrnn.engine.trace.graph import StepGraph, Var
from funcrnn.engine.trace.jaxprs import has_custom_vjp
from funcrnn.engine.trace.loop import Loop, pick
from funcrnn.engine.trace.operations import ELEMENTWISE
from funcrnn.engine.trace.reach import reachable
from funcrnn.engine.trace.sums import linear_operands


def moving_operands(loop: Loop, has_tangent: Sequence[bool]) -> list[bool]:
    """The operands that have a tangent, and the parts of the carry that get one at some step."""
    body = loop.body
    stopped = {var for node in body.nodes if node.name == "stop_gradient" for var in node.outputs}
    # A hand-written pass may send a gradient where the step shows no way.
    starts = [*pick(body.inputs, has_tangent), *([] if loop.reverse_mode is body else loop.carry)]
    return loop.reached(starts, lambda var: var.is_inexact and var not in stopped)


def idle_results(loop: Loop, given: Sequence[bool]) -> set[int]:
    """The results that no cotangent reaches from those `given`, if they are all that some `custom_vjp` leads to."""
    body, following = loop.body, dict(zip(loop.carry, loop.next_carry, strict=True))

    def sources(var: Var) -> list[Var]:
        node = body.producer.get(var)
        inputs = node.inputs if node and node.name != "stop_gradient" else [following[var]] if var in following else []
        return [source for source in inputs if source.is_inexact]

    # A hand-written pass may send a gradient where the step shows no way.
    starts = pick(body.outputs, given) + (loop.carry if loop.reverse_mode is not body else [])
    live = reachable(starts, sources)
    unused = {i for i, on in enumerate(given) if not on} - {i for i, var in enumerate(loop.carry) if var in live}
    idle = reachable((body.outputs[i] for i in unused if body.outputs[i].is_inexact), sources) - live
    nodes = (node for node in body.nodes if not idle.isdisjoint(node.outputs) and live.isdisjoint(node.outputs))
    return unused if has_custom_vjp(nodes) else set()


def zero_values(graph: StepGraph, cotangents: Sequence[Var], absent: Sequence[Var]) -> list[Var]:
    """The values of a backward step that are zero because the `absent` ones among its cotangents are."""
    backward, zero = graph.downstream(cotangents), set(absent)
    for node in graph.nodes:
        if zero.isdisjoint(node.inputs):
            continue
        linear = linear_operands(node, zero)
        if linear is not None:
            vanishes = all(node.inputs[i] in zero or _is_blank(graph, node.inputs[i]) for i in linear)
        else:
            # A custom rule can bend a cotangent, as clipping does. Any other operation here is a transposed one.
            bends = node.name in ELEMENTWISE or not all(var.is_inexact for var in node.outputs)
            vanishes = not bends and all(var in zero for var in node.inputs if var in backward)
        zero.update(node.outputs if vanishes else ())
    return [var for var in graph.producer if var in zero]


def _is_blank(graph: StepGraph, var: Var) -> bool:
    while (node := graph.producer.get(var)) and node.name in ("broadcast_in_dim", "convert_element_type", "pvary"):
        var = node.inputs[0]
    return var.constant is not None and not var.shape and bool(var.constant == 0)
