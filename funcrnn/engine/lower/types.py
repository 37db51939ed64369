"""How a program holds JAX's types: 16-bit floats as float32, and complex numbers and keys as two arrays."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from funcrnn.engine.program import tensors as ir

NARROW_FLOATS = (np.dtype(jnp.bfloat16), np.dtype("float16"))
_PLAIN = ("bool", "float32", "float64", *(f"{u}int{bits}" for u in ("", "u") for bits in (8, 16, 32, 64)))
_PARTS: dict[str, tuple[np.dtype, ...]] = {
    **{name: (np.dtype(name),) for name in _PLAIN},
    **{dtype.name: (ir.FLOAT32,) for dtype in NARROW_FLOATS},
    "complex64": (ir.FLOAT32,) * 2,
    "complex128": (ir.FLOAT64,) * 2,
    "key<fry>": (np.dtype("uint32"),) * 2,
}


def parts_of(dtype: Any) -> tuple[np.dtype, ...]:
    """The types of the arrays that hold one of this type; none if a program cannot."""
    return _PARTS.get(dtype.name, ())


def held_as(dtype: Any) -> np.dtype:
    return parts_of(dtype)[0]


def is_key(dtype: Any) -> bool:
    return jnp.issubdtype(dtype, jax.dtypes.prng_key)


def taken_apart(array: Any) -> list[Any]:
    if is_key(array.dtype):
        return list(jnp.unstack(jax.random.key_data(array), axis=-1))
    return [array.real, array.imag] if array.dtype.kind == "c" else [array.astype(held_as(array.dtype))]


def put_together(parts: Sequence[jax.Array], dtype: Any) -> jax.Array:
    if is_key(dtype):
        return jax.random.wrap_key_data(jnp.stack(parts, -1), impl="threefry2x32")
    return jax.lax.complex(*parts) if dtype.kind == "c" else parts[0].astype(dtype)
