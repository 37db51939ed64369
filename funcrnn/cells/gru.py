"""The gated recurrent unit."""

from __future__ import annotations

import dataclasses
from typing import Any, Literal

from jax import Array

from funcrnn.cell import Params
from funcrnn.cells.recurrent import FullyRecurrent, Layout
from funcrnn.layers.activation import Activation, ActivationLike, as_activation
from funcrnn.layers.base import settings
from funcrnn.layers.checks import check_bounds, check_choice
from funcrnn.layers.products import bias_gradient, dot, dot_backward, join, plus_bias, split


@settings
class GRU(FullyRecurrent):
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
    reset: Literal["after", "before"] = "after"
    activation: ActivationLike = "tanh"
    gate_activation: ActivationLike = "sigmoid"
    clip: float | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        check_choice(self, "reset", self.reset, ("after", "before"))
        check_bounds(self, clip=self.clip)
        _ = self.activations

    @property
    def gates(self) -> int:
        return 3

    @property
    def activations(self) -> tuple[Activation, Activation]:
        """σ and φ."""
        return as_activation(self.gate_activation, self.clip), as_activation(self.activation, self.clip)

    def extras(self, width: int) -> Layout:
        return {"b_hn": (self.b_init, (self.size,))} if self.bias and self.reset == "after" else {}

    def forward(self, params: Params, x: Array, state: Array) -> tuple[tuple[Array, Array], Any]:
        h = self.checked_state(params, x, state)
        sigma, phi = self.activations
        u, after = params["u"], self.reset == "after"

        x_r, x_z, x_n = split(plus_bias(dot(x, params["w"]), params), 3)
        h_r, h_z, *h_n = split(dot(h, u), 3) if after else split(dot(h, u[:, : -self.size]), 2)
        a_r, a_z = x_r + h_r, x_z + h_z
        r, z = sigma(a_r), sigma(a_z)
        if after:
            gated = plus_bias(h_n[0], params, "b_hn")
            a_n = x_n + r * gated
        else:
            gated = h
            a_n = x_n + dot(r * gated, u[:, -self.size :])
        n = phi(a_n)
        h_new = z * h + (1 - z) * n
        return (self.output(params, x, h_new), h_new), (x, h, gated, (a_r, a_z, a_n), (r, z, n))

    def backward(self, params: Params, residuals: Any, cotangents: tuple[Array, Array]) -> tuple[Params, Array, Array]:
        x, h, gated, (a_r, a_z, a_n), (r, z, n) = residuals
        dy, dh_new = cotangents
        sigma, phi = self.activations
        u = params["u"]

        dh_new = dh_new + dy.astype(h.dtype)
        da_n = phi.pullback(a_n, n, dh_new * (1 - z))
        da_z = sigma.pullback(a_z, z, dh_new * (h - n))
        if self.reset == "after":
            da_r = sigma.pullback(a_r, r, da_n * gated)
            dgated = da_n * r
            dh, du = dot_backward(h, u, join([da_r, da_z, dgated]))
            dparams = {"u": du, **bias_gradient(dgated, params, "b_hn")}
        else:
            dproduct, du_n = dot_backward(r * gated, u[:, -self.size :], da_n)
            da_r = sigma.pullback(a_r, r, dproduct * gated)
            dh, du_rz = dot_backward(h, u[:, : -self.size], join([da_r, da_z]))
            dh = dh + dproduct * r
            dparams = {"u": join([du_rz, du_n])}
        da = join([da_r, da_z, da_n])
        dx, dw = dot_backward(x, params["w"], da)
        return {"w": dw, **dparams, **bias_gradient(da, params)}, dx, dh + dh_new * z
