"""The minimal gated unit."""

from __future__ import annotations

import dataclasses
from typing import Literal

import jax
from jax import Array

from funcrnn.cell import Params, State
from funcrnn.cells.recurrent import Parameter, Recurrent, one_of
from funcrnn.layers.activation import ActivationLike, as_activation
from funcrnn.layers.base import settings
from funcrnn.layers.initializers import Initializer, orthogonal
from funcrnn.layers.products import dot, plus_bias, split


@settings
class MGU(Recurrent):
    """The minimal gated unit (Zhou et al., 2016, arXiv:1603.09420): a GRU whose two gates are one.

        f  = σ(xW_f + b_f + hU_f)
        n  = φ(xW_n + b_n + (f ⊙ h)U_n)             h' = (1 − f) ⊙ h + f ⊙ n       variant="paper"
        n  = φ(xW_n + b_n + f ⊙ (hU_n + b_hn))      h' = f ⊙ h + (1 − f) ⊙ n       variant="flax"

    x is (B, D); the state and the output are h', (B, H). The parameters are `w` (D, 2H), `u` (H, 2H) and `b` (2H), in
    the order f, n, and `b_hn` (H) for the variant of Flax's `MGUCell`. Other settings are as for `fr.gru`.

    >>> import funcrnn as fr, jax, jax.numpy as jnp
    >>> jax.tree.map(jnp.shape, fr.mgu(8).init(jax.random.key(0), jnp.ones((2, 5, 3))))
    {'b': (16,), 'u': (8, 16), 'w': (3, 16)}
    """

    _: dataclasses.KW_ONLY
    u_init: Initializer = orthogonal
    variant: Literal["paper", "flax"] = one_of("paper", "flax")
    activation: ActivationLike = "tanh"

    gates = 2

    def step(self, params: Params, x: Array, state: State = None, *, key: Array | None = None) -> tuple[Array, Array]:
        h = self.checked_state(params, x, state)
        phi, u = as_activation(self.activation), params["u"]

        x_f, x_n = split(plus_bias(dot(x, params["w"]), params), 2)
        if self.variant == "paper":
            f = jax.nn.sigmoid(x_f + dot(h, u[:, : self.size]))
            h = (1 - f) * h + f * phi(x_n + dot(f * h, u[:, self.size :]))
        else:
            h_f, h_n = split(dot(h, u), 2)
            f = jax.nn.sigmoid(x_f + h_f)
            h = f * h + (1 - f) * phi(x_n + f * plus_bias(h_n, params, "b_hn"))
        return self.output(params, x, h), h

    def layout(self, width: int) -> dict[str, Parameter]:
        b_hn = {"b_hn": Parameter(self.b_init, (self.size,))} if self.bias and self.variant == "flax" else {}
        return super().layout(width) | self.recurrent_matrix(self.u_init) | b_hn
