"""Factorisations of small matrices, a column at a time. Masks stand in for the shrinking corners and for row swaps."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

_LARGEST_UNROLLED = 3  # Up to here a turn's masks are constants. Past it the time to trace each turn outweighs that.
_FEWEST_ROWS_IN_PLACE = 16  # Masks are about level at 12, and at 24 take 1.4 times as long in LU and 2.8 in a solve.
_LONGEST_MASKED_ORDER = 32  # Two vectors: a swap by masks is then as quick as two loads and two stores.


def for_each(count: int, turn: Callable[[Any, Any], Any], state: Any) -> Any:
    """`fori_loop`, written out if it is short."""
    if count > _LARGEST_UNROLLED:
        return lax.fori_loop(np.int32(0), np.int32(count), turn, state)
    for k in range(count):
        state = turn(k, state)
    return state


def positions(a: Array, axis: int = -1) -> Array:
    return lax.broadcasted_iota(np.int32, a.shape, axis % a.ndim)


def first(marked: Array, axis: int = -1) -> Array:
    """Where the first true is, or else the last place."""
    return jnp.where(marked, positions(marked, axis), np.int32(marked.shape[axis] - 1)).min(axis)


def at(a: Array, k: Any, axis: int) -> Array:
    """Row or column `k`, with its axis kept."""
    if isinstance(k, int):
        return lax.index_in_dim(a, k, axis % a.ndim)
    return lax.dynamic_index_in_dim(a, k, axis % a.ndim, allow_negative_indices=False)


def _swapped(a: Array, k: Any, other: Array) -> Array:
    """With rows `k` and `other` exchanged."""
    rows = positions(a, -2)
    return jnp.where(
        rows == k, jnp.take_along_axis(a, other, -2, mode="clip"), jnp.where(rows == other, at(a, k, -2), a)
    )


def _size(a: Array) -> Array:
    """As LAPACK measures a pivot."""
    return abs(a.real) + abs(a.imag) if a.dtype.kind == "c" else abs(a)


def lu(a: Array) -> list[Array]:
    """L and U in one matrix; the row that each was swapped with; and the order of the rows."""
    if min(a.shape[-2:]) >= _FEWEST_ROWS_IN_PLACE:
        return list(jnp.vectorize(_lu_of_one, signature="(m,n)->(m,n),(k),(m)")(a))
    count, rows = min(a.shape[-2:]), positions(a[..., :1], -2)

    def eliminate(k: Any, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        a, pivots, order = state
        if not isinstance(k, int) or k < a.shape[-2] - 1:
            sizes = jnp.where(rows >= k, _size(at(a, k, -1)), -1)
            best = first((sizes == sizes.max(-2, keepdims=True)) | (sizes != sizes), -2)[..., None]
            a, pivots, order = _swapped(a, k, best), jnp.where(rows == k, best, pivots), _swapped(order, k, best)
            column, row = at(a, k, -1), at(a, k, -2)
            pivot = at(column, k, -2)
            factors, columns = column / jnp.where(pivot == 0, 1, pivot), positions(a)
            a = jnp.where((rows > k) & (columns >= k), jnp.where(columns == k, factors, a - factors * row), a)
        return a, pivots, order

    a, pivots, order = for_each(count, eliminate, (a, rows, rows))
    return [a, pivots[..., :count, 0], order[..., 0]]


def _lu_of_one(a: Array) -> tuple[Array, Array, Array]:
    """A larger matrix has its rows swapped in place, so that a turn passes over it only once."""
    count, rows, columns = min(a.shape), positions(a[:, 0]), positions(a[0])

    def eliminate(k: Array, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        a, pivots, order = state
        column = at(a, k, 1)[:, 0]
        sizes = jnp.where(rows >= k, _size(column), -1)
        best = first((sizes == sizes.max()) | (sizes != sizes))
        pivot, row = at(column, best, 0), at(a, best, 0)
        factors = jnp.where(rows == best, at(column, k, 0), column) / jnp.where(pivot == 0, 1, pivot)
        a, below = _exchanged(a, k, best), (rows > k)[:, None]
        changed = jnp.where(columns == k, factors[:, None], a - factors[:, None] * row)
        return (
            jnp.where(below & (columns >= k), changed, a),
            jnp.where(rows == k, best, pivots),
            _exchanged(order, k, best),
        )

    a, pivots, order = for_each(count, eliminate, (a, rows, rows))
    return a, pivots[:count], order


def _exchanged(a: Array, k: Array, other: Array) -> Array:
    put = functools.partial(lax.dynamic_update_index_in_dim, axis=0, allow_negative_indices=False)
    return put(put(a, at(a, other, 0), k), at(a, k, 0), other)


def pivots_to_permutation(pivots: Array, *, permutation_size: int) -> Array:
    order = lax.broadcasted_iota(np.int32, (*pivots.shape[:-1], permutation_size, 1), pivots.ndim - 1)
    if permutation_size <= _LONGEST_MASKED_ORDER:
        return for_each(pivots.shape[-1], lambda k, a: _swapped(a, k, at(pivots, k, -1)[..., None]), order)[..., 0]

    def of_one_matrix(pivots: Array, order: Array) -> Array:
        return for_each(len(pivots), lambda k, order: _exchanged(order, k, at(pivots, k, 0)[0]), order)

    return jnp.vectorize(of_one_matrix, signature="(k),(n)->(n)")(pivots, order[..., 0])


def cholesky(a: Array) -> Array:
    rows, columns = positions(a, -2), positions(a)

    def eliminate(k: Any, state: tuple[Array, Array]) -> tuple[Array, Array]:
        a, positive = state
        pivot = at(at(a, k, -1), k, -2).real
        column = at(a, k, -1) / jnp.sqrt(pivot)
        a = jnp.where(columns == k, column, jnp.where(columns > k, a - column * column.mT.conj(), a))
        return a, positive & (pivot > 0)

    a, positive = for_each(a.shape[-1], eliminate, (a, jnp.ones((*a.shape[:-2], 1, 1), bool)))
    return jnp.where(positive, jnp.where(rows >= columns, a, 0), np.nan)


def triangular_solve(
    a: Array, b: Array, *, left_side: bool, lower: bool, transpose_a: bool, conjugate_a: bool, unit_diagonal: bool
) -> Array:
    count, flipped = a.shape[-1], transpose_a == left_side
    a = a.conj() if conjugate_a else a
    a, b, lower = a.mT if flipped else a, b if left_side else b.mT, lower != flipped
    rows = positions(b, -2)

    def substitute(turn: Any, b: Array) -> Array:
        k = turn if lower else count - 1 - turn
        column = at(a, k, -1)
        solved = at(b, k, -2) if unit_diagonal else at(b, k, -2) * (1 / at(column, k, -2))
        return jnp.where(rows == k, solved, jnp.where(rows > k if lower else rows < k, b - column * solved, b))

    def gather_row(turn: Any, x: Array) -> Array:
        """With many columns, a row is better made at once from those that are done. The others are still zeros."""
        k = turn if lower else count - 1 - turn
        row = at(a, k, -2)
        known = jnp.where(positions(row) < k if lower else positions(row) > k, row, 0)
        solved = at(b, k, -2) - jnp.matmul(known, x, precision="highest")
        solved = solved if unit_diagonal else solved * (1 / at(row, k, -1))
        return lax.dynamic_update_index_in_dim(x, solved, k, x.ndim - 2, allow_negative_indices=False)

    is_wide = min(b.shape[-2:]) >= _FEWEST_ROWS_IN_PLACE
    b = for_each(count, gather_row, jnp.zeros_like(b)) if is_wide else for_each(count, substitute, b)
    return b if left_side else b.mT
