"""Each cell learns to repeat its input two steps late, where the best guess without memory has an error of 1."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

import funcrnn as fr
from tests.cells.catalog import FAMILY, each


@each(FAMILY)
def test_it_learns_to_remember(cell):
    model = fr.stack(dataclasses.replace(cell, size=12), fr.affine(1))
    space = [1] * len(getattr(cell, "kernel", ()))
    batches = np.random.default_rng(0).normal(size=(400, 16, 10, *space, 1)).astype("float32")
    config = fr.RMSPropConfig(0.02)

    def error(params, xs):
        return jnp.mean((fr.unroll(model, params, xs)[0][:, 2:] - xs[:, :-2]) ** 2)

    def update(carry, xs):
        value, gradients = jax.value_and_grad(error)(carry[0], xs)
        return fr.rmsprop_step(config, carry[0], gradients, carry[1]), value

    @jax.jit
    def train(batches):
        params = model.init(jax.random.key(0), batches[0])
        return jax.lax.scan(update, (params, fr.rmsprop_init(config, params)), batches)[1]

    assert train(batches)[-20:].mean() < 0.25
