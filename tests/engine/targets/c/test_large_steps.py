"""Steps that are shared among threads, that swap their states, or that are cut into functions."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import funcrnn as fr
from funcrnn.engine import worth
from funcrnn.engine.passes import cost
from funcrnn.engine.passes.pipeline import passes
from funcrnn.engine.stages import stages_of
from funcrnn.engine.targets.c.render import MOST_PREFETCHES
from tests.support import assert_close, normal, weighted_sum


def padded_wave(c, fields, x):
    old, u = fields
    v = jnp.pad(u, 1)
    new = 2 * u - old + c * (v[2:, 1:-1] + v[:-2, 1:-1] + v[1:-1, 2:] + v[1:-1, :-2] - 4 * u) + x
    return (u, new), new[0]


def rolled_wave(c, fields, x):
    old, u = fields
    around = sum(jnp.roll(u, shift, axis) for shift in (1, -1) for axis in (0, 1))
    new = (2 * u - old + c * (around - 4 * u)).at[20, 30].add(x)
    return (u, new), new[-1, ::4]


def reading_old_nearby(c, fields, x):
    old, u = fields
    new = u - c * jnp.roll(old, (1, 1), (0, 1)) + x
    return (u, new), old[3]


def normalised(c, fields, x):
    """Reductions along each axis and over both, and a transpose: the threads must meet several times."""
    a, b = fields
    a = jnp.tanh(c * (a - a.mean(0) + b.max(1, keepdims=True)) + x)
    square = a[:, : len(a)]
    return (a, b.at[:, : len(a)].set(square.T) / (1 + (a * a).mean())), a.sum(1)


GRIDS = [padded_wave, rolled_wave, reading_old_nearby, normalised]


def loss_of(step, scan):
    def loss(c, fields, xs):
        results = scan(functools.partial(step, c), fields, xs)
        return weighted_sum(results), results

    return loss


def arguments_for(shape, steps=19):
    return 0.2 + normal(0, *shape) / 50, (normal(1, *shape), normal(2, *shape)), normal(3, steps)


@pytest.mark.long
@pytest.mark.parametrize("cores", [2, 3])
@pytest.mark.parametrize("step", GRIDS)
def test_a_grid_runs_in_bands_and_equals_the_scan(step, cores, on_cores, monkeypatch):
    on_cores(cores)
    monkeypatch.setattr(cost, "LEAST_CYCLES_SAVED", 100)
    monkeypatch.setattr(cost, "CYCLES_PER_LINE_MOVED", 0)
    arguments, ours = arguments_for((50, 67)), loss_of(step, functools.partial(fr.scan, backend="fused"))
    assert f"< {cores}:" in stages_of(ours, *arguments)[0]["threads"].partition("part ")[2]
    actual, expected = (jax.jit(jax.grad(f, (0, 1, 2), has_aux=True)) for f in (ours, loss_of(step, jax.lax.scan)))
    first = actual(*arguments)
    assert_close(first, expected(*arguments), 1e-4)
    jax.tree.map(np.testing.assert_array_equal, actual(*arguments), first)


@pytest.mark.parametrize(("step", "swaps"), [(padded_wave, 1), (reading_old_nearby, 2)])
def test_time_levels_are_swapped_and_not_copied(step, swaps):
    ours = loss_of(step, functools.partial(fr.scan, backend="fused"))
    assert stages_of(ours, *arguments_for((24, 96)))[0]["swaps"].count("swap ") == swaps


def diffusion(reach, mode, c, fields, x):
    old, u = fields
    v, shifts = jnp.pad(u, reach, mode), [shift for shift in range(-reach, reach + 1) if shift]
    corners = [reach + shift * np.eye(u.ndim, dtype=int)[axis] for axis in range(u.ndim) for shift in shifts]
    around = sum(jax.lax.slice(v, corner, corner + u.shape) / (2 + i) for i, corner in enumerate(corners))
    return (u, 0.5 * u + c * (around - 0.5 * u + old) + x), u.ravel()[::7]


@pytest.mark.long
@pytest.mark.parametrize(
    ("shape", "reach", "mode"),
    [((700,), 1, "constant"), ((601,), 3, "wrap"), ((30, 70), 1, "edge"), ((33, 66), 2, "constant"),
     ((600,), 2, "reflect"), ((21, 22, 50), 1, "constant")],
)  # fmt: skip
def test_borders_of_any_kind_equal_the_scan(shape, reach, mode):
    step, arguments = functools.partial(diffusion, reach, mode), arguments_for(shape, 5)
    scans = functools.partial(fr.scan, backend="fused"), jax.lax.scan
    assert_close(*(jax.jit(jax.grad(loss_of(step, f), (0, 1, 2), has_aux=True))(*arguments) for f in scans), 1e-4)


def test_a_padded_grid_is_never_put_together():
    ours = loss_of(padded_wave, functools.partial(fr.scan, backend="fused"))
    program = stages_of(ours, *arguments_for((40, 48)))[0]["program"]
    assert "in 38, j in 46" in program
    assert "in 42" not in program


def test_auto_takes_a_large_grid(on_cores):
    on_cores(2)
    c, fields, xs = arguments_for((256, 256), 200)
    (stages,) = stages_of(lambda c: fr.scan(functools.partial(rolled_wave, c), fields, xs), c)
    assert "part " in stages["threads"]
    assert list(stages) == ["graph", "program", *passes(), "source"]


def test_a_step_whose_data_would_cross_between_threads_stays_on_one(on_cores):
    on_cores(2)

    def is_shared(move):
        step = lambda u, _: (0.5 * move(u) + u * u, None)  # noqa: E731
        (stages,) = stages_of(lambda u: fr.scan(step, u, length=100), normal(0, 256, 256))
        return "part " in stages["threads"]

    assert is_shared(lambda u: jnp.roll(u, (1, 1), (0, 1)))
    assert not is_shared(lambda u: jnp.roll(u, 1, 1)[::-1])


def chain(length, p, state, x):
    a, b = state
    for i in range(length):
        a, b = jnp.tanh(b * p[i % len(p)] + x), jax.lax.cond(i % 9 > 7, jnp.flip, jnp.cos, a) if i % 4 == 0 else a / 2
    return (a, b), jnp.where(a > 0, a, b)


def test_a_long_step_is_cut_into_functions(monkeypatch):
    monkeypatch.setattr(cost, "LONGEST_FUNCTION", 100)
    monkeypatch.setattr(cost, "USUAL_FUNCTION", 60)
    step, arguments = functools.partial(chain, 12), (normal(0, 5), (normal(1, 7), normal(2, 7)), normal(3, 20))
    ours = loss_of(step, functools.partial(fr.scan, backend="fused"))
    assert stages_of(ours, *arguments)[0]["source"].count("int part") > 3
    actual, expected = (jax.jit(jax.grad(f, (0, 1, 2), has_aux=True)) for f in (ours, loss_of(step, jax.lax.scan)))
    assert_close(actual(*arguments), expected(*arguments))


def test_a_step_with_many_outputs_has_few_enough_prefetches_for_gcc():
    def step(h, x):
        h = jnp.tanh(h + x)
        return h, [h * (i + 2) for i in range(150)]

    def run(scan):
        return scan(step, normal(0, 48), normal(1, 20, 48))

    ours = functools.partial(run, functools.partial(fr.scan, backend="fused"))
    functions = stages_of(ours)[0]["source"].split("noinline")
    assert max(function.count("__builtin_prefetch") for function in functions) == MOST_PREFETCHES
    assert_close(jax.jit(ours)(), run(jax.lax.scan))


def test_past_the_limit_a_step_stays_on_scan(monkeypatch):
    monkeypatch.setattr(worth, "MOST_OPERATIONS", 30)
    arguments = functools.partial(chain, 12, normal(0, 5)), (normal(1, 7), normal(2, 7)), normal(3, 100)
    assert not stages_of(lambda: fr.scan(*arguments))
    with pytest.raises(ValueError, match="native code takes 30; write some as a loop"):
        fr.scan(*arguments, backend="fused")
