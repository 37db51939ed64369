"""Mamba-2, the state space layer with one decay for each head."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.nn import silu, softplus

from funcrnn.cell import Params
from funcrnn.cells.mixers.chunked import linear_attention
from funcrnn.cells.mixers.episodes import Episodes
from funcrnn.cells.mixers.initializers import log_rate, time_step_bias
from funcrnn.cells.mixers.mixer import Mixer, Stage, by_head, joined, linear, parts
from funcrnn.cells.recurrent import Parameter
from funcrnn.layers.base import settings
from funcrnn.layers.checks import is_number
from funcrnn.layers.initializers import ones
from funcrnn.layers.normalize import rms_normalized
from funcrnn.layers.products import along_rows


@settings
class Mamba2(Mixer):
    """The Mamba-2 layer (Dao and Gu, 2024, arXiv:2405.21060). E = expand · size channels form H heads of width P.

        z, uBC, δ = xW                    u, B, C = silu(conv(uBC))
        Δ  = softplus(δ + b_dt)           A = −exp(a_log)
        S' = exp(ΔA) S + B(Δu)ᵀ           for each head
        y  = (gain ⊙ rms_norm((S'ᵀC + du) ⊙ silu(z))) W_out

    The heads fall into G groups. Those of a group share B and C, and are normalised together.

    x is (B, D) and y is (B, size). The state is the named tuple (memory, recent): S (B, G, H / G, N, P), and the
    convolution's last inputs. The parameters are `w` (D, 2E + 2GN + H), `conv` (kernel, E + 2GN), `b_conv`, `b_dt`,
    `a_log` and `d` (H), `gain` (E) and `w_out` (E, size).

    Args:
        state_size: N.
        head_size: P. None is 64, or the largest divisor of 64 that divides E / G.
        groups: G.
        dt_limit: Δ is clipped to this pair of bounds. Other settings are as for `fr.mamba`.

    >>> import funcrnn as fr, jax, jax.numpy as jnp
    >>> layer, x = fr.mamba2(8, state_size=6, head_size=4), jnp.ones((2, 3))
    >>> y, state = jax.jit(layer.step)(jax.jit(layer.init)(jax.random.key(0), x), x)
    >>> y.shape, state.memory.shape
    ((2, 8), (2, 1, 4, 6, 4))
    """

    _: dataclasses.KW_ONLY
    state_size: int = 128
    expand: int = 2
    head_size: int | None = None
    groups: int = 1
    conv_bias: bool = True
    dt_limit: tuple[float, float] | None = None
    epsilon: float = 1e-5

    sizes = "size", "state_size", "expand", "groups"

    def mix(self, params: Params, x: Array, convolve: Stage, recur: Stage) -> Array:
        E, G, H = self._inner, self.groups, self._heads
        z, uBC, delta = parts(linear(params, "", x), E, self.channels, H)
        u, B, C = parts(silu(convolve(uBC)), E, G * self.state_size, G * self.state_size)
        dt = softplus(delta + along_rows(params["b_dt"], delta))
        dt = dt if self.dt_limit is None else jnp.clip(dt, *self.dt_limit)
        A, d = -jnp.exp(along_rows(params["a_log"], dt)), along_rows(params["d"], dt)
        u, dt, A, d = (by_head(a, G, H // G) for a in (u, dt, A, d))
        y = joined(recur(by_head(C, G), by_head(B, G), dt * u, dt * A) + d * u, 3)
        y = joined(rms_normalized(by_head(y * silu(z), G), self.epsilon))
        return linear(params, "_out", along_rows(params["gain"], y) * y)

    def rule(self, S: Array, C: Array, B: Array, dt_u: Array, dt_A: Array) -> tuple[Array, Array]:
        S = jnp.exp(dt_A)[..., None] * S + jnp.einsum("bgn,bghp->bghnp", B, dt_u)
        return jnp.einsum("bghnp,bgn->bghp", S, C), S

    def chunked(
        self, episodes: Episodes, S: Array, C: Array, B: Array, dt_u: Array, dt_A: Array
    ) -> tuple[Array, Array]:
        return linear_attention(
            S, C[..., None, :], B[..., None, :], dt_u, episodes.forgetting(dt_A), cuts=episodes.cuts
        )

    def layout(self, width: int) -> dict[str, Parameter]:
        E, H = self._inner, self._heads
        return {
            **self.linear_layout("", width, E + self.channels + H),
            **self.convolution_layout(self.conv_bias),
            "b_dt": Parameter(time_step_bias, (H,)),
            "a_log": Parameter(log_rate, (H,)),
            "d": Parameter(ones, (H,)),
            "gain": Parameter(ones, (E,)),
            **self.linear_layout("_out", E, self.size),
        }

    def zero_memory(self, zeros: Callable[..., Any]) -> Any:
        return zeros(self.groups, self._heads // self.groups, self.state_size, self._inner // self._heads)

    @property
    def channels(self) -> int:
        return self._inner + 2 * self.groups * self.state_size

    @property
    def _inner(self) -> int:
        return self.expand * self.size

    @property
    def _heads(self) -> int:
        return self._inner // (self.head_size or math.gcd(self._inner // self.groups, 64))

    def __post_init__(self) -> None:
        super().__post_init__()
        self.check_divides("groups", "expand · size", self._inner)
        if self.head_size is not None:
            self.check_divides("head_size", "expand · size / groups", self._inner // self.groups)
        if (limit := self.dt_limit) is not None:
            is_pair = isinstance(limit, tuple | list) and len(limit) == 2 and all(map(is_number, limit))
            if not (is_pair and 0 <= limit[0] <= limit[1]):
                raise ValueError(f"mamba2: `dt_limit` is (low, high), with 0 ≤ low ≤ high; received {limit!r}.")
            self._settle(dt_limit=tuple(map(float, limit)))
