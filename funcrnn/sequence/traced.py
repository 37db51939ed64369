"""One step of a cell as a graph, for whatever must look inside it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax

from funcrnn.cell import PyTree
from funcrnn.engine.trace.graph import GraphNode, StepGraph
from funcrnn.engine.trace.jaxprs import trace_open


class TracedFunction:
    """`function(*arguments)`, on pytrees, as a flat graph.

    Attributes:
        operands: the arrays that the function closes over, and then the leaves of its arguments.
        captured, arguments: the graph's inputs for those two groups.
        structure: that of the result.
    """

    structure: Any

    def __init__(self, function: Callable[..., PyTree], *arguments: PyTree) -> None:
        leaves, structure = jax.tree.flatten(arguments)

        def flat(*leaves: Any) -> list[Any]:
            results, self.structure = jax.tree.flatten(function(*structure.unflatten(leaves)))
            return results

        self.graph, captured = trace_open(flat, leaves)
        self.operands = [*captured, *leaves]
        self.captured, self.arguments = self.graph.inputs[: len(captured)], self.graph.inputs[len(captured) :]


def interpret(
    graph: StepGraph, operands: Sequence[Any], apply: Callable[[GraphNode, list[Any]], Sequence[Any]]
) -> list[Any]:
    """The graph's outputs, with each node carried out by `apply`."""
    values = dict(zip(graph.inputs, operands, strict=True))
    for node in graph.nodes:
        results = apply(node, [values.get(var, var.constant) for var in node.inputs])
        values.update(zip(node.outputs, results, strict=True))
    return [values.get(var, var.constant) for var in graph.outputs]
