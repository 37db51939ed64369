"""The rules with which JAX drops results that nobody uses, and then the operands that only those needed."""

from __future__ import annotations

import dataclasses
from typing import Any

import jax.extend.core as jex
from jax.interpreters import partial_eval

from funcrnn.engine.graph.loop import Loop, merge, pick
from funcrnn.engine.graph.pruning import pruned
from funcrnn.engine.primitive.loop import loop_p
from funcrnn.engine.primitive.tangent import LinearMap, tangent_p


def _prune_loop(used: list[bool], *rest: Any) -> tuple[list[bool], Any]:
    eqn = _equation(rest)
    if not any(used) and not eqn.effects:
        return [False] * len(eqn.invars), None
    loop: Loop = eqn.params["loop"]
    with loop.keeping_types():
        loop, operands, results = pruned(loop, used)
    invars, outvars = pick(eqn.invars, operands), pick(eqn.outvars, results)
    return operands, eqn.replace(invars=invars, outvars=outvars, params={"loop": loop})


def _prune_tangents(used: list[bool], *rest: Any) -> tuple[list[bool], Any]:
    eqn = _equation(rest)
    if not any(used):
        return [False] * len(eqn.invars), None
    linear: LinearMap = eqn.params["linear"]
    gives = merge(linear.gives, used, linear.gives)
    needed = linear.flow.needed(gives).operands
    takes = [a and b for a, b in zip(linear.takes, needed, strict=True)]
    operands = [*[True] * (len(eqn.invars) - sum(linear.takes)), *pick(takes, linear.takes)]
    maps = tuple(level._replace(operands=tuple(pick(level.operands, operands))) for level in linear.maps)
    smaller = dataclasses.replace(linear, takes=tuple(takes), gives=tuple(gives), maps=maps)
    invars, outvars = pick(eqn.invars, operands), pick(eqn.outvars, used)
    return operands, eqn.replace(invars=invars, outvars=outvars, params={"linear": smaller})


def _equation(arguments: tuple[Any, ...]) -> Any:
    """Later versions of JAX pass more than the equation."""
    return next(item for item in arguments if isinstance(item, jex.JaxprEqn))


partial_eval.dce_rules[loop_p] = _prune_loop
partial_eval.dce_rules[tangent_p] = _prune_tangents
