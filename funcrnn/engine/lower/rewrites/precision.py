"""The bits of numbers: rounding to fewer, as `jax.checkpoint` does, and reading them as another type."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from funcrnn.engine.graph.nodes import GraphNode
from funcrnn.engine.lower.types import NARROW_FLOATS

_EXPONENT_GAP = 127 - 15  # between the biases of float32 and float16


def _reduce_precision(node: GraphNode, a: Array) -> Array:
    info, result = jnp.finfo(node.outputs[0].dtype), a
    if (kept := node.params["mantissa_bits"]) < info.nmant:
        whole, dropped = np.dtype(f"u{a.dtype.itemsize}").type, jnp.finfo(a.dtype).nmant - kept
        bits = lax.bitcast_convert_type(a, whole)
        to_even = bits + whole(2 ** (dropped - 1) - 1) + ((bits >> dropped) & 1)
        result = jnp.where(a != a, a, lax.bitcast_convert_type(to_even >> dropped << dropped, a.dtype))
    if node.params["exponent_bits"] < info.nexp:
        bias = 2 ** (node.params["exponent_bits"] - 1) - 1
        result = jnp.where(abs(result) < 2.0 ** (1 - bias), result * 0, result)
        result = jnp.where(abs(result) >= 2.0 ** (bias + 1), result * np.inf, result)
    return result


def bitcast(node: GraphNode, a: Array) -> Array:
    """To a type of another width, or to or from a 16-bit float, which a program holds as a float32."""
    source, target = node.inputs[0].dtype, node.outputs[0].dtype
    bits, whole = _bits_of(a, source), np.dtype(f"u{target.itemsize}")
    if target.itemsize < source.itemsize:
        shifts = range(0, 8 * source.itemsize, 8 * target.itemsize)
        bits = jnp.stack([(bits >> shift).astype(whole) for shift in shifts], -1)
    elif target.itemsize > source.itemsize:
        parts = enumerate(jnp.unstack(bits, axis=-1))
        bits = functools.reduce(lax.bitwise_or, (part.astype(whole) << 8 * source.itemsize * i for i, part in parts))
    return _from_bits(bits, target)


def _bits_of(a: Array, dtype: np.dtype) -> Array:
    bits = lax.bitcast_convert_type(a, np.dtype(f"u{a.dtype.itemsize}"))
    if dtype != np.float16:
        return (bits >> 16).astype(np.uint16) if dtype == jnp.bfloat16 else bits
    size = (bits & 0x7FFFFFFF) >> 13
    size = jnp.where(abs(a) < np.inf, size - (_EXPONENT_GAP << 10), size & 0x7FFF)
    size = jnp.where(abs(a) < 2.0**-14, (abs(a) * 2.0**24).astype(np.uint32), size)  # subnormal
    return (size | (bits >> 31 << 15)).astype(np.uint16)


def _from_bits(bits: Array, dtype: np.dtype) -> Array:
    if dtype not in NARROW_FLOATS:
        return lax.bitcast_convert_type(bits, dtype)
    bits = bits.astype(np.uint32)
    if dtype == jnp.bfloat16:
        return lax.bitcast_convert_type(bits << 16, np.float32)
    size = bits & 0x7FFF
    wide = jnp.where(size < 0x7C00, (size + (_EXPONENT_GAP << 10)) << 13, (size << 13) | 0x7F800000)
    subnormal = lax.bitcast_convert_type(size.astype(np.float32) * 2.0**-24, np.uint32)
    return lax.bitcast_convert_type(jnp.where(size < 0x400, subnormal, wide) | (bits >> 15 << 31), np.float32)


REWRITES: dict[str, Callable[..., Any]] = {"reduce_precision": _reduce_precision}
