"""Checkpointing over time: only the states between chunks are kept, and the backward pass runs each chunk again."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.lax import scan  # by name, since a user may put `fr.scan` in its place

from funcrnn.cell import PyTree, State

RunChunk = Callable[[Any, int, PyTree, State, bool], tuple[PyTree, State]]
"""`(number of the first step, steps, sequences, state, whether it runs first) -> (ys, state)`."""


def run_in_chunks(
    run: RunChunk, sequences: PyTree, state: State, steps: int, length: int, axis: int, reverse: bool
) -> tuple[PyTree, State]:
    count = (steps - 1) // length
    odd = steps - count * length

    def chunk(size: int, is_first: bool) -> Callable[[State, Any], Any]:
        return lambda state, piece: run(piece[0], size, piece[1], state, is_first)[::-1]

    def cut(start: int, size: int) -> PyTree:
        return jax.tree.map(lambda leaf: jax.lax.slice_in_dim(leaf, start, start + size, axis=axis), sequences)

    def split(leaf: jax.Array) -> jax.Array:
        return jnp.moveaxis(leaf.reshape(*leaf.shape[:axis], count, length, *leaf.shape[axis + 1 :]), axis, 0)

    def join(first: jax.Array, rest: jax.Array) -> jax.Array:
        rest = jax.lax.collapse(jnp.moveaxis(rest, 0, axis), axis, axis + 2)
        return jnp.concatenate((rest, first) if reverse else (first, rest), axis)

    # The first chunk to run takes the odd steps, and turns a state of None into one that a scan can carry.
    odd_start, rest_start = (count * length, 0) if reverse else (0, odd)
    state, first_ys = jax.checkpoint(chunk(odd, True))(state, (jnp.int32(odd_start), cut(odd_start, odd)))
    if not count:
        return first_ys, state
    pieces = (
        rest_start + length * jnp.arange(count, dtype=jnp.int32),
        jax.tree.map(split, cut(rest_start, count * length)),
    )
    state, ys = scan(jax.checkpoint(chunk(length, False), prevent_cse=False), state, pieces, reverse=reverse)
    return jax.tree.map(join, first_ys, ys), state
