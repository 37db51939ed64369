"""The rules for transposing, with which `jax.grad` ends. Cotangents and gradients are None where they are zero."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
from jax.interpreters import ad

from funcrnn.engine import choose
from funcrnn.engine.autodiff.derivative import Derivative, NoGradient
from funcrnn.engine.autodiff.flow import Needed, flow_of, with_only
from funcrnn.engine.graph.avals import zeros
from funcrnn.engine.graph.loop import FlatFunction, Loop, Mapped, merge, pick, split
from funcrnn.engine.graph.pruning import without_effects
from funcrnn.engine.primitive.loop import for_jax, keeping_types, loop_p, run_for
from funcrnn.engine.primitive.tangent import LinearMap, evaluate, tangent_p


class _MappedValue(NamedTuple):
    """`mapped` says, for each `vmap` around the loop, whether the value has its axis."""

    value: Any
    mapped: tuple[bool, ...]


@keeping_types
def _transpose_tangents(cotangents: Sequence[Any], *values: Any, linear: LinearMap) -> list[Any]:
    loop, maps = linear.loop, linear.maps
    operands = [_MappedValue(value, tuple(level.operands[i] for level in maps)) for i, value in enumerate(values)]
    primals, residuals, tangents = linear.split_operands(operands)
    given = merge(linear.gives, (None if isinstance(d, ad.Zero) else d for d in cotangents), [None] * len(linear.gives))
    needed = linear.flow.needed([cotangent is not None for cotangent in given])

    derivative = linear.derivative
    if derivative is None or needed.leaves_parts_out:
        try:
            derivative, residuals = _derive_again(loop, needed, primals, maps)
        except NoGradient:  # JAX words the error
            return _transpose_by_jax(functools.partial(evaluate, linear=linear, plain=True), cotangents, values)

    # The members of a `vmap` add up their gradients inside the loop, if they share every constant that gets one.
    by_operand = merge(linear.takes, tangents, [None] * len(primals))
    of_constants = [tangent for tangent in by_operand[: loop.constants] if tangent is not None]
    shared = [not any(tangent.mapped[i] for tangent in of_constants) for i in range(len(maps))]
    maps = [level._replace(shares_sums=on) for level, on in zip(maps, shared, strict=True)]

    wanted = [
        on and t is not None and ad.is_undefined_primal(t.value)
        for on, t in zip(needed.operands, by_operand, strict=True)
    ]
    gradients = _run_backward(derivative, primals, residuals, given, needed.results, wanted, maps)
    for i, tangent in pick(enumerate(by_operand), wanted):
        assert tangent is not None
        has_axis = [not (on and i < loop.constants) for on in shared]
        extra = [axis for axis, on in enumerate(pick(tangent.mapped, has_axis)) if not on]
        gradients[i] = gradients[i].sum(extra) if extra else gradients[i]
    return [*[None] * (len(values) - len(tangents)), *pick(gradients, linear.takes)]


def _run_backward(
    derivative: Derivative,
    primals: Sequence[_MappedValue],
    residuals: Sequence[_MappedValue],
    given: Sequence[Any],
    live: Sequence[bool],
    wanted: Sequence[bool],
    maps: Sequence[Mapped],
) -> list[Any]:
    """The wanted gradients, by operand of the loop."""
    loop = derivative.loop
    live = [a and b for a, b in zip(live, derivative.moving, strict=True)]
    avals = dataclasses.replace(loop, maps=tuple(maps)).result_avals()
    pairs = pick(zip(given, avals, strict=True), live)
    cotangents = [_MappedValue(zeros(aval) if d is None else d, (True,) * len(maps)) for d, aval in pairs]
    live_carry = live[: loop.carries]
    dcarry, dys = split(cotangents, sum(live_carry))
    constants, _, xs = loop.split_operands(primals)
    stored, snapshots = split(residuals, len(residuals) - derivative.forward.snapshots)
    operands = [*constants, *dcarry, *snapshots, *xs, *stored, *dys]

    # The operand of the loop whose gradient each result of the backward loop is.
    on_constants, _, on_xs = loop.split_operands(derivative.wrt)
    of_constants, of_carry, of_xs = loop.split_operands(range(len(primals)))
    owners = [
        *pick(of_carry, live_carry),
        *[None] * len(snapshots),
        *pick(of_xs, on_xs),
        *pick(of_constants, on_constants),
    ]
    backward = _under(maps, derivative.backward(live), operands)
    results = run_for(backward, [a.value for a in operands], [i is not None and wanted[i] for i in owners])
    gradients = dict(zip(owners, results, strict=True))
    return [gradients[i] if on else None for i, on in enumerate(wanted)]


def _derive_again(
    loop: Loop, needed: Needed, primals: Sequence[_MappedValue], maps: Sequence[Mapped]
) -> tuple[Derivative, list[_MappedValue]]:
    """The derivative of only the needed results, and its residuals, for which the loop runs a second time."""
    loop = with_only(loop, needed.results)
    derivative = choose.differentiate(loop, flow_of(loop, needed.operands).operands)
    forward = dataclasses.replace(derivative.forward, body=without_effects(derivative.forward.body))
    is_residual = [i >= len(loop.body.outputs) for i in range(len(forward.body.outputs))]
    results = run_for(_under(maps, forward, primals), [primal.value for primal in primals], is_residual)
    return derivative, [_MappedValue(value, (True,) * len(maps)) for value in pick(results, is_residual)]


def _under(maps: Sequence[Mapped], loop: Loop, operands: Sequence[_MappedValue]) -> Loop:
    levels = (level._replace(operands=tuple(a.mapped[i] for a in operands)) for i, level in enumerate(maps))
    return dataclasses.replace(loop, maps=tuple(levels))


@keeping_types
def _transpose_loop(cotangents: Sequence[Any], *operands: Any, loop: Loop) -> list[Any]:
    """For `jax.linear_transpose` of a linear loop, such as a backward one."""
    return _transpose_by_jax(for_jax(loop), cotangents, operands)


def _transpose_by_jax(function: FlatFunction, cotangents: Sequence[Any], operands: Sequence[Any]) -> list[Any]:
    linear = {i: zeros(operand.aval) for i, operand in enumerate(operands) if ad.is_undefined_primal(operand)}
    given = [not isinstance(cotangent, ad.Zero) for cotangent in cotangents]

    def of_linear(chosen: dict[int, Any]) -> list[Any]:
        return pick(function(*(chosen.get(i, operand) for i, operand in enumerate(operands))), given)

    (gradients,) = jax.vjp(of_linear, linear)[1](pick(cotangents, given))
    return [gradients.get(i) for i in range(len(operands))]


ad.primitive_transposes[loop_p] = _transpose_loop
ad.primitive_transposes[tangent_p] = _transpose_tangents
