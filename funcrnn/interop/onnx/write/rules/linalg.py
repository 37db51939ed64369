"""Factorisations of small matrices, as filters need. ONNX has none, so they are written out a column at a time."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array

from funcrnn.interop.errors import Refusal

MAX_SIZE = 32


def _size(a: Array) -> int:
    if a.shape[-1] != a.shape[-2] or a.shape[-1] > MAX_SIZE:
        raise Refusal(f"ONNX cannot express a factorisation or a solve, but of square matrices up to {MAX_SIZE} wide")
    return a.shape[-1]


def _cholesky(a: Array) -> Array:
    columns, rows = [], jnp.arange(_size(a))
    for k in range(len(rows)):
        columns.append(jnp.where(rows >= k, a[..., :, k] / jnp.sqrt(a[..., k, k, None]), 0))
        a = a - columns[-1][..., :, None] * columns[-1][..., None, :]
    return jnp.stack(columns, -1)


def _triangular_solve(
    a: Array, b: Array, *, left_side: bool, lower: bool, transpose_a: bool, conjugate_a: bool, unit_diagonal: bool
) -> Array:
    a = jnp.tril(a) if lower else jnp.triu(a)
    a, lower = (a.mT, not lower) if transpose_a == left_side else (a, lower)
    b, solved = b if left_side else b.mT, {}
    for k in range(_size(a))[:: 1 if lower else -1]:
        solved[k] = b[..., k, :] if unit_diagonal else b[..., k, :] / a[..., k, k, None]
        b = b - a[..., :, k, None] * solved[k][..., None, :]
    return jnp.stack([solved[k] for k in sorted(solved)], -2 if left_side else -1)


def _swapped(k: int, pivot: Array, rows: Array) -> Array:
    """The order of the rows, once row k has changed places with the pivot's."""
    return jnp.where(rows == k, pivot[..., None], jnp.where(rows == pivot[..., None], k, rows))


def _lu(a: Array) -> list[Array]:
    rows, pivots = jnp.arange(_size(a), dtype=jnp.int32), []
    for k in range(len(rows)):
        pivots.append(jnp.argmax(jnp.where(rows >= k, abs(a[..., :, k]), -1), -1).astype(jnp.int32))
        a = jnp.take_along_axis(a, _swapped(k, pivots[-1], rows)[..., None], -2, mode="clip")
        factors = (a[..., :, k] / jnp.where(a[..., k, k] == 0, 1, a[..., k, k])[..., None])[..., None]
        reduced = jnp.where(rows == k, factors, a - factors * a[..., k, None, :])
        a = jnp.where((rows[:, None] > k) & (rows >= k), reduced, a)
    return [a, jnp.stack(pivots, -1), _permutation(jnp.stack(pivots, -1), permutation_size=len(rows))]


def _permutation(pivots: Array, *, permutation_size: int) -> Array:
    rows = jnp.arange(permutation_size, dtype=pivots.dtype)
    order = jnp.broadcast_to(rows, (*pivots.shape[:-1], permutation_size))
    for k in range(pivots.shape[-1]):
        order = jnp.take_along_axis(order, _swapped(k, pivots[..., k], rows), -1, mode="clip")
    return order


DECOMPOSITIONS: dict[str, Callable[..., Any]] = {
    "cholesky": _cholesky,
    "triangular_solve": _triangular_solve,
    "lu": _lu,
    "lu_pivots_to_permutation": _permutation,
}
