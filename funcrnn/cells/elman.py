"""The simple recurrent network."""

from __future__ import annotations

import dataclasses
from typing import Any

from jax import Array

from funcrnn.cell import Params
from funcrnn.cells.recurrent import Parameter, Recurrent
from funcrnn.layers.activation import Activation, ActivationLike, as_activation
from funcrnn.layers.base import settings
from funcrnn.layers.initializers import Initializer, orthogonal
from funcrnn.layers.products import bias_gradient, dot, dot_backward, plus_bias


@settings
class Elman(Recurrent):
    """The simple recurrent cell (Elman, 1990, "Finding structure in time").

        h' = φ(xW + hU + b)

    x is (B, D); the state and the output are h', (B, H). The parameters are `w` (D, H), `u` (H, H) and `b` (H).

    Args:
        size: H.
        activation: φ, as a name, a function or an `fr.activation`.
        clip: Bounds the argument of φ.
        bias: Whether there is a `b`.
        w_init, u_init, b_init: Initialisers, by default Glorot uniform, orthogonal and zeros.
        dtype: The parameters' type.

    >>> import funcrnn as fr, jax, jax.numpy as jnp
    >>> cell, x = fr.elman(8, activation="relu"), jnp.ones((2, 3))
    >>> y, h = cell.step(cell.init(jax.random.key(0), x), x)
    >>> h.shape
    (2, 8)
    """

    _: dataclasses.KW_ONLY
    u_init: Initializer = orthogonal
    activation: ActivationLike = "tanh"
    clip: float | None = None

    def layout(self, width: int) -> dict[str, Parameter]:
        return super().layout(width) | self.recurrent_matrix(self.u_init)

    @property
    def activations(self) -> tuple[Activation]:
        return (as_activation(self.activation, self.clip),)

    def forward(self, params: Params, x: Array, state: Array) -> tuple[tuple[Array, Array], Any]:
        h = self.checked_state(params, x, state)
        (phi,) = self.activations

        a = plus_bias(dot(x, params["w"]) + dot(h, params["u"]), params)
        h_new = phi(a)
        return (self.output(params, x, h_new), h_new), (x, h, a, h_new)

    def backward(self, params: Params, residuals: Any, cotangents: tuple[Array, Array]) -> tuple[Params, Array, Array]:
        x, h, a, h_new = residuals
        dy, dh_new = cotangents
        (phi,) = self.activations

        da = phi.pullback(a, h_new, dh_new + dy.astype(h.dtype))
        dh, du = dot_backward(h, params["u"], da)
        dx, dw = dot_backward(x, params["w"], da)
        return {"w": dw, "u": du, **bias_gradient(da, params)}, dx, dh
