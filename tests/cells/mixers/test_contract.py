"""What every cell promises, for the mixing layers."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import funcrnn as fr
from tests.cells.mixers.catalog import MIXERS, each, example
from tests.support import ORACLE, assert_close, normal, weighted_sum

KEY = jax.random.key(0)
DEFAULTS = [type(layer)(8) for layer in MIXERS]


@each(MIXERS + DEFAULTS)
def test_its_repr_is_a_call_that_makes_an_equal_layer(layer):
    again = eval(repr(layer), vars(fr).copy())
    assert again == layer and hash(again) == hash(layer)


@each(MIXERS)
@pytest.mark.parametrize(
    ("inputs", "weights", "output", "state"),
    [
        ("bfloat16", "bfloat16", "bfloat16", "float32"),
        ("float16", "float32", "float32", "float32"),
        ("float64", "float32", "float64", "float64"),
    ],
)
def test_types_need_no_implicit_promotion(layer, inputs, weights, output, state, float64):
    layer = dataclasses.replace(layer, dtype=weights, parallel=True)
    x, xs = jax.ShapeDtypeStruct((2, 3), inputs), jax.ShapeDtypeStruct((2, 2, 3), inputs)
    params, flags = jax.eval_shape(layer.init, KEY, x), np.eye(2, dtype=bool)
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        y, new = jax.eval_shape(layer.step, params, x)
        ys, last = jax.eval_shape(lambda *a: fr.unroll(layer, *a, mask=flags, resets=flags), params, xs)
    assert {leaf.dtype.name for leaf in jax.tree.leaves(params)} == {weights}
    assert y.dtype == ys.dtype == output and {leaf.dtype.name for leaf in jax.tree.leaves(new)} == {state}
    assert new == last == jax.eval_shape(layer.initial_state, params, x)


@pytest.mark.long
@each(DEFAULTS)
def test_a_new_layer_stays_finite_over_100_000_steps(layer):
    """Half of the steps are noise, and half one large input over and over."""
    layer = dataclasses.replace(layer, state_size=4) if hasattr(layer, "state_size") else layer
    xs = np.concatenate([normal(0, 1, 50_000, 3), np.full((1, 50_000, 3), 30, "f")], 1)
    ys, state = jax.jit(lambda xs: fr.unroll(layer, layer.init(KEY, xs), xs))(xs)
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves((ys, state))) and np.any(ys[0, -1])


def test_packed_documents_and_pieces_equal_the_whole():
    layer = MIXERS[-1]
    params, xs, _ = example(layer, steps=4)
    first, state = fr.unroll(layer, params, xs[:, :2])
    whole = fr.unroll(layer, params, xs)
    assert_close(fr.unroll(layer, params, xs[:, 2:], tuple(state)), (whole[0][:, 2:], whole[1]))
    packed = fr.unroll(layer, params, xs[:, [2, 3, 0, 1]], resets=np.tile(np.arange(4) == 2, (3, 1)))
    assert_close((packed[0][:, 2:], packed[1]), (first, state))
    assert_close(fr.unroll(layer, params, xs[:, :0], state), (np.zeros((3, 0, 4)), state))


@pytest.mark.long
def test_transformations_compose():
    layer = MIXERS[-1]
    params, xs, state = example(layer, steps=3)

    def results(layer, **options):
        gradient = jax.grad(lambda params, xs: weighted_sum(fr.unroll(layer, params, xs, state, **options)))
        curvature = jax.jvp(lambda params: gradient(params, xs), [params], [params])
        return curvature, jax.vmap(gradient, (None, 0))(params, jnp.stack([xs, -xs]))

    assert_close(jax.jit(lambda: results(layer))(), jax.jit(lambda: results(layer, **ORACLE))(), 1e-4)


def test_bptt_falls_back_on_the_loop():
    layer = MIXERS[-1]
    params, xs, state = example(layer)
    arguments = params, xs, normal(2, 3, 7, 4), state
    assert_close(fr.bptt(dataclasses.replace(layer, parallel=True), *arguments), fr.bptt(layer, *arguments, **ORACLE))


def test_first_weights_are_the_papers():
    layers = fr.mamba(64), fr.mlstm(8), fr.rg_lru(256)
    mamba, mlstm, rg_lru = jax.jit(lambda: [layer.init(KEY, jnp.ones(3)) for layer in layers])()
    assert_close(np.exp(mamba["a_log"]), np.tile(np.arange(1, 17), (128, 1)))
    assert_close(np.quantile(np.log10(np.logaddexp(mamba["b_dt"], 0)), [0, 0.5, 1]), np.array([-3, -2, -1]), 0.05)
    assert mlstm["b_gates"].tolist() == [-10] * 4 + [3, 4, 5, 6]
    assert_close(np.quantile(np.exp(-8 * np.logaddexp(rg_lru["decay"], 0)), [0, 1]), np.array([0.9, 0.999]), 0.003)


@each(MIXERS)
def test_bad_steps_are_explained(layer):
    params, xs, state = jax.tree.map(np.asarray, example(layer))
    for arguments, message in [
        ((params, xs[:, 0, :2]), "parameters for 3 input features; received 2"),
        ((params, xs), "takes steps"),
        ((params | {"w_out": params["w_out"].T}, xs[:, 0]), "needs `w_out` of shape"),
        ((params, xs[:1, 0], state), "needs a state of"),
    ]:
        with pytest.raises(ValueError, match=message):
            layer.step(*arguments)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: fr.mamba(4, kernel=0), "`kernel` must be an integer"),
        (lambda: fr.mamba(4, expand=1.5), "`expand` must be an integer"),
        (lambda: fr.mamba(4, parallel="yes"), "None, True, False"),
        (lambda: fr.mamba2(4, head_size=3), "`head_size` must divide"),
        (lambda: fr.mamba2(4, groups=3), "`groups` must divide"),
        (lambda: fr.mamba2(4, dt_limit=(1, 0)), "low ≤ high"),
        (lambda: fr.gated_delta_net(4, heads=0), "`heads` must be an integer"),
        (lambda: fr.gla(4, temperature=0), "`temperature` must be a number above 0"),
        (lambda: fr.mlstm(4, gate_cap=100), "at most 80"),
        (lambda: fr.mlstm(4, epsilon=None), "`epsilon` must be a number"),
        (lambda: fr.rg_lru(4, blocks=3), "`blocks` must divide"),
    ],
)
def test_bad_settings_are_refused(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make()
