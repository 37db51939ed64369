"""Finds the weights that have 16 or 8 bits. A program sees them as float32, but a kernel can read them as they are."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from funcrnn.engine.graph.nodes import StepGraph, Var
from funcrnn.engine.graph.quantized import whole_quantized
from funcrnn.engine.lower.tensor import Value
from funcrnn.engine.lower.types import NARROW_FLOATS
from funcrnn.engine.program import tensors as ir
from funcrnn.engine.program.products import MANY_WEIGHTS


class CompactForm(NamedTuple):
    """An operand, the buffers that hold it in fewer bits, and the values of the graph that fill those."""

    operand: ir.Buffer
    compact: ir.Compact
    sources: tuple[Var, ...]


def compact_forms(graph: StepGraph, fixed: Mapping[Var, Value]) -> list[CompactForm]:
    matrices = {var: value[0].buffer for var, value in fixed.items() if len(var.shape) > 1}
    if sum(var.aval.size for var in matrices) < MANY_WEIGHTS:
        return []
    forms = []
    for var, operand in matrices.items():
        if operand and operand.dtype == ir.FLOAT32 and (sources := narrow_sources(graph, var)):
            buffers = (ir.Buffer(source.shape, source.dtype, "narrow") for source in sources)
            forms.append(CompactForm(operand, ir.Compact(*buffers), sources))
    return forms


def narrow_sources(graph: StepGraph, var: Var) -> tuple[Var, ...]:
    """The 16-bit floats that `var` is, or its 8-bit values and their scales; or nothing."""
    if var.dtype in NARROW_FLOATS:
        return (var,)
    if (block := whole_quantized(graph, var)) and block.scales.dtype == ir.FLOAT32:
        return block.values, block.scales
    node = graph.producer.get(var)
    return narrow_sources(graph, node.inputs[0]) if node and node.name == "convert_element_type" else ()
