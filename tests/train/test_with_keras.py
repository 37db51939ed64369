"""`fit` on a model from Keras, with Keras as the oracle."""

import numpy as np
import optax
import pytest

import funcrnn as fr
from tests.support import assert_close

keras = pytest.importorskip("keras")

RNG = np.random.default_rng(0)
XS = RNG.normal(size=(12, 5, 3)).astype(np.float32)
CLASSES, WEIGHTS = RNG.integers(0, 3, 12), RNG.uniform(0, 2, 12).astype(np.float32)


def test_what_keras_does_not_train_stays_also_after_saving(tmp_path):
    layers = keras.layers
    members = (
        layers.GRU(4, trainable=False, name="body"),
        layers.BatchNormalization(name="norm"),
        layers.Dense(3, name="head"),
    )
    fr.save_model(tmp_path / "model", *fr.interop.load_model(keras.Sequential([keras.Input((5, 3)), *members])))
    model, start = fr.load_model(tmp_path / "model")
    optimizer = optax.adamw(0.1, weight_decay=1.0)
    params, _ = fr.fit("softmax_ce", (model, start), optimizer, (XS, CLASSES), progress=False)
    assert_close([params["body"], params["norm"]], [start["body"], start["norm"]], 0)
    assert (params["head"]["w"] != start["head"]["w"]).all()


def test_the_weighted_loss_of_a_model_that_ends_in_a_softmax():
    theirs = keras.Sequential([keras.Input((5, 3)), keras.layers.SimpleRNN(4), keras.layers.Dense(3, "softmax")])
    expected = keras.losses.SparseCategoricalCrossentropy()(CLASSES, theirs(XS), WEIGHTS)
    found = fr.evaluate("softmax_ce", fr.interop.load_model(theirs), (XS, CLASSES, WEIGHTS), batch_size=8)
    assert found["loss"] == pytest.approx(float(expected), 1e-5)
