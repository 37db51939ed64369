"""Sums inside a step must be rounded in the chunks just as in the plain loop."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import funcrnn as fr
from funcrnn.engine.targets import time
from funcrnn.engine.targets.time import plan
from tests.engine.targets.time.paths import assert_same_bits, in_order, in_parallel, normal


def with_sums(size):
    weights = normal(size, size) / size**0.5

    def step(h, x):
        h = jnp.tanh(h @ weights + x) + 0.1 * jnp.tanh(weights @ h)
        pairs = h[:, None] * weights
        return h, (h @ weights[0], jax.nn.logsumexp(pairs, 0), pairs.sum(1), pairs[:6].sum(), h.prod(), (0 * h).sum())

    return lambda xs: fr.scan(step, jnp.zeros(size), xs)


@pytest.mark.parametrize("size", [6, 19, *(pytest.param(size, marks=pytest.mark.long) for size in (3, 8, 16, 24))])
def test_sums_have_the_bits_of_the_plain_loop(size, on_cores):
    on_cores(1)  # With more, and short vectors, the plain loop may cut a sum among its tasks. It is then not tried.
    with time.forced():
        results, steps = in_parallel(with_sums(size), normal(64, size))
    assert steps == 64
    assert_same_bits(results, in_order(with_sums(size), normal(64, size)))


def test_they_would_not_in_the_order_that_suits_the_chunks(monkeypatch):
    monkeypatch.setattr(plan, "rounded_as", lambda program, *_: program)
    with time.forced():
        (_, ours), _ = in_parallel(with_sums(6), normal(64, 6))
    assert not all(map(np.array_equal, ours, in_order(with_sums(6), normal(64, 6))[1]))
