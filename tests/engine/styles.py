"""Cells in many styles. Each maker returns (step, params, first state) for B rows, D inputs, H units."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.support import normal, randomized

STYLES = {}


def style(maker):
    STYLES[maker.__name__] = maker
    return maker


def weights(**shapes):
    return {name: 0.5 * normal(seed, *shape) for seed, (name, shape) in enumerate(shapes.items())}


@style
def concatenated_inputs(B, D, H):
    def step(p, x, state):
        h, c = state
        i, g, f, o = jnp.split(jnp.concatenate([x, h], -1) @ p["w"] + p["b"], 4, -1)
        c = jax.nn.sigmoid(f + 1) * c + jax.nn.sigmoid(i) * jnp.tanh(g)
        h = jax.nn.sigmoid(o) * jnp.tanh(c)
        return h, (h, c)

    return step, weights(w=(D + H, 4 * H), b=(4 * H,)), (normal(7, B, H), normal(8, B, H))


@style
def transposed_weights(B, D, H):
    def step(p, x, h):
        a, b = x @ p["w"].T, (p["u"] @ h.T).T
        r, z = jax.nn.sigmoid(a[:, :H] + b[:, :H]), jax.nn.sigmoid(a[:, H : 2 * H] + b[:, H : 2 * H])
        h = (1 - z) * jnp.tanh(a[..., -H:] + r * b[..., -H:]) + z * h
        return h, h

    return step, weights(w=(3 * H, D), u=(3 * H, H)), normal(7, B, H)


@style
def layer_norm(B, D, H):
    def step(p, x, h):
        a = x @ p["w"] + h @ p["u"]
        h = jnp.tanh((a - a.mean(-1, keepdims=True)) * jax.lax.rsqrt(a.var(-1, keepdims=True) + 0.1) * p["g"] + p["b"])
        return h, h

    return step, weights(w=(D, H), u=(H, H), g=(H,), b=(H,)), normal(7, B, H)


@style
def flax_lstm(B, D, H):
    cell = pytest.importorskip("flax.linen").OptimizedLSTMCell(H)
    state = (normal(7, B, H), normal(8, B, H))
    params = randomized(jax.eval_shape(cell.init, jax.random.key(0), state, jnp.zeros((B, D))))
    return (lambda p, x, state: cell.apply(p, state, x)[::-1]), params, state


@style
def vmapped_equinox_gru(B, D, H):
    equinox = pytest.importorskip("equinox")

    def step(cell, x, h):
        h = jax.vmap(cell)(x, h)
        return h, h

    return step, randomized(jax.eval_shape(lambda: equinox.nn.GRUCell(D, H, key=jax.random.key(0)))), normal(7, B, H)


@style
def einsum_with_a_gate_axis(B, D, H):
    def step(p, x, h):
        z, n = jnp.einsum("bd,gdh->gbh", x, p["w"]) + jnp.einsum("bk,ghk->gbh", h, p["u"]) + p["b"][:, None]
        h = h + jax.nn.sigmoid(z) * (jnp.sin(n) - h)
        return h, h

    return step, weights(w=(2, D, H), u=(2, H, H), b=(2, H)), normal(7, B, H)


@style
def block_diagonal_heads(B, D, H):
    def step(p, x, h):
        a = jnp.einsum("bnk,nkh->bnh", h, p["u"]) + (x @ p["w"]).reshape(B, 2, H)
        h = jax.nn.softmax(a, -1) + a.mean(1, keepdims=True) * 0.3
        return h.reshape(B, -1), h

    return step, weights(w=(D, 2 * H), u=(2, H, H)), normal(7, B, 2, H)


@style
def library_activations(B, D, H):
    def step(p, x, h):
        a = x @ p["w"] + h @ p["u"]
        nn = jax.nn
        mix = nn.gelu(a) + nn.gelu(a, approximate=False) - nn.softplus(a) + nn.elu(a) - nn.relu(a) + nn.silu(a)
        mix += nn.hard_sigmoid(a) + nn.leaky_relu(a) + nn.log_sigmoid(a) + jnp.clip(a, -0.5, 0.5) + nn.soft_sign(a)
        h = jnp.tanh(0.2 * (mix + jnp.abs(a) ** 1.5 + (1 + a * a) ** -2 + jnp.sign(a) * (a > 0.1)))
        return h, h

    return step, weights(w=(D, H), u=(H, H)), normal(7, B, H)


@style
def scalar_parameters_and_a_flat_state(B, D, H):
    def step(p, x, state):
        h = jnp.tanh(x @ p["w"] + p["gain"] * state["h"] * jnp.exp(-jnp.exp(p["decay"])) + state["level"][:, None])
        level = 0.5 * state["level"] + h @ p["v"]
        return {"h": h, "peak": h.max(-1)}, {"h": h, "level": level}

    return step, weights(w=(D, H), gain=(), decay=(H,), v=(H,)), {"h": normal(7, B, H), "level": normal(8, B)}


@style
def context_for_each_row(B, D, H):
    def step(p, x, h):
        h = jnp.tanh(x @ p["w"] + (h * p["context"]) @ p["u"] + p["context"] @ p["v"])
        return h, h

    return step, weights(w=(D, H), u=(H, H), v=(H, H), context=(B, H)), normal(7, B, H)


@style
def indexing_and_updates(B, D, H):
    order = np.random.default_rng(0).permutation(H)

    def step(p, x, h):
        a = jnp.tanh(x @ p["w"] + h[:, order] @ p["u"] + jnp.roll(h, 1, -1) - h[:, ::-1])
        h = a.at[:, ::2].add(h[:, ::2] * 0.5).at[:, 0].set(a[:, -1])
        return jnp.stack([h, a], -1), h

    return step, weights(w=(D, H), u=(H, H)), normal(7, B, H)


@style
def embedding_in_the_step(B, D, H):
    def step(p, x, h):
        h = jnp.tanh(p["table"][x.argmax(-1)] + h @ p["u"] + jnp.sort(x, -1) @ p["w"])
        return h, h

    return step, weights(table=(D, H), u=(H, H), w=(D, H)), normal(7, B, H)


@style
def unfit_read_out(B, D, H):
    def step(p, x, h):
        h = jnp.tanh(x @ p["w"] + h @ p["u"])
        return (h.argmax(-1), jnp.sort(h @ p["u"], -1)), h

    return step, weights(w=(D, H), u=(H, H)), normal(7, B, H)


@style
def delay_line_with_tied_weights(B, D, H):
    def step(p, x, state):
        new = jnp.tanh(x @ p["w"] + state[1] @ p["u"] + jax.lax.stop_gradient(state[0]) @ p["u"].T)
        return new @ p["w"].T, (new, state[0])

    return step, weights(w=(D, H), u=(H, H)), (normal(7, B, H), normal(8, B, H))


@style
def straight_through_spikes(B, D, H):
    @jax.custom_jvp
    def spike(v):
        return (v > 0).astype(v.dtype)

    spike.defjvps(lambda dv, _, v: dv / (1 + v * v))

    @jax.checkpoint
    def step(p, x, v):
        fired = spike(v)
        return fired, 0.8 * v + x @ p["w"] + fired @ p["u"] - fired

    return step, weights(w=(D, H), u=(H, H)), normal(7, B, H)
