import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import funcrnn as fr
from tests.support import assert_close, normal


@pytest.mark.parametrize("backend", ["fused", "hoisted"])
def test_a_float32_gradient_may_be_larger_than_the_float16_that_it_comes_from(backend):
    def step(p, x, h):
        p = jax.tree.map(lambda a: a.astype(h.dtype), p)
        h = 0 * h + x @ p["w"] + p["b"].at[1].get() + p["b"] / 2 + p["table"][x[:, 0].astype(int)]
        return h, h

    def loss(p, **options):
        ys, _ = fr.unroll(step, p, jnp.ones((2, 40, 3), jnp.float16), jnp.zeros((2, 4), jnp.float16), **options)
        return 2000 * ys.astype(jnp.float32).sum()

    params = {"w": jnp.ones((3, 4)), "b": jnp.ones(4), "table": jnp.ones((2, 4))}
    gradients = jax.jit(jax.grad(lambda p: loss(p, backend=backend)))(params)
    np.testing.assert_array_equal(gradients["w"], 160_000)
    np.testing.assert_array_equal(gradients["b"], [80_000, 720_000, 80_000, 80_000])
    np.testing.assert_array_equal(gradients["table"], [[0] * 4, [160_000] * 4])


def local_level(noises, belief, reading):
    mean, variance = belief[0], belief[1] + noises[0]
    spread, surprise = variance + noises[1], reading - mean
    gain = variance / spread
    return jnp.stack([mean + gain * surprise, (1 - gain) * variance]), jnp.log(spread) + surprise**2 / spread


def two_sides(gain, level, pair):
    level = 0.5 * level + gain * pair[0] - gain * pair[1]
    return level, level


def shared_mean(mean, levels, readings):
    levels = 0.5 * levels + (readings - mean)
    return levels, levels**2


def shared_gain(gain, levels, readings):
    levels = 0.5 * levels + gain * readings
    return levels, levels


def matrix_used_twice(w, h, pair):
    h = 0.5 * h + pair[0] @ w - pair[1] @ w
    return h, h


def token_losses(bias, h, token):
    return h / 2, jax.nn.logsumexp(bias + h) - (bias + h)[token.astype("int32")]


def cancelling(name, steps):
    """A step whose gradient is what is left of far larger terms; its parameters, first carry and inputs."""
    rng = np.random.default_rng(0)
    if name == "likelihood":
        return local_level, [0.01, 1], [0, 1], np.cumsum(0.1 * rng.normal(size=steps)) + rng.normal(size=steps)
    if name == "subtraction":
        return two_sides, 0.7, 0, 30 + rng.normal(size=(steps, 2))
    if name == "tokens":
        return token_losses, np.where(np.arange(70) < 3, 0, -30), np.zeros(70), rng.integers(0, 3, steps)
    if name == "rows":
        return shared_mean, 0, np.zeros(32), np.tile([30, -30], 16) + rng.normal(size=(steps, 32))
    return matrix_used_twice, rng.normal(size=(40, 40)) / 6, np.zeros(40), 3 + rng.normal(size=(steps, 2, 40))


@pytest.mark.parametrize(
    "name, steps, backend",
    [
        ("likelihood", 300_000, "auto"),
        ("likelihood", 300_000, "hoisted"),
        ("subtraction", 100_001, "auto"),
        ("subtraction", 200, "auto"),
        ("tokens", 200_000, "auto"),
        ("rows", 50_000, "auto"),
        ("products", 30_000, "auto"),
    ],
)
def test_terms_that_cancel_at_each_step_leave_the_digits_that_lax_scan_leaves(name, steps, backend):
    step, *arguments = cancelling(name, steps)

    def gradient(scan, dtype):
        def loss(params, first, xs):
            return scan(functools.partial(step, params), first, xs)[1].sum()

        return np.asarray(jax.jit(jax.grad(loss))(*(np.float32(a).astype(dtype) for a in arguments)))

    with jax.enable_x64():
        exact = gradient(jax.lax.scan, "float64")
    scans = functools.partial(fr.scan, backend=backend), jax.lax.scan
    ours, theirs = (np.abs(gradient(scan, "float32") - exact).max() for scan in scans)
    assert ours <= 10 * theirs + 1e-5 * np.abs(exact).max()


@pytest.mark.parametrize("name", ["two sides", "rows"])
def test_a_large_total_keeps_its_digits_in_a_short_loop(name):
    """Each step's terms cancel to a thousandth. A plain total of 256 of them is off by 4e-3."""
    noise = 0.03 * np.random.default_rng(0).normal(size=(256, 2, 1100))
    if name == "two sides":
        step, first, xs = two_sides, np.zeros(1100), 30 + noise
    else:
        step, first, xs = shared_gain, np.zeros((2, 1100)), np.array([[30], [-30]]) + noise

    def gradient(scan):
        def loss(gain):
            return scan(functools.partial(step, gain), np.float32(first), np.float32(xs))[1].sum()

        return jax.jit(jax.grad(loss))(jnp.ones(1100))

    assert_close(gradient(functools.partial(fr.scan, backend="fused")), gradient(jax.lax.scan), 5e-4)


@pytest.mark.parametrize("backend", ["fused", "hoisted"])
@pytest.mark.parametrize("rows", [(), (3,)])
def test_the_gradients_of_a_matrix_that_is_used_several_times_cancel_at_each_step(rows, backend):
    """Totalled apart, they are off by 1e-3."""
    rng = np.random.default_rng(0)
    w, xs = np.float32(rng.normal(size=(40, 40)) / 6), np.float32(30 + 0.03 * rng.normal(size=(256, 4, *rows, 40)))

    def step(w, h, x):
        h = 0.5 * h + x[0] @ w - (w.T @ x[1].T).T + (x[2] @ w.T - x[3] @ w.T) / 3
        return h, h

    def gradient(scan):
        return jax.jit(jax.grad(lambda w: scan(functools.partial(step, w), 0 * xs[0, 0], xs)[1].sum()))(w)

    assert_close(gradient(functools.partial(fr.scan, backend=backend)), gradient(jax.lax.scan), 2e-4)


NOT_LINEAR = {
    "a filled read": lambda d: d.at[np.array([0, 1, 9, 3])].get(mode="fill", fill_value=1.0),
    "8 bits": lambda d: (d / 8).astype(jnp.float8_e4m3fn).astype(d.dtype),
}


@pytest.mark.parametrize("name", NOT_LINEAR)
def test_a_rule_that_only_looks_linear_runs_at_each_step(name):
    scaled = jax.custom_vjp(lambda gain, x: gain * x)
    scaled.defvjp(lambda gain, x: (gain * x, x), lambda x, d: (NOT_LINEAR[name](d * x), None))

    def loss(scan, gain):
        return scan(lambda h, x: (h / 2 + scaled(gain, x),) * 2, gain, normal(0, 19, 4))[1].sum()

    scans = functools.partial(fr.scan, backend="fused"), jax.lax.scan
    assert_close(*(jax.jit(jax.grad(functools.partial(loss, scan)))(normal(1, 4)) for scan in scans))


def test_an_infinite_gradient_stays_infinite():
    xs = np.ones(100, "float32")
    xs[40] = np.inf
    assert jax.grad(lambda gain: fr.scan(lambda level, x: (level + gain * x, None), 0.0, xs)[0])(1.0) == np.inf
