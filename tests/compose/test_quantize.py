import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import funcrnn as fr
from funcrnn.engine.graph import jaxprs
from funcrnn.engine.graph.quantized import quantized_block
from funcrnn.quantized import Quantized
from tests.cells.catalog import FAMILY, each
from tests.support import assert_close, normal, random_params


def as_floats(params):
    def convert(leaf):
        return jnp.asarray(np.asarray(leaf.values) * np.asarray(leaf.scales)) if isinstance(leaf, Quantized) else leaf

    return jax.tree.map(convert, params, is_leaf=lambda leaf: isinstance(leaf, Quantized))


def model(layer, xs):
    params = fr.quantize(jax.tree.map(lambda leaf: leaf / 4, random_params(layer, xs)))
    assert any(leaf.dtype == jnp.int8 for leaf in jax.tree.leaves(params))
    return params


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_each_number_is_within_half_a_step_of_its_column(dtype):
    sizes = np.append(np.logspace(-4, 3, 39), 0)
    matrix = jnp.asarray(np.asarray(normal(0, 32, 40)) * sizes, dtype)
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        small = fr.quantize(matrix)
    assert (small.values.dtype, small.dtype, small.shape) == (jnp.int8, matrix.dtype, matrix.shape)
    exact, values, scales = (np.asarray(a, np.float64) for a in (matrix, small.values, small.scales))
    assert (np.abs(values * scales - exact) <= 0.50001 * scales).all()
    assert (scales <= 1.01 * np.abs(exact).max(0) / 127 + jnp.finfo(dtype).smallest_subnormal).all()


@pytest.mark.optimised  # XLA's vectorised maximum drops a NaN
def test_a_weight_that_is_not_finite_is_not_hidden():
    for number in (np.nan, np.inf, -np.inf):
        params = {"u": normal(0, 64, 256).at[3, 5].set(number)}
        with pytest.raises(ValueError, match="the parameter 'u' has one"):
            fr.quantize(params)
        finite = np.isfinite(np.asarray(jax.jit(fr.quantize)(params)["u"]))
        assert not finite[:, 5].any() and np.delete(finite, 5, 1).all()


def test_only_large_floating_matrices_that_match_are_changed():
    large = normal(0, 16, 64)
    others = {"thin": normal(0, 15, 99), "small": large[:, 1:], "cube": large[None], "ids": large.astype(int), "n": 2.0}
    params = {"a": {"w": np.asarray(large), **others}, "b": {"w": large}}
    small = fr.quantize(params, "a")
    assert isinstance(small["a"]["w"], Quantized)
    assert small["b"]["w"] is large
    assert all(small["a"][name] is leaf for name, leaf in others.items())
    assert fr.quantize(small)["a"]["w"] is small["a"]["w"]
    with pytest.raises(ValueError, match="No parameter has the path 'c'"):
        fr.quantize(params, "c")
    with pytest.raises(TypeError, match="needs no layer"):
        fr.quantize(fr.gru(8), params)
    with pytest.raises(TypeError, match="needs no layer"):
        fr.quantize(fr.gru(8))


def test_logarithms_such_as_mambas_decay_rates_are_not_rounded():
    params = random_params(fr.stack(fr.mamba(32)), normal(0, 1, 32))["mamba_0"]
    small = fr.quantize({"mixer": params, "A_log": params["a_log"], "analog": params["a_log"]})
    assert small["mixer"]["a_log"] is small["A_log"] is params["a_log"]
    assert isinstance(small["mixer"]["w"], Quantized)
    assert isinstance(small["analog"], Quantized)


@pytest.mark.long
@each([dataclasses.replace(cell, size=32) for cell in FAMILY if not isinstance(cell, fr.conv_lstm)])
def test_a_cell_runs_as_with_the_rounded_weights(cell):
    xs = normal(0, 2, 3, 32)
    params = model(cell, xs)
    run = jax.jit(lambda params: (fr.unroll(cell, params, xs)[0], cell.step(params, xs[:, 0])[0]))
    ys, y = run(params)
    assert_close(ys, fr.unroll(cell, as_floats(params), xs, backend="scan", backward="autodiff")[0])
    assert_close(y, ys[:, 0])


@pytest.mark.long
def test_a_whole_model_runs_with_masks_and_noise(backend):
    layer = fr.stack(fr.embedding(40, 32), fr.recurrent_dropout(fr.gru(32, reset="before"), 0.2), fr.affine(40))
    tokens = jnp.arange(12).reshape(3, 4)
    params, options = model(layer, tokens), {"lengths": jnp.array([4, 1, 3]), "key": jax.random.key(0)}
    expected = fr.unroll(layer, as_floats(params), tokens, backend="scan", **options)
    assert_close(fr.unroll(layer, params, tokens, backend=backend, **options), expected)


def own_step(params, x, h):
    w, u = params["w"], params["u"]
    a = x @ w + jnp.dot(h, u.T) + jnp.einsum("bd,dn->bn", x, w) * w[0] + (2 * u @ h.T).T + h[:, :8] @ u[:8]
    return jnp.tanh(a), jnp.tanh(a)


def test_a_step_of_ones_own_needs_no_change(backend):
    xs, h = normal(0, 2, 3, 32), normal(1, 2, 32)
    params = fr.quantize({"w": normal(2, 32, 32) / 9, "u": normal(3, 32, 32) / 9})

    def with_lax(params, x, h):
        return own_step(params, jax.lax.dot(x, params["w"]), h)

    expected = fr.unroll(with_lax, as_floats(params), xs, h, backend="scan")
    assert_close(fr.unroll(with_lax, params, xs, h, backend=backend), expected)
    assert_close(own_step(params, np.asarray(xs[:, 0]), h), own_step(as_floats(params), xs[:, 0], h))


def test_every_way_to_ask_for_a_gradient_is_an_error():
    cell, xs = fr.elman(32), normal(0, 2, 3, 32)
    params = model(cell, xs)

    def loss(params, xs):
        return fr.unroll(cell, params, xs)[0].sum()

    optimizer = optax.sgd(0.1)
    for ask in (
        lambda: jax.grad(loss, allow_int=True)(params, xs),
        lambda: jax.grad(loss, 1)(params, xs),
        lambda: jax.grad(lambda params: cell.step(params, xs[:, 0])[0].sum(), allow_int=True)(params),
        lambda: fr.bptt(cell, params, xs, xs),
        lambda: fr.train_step(loss, optimizer)(params, optimizer.init(params), xs),
    ):
        with pytest.raises(TypeError, match=r"`fr.quantize` are for inference"):
            ask()
    with pytest.raises(TypeError, match="int8"):  # JAX's own check comes before any code of ours
        jax.grad(loss)(params, xs)
    assert "fr.quantize" in str(fr.explain(cell, params, xs))


def test_files_and_exports_keep_the_eight_bits(tmp_path):
    cell, xs = fr.elman(128), normal(0, 1, 2, 128)
    params = model(cell, xs)
    fr.save(tmp_path / "small", params)
    assert (tmp_path / "small").stat().st_size < 1.1 * 2 * 128 * 128
    for like in (None, jax.eval_shape(lambda: params)):
        assert_close(fr.load(tmp_path / "small", like).params, params, 0)
    step = jax.jit(lambda params: cell.step(params, xs[:, 0])[0])
    assert_close(jax.export.deserialize(jax.export.export(step)(params).serialize()).call(params), step(params))


@pytest.mark.parametrize(
    ("view", "found"),
    [
        (lambda w: w, True),
        (lambda w: w[3:20, 1::2].T[2:], True),
        (lambda w: jnp.split(w.T, [5, 11])[1][:, 4:], True),
        (lambda w: w.astype(jnp.bfloat16), False),
        (lambda w: 2 * w, False),
    ],
)
def test_the_engine_finds_the_values_behind_a_view(view, found):
    small = fr.quantize(normal(0, 32, 40))
    graph = jaxprs.opened(jaxprs.trace(lambda *parts: [view(Quantized(*parts).array())], jax.tree.leaves(small)))
    block = quantized_block(graph, graph.outputs[0])
    assert (block is not None) == found
    if block:
        assert (block.values, block.scales) == graph.inputs
        part = np.asarray(small)[np.ix_(block.rows, block.columns)]
        np.testing.assert_array_equal(part.T if block.transposed else part, view(np.asarray(small)))


def test_a_saved_model_generates_what_its_rounded_weights_do(tmp_path):
    layer, prompt = fr.stack(fr.embedding(40, 32), fr.gru(32), fr.affine(40)), np.array([[1, 2], [30, 7]])
    params = model(layer, prompt)
    fr.save_model(tmp_path / "model", layer, params)
    layer, loaded = fr.load_model(tmp_path / "model")
    assert jax.tree.structure(loaded) == jax.tree.structure(params)
    assert_close(*(fr.generate(layer, p, prompt, 6, temperature=0) for p in (loaded, as_floats(params))))
