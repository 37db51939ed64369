"""The minimal LSTM."""

from __future__ import annotations

import dataclasses

import jax
from jax import Array

from funcrnn.cell import Params
from funcrnn.cells.linear import LinearRecurrent
from funcrnn.cells.recurrent import dropped
from funcrnn.layers.activation import ActivationLike, as_activation
from funcrnn.layers.base import settings
from funcrnn.layers.products import dot, plus_bias, split


@settings
class MinLSTM(LinearRecurrent):
    """The minLSTM (Feng et al., 2024, arXiv:2410.01201): gates that do not read the state, and sum to 1.

        i  = σ(xW_i + b_i)
        f  = σ(xW_f + b_f)
        h' = (f ⊙ h + i ⊙ φ(xW_g + b_g)) / (f + i)

    x is (B, D); the state and the output are h', (B, H). The parameters are `w` (D, 3H) and `b` (3H), in the order
    i, f, g. The settings are as for `fr.min_gru`.

    >>> import funcrnn as fr, jax, jax.numpy as jnp
    >>> jax.tree.map(jnp.shape, fr.min_lstm(8).init(jax.random.key(0), jnp.ones((2, 5, 3))))
    {'b': (24,), 'w': (3, 24)}
    """

    _: dataclasses.KW_ONLY
    activation: ActivationLike = "identity"

    gates = 3

    def coefficients(self, params: Params, x: Array) -> tuple[Array, Array]:
        a_i, a_f, a_g = split(plus_bias(dot(x, params["w"]), params), 3)
        # i / (f + i) = σ(log i − log f), which holds even where both gates round to 0.
        share = jax.nn.sigmoid(jax.nn.log_sigmoid(a_i) - jax.nn.log_sigmoid(a_f))
        return 1 - share, share * dropped(params, as_activation(self.activation)(a_g))
