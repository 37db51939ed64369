"""Layer normalisation, and root mean square normalisation."""

from __future__ import annotations

import dataclasses
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from funcrnn.cell import Params, PyTree, State
from funcrnn.layers.base import Stateless, settings
from funcrnn.layers.checks import check_params, check_width, features, is_number
from funcrnn.layers.initializers import draw, ones, zeros
from funcrnn.layers.products import along_rows, bias_gradient, output_type, plus_bias, sum_rows, sum_type

EPSILON = 1e-5


@settings
class _Norm(Stateless):
    _: dataclasses.KW_ONLY
    dtype: Any = None
    epsilon: float = EPSILON

    def __post_init__(self) -> None:
        super().__post_init__()
        if not (is_number(self.epsilon) and self.epsilon >= 0):
            raise ValueError(f"{self.constructor}: `epsilon` must be a number of 0 or more; received {self.epsilon!r}.")


@settings
class LayerNorm(_Norm):
    """Layer normalisation over the last axis (Ba, Kiros and Hinton, 2016, arXiv:1607.06450).

        y = w ⊙ (x − mean(x)) / √(var(x) + ε) + b

    x is (..., D); `w` and `b` are (D), and start at 1 and 0.

    >>> import funcrnn as fr, jax, jax.numpy as jnp
    >>> layer, x = fr.layer_norm(), jnp.array([[10.0, 30.0]])
    >>> layer.step(layer.init(jax.random.key(0), x), x)[0].round(3).tolist()
    [[-1.0, 1.0]]
    """

    _: dataclasses.KW_ONLY
    bias: bool = True

    def init(self, key: Array, xs: PyTree) -> Params:
        width = features(self, xs)
        b = {"b": draw(zeros, key, self.dtype, width)} if self.bias else {}
        return {"w": draw(ones, key, self.dtype, width)} | b

    def forward(self, params: Params, x: Array, state: State) -> tuple[tuple[Array, None], Any]:
        check_params(self, params, dict.fromkeys("wb" if self.bias else "w", (None,)))
        check_width(self, x, params["w"].shape[0])
        unit, scale = standardized(jnp.asarray(x).astype(sum_type(x, params["w"])), float(self.epsilon))
        y = plus_bias(unit * along_rows(params["w"], unit), params)
        return (y.astype(output_type(x, params["w"])), None), (unit, scale)

    def backward(self, params: Params, residuals: Any, cotangents: tuple[Array, None]) -> tuple[Params, Array, None]:
        unit, scale = residuals
        dy = cotangents[0].astype(unit.dtype)
        dunit = dy * along_rows(params["w"], dy)
        dx = scale * (dunit - _mean(dunit) - unit * _mean(dunit * unit))
        return {"w": sum_rows(dy * unit), **bias_gradient(dy, params)}, dx, None


@settings
class RMSNorm(_Norm):
    """Root mean square normalisation over the last axis (Zhang and Sennrich, 2019, arXiv:1910.07467).

        y = w ⊙ x / √(mean(x²) + ε)

    x is (..., D); `w` is (D), and starts at 1.

    >>> import funcrnn as fr, jax, jax.numpy as jnp
    >>> layer, x = fr.rms_norm(), jnp.array([[0.0, 0.0, 0.0, 30.0]])
    >>> layer.step(layer.init(jax.random.key(0), x), x)[0].round(3).tolist()
    [[0.0, 0.0, 0.0, 2.0]]
    """

    made_by = "rms_norm"

    def init(self, key: Array, xs: PyTree) -> Params:
        return {"w": draw(ones, key, self.dtype, features(self, xs))}

    def step(self, params: Params, x: Array, state: State = None, *, key: Array | None = None) -> tuple[Array, None]:
        check_params(self, params, {"w": (None,)})
        check_width(self, x, params["w"].shape[0])
        unit = rms_normalized(jnp.asarray(x).astype(sum_type(x, params["w"])), float(self.epsilon))
        return (unit * along_rows(params["w"], unit)).astype(output_type(x, params["w"])), None


def rms_normalized(x: Array, epsilon: float) -> Array:
    return x * lax.rsqrt(_mean(x * x) + epsilon)


def standardized(x: Array, epsilon: float = EPSILON) -> tuple[Array, Array]:
    """Each row with mean 0 and variance 1, and the factor that it was scaled by."""
    centered = x - _mean(x)
    scale = lax.rsqrt(_mean(centered * centered) + epsilon)
    return centered * scale, scale


def normalized(x: Array, gain: Array) -> Array:
    return standardized(x)[0] * along_rows(gain, x)


def normalized_memory(c: Array, gain: Array) -> Array:
    """`normalized`, with no gradient through a row whose elements are all equal.

    The slope there is 1 / √ε. In a loop that rests at zero, it would compound at every step until it overflowed.
    """
    centered = c - _mean(c)
    return normalized(jnp.where(_mean(centered * centered) == 0, lax.stop_gradient(c), c), gain)


def _mean(x: Array) -> Array:
    return jnp.mean(x, -1, keepdims=True)
