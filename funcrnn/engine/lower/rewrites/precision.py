"""Rounding to fewer bits, which `jax.checkpoint` also puts around what it saves."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from funcrnn.engine.graph.nodes import GraphNode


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


REWRITES: dict[str, Callable[..., Any]] = {"reduce_precision": _reduce_precision}
