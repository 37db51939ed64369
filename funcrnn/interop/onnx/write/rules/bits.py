"""The bits of a float32, by arithmetic. JAX masks them to split a number in two, as in `ndtr` from version 0.12."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from funcrnn.interop.errors import Refusal

# A float is a sign bit, an exponent field of 8 bits, and 23 bits of fraction.
_FIELD = 1 << 23
_SIGN, _INFINITY, _NAN = np.int32(-(1 << 31)), 0x7F800000, 0x7FC00000
# For each exponent field, the power of two that it stands for. Field 0 has that of field 1, with no leading one.
_POWERS = np.array([2.0**-126, *(2.0**exponent for exponent in range(-126, 128)), np.inf], np.float32)


def _bitcast(x: Array, *, new_dtype: Any) -> Array:
    if (x.dtype, new_dtype) == (np.float32, np.int32):
        return _as_bits(x)
    if (x.dtype, new_dtype) == (np.int32, np.float32):
        return _as_float(x)
    raise Refusal(f"ONNX cannot express the operation `bitcast_convert_type` from {x.dtype} to {new_dtype}")


def _as_bits(x: Array) -> Array:
    size, powers = abs(x), jnp.asarray(_POWERS)
    guess = jnp.clip(jnp.floor(jnp.log2(size)) + 127, 1, 254).astype(jnp.int32)  # the logarithm is rounded
    field = jnp.clip(guess - (size < powers[guess]) + (size >= powers[guess + 1]), 1, 254)
    with_leading_one = (size / powers[field] * _FIELD).astype(jnp.int32)
    bits = jnp.where(size == jnp.inf, _INFINITY, (field - 1) * _FIELD + with_leading_one)
    return jnp.where(jnp.isnan(x), _NAN, bits) + jnp.where((x < 0) | (1 / x < 0), _SIGN, 0)


def _as_float(bits: Array) -> Array:
    unsigned = jnp.where(bits < 0, bits - _SIGN, bits)
    field, fraction = jnp.divmod(unsigned, _FIELD)
    size = (fraction + jnp.where(field > 0, _FIELD, 0)).astype(jnp.float32) / _FIELD * jnp.asarray(_POWERS)[field]
    return jnp.where(unsigned > _INFINITY, jnp.nan, size) * jnp.where(bits < 0, np.float32(-1), np.float32(1))


def clears_low_bits(mask: np.ndarray) -> bool:
    """Whether it is one number, whose bits are ones and then zeros."""
    return (
        mask.size == 1 and mask.dtype == np.int32 and -(1 << 31) < mask.item() < 0 and (-mask.item()).bit_count() == 1
    )


def without_low_bits(x: Array, mask: Array) -> Array:
    return x - jnp.mod(x, -mask)


DECOMPOSITIONS: dict[str, Callable[..., Any]] = {"bitcast_convert_type": _bitcast}
