"""Gated DeltaNet: a memory that replaces what a key holds, and forgets."""

from __future__ import annotations

import dataclasses
import math
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.nn import sigmoid, silu, softplus

from funcrnn.cell import Params
from funcrnn.cells.mixers.chunked import linear_attention
from funcrnn.cells.mixers.episodes import Episodes
from funcrnn.cells.mixers.initializers import log_rate, time_step_bias
from funcrnn.cells.mixers.mixer import KeyValueMixer, Stage, by_head, joined, linear, parts
from funcrnn.cells.recurrent import Parameter
from funcrnn.layers.base import settings
from funcrnn.layers.initializers import ones
from funcrnn.layers.normalize import rms_normalized
from funcrnn.layers.products import along_rows


def unit(a: Array) -> Array:
    return a * lax.rsqrt(jnp.sum(a * a, -1, keepdims=True) + 1e-6)


@settings
class GatedDeltaNet(KeyValueMixer):
    """The Gated DeltaNet layer (Yang, Kautz and Hatamizadeh, 2024, arXiv:2412.06464), with H heads of K × V states.

        qkv, z, b, a = xW                 q, k, v = silu(conv(qkv))
        β = σ(b)                          g = −exp(a_log) softplus(a + b_dt)
        S̃  = eᵍS                          for each head, with |k| = 1 and |q| = 1 / √K
        S' = S̃ + βk(v − S̃ᵀk)ᵀ
        y  = (gain ⊙ rms_norm(S'ᵀq) ⊙ silu(z)) W_out

    x is (B, D) and y is (B, size). The state is the named tuple (memory, recent): S (B, H, K, V), and the convolution's
    last inputs. The parameters are `w` (D, 2HK + 2HV + 2H), `conv` (kernel, 2HK + HV), `a_log` and `b_dt` (H), `gain`
    (V) and `w_out` (HV, size).

    Args:
        heads: H. None is size / 128, rounded up, as the paper's heads are 128 wide.
        key_size: K. None is size / H, rounded up.
        value_size: V. None is K. Other settings are as for `fr.mamba`.

    >>> import funcrnn as fr, jax, jax.numpy as jnp
    >>> layer, x = fr.gated_delta_net(8, heads=2), jnp.ones((2, 3))
    >>> y, state = jax.jit(layer.step)(jax.jit(layer.init)(jax.random.key(0), x), x)
    >>> y.shape, state.memory.shape
    ((2, 8), (2, 2, 4, 4))
    """

    _: dataclasses.KW_ONLY
    heads: int | None = None
    epsilon: float = 1e-6

    def mix(self, params: Params, x: Array, convolve: Stage, recur: Stage) -> Array:
        H, K, V = self.memory_shape
        qkv, z, b, a = parts(linear(params, "", x), self.channels, H * V, H, H)
        q, k, v = self.queries_keys_values(qkv, convolve)
        g = -jnp.exp(along_rows(params["a_log"], a)) * softplus(a + along_rows(params["b_dt"], a))
        y = rms_normalized(recur(unit(q) / K**0.5, unit(k), v, by_head(g, H), by_head(sigmoid(b), H)), self.epsilon)
        return linear(params, "_out", joined(along_rows(params["gain"], y) * y) * silu(z))

    def rule(self, S: Array, q: Array, k: Array, v: Array, g: Array, beta: Array) -> tuple[Array, Array]:
        S = jnp.exp(g)[..., None] * S
        S = S + jnp.einsum("bhk,bhv->bhkv", k, beta * (v - jnp.einsum("bhkv,bhk->bhv", S, k)))
        return jnp.einsum("bhkv,bhk->bhv", S, q), S

    def chunked(self, episodes: Episodes, S: Array, q: Array, k: Array, v: Array, g: Array, beta: Array) -> Any:
        return linear_attention(S, q, k, v, episodes.forgetting(g), beta, cuts=episodes.cuts)

    def layout(self, width: int) -> dict[str, Parameter]:
        H, _, V = self.memory_shape
        return {
            **self.linear_layout("", width, self.channels + H * V + 2 * H),
            **self.convolution_layout(),
            "a_log": Parameter(log_rate, (H,)),
            "b_dt": Parameter(time_step_bias, (H,)),
            "gain": Parameter(ones, (V,)),
            **self.linear_layout("_out", H * V, self.size),
        }

    @property
    def memory_shape(self) -> tuple[int, int, int]:
        H = self.heads or math.ceil(self.size / 128)
        K = self.key_size or math.ceil(self.size / H)
        return H, K, self.value_size or K
