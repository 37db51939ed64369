"""What stands in for the values of rows that do not count at a step."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from funcrnn.engine.trace.loop import FlatFunction, Loop


def with_unwritten_filled(loop: Loop, run: FlatFunction) -> FlatFunction:
    """`run`, for a backend that computes on skipped rows too: a zero there could turn into NaN, and 0 · NaN is NaN."""

    def filled(*operands: Any) -> Sequence[Any]:
        constants, carry, xs = loop.split_operands(operands)
        if loop.active is not None:
            active = jnp.moveaxis(xs[loop.active], loop.x_axes[loop.active], 0)
            for i in loop.unwritten:
                # With one row, a residual need not have a row axis.
                xs[i] = fill_inactive(xs[i], active[:, 0] if loop.rows == 1 else active)
        return run(*constants, *carry, *xs)

    return filled


def fill_inactive(array: jax.Array, active: jax.Array) -> jax.Array:
    """`array`, with a gradient-free copy of its first active entry wherever `active`, on its leading axes, is false."""
    if not isinstance(active.size, int) or active.size:
        first = jnp.unravel_index(jnp.argmax(active), active.shape)
        sample = jax.lax.stop_gradient(array)[first]
        if jnp.issubdtype(array.dtype, jnp.inexact):
            sample = jnp.where(active.any() & jnp.isfinite(sample), sample, jnp.ones_like(sample))
        elif jnp.issubdtype(array.dtype, jnp.integer):
            sample = jnp.where(active.any(), sample, jnp.zeros_like(sample))
        where = jnp.expand_dims(active, range(active.ndim, array.ndim))
        return jnp.where(where, array, jnp.expand_dims(sample, range(active.ndim)))
    return array
