"""Stops the gradients that a padded row would still send, although it repeats a valid step."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Collection, Container, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.lax import scan  # by name, since a user may put `fr.scan` in its place

from funcrnn.cell import PyTree, State
from funcrnn.engine.autodiff.sparsity import zero_values
from funcrnn.engine.graph.jaxprs import has_custom_vjp, scan_counts, with_rules_in_sight
from funcrnn.engine.graph.loop import pick, split
from funcrnn.engine.graph.nodes import GraphNode, StepGraph, Var
from funcrnn.engine.graph.row_axes import RowAxes
from funcrnn.sequence.traced import TracedFunction


def guarded(
    step: Callable[[PyTree, State], Any], x: PyTree, state: State, mask: jax.Array, valid: jax.Array, *, exact: bool
) -> Any:
    """`step(x, state)`, without the two gradients that repeating a valid step does not make zero.

    One is that of the parameters and the closure when there is nothing to repeat, so that `valid` is false. The other
    is what a `custom_vjp` makes of a zero cotangent. With `exact`, its sums over rows are corrected too.
    """
    if jax.config.jax_disable_jit:  # pyright: ignore[reportAttributeAccessIssue]
        return step(x, state)  # a step that is being debugged must see its values
    traced = TracedFunction(step, x, state)
    graph = with_rules_in_sight(traced.graph)
    axes = RowAxes(graph, dict.fromkeys(traced.arguments, 0), mask.shape[0])
    guard = _Guard(graph, axes, traced.arguments, traced.captured, mask, valid, exact)
    seen_by_others = set(graph.upstream(axes.meeting(graph.nodes, graph.outputs)))
    return traced.structure.unflatten(guard.run(traced.operands, seen_by_others))


@dataclasses.dataclass(frozen=True)
class _Guard:
    """For a step, or for a branch or a body in it. Its inputs are `of_rows` or `shared` by all rows."""

    graph: StepGraph
    axes: RowAxes
    of_rows: Collection[Var]
    shared: Collection[Var]
    mask: jax.Array
    valid: jax.Array
    exact: bool

    def run(self, operands: Sequence[Any], seen_by_others: Container[GraphNode] = ()) -> list[Any]:
        graph, axes, mask = self.graph, self.axes, self.mask
        of_rows = graph.downstream(self.of_rows)
        shared = {var for var in graph.downstream(v for v in self.shared if v.is_inexact) - of_rows if var.is_inexact}

        def apply(node: GraphNode, *operands: Any) -> Sequence[Any]:
            values, has_rule = list(operands), has_custom_vjp([node])
            if of_rows.isdisjoint(node.inputs):
                if has_rule and not shared.isdisjoint(node.inputs) and not _is_linear(node, values):
                    values = _with_gradient_only_if(mask.any(), values)
                return node.apply(*values)
            for i, var in enumerate(node.inputs):
                if var in shared:
                    values[i] = jax.lax.select(self.valid, values[i], jax.lax.stop_gradient(values[i]))
            if not has_rule or node in axes.mixing:
                return node.apply(*values)
            if node in seen_by_others:
                adds_a_term = node.name == "custom_vjp_call" and not _is_linear(node, values)
                if adds_a_term:
                    return _with_masked_rule(node, axes, mask, values, may_be_seen=True)
                return node.apply(*values)
            if node in axes.bodies:
                return self._inside(node, values)
            if self.exact and node.name == "custom_vjp_call" and not shared.isdisjoint(node.inputs):
                return _with_masked_rule(node, axes, mask, values)
            return node.apply(*_masked(node.inputs, values, axes, mask, jax.lax.stop_gradient))

        return graph(*operands, apply=apply)

    def _inside(self, node: GraphNode, values: list[Any]) -> Sequence[Any]:
        """A `cond` or a `scan`, with guards in its bodies. No backend looks for their sums, so these are exact."""
        guards = []
        for body, axes in self.axes.bodies[node]:
            of_rows = [var for var in body.inputs if var in axes.of]
            shared = [var for var in body.inputs if var not in axes.of]
            guards.append(_Guard(body, axes, of_rows, shared, self.mask, self.valid, exact=True))
        if node.name == "cond":
            if platforms := node.params.get("branches_platforms"):
                pairs = zip(platforms, guards, strict=True)
                runs = {name: guard.run for names, guard in pairs for name in names or ["default"]}
                return jax.lax.platform_dependent(values[1:], **runs)
            return jax.lax.switch(values[0], [guard.run for guard in guards], values[1:])
        constants, first, xs = split(values, *scan_counts(node))

        def step(carry: list[Any], now: list[Any]) -> Any:
            return tuple(split(guards[0].run([*constants, *carry, *now]), len(first)))

        last, ys = scan(step, first, xs, node.params["length"], node.params["reverse"])
        return [*last, *ys]


def _masked(
    variables: Sequence[Var], values: Sequence[Any], axes: RowAxes, mask: jax.Array, other: Callable[[Any], Any]
) -> list[Any]:
    """The values, with `other(value)` in the padded rows of the real ones that have rows."""

    def masked(value: jax.Array, axis: int | None) -> jax.Array:
        shape = [size if i == axis else 1 for i, size in enumerate(value.shape)]
        return jnp.where(mask.reshape(shape), value, other(value))

    pairs = zip(variables, values, strict=True)
    return [masked(value, axes.of[var]) if var in axes.of and var.is_inexact else value for var, value in pairs]


def _rule_of(node: GraphNode, values: list[Any], cotangents: Sequence[Any]) -> TracedFunction:
    """A node's backward pass: from its operands and its real results' cotangents, to a dict of gradients by operand."""
    real = [i for i, var in enumerate(node.inputs) if var.is_inexact]

    def pull_back(values: list[Any], cotangents: list[Any]) -> dict[int, Any]:
        def results(moving: dict[int, Any]) -> list[Any]:
            outputs = node.apply(*(moving.get(i, value) for i, value in enumerate(values)))
            return pick(outputs, (var.is_inexact for var in node.outputs))

        return jax.vjp(results, {i: values[i] for i in real})[1](cotangents)[0]

    return TracedFunction(pull_back, values, pick(cotangents, (var.is_inexact for var in node.outputs)))


def _is_linear(node: GraphNode, values: list[Any]) -> bool:
    """Whether its backward pass is seen to be linear, so that a step of nothing but padding adds nothing."""
    if node.name != "custom_vjp_call":
        return False
    try:
        rule = _rule_of(node, values, [var.aval for var in node.outputs])
    except Exception:  # a rule that refuses, as it will again if a gradient is taken
        return True
    graph, cotangents = rule.graph, rule.arguments[len(values) :]
    gradients = graph.downstream(graph.inputs).intersection(graph.outputs)
    return gradients | graph.downstream(cotangents) <= {*cotangents, *zero_values(graph, cotangents, cotangents)}


@jax.custom_vjp
def _with_gradient_only_if(condition: jax.Array, values: list[Any]) -> list[Any]:
    """Unlike a `select`, it leaves the values the same at every step, so that weights stay weights."""
    return values


_with_gradient_only_if.defvjp(
    lambda condition, values: (values, condition),
    lambda condition, given: (
        None,
        [None if d.dtype == jax.dtypes.float0 else jnp.where(condition, d, 0) for d in given],
    ),
)


def _rows_with_cotangents(node: GraphNode, axes: RowAxes, cotangents: Sequence[Any]) -> Any:
    """For each row, whether any of its cotangents is not zero."""
    found: Any = False
    for var, cotangent in zip(node.outputs, cotangents, strict=True):
        if var.is_inexact:
            found |= jnp.any(cotangent != 0, [axis for axis in range(cotangent.ndim) if axis != axes.of.get(var)])
    return found


def _with_masked_rule(
    node: GraphNode, axes: RowAxes, mask: jax.Array, values: list[Any], may_be_seen: bool = False
) -> Sequence[Any]:
    """A `custom_vjp` whose backward pass leaves padded rows out of each sum, as native code does.

    If its results `may_be_seen` by other rows, a padded row is left out only where none of those sends it a gradient.
    """

    def backward(saved: Any, cotangents: list[Any]) -> tuple[None, list[Any]]:
        mask, values = saved
        if may_be_seen:
            mask |= _rows_with_cotangents(node, axes, cotangents)
        rule = _rule_of(node, values, cotangents)
        outer = zip(rule.arguments, (*node.inputs, *(var for var in node.outputs if var.is_inexact)), strict=True)
        inner = RowAxes(rule.graph, {own: axes.of[var] for own, var in outer if var in axes.of}, mask.shape[0])

        def apply(step: GraphNode, *values: Any) -> Sequence[Any]:
            sums_rows = step in inner.mixing
            return step.apply(*(_masked(step.inputs, values, inner, mask, jnp.zeros_like) if sums_rows else values))

        gradients = _masked(rule.graph.outputs, rule.graph(*rule.operands, apply=apply), inner, mask, jnp.zeros_like)
        return None, list(map(rule.structure.unflatten(gradients).get, range(len(values))))

    call = jax.custom_vjp(lambda mask, values: node.apply(*values))
    call.defvjp(lambda mask, values: (node.apply(*values), (mask, values)), backward)
    return call(mask, values)
