"""Steps that are built to defeat running in parallel in time. Each must give the bits of the plain loop."""

import functools
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import funcrnn as fr
from funcrnn.engine.targets import time
from funcrnn.engine.targets.time import plan, worth
from tests.engine.targets.time.paths import assert_same_bits, in_order, in_parallel, normal, only_in_order

STEPS = 30_011  # a prime, so that no number of chunks divides it


@pytest.fixture(scope="module", autouse=True)
def _the_same_choices_on_any_machine():
    """What is worth trying depends on the vectors and the cores. `test_plan.py` has the real estimates."""
    cycles = worth.Cycles(plain=20, chunks=30, in_order=0)
    with mock.patch.object(worth, "estimate", return_value=cycles), mock.patch.object(plan, "cores", return_value=2):
        yield


def share_in_parallel(step, start, xs, **options):
    """Checks the results, and gives the share of the steps that were run in parallel."""
    run = functools.partial(fr.scan, step, **options)
    results, steps = in_parallel(run, start, xs)
    assert_same_bits(results, in_order(run, start, xs))
    return steps / len(jax.tree.leaves(xs)[0])


def biquad(z, x):
    y = 0.02 * x + z[0]
    return (0.04 * x + 1.56 * y + z[1], 0.02 * x - 0.64 * y), y


def average(level, x):
    rate, value = x
    level = jnp.tanh(value) + rate * level
    return level, level


def rates(rate, start=0, stop=None, other=1.0):
    """`rate` from `start` to `stop`, and `other` elsewhere."""
    result = np.full(STEPS, other, np.float32)
    result[start:stop] = rate
    return result


@pytest.mark.parametrize("reverse", [False, True])
def test_a_filter_runs_in_parallel_by_default(reverse):
    assert share_in_parallel(biquad, (1.0, -1.0), normal(STEPS), reverse=reverse) > 0.9


def test_a_write_that_a_branch_would_have_to_undo_is_not_run_on_a_guess():
    def step(level, x):
        table = jnp.cos(level * jnp.arange(400.0) / 400 + x)
        places = (abs(x) * jnp.arange(7, 287, 7)).astype(int) % 400
        changed = jax.lax.cond(x > 1, lambda: table.at[places].add(1), lambda: table)
        level = 0.3 * (table * changed).mean() + x
        return level, level

    assert share_in_parallel(step, np.float32(0), normal(STEPS)) == 0


def test_float64(float64):
    assert share_in_parallel(biquad, (1.0, -1.0), np.float64(normal(STEPS))) > 0.9


def test_a_very_long_series():
    assert share_in_parallel(biquad, (1.0, -1.0), normal(400_009)) > 0.95


def test_the_plain_loop_is_that_of_lax_scan():
    results, _ = in_parallel(functools.partial(fr.scan, biquad), (1.0, -1.0), normal(STEPS))
    np.testing.assert_allclose(results[1], jax.lax.scan(biquad, (1.0, -1.0), normal(STEPS))[1], atol=1e-4)


@pytest.fixture(scope="module")
def averaged():
    """Checks `average` on given inputs. It compiles once, since the path is chosen when the loop runs."""
    run = functools.partial(fr.scan, average, np.float32(3))
    inputs = rates(0.5), normal(STEPS)
    parallel = jax.jit(lambda xs: run(xs)).lower(inputs).compile()
    with only_in_order():
        plain = jax.jit(lambda xs: run(xs)).lower(inputs).compile()

    def share(rate, values=inputs[1]):
        before = time.steps_in_parallel()
        assert_same_bits(parallel((rate, values)), plain((rate, values)))
        return (time.steps_in_parallel() - before) / STEPS

    return share


@pytest.mark.parametrize("rate", [0.9, 0.97, 0.98, 0.985, 0.99, 0.995, 0.999])
def test_forgetting_that_is_slow(averaged, rate):
    assert averaged(rates(rate)) > 0.9 or rate > 0.9


def test_a_loop_that_never_forgets_is_left_after_the_probe(averaged):
    assert averaged(rates(1.0)) == 0


@pytest.mark.parametrize("stop", [300, 5_000, 17_777, 29_000])
def test_forgetting_that_stops_midway(averaged, stop):
    assert stop / STEPS - 0.05 < averaged(rates(0.5, stop=stop)) < stop / STEPS + 0.3


@pytest.mark.parametrize("length", [100, 1_000, 2_500, 12_000])
def test_a_stretch_that_forgets_nothing(averaged, length):
    assert averaged(rates(1.0, 9_000, 9_000 + length, other=0.5)) > 0.25


def test_a_state_that_is_held_to_the_end_is_guessed_anew(averaged):
    assert averaged(rates(0.5, stop=9_000), normal(STEPS) * rates(1, stop=9_000, other=0)) > 0.9


@pytest.mark.parametrize("place", [0, 100, 1_000, 20_000, STEPS - 1])
def test_one_nan(averaged, place):
    values = normal(STEPS)
    values[place] = np.nan
    assert averaged(rates(0.5), values) > 0.9


def test_random_mixtures_of_forgetting_and_holding(averaged):
    rng = np.random.default_rng(0)
    for _ in range(60):
        edges = np.sort(rng.integers(STEPS, size=rng.integers(1, 30)))
        kinds = rng.choice([0, 0.5, 0.9, 0.99, 1, -1], len(edges) + 1, p=[0.1, 0.5, 0.15, 0.1, 0.1, 0.05])
        stretch = np.searchsorted(edges, np.arange(STEPS))
        silent = rng.random(len(kinds)) < 0.2
        averaged(np.float32(kinds[stretch]), np.where(silent[stretch], np.float32(-0.0), normal(STEPS)))


def test_chaos():
    def logistic(x, nudge):
        x = (3.9 + 0.01 * jnp.tanh(nudge)) * x * (1 - x)
        return x, x

    assert share_in_parallel(logistic, 0.3, normal(STEPS)) == 0


def test_two_basins():
    def well(x, push):
        x = jnp.tanh(2 * x + push)
        return x, x

    pushes = 0.05 * normal(STEPS)
    pushes[[4_000, 21_000]], pushes[15_000] = -5, 5
    assert share_in_parallel(well, 1.0, pushes) > 0.1


def test_a_tiny_probability_that_later_dominates():
    def belief(rare, evidence):
        rare = jnp.clip(rare * evidence, 1e-37, 1)
        return rare, 1 - rare

    # Every output up to step 20,000 is exactly one, whatever became of the probability at step 5,000.
    evidence = rates(0.5, stop=5_000)
    evidence[5_000], evidence[20_000:] = 1e6, 1.01
    assert share_in_parallel(belief, 1e-30, evidence) > 0.1


def test_a_state_that_is_nan_only_under_a_wrong_guess():
    def above_floor(level, x):
        floor, noise = x
        level = floor + 1 + 0.1 * jnp.tanh(noise) + 0.1 * jnp.log(level - floor + 0.5)
        return level, level

    floors = np.linspace(0, 300, STEPS, dtype=np.float32)
    run = functools.partial(fr.scan, above_floor, 1.0)
    assert np.isfinite(in_parallel(run, (floors, normal(STEPS)))[0][1]).all()
    assert share_in_parallel(above_floor, 1.0, (floors, normal(STEPS))) > 0


def test_the_sign_of_a_zero_is_part_of_the_state():
    def signed(state, x):
        level, zero = state
        level, zero = jnp.tanh(0.5 * level + x), zero * jnp.where(x > 3.5, -1.0, 1.0)
        return (level, zero), level + jnp.arctan2(zero, -1.0)

    share_in_parallel(signed, (0.0, 0.0), normal(STEPS))


@pytest.mark.parametrize("reverse", [False, True])
def test_counters_and_running_totals(reverse):
    table = jnp.asarray(normal(7))

    def step(state, x):
        level, count, day, clock, total, highest, where, bins = state
        level = jnp.tanh(0.5 * level + table[day] * x + 1e-4 * clock)
        total = total + jnp.log1p(level**2) * x
        where = jnp.where(level > highest, count, where)
        bins = bins.at[jnp.int32(2 * level + 2)].add(1)
        state = level, count + 1, (day + 1) % 7, clock + 0.1, total, jnp.maximum(highest, level), where, bins
        return state, (level, total)

    start = 0.0, 5, 3, 0.0, 1e6, -jnp.inf, 0, jnp.zeros(5, int)
    assert share_in_parallel(step, start, normal(STEPS), reverse=reverse) > 0.9


def test_a_fori_loop_that_reads_a_table_and_keeps_a_total():
    def likelihood(changes):
        def step(t, state):
            variance, total = state
            return 0.05 + 0.1 * changes[t] ** 2 + 0.85 * variance, total + jnp.log(variance)

        return jax.lax.fori_loop(0, STEPS, step, (1.0, 0.0))

    results, steps = in_parallel(fr.accelerate(likelihood), normal(STEPS))
    assert_same_bits(results, in_order(fr.accelerate(likelihood), normal(STEPS)))
    assert steps > 0.9 * STEPS


def test_a_random_key():
    def step(state, x):
        level, key = state
        key, own = jax.random.split(key)
        level = jnp.tanh(0.5 * level + x * jax.random.normal(own))
        return (level, key), level

    assert share_in_parallel(step, (0.0, jax.random.PRNGKey(0)), normal(STEPS)) > 0.9


@pytest.mark.parametrize("period", [7, 31])
def test_a_part_that_ends_in_a_cycle(period):
    """As a Kalman filter's covariance often does, among neighbouring numbers."""

    def step(state, x):
        level, phase = state
        level = jnp.tanh(0.5 * level + x + 0.01 * phase)
        return (level, jnp.where(phase < period, phase + 1, 1)), level

    assert share_in_parallel(step, (0.0, -20.0), normal(100_003)) > 0.9


def test_a_total_that_is_reset_forgets():
    def queue(waiting, x):
        waiting = jnp.maximum(waiting + jnp.tanh(x) - 0.3, 0)
        return waiting, waiting

    assert share_in_parallel(queue, 0.0, normal(STEPS)) > 0.9


def test_branches_and_narrow_types():
    def step(state, x):
        seen, value, code = x

        def update(level, count):
            return jnp.tanh(0.5 * level + value + code), count + 1

        level, count = jax.lax.cond(seen, update, lambda level, count: (0.9 * level, count), *state)
        return (level, count), (level > 0, jnp.int16(100 * level), jnp.float16(level))

    xs = normal(1_000, seed=1) > -1, normal(1_000), np.int8(normal(1_000, seed=2))
    with time.forced():
        assert share_in_parallel(step, (0.0, 0), xs) > 0.9


def test_a_while_loop_never_runs_on_a_guess():
    def step(level, x):
        # It ends only if the level is no higher than the input, as it is in the true run.
        level = jax.lax.while_loop(lambda level: level != x, lambda level: level + 1, level)
        return level - 1, level

    with time.forced():
        assert share_in_parallel(step, 0.0, -np.arange(3_000, dtype=np.float32)) == 0


def leaky(params, x, h):
    h = jnp.tanh(params["keep"] * h + params["gain"] * x)
    return h, h


@pytest.mark.long
@pytest.mark.parametrize(("reverse", "time_major"), [(False, False), (True, False), (True, True)])
def test_rows_with_masks_and_resets(reverse, time_major):
    params, xs = {"keep": np.float32(0.7), "gain": np.float32(0.3)}, normal(3, STEPS, 1)
    mask = (normal(3, STEPS, seed=1) < 1) & (np.arange(STEPS) < np.array([[STEPS], [20_000], [STEPS - 5]]))
    resets = normal(3, STEPS, seed=2) > 3
    xs, mask, resets = (a.swapaxes(0, 1) if time_major else a for a in (xs, mask, resets))

    def with_gradients(timing, *arguments):
        run = functools.partial(fr.unroll, leaky, **timing, reverse=reverse, time_major=time_major)
        results, pull_back = jax.vjp(run, *arguments)
        return results, pull_back(results)

    arguments = {"mask": mask, "resets": resets}, params, xs, normal(3, 1)
    (results, gradients), steps = in_parallel(with_gradients, *arguments)
    expected, expected_gradients = in_order(with_gradients, *arguments)
    assert_same_bits((results, gradients[1:]), (expected, expected_gradients[1:]))
    np.testing.assert_allclose(*map(jax.tree.leaves, (gradients[0], expected_gradients[0])), rtol=1e-6)
    assert steps > 0


def test_a_cell_and_its_gradient():
    cell, xs = fr.gru(8), 0.3 * normal(1, STEPS, 1)
    params = cell.init(jax.random.key(0), xs[:, :2])

    def loss(params, backend="auto"):
        return (fr.unroll(cell, params, xs, backend=backend)[0] ** 2).mean()

    results, steps = in_parallel(jax.value_and_grad(loss), params)
    expected = jax.jit(jax.value_and_grad(functools.partial(loss, backend="scan")))(params)
    for ours, theirs in zip(jax.tree.leaves(results), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-4 * np.abs(theirs).max())
    assert steps > 1.8 * STEPS


def test_long_sums_lose_no_more_than_those_of_lax_scan():
    def loss(scan, p, returns):
        def step(state, r):
            variance, total = state
            return (p[0] + p[1] * r**2 + p[2] * variance, total + jnp.log(variance) + r**2 / variance), None

        return scan(step, (jnp.ones_like(p[0]), jnp.zeros_like(p[0])), returns)[0][1]

    def flat(scan, *arguments):
        value, gradient = jax.value_and_grad(functools.partial(loss, scan))(*arguments)
        return jnp.append(gradient, value)

    arguments = np.float32([0.05, 0.1, 0.85]), normal(300_000)
    ours, steps = in_parallel(functools.partial(flat, fr.scan), *arguments)
    theirs = flat(jax.lax.scan, *arguments)
    with jax.enable_x64():
        exact = np.asarray(flat(jax.lax.scan, *map(np.float64, arguments)))
    assert steps > 1.8 * 300_000
    assert (np.abs(np.asarray(ours) - exact) <= 1.5 * np.abs(np.asarray(theirs) - exact) + 1e-5 * np.abs(exact)).all()


@pytest.mark.long
@pytest.mark.parametrize("steps", [49, 67, 257])
def test_forced_chunks_join_up_even_if_nothing_is_forgotten(steps):
    with time.forced():
        assert share_in_parallel(average, 1.0, (np.ones(steps, np.float32), normal(steps))) > 0.5
