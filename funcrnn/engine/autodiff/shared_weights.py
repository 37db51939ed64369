"""Makes one product of the gradients of a matrix that a step uses several times.

JAX writes a product for each use, and adds them. Each would be totalled over all steps by itself, and if they cancel,
as for `a @ w - b @ w`, little but the rounding errors of the two totals would be left. In one product they cancel at
each step, as they do in `lax.scan`:

    a.T @ da + b.T @ db    becomes    einsum("rki,rkj->ij", stack([a, b], 1), stack([da, db], 1))
"""

from __future__ import annotations

import dataclasses
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp

from funcrnn.engine.graph.jaxprs import trace
from funcrnn.engine.graph.loop import Loop
from funcrnn.engine.graph.nodes import GraphNode, Var, dot_axes

_SMALLEST_MATRIX = 1024  # The gradient of a smaller one is totalled in the loop, which keeps extra digits.


class _Use(NamedTuple):
    """The `dot_general` for one use of a matrix. `sides` has its operands' places, which a transpose turns round."""

    node: GraphNode
    sides: tuple[int, ...] = (0, 1)

    @property
    def kind(self) -> Hashable:
        """Equal for products whose factors can be stacked."""
        summed = tuple(self.node.inputs[0].shape[axis] for axis in dot_axes(self.node, 0).summed)
        return summed, tuple(self.node.inputs[side].dtype for side in self.sides), self.node.params["precision"]

    def factors(self, operands: Sequence[Any]) -> list[Any]:
        """Each with its summed axes first."""
        axes = [dot_axes(self.node, side) for side in self.sides]
        return [
            jnp.transpose(operands[side], own.summed + own.free) for side, own in zip(self.sides, axes, strict=True)
        ]


def with_products_joined(loop: Loop) -> Loop:
    """The same backward loop."""
    sums = _sums_of_products(loop)
    if not sums:
        return loop

    def step(*operands: Any) -> list[Any]:
        seen: dict[GraphNode, Sequence[Any]] = {}

        def apply(node: GraphNode, *values: Any) -> Sequence[Any]:
            seen[node] = values
            if node not in sums:
                return node.apply(*values)
            factors = zip(*(product.factors(seen[product.node]) for product in sums[node]), strict=True)
            left, right = (jnp.stack(side, -2) for side in factors)
            summed = tuple(range(left.ndim - 1))
            return sums[node][0].node.apply(left, right, dimension_numbers=((summed, summed), ((), ())))

        return loop.body(*operands, apply=apply)

    return dataclasses.replace(loop, body=trace(step, [var.aval for var in loop.body.inputs]))


def _sums_of_products(loop: Loop) -> dict[GraphNode, list[_Use]]:
    """The additions of nothing but products of one kind, among the nodes that only the loop's sums need."""
    graph = loop.body
    needed_anyway = set(graph.upstream([*loop.next_carry, *loop.ys], effects=True))
    parts: dict[Var, list[_Use]] = {}
    sums = {}
    for node in (node for node in graph.nodes if node not in needed_anyway):
        found = [product for var in node.inputs for product in parts.get(var, ())]
        if _is_gradient_of_a_matrix(loop, node):
            parts[node.outputs[0]] = [_Use(node)]
        elif node.name == "transpose" and found and tuple(node.params["permutation"]) == (1, 0):
            parts[node.outputs[0]] = [product._replace(sides=product.sides[::-1]) for product in found]
        elif node.name == "add_any" and parts.keys() >= set(node.inputs) and len({own.kind for own in found}) == 1:
            parts[node.outputs[0]] = sums[node] = found
    return sums


def _is_gradient_of_a_matrix(loop: Loop, node: GraphNode) -> bool:
    if node.name != "dot_general" or not loop.varying.issuperset(node.inputs):
        return False
    is_matrix = all(len(axes.free) == 1 and not axes.batch for axes in (dot_axes(node, 0), dot_axes(node, 1)))
    return is_matrix and node.outputs[0].aval.size >= _SMALLEST_MATRIX
