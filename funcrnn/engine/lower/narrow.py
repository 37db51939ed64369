"""Arrays of 16 or 8 bits. A program computes in float32, but need not be given a float32 copy of each.

A kernel reads such weights as they are. An input or output in bfloat16 is passed as integers: the upper half of each
float32.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from funcrnn.engine.graph.nodes import StepGraph, Var
from funcrnn.engine.graph.quantized import whole_quantized
from funcrnn.engine.lower.builder import Builder
from funcrnn.engine.lower.pieces import piece_by_piece
from funcrnn.engine.lower.tensor import Tensor, Value, apply, cast, mapped
from funcrnn.engine.lower.types import NARROW_FLOATS
from funcrnn.engine.program import tensors as ir
from funcrnn.engine.program.products import MANY_WEIGHTS

BITS, _WORD = np.dtype("uint16"), np.dtype("uint32")
_FEWEST_IN_BITS = 32  # At a step. Fewer fill no cache line, and may be moved one by one.


def is_passed_as_bits(stream: Var) -> bool:
    return stream.dtype.name == "bfloat16" and stream.aval.size >= _FEWEST_IN_BITS


def from_bits(bits: Tensor) -> Tensor:
    def widened(half: ir.Expression) -> ir.Expression:
        return ir.Apply("bitcast", (apply("shift_left", cast(half, _WORD), 16),), ir.FLOAT32)

    return mapped(widened, ir.FLOAT32, bits)


def to_bits(b: Builder, numbers: Tensor) -> Tensor:
    """They are rounded already."""

    def upper_half(number: ir.Expression) -> ir.Expression:
        return cast(apply("shift_right_logical", ir.Apply("bitcast", (number,), _WORD), 16), BITS)

    return piece_by_piece(b, lambda part: mapped(upper_half, BITS, part), [numbers])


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
    widens = node and node.name == "convert_element_type" and var.dtype in (ir.FLOAT32, ir.FLOAT64)
    return narrow_sources(graph, node.inputs[0]) if node and widens else ()
