"""Special functions that are seldom on a loop's critical path, in terms of elementary ones."""

from __future__ import annotations

import functools
import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

_BESSEL_SEAM = 8.0  # Below it the fits are in x, and above it in 1 / x. Here the two need about as many terms.
_BESSEL_TERMS = {4: 18, 8: 32}  # For each size of float, enough for the last term to be under its rounding error.
_DIRECT_TERMS = 10  # After so many terms of zeta's series, the corrections below reach the precision of float64.
_BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6, -3617 / 510, 43867 / 798, -174611 / 330)


def bessel_i0e(x: Array) -> Array:
    return _scaled_bessel(0, x)


def bessel_i1e(x: Array) -> Array:
    return _scaled_bessel(1, x)


def _scaled_bessel(order: int, x: Array) -> Array:
    """exp(-|x|) I(x), from one Chebyshev series for small x and one for large."""
    near, far = _bessel_series(order, _BESSEL_TERMS[max(x.dtype.itemsize, 4)])
    size = abs(x)
    small = _chebyshev(near, size * (2 / _BESSEL_SEAM) - 1)
    large = _chebyshev(far, 2 * _BESSEL_SEAM / size - 1) / jnp.sqrt(size)
    if order:
        small, large = small * x, large * jnp.sign(x)
    return jnp.where(size <= _BESSEL_SEAM, small, large)


@functools.cache
def _bessel_series(order: int, terms: int) -> tuple[list[float], list[float]]:
    angles = (np.arange(4096) + 0.5) * (math.pi / 4096)

    def over_power(x: np.ndarray) -> np.ndarray:
        """exp(-x) I(x) / x^order, as the mean of a smooth periodic function, for which equal steps are best."""
        return np.mean(np.exp(-2 * x[:, None] * np.sin(angles / 2) ** 2) * np.sin(angles) ** (2 * order), 1)

    def near(t: np.ndarray) -> np.ndarray:
        return over_power((t + 1) * (_BESSEL_SEAM / 2))

    def far(t: np.ndarray) -> np.ndarray:
        x = 2 * _BESSEL_SEAM / (t + 1)
        return over_power(x) * x ** (order + 0.5)

    fit: Any = np.polynomial.chebyshev.chebinterpolate
    return fit(near, terms - 1).tolist(), fit(far, terms - 1).tolist()


def _chebyshev(coefficients: list[float], t: Array) -> Array:
    """Clenshaw's recurrence."""
    last, before = jnp.zeros_like(t), jnp.zeros_like(t)
    for coefficient in coefficients[:0:-1]:
        last, before = 2 * t * last + (coefficient - before), last
    return t * last + (coefficients[0] - before)


def sinpi(x: Array) -> Array:
    """Whole turns are taken off exactly, so the zeros are exact."""
    rest = x - 2 * jnp.round(x / 2)
    size = jnp.sin(math.pi * jnp.minimum(abs(rest), 1 - abs(rest)))
    return jnp.where(size == 0, 0 * x, size * jnp.sign(rest))


def cospi(x: Array) -> Array:
    return jnp.sin(math.pi * (0.5 - abs(x - 2 * jnp.round(x / 2))))


def atanpi(x: Array) -> Array:
    return jnp.arctan(x) / math.pi


def zeta(s: Array, q: Array) -> Array:
    """Hurwitz's sum of (q + k)^-s: its first terms, and then the rest by the formula of Euler and Maclaurin."""
    s, q = jnp.broadcast_arrays(s, q)
    end = q + _DIRECT_TERMS
    rest, factor = end / (s - 1) + 0.5, s / end
    for k, bernoulli in enumerate(_BERNOULLI, 1):
        rest += bernoulli / math.factorial(2 * k) * factor
        factor *= (s + (2 * k - 1)) * (s + 2 * k) / (end * end)
    power = end**-s
    total = sum(((q + k) ** -s for k in reversed(range(_DIRECT_TERMS))), jnp.where(power == 0, 0, power * rest))

    at_pole = (q <= 0) & (q == jnp.floor(q))
    total = jnp.where(at_pole, jnp.where(lax.rem(s, jnp.full_like(s, 2)) == 0, np.inf, np.nan), total)
    undefined = (s < 1) | ((q <= 0) & (s != jnp.floor(s)))
    return jnp.where(s == 1, np.inf, jnp.where(undefined, np.nan, total))


def polygamma(order: Array, x: Array) -> Array:
    order, x = jnp.broadcast_arrays(order, x)
    sign = 2 * lax.rem(order, jnp.full_like(order, 2)) - 1
    result = jnp.where(order == 0, lax.digamma(x), sign * jnp.exp(lax.lgamma(order + 1)) * zeta(order + 1, x))
    return jnp.where((order < 0) | (order != jnp.floor(order)), np.nan, result)
