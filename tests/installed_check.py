"""Checks an installed funcrnn, with nothing but its own dependencies.

`python installed_check.py native` needs native code. With any other words, it needs `lax.scan`, and a warning that has
those words in it.
"""

import pathlib
import subprocess
import sys
import sysconfig
import tempfile
import warnings

import jax
import numpy as np

import funcrnn as fr
from funcrnn.engine.runtime import compiler, kernels

expected = sys.argv[1]
xs = np.random.default_rng(0).normal(size=(8, 60, 16)).astype("float32")


def compare_with_scan(cell):
    def gradient(**options):
        return jax.jit(jax.grad(lambda params: (fr.unroll(cell, params, xs, **options)[0] ** 2).sum()))

    params = cell.init(jax.random.key(0), xs)
    is_native = "funcrnn_" in gradient().lower(params).as_text()
    if is_native != (expected == "native"):
        sys.exit(f"{cell} runs on the wrong path:\n{fr.explain(cell, params, xs)}")
    for ours, theirs in zip(*(jax.tree.leaves(gradient(backend=b)(params)) for b in ("auto", "scan")), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=1e-4 * np.abs(theirs).max())

    y, _ = fr.compile_step(cell, params, xs[:, 0])(xs[:, 0])
    np.testing.assert_allclose(y, fr.unroll(cell, params, xs, backend="scan")[0][:, 0], rtol=0, atol=1e-5)


with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always", UserWarning)
    compare_with_scan(fr.lstm(16))
    compare_with_scan(fr.gru(256))
messages = [str(warning.message) for warning in caught if warning.category is UserWarning]
if bool(messages) if expected == "native" else not any(expected in message for message in messages):
    sys.exit(f"The warnings were {messages}.")
if expected == "native" and compiler.find().vector_bytes > 16 and kernels.chosen().name == "portable":
    sys.exit("The native library does not use this processor's vectors.")

with tempfile.TemporaryDirectory() as folder:
    command = pathlib.Path(sysconfig.get_path("scripts"), "funcrnn")
    subprocess.run([command, "train", "--steps", "3", "--out", "model.safetensors"], cwd=folder, check=True)
    fr.load(pathlib.Path(folder, "model.safetensors"))
