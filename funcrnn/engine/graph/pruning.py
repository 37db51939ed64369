"""Leaves out of a loop what nobody uses: results, parts of the carry, operands and effects."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
from jax.interpreters import partial_eval

from funcrnn.engine.graph.avals import shaped_like
from funcrnn.engine.graph.bodies import bodies_in, with_bodies, with_equations
from funcrnn.engine.graph.jaxprs import inlined
from funcrnn.engine.graph.loop import Loop, pick
from funcrnn.engine.graph.nodes import GraphNode, StepGraph, Var


class Pruned(NamedTuple):
    """A smaller loop, and which of the larger one's operands and results it has."""

    loop: Loop
    operands: list[bool]
    results: list[bool]


def pruned(loop: Loop, used: Sequence[bool]) -> Pruned:
    """A part of the carry stays if it is used, or if anything that stays reads it."""
    if loop.repeated is not None:
        return Pruned(loop, [True] * len(loop.body.inputs), [True] * len(used))
    body, own_pass = loop.body, loop.is_hand_written
    results = list(used)
    while True:
        smaller = _needed_part(body, pick(body.outputs, results))
        read = {*smaller.outputs, *smaller.readers}
        # A hand-written backward pass may read what the step does not.
        operands = [own_pass or var in read for var in body.inputs]
        carry = [a or b for a, b in zip(loop.split_operands(operands)[1], results, strict=False)]
        if carry == results[: loop.carries]:
            break
        results[: loop.carries] = carry
    constants, _, xs = loop.split_operands(operands)
    if loop.active is not None:
        xs[loop.active] = True
    operands = [*constants, *carry, *xs]
    if all(operands) and all(results) and smaller.nodes == body.nodes:
        return Pruned(loop, operands, results)

    smaller = dataclasses.replace(smaller, inputs=tuple(pick(body.inputs, operands)))
    ys = loop.split_results(results)[1]
    place = {old: new for new, old in enumerate(pick(range(len(xs)), xs))}
    step = loop.reverse_mode

    def with_own_pass(*operands: Any) -> list[Any]:
        assert step is not None
        return pick(step(*operands), results)

    kept = dataclasses.replace(
        loop,
        body=smaller,
        constants=sum(constants),
        carries=sum(carry),
        x_axes=tuple(pick(loop.x_axes, xs)),
        y_axes=tuple(pick(loop.y_axes, ys)),
        active=None if loop.active is None else place[loop.active],
        stored=tuple(place[i] for i in loop.stored if i in place),
        maps=tuple(level._replace(operands=tuple(pick(level.operands, operands))) for level in loop.maps),
        reverse_mode=with_own_pass if own_pass else step and smaller,
        residuals=sum(ys[len(ys) - loop.residuals :]),
        snapshots=sum(ys[len(ys) - loop.snapshots :]),
        replayed=sum(carry[len(carry) - loop.replayed :]),
    )
    return Pruned(kept, operands, results)


def _needed_part(graph: StepGraph, outputs: Sequence[Var]) -> StepGraph:
    """What the outputs and the effects need. JAX's own rules look inside branches and inner loops."""
    needed, nodes = set(outputs), []
    for node in reversed(graph.nodes):
        used = [var in needed for var in node.outputs]
        if any(used) or node.effects:
            can_shrink = not all(used) and node.name in ("cond", "scan", "while", "funcrnn_loop")
            for part in reversed(_shrunk(node, used) if can_shrink else [node]):
                nodes.append(part)
                needed.update(part.inputs)
    return StepGraph(graph.inputs, tuple(reversed(nodes)), tuple(outputs))


def _shrunk(node: GraphNode, used: Sequence[bool]) -> list[GraphNode]:
    traced = jax.make_jaxpr(node.apply)(*(shaped_like(var.aval) for var in node.inputs))
    jaxpr, _ = partial_eval.dce_jaxpr(traced.jaxpr, list(used), instantiate=True)
    if traced.consts or len(jaxpr.eqns) != 1 or len(jaxpr.eqns[0].outvars) == len(used):
        return [node]
    (smaller,), results = inlined(jaxpr, node.inputs)
    if len(set(results) & set(smaller.outputs)) < len(results):  # JAX passes a result around the equation
        return [node]
    original = dict(zip(results, pick(node.outputs, used), strict=True))
    outputs = tuple(original.get(var, var) for var in smaller.outputs)
    return [dataclasses.replace(smaller, outputs=outputs, source_info=node.source_info)]


def without_effects(graph: StepGraph) -> StepGraph:
    """For a step that is run again: what it printed or logged the first time is left out.

    An effect that gives a value, as an `io_callback` may, stays.
    """

    def quiet_jaxpr(jaxpr: Any) -> Any:
        if not jaxpr.effects:
            return jaxpr
        kept = [eqn for eqn in jaxpr.eqns if eqn.outvars]
        equations = [eqn.replace(**quiet(eqn)) if eqn.effects else eqn for eqn in kept]
        return with_equations(jaxpr, equations, effects=set().union(*(eqn.effects for eqn in equations)))

    def quiet(operation: Any) -> dict[str, Any]:
        if isinstance(loop := operation.params.get("loop"), Loop):
            body = without_effects(loop.body)
            step = body if loop.reverse_mode is loop.body else loop.reverse_mode
            return {
                "params": {"loop": dataclasses.replace(loop, body=body, reverse_mode=step)},
                "effects": body.effects,
            }
        params = with_bodies(operation.params, quiet_jaxpr)
        effects = [body.effects for body in bodies_in(params)] or [operation.effects]
        return {"params": params, "effects": frozenset().union(*effects)}

    if not graph.effects:
        return graph
    nodes = (dataclasses.replace(node, **quiet(node)) if node.effects else node for node in graph.nodes if node.outputs)
    return dataclasses.replace(graph, nodes=tuple(nodes))
