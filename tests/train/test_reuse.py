"""What was compiled is used again, unless the user's code now computes something else."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import funcrnn as fr
from tests.support import assert_close, random_params

XS = np.random.default_rng(0).normal(size=(5, 4, 2)).astype(np.float32)


@contextlib.contextmanager
def compiling_nothing(caplog):
    caplog.clear()
    with jax.log_compiles():
        yield
    assert not [message for message in caplog.messages if message.startswith("Compiling")]


@pytest.mark.parametrize("activation", [fr.activation("relu"), lambda x: jax.nn.relu(x)], ids=["built-in", "own"])
def test_a_second_fit_compiles_nothing(activation, caplog):
    def trained():
        model, data = fr.stack(fr.gru(3), activation, fr.dropout(0.1), fr.last(), fr.affine(2)), (XS, XS[:, 0])
        return fr.fit("mse", model, optax.adam(0.01), data, validation=data, progress=False)[0]

    first = trained()
    with compiling_nothing(caplog):
        second = trained()
    assert_close(second, first, 0)


def test_fit_follows_what_the_loss_and_the_optimiser_read():
    read = {"goal": np.ones(2, np.float32), "rate": 0.5, "power": 2}
    optimizer = optax.sgd(lambda _: read["rate"])

    def loss(w, x):
        return ((w - read["goal"]) ** read["power"]).sum()

    def after_a_step():
        return fr.fit(loss, np.zeros(2, np.float32), optimizer, [0.0], progress=False)[0].tolist()

    assert after_a_step() == [1, 1]
    read["goal"][1] = 3
    assert after_a_step() == [1, 3]
    read["rate"] = 0.25
    assert after_a_step() == [0.5, 1.5]
    read["power"] = 4
    assert after_a_step() == [1, 27]


@pytest.mark.parametrize("place", ["function", "activation", "step", "class"])
def test_predict_follows_what_the_users_code_reads_and_otherwise_compiles_nothing(place, caplog):
    read = {"gain": np.ones((1, 1), np.float32), "function": jnp.tanh}

    def own(x):
        return read["function"](x * read["gain"].reshape(()))

    class Own(fr.Cell):
        def step(self, params, x, state=None):
            return own(x), None

    layer = {
        "function": own,
        "activation": fr.elman(2, activation=own),
        "step": lambda params, x, state: (own(x), state),
        "class": Own(),
    }[place]
    model = fr.stack(fr.bias(), layer)
    params = random_params(model, XS)
    for change in (lambda: None, lambda: read["gain"].fill(2), lambda: read.update(function=jnp.sin)):
        change()
        assert_close(fr.predict(model, params, XS), fr.unroll(model, params, XS, backend="scan")[0])
    with compiling_nothing(caplog):
        fr.predict(model, params, XS)
