"""Checks an installed funcrnn: `python installed_check.py fused`, or `scan` for one built without a compiler."""

import pathlib
import subprocess
import sys
import sysconfig
import tempfile

import jax
import jax.numpy as jnp

import funcrnn as fr

cell, xs = fr.lstm(32), jnp.ones((8, 20, 16))
report = fr.explain(cell, cell.init(jax.random.key(0), xs), xs)
if not report.forward == report.backward == sys.argv[1]:
    sys.exit(f"An LSTM should run on the {sys.argv[1]} path:\n{report}")

with tempfile.TemporaryDirectory() as folder:
    command = pathlib.Path(sysconfig.get_path("scripts"), "funcrnn")
    subprocess.run([command, "train", "--steps", "3", "--out", "model.safetensors"], cwd=folder, check=True)
    fr.load(pathlib.Path(folder, "model.safetensors"))
