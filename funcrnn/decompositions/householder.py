"""The QR factorisation of a real matrix by reflections, with LAPACK's signs and in its packed form."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array

from funcrnn.decompositions.linalg import at, for_each, positions


def geqrf(a: Array) -> list[Array]:
    """R, with the vector v of each reflection I - tau v v' below it; and each tau."""
    count, rows, columns = min(a.shape[-2:]), positions(a[..., :1], -2), positions(a[..., :1, :])

    def reflect(k: Any, state: tuple[Array, Array]) -> tuple[Array, Array]:
        a, taus = state
        column = at(a, k, -1)
        head, tail = at(column, k, -2), jnp.where(rows > k, column, 0)
        largest = abs(tail).max(-2, keepdims=True)
        scale = jnp.maximum(largest, abs(head))  # so that no square overflows or vanishes
        length = scale * jnp.sqrt(jnp.sum((tail / scale) ** 2, -2, keepdims=True) + (head / scale) ** 2)

        is_done = largest == 0
        diagonal = jnp.where(is_done, head, -jnp.copysign(length, head))
        tau = jnp.where(is_done, 0, (diagonal - head) / diagonal)
        v = jnp.where(rows == k, 1, tail / jnp.where(is_done, 1, head - diagonal))
        packed = jnp.where(rows < k, column, jnp.where(rows == k, diagonal, v))
        a = jnp.where(columns > k, _reflected(a, v, tau), jnp.where(columns == k, packed, a))
        return a, jnp.where(columns == k, tau, taus)

    a, taus = for_each(count, reflect, (a, jnp.zeros_like(a[..., :1, :])))
    return [a, taus[..., 0, :count]]


def product(packed: Array, taus: Array) -> Array:
    """The first columns of the product of the reflections."""
    count, rows = taus.shape[-1], positions(packed[..., :1], -2)

    def reflect(turn: Any, q: Array) -> Array:
        k = count - 1 - turn
        v = jnp.where(rows > k, at(packed, k, -1), (rows == k).astype(q.dtype))
        return _reflected(q, v, at(taus, k, -1)[..., None])

    return for_each(count, reflect, (positions(packed, -2) == positions(packed)).astype(packed.dtype))


def _reflected(a: Array, v: Array, tau: Array) -> Array:
    return a - v * (tau * jnp.sum(v * a, -2, keepdims=True))


def qr(a: Array, *, full_matrices: bool, pivoting: bool = False) -> list[Array]:
    if pivoting:
        raise NotImplementedError("a QR factorisation with pivoting has no decomposition")
    packed, taus = geqrf(a)
    return unpacked(packed, taus, full_matrices, product)


def unpacked(packed: Array, taus: Array, full_matrices: bool, multiply: Callable[[Array, Array], Array]) -> list[Array]:
    """Q and R. `multiply` does what `product` does."""
    *batch, height, width = packed.shape
    size = height if full_matrices else min(height, width)
    vectors = packed[..., :size]
    if size > width:
        vectors = jnp.concatenate([packed, jnp.zeros((*batch, height, size - width), packed.dtype)], -1)
    return [multiply(vectors, taus), jnp.triu(packed[..., :size, :])]
