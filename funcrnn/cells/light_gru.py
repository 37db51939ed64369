"""The light gated recurrent unit."""

from __future__ import annotations

import dataclasses

import jax
from jax import Array

from funcrnn.cell import Params, State
from funcrnn.cells.recurrent import Parameter, Recurrent
from funcrnn.layers.activation import ActivationLike, as_activation
from funcrnn.layers.base import settings
from funcrnn.layers.initializers import Initializer, ones, orthogonal
from funcrnn.layers.normalize import normalized
from funcrnn.layers.products import dot, plus_bias, split


@settings
class LightGRU(Recurrent):
    """The light GRU (Ravanelli et al., 2018, arXiv:1803.10225): no reset gate, and a ReLU candidate.

        z  = σ(N(xW_z) + b_z + hU_z)
        n  = φ(N(xW_n) + b_n + hU_n)
        h' = z ⊙ h + (1 − z) ⊙ n

    x is (B, D); the state and the output are h', (B, H). The parameters are `w` (D, 2H), `u` (H, 2H) and `b` (2H), in
    the order z, n. The paper's N is batch normalisation, which ties the sequences of a batch together; once trained it
    folds into `w` and `b`. Here N is the identity or, with `layer_norm`, a layer norm of xW with the gain `gain_w`
    (2H). Other settings are as for `fr.elman`.

    >>> import funcrnn as fr, jax, jax.numpy as jnp
    >>> sorted(fr.light_gru(8, layer_norm=True).init(jax.random.key(0), jnp.ones((2, 5, 3))))
    ['b', 'gain_w', 'u', 'w']
    """

    _: dataclasses.KW_ONLY
    u_init: Initializer = orthogonal
    activation: ActivationLike = "relu"
    layer_norm: bool = False

    gates = 2

    def step(self, params: Params, x: Array, state: State = None, *, key: Array | None = None) -> tuple[Array, Array]:
        h = self.checked_state(params, x, state)
        phi = as_activation(self.activation)

        xw = dot(x, params["w"])
        xw = normalized(xw, params["gain_w"]) if self.layer_norm else xw
        a_z, a_n = split(plus_bias(xw + dot(h, params["u"]), params), 2)
        z = jax.nn.sigmoid(a_z)
        h = z * h + (1 - z) * phi(a_n)
        return self.output(params, x, h), h

    def layout(self, width: int) -> dict[str, Parameter]:
        gain = {"gain_w": Parameter(ones, (2 * self.size,))} if self.layer_norm else {}
        return super().layout(width) | self.recurrent_matrix(self.u_init) | gain
