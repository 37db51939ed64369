"""Writes keras2.zip: small models with random weights as Keras 2 saves them, and its outputs for them.

Run it here with tensorflow-cpu 2.15 installed.
"""

import pathlib
import tempfile
import zipfile

import h5py
import numpy as np
import tensorflow as tf

keras, layers = tf.keras, tf.keras.layers
rng = np.random.default_rng(0)
xs = rng.normal(size=(2, 5, 3)).astype("float32")
EVERY_STEP = {"return_sequences": True}


def randomized(*members):
    model = keras.Sequential([keras.Input((None, 3)), *members])
    model.set_weights([rng.normal(size=weight.shape) / 2 for weight in model.get_weights()])
    return model


def with_settings():
    inner = [layers.GRU(3, name="frozen", trainable=False, **EVERY_STEP), layers.GRU(3, name="free", **EVERY_STEP)]
    return randomized(
        layers.LSTM(4, recurrent_activation="hard_sigmoid", name="z_first", **EVERY_STEP),
        layers.GRU(3, reset_after=False, go_backwards=True, name="backwards", **EVERY_STEP),
        layers.Bidirectional(layers.SimpleRNN(3, "softsign", **EVERY_STEP), merge_mode="ave", name="both"),
        keras.Sequential(inner, name="inner"),
        layers.RNN([layers.LSTMCell(2), layers.GRUCell(3, use_bias=False)], name="cells", **EVERY_STEP),
    )


def with_defaults():
    return randomized(
        layers.LSTM(4, name="z_first", **EVERY_STEP),
        layers.Bidirectional(layers.GRU(3, **EVERY_STEP), name="both"),
        keras.Sequential([layers.SimpleRNN(2, name="plain", **EVERY_STEP)], name="inner"),
    )


def cudnn_outputs(path):
    """cuDNN layers run only on a GPU, but Keras converts their weights when it loads them into plain layers."""
    old = tf.compat.v1.keras.layers
    gru = layers.Bidirectional(old.CuDNNGRU(2, **EVERY_STEP), name="both")
    randomized(old.CuDNNLSTM(4, name="lstm", **EVERY_STEP), gru).save(path)
    plain = randomized(layers.LSTM(4, **EVERY_STEP), layers.Bidirectional(layers.GRU(2, **EVERY_STEP)))
    plain.load_weights(path)
    with h5py.File(path) as whole, h5py.File(path.with_name("cudnn_weights.h5"), "w") as weights:
        weights.attrs.update(whole["model_weights"].attrs)
        for name in whole["model_weights"]:
            whole.copy(f"model_weights/{name}", weights, name)
    return plain(xs)


with tempfile.TemporaryDirectory() as name:
    folder, settings, defaults = pathlib.Path(name), with_settings(), with_defaults()
    settings.save(folder / "settings.h5")
    settings.save(str(folder / "settings.keras"))
    defaults.save_weights(folder / "defaults.h5")
    cudnn = cudnn_outputs(folder / "cudnn.h5")
    np.savez(folder / "outputs.npz", xs=xs, settings=settings(xs), defaults=defaults(xs), cudnn=cudnn)
    with zipfile.ZipFile("keras2.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        for path in sorted(folder.iterdir()):
            archive.write(path, path.name)
