"""The independently recurrent network."""

from __future__ import annotations

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from funcrnn.cell import Params, State
from funcrnn.cells.recurrent import Parameter, Recurrent, dropped
from funcrnn.layers.activation import ActivationLike, as_activation
from funcrnn.layers.base import settings
from funcrnn.layers.initializers import Initializer
from funcrnn.layers.products import along_rows, dot, plus_bias


def unit_uniform(key: Array, shape: tuple[int, ...], dtype: Any) -> Array:
    return jax.random.uniform(key, shape, dtype)


@settings
class IndRNN(Recurrent):
    """The independently recurrent cell (Li et al., 2018, arXiv:1803.04831): each unit sees only its own past.

        h' = φ(xW + b + u ⊙ h)

    x is (B, D); the state and the output are h', (B, H). The parameters are `w` (D, H), `b` (H) and `u` (H).

    Args:
        size: H.
        activation: φ.
        max_gain: Bounds |u| in the step. For sequences of T steps the paper uses 2^(1/T). An element past the bound
            gets the gradient that it would have at the bound, so that training can bring it back.
        u_init: By default uniform on [0, 1). Other settings are as for `fr.elman`.

    >>> import funcrnn as fr, jax.numpy as jnp
    >>> params = {"w": jnp.ones((1, 2)), "b": jnp.zeros(2), "u": jnp.array([0.5, 3.0])}
    >>> fr.ind_rnn(2, max_gain=1.0).step(params, jnp.ones((1, 1)), jnp.full((1, 2), 4.0))[0].tolist()
    [[3.0, 5.0]]
    """

    _: dataclasses.KW_ONLY
    activation: ActivationLike = "relu"
    max_gain: float | None = None
    u_init: Initializer = unit_uniform

    def step(self, params: Params, x: Array, state: State = None, *, key: Array | None = None) -> tuple[Array, Array]:
        h = self.checked_state(params, x, state)
        phi, u = as_activation(self.activation), params["u"].astype(h.dtype)

        if self.max_gain is not None:
            fixed = lax.stop_gradient(u)
            u = jnp.clip(fixed, -self.max_gain, self.max_gain) + (u - fixed)
        h = phi(dropped(params, plus_bias(dot(x, params["w"]), params)) + along_rows(u, h) * h)
        return self.output(params, x, h), h

    def layout(self, width: int) -> dict[str, Parameter]:
        return super().layout(width) | {"u": Parameter(self.u_init, (self.size,))}
