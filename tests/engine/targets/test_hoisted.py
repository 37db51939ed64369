import re

import jax
import jax.numpy as jnp
import pytest

import funcrnn as fr
from funcrnn.engine.targets.xla import hoisted
from tests.support import ORACLE, assert_close, normal, random_params, value_and_gradients


def products_in_each_loop(module):
    """For each `while` in StableHLO text, the products that one pass through its body runs, calls included."""
    functions = dict(re.findall(r"^  func\.func \w+ @(\w+)\((.*?)^  }", module, re.S | re.M))

    def products(text):
        return text.count("stablehlo.dot_general") + sum(
            products(functions[f]) for f in re.findall(r"call @(\w+)", text)
        )

    return [products(body) for _, body in re.findall(r"^( +)\} do \{$(.*?)^\1\}", module, re.S | re.M)]


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
@pytest.mark.parametrize(
    ("cell", "per_step"), [(fr.lstm(16), 1), (fr.gru(16), 1), (fr.gru(16, reset="before"), 2)], ids=repr
)
def test_only_the_recurrent_products_stay_in_the_loop(platform, cell, per_step):
    xs = normal(0, 3, 48, 5)

    def count(**options):
        def loss(params, xs, lengths):
            return fr.unroll(cell, params, xs, lengths=lengths, **options)[0].sum()

        export = jax.export.export(jax.jit(jax.grad(loss, (0, 1))), platforms=[platform])
        return products_in_each_loop(export(random_params(cell, xs), xs, jnp.array([48, 3, 7])).mlir_module())

    assert count() == [per_step * hoisted.UNROLL] * 2
    assert count(backend="scan")[1] >= per_step + 3


def test_weights_made_anew_at_each_step_are_not_stacked_over_time():
    def step(u, x, h, key):
        h = jnp.tanh(x + h @ (u + jax.random.normal(key, u.shape)) / 20)
        return h, h

    arguments = (step, normal(0, 400, 400), normal(1, 2, 3, 400), jnp.zeros((2, 400)))
    assert fr.explain(*arguments, key=jax.random.key(0), backend="hoisted").forward == "scan"


def test_a_stateless_layer_runs_no_loop():
    model, tokens = fr.stack(fr.embedding(7, 3), fr.affine(4)), jnp.array([[1, 1, 6], [0, 1, 3]])
    params = random_params(model, tokens)
    gradient = jax.jit(jax.grad(lambda p: fr.unroll(model, p, tokens)[0].sum()))
    assert "stablehlo.while" not in gradient.lower(params).as_text()
    assert fr.explain(model, params, tokens).forward == "batched"
    assert_close(value_and_gradients(model, params, tokens), value_and_gradients(model, params, tokens, **ORACLE))


def test_unrolled_steps_and_those_left_over_equal_the_scan():
    cell, xs = fr.elman(3), normal(0, 2, 2 * hoisted.UNROLL + 1, 2)
    arguments, options = (cell, random_params(cell, xs), xs), {"lengths": [xs.shape[1], 5], "reverse": True}
    expected = value_and_gradients(*arguments, **options, **ORACLE)
    assert_close(value_and_gradients(*arguments, **options, backend="hoisted"), expected)
