"""Stops the gradients that a padded row would still send, although it repeats a valid step."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any

import jax
from jax.lax import scan  # by name, since a user may put `fr.scan` in its place

from funcrnn.cell import PyTree, State
from funcrnn.engine.graph.bodies import bodies_in
from funcrnn.engine.graph.jaxprs import graph_of, has_custom_vjp, inner_nodes, scan_counts, trace, with_rules_in_sight
from funcrnn.engine.graph.loop import split
from funcrnn.engine.graph.nodes import GraphNode, StepGraph, Var
from funcrnn.engine.graph.row_axes import RowAxes
from funcrnn.sequence.masking.rules import AxisOf, is_linear, with_gradient_only_if, with_masked_rule
from funcrnn.sequence.traced import TracedFunction


def guarded(
    step: Callable[[PyTree, State], Any], x: PyTree, state: State, mask: jax.Array, valid: jax.Array, *, exact: bool
) -> Any:
    """`step(x, state)`, without the two gradients that repeating a valid step does not make zero.

    One is that of the parameters and the closure when there is nothing to repeat, so that `valid` is false. The other
    is what a `custom_vjp` makes of a zero cotangent; `exact` is as for `with_masked_rule`.
    """
    if jax.config.jax_disable_jit:  # pyright: ignore[reportAttributeAccessIssue]
        return step(x, state)  # a step that is being debugged must see its values
    traced = TracedFunction(step, x, state)
    graph, given = with_rules_in_sight(traced.graph), dict.fromkeys(traced.arguments, 0)
    guard = _Guard(graph, traced.arguments, given, mask, valid, exact)
    return traced.structure.unflatten(guard.run(traced.operands))


@dataclasses.dataclass(frozen=True)
class _Guard:
    """For a step, or for a branch or a body in it.

    Attributes:
        sources: the inputs that come from the rows. The others are shared by all rows.
        given: the axis of the rows in those inputs, where it is known.
    """

    graph: StepGraph
    sources: Collection[Var]
    given: AxisOf
    mask: jax.Array
    valid: jax.Array
    exact: bool

    @functools.cached_property
    def _of_rows(self) -> set[Var]:
        return self.graph.downstream(self.sources)

    @functools.cached_property
    def _axes(self) -> RowAxes:
        """The rows are lost in a `while`, a callback or a reshape. They are sought again where a rule reads them."""
        graph, rows, given = self.graph, len(self.mask), dict(self.given)
        axes = RowAxes(graph, given, rows)
        read = (var for node in graph.nodes if has_custom_vjp([node]) for var in node.inputs)
        for var in dict.fromkeys(read):
            is_lost = var in self._of_rows and var not in axes.of
            if is_lost and (axis := _likely_axis(graph, var, rows)) is not None:
                given[var] = axis
                axes = RowAxes(graph, given, rows)
        return axes

    def run(self, operands: Sequence[Any]) -> list[Any]:
        graph = self.graph
        real = (var for var in graph.inputs if var.is_inexact)
        shared = {var for var in graph.downstream(real) - self._of_rows if var.is_inexact}

        def apply(node: GraphNode, *operands: Any) -> Sequence[Any]:
            values, has_rule = list(operands), has_custom_vjp([node])
            if self._of_rows.isdisjoint(node.inputs):
                if has_rule and not shared.isdisjoint(node.inputs) and not is_linear(node):
                    values = with_gradient_only_if(self.mask.any(), values)
                return node.apply(*values)
            for i, var in enumerate(node.inputs):
                if var in shared:
                    values[i] = _stopped_unless(self.valid, values[i])
            return self._with_rules_guarded(node, values) if has_rule else node.apply(*values)

        return graph(*operands, apply=apply)

    def _with_rules_guarded(self, node: GraphNode, values: list[Any]) -> Sequence[Any]:
        """A node that reads rows, and is a `custom_vjp` or holds one."""
        if node.name == "cond":
            return self._branches(node, values)
        if node.name == "scan":
            return self._loop(node, values)
        if _is_while_with_a_term(node):
            return self._as_scans(node, values)
        if node.name != "custom_vjp_call":  # It can only be left out as a whole.
            pairs = zip(node.inputs, values, strict=True)
            return node.apply(*(_stopped_unless(self.mask.any(), a) if var.is_inexact else a for var, a in pairs))
        if node in self._axes.mixing or is_linear(node):
            return node.apply(*values)
        return with_masked_rule(node, self._axes.of, self.mask, values, self.exact)

    def _branches(self, node: GraphNode, values: list[Any]) -> Sequence[Any]:
        runs = [guard.run for guard in self._guards_inside(node, node.inputs[1:])]
        if platforms := node.params.get("branches_platforms"):
            by_name = {name: run for names, run in zip(platforms, runs, strict=True) for name in names or ["default"]}
            return jax.lax.platform_dependent(values[1:], **by_name)
        return jax.lax.switch(values[0], runs, values[1:])

    def _loop(self, node: GraphNode, values: list[Any]) -> Sequence[Any]:
        fixed, carries = scan_counts(node)
        constants, first, xs = split(values, fixed, carries)
        (guard,) = self._guards_inside(node, node.inputs, carry=slice(fixed, fixed + carries))
        is_over_rows = any(self._axes.of.get(var) == 0 for var in node.inputs[fixed + carries :])
        if is_over_rows and carries:
            return node.apply(*values)

        def step(carry: list[Any], now: tuple[list[Any], Any]) -> Any:
            x, row_mask = now
            own = guard if row_mask is None else guard._for_one_row(row_mask)
            return tuple(split(own.run([*constants, *carry, *x]), carries))

        row_masks = self.mask[:, None] if is_over_rows else None  # as for `lax.map`
        last, ys = scan(step, first, (xs, row_masks), node.params["length"], node.params["reverse"])
        return [*last, *ys]

    def _for_one_row(self, mask: jax.Array) -> _Guard:
        return dataclasses.replace(self, given=dict.fromkeys(self.sources), mask=mask)

    def _as_scans(self, node: GraphNode, values: list[Any]) -> Sequence[Any]:
        """A bounded `while`, in its slower form, which can be guarded inside."""
        from funcrnn.engine.primitive.loop import for_jax  # on first use: `jax.extend` is slow to import

        body = trace(for_jax(node.params["loop"]), [var.aval for var in node.inputs])
        return self._guard_for(body, node.inputs).run(values)

    def _guards_inside(self, node: GraphNode, operands: Sequence[Var], carry: slice = slice(0)) -> list[_Guard]:
        """One for each of its bodies. `operands` are what those take."""
        if node not in self._axes.bodies:
            return [self._guard_for(graph_of(jaxpr), operands, carry) for jaxpr in bodies_in(node.params)]
        guards = []
        for body, axes in self._axes.bodies[node]:
            given = {var: axes.of[var] for var in body.inputs if var in axes.of}
            guards.append(dataclasses.replace(self, graph=body, sources=given, given=given, exact=True))
        return guards

    def _guard_for(self, body: StepGraph, operands: Sequence[Var], carry: slice = slice(0)) -> _Guard:
        """For a body in which the rows are lost somewhere. On the way in, they are where its operands have them."""
        body, axis_of = with_rules_in_sight(body), self._axes.of
        pairs = list(zip(body.inputs, operands, strict=True))
        sources = [*body.inputs[carry], *(own for own, var in pairs if var in self._of_rows)]
        given = {own: axis_of[var] for own, var in pairs if var in axis_of and own.shape == var.shape}
        return dataclasses.replace(self, graph=body, sources=sources, given=given, exact=True)


def _is_while_with_a_term(node: GraphNode) -> bool:
    """Whether it is an `fr.while_loop` that holds a rule which is not linear."""
    if node.name != "funcrnn_loop" or node.params["loop"].repeated is None:
        return False
    return not all(is_linear(inner) for inner in inner_nodes(node) if inner.name == "custom_vjp_call")


def _stopped_unless(condition: jax.Array, value: Any) -> jax.Array:
    return jax.lax.select(condition, value, jax.lax.stop_gradient(value))


def _likely_axis(graph: StepGraph, var: Var, rows: int) -> int | None:
    """An axis as long as the rows: best one that becomes the results' first, and else the one that lasts longest.

    A wrong guess does little harm, since a rule is left out only where its cotangents are all zero.
    """
    ranks = {}
    for axis in (axis for axis, size in enumerate(var.shape) if size == rows):
        followed = RowAxes(graph, {var: axis}, rows).of
        ends = {followed[result] for result in graph.outputs if result in followed}
        if ends <= {0}:
            ranks[axis] = len(ends), len(followed)
    return max(ranks, key=ranks.__getitem__, default=None)
