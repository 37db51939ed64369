"""Tells whether a function ends in a sigmoid or a softmax, by following its output back through its trace."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:  # it is slow to import, so functions do that on first use
    from jax.extend import core

_MOVES = {"broadcast_in_dim", "convert_element_type", "copy", "dynamic_slice", "gather", "reshape", "rev", "slice"}
_MOVES |= {"squeeze", "transpose"}
_CALLS = {"jit", "closed_call", "checkpoint", "remat2", "custom_jvp_call", "custom_vjp_call", "scan"}

# An operation, and a function that gives the origins of its operand at some position.
Origin = tuple[str, Callable[[int], list[Any]]]


def gives_probabilities(jaxpr: core.Jaxpr) -> bool:
    origins = _origins(jaxpr, jaxpr.outvars[0], _from_arguments) if len(jaxpr.outvars) == 1 else []
    return bool(origins) and all(map(_squashes, origins))


def _from_arguments(position: int) -> list[Origin]:
    return [("argument", _from_arguments)]


def _squashes(origin: Origin) -> bool:
    """σ(x), eˣ / Σ eˣ, or 1 / (1 + eˣ)."""
    name, operand = origin
    if name != "div":
        return name == "logistic"
    if _are(operand(0), "exp"):
        return _are(operand(1), "reduce_sum")
    sums = operand(1)
    return not operand(0) and _are(sums, "add") and all(_are(term(0) + term(1), "exp") for _, term in sums)


def _are(origins: list[Origin], name: str) -> bool:
    return bool(origins) and all(own == name for own, _ in origins)


def _origins(jaxpr: core.Jaxpr, value: Any, outside: Callable[[int], list[Origin]]) -> list[Origin]:
    """The operations that computed a value's numbers, before they were moved about. A constant has none.

    `outside` gives the origins of the jaxpr's own inputs.
    """
    from jax.extend import core

    if isinstance(value, core.Literal):
        return []
    eqn = next((eqn for eqn in reversed(jaxpr.eqns) if value in eqn.outvars), None)
    if eqn is None:
        return outside(jaxpr.invars.index(value)) if value in jaxpr.invars else []

    def operand(position: int) -> list[Origin]:
        return _origins(jaxpr, eqn.invars[position], outside)

    name = eqn.primitive.name
    if name in _MOVES:
        return operand(0)
    if name == "select_n":  # such as between an output and the zeros of padding
        return [origin for position in range(1, len(eqn.invars)) for origin in operand(position)]
    if name in _CALLS:
        body: Any = eqn.params.get("jaxpr", eqn.params.get("call_jaxpr"))
        body = getattr(body, "jaxpr", body)
        return _origins(body, body.outvars[eqn.outvars.index(value)], operand)
    return [(name, operand)]
