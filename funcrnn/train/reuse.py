"""Reuses compiled programs from one call of `fit` or `evaluate` to the next, without ever going stale.

A loss, a schedule or a layer of the user's may read a global or a closure that has changed, so nothing is looked up by
the function itself. It is traced again, which is cheap, and the program is looked up by what the trace computes.
"""

from __future__ import annotations

import dataclasses
import functools
import hashlib
from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from funcrnn.cell import PyTree
from funcrnn.values import is_key

if TYPE_CHECKING:  # it is slow to import, so functions do that on first use
    from jax.extend import core

_PROGRAMS_KEPT = 32  # a run needs a few, and a search over settings must not keep them all

# These hold rules for differentiation, as new functions at each trace. A program that is only run never calls them.
_WITH_RULES = ("custom_jvp_call", "custom_vjp_call", "checkpoint", "remat2")
_BODY = ("call_jaxpr", "jaxpr", "num_consts", "prevent_cse", "differentiated")


def reusing_jit(
    function: Callable[..., PyTree], on_trace: Callable[[core.ClosedJaxpr], None] | None = None
) -> Callable[..., PyTree]:
    """Like `jax.jit`, but equal computations share one compiled program. The result must not be differentiated."""
    by_signature: dict[Hashable, tuple[Callable[..., list[Any]], Any]] = {}

    def call(*arguments: PyTree) -> PyTree:
        leaves, structure = jax.tree.flatten(arguments)
        signature = structure, *map(jax.typeof, leaves)
        found = by_signature.get(signature)
        if found is None:
            # JAX keeps the traces of a function that it has seen, so it is given a new one.
            traced, results = jax.make_jaxpr(lambda *given: function(*given), return_shape=True)(*arguments)
            if on_trace is not None:
                on_trace(traced)
            found = by_signature[signature] = (
                _compiled(_Trace(fingerprint(traced), traced)),
                jax.tree.structure(results),
            )
        program, results = found
        return results.unflatten(program(*leaves))

    return call


def fingerprint(traced: core.ClosedJaxpr) -> Hashable:
    """A value that is equal for two traces only if they compute the same, constants included."""
    return _Reader().value(traced)


@dataclasses.dataclass(frozen=True)
class _Trace:
    fingerprint: Hashable
    jaxpr: core.ClosedJaxpr = dataclasses.field(compare=False)


@functools.lru_cache(_PROGRAMS_KEPT)
def _compiled(trace: _Trace) -> Callable[..., list[Any]]:
    from jax.extend import core

    def program(*leaves: Any) -> list[Any]:
        return core.jaxpr_as_fun(trace.jaxpr)(*leaves)

    return jax.jit(program)


class _Reader:
    """Writes a jaxpr as nested tuples, in which a variable is its number and a constant is a digest of its bytes."""

    def __init__(self) -> None:
        from jax.extend import core

        self._jaxpr_types, self._literal_type = (core.ClosedJaxpr, core.Jaxpr), core.Literal
        self._seen: dict[int, Hashable] = {}

    def value(self, value: Any) -> Hashable:
        if isinstance(value, self._jaxpr_types):
            if id(value) not in self._seen:
                self._seen[id(value)] = self._jaxpr(value)
            return self._seen[id(value)]
        if isinstance(value, tuple | list):
            return tuple(map(self.value, value))
        if not isinstance(value, Hashable):
            return object()  # which equals nothing, so the program is compiled
        return getattr(value, "fingerprint", value)  # the engine's loops have one; anything else has its own `==`

    def _jaxpr(self, traced: Any) -> Hashable:
        constants = tuple(map(_constant, getattr(traced, "consts", ())))
        jaxpr = getattr(traced, "jaxpr", traced)
        numbers: dict[Any, int] = {}

        def define(variable: Any) -> Hashable:
            numbers[variable] = len(numbers)
            return variable.aval

        def read(atom: Any) -> Hashable:
            return (atom.aval, _constant(atom.val)) if isinstance(atom, self._literal_type) else numbers[atom]

        inputs = tuple(map(define, (*jaxpr.constvars, *jaxpr.invars)))
        equations = [
            (eqn.primitive, self._settings(eqn), tuple(map(read, eqn.invars)), tuple(map(define, eqn.outvars)))
            for eqn in jaxpr.eqns
        ]
        return constants, inputs, tuple(equations), tuple(map(read, jaxpr.outvars))

    def _settings(self, eqn: Any) -> Hashable:
        names = [name for name in eqn.params if eqn.primitive.name not in _WITH_RULES or name in _BODY]
        return tuple((name, self.value(eqn.params[name])) for name in sorted(names))


def _constant(value: Any) -> Hashable:
    array = np.asarray(jax.random.key_data(value) if is_key(value) else value)
    return array.dtype, array.shape, hashlib.sha256(array.tobytes()).digest()
