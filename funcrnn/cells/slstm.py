"""The scalar LSTM, with exponential gates."""

from __future__ import annotations

import dataclasses
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from funcrnn.cell import Params, State
from funcrnn.cells.recurrent import Parameter, Recurrent, dropped, one_of, with_keep
from funcrnn.layers.base import settings
from funcrnn.layers.initializers import Initializer, orthogonal
from funcrnn.layers.products import dot, plus_bias, split


class SLSTMState(NamedTuple):
    """An sLSTM's last output `h`, memory `c`, normaliser `n` and stabiliser `m`, each (B, H).

    >>> import funcrnn as fr, jax.numpy as jnp
    >>> h, c, n, m = fr.SLSTMState(*jnp.zeros((4, 2, 8)))
    """

    h: Array
    c: Array
    n: Array
    m: Array


jax.export.register_namedtuple_serialization(SLSTMState, serialized_name="funcrnn.SLSTMState")


@settings
class SLSTM(Recurrent):
    """The sLSTM (Beck et al., 2024, arXiv:2405.04517): exponential gates, a normaliser n and a stabiliser m.

        log i = a_i                  log f = log σ(a_f), or a_f          where a = xW + hU + b
        m' = max(log f + m, log i)
        i' = exp(log i − m')         f' = exp(log f + m − m')
        c' = f' ⊙ c + i' ⊙ tanh(a_g)
        n' = f' ⊙ n + i'
        h' = σ(a_o) ⊙ c' / n'

    x is (B, D), the output is h', and the state is `SLSTMState(h, c, n, m)`, each (B, H). Where n is 0 there is no
    past, and m' is log i. The parameters are `w` (D, 4H), `u` (H / heads, 4H) and `b` (4H), in the order i, f, g, o.

    Args:
        size: H.
        heads: The units fall into this many groups, and U joins only the units of one group.
        forget: "sigmoid" or "exp".
        forget_bias: Added to b_f at init. Other settings are as for `fr.elman`.

    >>> import funcrnn as fr, jax, jax.numpy as jnp
    >>> cell, x = fr.slstm(8, heads=2), jnp.full((2, 3), 1e4)
    >>> y, state = cell.step(cell.init(jax.random.key(0), x), x)
    >>> bool(jnp.isfinite(y).all())
    True
    """

    _: dataclasses.KW_ONLY
    u_init: Initializer = orthogonal
    heads: int = 1
    forget: Literal["sigmoid", "exp"] = one_of("sigmoid", "exp")
    forget_bias: float = 1.0

    gates = 4
    sizes = "size", "heads"
    state_type = SLSTMState

    def step(self, params: Params, x: Array, state: State = None, *, key: Array | None = None) -> tuple[Array, Any]:
        h, c, n, m = self.checked_state(params, x, state)

        a = plus_bias(dot(x, params["w"]) + dot(dropped(params, h), self._block_diagonal(params["u"])), params)
        log_i, a_f, a_g, a_o = split(a, 4)
        log_f = jax.nn.log_sigmoid(a_f) if self.forget == "sigmoid" else a_f
        past = jnp.where(n == 0, -jnp.inf, log_f + m)
        m = jnp.maximum(past, log_i)
        i, f = jnp.exp(log_i - m), jnp.exp(past - m)
        c = f * c + i * jnp.tanh(a_g)
        n = f * n + i
        h = jax.nn.sigmoid(a_o) * c / n
        return self.output(params, x, h), SLSTMState(h, c, n, m)

    def _block_diagonal(self, u: Array) -> Array:
        if self.heads == 1:
            return u
        head = np.arange(self.size) // len(u)
        return jnp.where(head[:, None] == np.tile(head, 4), jnp.tile(u, (self.heads, 1)), 0)

    def layout(self, width: int) -> dict[str, Parameter]:
        return super().layout(width) | self.recurrent_matrix(self.u_init, self.size // self.heads)

    def gate_offsets(self, key: Array) -> list[Any]:
        return [0, self.forget_bias, 0, 0]

    def with_dropout(self, params: Params, keep: Array) -> Params:
        return with_keep(params, keep)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.size % self.heads:
            raise ValueError(f"slstm: `heads` must divide `size`; received {self.heads} heads for {self.size} units.")
