"""Finds the tangents and cotangents that are always zero. Computing with them would turn 0 · ∞ into NaN."""

from __future__ import annotations

from collections.abc import Sequence

from funcrnn.engine import elementwise
from funcrnn.engine.all_steps import linear_operands
from funcrnn.engine.graph import Graph, Var
from funcrnn.engine.loop import Loop, pick


def moving_operands(loop: Loop, has_tangent: Sequence[bool]) -> list[bool]:
    """The operands that have a tangent, and the parts of the carry that get one at some step."""
    body, follows_body = loop.body, loop.reverse_mode is loop.body
    carry, next_carry = loop.split_operands(body.inputs)[1], body.outputs[: loop.carries]
    moving = {var for var in pick(body.inputs, has_tangent) if var.is_inexact}
    if not follows_body:  # a hand-written pass may send a gradient where the step shows no way
        moving.update(var for var in carry if var.is_inexact)
    count = 0
    while count < len(moving):
        count = len(moving)
        for node in body.nodes:
            if node.name != "stop_gradient" and not moving.isdisjoint(node.inputs):
                moving.update(var for var in node.outputs if var.is_inexact)
        moving.update(old for old, new in zip(carry, next_carry, strict=True) if new in moving)
    return [var in moving for var in body.inputs]


def zero_values(graph: Graph, cotangents: Sequence[Var], absent: Sequence[Var]) -> list[Var]:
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
            bends = node.name in elementwise.RULES or not all(var.is_inexact for var in node.outputs)
            vanishes = not bends and all(var in zero for var in node.inputs if var in backward)
        zero.update(node.outputs if vanishes else ())
    return [var for var in graph.producer if var in zero]


def _is_blank(graph: Graph, var: Var) -> bool:
    node = graph.producer.get(var)
    if node is None:
        return var.constant is not None and not var.shape and bool(var.constant == 0)
    return node.name in ("broadcast_in_dim", "convert_element_type", "pvary") and _is_blank(graph, node.inputs[0])
