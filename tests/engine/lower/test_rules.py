"""A rule gives what its primitive gives, with any parameters and at the limits of its type, or it declines."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import funcrnn as fr
from funcrnn.engine.graph import operations
from funcrnn.engine.targets.cuda.rows.analysis import OPERATIONS
from tests.support import ORACLE, assert_close, normal

U = np.random.default_rng(0).normal(size=(4, 4)).astype(np.float32)
DECLINED = {
    "scatter[update_jaxpr]": lambda a: a.at[:, 1:3].apply(jnp.exp),
    "tanh[accuracy]": lambda a: jax.lax.tanh(a, accuracy=jax.lax.AccuracyMode.DEFAULT),
    "asks for the algorithm": lambda a: jnp.dot(a, U, precision="BF16_BF16_F32"),
    "`dot_general` narrows": lambda a: jax.lax.dot(a, U, preferred_element_type=jnp.bfloat16).astype(a.dtype),
}


@pytest.mark.parametrize("reason", DECLINED)
def test_a_parameter_that_a_rule_cannot_honour_means_scan(reason):
    def step(_, x, h):
        return h, DECLINED[reason](jnp.sin(x + h))

    arguments = step, None, normal(1, 3, 5, 4), normal(2, 3, 4)
    assert reason in fr.explain(*arguments, backend="fused").reasons[0]
    assert_close(fr.unroll(*arguments), fr.unroll(*arguments, **ORACLE))


def transposing_reshape(_, x, h):
    return h, jax.lax.reshape(jnp.sin(x + h).reshape(3, 2, 2), (3, 4), (0, 2, 1))


def test_a_reshape_that_also_transposes_runs_in_generated_code():
    arguments = transposing_reshape, None, normal(1, 3, 5, 4), normal(2, 3, 4)
    assert fr.explain(*arguments, backend="fused").loops[0].compiled[0]
    assert_close(fr.unroll(*arguments, backend="fused"), fr.unroll(*arguments, **ORACLE))


def test_no_rule_matches_a_primitive_with_a_new_parameter():
    for name in OPERATIONS:
        assert operations.full_name(name, {"unheard_of": None}) == name
        assert operations.full_name(name, {"unheard_of": 0}) not in OPERATIONS


OVERFLOWS = {
    "product": lambda a: a * a / a,
    "exp": lambda a: jnp.exp(a / 33) / 64,
    "power": lambda a: jnp.sqrt(a**3),
    "negative power": lambda a: a**-2 * 6e4,
    "matrix": lambda a: a @ jnp.full((4, 4), 99, a.dtype) - 6e4,
    "guard": lambda a: jnp.where(jnp.isinf(a * a), -1, a),
    "underflow": lambda a: (1 / a) ** 4 > 0,
}


@pytest.mark.parametrize("backend", ["fused", "hoisted"])
def test_float16_overflows_where_jax_overflows(backend):
    def results(a):
        return {name: function(a) for name, function in OVERFLOWS.items()}

    h = jnp.array([[400] * 4, [2] * 4], jnp.float16)
    ys, _ = fr.unroll(lambda _, x, h: (results(h), h + x), None, jnp.zeros((2, 1, 4), h.dtype), h, backend=backend)
    for name, expected in results(h).items():
        np.testing.assert_allclose(np.float32(ys[name][:, 0]), np.float32(expected), rtol=0.01, err_msg=name)


def test_float32_overflows_beside_float64(float64):
    def step(_, x, state):
        single, double = state
        return jnp.isinf(single * single), (single + x, double + x)

    state = jnp.full((2, 4), 1e30, jnp.float32), jnp.zeros((2, 4))
    assert fr.unroll(step, None, jnp.ones((2, 3, 4), jnp.float32), state, backend="fused")[0].all()


def test_bfloat16_is_compared_as_it_is_stored():
    h = jnp.full((2, 4), 256, jnp.bfloat16)
    ys, last = fr.unroll(
        lambda _, x, h: (h + x == h, h + x), None, jnp.full((2, 3, 4), 0.5, h.dtype), h, backend="fused"
    )
    assert ys.all() and (last == h).all()


def test_every_reader_of_a_large_product_sees_it_rounded_alike():
    def step(h, x):
        scaled = 0.3 * h
        return jnp.sin(h + x), (scaled - scaled.max()).max()

    assert not fr.scan(step, normal(0, 600), normal(1, 9, 600), backend="fused")[1].any()
