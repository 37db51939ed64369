"""Tridiagonal systems, by elimination with partial pivoting, as in LAPACK's `gtsv`.

The matrix is factorised apart from the right-hand side. Each of the two substitutions then waits for one product a row.
"""

from __future__ import annotations

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax


class Factors(NamedTuple):
    """With the rows first, and a last axis of 1. Row k was either `swapped` with the next or not; then `multiples` of
    it were taken from the other. U has `inverse` over its diagonal, and over that `first` and `second` above it."""

    swapped: Array
    multiples: Array
    inverse: Array
    first: Array
    second: Array


def solve(lower: Array, diagonal: Array, upper: Array, b: Array, *, perturb_singular: bool = False) -> Array:
    if perturb_singular:
        raise NotImplementedError("a tridiagonal solve that perturbs a singular matrix has no decomposition")
    return _substituted(_factorised(lower, diagonal, upper), b)


def _factorised(lower: Array, diagonal: Array, upper: Array) -> Factors:
    lower, diagonal, upper = (jnp.moveaxis(a, -1, 0)[..., None] for a in (lower, diagonal, upper))
    upper = jnp.concatenate([upper[:-1], jnp.zeros_like(upper[:1])])  # the last lies outside the matrix

    def eliminate(row: tuple[Array, Array], below: tuple[Array, ...]) -> tuple[tuple[Array, Array], tuple[Array, ...]]:
        above = (*row, jnp.zeros_like(row[0]))
        swapped = abs(above[0]) < abs(below[0])
        pivot = [jnp.where(swapped, b, a) for a, b in zip(above, below, strict=True)]
        other = [jnp.where(swapped, a, b) for a, b in zip(above, below, strict=True)]
        multiple = other[0] / pivot[0]
        return (other[1] - multiple * pivot[1], other[2] - multiple * pivot[2]), (swapped, multiple, *pivot)

    (last, _), rows = lax.scan(eliminate, (diagonal[0], upper[0]), (lower[1:], diagonal[1:], upper[1:]))
    swapped, multiples, pivots, first, second = rows
    is_singular = (last == 0) | (pivots == 0).any(0)
    inverse = jnp.where(is_singular, np.nan, 1 / jnp.concatenate([pivots, last[None]]))
    return Factors(swapped, multiples, inverse, first * inverse[:-1], second * inverse[:-1])


def _substituted(factors: Factors, b: Array) -> Array:
    swapped, b = factors.swapped, jnp.moveaxis(b, -2, 0)
    kept, added = jnp.where(swapped, 1, -factors.multiples), jnp.where(swapped, -factors.multiples, 1)

    def forward(row: Array, given: tuple[Array, Array]) -> tuple[Array, Array]:
        return given[1] + given[0] * row, row

    last, rows = lax.scan(forward, b[0], (kept, added * b[1:]))
    last, rows = last * factors.inverse[-1], jnp.where(swapped, b[1:], rows) * factors.inverse[:-1]

    def backward(later: tuple[Array, Array], given: tuple[Array, ...]) -> tuple[tuple[Array, Array], Array]:
        row, first, second = given
        x = (row - second * later[1]) - first * later[0]
        return (x, later[0]), x

    _, x = lax.scan(backward, (last, jnp.zeros_like(last)), (rows, factors.first, factors.second), reverse=True)
    return jnp.moveaxis(jnp.concatenate([x, last[None]]), 0, -2)
