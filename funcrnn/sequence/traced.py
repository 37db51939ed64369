"""One step of a cell as a graph, for whatever must look inside it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax

from funcrnn.cell import PyTree
from funcrnn.engine.graph.jaxprs import trace_open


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
