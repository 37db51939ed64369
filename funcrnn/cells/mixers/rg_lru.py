"""The real-gated linear recurrent unit, in Griffin's recurrent block."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.nn import gelu, sigmoid, softplus

from funcrnn.cell import Params
from funcrnn.cells.mixers.chunked import diagonal
from funcrnn.cells.mixers.episodes import Episodes
from funcrnn.cells.mixers.initializers import inverse_softplus
from funcrnn.cells.mixers.mixer import Mixer, Stage, by_head, joined, linear, parts
from funcrnn.cells.recurrent import Parameter
from funcrnn.layers.base import settings
from funcrnn.layers.initializers import Initializer, lecun, zeros
from funcrnn.layers.products import along_rows


def decay_logit(key: Array, shape: tuple[int, ...], dtype: Any) -> Array:
    """With the gate r at 1, a starts uniform from 0.9 to 0.999."""
    return inverse_softplus(-jnp.log(jax.random.uniform(key, shape, dtype, 0.9, 0.999)) / 8)


def lecun_blocks(key: Array, shape: tuple[int, ...], dtype: Any) -> Array:
    return jax.nn.initializers.lecun_normal(batch_axis=0)(key, shape, dtype)


@settings
class RGLRU(Mixer):
    """The recurrent block of Griffin and RecurrentGemma (De et al., 2024, arXiv:2402.19427), around an RG-LRU.

        u, z = xW + b                     u = conv(u)
        r  = σ(uW_r + b_r)                i = σ(uW_i + b_i)
        a  = exp(−8r ⊙ softplus(Λ))
        h' = a ⊙ h + √(1 − a²) ⊙ i ⊙ u
        y  = (h' ⊙ gelu(z)) W_out + b_out

    RecurrentGemma's code leaves √(1 − a²) out at a sequence's first step; the paper, and this layer, do not.

    x is (B, D) and y is (B, size). The state is the named tuple (memory, recent): h (B, E), and the convolution's last
    inputs. The parameters are `w` (D, 2E), `b`, `conv` (kernel, E), `b_conv`, `w_r` and `w_i` (blocks, E / blocks,
    E / blocks), `b_r`, `b_i` and Λ = `decay` (E), `w_out` (E, size) and `b_out`.

    Args:
        inner_size: E. None is `size`.
        blocks: W_r and W_i are block-diagonal, with this many blocks. None is 16, or the largest divisor of 16 that
            divides E. Other settings are as for `fr.mamba`.

    >>> import funcrnn as fr, jax, jax.numpy as jnp
    >>> layer, x = fr.rg_lru(8, inner_size=12), jnp.ones((2, 3))
    >>> y, state = jax.jit(layer.step)(jax.jit(layer.init)(jax.random.key(0), x), x)
    >>> y.shape, state.memory.shape
    ((2, 8), (2, 12))
    """

    _: dataclasses.KW_ONLY
    bias: bool = True
    w_init: Initializer = lecun
    inner_size: int | None = None
    blocks: int | None = None

    def mix(self, params: Params, x: Array, convolve: Stage, recur: Stage) -> Array:
        u, z = parts(linear(params, "", x), self.channels, self.channels)
        u = convolve(u)
        r, i = self._gate(params["w_r"], params["b_r"], u), self._gate(params["w_i"], params["b_i"], u)
        log_a = -8 * r * along_rows(softplus(params["decay"].astype(r.dtype)), r)
        scale = jnp.sqrt(jnp.maximum(-jnp.expm1(2 * log_a), 1e-12))  # the root has no slope at 0
        return linear(params, "_out", recur(log_a, scale * i * u) * gelu(z))

    def _gate(self, w: Array, b: Array, u: Array) -> Array:
        a = jnp.einsum("...gi,gio->...go", by_head(u, w.shape[0]), w.astype(u.dtype))
        return sigmoid(joined(a) + along_rows(b, u))

    def rule(self, h: Array, log_a: Array, added: Array) -> tuple[Array, Array]:
        h = jnp.exp(log_a) * h + added
        return h, h

    def chunked(self, episodes: Episodes, h: Array, log_a: Array, added: Array) -> tuple[Array, Array]:
        return diagonal(h, (episodes.forgetting(log_a), added), lambda chunk: chunk, lambda hs, _: hs)

    def layout(self, width: int) -> dict[str, Parameter]:
        E, blocks = self.channels, self.blocks or math.gcd(self.channels, 16)
        return {
            **self.linear_layout("", width, 2 * E),
            **self.convolution_layout(bias=True),
            **dict.fromkeys(("w_r", "w_i"), Parameter(lecun_blocks, (blocks, E // blocks, E // blocks))),
            **dict.fromkeys(("b_r", "b_i"), Parameter(zeros, (E,))),
            "decay": Parameter(decay_logit, (E,)),
            **self.linear_layout("_out", E, self.size),
        }

    def zero_memory(self, zeros: Callable[..., Any]) -> Any:
        return zeros(self.channels)

    @property
    def channels(self) -> int:
        return self.inner_size or self.size

    @property
    def constructor(self) -> str:
        return "rg_lru" if type(self) is RGLRU else super().constructor

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.blocks is not None:
            self.check_divides("blocks", "the inner size", self.channels)
