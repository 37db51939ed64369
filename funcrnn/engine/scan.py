"""Makes a `Loop` of one of JAX's own loops. JAX has traced it, so its types, its errors and its caching are JAX's."""

from __future__ import annotations

import dataclasses
import os
import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import jax
import jax.core
from jax.extend import source_info_util

from funcrnn.engine import choose
from funcrnn.engine.graph.adaptive import runs_steps_again
from funcrnn.engine.graph.bodies import with_bodies, with_equations
from funcrnn.engine.graph.jaxprs import graph_of, has_only_callbacks, scan_counts, with_inner_nodes
from funcrnn.engine.graph.loop import Loop
from funcrnn.engine.graph.nodes import GraphNode, StepGraph, Var
from funcrnn.engine.intercept import intercepting
from funcrnn.engine.primitive import loop_p
from funcrnn.engine.run import EMPTY

Around = Callable[[Loop, Callable[..., Any], Sequence[Any]], Sequence[Any]]
"""`(loop, run, operands) -> results`. It may run the steps in parts, each as `run(steps, *operands)`."""

# For each body, for as long as JAX keeps it in its cache of traces.
_LOOPS: weakref.WeakKeyDictionary[Any, dict[Hashable, Any]] = weakref.WeakKeyDictionary()


def run_scan(call: Callable[[], Any], backend: str, around: Around | None = None) -> Any:
    """`call` calls `lax.scan`, whose loop then runs on the engine."""

    def handle(primitive: Any, operands: Sequence[Any], params: Mapping[str, Any]) -> Any:
        if primitive.name != "scan":
            return primitive.bind(*operands, **params)
        node = node_of(primitive, operands, params)
        loop = loop_or_reason(node, backend, jax.default_backend())
        if isinstance(loop, str) and backend in choose.NATIVE and loop != EMPTY:
            raise choose.refusal(backend, loop)

        def run(steps: int, *operands: Any) -> Sequence[Any]:
            if isinstance(loop, str):
                return node.apply(*operands, length=steps)
            return loop_p.bind(*operands, loop=loop if steps == loop.steps else dataclasses.replace(loop, steps=steps))

        return around(_as_loop(node, backend), run, operands) if around else run(params["length"], *operands)

    with intercepting(handle):
        return call()


def describe_scan(call: Callable[[], Any], name: str, backend: str, platform: str, devices: int) -> choose.LoopReport:
    """`call` calls `lax.scan`, and is being traced."""
    found: list[Loop | str] = []

    def handle(primitive: Any, operands: Sequence[Any], params: Mapping[str, Any]) -> Any:
        if primitive.name == "scan":
            found.append(loop_or_reason(node_of(primitive, operands, params), backend, platform))
        return primitive.bind(*operands, **params)

    with intercepting(handle):
        call()
    return choose.describe(name, found[0] if found else EMPTY, platform, devices)


def node_of(primitive: Any, operands: Sequence[Any], params: Mapping[str, Any]) -> GraphNode:
    """The node for a primitive that is being bound."""
    avals = list(map(jax.typeof, operands))
    results, effects = primitive.abstract_eval(*avals, **params)
    inputs, outputs = tuple(map(Var, avals)), tuple(map(Var, results))
    return GraphNode(primitive, params, inputs, outputs, frozenset(effects), source_info_util.current())


def loop_or_reason(node: GraphNode, backend: str, platform: str) -> Loop | str:
    """The loop for a `scan` or a `while`, or the reason why that itself had better run."""

    def decide() -> Loop | str:
        if backend == "scan":
            return 'backend="scan" was asked for'
        if reason := why_no_loop(node):
            return reason
        loop = _as_loop(node, backend)
        with loop.keeping_types():
            return (backend == "auto" and platform == "cpu" and choose.why_plain_scan(loop)) or loop

    return remembered(node, (backend, platform, os.environ.get("CC")), decide)


def remembered(node: GraphNode, settings: Hashable, make: Callable[[], Any]) -> Any:
    """What `make` gave for the same loop before, so that JAX's caches see the same `Loop` again."""
    params = node.params
    known = _LOOPS.setdefault(params["jaxpr" if node.name == "scan" else "body_jaxpr"], {})
    others = tuple(params.get(name) for name in ("length", "reverse", "cond_jaxpr"))
    key = tuple(var.aval for var in node.inputs), others, settings
    if key not in known:
        known[key] = make()
    return known[key]


def why_no_loop(node: GraphNode) -> str | None:
    """Why a `scan` or a `while` cannot be the engine's primitive at all."""
    avals = [var.aval for var in (*node.inputs, *node.outputs)]
    length = node.params.get("length", 1)
    if not all(isinstance(aval, jax.core.ShapedArray) for aval in avals):
        return "it works on something other than arrays"
    body = _step_of(node)
    if not has_only_callbacks(body):
        return choose.side_effects(dataclasses.replace(body, nodes=tuple(with_inner_nodes(body.nodes))))
    if not all(isinstance(size, int) for size in (length, *(n for aval in avals for n in aval.shape))):
        return "the shapes are symbolic"
    if any(any(aval.sharding.spec) for aval in avals):
        return choose.PARTITIONED
    return None if length else EMPTY


def _as_loop(node: GraphNode, backend: str) -> Loop:
    """A `while` is a loop of one step, which holds it."""
    body = _step_of(node)
    if node.name == "scan":
        constants, carries = scan_counts(node)
    else:
        constants, carries = len(node.inputs) - len(node.outputs), len(node.outputs)
    return Loop(
        body=body,
        constants=constants,
        carries=carries,
        x_axes=(0,) * (len(body.inputs) - constants - carries),
        y_axes=(0,) * (len(body.outputs) - carries),
        rows=guessed_rows(body.inputs[constants : constants + carries]),
        steps=node.params.get("length", 1),
        reverse=node.params.get("reverse", False),
        backend=backend,
        reverse_mode=body,
        is_run_again=runs_steps_again(body),
    )


def guessed_rows(carry: Sequence[Var]) -> int:
    """The size of the first axis, if every part of the carry has the same and some part has more axes."""
    leading = {var.shape[0] if var.shape else 1 for var in carry}
    return max(leading.pop(), 1) if len(leading) == 1 and any(len(var.shape) > 1 for var in carry) else 1


def _step_of(node: GraphNode) -> StepGraph:
    if node.name == "scan":
        return graph_of(node.params["jaxpr"])
    # Copies of the jaxprs, since a loop that held the very key of its entry in `_LOOPS` would never be freed.
    params = with_bodies(node.params, lambda jaxpr: with_equations(jaxpr, jaxpr.eqns))
    inputs = tuple(Var(var.aval) for var in node.inputs)
    return StepGraph(inputs, (dataclasses.replace(node, params=params, inputs=inputs),), node.outputs)
