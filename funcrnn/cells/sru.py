"""The simple recurrent unit."""

from __future__ import annotations

import dataclasses

import jax
import jax.numpy as jnp
from jax import Array

from funcrnn.cell import Params, State
from funcrnn.cells.recurrent import Parameter, Recurrent, dropped
from funcrnn.layers.base import settings
from funcrnn.layers.initializers import zeros
from funcrnn.layers.products import along_rows, dot, plus_bias, split


@settings
class SRU(Recurrent):
    """The simple recurrent unit (Lei et al., 2018, arXiv:1709.02755): no product involves the state.

        f  = σ(xW_f + b_f + v_f ⊙ c)
        r  = σ(xW_r + b_r + v_r ⊙ c)
        c' = f ⊙ c + (1 − f) ⊙ xW_n
        y  = r ⊙ c' + (1 − r) ⊙ αx

    x is (B, D), the output is y, (B, H), and the state is c', (B, H). The parameters are `w` (D, 3H), in the order
    f, r, n, and `b` (2H) and `v` (2H). Where D is not H, xW_skip takes the place of x in y, with `w_skip` (D, H).
    `skip_scale` is α, the paper's scaling correction. Other settings are as for `fr.elman`.

    >>> import funcrnn as fr, jax, jax.numpy as jnp
    >>> jax.tree.map(jnp.shape, fr.sru(8).init(jax.random.key(0), jnp.ones((2, 5, 3))))
    {'b': (16,), 'v': (16,), 'w': (3, 24), 'w_skip': (3, 8)}
    """

    _: dataclasses.KW_ONLY
    skip_scale: float = 1.0

    gates = 3
    reads_input_itself = True
    outputs_state = False

    def step(self, params: Params, x: Array, state: State = None, *, key: Array | None = None) -> tuple[Array, Array]:
        c = self.checked_state(params, x, state)

        xw = dot(x, params["w"])
        x_f, x_r = split(plus_bias(xw[:, : -self.size], params), 2)
        v_f, v_r = split(params["v"], 2)
        f = jax.nn.sigmoid(x_f + along_rows(v_f, c) * c)
        r = jax.nn.sigmoid(x_r + along_rows(v_r, c) * c)
        c = f * c + (1 - f) * dropped(params, xw[:, -self.size :])
        skip = dot(x, params["w_skip"]) if "w_skip" in params else jnp.asarray(x).astype(c.dtype)
        return self.output(params, x, r * c + (1 - r) * skip * self.skip_scale), c

    def layout(self, width: int) -> dict[str, Parameter]:
        b = {"b": Parameter(self.b_init, (2 * self.size,))} if self.bias else {}
        skip = {} if width == self.size else {"w_skip": Parameter(self.w_init, (width, self.size))}
        return super().layout(width) | {"v": Parameter(zeros, (2 * self.size,))} | b | skip
