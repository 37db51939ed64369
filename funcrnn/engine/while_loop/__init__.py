"""A `while` with a bound on its steps, and a reverse-mode gradient.

It is a loop of one step, which holds a plain `while` that also counts. Its hand-written backward pass is in
`reversal.py`. Where a transformation needs JAX's own rules, `scans.py` stands in for both.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.extend.core as jex
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero
from jax.lax import while_loop as lax_while_loop  # by name, since a user may put ours in its place

from funcrnn.engine.autodiff.flow import flow_of, with_only
from funcrnn.engine.graph.avals import zeros
from funcrnn.engine.graph.jaxprs import graph_of, trace, with_inner_nodes
from funcrnn.engine.graph.loop import FlatFunction, Loop, Repeated, merge, pick, split
from funcrnn.engine.graph.nodes import GraphNode, StepGraph
from funcrnn.engine.graph.pruning import without_effects
from funcrnn.engine.intercept import intercepting
from funcrnn.engine.primitive import loop_p
from funcrnn.engine.scan import guessed_rows, node_of, remembered, why_no_loop
from funcrnn.engine.while_loop.reversal import Reversal
from funcrnn.engine.while_loop.scans import as_scans
from funcrnn.values import vary

MOST_STEPS = 2**31 - 1


def bounded_while(cond: Callable[[Any], Any], body: Callable[[Any], Any], init: Any, max_steps: int) -> Any:
    """JAX traces the two functions, so the types and the errors are `lax.while_loop`'s."""

    def handle(primitive: Any, operands: Sequence[Any], params: Mapping[str, Any]) -> Any:
        if primitive.name != "while":
            return primitive.bind(*operands, **params)
        node = node_of(primitive, operands, params)
        no_steps = vary(jnp.zeros((), np.int32), _uneven_axes(node))
        if why_no_loop(node):
            goes_on, step = (jex.jaxpr_as_fun(params[name]) for name in ("cond_jaxpr", "body_jaxpr"))
            return _Counting(node, goes_on, step, max_steps).as_scans(*operands, no_steps)[:-1]
        loop = remembered(node, ("bounded", max_steps), functools.partial(_loop_of, node, no_steps, max_steps))
        return loop_p.bind(*vary(operands, _uneven_axes(node)), no_steps, loop=loop)[:-1]

    with intercepting(handle):
        return lax_while_loop(cond, body, init)


class _Counting:
    """Its functions take the operands of the `while`, and then the count of steps as one more part of the carry."""

    def __init__(self, node: GraphNode, condition: FlatFunction, body: FlatFunction, max_steps: int) -> None:
        self._condition, self._body, self._max_steps = condition, body, max_steps
        self._sizes = node.params["cond_nconsts"], node.params["body_nconsts"]
        self._has_effects = any(own.effects for own in with_inner_nodes([node]))

    def step(self, *operands: Any) -> list[Any]:
        _, constants, (*carry, count) = split(operands, *self._sizes)
        return [*self._body(*constants, *carry), count + 1]

    def goes_on(self, *operands: Any) -> Any:
        constants, _, (*carry, count) = split(operands, *self._sizes)
        values = [jax.lax.stop_gradient(a) if isinstance(a, jax.Array) else a for a in (*constants, *carry)]
        return self._condition(*values)[0] & (count < self._max_steps)

    def as_while(self, *operands: Any) -> list[Any]:
        return lax_while_loop(*self._closed(operands))

    def as_scans(self, *operands: Any) -> list[Any]:
        goes_on, step, first = self._closed(operands)
        return as_scans(goes_on, step, first, self._max_steps, may_repeat=not self._has_effects)

    def _closed(self, operands: Sequence[Any]) -> tuple[Callable[[Any], Any], Callable[[Any], Any], list[Any]]:
        constants, first = split(operands, sum(self._sizes))
        return lambda carry: self.goes_on(*constants, *carry), lambda carry: self.step(*constants, *carry), first


def _loop_of(node: GraphNode, count: Any, max_steps: int) -> Loop:
    condition, body = graph_of(node.params["cond_jaxpr"]), graph_of(node.params["body_jaxpr"])
    if axes := _uneven_axes(node):
        condition, body = _all_varying(condition, axes), _all_varying(body, axes)
    counting = _Counting(node, condition, body, max_steps)
    variables = *condition.inputs[: node.params["cond_nconsts"]], *body.inputs
    avals = [*(var.aval for var in variables), jax.typeof(count)]
    step, carries = trace(counting.step, avals), len(node.outputs) + 1
    quiet = without_effects(step)  # The backward pass runs steps again.
    steps = Loop(quiet, len(avals) - carries, carries, (), (), guessed_rows(node.outputs), max_steps, False, "auto")

    def forward(*primals: Any) -> tuple[list[Any], Any]:
        operands = [primal.value for primal in primals]
        results = loop_p.bind(*operands, loop=loop)
        # An empty tuple marks an operand that has a tangent. Unlike a boolean, it does not become an array.
        return results, (operands, results[-1], [() if primal.perturbed else None for primal in primals])

    whole = trace(counting.as_while, avals)
    with_gradient = jax.custom_vjp(lambda *operands: whole(*operands))
    backward = functools.partial(_backward, dataclasses.replace(steps, reverse_mode=quiet))
    with_gradient.defvjp(forward, backward, symbolic_zeros=True)
    repeated = Repeated(step, counting.as_scans)
    loop = dataclasses.replace(steps, body=whole, steps=1, reverse_mode=with_gradient, repeated=repeated)
    return loop


def _uneven_axes(node: GraphNode) -> frozenset[Any]:
    """Inside `shard_map`, the axes along which devices may take different numbers of steps."""
    return node.params["cond_jaxpr"].out_avals[0].manual_axis_type.varying


def _all_varying(graph: StepGraph, axes: frozenset[Any]) -> StepGraph:
    """The graph for operands that all differ among those devices.

    A shared parameter's gradient would otherwise be summed over the devices at each step, which some never take.
    """

    def apply(node: GraphNode, *operands: Any) -> Sequence[Any]:
        operands = vary([jnp.asarray(a, var.dtype) for a, var in zip(operands, node.inputs, strict=True)], axes)
        return vary(operands, frozenset(node.params["axes"])) if node.name == "pvary" else node.apply(*operands)

    avals = [jax.typeof(vary(zeros(var.aval), axes)) for var in graph.inputs]
    return trace(lambda *operands: vary(list(map(jnp.asarray, graph(*operands, apply=apply))), axes), avals)


def _backward(steps: Loop, saved: Any, cotangents: Sequence[Any]) -> tuple[Any, ...]:
    operands, count, marks = saved
    flow = flow_of(steps, [mark is not None for mark in marks])
    given = [on and not isinstance(d, SymbolicZero) for on, d in zip(flow.results, cotangents, strict=True)]
    needed = flow.needed(given)
    if not any(needed.results):
        return (None,) * len(operands)
    triples = pick(zip(cotangents, given, steps.carry, strict=True), needed.results)
    dcarry = [cotangent if on else zeros(var.aval) for cotangent, on, var in triples]
    wrt = [*needed.operands[: steps.constants], *needed.results]
    gradients = Reversal(with_only(steps, needed.results), wrt, bounded_while)(operands, count, dcarry)
    return tuple(merge(wrt, gradients, [None] * len(operands)))
