"""Asks JAX which values of a loop have a tangent, and which of those a gradient needs.

The others are symbolic zeros in JAX, and must stay so here: as an array of zeros, one would meet an infinite slope and
give NaN. JAX's own rules decide, since only they know what a branch, an inner loop or a custom derivative passes on.
"""

from __future__ import annotations

import dataclasses
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
from jax.interpreters import partial_eval

from funcrnn.engine.graph.avals import reshaped, shaped_like
from funcrnn.engine.graph.bodies import bodies_in
from funcrnn.engine.graph.internals import has_tangent
from funcrnn.engine.graph.jaxprs import trace
from funcrnn.engine.graph.loop import FlatFunction, Loop, merge, pick, split
from funcrnn.engine.graph.operations import ALL_CALLS, REARRANGING, REMAT_CALLS

_FLOWS: weakref.WeakKeyDictionary[Loop, dict[tuple[bool, ...], TangentFlow]] = weakref.WeakKeyDictionary()
_TRANSPARENT = (ALL_CALLS - REMAT_CALLS - {"call_hi_primitive"}) | REARRANGING


class Needed(NamedTuple):
    """What the gradient of some results depends on.

    Attributes:
        operands: those that get a gradient.
        results: those that have a cotangent, which a part of the carry may have only at earlier steps.
        leaves_parts_out: whether a branch, an inner loop or a custom rule has work that is not needed.
    """

    operands: list[bool]
    results: list[bool]
    leaves_parts_out: bool


class TangentFlow:
    """Attributes:
    operands: those that have a tangent. A part of the carry counts if it gets one at any step.
    results: the same for the results.
    has_effects: whether the step or its forward-mode rules have any.
    """

    def __init__(self, loop: Loop, given: Sequence[bool]) -> None:
        self._first_carry, self._carries, self._is_while = loop.constants, loop.carries, loop.repeated is not None
        step = loop.repeated.step if loop.repeated else loop.reverse_mode or loop.body
        constants, carry, xs = loop.split_operands(given)
        while True:
            self.operands = (*constants, *carry, *xs)
            self._jaxpr, self._moved = _trace_tangents(loop, step, self.operands)
            grown = [a or b for a, b in zip(carry, self._moved, strict=False)]
            if grown == carry:
                break
            carry = grown
        self.has_effects = bool(self._jaxpr.effects)
        self.results = (*carry, *self._moved[loop.carries :])

    def needed(self, given: Sequence[bool]) -> Needed:
        """`given` marks the results whose tangents are used."""
        results = list(given)
        while True:
            jaxpr, operands = self._pruned(results)
            read = operands[self._first_carry :][: self._carries]
            grown = [a or b for a, b in zip(read, results, strict=False)]
            if grown == results[: self._carries]:
                break
            results[: self._carries] = grown
        is_whole = tuple(results) == self.results
        if self._is_while:  # It may take no step, and then gives the carry that it was given.
            return Needed([*operands[: self._first_carry], *results], results, not is_whole)
        return Needed(operands, results, not is_whole and _nested(jaxpr) < _nested(self._pruned(self.results)[0]))

    def reached(self, operands: Sequence[int]) -> list[bool]:
        """The results whose tangents depend on that of any of these operands."""

        def depends(result: int) -> bool:
            needed = self.needed([i == result for i in range(len(self.results))]).operands
            return any(needed[i] for i in operands)

        return [on and depends(i) for i, on in enumerate(self.results)]

    def _pruned(self, used: Sequence[bool]) -> tuple[Any, list[bool]]:
        """The step's derivative with only these tangents, and the operands whose tangents it then reads."""
        jaxpr, read = partial_eval.dce_jaxpr(self._jaxpr, [*[True] * len(used), *pick(used, self._moved)])
        return jaxpr, merge(self.operands, read[len(read) - sum(self.operands) :], self.operands)


def flow_of(loop: Loop, given: Sequence[bool]) -> TangentFlow:
    known = _FLOWS.setdefault(loop, {})
    if (flow := known.get(tuple(given))) is None:
        flow = TangentFlow(loop, given)
        known[tuple(given)] = known[flow.operands] = flow
    return flow


def with_only(loop: Loop, results: Sequence[bool]) -> Loop:
    """The same loop, with no derivative for its other results.

    Zeros cannot be taken out of a transposed branch or inner loop afterwards. And JAX never calls a `custom_vjp` whose
    result is not needed, which may send a gradient back although it receives none.
    """

    def stopping(step: FlatFunction) -> FlatFunction:
        def stopped(*operands: Any) -> list[Any]:
            return [a if on else jax.lax.stop_gradient(a) for a, on in zip(step(*operands), results, strict=True)]

        return stopped

    assert loop.reverse_mode is not None
    body = trace(stopping(loop.body), [var.aval for var in loop.body.inputs])
    step = body if loop.reverse_mode is loop.body else stopping(loop.reverse_mode)
    return dataclasses.replace(loop, body=body, reverse_mode=step)


def symbolic_jvp(
    function: FlatFunction, primals: Sequence[Any], tangents: Sequence[Any]
) -> tuple[list[Any], list[Any]]:
    """`jax.jvp`, with None for each tangent that is a symbolic zero, in and out."""
    moving, moved = [tangent is not None for tangent in tangents], []

    def of_moving(*chosen: Any) -> list[Any]:
        results = list(function(*merge(moving, chosen, primals)))
        moved[:] = [has_tangent(result, chosen) for result in results]
        return results

    results, derivatives = jax.jvp(of_moving, pick(primals, moving), pick(tangents, moving))
    pairs = zip(derivatives, moved, strict=True)
    return results, [tangent if on and tangent.dtype != jax.dtypes.float0 else None for tangent, on in pairs]


def _trace_tangents(loop: Loop, step: FlatFunction, moving: Sequence[bool]) -> tuple[Any, list[bool]]:
    """The jaxpr of one step's `(operands, tangents) -> (results, tangents)`, and the results that have a tangent."""
    moved: list[bool] = []

    def with_tangents(*arguments: Any) -> list[Any]:
        operands, given = split(arguments, len(moving))
        results, tangents = symbolic_jvp(step, operands, merge(moving, given, [None] * len(moving)))
        moved[:] = [tangent is not None for tangent in tangents]
        return [*results, *pick(tangents, moved)]

    avals = [var.aval for var in loop.body.inputs]
    tangents = [reshaped(aval, aval.shape) for aval in pick(avals, moving)]
    return jax.make_jaxpr(with_tangents)(*map(shaped_like, (*avals, *tangents))).jaxpr, moved


def _nested(jaxpr: Any) -> int:
    """How many values come from operations that give several, and so may be partly unused."""
    own = sum(
        len(e.outvars) for e in jaxpr.eqns if e.primitive.multiple_results and e.primitive.name not in _TRANSPARENT
    )
    return own + sum(_nested(body) for eqn in jaxpr.eqns for body in bodies_in(eqn.params))
