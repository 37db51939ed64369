"""Finds the values of a backward step that are always zero. Computing with them would turn 0 · ∞ into NaN."""

from __future__ import annotations

from collections.abc import Container, Sequence

from funcrnn.engine.graph.nodes import GraphNode, StepGraph, Var
from funcrnn.engine.graph.operations import ELEMENTWISE, IDENTITIES
from funcrnn.engine.graph.sums import is_blank, linear_operands

# Linear operations that `linear_operands` does not know, since no total is taken through them.
_LINEAR_IN = {
    **dict.fromkeys(("cumsum", "fft", "real", "imag", "conj", "reduce_window_sum", "select_and_scatter_add"), (0,)),
    **dict.fromkeys(("complex", "dynamic_update_slice"), (0, 1)),
    **dict.fromkeys(("scatter", "scatter-sub"), (0, 2)),
    **dict.fromkeys(("scatter-mul", "select_and_gather_add"), (0,)),
    "triangular_solve": (1,),
    "tridiagonal_solve": (3,),
}
# These only round their operands, or move them between devices. Rounding is not linear, but a zero stays one.
_KEEP_ZEROS = IDENTITIES.union(
    ("convert_element_type", "reduce_precision", "optimization_barrier"),
    ("device_put", "sharding_constraint", "layout_constraint"),
    ("psum", "unreduced_psum", "reduce_scatter", "unreduced_reduce_scatter", "pbroadcast", "ppermute", "all_to_all"),
    ("all_gather", "all_gather_invariant", "all_gather_reduced"),
)


def zero_values(graph: StepGraph, cotangents: Sequence[Var], absent: Sequence[Var], *, by_jax: bool) -> list[Var]:
    """The values of a backward step that are zero because the `absent` ones among its cotangents are.

    If all of the step was written `by_jax`, an operation that is not known here is a transposed one, and so linear.
    A custom rule may do anything, such as add a term of its own.
    """
    backward, zero = graph.downstream(cotangents), set(absent)
    for node in graph.nodes:
        if zero.isdisjoint(node.inputs):
            continue
        linear = _linear_in(node, zero)
        if linear is not None:
            vanishes = all(node.inputs[i] in zero or is_blank(graph, node.inputs[i]) for i in linear)
        else:
            is_trusted = by_jax and node.name not in ELEMENTWISE and all(var.is_inexact for var in node.outputs)
            vanishes = is_trusted and all(var in zero for var in node.inputs if var in backward)
        zero.update(node.outputs if vanishes else ())
    return [var for var in graph.producer if var in zero]


def _linear_in(node: GraphNode, zero: Container[Var]) -> Sequence[int] | None:
    """The operands that make its results zero if they all are."""
    if node.name in _KEEP_ZEROS and all(var.is_inexact for var in node.outputs):
        return range(len(node.inputs))
    if node.name in ("conv_general_dilated", "ragged_dot_general"):
        return [int(node.inputs[1] in zero)]
    if node.name == "custom_linear_solve":
        right_side = range(sum(node.params["const_lengths"]), len(node.inputs))
        return right_side if len(right_side) == len(node.outputs) else None  # It may give more than the solution.
    return _LINEAR_IN.get(node.name) or linear_operands(node, zero)
