"""Each cell against a plain NumPy statement of its paper's equations."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import funcrnn as fr
from tests.cells.catalog import FAMILY, VARIANTS, each, example
from tests.support import assert_close


def sigmoid(a):
    return 1 / (1 + np.exp(-a))


FUNCTIONS = {
    "sigmoid": sigmoid,
    "tanh": np.tanh,
    "relu": lambda a: np.maximum(a, 0),
    "softsign": lambda a: a / (1 + abs(a)),
    "hard_sigmoid": lambda a: np.clip(a / 6 + 0.5, 0, 1),
    "elu": lambda a: np.where(a > 0, a, np.expm1(a)),
}


def bounded(a, bound):
    return a if bound is None else np.clip(a, -bound, bound)


def function(name, clip):
    return lambda a: FUNCTIONS[name](bounded(a, clip))


def layer_norm(a, gain):
    return gain * (a - a.mean(-1, keepdims=True)) / np.sqrt(a.var(-1, keepdims=True) + 1e-5)


def projected(p, x, gates):
    return np.split(x @ p["w"] + p.get("b", 0), gates, -1)


def elman(cell, p, x, h):
    h = function(cell.activation, cell.clip)(x @ p["w"] + h @ p["u"] + p.get("b", 0))
    return h, h


def lstm(cell, p, x, state):
    h, c = state
    sigma, phi = function(cell.gate_activation, cell.clip), function(cell.activation, cell.clip)
    xw, hu = x @ p["w"], h @ p["u"]
    if cell.layer_norm:
        xw, hu = layer_norm(xw, p["gain_w"]), layer_norm(hu, p["gain_u"])
    a = np.split(xw + hu + p.get("b", 0), 3 if cell.coupled else 4, -1)

    def peep(c, k):
        block = np.split(p.get("p", np.zeros((len(a) - 1) * cell.size)), len(a) - 1, -1)[k]
        return c @ (block if block.ndim == 2 else np.diag(block))

    i = sigma(a[0] + peep(c, 0))
    f = 1 - i if cell.coupled else sigma(a[1] + peep(c, 1))
    c = bounded(f * c + i * phi(a[-2]), cell.cell_clip)
    shown = layer_norm(c, p["gain_c"]) + p["b_c"] if cell.layer_norm else c
    h = sigma(a[-1] + peep(c, -1)) * FUNCTIONS[cell.output_activation or cell.activation](shown)
    h = h @ p.get("w_proj", np.eye(cell.size))
    return h, (h, c)


def gru(cell, p, x, h):
    sigma, phi = function(cell.gate_activation, cell.clip), function(cell.activation, cell.clip)
    (x_r, x_z, x_n), (u_r, u_z, u_n) = projected(p, x, 3), np.split(p["u"], 3, -1)
    r, z = sigma(x_r + h @ u_r), sigma(x_z + h @ u_z)
    n = phi(x_n + (r * (h @ u_n + p.get("b_hn", 0)) if cell.reset == "after" else (r * h) @ u_n))
    h = z * h + (1 - z) * n
    return h, h


def mgu(cell, p, x, h):
    (x_f, x_n), (u_f, u_n) = projected(p, x, 2), np.split(p["u"], 2, -1)
    f = sigmoid(x_f + h @ u_f)
    if cell.variant == "paper":
        h = (1 - f) * h + f * np.tanh(x_n + (f * h) @ u_n)
    else:
        h = f * h + (1 - f) * np.tanh(x_n + f * (h @ u_n + p["b_hn"]))
    return h, h


def ind_rnn(cell, p, x, h):
    h = FUNCTIONS[cell.activation](x @ p["w"] + bounded(p["u"], cell.max_gain) * h + p["b"])
    return h, h


def sru(cell, p, x, c):
    (w_f, w_r, w), (v_f, v_r), (b_f, b_r) = np.split(p["w"], 3, -1), np.split(p["v"], 2), np.split(p["b"], 2)
    f, r = sigmoid(x @ w_f + v_f * c + b_f), sigmoid(x @ w_r + v_r * c + b_r)
    c = f * c + (1 - f) * (x @ w)
    return r * c + (1 - r) * cell.skip_scale * (x if x.shape == c.shape else x @ p["w_skip"]), c


def light_gru(cell, p, x, h):
    xw = layer_norm(x @ p["w"], p["gain_w"]) if cell.layer_norm else x @ p["w"]
    a_z, a_n = np.split(xw + p["b"] + h @ p["u"], 2, -1)
    h = sigmoid(a_z) * h + (1 - sigmoid(a_z)) * np.maximum(a_n, 0)
    return h, h


def slstm(cell, p, x, state):
    """With no stabiliser: it must change nothing but the scale of c and n."""
    h, c, n, m = state
    recurrent = [
        np.hstack([h_k @ u_k for h_k, u_k in zip(*(np.hsplit(a, cell.heads) for a in (h, u)), strict=True)])
        for u in np.split(p["u"], 4, -1)
    ]
    a_i, a_f, a_g, a_o = np.add(projected(p, x, 4), recurrent)
    i, f = np.exp(a_i), sigmoid(a_f) if cell.forget == "sigmoid" else np.exp(a_f)
    c, n = f * c * np.exp(m) + i * np.tanh(a_g), f * n * np.exp(m) + i
    h, m = sigmoid(a_o) * c / n, np.maximum(np.log(f) + m, np.log(i))
    return h, (h, c * np.exp(-m), n * np.exp(-m), m)


def min_gru(cell, p, x, h):
    a_z, n = projected(p, x, 2)
    h = (1 - sigmoid(a_z)) * h + sigmoid(a_z) * n
    return h, h


def min_lstm(cell, p, x, h):
    a_i, a_f, g = projected(p, x, 3)
    i, f = sigmoid(a_i), sigmoid(a_f)
    h = f / (f + i) * h + i / (f + i) * g
    return h, h


def lru(cell, p, x, state):
    (b_re, b_im), (c_re, minus_c_im) = np.split(p["w"], 2, 1), np.split(p["w_out"], 2, 0)
    decay = np.exp(-np.exp(p["nu"]) + 1j * np.exp(p["theta"]))
    h = decay * (state[0] + 1j * state[1]) + np.exp(p["gamma"]) * (x @ (b_re + 1j * b_im))
    return (h @ (c_re - 1j * minus_c_im)).real + p["d"] * x, (h.real, h.imag)


def conv_lstm(cell, p, x, state):
    def convolved(a, w):
        padded = np.pad(a, [(0, 0), *(((k - 1) // 2, k // 2) for k in cell.kernel), (0, 0)])
        return sum(
            padded[:, *(slice(o, o + n) for o, n in zip(offset, a.shape[1:-1], strict=True))] @ w[offset]
            for offset in itertools.product(*map(range, cell.kernel))
        )

    a_i, a_f, a_g, a_o = np.split(convolved(x, p["w"]) + convolved(state[0], p["u"]) + p.get("b", 0), 4, -1)
    c = sigmoid(a_f) * state[1] + sigmoid(a_i) * np.tanh(a_g)
    h = sigmoid(a_o) * np.tanh(c)
    return h, (h, c)


@each([*FAMILY, *VARIANTS, fr.conv_lstm(2, (3, 1, 2))])
def test_a_step_follows_the_equations(cell, float64):
    params, xs, state = jax.tree.map(np.asarray, example(cell))
    expected = globals()[cell.kind](cell, params, xs[:, 0], state)
    assert_close(jax.tree.leaves(jax.jit(cell.step)(params, xs[:, 0], state)), jax.tree.leaves(expected), 1e-12)


@pytest.mark.parametrize("a_i", [-1e4, 0.0, 1e4])
def test_the_stabiliser_keeps_an_slstm_finite_from_its_first_step(a_i):
    cell, xs = fr.slstm(1, forget="exp"), jnp.ones((1, 3, 1))
    params = {"w": jnp.zeros((1, 4)), "u": jnp.zeros((1, 4)), "b": jnp.array([a_i, 50.0, 1.0, 0.0])}
    value, gradients = jax.value_and_grad(lambda p: fr.unroll(cell, p, xs)[0].mean())(params)
    assert value == pytest.approx(0.5 * np.tanh(1), abs=1e-6)
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(gradients))


def test_a_min_lstm_whose_gates_both_round_to_zero_still_shares_between_them():
    params = {"w": jnp.zeros((1, 3)), "b": jnp.array([-200.0, -200.0, 4.0])}
    assert jax.jit(fr.min_lstm(1).step)(params, jnp.ones((1, 1)))[0].item() == 2.0


@pytest.mark.parametrize(("own", "cells"), [(0.5, 3.0), (3.0, 0.5)])
def test_an_activation_and_its_cell_both_bound_the_argument(own, cells):
    cell = fr.elman(1, activation=fr.activation("identity", clip=own), clip=cells, bias=False)
    params = {"w": np.ones((1, 1), np.float32), "u": np.ones((1, 1), np.float32)}
    assert cell.step(params, np.full((1, 1), 2, np.float32))[0].tolist() == [[0.5]]


def test_an_activation_refuses_a_negative_bound():
    with pytest.raises(ValueError, match="`clip` bounds the size of the argument"):
        fr.activation("tanh", clip=-1)
