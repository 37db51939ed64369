"""Puts the engine's primitive in the place of every `scan` and `while` that gains from it, however deep.

Only those equations change, and the ones that hold them. So an inner `jit` keeps its name, shardings and donation.
"""

from __future__ import annotations

import os
import weakref
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any

import jax
from jax.extend import linear_util

from funcrnn.engine import choose
from funcrnn.engine.graph.adaptive import is_adaptive_with_checkpoints
from funcrnn.engine.graph.bodies import bodies_in, with_bodies, with_equations
from funcrnn.engine.graph.loop import Loop
from funcrnn.engine.graph.nodes import GraphNode, Var
from funcrnn.engine.graph.operations import ALL_CALLS
from funcrnn.engine.intercept import intercepted
from funcrnn.engine.lower.reasons import at_line
from funcrnn.engine.primitive import loop_p
from funcrnn.engine.scan import loop_or_reason, node_of

_LOOPS = ("scan", "while")
# Others, such as a Pallas kernel or the function of a `reduce`, hold code that is not XLA's to run as it likes.
_ENTERED = ALL_CALLS | {*_LOOPS, "cond", "shard_map", "custom_linear_solve", "custom_vmap_call", "linear_call"}
# For each jaxpr, for as long as JAX keeps it. JAX's own caches then find the same new jaxpr again. None if unchanged.
_REWRITTEN: weakref.WeakKeyDictionary[Any, dict[Hashable, Any]] = weakref.WeakKeyDictionary()


def bind_accelerated(primitive: Any, operands: Sequence[Any], params: Mapping[str, Any]) -> Any:
    """A handler for `intercepting`."""
    if primitive.name in _LOOPS:
        node = node_of(primitive, operands, params)
        if isinstance(loop := _taken(node), Loop):
            return loop_p.bind(*operands, loop=loop)
        if is_adaptive_with_checkpoints(node):  # Native code inside it might round otherwise when it is run again.
            return primitive.bind(*operands, **params)
    return primitive.bind(*operands, **_entered(primitive, params))


def _taken(node: GraphNode, platform: str | None = None) -> Loop | str:
    """The loop, or the reason why it stays exactly as it is."""
    platform = platform or jax.default_backend()
    if platform != "cpu":
        return "only loops on a CPU are accelerated"
    return loop_or_reason(node, "auto", platform)


def _entered(primitive: Any, params: Mapping[str, Any]) -> Mapping[str, Any]:
    """The parameters, with the loops inside them replaced. They are the very same object if there are none."""
    if primitive.name not in _ENTERED:
        return params
    changed = with_bodies(params, _rewritten)
    if not primitive.name.startswith("custom_") or not any(map(_holds_loop, bodies_in(params))):
        return changed
    # Derivative rules are traced only when a derivative is taken.
    rules = {name: _rewriting(params[name]) for name in ("jvp_jaxpr_fun", "fwd_jaxpr_thunk") if name in params}
    backward = {"bwd": intercepted(bind_accelerated, params["bwd"])} if "bwd" in params else {}
    return {**changed, **rules, **backward}


@linear_util.transformation2
def _rewriting(trace_rule: Any, *arguments: Any) -> tuple[Any, ...]:
    jaxpr, *rest = trace_rule(*arguments)
    return _rewritten(jaxpr), *rest


def _rewritten(jaxpr: Any) -> Any:
    known, settings = _REWRITTEN.setdefault(jaxpr, {}), (jax.default_backend(), os.environ.get("CC"))
    if settings not in known:
        equations = list(map(_rewritten_equation, jaxpr.eqns))
        is_same = all(new is old for new, old in zip(equations, jaxpr.eqns, strict=True))
        known[settings] = None if is_same else with_equations(jaxpr, equations)
    return known[settings] or jaxpr


def _rewritten_equation(eqn: Any) -> Any:
    if eqn.primitive.name in _LOOPS and isinstance(loop := _taken_equation(eqn), Loop):
        return eqn.replace(primitive=loop_p, params={"loop": loop})
    if eqn.primitive.name in _LOOPS and is_adaptive_with_checkpoints(_node_of_equation(eqn)):
        return eqn
    params = _entered(eqn.primitive, eqn.params)
    return eqn if params is eqn.params else eqn.replace(params=params)


def _taken_equation(eqn: Any, platform: str | None = None) -> Loop | str:
    with eqn.ctx.manager:
        return _taken(_node_of_equation(eqn), platform)


def _node_of_equation(eqn: Any) -> GraphNode:
    inputs, outputs = (tuple(Var(atom.aval) for atom in atoms) for atoms in (eqn.invars, eqn.outvars))
    return GraphNode(eqn.primitive, eqn.params, inputs, outputs, frozenset(eqn.effects), eqn.source_info)


def _holds_loop(jaxpr: Any) -> bool:
    return any(eqn.primitive.name in _LOOPS or any(map(_holds_loop, bodies_in(eqn.params))) for eqn in jaxpr.eqns)


def describe_loops(
    jaxpr: Any, platform: str, devices: int, outer: choose.LoopReport | None = None
) -> Iterator[choose.LoopReport]:
    """A report for each loop, in order. `outer` is that of a loop which holds these, and whose path they share."""
    for eqn in jaxpr.eqns:
        holder = outer
        if eqn.primitive.name in (*_LOOPS, loop_p.name):
            report = _describe(eqn, platform, devices, outer)
            holder = (
                report if report.forward == "fused" or is_adaptive_with_checkpoints(_node_of_equation(eqn)) else None
            )
            yield report
        for body in bodies_in(eqn.params) if eqn.primitive.name in _ENTERED else ():
            yield from describe_loops(body, platform, devices, holder)


def _describe(eqn: Any, platform: str, devices: int, outer: choose.LoopReport | None) -> choose.LoopReport:
    ours: Loop | None = eqn.params.get("loop")
    is_while = eqn.primitive.name == "while" or (ours is not None and ours.repeated is not None)
    name = at_line(_node_of_equation(eqn), "while_loop" if is_while else "scan")
    if outer is None:
        report = choose.describe(name, ours or _taken_equation(eqn, platform), platform, devices)
    else:
        report = outer._replace(name=name, backward_reason=None)
    if eqn.primitive.name == "while":
        report = report._replace(backward="none", backward_reason=None, in_time=(False, False))
    return report._replace(handwritten=report.handwritten and not is_while)
