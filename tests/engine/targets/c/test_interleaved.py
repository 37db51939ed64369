"""Arrays whose rows are a few numbers each are moved as whole vectors."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import funcrnn as fr
from funcrnn.engine.targets.c.interleaved import Interleaved
from tests.support import assert_close, normal


def step(state, x):
    """Each column goes its own way, so the rows must fill the lanes."""
    old, given = (jnp.unstack(a.reshape(len(a), -1), axis=1) for a in (state, x))
    new = [(i + 2) * own - old[i - 1] + given[-1 - i] for i, own in enumerate(old)]
    state = jnp.stack([jnp.clip(own, -99, 99) for own in new], axis=1).reshape(state.shape)
    return state, (state, jnp.stack([new[0], given[1]], axis=1))


@pytest.mark.parametrize("dtype", ["float32", pytest.param("int32", marks=pytest.mark.long)])
@pytest.mark.parametrize("shape", [(64, 3), (50, 2), (512, 3), (32, 2, 2), (32, 7)], ids=str)
def test_each_number_goes_to_its_place(shape, dtype):
    start, *xs = np.random.default_rng(0).integers(-50, 50, (50, *shape)).astype(dtype)
    results, expected = (scan(step, start, np.stack(xs)) for scan in (fr.scan, jax.lax.scan))
    for ours, theirs in zip(jax.tree.leaves(results), jax.tree.leaves(expected), strict=True):
        np.testing.assert_array_equal(ours, theirs)


@pytest.mark.parametrize("method", ["column", "write"])
def test_an_ensemble_is_moved_so(method, monkeypatch):
    calls, original = [], getattr(Interleaved, method)
    monkeypatch.setattr(Interleaved, method, lambda *arguments: calls.append(1) or original(*arguments))
    jax.jit(lambda *arguments: fr.scan(step, *arguments)).lower(jnp.zeros((64, 3)), jnp.zeros((50, 64, 3)))
    assert calls


def test_rows_of_doubles_that_repeat_one_number():
    """One of their shuffles is 0 1 7 7 4 5 6 7, which GCC 12 compiles wrongly for doubles."""

    def step(h, x):
        half = jnp.tile(h[:, None], 3)
        row = jnp.stack([half, half], 1)
        return (row.reshape(-1, 6) @ x)[:, 0], row

    with jax.enable_x64():
        first, xs = normal(0, 33).astype("float64"), normal(1, 3, 6, 1).astype("float64")
        assert_close(fr.scan(step, first, xs, backend="fused"), jax.lax.scan(step, first, xs))
