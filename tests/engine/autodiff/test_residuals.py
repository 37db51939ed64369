import jax
import jax.numpy as jnp
import numpy as np
import pytest

import funcrnn as fr
from tests.support import normal


@jax.custom_jvp
def fires(z, threshold):
    return (z >= threshold).astype(z.dtype)


fires.defjvp(lambda primals, _: (fires(*primals), jnp.zeros_like(primals[0])))

CHOICES = {
    "comparison": lambda z, threshold: z >= threshold,
    "difference": lambda z, threshold: jnp.sign(jnp.sign(z - threshold) + 1),
    "custom rule": fires,
}


@pytest.mark.parametrize("name", CHOICES)
def test_the_backward_pass_takes_the_branch_that_the_forward_pass_took(name):
    def step(_, inputs, h):
        x, weights = inputs
        z = jnp.exp(x) * 1.7 + x
        return h, h + weights * CHOICES[name](z, jnp.sort(z)[:, -3:-2])

    def total(weights):
        return fr.unroll(step, None, (normal(0, 2, 30, 16), weights), jnp.zeros((2, 16)), backend="fused")[1].sum()

    np.testing.assert_array_equal(jax.jit(jax.grad(total))(jnp.ones((2, 30, 16))).sum(-1), 3)
