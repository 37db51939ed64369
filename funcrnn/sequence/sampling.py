"""Draws the next token from logits."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

_INFINITY_BITS = 0x7F800000


def seeds_of(key: Array, rows: int, times: Array) -> Array:
    """(B, T, 2), so that a step's draws do not depend on how the steps are cut into loops."""
    return jax.vmap(lambda time: jax.random.bits(jax.random.fold_in(key, time), (rows, 2), jnp.uint32), 0, 1)(times)


def drawn(logits: Array, seeds: Array | None, temperature: Any, top_k: Any, top_p: Any) -> Array:
    """(B,) tokens from (B, V) logits: the likeliest if there are no seeds. `top_p` acts on what `top_k` leaves."""
    if seeds is None:
        return lax.argmax(logits, 1, jnp.int32)
    logits = logits.astype(jnp.float32)
    gaps = (logits.max(1, keepdims=True) - logits) / jnp.maximum(temperature, jnp.finfo(jnp.float32).tiny)
    if top_k is not None:
        gaps = _smallest(gaps, jnp.ones_like(gaps), top_k)
    if top_p is not None:
        weights = jnp.exp(-gaps)
        gaps = _smallest(gaps, weights, top_p * weights.sum(1, keepdims=True))
    keys = jax.random.wrap_key_data(seeds, impl="threefry2x32")
    noise = jax.vmap(lambda key: jax.random.gumbel(key, gaps.shape[1:], jnp.float32))(keys)
    return lax.argmax(noise - gaps, 1, jnp.int32)


def _smallest(gaps: Array, weights: Array, needed: Any) -> Array:
    """Keeps the smallest gaps until their weights add up to `needed`, with any that tie; the others become infinite.

    Floats of 0 or more are ordered as their bits are, so 31 halvings find the bound exactly. A sort takes far longer.
    """
    bits = lax.bitcast_convert_type(jnp.abs(gaps), jnp.int32)

    def halve(_: Any, bounds: tuple[Array, Array]) -> tuple[Array, Array]:
        low, high = bounds
        middle = low + ((high - low) >> 1)
        enough = jnp.where(bits <= middle, weights, 0).sum(1, keepdims=True) >= needed
        return jnp.where(enough, low, middle + 1), jnp.where(enough, middle, high)

    low = jnp.zeros_like(bits[:, :1])
    return jnp.where(bits <= lax.fori_loop(0, 31, halve, (low, low + _INFINITY_BITS))[1], gaps, jnp.inf)
