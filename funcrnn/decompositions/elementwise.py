"""Elementwise primitives that are short formulas in the others."""

from __future__ import annotations

from typing import Any

import jax.numpy as jnp
from jax import Array


def clamp(low: Array, x: Array, high: Array) -> Array:
    return jnp.minimum(jnp.maximum(low, x), high)


def ne(a: Array, b: Array) -> Array:
    return ~(a == b)


def is_finite(x: Array) -> Array:
    return abs(x) < jnp.inf


def fmuladd(a: Array, b: Array, c: Array) -> Array:
    return a * b + c


def integer_pow(x: Array, *, y: int) -> Array:
    if y < 0:
        return 1 / integer_pow(x, y=-y)
    if y < 2:
        return x if y else jnp.ones_like(x)
    half = integer_pow(x, y=y // 2)
    return half * half * x if y % 2 else half * half


def one_minus_square(x: Array) -> Array:
    """As a product, which keeps its digits near 1."""
    return (1 + x) * (1 - x)


def polynomial(x: Array, *coefficients: Any, unroll: Any = None) -> Array:
    """The constant term is first."""
    total = coefficients[-1]
    for coefficient in reversed(coefficients[:-1]):
        total = total * x + coefficient
    return jnp.broadcast_arrays(total, x)[0]


def rsqrt(x: Array) -> Array:
    return 1 / jnp.sqrt(x)


def square(x: Array) -> Array:
    return x * x
