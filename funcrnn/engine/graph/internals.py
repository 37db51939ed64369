"""All that funcrnn uses of JAX's private parts, where nothing public serves."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax._src import checkify
from jax._src.interpreters import mlir
from jax.interpreters import ad

CHECKIFY_RULES: dict[Any, Callable[..., Any]] = checkify.error_checks


def defining_function(primitive: Any) -> Callable[..., Any] | None:
    """The JAX function that a primitive is compiled as, if its only lowering is `mlir.lower_fun` of one."""
    entry = mlir._lowerings.get(primitive)
    if entry is None or any(primitive in rules for rules in mlir._platform_specific_lowerings.values()):
        return None
    if not getattr(entry.rule, "__qualname__", "").startswith("lower_fun."):
        return None
    return inspect.getclosurevars(entry.rule).nonlocals.get("fun")


def drawing_function(primitive: Any, avals: Sequence[Any], result: Any, **params: Any) -> Callable[..., Any]:
    """The JAX function, of a key's words and a parameter, that `random_gamma` or `random_poisson` is compiled as."""
    params.pop("out_sharding", None)
    if make := getattr(inspect.getmodule(jax.random.gamma), f"_{primitive.name}_decomp", None):
        return make(*avals, result, **params)
    each = {**params, "use_vmap": True}  # JAX 0.10
    return lambda words, a: primitive.impl(jax.random.wrap_key_data(words, impl="threefry2x32"), a, **each)


def pass_for(trace: Any, other: Any) -> None:
    """Makes `get_opaque_trace_state` take `trace` for `other`. Flax lets state change only where it was made."""
    trace._weakref = other._weakref


def mapped_axis(value: Any) -> int | None:
    """Inside `jax.vmap`, where the innermost map has its axis in a value. None if all members share the value."""
    return getattr(value, "batch_dim", None)


def has_tangent(value: Any, arguments: Sequence[Any]) -> bool:
    """Inside a `jax.jvp` that passed these arguments, whether the value's tangent is more than a symbolic zero."""
    is_own = isinstance(value, ad.JVPTracer) and any(value._trace.tag is a._trace.tag for a in arguments)
    return is_own and not isinstance(value.tangent, ad.Zero)
