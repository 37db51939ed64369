"""Types of values, as they must be inside `shard_map` too."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import Any

import jax
import jax.core
import jax.numpy as jnp

from funcrnn.values import vary


def shaped_like(value: Any) -> jax.ShapeDtypeStruct:
    aval = value if isinstance(value, jax.core.ShapedArray | jax.ShapeDtypeStruct) else jax.typeof(value)
    if isinstance(aval, jax.ShapeDtypeStruct):
        return aval
    if not aval.sharding.mesh.manual_axes:
        return jax.ShapeDtypeStruct(aval.shape, aval.dtype, weak_type=aval.weak_type)
    sharding = jax.NamedSharding(aval.sharding.mesh, jax.P())
    return jax.ShapeDtypeStruct(
        aval.shape, aval.dtype, weak_type=aval.weak_type, sharding=sharding, manual_axis_type=aval.manual_axis_type
    )


def reshaped(aval: Any, shape: Sequence[int]) -> Any:
    """`aval` with another shape and a strong type."""
    sharding = aval.sharding.update(spec=jax.P(*[None] * len(shape)))
    return aval.update(shape=tuple(shape), weak_type=False, sharding=sharding)


def zeros(aval: Any) -> jax.Array:
    return vary(jnp.zeros(aval.shape, aval.dtype), aval.manual_axis_type.varying)


def typed_like(array: Any, aval: Any) -> jax.Array:
    return vary(array if array.dtype == aval.dtype else array.astype(aval.dtype), aval.manual_axis_type.varying)


def accumulator_dtype(dtype: Any) -> Any:
    return jnp.dtype(jnp.float32) if jnp.dtype(dtype).itemsize < 4 else dtype


def allowing_wide_types(wanted: bool) -> contextlib.AbstractContextManager[Any]:
    return jax.enable_x64(True) if wanted else contextlib.nullcontext()
