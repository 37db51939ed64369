"""The rules for `jax.jvp`, with which `jax.grad` starts too."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence
from typing import Any

import jax
from jax.interpreters import ad

from funcrnn.engine import choose
from funcrnn.engine.autodiff.derivative import NoGradient
from funcrnn.engine.autodiff.flow import flow_of, symbolic_jvp
from funcrnn.engine.graph.jaxprs import ClosesOverTracer
from funcrnn.engine.graph.loop import FlatFunction, Loop, merge, pick, split
from funcrnn.engine.graph.pruning import without_effects
from funcrnn.engine.primitive.loop import for_jax, keeping_types, loop_p
from funcrnn.engine.primitive.tangent import LinearMap, evaluate, tangent_p


@keeping_types
def _loop_jvp(primals: Sequence[Any], tangents: Sequence[Any], *, loop: Loop) -> tuple[list[Any], list[Any]]:
    # Second derivatives are the scan's. So are those of a step that cannot run again without repeating an effect.
    if loop.reverse_mode is None or without_effects(loop.body).effects:
        return _jvp_by_jax(for_jax(loop), primals, tangents)
    takes = tuple(not isinstance(tangent, ad.Zero) for tangent in tangents)
    flow = flow_of(loop, takes)
    if flow.has_effects and not loop.body.effects:  # They are in a derivative rule, which would run twice.
        return _jvp_by_jax(for_jax(loop), primals, tangents)
    if not any(flow.results):
        return _with_zeros(loop_p.bind(*primals, loop=loop), [None] * len(flow.results))
    try:
        derivative = choose.differentiate(loop, flow.operands)
    except NoGradient:
        derivative = None
    except ClosesOverTracer as reason:
        if loop.backend in choose.NATIVE:
            raise choose.refusal(loop.backend, str(reason)) from None
        return _jvp_by_jax(for_jax(loop), primals, tangents)

    forward = loop if derivative is None else derivative.forward
    results, residuals = split(loop_p.bind(*primals, loop=forward), len(flow.results))
    maps = tuple(
        level._replace(operands=(*level.operands, *[True] * len(residuals), *pick(level.operands, takes)))
        for level in loop.maps
    )
    linear = LinearMap(loop, flow, derivative, takes, flow.results, maps)
    moved = tangent_p.bind(*primals, *residuals, *pick(tangents, takes), linear=linear)
    return _with_zeros(results, merge(flow.results, moved, [None] * len(results)))


@keeping_types
def _tangent_jvp(primals: Sequence[Any], tangents: Sequence[Any], *, linear: LinearMap) -> tuple[list[Any], list[Any]]:
    return _jvp_by_jax(functools.partial(evaluate, linear=linear, plain=True), primals, tangents)


def _jvp_by_jax(function: FlatFunction, primals: Sequence[Any], tangents: Sequence[Any]) -> tuple[list[Any], list[Any]]:
    given = [None if isinstance(tangent, ad.Zero) else tangent for tangent in tangents]
    return _with_zeros(*symbolic_jvp(function, primals, given))


def _with_zeros(results: Sequence[Any], tangents: Iterable[Any]) -> tuple[list[Any], list[Any]]:
    """As a rule returns them, with a symbolic zero for each None."""
    pairs = zip(results, tangents, strict=True)
    return list(results), [ad.Zero(jax.typeof(a).to_tangent_aval()) if d is None else d for a, d in pairs]


ad.primitive_jvps[loop_p] = _loop_jvp
ad.primitive_jvps[tangent_p] = _tangent_jvp
