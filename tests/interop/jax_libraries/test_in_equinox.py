"""Our layers as modules of Equinox, with its own filters, modes and checkpoints."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import funcrnn as fr
from tests.support import assert_close, normal, random_params

XS, KEY = normal(0, 3, 5, 2), jax.random.key(1)
NOISY = fr.stack(rnn=fr.freeze(fr.recurrent_dropout(fr.lstm(4), 0.5), "u"), head=fr.affine(1))


def test_equinox_dropout_follows_inference_mode():
    module, call = fr.interop.as_equinox(NOISY, XS, key=KEY), eqx.filter_jit(lambda m, key: m(XS, key=key)[0])
    assert_close(call(module, KEY), fr.unroll(NOISY, module.params, XS, key=KEY)[0])
    plain = fr.unroll(NOISY, module.params, XS)[0]
    assert not np.allclose(call(module, KEY), plain)
    assert_close(call(eqx.nn.inference_mode(module), KEY), plain)
    assert_close(jax.vmap(eqx.nn.inference_mode(module))(XS)[0], plain)
    with pytest.raises(ValueError, match="needs a key"):
        module(XS)


def test_equinox_differentiates_all_but_the_frozen_and_restores_its_leaves(tmp_path):
    module = fr.interop.as_equinox(NOISY, XS, key=KEY)
    gradients = eqx.filter_jit(eqx.filter_grad(lambda m: m(XS, key=KEY)[0].sum()))(module)
    has_gradient = jax.tree.map(
        lambda g: g is not None and bool(g.any()), gradients.params, is_leaf=lambda g: g is None
    )
    assert has_gradient == fr.trainable(NOISY, module.params)
    eqx.tree_serialise_leaves(tmp_path / "model.eqx", module)
    like = eqx.filter_eval_shape(fr.interop.as_equinox, NOISY, XS, key=jax.random.key(9))
    assert eqx.tree_equal(eqx.tree_deserialise_leaves(tmp_path / "model.eqx", like), module)


@pytest.mark.parametrize(
    "optimizer",
    [
        optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(0.1, weight_decay=0.5)),
        optax.lion(0.1),
        optax.sgd(0.1, 0.9),
        fr.rmsprop(0.1, weight_decay=0.5),
    ],
)
def test_weight_decay_leaves_the_frozen_alone(optimizer):
    layer = fr.freeze(fr.affine(2), "w")
    params = random_params(layer, XS)
    module = fr.interop.as_equinox(layer, XS, params=params)
    state = optimizer.init(eqx.filter(module, eqx.is_inexact_array))
    for _ in range(2):
        gradients = eqx.filter_grad(lambda m: m(XS)[0].sum())(module)
        updates, state = optimizer.update(gradients, state, eqx.filter(module, eqx.is_inexact_array))
        module = eqx.apply_updates(module, updates)
    assert jax.tree.map(np.array_equal, module.params, params) == {"w": True, "b": False}


def test_frozen_arrays_of_any_type_come_back_bit_for_bit():
    class Holder(fr.Cell):
        def step(self, params, x, state=None):
            return x, state

    values = normal(2, 3, 2)
    params = {"half": jnp.bfloat16(values), "complex": values + 1j * values[::-1], "scalar": jnp.float32(-0.5)}
    module = fr.interop.as_equinox(fr.freeze(Holder()), XS, params=params)
    assert eqx.tree_equal(module.params, jax.tree.map(jnp.asarray, params))


def test_a_layer_without_noise_needs_no_key_and_takes_unrolls_options():
    layer, options = fr.gru(3), {"lengths": jnp.array([5, 2, 0]), "reverse": True}
    params, state = random_params(layer, XS), normal(1, 3, 3)
    module = fr.interop.as_equinox(layer, XS, params=params)
    assert_close(module(XS, state, **options), fr.unroll(layer, params, XS, state, **options))


def test_a_bare_function_or_a_layer_with_no_parameters_to_start_from_is_refused():
    with pytest.raises(TypeError, match="received neither"):
        fr.interop.as_equinox(NOISY, XS)
    with pytest.raises(TypeError, match=r"subclass of `fr\.Cell`"):
        fr.interop.as_equinox(lambda params, x, h: (h, h), XS, key=KEY)
