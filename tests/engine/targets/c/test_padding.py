"""Rows that end early: every way to skip them gives what `lax.scan` gives, and the work really is left out."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import funcrnn as fr
from funcrnn.engine.stages import stages_of
from tests.support import ORACLE, assert_close, normal, random_params, value_and_gradients, weighted_sum

STEPS = 35


def masks(kind, rows):
    rng = np.random.default_rng(rows)
    lengths = rng.permutation(np.linspace(0, STEPS, rows + (rows == 1) * 2).astype(int)[rows == 1 :][:rows])
    return {
        "lengths": {"lengths": lengths},
        "reverse": {"lengths": lengths, "reverse": True},
        "holes": {"mask": rng.random((rows, STEPS)) < 0.3, "resets": rng.random((rows, STEPS)) < 0.1},
    }[kind]


def programs(layer, params, xs, state=None, **options):
    gradient = jax.grad(lambda params: weighted_sum(fr.unroll(layer, params, xs, state, backend="fused", **options)))
    return [stages["order"] for stages in stages_of(gradient, params)]


def long(*case):
    return pytest.param(*case, marks=pytest.mark.long)


@pytest.mark.parametrize(
    ("layer", "rows", "kind", "cores"),
    [
        (fr.lstm(16), 12, "lengths", 2),
        (fr.gru(80), 19, "reverse", 2),
        (fr.mamba2(16, state_size=32, head_size=16), 3, "lengths", 2),
        long(fr.lstm(70, layer_norm=True), 17, "holes", 3),
        long(fr.lstm(70), 5, "lengths", 1),
        long(fr.lstm(70), 1, "reverse", 2),
        long(fr.gru(2), 37, "holes", 2),
        long(fr.gru(9), 1, "lengths", 2),
        long(fr.gla(16), 2, "reverse", 4),
        long(fr.mamba(16), 5, "holes", 2),
    ],
    ids=str,
)
def test_skipping_changes_no_result(layer, rows, kind, cores, on_cores):
    on_cores(cores)
    xs, options = normal(0, rows, STEPS, 16), masks(kind, rows)
    params = jax.tree.map(lambda leaf: leaf * 2 / len(leaf) ** 0.5, random_params(layer, xs))
    assert all(
        "= needed" in p or "of needed" in p or "select(needed" in p for p in programs(layer, params, xs, **options)
    )
    expected = value_and_gradients(layer, params, xs, **options, **ORACLE)
    assert_close(value_and_gradients(layer, params, xs, **options, backend="fused"), expected, 1e-4)


@pytest.mark.parametrize("size", [12, 130])
def test_a_skipped_step_leaves_no_zero_for_the_backward_pass_to_divide_by(size, on_cores):
    def step(p, x, h):
        z = jnp.exp(x @ p["w"])
        h = jnp.tanh(jnp.log(z) / z + h @ p["u"])
        return jnp.log(2 + h) / z @ p["u"], h

    on_cores(2)
    params = {"w": normal(0, 100, size) / 30, "u": normal(1, size, size) / size}
    arguments, options = (step, params, normal(2, 5, STEPS, 100), normal(3, 5, size)), masks("lengths", 5)
    expected = value_and_gradients(*arguments, **options, **ORACLE)
    assert_close(value_and_gradients(*arguments, **options, backend="fused"), expected)


def test_columns_are_not_taken_for_rows_where_there_are_as_many():
    def step(_, x, state):
        a, b = state
        return (a, jnp.sin(x["other"])), (jnp.tanh(a + x["own"]), b * 0.5 + x["other"])

    xs, state = {"own": normal(0, 8, STEPS, 8), "other": normal(1, 8, STEPS, 8)}, (normal(2, 8, 8), normal(3, 8, 8))
    options = masks("lengths", 8)
    expected = value_and_gradients(step, None, xs, state, **options, **ORACLE)
    assert_close(value_and_gradients(step, None, xs, state, **options, backend="fused"), expected)


@pytest.mark.long
@pytest.mark.parametrize("rows", [1, 3])
def test_under_vmap_each_member_has_lengths_of_its_own(rows):
    cell, xs = fr.gru(20), normal(0, 4, rows, STEPS, 5)
    params, lengths = random_params(cell, xs[0]), np.random.default_rng(0).integers(0, STEPS, (4, rows))

    def loss(params, **options):
        results = jax.vmap(lambda xs, n: fr.unroll(cell, params, xs, lengths=n, **options))(xs, lengths)
        return weighted_sum(results), results

    actual, expected = (
        jax.jit(jax.grad(functools.partial(loss, **options), has_aux=True))(params)
        for options in ({"backend": "fused"}, ORACLE)
    )
    assert_close(actual, expected, 1e-4)


def test_rows_that_meet_are_not_skipped():
    def step(u, x, h):
        h = jnp.tanh(x + (h - h.mean(0)) @ u)
        return h, h

    arguments = step, normal(0, 4, 4), normal(1, 3, STEPS, 4), normal(2, 3, 4)
    assert not any("needed" in program for program in programs(*arguments, **masks("lengths", 3)))


def test_a_state_that_is_not_cut_with_the_rows_misses_no_step(on_cores):
    def step(u, x, state):
        h, side = jnp.tanh(state[0] @ u + x), state[1]
        return h, (h, jax.lax.while_loop(lambda side: side.sum() > 1, lambda side: side - 1, side + 0.3))

    def run(**options):
        def one(xs, state, length):
            return fr.unroll(step, normal(0, 32, 32) / 10, xs, state, lengths=length, **options)

        state = normal(1, 40, 32), normal(2, 40, 3)
        return jax.jit(jax.vmap(one))(normal(3, 40, STEPS, 32), state, masks("lengths", 40)["lengths"])

    on_cores(2)
    assert_close(run(backend="fused"), run(**ORACLE))
