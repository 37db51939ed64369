"""Gated linear attention: a matrix memory with a decay for each key."""

from __future__ import annotations

import dataclasses

import jax.numpy as jnp
from jax import Array
from jax.nn import log_sigmoid, silu

from funcrnn.cell import Params
from funcrnn.cells.mixers.chunked import linear_attention
from funcrnn.cells.mixers.episodes import Episodes
from funcrnn.cells.mixers.mixer import KeyValueMixer, Stage, by_head, joined, linear, parts
from funcrnn.cells.recurrent import Parameter
from funcrnn.layers.base import settings
from funcrnn.layers.initializers import ones, zeros
from funcrnn.layers.normalize import rms_normalized
from funcrnn.layers.products import along_rows


@settings
class GLA(KeyValueMixer):
    """The gated linear attention layer (Yang et al., 2023, arXiv:2312.06635), with H heads of K × V states.

        q, k, v, z, r = xW                g = log σ(rW_g + b_g) / τ
        S' = diag(eᵍ) S + kvᵀ             for each head
        y  = (gain ⊙ rms_norm(S'ᵀq / √K) ⊙ silu(z)) W_out

    The norm is that of the authors' code. x is (B, D), y is (B, size) and the state is S, (B, H, K, V). The parameters
    are `w` (D, 2HK + 2HV + rank), `w_g` (rank, HK), `b_g` (HK), `gain` (V) and `w_out` (HV, size).

    Args:
        key_size: K. None is size / 2H, rounded up.
        value_size: V. None is size / H, rounded up.
        rank: The width of r.
        temperature: τ.
        kernel: If given, q, k and v pass through a causal convolution and silu, and the state is the named tuple
            (memory, recent). That helps recall. Other settings are as for `fr.mamba`.

    >>> import funcrnn as fr, jax, jax.numpy as jnp
    >>> layer, x = fr.gla(16), jnp.ones((2, 3))
    >>> y, state = jax.jit(layer.step)(jax.jit(layer.init)(jax.random.key(0), x), x)
    >>> y.shape, state.shape
    ((2, 16), (2, 4, 2, 4))
    """

    _: dataclasses.KW_ONLY
    kernel: int | None = None
    heads: int = 4
    rank: int = 16
    temperature: float = 16.0
    epsilon: float = 1e-5

    sizes = "size", "heads", "rank"

    def mix(self, params: Params, x: Array, convolve: Stage, recur: Stage) -> Array:
        H, K, V = self.memory_shape
        qkv, z, r = parts(linear(params, "", x), self.channels, H * V, self.rank)
        q, k, v = self.queries_keys_values(qkv, convolve)
        g = log_sigmoid(linear(params, "_g", r)) / self.temperature
        y = rms_normalized(recur(q / K**0.5, k, v, by_head(g, H)), self.epsilon)
        return linear(params, "_out", joined(along_rows(params["gain"], y) * y) * silu(z))

    def rule(self, S: Array, q: Array, k: Array, v: Array, g: Array) -> tuple[Array, Array]:
        S = jnp.exp(g)[..., None] * S + jnp.einsum("bhk,bhv->bhkv", k, v)
        return jnp.einsum("bhkv,bhk->bhv", S, q), S

    def chunked(self, episodes: Episodes, S: Array, q: Array, k: Array, v: Array, g: Array) -> tuple[Array, Array]:
        return linear_attention(S, q, k, v, episodes.forgetting(g), cuts=episodes.cuts)

    def layout(self, width: int) -> dict[str, Parameter]:
        H, K, V = self.memory_shape
        return {
            **self.linear_layout("", width, self.channels + H * V + self.rank),
            **self.convolution_layout(),
            "w_g": Parameter(self.w_init, (self.rank, H * K)),
            "b_g": Parameter(zeros, (H * K,)),
            "gain": Parameter(ones, (V,)),
            **self.linear_layout("_out", H * V, self.size),
        }

    def __post_init__(self) -> None:
        super().__post_init__()
        self.check_positive("temperature")
