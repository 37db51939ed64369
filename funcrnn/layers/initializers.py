"""Default initialisers. They are plain functions, so that layers which use them compare equal, and pickle."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from funcrnn.cell import check_key

Initializer = Callable[[Array, tuple[int, ...], Any], Array]

zeros: Initializer = jax.nn.initializers.zeros
ones: Initializer = jax.nn.initializers.ones


def glorot(key: Array, shape: tuple[int, ...], dtype: Any) -> Array:
    return jax.nn.initializers.glorot_uniform()(key, shape, dtype)


def lecun(key: Array, shape: tuple[int, ...], dtype: Any) -> Array:
    return jax.nn.initializers.lecun_normal()(key, shape, dtype)


def fan_in_uniform(key: Array, shape: tuple[int, ...], dtype: Any) -> Array:
    """Within ±1 / √rows, as PyTorch draws a linear layer."""
    return jax.nn.initializers.variance_scaling(1 / 3, "fan_in", "uniform")(key, shape, dtype)


def orthogonal(key: Array, shape: tuple[int, ...], dtype: Any) -> Array:
    return jax.nn.initializers.orthogonal()(key, shape, dtype)


def standard_normal(key: Array, shape: tuple[int, ...], dtype: Any) -> Array:
    return jax.random.normal(key, shape, dtype)


def draw(initializer: Initializer, key: Any, dtype: Any, *shape: int, blocks: int = 1) -> Array:
    """`blocks` draws of `shape`, side by side. They are made in float32 at least, as QR has no 16-bit form."""
    dtype = jnp.dtype(dtype or jnp.result_type(float))
    wide = dtype if dtype.itemsize >= 4 else jnp.float32
    rule = "An initialiser is a function from (key, shape, dtype) to an array, as `jax.nn.initializers.he_normal()` is"
    if not callable(initializer):
        raise TypeError(f"{rule}; received {initializer!r}.")
    draws = [initializer(block_key, shape, wide) for block_key in jax.random.split(check_key(key), blocks)]
    if callable(draws[0]):
        raise TypeError(f"{rule}; received a function that makes one. Call it first.")
    return jnp.concatenate(draws, -1).astype(dtype)
