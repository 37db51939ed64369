"""Runs a function with its loops in parallel in time, and without."""

from unittest import mock

import jax
import numpy as np

from funcrnn.engine.targets import time
from funcrnn.engine.targets.time import plan


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def only_in_order():
    return mock.patch.object(plan, "FEWEST_STEPS", 2**62)


def in_order(function, *arguments):
    with only_in_order():
        return jax.block_until_ready(jax.jit(lambda *own: function(*own))(*arguments))


def in_parallel(function, *arguments):
    """The results, and how many steps were run in parallel."""
    before = time.steps_in_parallel()
    results = jax.block_until_ready(jax.jit(lambda *own: function(*own))(*arguments))
    return results, time.steps_in_parallel() - before


def assert_same_bits(results, expected):
    for ours, theirs in zip(jax.tree.leaves(results), jax.tree.leaves(expected), strict=True):
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
        np.testing.assert_array_equal(ours, theirs)
        assert ours.dtype.kind != "f" or (np.signbit(ours) == np.signbit(theirs))[~np.isnan(ours)].all()
