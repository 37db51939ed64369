"""Finds the values of a backward step that are always zero. Computing with them would turn 0 · ∞ into NaN."""

from __future__ import annotations

from collections.abc import Sequence

from funcrnn.engine.graph.nodes import StepGraph, Var
from funcrnn.engine.graph.operations import ELEMENTWISE
from funcrnn.engine.graph.sums import is_blank, linear_operands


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
