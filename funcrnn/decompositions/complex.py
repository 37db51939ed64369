"""Complex arithmetic on pairs of real arrays. An argument that is complex comes as a list or tuple of two."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

Pair = tuple[Array, Array] | list[Array]


def as_pair(a: Any) -> Pair:
    return a if isinstance(a, list | tuple) else (a, jnp.zeros_like(a))


def multiply(a: Pair, b: Pair, times: Callable[[Array, Array], Array] = jnp.multiply) -> Pair:
    return times(a[0], b[0]) - times(a[1], b[1]), times(a[0], b[1]) + times(a[1], b[0])


def _divide(a: Pair, b: Pair) -> Pair:
    """Scaled, so that the squares neither overflow nor vanish."""
    scale = jnp.maximum(abs(b[0]), abs(b[1]))
    real, imaginary = (jnp.where(jnp.isinf(part), jnp.sign(part), part / scale) for part in b)
    size, product = real * b[0] + imaginary * b[1], multiply(a, (real, -imaginary))
    return [jnp.where(scale == 0, own / b[0], part / size) for own, part in zip(a, product, strict=True)]


def _exp(a: Pair) -> Pair:
    size = jnp.exp(a[0])
    return size * jnp.cos(a[1]), jnp.where(a[1] == 0, a[1], size * jnp.sin(a[1]))


def _expm1(a: Pair) -> Pair:
    return jnp.expm1(a[0]) * jnp.cos(a[1]) - 2 * jnp.sin(a[1] / 2) ** 2, _exp(a)[1]


def _log(a: Pair) -> Pair:
    return jnp.log(jnp.hypot(*a)), jnp.arctan2(a[1], a[0])


def _log1p(a: Pair) -> Pair:
    """Near 0, |1 + a|² - 1 is worked out without adding 1."""
    real, angle = _log((1 + a[0], a[1]))
    is_small = jnp.maximum(abs(a[0]), abs(a[1])) < 0.5
    return jnp.where(is_small, jnp.log1p(a[0] * (2 + a[0]) + a[1] * a[1]) / 2, real), angle


def _pow(a: Pair, exponent: Any) -> Pair:
    b = [part.astype(a[0].dtype) for part in as_pair(exponent)]
    real, imaginary = _exp(multiply(b, _log(a)))
    is_one = (b[0] == 0) & (b[1] == 0)
    is_zero = (a[0] == 0) & (a[1] == 0) & (b[0] > 0) & (b[1] == 0)
    return jnp.where(is_one, 1, jnp.where(is_zero, 0, real)), jnp.where(is_one | is_zero, 0, imaginary)


def _polynomial(x: Any, *coefficients: Any) -> Pair:
    total = as_pair(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = [p + c for p, c in zip(multiply(total, as_pair(x)), as_pair(coefficient), strict=True)]
    return jnp.broadcast_arrays(*total, as_pair(x)[0])[:2]


def _tan(a: Pair) -> Pair:
    imaginary, real = _tanh((a[1], a[0]))
    return real, imaginary


def _sqrt(a: Pair) -> Pair:
    """As in XLA, the root of a negative number is the upper one, whatever the sign of its zero."""
    large = jnp.sqrt(jnp.hypot(*a) / 2 + abs(a[0]) / 2)
    small = jnp.where(large == 0, 0, abs(a[1]) / (2 * large))
    return jnp.where(a[0] >= 0, large, small), jnp.where(a[0] >= 0, small, large) * jnp.where(a[1] < 0, -1, 1)


def _tanh(a: Pair) -> Pair:
    real, tangent = jnp.tanh(a[0]), jnp.tan(a[1])
    size = 1 + (real * tangent) ** 2
    return real * (1 + tangent**2) / size, tangent / jnp.cosh(a[0]) ** 2 / size


def power(a: Pair, exponent: int) -> Pair:
    if exponent < 2:
        one = as_pair(jnp.ones_like(a[0]))
        return a if exponent == 1 else _divide(one, power(a, -exponent)) if exponent else one
    half = power(multiply(a, a), exponent // 2)
    return multiply(half, a) if exponent % 2 else half


def _sign(a: Pair) -> Pair:
    size = jnp.hypot(*a)
    return [jnp.where(size == 0, 0, part / size) for part in a]


def convert(a: Any, dtype: Any, part_type: Any) -> Any:
    """To `dtype`, whose real and imaginary parts are held as `part_type`."""
    real, imaginary = as_pair(a)
    if dtype.kind == "c":
        return real.astype(part_type), imaginary.astype(part_type)
    return (real != 0) | (imaginary != 0) if dtype.kind == "b" else real.astype(part_type)


def fft(a: Any, *, fft_type: Any, fft_lengths: Any) -> Any:
    """Along one axis, as a product with the transforms of the unit vectors."""
    parts = a if isinstance(a, list | tuple) else (a,)
    transform, units = getattr(np.fft, fft_type.name.lower()), np.eye(parts[0].shape[-1])
    matrices = [transform(unit * units, *fft_lengths) for unit in (1, 1j)[: len(parts)]]
    real, imaginary = (
        sum(p @ take(m).astype(p.dtype) for p, m in zip(parts, matrices, strict=True)) for take in (np.real, np.imag)
    )
    return (real, imaginary) if np.iscomplexobj(matrices[0]) else real


FUNCTIONS: dict[str, Callable[..., Any]] = {
    "complex": jnp.broadcast_arrays,
    "real": lambda a: a[0],
    "imag": lambda a: a[1],
    "conj": lambda a: (as_pair(a)[0], -as_pair(a)[1]),
    "abs": lambda a: jnp.hypot(*a),
    "sign": _sign,
    "eq": lambda a, b: (a[0] == b[0]) & (a[1] == b[1]),
    "ne": lambda a, b: (a[0] != b[0]) | (a[1] != b[1]),
    "mul": lambda a, b: multiply(as_pair(a), as_pair(b)),
    "square": lambda a: multiply(a, a),
    "div": _divide,
    "exp": _exp,
    "expm1": _expm1,
    "log": _log,
    "log1p": _log1p,
    "log2": lambda a: [part / math.log(2) for part in _log(a)],
    "exp2": lambda a: _exp([part * math.log(2) for part in a]),
    "pow": _pow,
    "polynomial": _polynomial,
    "sqrt": _sqrt,
    "rsqrt": lambda a: power(_sqrt(a), -1),
    "sin": lambda a: (lax.sin(a[0]) * lax.cosh(a[1]), lax.cos(a[0]) * lax.sinh(a[1])),
    "cos": lambda a: (lax.cos(a[0]) * lax.cosh(a[1]), -lax.sin(a[0]) * lax.sinh(a[1])),
    "tan": _tan,
    "sinh": lambda a: (lax.sinh(a[0]) * lax.cos(a[1]), lax.cosh(a[0]) * lax.sin(a[1])),
    "cosh": lambda a: (lax.cosh(a[0]) * lax.cos(a[1]), lax.sinh(a[0]) * lax.sin(a[1])),
    "tanh": _tanh,
}
"""The primitives whose parameters change no value, by name."""
