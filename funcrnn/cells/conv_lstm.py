"""The convolutional LSTM."""

from __future__ import annotations

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from funcrnn.cell import Params, State
from funcrnn.cells.lstm import LSTMState
from funcrnn.cells.recurrent import Parameter, Recurrent, dropped
from funcrnn.display import describe
from funcrnn.layers.base import settings
from funcrnn.layers.checks import check_sizes
from funcrnn.layers.initializers import Initializer, orthogonal
from funcrnn.layers.products import plus_bias, split


@settings
class ConvLSTM(Recurrent):
    """The convolutional LSTM (Shi et al., 2015, arXiv:1506.04214), in 1 to 3 dimensions and without peepholes.

        a  = x ∗ W + h ∗ U + b
        c' = σ(a_f) ⊙ c + σ(a_i) ⊙ tanh(a_g)
        h' = σ(a_o) ⊙ tanh(c')

    x is (B, *space, D), the output is h', (B, *space, H), and the state is `LSTMState(h', c')`. The convolutions pad
    with zeros, and keep the size of the space. The parameters are `w` (*kernel, D, 4H), `u` (*kernel, H, 4H) and `b`
    (4H), in the order i, f, g, o. `kernel` has one size for each dimension; other settings are as for `fr.lstm`.

    >>> import funcrnn as fr, jax, jax.numpy as jnp
    >>> cell, frame = fr.conv_lstm(8, (3, 3)), jnp.ones((2, 6, 5, 1))
    >>> cell.step(cell.init(jax.random.key(0), frame), frame)[0].shape
    (2, 6, 5, 8)
    """

    kernel: tuple[int, ...]
    _: dataclasses.KW_ONLY
    forget_bias: float = 1.0
    u_init: Initializer = orthogonal

    gates = 4
    reads_input_itself = True
    state_type = LSTMState

    def step(self, params: Params, x: Array, state: State = None, *, key: Array | None = None) -> tuple[Array, Any]:
        h, c = self.checked_state(params, x, state)

        a = _convolved(x, params["w"], c.dtype) + _convolved(dropped(params, h), params["u"], c.dtype)
        a_i, a_f, a_g, a_o = split(plus_bias(a, params), 4)
        c = jax.nn.sigmoid(a_f) * c + jax.nn.sigmoid(a_i) * jnp.tanh(a_g)
        h = jax.nn.sigmoid(a_o) * jnp.tanh(c)
        return self.output(params, x, h), LSTMState(h, c)

    def layout(self, width: int) -> dict[str, Parameter]:
        return super().layout(width) | {
            "w": Parameter(self.w_init, (*self.kernel, width, self.size), self.gates),
            "u": Parameter(self.u_init, (*self.kernel, self.size, self.size), self.gates),
        }

    def gate_offsets(self, key: Array) -> list[Any]:
        return [0, self.forget_bias, 0, 0]

    def check_rank(self, x: Array) -> None:
        if len(x.shape) != len(self.kernel) + 2:
            raise ValueError(
                f"{self!r} takes steps with a batch axis, {len(self.kernel)} of space and one of features; received a "
                f"step of {describe(x)}. Sequences are (B, T, *space, D): add a missing axis, or change `kernel`."
            )

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.kernel, tuple | list) or not 1 <= len(self.kernel) <= 3:
            raise ValueError(
                f"conv_lstm: `kernel` has a size for each of 1 to 3 dimensions, as (3, 3); received {self.kernel!r}."
            )
        for size in self.kernel:
            check_sizes(self, kernel=size)
        self._settle(kernel=tuple(self.kernel))


def _convolved(x: Array, w: Array, dtype: Any) -> Array:
    space = "XYZ"[: w.ndim - 2]
    layouts = (f"N{space}C", f"{space}IO", f"N{space}C")
    x, w = jnp.asarray(x).astype(dtype), jnp.asarray(w).astype(dtype)
    return lax.conv_general_dilated(x, w, (1,) * len(space), "SAME", dimension_numbers=layouts)
