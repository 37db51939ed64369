"""Mamba, the selective state space layer."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.nn import silu, softplus

from funcrnn.cell import Params
from funcrnn.cells.mixers.chunked import diagonal
from funcrnn.cells.mixers.episodes import Episodes
from funcrnn.cells.mixers.initializers import time_step_bias
from funcrnn.cells.mixers.mixer import Mixer, Stage, linear, parts
from funcrnn.cells.recurrent import Parameter
from funcrnn.layers.base import settings
from funcrnn.layers.initializers import fan_in_uniform, ones
from funcrnn.layers.products import along_rows


def log_counting(key: Array, shape: tuple[int, ...], dtype: Any) -> Array:
    """A starts at −1, −2, …, −N in every channel."""
    return jnp.broadcast_to(jnp.log(jnp.arange(1, shape[-1] + 1, dtype=dtype)), shape)


@settings
class Mamba(Mixer):
    """The Mamba layer (Gu and Dao, 2023, arXiv:2312.00752). Each of E = expand · size channels has N states.

        u, z    = xW                      u = silu(conv(u))
        δ, B, C = uW_x                    Δ = softplus(δW_dt + b_dt)
        S' = exp(ΔA) ⊙ S + (Δ ⊙ u)Bᵀ      A = −exp(a_log)
        y  = ((S'C + d ⊙ u) ⊙ silu(z)) W_out

    x is (B, D) and y is (B, size). The state is the named tuple (memory, recent): S (B, E, N), and the convolution's
    last inputs (B, kernel − 1, E). The parameters are `w` (D, 2E), `conv` (kernel, E), `b_conv` (E), `w_x`
    (E, rank + 2N), `w_dt` (rank, E), `b_dt` (E), `a_log` (E, N), `d` (E) and `w_out` (E, size).

    Args:
        state_size: N.
        inner_size: E, where it is not expand · size.
        rank: The width of δ. None is size / 16, rounded up.
        kernel: The taps of the causal convolution, in which channels do not mix. None leaves it out.
        bias: Whether the first and the last projection have biases, `b` and `b_out`.
        parallel: True runs the recurrence in chunks, and False one step at a time, with the same result. With None,
            `backend="auto"` takes chunks on a GPU or TPU.

    >>> import funcrnn as fr, jax, jax.numpy as jnp
    >>> layer, x = fr.mamba(8), jnp.ones((2, 3))
    >>> y, state = jax.jit(layer.step)(jax.jit(layer.init)(jax.random.key(0), x), x)
    >>> y.shape, state.memory.shape
    ((2, 8), (2, 16, 16))
    """

    _: dataclasses.KW_ONLY
    state_size: int = 16
    expand: int = 2
    inner_size: int | None = None
    rank: int | None = None
    conv_bias: bool = True

    sizes = "size", "state_size", "expand"

    def mix(self, params: Params, x: Array, convolve: Stage, recur: Stage) -> Array:
        u, z = parts(linear(params, "", x), self.channels, self.channels)
        u = silu(convolve(u))
        delta, B, C = parts(linear(params, "_x", u), self._rank, self.state_size, self.state_size)
        dt = softplus(linear(params, "_dt", delta))
        y = recur(dt, u, B, C, A=-jnp.exp(params["a_log"].astype(u.dtype)))
        return linear(params, "_out", (y + along_rows(params["d"], u) * u) * silu(z))

    def rule(self, S: Array, dt: Array, u: Array, B: Array, C: Array, *, A: Array) -> tuple[Array, Array]:
        S = jnp.exp(dt[:, :, None] * A[None]) * S + jnp.einsum("be,bn->ben", dt * u, B)
        return jnp.einsum("ben,bn->be", S, C), S

    def chunked(self, episodes: Episodes, S: Array, dt: Array, u: Array, B: Array, C: Array, *, A: Array) -> Any:
        def coefficients(chunk: Any) -> tuple[Array, Array]:
            dt, u, B, _, episodes = chunk
            return episodes.forgetting(dt[..., None] * A[None, None]), (dt * u)[..., None] * B[:, :, None]

        return diagonal(S, (dt, u, B, C, episodes), coefficients, lambda S, chunk: (S * chunk[3][:, :, None]).sum(-1))

    def layout(self, width: int) -> dict[str, Parameter]:
        E, N = self.channels, self.state_size
        return {
            **self.linear_layout("", width, 2 * E),
            **self.convolution_layout(self.conv_bias),
            "w_x": Parameter(self.w_init, (E, self._rank + 2 * N)),
            "w_dt": Parameter(fan_in_uniform, (self._rank, E)),
            "b_dt": Parameter(time_step_bias, (E,)),
            "a_log": Parameter(log_counting, (E, N)),
            "d": Parameter(ones, (E,)),
            **self.linear_layout("_out", E, self.size),
        }

    def zero_memory(self, zeros: Callable[..., Any]) -> Any:
        return zeros(self.channels, self.state_size)

    @property
    def channels(self) -> int:
        return self.inner_size or self.expand * self.size

    @property
    def _rank(self) -> int:
        return self.rank or math.ceil(self.size / 16)
