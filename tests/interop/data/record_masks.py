"""Writes masks/: one model with masks as the installed Keras 3 saves it, and its outputs.

Run it from the repository's root with Keras 3.3.3 and again with 3.15.0, on the PyTorch backend, as `python -m`.
"""

import pathlib
import tempfile
import zipfile

import keras
import numpy as np

from tests.interop.keras.models import catalogue

make, xs = catalogue(keras)["masked_branches"]
model, stem = make(), pathlib.Path(__file__).parent / "masks" / keras.__version__
stem.parent.mkdir(exist_ok=True)
np.save(f"{stem}.npy", model.predict(xs, verbose=0))
with tempfile.TemporaryDirectory() as folder:
    model.save(f"{folder}/model.keras")
    with zipfile.ZipFile(f"{folder}/model.keras") as plain, zipfile.ZipFile(f"{stem}.keras", "w") as small:
        for name in plain.namelist():
            small.writestr(name, plain.read(name), zipfile.ZIP_DEFLATED)
