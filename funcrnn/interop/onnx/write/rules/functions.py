"""Functions that ONNX lacks, or whose operators lose a tail, written in simpler ones."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from funcrnn.interop.onnx.write.primitive import operator

_ERFC_END = 11.0  # past which erfc is 0 in float32
_ERFC_DEGREE = 8  # the least at which the fit's relative error is under 2e-7


def _in_float32(function: Callable[[Array], Array]) -> Callable[[Array], Array]:
    """So that no value on the way overflows in 16 bits."""
    return lambda x: function(x.astype(jnp.float32)).astype(x.dtype)


def _logistic(x: Array) -> Array:
    """Runtimes approximate `Sigmoid` to within 1e-7, which leaves no digit of a small probability."""
    return 1 / (1 + jnp.exp(-x))


def _log1p(x: Array) -> Array:
    """Near 0, log(1 + x) = 2 atanh(x / (2 + x)), whose series never adds a small number to 1."""
    ratio = x / (2 + x)
    series = _polynomial([2 / odd for odd in (1, 3, 5, 7, 9)], ratio * ratio)
    return jnp.where(abs(x) < 0.3, ratio * series, jnp.log(1 + x))


def _expm1(x: Array) -> Array:
    series = _polynomial([1 / math.factorial(k) for k in range(1, 9)], x)
    return jnp.where(abs(x) < 0.5, x * series, jnp.exp(x) - 1)


def _erfc(x: Array) -> Array:
    """1 − erf(x) is 0 from x = 4 on. Here erfc(x) = exp(−x²) · t · p(t), with t = 2 / (2 + x) and a polynomial p."""
    size = abs(x)
    t = 2 / (2 + size)
    tail = jnp.exp(-size * size) * t * _polynomial(_erfc_coefficients(), t)
    return jnp.where(x < 0, 2 - tail, tail)


@functools.cache
def _erfc_coefficients() -> list[float]:
    def exact(t: float) -> float:
        x = 2 / t - 2
        return math.erfc(x) * math.exp(x * x) / t

    fit = np.polynomial.Chebyshev.interpolate(np.vectorize(exact), _ERFC_DEGREE, domain=[2 / (2 + _ERFC_END), 1])
    return fit.convert(kind=np.polynomial.Polynomial).coef.tolist()


def _polynomial(coefficients: list[float], x: Array) -> Array:
    """The constant term is first."""
    total: Any = coefficients[-1]
    for coefficient in reversed(coefficients[:-1]):
        total = total * x + coefficient
    return total


def _round(x: Array, *, rounding_method: Any) -> Array:
    (even,) = operator("Round", [x], [(x.shape, x.dtype)])
    if rounding_method == lax.RoundingMethod.TO_NEAREST_EVEN:
        return even
    return jnp.where(abs(x - even) == 0.5, x + jnp.sign(x) / 2, even)


def _atan2(y: Array, x: Array) -> Array:
    both_infinite = (abs(x) == jnp.inf) & (abs(y) == jnp.inf)
    slope = jnp.where(both_infinite, jnp.sign(y) * jnp.sign(x), y / x)
    slope = jnp.where((x == 0) & (y == 0), 0, slope)
    half_turn = jnp.where(_has_minus_sign(y), -math.pi, math.pi)
    return jnp.arctan(slope) + jnp.where(_has_minus_sign(x), half_turn, 0)


def _has_minus_sign(x: Array) -> Array:
    """As −0 does."""
    return (x < 0) | (1 / x < 0)


DECOMPOSITIONS: dict[str, Callable[..., Any]] = {
    "cbrt": lambda x: jnp.sign(x) * abs(x) ** (1 / 3),
    "exp2": lambda x: jnp.exp(x * math.log(2)),
    "log2": lambda x: jnp.log(x) / math.log(2),
    "logistic": _in_float32(_logistic),
    "erfc": _in_float32(_erfc),
    "log1p": _in_float32(_log1p),
    "expm1": _in_float32(_expm1),
    "round": _round,
    "atan2": _atan2,
}
