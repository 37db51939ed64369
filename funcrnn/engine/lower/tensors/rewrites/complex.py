"""Complex arithmetic on pairs of real arrays. An argument that is complex comes as a list of two."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from funcrnn.engine.lower.tensors.types import held_as
from funcrnn.engine.trace.graph import GraphNode

Pair = tuple[Array, Array] | list[Array]
LONGEST_FFT = 64


def _pair(a: Any) -> Pair:
    return a if isinstance(a, list | tuple) else (a, jnp.zeros_like(a))


def _multiply(a: Pair, b: Pair, times: Callable[[Array, Array], Array] = jnp.multiply) -> Pair:
    return times(a[0], b[0]) - times(a[1], b[1]), times(a[0], b[1]) + times(a[1], b[0])


def _divide(a: Pair, b: Pair) -> Pair:
    """Scaled, so that the squares neither overflow nor vanish."""
    scale = jnp.maximum(abs(b[0]), abs(b[1]))
    real, imaginary = (jnp.where(jnp.isinf(part), jnp.sign(part), part / scale) for part in b)
    size, product = real * b[0] + imaginary * b[1], _multiply(a, (real, -imaginary))
    return [jnp.where(scale == 0, own / b[0], part / size) for own, part in zip(a, product, strict=True)]


def _exp(a: Pair) -> Pair:
    size = jnp.exp(a[0])
    return size * jnp.cos(a[1]), jnp.where(a[1] == 0, a[1], size * jnp.sin(a[1]))


def _expm1(a: Pair) -> Pair:
    return jnp.expm1(a[0]) * jnp.cos(a[1]) - 2 * jnp.sin(a[1] / 2) ** 2, _exp(a)[1]


def _log(a: Pair) -> Pair:
    return jnp.log(jnp.hypot(*a)), jnp.arctan2(a[1], a[0])


def _sqrt(a: Pair) -> Pair:
    """As in XLA, the root of a negative number is the upper one, whatever the sign of its zero."""
    large = jnp.sqrt(jnp.hypot(*a) / 2 + abs(a[0]) / 2)
    small = jnp.where(large == 0, 0, abs(a[1]) / (2 * large))
    return jnp.where(a[0] >= 0, large, small), jnp.where(a[0] >= 0, small, large) * jnp.where(a[1] < 0, -1, 1)


def _tanh(a: Pair) -> Pair:
    real, tangent = jnp.tanh(a[0]), jnp.tan(a[1])
    size = 1 + (real * tangent) ** 2
    return real * (1 + tangent**2) / size, tangent / jnp.cosh(a[0]) ** 2 / size


def _power(a: Pair, exponent: int) -> Pair:
    if exponent < 2:
        one = _pair(jnp.ones_like(a[0]))
        return a if exponent == 1 else _divide(one, _power(a, -exponent)) if exponent else one
    half = _power(_multiply(a, a), exponent // 2)
    return _multiply(half, a) if exponent % 2 else half


def _sign(a: Pair) -> Pair:
    size = jnp.hypot(*a)
    return [jnp.where(size == 0, 0, part / size) for part in a]


def _convert(node: GraphNode, a: Any) -> Any:
    (real, imaginary), dtype = _pair(a), node.outputs[0].dtype
    if dtype.kind == "c":
        return real.astype(held_as(dtype)), imaginary.astype(held_as(dtype))
    return (real != 0) | (imaginary != 0) if dtype.kind == "b" else real.astype(held_as(dtype))


def _bilinear(node: GraphNode, a: Any, b: Any) -> Pair:
    dtype = held_as(node.outputs[0].dtype)
    return _multiply(_pair(a), _pair(b), lambda x, y: node.apply(x, y, preferred_element_type=dtype)[0])


def _gather(node: GraphNode, a: Pair, indices: Array) -> Pair:
    fill = complex(node.params["fill_value"] or 0)
    return [node.apply(part, indices, fill_value=own)[0] for part, own in zip(a, (fill.real, fill.imag), strict=True)]


def _fft(node: GraphNode, a: Any) -> Any:
    """A short transform is a product with its matrix."""
    kind, (length,), a = node.params["fft_type"].name, node.params["fft_lengths"], _pair(a)
    transform, basis = getattr(np.fft, kind.lower()), np.eye(a[0].shape[-1])

    def times(x: Array, matrix: Any) -> Array:
        return x @ matrix.astype(x.dtype)

    if kind == "IRFFT":
        return times(a[0], transform(basis, length)) + times(a[1], transform(1j * basis, length))
    return _multiply(a, (transform(basis).real, transform(basis).imag), times)


def _on_parts(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda _, *arguments: function(*arguments)


_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "complex": jnp.broadcast_arrays,
    "real": lambda a: a[0],
    "imag": lambda a: a[1],
    "conj": lambda a: (_pair(a)[0], -_pair(a)[1]),
    "abs": lambda a: jnp.hypot(*a),
    "sign": _sign,
    "eq": lambda a, b: (a[0] == b[0]) & (a[1] == b[1]),
    "ne": lambda a, b: (a[0] != b[0]) | (a[1] != b[1]),
    "mul": lambda a, b: _multiply(_pair(a), _pair(b)),
    "square": lambda a: _multiply(a, a),
    "div": _divide,
    "exp": _exp,
    "expm1": _expm1,
    "log": _log,
    "sqrt": _sqrt,
    "rsqrt": lambda a: _power(_sqrt(a), -1),
    "sin": lambda a: (lax.sin(a[0]) * lax.cosh(a[1]), lax.cos(a[0]) * lax.sinh(a[1])),
    "cos": lambda a: (lax.cos(a[0]) * lax.cosh(a[1]), -lax.sin(a[0]) * lax.sinh(a[1])),
    "tanh": _tanh,
}
REWRITES: dict[str, Callable[..., Any]] = {
    **{name: _on_parts(function) for name, function in _FUNCTIONS.items()},
    **dict.fromkeys(("dot_general", "conv_general_dilated"), _bilinear),
    "integer_pow": lambda node, a: _power(a, node.params["y"]),
    "convert_element_type": _convert,
    "gather": _gather,
    "fft": _fft,
}
LINEAR = frozenset(
    {"add", "add_any", "sub", "neg", "reduce_sum", "cumsum", "scatter-add", "scatter-sub", "reduce_window_sum"}
)
"""These act on each part alone."""
