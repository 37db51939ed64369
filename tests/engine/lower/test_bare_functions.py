import jax
import jax.numpy as jnp
import numpy as np
import pytest

import funcrnn as fr
from tests.engine.styles import STYLES, weights
from tests.support import ORACLE, assert_close, normal, value_and_gradients


@pytest.mark.long
@pytest.mark.parametrize("sizes", [(5, 4, 3, 7), (3, 3, 3, 3), (1, 2, 1, 1), (1, 3, 2, 5)], ids=str)
@pytest.mark.parametrize("name", STYLES)
def test_any_style_runs_fused_and_equals_the_scan(name, sizes):
    B, T, D, H = sizes
    step, params, state = STYLES[name](B, D, H)
    xs = normal(9, B, T, D)
    expected = value_and_gradients(step, params, xs, state, **ORACLE)
    assert_close(value_and_gradients(step, params, xs, state, backend="fused"), expected)


@pytest.mark.long
@pytest.mark.parametrize("name", STYLES)
def test_any_style_takes_a_mask_on_every_path(name):
    step, params, state = STYLES[name](3, 2, 4)
    options = {
        "mask": np.array([[1, 0, 1], [1, 0, 0], [1, 0, 1], [0, 0, 1]], bool),
        "time_major": True,
        "reverse": True,
    }
    xs = jnp.where(options["mask"][..., None], normal(9, 4, 3, 2), jnp.nan)
    expected = value_and_gradients(step, params, xs, state, **options, **ORACLE)
    for backend in ("fused", "hoisted"):
        assert_close(value_and_gradients(step, params, xs, state, **options, backend=backend), expected)


UNUSUAL = {
    "a mean over the rows": lambda a: a - a.mean(0),
    "rows in reverse": lambda a: a[::-1],
    "a sort": lambda a: jnp.sort(a, -1),
    "a convolution": jax.vmap(lambda row: jnp.convolve(row, jnp.ones(3), "same")),
    "a product of two states": lambda a: 0.1 * (a @ a.T) @ a,
    "a transpose": lambda a: a + a.T,
}


@pytest.mark.long
@pytest.mark.parametrize("name", UNUSUAL)
def test_a_step_that_is_no_plain_cell_takes_lengths_on_every_path(name):
    def step(p, x, h):
        h = jnp.tanh(UNUSUAL[name](jnp.tanh(x @ p["w"] + h @ p["u"]) * h))
        return h, h

    arguments = (step, weights(w=(4, 4), u=(4, 4)), normal(2, 4, 4, 4), normal(3, 4, 4))
    lengths = np.array([4, 2, 0, 3])
    expected = value_and_gradients(*arguments, lengths=lengths, **ORACLE)
    for backend in ("hoisted", "fused"):
        assert_close(value_and_gradients(*arguments, lengths=lengths, backend=backend), expected)


def test_batch_statistics_outside_the_recurrence_keep_their_gradient_under_a_mask():
    def step(p, x, h):
        a = jnp.tanh(x @ p["w"])
        h = jnp.tanh(a / (1 + (a * a).mean(0)) + h @ p["u"])
        return h, h

    arguments = (step, weights(w=(2, 3), u=(3, 3)), normal(2, 3, 4, 2), normal(3, 3, 3))
    expected = value_and_gradients(*arguments, lengths=np.array([4, 1, 2]), **ORACLE)
    assert_close(value_and_gradients(*arguments, lengths=np.array([4, 1, 2]), backend="fused"), expected)


def test_integer_and_complex_states_run_on_every_path():
    def step(p, x, state):
        z = state["z"] * jnp.exp(1j * p) + x
        return z.real * state["count"], {"z": z, "count": state["count"] + 1}

    state = {"z": jnp.ones((2, 3), jnp.complex64), "count": jnp.ones((2, 1), jnp.int32)}
    arguments = (step, normal(0, 3), normal(1, 2, 4, 3), state)
    expected = value_and_gradients(*arguments, **ORACLE)
    for backend in ("fused", "hoisted"):
        actual = value_and_gradients(*arguments, backend=backend)
        jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-4), actual, expected)


def test_noise_drawn_in_the_step_stays_fused():
    def step(p, x, h, key):
        noise, drop = jax.random.split(key)
        h = jnp.tanh(x @ p["w"] + h @ p["u"] + jax.random.normal(noise, h.shape[1:]))
        return h * jax.random.bernoulli(drop, 0.5, h.shape), h

    arguments = (step, weights(w=(3, 3), u=(3, 3)), normal(2, 3, 3, 3), normal(3, 3, 3))
    options = {"key": jax.random.key(0), "lengths": np.array([1, 3, 2])}
    expected = value_and_gradients(*arguments, **options, **ORACLE)
    for backend in ("fused", "hoisted"):
        assert_close(value_and_gradients(*arguments, **options, backend=backend), expected)


def test_nan_infinity_and_small_values_come_through_as_in_jax():
    def step(_, x, h):
        a = x + h
        return (jnp.tanh(a), jax.nn.sigmoid(a), jnp.exp(a), jnp.maximum(a, 0), jnp.log1p(a), 0 * a, a.max(-1)), h

    xs = jnp.array([np.nan, np.inf, -np.inf, 1e-20, -1e-6, 80.0, -80.0, 0.5]).reshape(2, 2, 2)
    actual, expected = (fr.unroll(step, None, xs, jnp.zeros((2, 2)), backend=b)[0] for b in ("fused", "scan"))
    for got, want in zip(actual, expected, strict=True):
        np.testing.assert_allclose(got, want, rtol=1e-5)
