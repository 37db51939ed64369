"""Each cell learns to recall its first input after nine steps of noise, where guessing has an error of 1."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import funcrnn as fr
from tests.cells.catalog import FAMILY, each


@pytest.mark.long
@each(FAMILY)
def test_it_learns_to_remember(cell):
    model = fr.stack(dataclasses.replace(cell, size=12), fr.affine(1))
    space = [1] * len(getattr(cell, "kernel", ()))
    batches = np.random.default_rng(0).normal(size=(800, 16, 10, *space, 2)).astype("float32")
    batches[:, :, 1:, ..., 0] = 0
    config = fr.RMSPropConfig(0.01)

    def error(params, xs):
        return jnp.mean((fr.unroll(model, params, xs)[0][:, -1] - xs[:, 0, ..., :1]) ** 2)

    def update(carry, xs):
        value, gradients = jax.value_and_grad(error)(carry[0], xs)
        return fr.rmsprop_step(config, carry[0], gradients, carry[1]), value

    @jax.jit
    def train(batches):
        params = model.init(jax.random.key(0), batches[0])
        return jax.lax.scan(update, (params, fr.rmsprop_init(config, params)), batches)[1]

    assert np.asarray(train(batches))[-20:].mean() < 0.1
