"""`fr.rmsprop` wherever `optax.rmsprop` can stand."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import funcrnn as fr
from tests.support import assert_close, normal

PARAMS = {"a": normal(0, 3), "b": normal(1, 2, 2)}


def ours(learning_rate):
    return fr.rmsprop(learning_rate, momentum=0.5, dialect="optax")


def theirs(learning_rate):
    return optax.rmsprop(learning_rate, momentum=0.5)


def descend(optimizer, pass_params=True):
    def step(_, carry):
        params, state = carry
        updates, state = optimizer.update(jax.tree.map(jnp.sin, params), state, params if pass_params else None)
        return optax.apply_updates(params, updates), state

    return jax.lax.fori_loop(0, 6, step, (PARAMS, optimizer.init(PARAMS)))[0]


@pytest.mark.parametrize(
    "wrap",
    [
        lambda make: optax.chain(optax.clip_by_global_norm(0.5), make(0.1), optax.scale(0.5)),
        lambda make: optax.MultiSteps(make(0.1), 2),
        lambda make: optax.masked(make(0.1), {"a": True, "b": False}),
        lambda make: optax.multi_transform({"x": make(0.1), "y": make(0.01), "z": make(1.0)}, {"a": "x", "b": "y"}),
        lambda make: optax.apply_if_finite(make(0.1), 1),
    ],
    ids=["chain", "MultiSteps", "masked", "multi_transform", "apply_if_finite"],
)
def test_wrappers(wrap):
    assert_close(descend(wrap(ours)), descend(wrap(theirs)))


@pytest.mark.parametrize("pass_params", [True, False])
def test_injected_settings_may_start_at_zero(pass_params):
    settings = {"learning_rate": optax.linear_schedule(0.1, 0.01, 5), "momentum": optax.linear_schedule(0.0, 0.9, 5)}
    injected = optax.inject_hyperparams(fr.rmsprop)(dialect="optax", **settings)
    assert_close(descend(injected, pass_params), descend(optax.inject_hyperparams(optax.rmsprop)(**settings)))


def test_weight_decay_is_never_dropped_in_silence():
    with pytest.raises(ValueError, match="needs the parameters"):
        descend(fr.rmsprop(0.1, weight_decay=0.1), pass_params=False)
    injected = optax.inject_hyperparams(fr.rmsprop)(0.1, weight_decay=0.1)
    assert np.isnan(descend(injected, pass_params=False)["a"]).all()


def test_a_none_gradient_gives_an_update_that_optax_can_apply():
    optimizer = fr.rmsprop(0.1, weight_decay=0.5)
    updates, _ = optimizer.update({"a": jnp.ones(3), "b": None}, optimizer.init(PARAMS), PARAMS)
    np.testing.assert_array_equal(optax.apply_updates(PARAMS, updates)["b"], PARAMS["b"])


def test_flax_training_loops():
    nnx = pytest.importorskip("flax.nnx")
    from flax.training.train_state import TrainState

    def with_nnx(optimizer):
        model = nnx.Linear(2, 2, rngs=nnx.Rngs(0))
        nnx.Optimizer(model, optimizer, wrt=nnx.Param).update(model, nnx.grad(lambda m: m(PARAMS["b"]).sum())(model))
        return model.kernel[...]

    def with_linen(optimizer):
        return TrainState.create(apply_fn=None, params=PARAMS, tx=optimizer).apply_gradients(grads=PARAMS).params

    for loop in (with_nnx, with_linen):
        assert_close(loop(ours(0.1)), loop(theirs(0.1)))


def test_equinox_training_loop():
    eqx = pytest.importorskip("equinox")

    @eqx.filter_jit
    def step(optimizer, model):
        grads = eqx.filter_grad(lambda m: m(PARAMS["a"]).sum())(model)
        updates, _ = optimizer.update(grads, optimizer.init(eqx.filter(model, eqx.is_array)), model)
        return eqx.filter(eqx.apply_updates(model, updates), eqx.is_array)

    model = eqx.nn.MLP(3, 2, 4, 1, key=jax.random.key(0))
    assert_close(step(ours(0.1), model), step(theirs(0.1), model))
