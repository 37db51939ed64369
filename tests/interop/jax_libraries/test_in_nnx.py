"""Our layers as modules of Flax NNX, in its own loops, modes and checkpoints."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx, serialization

import funcrnn as fr
from tests.support import assert_close, normal, random_params

XS, KEY = normal(0, 3, 5, 2), jax.random.key(1)
NOISY = fr.stack(rnn=fr.freeze(fr.recurrent_dropout(fr.lstm(4), 0.5), "u"), head=fr.affine(1))


class Around(nnx.Module):
    def __init__(self, rngs):
        self.inner = fr.interop.as_nnx(NOISY, XS, rngs=rngs)

    def __call__(self, xs):
        return self.inner(xs)[0]


@pytest.mark.parametrize("streams", [{"default": 0}, {"params": 0}, {"params": 0, "dropout": 1}])
def test_nnx_dropout_follows_the_mode_of_the_model_around_it(streams):
    model, call = Around(nnx.Rngs(**streams)), nnx.jit(lambda model: model(XS))
    plain = fr.unroll(NOISY, model.inner.params, XS)[0]
    first, second = call(model), call(model)
    assert not np.allclose(first, second) and not np.allclose(first, plain)
    assert_close(call(nnx.view(model, deterministic=True)), plain)
    model.eval()
    assert_close(call(model), plain)
    model.train()
    assert not np.allclose(call(model), plain)


def test_nnx_trains_all_but_the_frozen_and_restores_its_state():
    model = Around(nnx.Rngs(0))
    before, optimizer = model.inner.params, nnx.Optimizer(model, optax.adamw(0.1, weight_decay=0.1), wrt=nnx.Param)
    nnx.jit(lambda model, optimizer: optimizer.update(model, nnx.grad(lambda m: m(XS).sum())(model)))(model, optimizer)
    changed = jax.tree.map(lambda a, b: not np.array_equal(a, b), before, model.inner.params)
    assert changed == fr.trainable(NOISY, before)

    saved = serialization.msgpack_serialize(nnx.to_pure_dict(nnx.state(model, nnx.Not(nnx.RngState))))
    other = Around(nnx.Rngs(7))
    nnx.update(other, serialization.msgpack_restore(saved))
    assert_close(other.inner.params, model.inner.params, 0)
    abstract = nnx.eval_shape(lambda: Around(nnx.Rngs(0)))
    assert jax.tree.structure(nnx.state(abstract)) == jax.tree.structure(nnx.state(model))


def test_a_layer_without_noise_needs_no_keys_and_takes_unrolls_options():
    layer, lengths = fr.gru(3), jnp.array([5, 2, 0])
    params, state = random_params(layer, XS), normal(1, 3, 3)
    expected = fr.unroll(layer, params, XS, state, lengths=lengths, reverse=True)
    in_nnx = fr.interop.as_nnx(layer, XS, rngs=nnx.Rngs(0), params=params)
    assert not jax.tree.leaves(nnx.state(in_nnx, nnx.RngState))
    assert_close(in_nnx(XS, state, lengths=lengths, reverse=True), expected)


def test_a_key_is_no_rngs():
    with pytest.raises(TypeError, match=r"nnx\.Rngs\(0\)"):
        fr.interop.as_nnx(NOISY, XS, rngs=KEY)
