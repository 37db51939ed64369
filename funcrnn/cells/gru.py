"""The gated recurrent unit."""

from __future__ import annotations

import dataclasses
from typing import Any, Literal

from jax import Array

from funcrnn.cell import Params
from funcrnn.cells.recurrent import Parameter, Recurrent, one_of
from funcrnn.layers.activation import Activation, ActivationLike, as_activation
from funcrnn.layers.base import settings
from funcrnn.layers.initializers import Initializer, orthogonal
from funcrnn.layers.products import bias_gradient, dot, dot_backward, join, plus_bias, split


@settings
class GRU(Recurrent):
    """The gated recurrent unit (Cho et al., 2014, arXiv:1406.1078).

        r  = σ(xW_r + b_r + hU_r)
        z  = σ(xW_z + b_z + hU_z)
        n  = φ(xW_n + b_n + r ⊙ (hU_n + b_hn))     reset="after", as in PyTorch and cuDNN
        n  = φ(xW_n + b_n + (r ⊙ h)U_n)            reset="before", as in the paper
        h' = z ⊙ h + (1 − z) ⊙ n

    x is (B, D); the state and the output are h', (B, H). The parameters are `w` (D, 3H), `u` (H, 3H) and `b` (3H), in
    the order r, z, n, and `b_hn` (H) for reset="after".

    Args:
        size: H.
        reset: Whether r acts before or after the product with U_n.
        activation, gate_activation: φ and σ, each a name, a function or an `fr.activation`.
        clip: Bounds the arguments of φ and σ.
        bias: Whether there are `b` and `b_hn`.
        w_init, u_init, b_init: Initialisers of one gate's block, by default Glorot uniform, orthogonal and zeros.
        dtype: The parameters' type.

    >>> import funcrnn as fr, jax, jax.numpy as jnp
    >>> jax.tree.map(jnp.shape, fr.gru(8).init(jax.random.key(0), jnp.ones((2, 5, 3))))
    {'b': (24,), 'b_hn': (8,), 'u': (8, 24), 'w': (3, 24)}
    """

    _: dataclasses.KW_ONLY
    u_init: Initializer = orthogonal
    reset: Literal["after", "before"] = one_of("after", "before")
    activation: ActivationLike = "tanh"
    gate_activation: ActivationLike = "sigmoid"
    clip: float | None = None

    gates = 3

    def forward(self, params: Params, x: Array, state: Array) -> tuple[tuple[Array, Array], Any]:
        h = self.checked_state(params, x, state)
        if self.reset == "before":
            return _reset_before(self, params, x, h)
        sigma, phi = self.activations

        x_r, x_z, x_n = split(plus_bias(dot(x, params["w"]), params), 3)
        h_r, h_z, h_n = split(dot(h, params["u"]), 3)
        a_r, a_z = x_r + h_r, x_z + h_z
        r, z = sigma(a_r), sigma(a_z)
        h_n = plus_bias(h_n, params, "b_hn")
        n = phi(a_n := x_n + r * h_n)
        h_new = z * h + (1 - z) * n
        return (self.output(params, x, h_new), h_new), (x, h, h_n, (a_r, a_z, a_n), (r, z, n))

    def backward(self, params: Params, residuals: Any, cotangents: tuple[Array, Array]) -> tuple[Params, Array, Array]:
        dh_new = cotangents[1] + cotangents[0].astype(cotangents[1].dtype)
        if self.reset == "before":
            return _reset_before_backward(self, params, residuals, dh_new)
        x, h, h_n, (a_r, a_z, a_n), (r, z, n) = residuals
        sigma, phi = self.activations

        da_n = phi.pullback(a_n, n, dh_new * (1 - z))
        da_z = sigma.pullback(a_z, z, dh_new * (h - n))
        da_r = sigma.pullback(a_r, r, da_n * h_n)
        dh_n = da_n * r
        dh, du = dot_backward(h, params["u"], join([da_r, da_z, dh_n]))
        db_hn = bias_gradient(dh_n, params, "b_hn")
        dx, dw = dot_backward(x, params["w"], da := join([da_r, da_z, da_n]))
        return {"w": dw, "u": du} | bias_gradient(da, params) | db_hn, dx, dh + dh_new * z

    @property
    def activations(self) -> tuple[Activation, Activation]:
        """σ and φ."""
        return as_activation(self.gate_activation, self.clip), as_activation(self.activation, self.clip)

    def layout(self, width: int) -> dict[str, Parameter]:
        b_hn = {"b_hn": Parameter(self.b_init, (self.size,))} if self.bias and self.reset == "after" else {}
        return super().layout(width) | self.recurrent_matrix(self.u_init) | b_hn


def _reset_before(cell: GRU, params: Params, x: Array, h: Array) -> tuple[tuple[Array, Array], Any]:
    sigma, phi = cell.activations
    x_r, x_z, x_n = split(plus_bias(dot(x, params["w"]), params), 3)
    h_r, h_z = split(dot(h, params["u"][:, : -cell.size]), 2)
    a_r, a_z = x_r + h_r, x_z + h_z
    r, z = sigma(a_r), sigma(a_z)
    n = phi(a_n := x_n + dot(r * h, params["u"][:, -cell.size :]))
    h_new = z * h + (1 - z) * n
    return (cell.output(params, x, h_new), h_new), (x, h, (a_r, a_z, a_n), (r, z, n))


def _reset_before_backward(cell: GRU, params: Params, residuals: Any, dh_new: Array) -> tuple[Params, Array, Array]:
    x, h, (a_r, a_z, a_n), (r, z, n) = residuals
    sigma, phi = cell.activations
    da_n = phi.pullback(a_n, n, dh_new * (1 - z))
    da_z = sigma.pullback(a_z, z, dh_new * (h - n))
    drh, du_n = dot_backward(r * h, params["u"][:, -cell.size :], da_n)
    da_r = sigma.pullback(a_r, r, drh * h)
    dh, du_rz = dot_backward(h, params["u"][:, : -cell.size], join([da_r, da_z]))
    dx, dw = dot_backward(x, params["w"], da := join([da_r, da_z, da_n]))
    return {"w": dw, "u": join([du_rz, du_n])} | bias_gradient(da, params), dx, dh + drh * r + dh_new * z
