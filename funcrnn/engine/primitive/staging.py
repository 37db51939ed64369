"""The transformations that must look inside a step. They get the loop as `lax.scan`, and apply JAX's own rules.

One is `checkify`. The other is partial evaluation, when only some operands are known: that happens to a loop in a
`custom_jvp` rule, which works on values and their tangents together.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.extend.core as jex
from jax.interpreters import partial_eval

from funcrnn.engine.graph.adaptive import must_be_repeatable
from funcrnn.engine.graph.avals import shaped_like
from funcrnn.engine.graph.internals import CHECKIFY_RULES
from funcrnn.engine.graph.jaxprs import opened
from funcrnn.engine.graph.loop import Loop, pick
from funcrnn.engine.graph.nodes import GraphNode
from funcrnn.engine.graph.operations import DISCONTINUOUS, PLAIN_CALLS, REMAT_CALLS, TRANSCENDENTAL
from funcrnn.engine.primitive.loop import for_jax, keeping_types, loop_p
from funcrnn.engine.primitive.tangent import LinearMap, evaluate, tangent_p

_NOT_LINEAR = TRANSCENDENTAL | DISCONTINUOUS | {"max", "min", "abs", "sqrt", "rsqrt", "square"}


def _as_call(function: Callable[..., Any], like: Sequence[Any]) -> Any:
    """The equation of a `jit` of the function. Every transformation has a rule for that."""
    traced = jax.make_jaxpr(function)(*map(shaped_like, like))
    (call,) = jax.make_jaxpr(jax.jit(jex.jaxpr_as_fun(traced)))(*map(shaped_like, like)).jaxpr.eqns
    return call


def _checked(function: Callable[..., Any], count: int, arguments: Sequence[Any]) -> Any:
    """The last `count` arguments are the operands. Those before them differ among versions of JAX."""
    call = _as_call(function, arguments[len(arguments) - count :])
    return CHECKIFY_RULES[call.primitive](*arguments, **call.params)


@keeping_types
def _check_loop(*arguments: Any, loop: Loop) -> Any:
    return _checked(for_jax(loop), len(loop.body.inputs), arguments)


@keeping_types
def _check_tangents(*arguments: Any, linear: LinearMap) -> Any:
    plain = functools.partial(evaluate, linear=linear, plain=True)
    residuals = linear.derivative.forward.residuals if linear.derivative else 0
    return _checked(plain, len(linear.takes) + residuals + sum(linear.takes), arguments)


@keeping_types
def _split_while_tracing(trace: Any, *tracers: Any, loop: Loop) -> Sequence[Any]:
    unknown = [not trace.to_jaxpr_tracer(tracer).is_known() for tracer in tracers]
    if not any(unknown) or _has_no_tangents(loop, unknown):
        return trace.default_process_primitive(loop_p, tracers, {"loop": loop})
    with jex.set_current_trace(trace):
        return for_jax(loop)(*tracers)


def _has_no_tangents(loop: Loop, unknown: Sequence[bool]) -> bool:
    """Whether these operands reach all of the recurrence, and the step is seen not to be linear in them.

    Such a loop is never transposed, and stays whole. The question then comes from a `lax.scan` around it, which in JAX
    0.10 looks for work to hoist.
    """
    body = opened(loop.body, PLAIN_CALLS | REMAT_CALLS | {"custom_jvp_call"})
    reached = body.downstream(pick(body.inputs, loop.reached(pick(loop.body.inputs, unknown))))

    def bends(node: GraphNode) -> bool:
        if node.name in ("mul", "dot_general"):
            return reached.issuperset(node.inputs)
        return node.name in _NOT_LINEAR and not reached.isdisjoint(node.inputs)

    recurrence = (var for var in body.outputs[: loop.carries] if var.is_inexact)
    return reached.issuperset(recurrence) and (any(map(bends, body.nodes)) or must_be_repeatable(loop))


def _split_for_checkpoint(saveable: Any, unknown: Sequence[bool], at_hand: Sequence[bool], eqn: Any) -> Any:
    """Returns the equations of the two passes, which results are unknown, which the second has, and its new inputs."""
    loop: Loop = eqn.params["loop"]
    avals, count = [var.aval for var in eqn.invars], len(eqn.outvars)
    if any(unknown) or eqn.effects:  # JAX knows which effects a second pass repeats.
        with loop.keeping_types():
            call = _as_call(for_jax(loop), avals).replace(invars=eqn.invars, outvars=eqn.outvars)
        return partial_eval.partial_eval_jaxpr_custom_rules[call.primitive](saveable, unknown, at_hand, call)
    if saveable(loop_p, *avals, **eqn.params) is True:
        return eqn, None, [False] * count, [False] * count, []
    inputs = [var for var, on in zip(eqn.invars, at_hand, strict=True) if isinstance(var, jex.Var) and not on]
    if must_be_repeatable(marked := dataclasses.replace(loop, is_run_again=True)):
        eqn = eqn.replace(params={"loop": marked})
    return eqn, eqn, [False] * count, [True] * count, inputs


CHECKIFY_RULES[loop_p] = _check_loop
CHECKIFY_RULES[tangent_p] = _check_tangents
partial_eval.custom_partial_eval_rules[loop_p] = _split_while_tracing
partial_eval.partial_eval_jaxpr_custom_rules[loop_p] = _split_for_checkpoint
