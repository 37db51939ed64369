"""Default initialisers. They are plain functions, so that layers which use them compare equal, and pickle."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from funcrnn.cell import check_key
from funcrnn.layers.base import Builtin, settings

Initializer = Callable[[Array, tuple[int, ...], Any], Array]

zeros: Initializer = jax.nn.initializers.zeros
ones: Initializer = jax.nn.initializers.ones


def glorot(key: Array, shape: tuple[int, ...], dtype: Any) -> Array:
    return jax.nn.initializers.glorot_uniform()(key, shape, dtype)


def orthogonal(key: Array, shape: tuple[int, ...], dtype: Any) -> Array:
    return jax.nn.initializers.orthogonal()(key, shape, dtype)


def standard_normal(key: Array, shape: tuple[int, ...], dtype: Any) -> Array:
    return jax.random.normal(key, shape, dtype)


@settings
class Parametric(Builtin):
    """A layer with parameters, of type `dtype`: by default JAX's default float."""

    _: dataclasses.KW_ONLY
    dtype: Any = None

    def __post_init__(self) -> None:
        if self.dtype is not None and not jnp.issubdtype(self.dtype, jnp.floating):
            raise TypeError(f"{self.constructor}: `dtype` must be a floating-point type; received {self.dtype!r}.")
        self._settle(dtype=None if self.dtype is None else jnp.dtype(self.dtype).name)

    def draw(self, initializer: Initializer, key: Any, *shape: int, blocks: int = 1) -> Array:
        """`blocks` draws of `shape`, side by side. They are made in float32 at least, as QR has no 16-bit form."""
        dtype = jnp.dtype(self.dtype or jnp.result_type(float))
        wide = dtype if dtype.itemsize >= 4 else jnp.float32
        draws = [initializer(block_key, shape, wide) for block_key in jax.random.split(check_key(key), blocks)]
        return jnp.concatenate(draws, -1).astype(dtype)
