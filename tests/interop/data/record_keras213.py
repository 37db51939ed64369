"""Writes keras213.zip: one model with random weights, as `.keras` and as `.h5`.

Run it here with tensorflow-cpu 2.13 installed.
"""

import pathlib
import tempfile
import zipfile

import numpy as np
import tensorflow as tf

keras, layers = tf.keras, tf.keras.layers
EVERY_STEP = {"return_sequences": True}

model = keras.Sequential(
    [
        keras.Input((2, 2, 2)),
        layers.TimeDistributed(layers.Dropout(0.1)),
        layers.TimeDistributed(layers.Dropout(0.1)),
        layers.TimeDistributed(layers.GRU(2)),
        *(layers.GRU(2, activation, **EVERY_STEP) for activation in ("relu", "tanh", "elu")),
        keras.Sequential([layers.Bidirectional(layers.LSTM(1, **EVERY_STEP)) for _ in range(2)]),
        layers.Dense(2),
        layers.Dense(2, name="head"),
        layers.Dense(2),
    ]
)
rng = np.random.default_rng(0)
model.set_weights([rng.normal(size=weight.shape) / 2 for weight in model.get_weights()])

with tempfile.TemporaryDirectory() as folder, zipfile.ZipFile("keras213.zip", "w", zipfile.ZIP_DEFLATED) as archive:
    for name in ("twos.keras", "twos.h5"):
        model.save(path := str(pathlib.Path(folder, name)))
        archive.write(path, name)
