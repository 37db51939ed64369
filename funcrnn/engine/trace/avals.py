"""Types of values, as they must be inside `shard_map` too."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any

import jax
import jax.core
import jax.numpy as jnp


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


def varying_axes(aval: Any) -> frozenset[Any]:
    """The mesh axes along which a value differs, inside `shard_map`."""
    return aval.manual_axis_type.varying


def vary(array: Any, axes: Collection[Any]) -> Any:
    """Marks an array as differing along these mesh axes."""
    missing = tuple(axis for axis in axes if axis not in varying_axes(jax.typeof(array)))
    return jax.lax.pcast(array, missing, to="varying") if missing else array


def zeros(aval: Any) -> jax.Array:
    return vary(jnp.zeros(aval.shape, aval.dtype), varying_axes(aval))


def typed_like(array: Any, aval: Any) -> jax.Array:
    return vary(array if array.dtype == aval.dtype else array.astype(aval.dtype), varying_axes(aval))


def accumulator_dtype(dtype: Any) -> Any:
    return jnp.dtype(jnp.float32) if jnp.dtype(dtype).itemsize < 4 else dtype
