"""What stands in for the values of rows that do not count at a step."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp

from funcrnn.values import by_row


def fill_inactive(tree: Any, active: jax.Array, time_axis: int, reverse: bool) -> Any:
    """Sequences with a gradient-free copy of the row's first active step, in running order, at its other steps."""
    first = first_active(tree, active, time_axis, reverse)
    return by_row(active, tree, jax.tree.map(lambda leaf: jnp.expand_dims(leaf, time_axis), first))


def first_active(tree: Any, active: jax.Array, time_axis: int, reverse: bool) -> Any:
    """Each row's first active step, without its gradient."""
    times = jnp.argmax(jnp.flip(active, time_axis) if reverse else active, time_axis)
    times = active.shape[time_axis] - 1 - times if reverse else times
    at_times = jax.vmap(lambda row, time: jax.lax.dynamic_index_in_dim(row, time, keepdims=False), (1 - time_axis, 0))
    first = jax.tree.map(lambda leaf: at_times(jax.lax.stop_gradient(leaf), times), tree)
    return or_another_row(first, active.any(time_axis))


def or_another_row(tree: Any, valid: jax.Array) -> Any:
    """A gradient-free `tree` in which the rows that are not valid repeat one that is, or else hold ones (or id 0)."""
    tree = jax.lax.stop_gradient(tree)
    found, row = first_valid_row(valid, tree)

    def or_plain(leaf: jax.Array) -> jax.Array:
        if jnp.issubdtype(leaf.dtype, jnp.inexact):
            return jnp.where(found & jnp.isfinite(leaf), leaf, jnp.ones_like(leaf))
        return jnp.where(found, leaf, jnp.zeros_like(leaf)) if jnp.issubdtype(leaf.dtype, jnp.integer) else leaf

    return by_row(valid, tree, jax.tree.map(or_plain, row))


def _first_valid_row(valid: jax.Array, tree: Any) -> tuple[jax.Array, Any]:
    row = jnp.argmax(valid)
    return valid.any(), jax.tree.map(lambda leaf: jax.lax.dynamic_index_in_dim(leaf, row, keepdims=False), tree)


first_valid_row = jax.custom_batching.custom_vmap(_first_valid_row)
"""Whether any row is valid, and the first that is. Under `vmap` it looks in every copy: they may share a gradient."""


@first_valid_row.def_vmap
def _in_any_copy(size: int, mapped: Any, valid: jax.Array, tree: Any) -> tuple[Any, Any]:
    arguments = jax.tree.map(lambda a, on: a if on else jax.lax.broadcast(a, (size,)), [valid, tree], list(mapped))
    if not mapped[0] or not size:  # each copy has a row of its own, if any has
        results = jax.vmap(_first_valid_row)(*arguments)
        return results, jax.tree.map(lambda _: True, results)
    results = first_valid_row(*jax.tree.map(lambda a: jax.lax.collapse(a, 0, 2), arguments))
    return results, jax.tree.map(lambda _: False, results)
