"""Dropout on what passes between layers."""

from __future__ import annotations

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from funcrnn.cell import Cell, Params, PyTree, State
from funcrnn.layers.base import Stateless, settings
from funcrnn.layers.checks import check_rate
from funcrnn.layers.products import widened


@settings
class Dropout(Stateless):
    """Zeroes each element with probability `rate`, and divides the others by 1 − rate. It is on only with a key.

    It takes any pytree, and leaves integers alone. In a stack, before a cell it drops inputs, and after it outputs.
    The mask is fresh at each step or, if `variational`, one for each sequence.

    >>> import funcrnn as fr, jax, jax.numpy as jnp
    >>> y, _ = fr.dropout(0.5).step({}, jnp.ones((4, 8)), key=jax.random.key(0))
    >>> jnp.unique(y).tolist()
    [0.0, 2.0]
    """

    rate: float
    _: dataclasses.KW_ONLY
    variational: bool = False

    def __post_init__(self) -> None:
        check_rate(self, self.rate)

    def forward(self, params: Params, x: PyTree, state: State, *, key: Array | None = None) -> tuple[Any, Any]:
        if key is None or self.rate == 0:
            return (x, None), None
        keep = params["keep"] if params and "keep" in params else self._masks(key, x)
        return (_masked(x, keep), None), keep

    def backward(self, params: Params, residuals: Any, cotangents: tuple[PyTree, None]) -> tuple[None, PyTree, None]:
        keep, (dy, _) = residuals, cotangents
        return None, dy if keep is None else _masked(dy, keep), None

    def draw_noise(self, key: Array, params: Params, x: PyTree, state: State) -> tuple[Cell, Params]:
        return self, {"keep": self._masks(key, x)} if self.variational else params

    def _masks(self, key: Array, x: PyTree) -> list[Array | None]:
        return [
            keep_mask(jax.random.fold_in(key, position), self.rate, leaf.shape)
            if jnp.issubdtype(leaf.dtype, jnp.floating)
            else None
            for position, leaf in enumerate(jax.tree.leaves(x))
        ]


def happens(key: Array, rate: float, shape: tuple[int, ...]) -> Array:
    """True with probability `rate`. The draw is the same with and without 64-bit types."""
    return jax.random.uniform(key, shape, jnp.float32) < float(rate)


def keep_mask(key: Array, rate: float, shape: tuple[int, ...]) -> Array:
    """0 with probability `rate`, else 1 / (1 − rate)."""
    return jnp.where(happens(key, rate, shape), 0, jnp.asarray(1 / (1 - float(rate)), jnp.result_type(float)))


def with_mask(x: Array, keep: Array) -> Array:
    wide = widened(x)
    return (wide * keep.astype(wide.dtype)).astype(jnp.result_type(x))


def _masked(x: PyTree, masks: list[Array | None]) -> PyTree:
    leaves, structure = jax.tree.flatten(x)
    pairs = zip(leaves, masks, strict=True)
    return structure.unflatten(leaf if keep is None else with_mask(leaf, keep) for leaf, keep in pairs)
