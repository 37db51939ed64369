"""How long a user waits, from the first call to its result: `fit` against Keras on JAX, and `predict` in its forms.

Each `fit` runs in a new process with an empty cache, so its time is mostly compiling. Imports are not counted.
"""

from __future__ import annotations

import argparse
import math
import os
import pathlib
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from timing import machine, print_table, race
from vowels import Utterances, read

import funcrnn as fr

EPOCHS, ROWS, SIZE, SPEAKERS = 15, 32, 64, 9
MODELS = ("lstm", "bidirectional")


def with_funcrnn(kind: str, train: Utterances) -> Callable[[], float]:
    sequences = [frames[:length] for frames, length in zip(train.frames, train.lengths, strict=True)]

    def fit() -> float:
        cell = fr.lstm(SIZE) if kind == "lstm" else fr.bidirectional(fr.lstm(SIZE))
        model, data = fr.stack(cell, fr.last(), fr.affine(SPEAKERS)), (sequences, train.speakers)
        _, history = fr.fit("softmax_ce", model, optax.adam(0.01), data, epochs=EPOCHS, batch_size=ROWS, progress=False)
        return history.training["loss"][-1]

    return fit


def with_keras(kind: str, train: Utterances) -> Callable[[], float]:
    os.environ["KERAS_BACKEND"] = "jax"
    import keras

    frames, layers = np.nan_to_num(train.frames), keras.layers

    def fit() -> float:
        cell = layers.LSTM(SIZE) if kind == "lstm" else layers.Bidirectional(layers.LSTM(SIZE))
        model = keras.Sequential([keras.Input(frames.shape[1:]), layers.Masking(), cell, layers.Dense(SPEAKERS)])
        loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
        model.compile(keras.optimizers.Adam(0.01), loss, metrics=["accuracy"])
        return model.fit(frames, train.speakers, ROWS, EPOCHS, verbose=0).history["loss"][-1]

    return fit


CONTENDERS = {"funcrnn": with_funcrnn, "keras": with_keras}


def seconds(call: Callable[[], Any]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def in_a_new_process(contender: str, kind: str, data: pathlib.Path) -> list[float]:
    """The seconds of a first `fit`, and of a second."""
    with tempfile.TemporaryDirectory() as cache:
        command = [sys.executable, __file__, str(data), "--only", contender, kind]
        done = subprocess.run(command, check=True, capture_output=True, env=os.environ | {"FUNCRNN_CACHE_DIR": cache})
    return list(map(float, done.stdout.split()[-2:]))


def fit_table(data: pathlib.Path, rounds: int) -> None:
    rows = []
    for kind in MODELS:
        best = {name: np.full(2, math.inf) for name in CONTENDERS}
        for name in list(CONTENDERS) * rounds:
            best[name] = np.minimum(best[name], in_a_new_process(name, kind, data))
        for call, ours, theirs in zip(("first", "second"), best["funcrnn"], best["keras"], strict=True):
            rows.append((kind, call, ours, theirs, ours / theirs))
    columns = ["model", "fit", "funcrnn, s", "Keras, s", "ratio"]
    print_table(f"{EPOCHS} epochs of Japanese Vowels; {machine()}", columns, rows)


def predict_row(steps: int, features: int, size: int) -> tuple[Any, ...]:
    built_in = fr.stack(fr.lstm(size), fr.tanh(), fr.last(), fr.affine(1))
    own = fr.stack(fr.lstm(size), lambda h: jnp.tanh(2 * h), fr.last(), fr.affine(1))
    xs = np.random.default_rng(0).standard_normal((steps, features), np.float32)
    params = built_in.init(jax.random.key(0), xs)
    calls = {
        "(T, D)": lambda: fr.predict(built_in, params, xs),
        "(1, T, D)": lambda: fr.predict(built_in, params, xs[None]),
        "own": lambda: fr.predict(own, params, xs),
    }
    ms = race(calls)
    return f"{steps}, {features}, {size}", ms["(T, D)"], ms["(1, T, D)"] / ms["(T, D)"], ms["own"] / ms["(T, D)"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", nargs="?", type=pathlib.Path, default=pathlib.Path("../shared/data"))
    parser.add_argument("--rounds", type=int, default=3, help="of `fit`; 0 leaves it out")
    parser.add_argument("--only", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.only:
        contender, kind = options.only
        fit = CONTENDERS[contender](kind, read(options.data / "JapaneseVowels_TRAIN.ts"))
        return print(seconds(fit), seconds(fit))
    if options.rounds:
        fit_table(options.data, options.rounds)
    columns = ["T, D, H", "(T, D), ms", "(1, T, D) over that", "with a function of one's own, over that"]
    rows = [predict_row(*shape) for shape in ((20, 4, 16), (100, 12, 64), (500, 40, 256))]
    print_table(f"`predict` again, on one example; {machine()}", columns, rows)


if __name__ == "__main__":
    main()
