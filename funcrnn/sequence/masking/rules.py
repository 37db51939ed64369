"""Keeps padded rows out of the backward pass of one `custom_vjp`.

A padded row sends it a cotangent of zero. A linear rule makes zeros of that, and needs nothing. Any other may add a
term of its own, such as a penalty, which is taken out again here.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from funcrnn.engine.autodiff.sparsity import zero_values
from funcrnn.engine.graph.bodies import bodies_in
from funcrnn.engine.graph.jaxprs import opened
from funcrnn.engine.graph.loop import pick
from funcrnn.engine.graph.nodes import GraphNode, Var
from funcrnn.engine.graph.row_axes import RowAxes
from funcrnn.engine.graph.sums import is_blank
from funcrnn.sequence.traced import TracedFunction

AxisOf = Mapping[Var, int | None]
"""As `RowAxes.of`."""


def is_linear(node: GraphNode) -> bool:
    """Whether it is a `custom_vjp` whose backward pass is seen to be linear."""
    if node.name != "custom_vjp_call":
        return False
    try:
        rule = _rule_of(node, [var.aval for var in node.inputs], [var.aval for var in node.outputs])
    except Exception:  # a rule that refuses, as it will again if a gradient is taken
        return True
    graph, cotangents = opened(rule.graph), rule.arguments[len(node.inputs) :]
    zero = {*cotangents, *zero_values(graph, cotangents, cotangents, by_jax=False)}
    gradients = {var for var in graph.outputs if not is_blank(graph, var)}
    return zero >= gradients | graph.downstream(cotangents)


@jax.custom_vjp
def with_gradient_only_if(condition: jax.Array, values: list[Any]) -> list[Any]:
    """Unlike a `select`, it leaves the values the same at every step, so that weights stay weights."""
    return values


with_gradient_only_if.defvjp(
    lambda condition, values: (values, condition),
    lambda condition, given: (
        None,
        [None if d.dtype == jax.dtypes.float0 else jnp.where(condition, d, 0) for d in given],
    ),
)


def with_masked_rule(node: GraphNode, axis_of: AxisOf, mask: jax.Array, values: list[Any], exact: bool) -> list[Any]:
    """The node's results. Its backward pass leaves padded rows out of each sum, and gives them no gradient.

    A padded row that the other rows can see, as in batch statistics, stays in wherever they send it a gradient.
    Unless `exact`, a loop or a branch in that pass is trusted to add nothing for a cotangent of zero.
    """

    def backward(saved: Any, cotangents: list[Any]) -> tuple[None, list[Any]]:
        mask, values = saved
        mask |= _rows_with_cotangents(node, axis_of, cotangents)
        rule = _rule_of(node, values, cotangents)
        outer = zip(rule.arguments, (*node.inputs, *(var for var in node.outputs if var.is_inexact)), strict=True)
        inner = RowAxes(rule.graph, {own: axis_of[var] for own, var in outer if var in axis_of}, len(mask))

        def apply(step: GraphNode, *operands: Any) -> Sequence[Any]:
            if step in inner.mixing and (exact or not bodies_in(step.params)):
                pairs = zip(step.inputs, operands, strict=True)
                return step.apply(*(_cleared(var, operand, inner.of, mask) for var, operand in pairs))
            return step.apply(*operands)

        gradients = rule.structure.unflatten(rule.graph(*rule.operands, apply=apply))
        for i, own in rule.structure.unflatten(rule.graph.outputs).items():
            # A gradient has its operand's rows. With a single row, that of a weight belongs to the row too.
            var, known = (node.inputs[i], axis_of) if node.inputs[i] in axis_of else (own, inner.of)
            gradients[i] = _cleared(var, gradients[i], known, mask)
        return None, list(map(gradients.get, range(len(values))))

    call = jax.custom_vjp(lambda mask, values: node.apply(*values))
    call.defvjp(lambda mask, values: (node.apply(*values), (mask, values)), backward)
    return call(mask, values)


def _cleared(var: Var, value: Any, axis_of: AxisOf, mask: jax.Array) -> Any:
    """The value, with zeros in its padded rows if it is real and has rows."""
    if var not in axis_of or not var.is_inexact:
        return value
    shape = [size if i == axis_of[var] else 1 for i, size in enumerate(var.shape)]
    return jnp.where(mask.reshape(shape), value, jnp.zeros_like(value))


def _rows_with_cotangents(node: GraphNode, axis_of: AxisOf, cotangents: Sequence[Any]) -> Any:
    """For each row, whether any of its cotangents is not zero."""
    found: Any = False
    for var, cotangent in zip(node.outputs, cotangents, strict=True):
        if var.is_inexact and var in axis_of:
            found |= jnp.any(cotangent != 0, [axis for axis in range(cotangent.ndim) if axis != axis_of[var]])
    return found


def _rule_of(node: GraphNode, values: list[Any], cotangents: Sequence[Any]) -> TracedFunction:
    """A node's backward pass: from its operands and its real results' cotangents, to a dict of gradients by operand."""
    real = [i for i, var in enumerate(node.inputs) if var.is_inexact]

    def pull_back(values: list[Any], cotangents: list[Any]) -> dict[int, Any]:
        def results(moving: dict[int, Any]) -> list[Any]:
            outputs = node.apply(*(moving.get(i, value) for i, value in enumerate(values)))
            return pick(outputs, (var.is_inexact for var in node.outputs))

        return jax.vjp(results, {i: values[i] for i in real})[1](cotangents)[0]

    return TracedFunction(pull_back, values, pick(cotangents, (var.is_inexact for var in node.outputs)))
