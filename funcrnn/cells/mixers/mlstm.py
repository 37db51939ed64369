"""The matrix LSTM, with exponential gates."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.nn import log_sigmoid, sigmoid

from funcrnn.cell import Params
from funcrnn.cells.mixers.chunked import linear_attention
from funcrnn.cells.mixers.episodes import Episodes, where
from funcrnn.cells.mixers.mixer import KeyValueMixer, Stage, by_head, joined, linear, parts
from funcrnn.cells.recurrent import Parameter
from funcrnn.layers.base import settings
from funcrnn.layers.initializers import Initializer, ones, zeros
from funcrnn.layers.normalize import standardized
from funcrnn.layers.products import along_rows


class MatrixMemory(NamedTuple):
    """The memory `c` (B, H, K, V), the normaliser `n` (B, H, K) and the stabiliser `m` (B, H, 1)."""

    c: Array
    n: Array
    m: Array


jax.export.register_namedtuple_serialization(MatrixMemory, serialized_name="funcrnn.MatrixMemory")


def small_normal(key: Array, shape: tuple[int, ...], dtype: Any) -> Array:
    return jax.nn.initializers.variance_scaling(0.4, "fan_in", "normal")(key, shape, dtype)


def gate_biases(key: Array, shape: tuple[int, ...], dtype: Any) -> Array:
    """b_i starts at −10, and b_f runs from 3 to 6 over the heads."""
    heads = shape[0] // 2
    return jnp.concatenate([jnp.full(heads, -10, dtype), jnp.linspace(3, 6, heads, dtype=dtype)])


@settings
class MLSTM(KeyValueMixer):
    """The mLSTM (Beck et al., 2024, arXiv:2405.04517), in the layer of xLSTM 7B (arXiv:2503.13427).

        q, k, v, z = xW                   a_i, a_f = cap tanh((xW_gates + b_gates) / cap)
        m' = max(log σ(a_f) + m, a_i)     for each of H heads
        i  = exp(a_i − m')                f = exp(log σ(a_f) + m − m')
        c' = fc + ikvᵀ                    n' = fn + ik
        h  = c'ᵀq / (max(|n'ᵀq|, exp(−m')) + ε)         with q divided by √K
        y  = (gain ⊙ layer_norm(h) ⊙ σ(z)) W_out

    x is (B, D) and y is (B, size). The state is the named tuple (c, n, m), of (B, H, K, V), (B, H, K) and (B, H, 1).
    The parameters are `w` (D, 2HK + 2HV), `w_gates` (D, 2H), `b_gates` (2H), `gain` (HV) and `w_out` (HV, size).

    Args:
        gate_cap: At most 80, which keeps exp(−m) finite. Other settings are as for `fr.gla`.

    >>> import funcrnn as fr, jax, jax.numpy as jnp
    >>> layer, x = fr.mlstm(16), jnp.ones((2, 3))
    >>> y, state = jax.jit(layer.step)(jax.jit(layer.init)(jax.random.key(0), x), x)
    >>> y.shape, state.c.shape
    ((2, 16), (2, 4, 2, 4))
    """

    _: dataclasses.KW_ONLY
    w_init: Initializer = small_normal
    kernel: int | None = None
    heads: int = 4
    gate_cap: float = 15.0
    epsilon: float = 1e-6

    sizes = "size", "heads"
    reads_input_itself = True

    def mix(self, params: Params, x: Array, convolve: Stage, recur: Stage) -> Array:
        H, K, V = self.memory_shape
        qkv, z = parts(linear(params, "", x), self.channels, H * V)
        q, k, v = self.queries_keys_values(qkv, convolve)
        a_i, a_f = parts(self.gate_cap * jnp.tanh(linear(params, "_gates", x) / self.gate_cap), H, H)
        h = recur(q / K**0.5, k, v, by_head(a_i, H), by_head(log_sigmoid(a_f), H))
        h = joined(standardized(h, self.epsilon)[0])
        return linear(params, "_out", along_rows(params["gain"], h) * h * sigmoid(z))

    def rule(self, memory: Any, q: Array, k: Array, v: Array, log_i: Array, log_f: Array) -> tuple[Array, Any]:
        c, n, m_before = memory
        m = jnp.maximum(log_f + m_before, log_i)
        i, f = jnp.exp(log_i - m), jnp.exp(log_f + m_before - m)
        c = f[..., None] * c + jnp.einsum("bhk,bhv->bhkv", i * k, v)
        n = f * n + i * k
        h = self._normalized(jnp.einsum("bhkv,bhk->bhv", c, q), jnp.sum(n * q, -1, keepdims=True), m)
        return h, MatrixMemory(c, n, m)

    def _normalized(self, read: Array, weight: Array, m: Array) -> Array:
        return read / (jnp.maximum(jnp.abs(weight), jnp.exp(-m)) + self.epsilon)

    def chunked(self, episodes: Episodes, memory: Any, q: Array, k: Array, v: Array, log_i: Array, log_f: Array) -> Any:
        """Given m, it is linear attention, with n as one more column of c. Steps m' = max(a + m, b) compose too."""

        def advanced(m: Array, a: Array, b: Array) -> Array:
            # After a cut, m is left out: the gradient of a maximum would send a NaN to the side that lost too.
            return jnp.where(a == -jnp.inf, b, jnp.maximum(a + m, b))

        def compose(earlier: Any, later: Any) -> Any:
            return later[0] + earlier[0], advanced(earlier[1], *later)

        c, n, m = memory
        log_i = log_i if episodes.valid is None else where(~episodes.valid, -jnp.inf, log_i)
        from_zero = -jnp.inf if episodes.cuts is None else where(~episodes.cuts, -jnp.inf, log_f)
        a, b = lax.associative_scan(compose, (episodes.forgetting(log_f), jnp.maximum(from_zero, log_i)), axis=1)
        ms = advanced(m[:, None], a, b)
        g = episodes.forgetting(log_f + jnp.concatenate([m[:, None], ms[:, :-1]], 1) - ms)
        c, v = jnp.concatenate([c, n[..., None]], -1), jnp.concatenate([v, jnp.ones_like(ms)], -1)
        read, c = linear_attention(c, q, jnp.exp(log_i - ms) * k, v, g, cuts=episodes.cuts)
        return self._normalized(read[..., :-1], read[..., -1:], ms), MatrixMemory(c[..., :-1], c[..., -1], ms[:, -1])

    def layout(self, width: int) -> dict[str, Parameter]:
        H, _, V = self.memory_shape
        return {
            **self.linear_layout("", width, self.channels + H * V),
            **self.convolution_layout(),
            "w_gates": Parameter(zeros, (width, 2 * H)),
            "b_gates": Parameter(gate_biases, (2 * H,)),
            "gain": Parameter(ones, (H * V,)),
            **self.linear_layout("_out", H * V, self.size),
        }

    def zero_memory(self, zeros: Callable[..., Any]) -> Any:
        H, K, V = self.memory_shape
        return MatrixMemory(zeros(H, K, V), zeros(H, K), zeros(H, 1))

    def __post_init__(self) -> None:
        super().__post_init__()
        self.check_positive("gate_cap", 80)
