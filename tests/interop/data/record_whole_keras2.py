"""Writes whole_keras2.zip: the models of tests/interop/keras/models.py as Keras 2 saves them, and its outputs.

Run it from the repository's root with tensorflow-cpu 2.15 installed, as `python -m`.
"""

import pathlib
import tempfile
import zipfile

import numpy as np
import tensorflow as tf

from tests.interop.keras.models import catalogue

with tempfile.TemporaryDirectory() as temporary:
    folder = pathlib.Path(temporary)
    for name, (make, xs) in catalogue(tf.keras).items():
        model = make()
        model.save(folder / f"{name}.h5")
        model.save(str(folder / f"{name}.keras"))
        np.savez(folder / f"{name}.npz", *tf.nest.flatten(model.predict(xs, verbose=0)))
    with zipfile.ZipFile(pathlib.Path(__file__).with_name("whole_keras2.zip"), "w", zipfile.ZIP_DEFLATED) as archive:
        for path in sorted(folder.iterdir()):
            archive.write(path, path.name)
