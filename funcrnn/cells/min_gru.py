"""The minimal GRU."""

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
class MinGRU(LinearRecurrent):
    """The minGRU (Feng et al., 2024, arXiv:2410.01201): a GRU whose gate and candidate do not read the state.

        z  = σ(xW_z + b_z)
        h' = (1 − z) ⊙ h + z ⊙ φ(xW_n + b_n)

    x is (B, D); the state and the output are h', (B, H). The parameters are `w` (D, 2H) and `b` (2H), in the order
    z, n. φ is the identity by default. With `parallel`, `unroll` uses `lax.associative_scan` in place of the loop, with
    the same result. Other settings are as for `fr.elman`.

    >>> import funcrnn as fr, jax, jax.numpy as jnp
    >>> cell, xs = fr.min_gru(8, parallel=True), jnp.ones((2, 5, 3))
    >>> fr.unroll(cell, cell.init(jax.random.key(0), xs), xs)[0].shape
    (2, 5, 8)
    """

    _: dataclasses.KW_ONLY
    activation: ActivationLike = "identity"

    gates = 2

    def coefficients(self, params: Params, x: Array) -> tuple[Array, Array]:
        a_z, a_n = split(plus_bias(dot(x, params["w"]), params), 2)
        z = jax.nn.sigmoid(a_z)
        return 1 - z, z * dropped(params, as_activation(self.activation)(a_n))
