import jax
import jax.numpy as jnp
import numpy as np
import pytest

import funcrnn as fr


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
