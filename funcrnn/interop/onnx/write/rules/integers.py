"""Conversion and division of integers. ONNX leaves their extreme cases undefined, and JAX does not."""

from __future__ import annotations

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from funcrnn.interop.onnx.write.graph import type_code
from funcrnn.interop.onnx.write.primitive import operator


def saturated(x: Array, dtype: Any) -> Array:
    """Floats as integers: one that is out of range gives the nearest limit, and NaN gives 0."""
    limits, x = jnp.iinfo(dtype), x.astype(jnp.float32)
    past_the_end = np.float32(limits.max + 1)  # a power of two, so it is exact where the limit itself is not
    inside = jnp.clip(jnp.where(jnp.isnan(x), 0, x), np.float32(limits.min), np.nextafter(past_the_end, np.float32(0)))
    (y,) = operator("Cast", [inside], [(x.shape, dtype)], to=type_code(dtype))
    if limits.bits <= 16:
        return y
    # The largest float that fits falls short of the limit.
    return y + (x >= past_the_end).astype(dtype) * (np.array(limits.max, dtype) - y)


def quotient(a: Array, b: Array) -> Array:
    """Rounded towards zero. A runtime's process would end on a division by 0, or of the least integer by −1."""
    if a.dtype.itemsize < 4:  # for which onnxruntime has no operator
        return quotient(a.astype(jnp.int32), b.astype(jnp.int32)).astype(a.dtype)
    a, b = jnp.broadcast_arrays(a, b)
    by_zero = b == 0
    by_minus_one = b == -1 if jnp.issubdtype(a.dtype, jnp.signedinteger) else jnp.zeros_like(by_zero)
    (y,) = operator("Div", [a, jnp.where(by_zero | by_minus_one, 1, b)], [(a.shape, a.dtype)])
    y = jnp.where(by_minus_one, -a, y)
    return jnp.where(by_zero, ~np.zeros((), a.dtype), y)


def remainder(a: Array, b: Array) -> Array:
    return a - quotient(a, b) * b
