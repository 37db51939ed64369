"""An epoch of docs/forecasting.md against Keras, and the memory that windows take.

Each contender runs in a process of its own, in turn, since Keras takes one backend for a process.
"""

from __future__ import annotations

import argparse
import itertools
import math
import os
import pathlib
import subprocess
import sys
import time
import tracemalloc
from collections.abc import Callable

import numpy as np
import pandas as pd
import statsmodels.datasets

STEPS, HORIZON, BATCH_SIZE, SIZE = 52, 13, 32, 32
Tick = Callable[[], None]


def series() -> list[pd.DataFrame]:
    changes = pd.read_csv(pathlib.Path(statsmodels.datasets.__file__).parent / "co2" / "co2.csv", index_col=0).diff()
    scaled = (changes - changes.mean()) / changes.std()
    return [scaled.loc[:19891231], scaled.loc[19900101:19951231]]


def with_funcrnn(epochs: int, tick: Tick) -> None:
    import optax

    import funcrnn as fr

    training, validation = (fr.window_batches(years, BATCH_SIZE, STEPS, horizon=HORIZON) for years in series())
    model = fr.stack(fr.lstm(SIZE), fr.last(), fr.affine(HORIZON))

    def at_report(params: object, history: fr.History) -> None:
        if history.step % len(training) == 0:  # an epoch is 50 steps, and a report comes every 10
            tick()

    options = {"validation": validation, "patience": epochs, "callback": at_report}
    fr.fit("mse", model, optax.adam(0.01), training, epochs=epochs, **options)


def with_keras(epochs: int, tick: Tick, steps_per_execution: int) -> None:
    """Keras gets its windows cut beforehand, with zeros in the gaps and no mask."""
    import keras

    windows = (
        np.lib.stride_tricks.sliding_window_view(np.float32(s["co2"].fillna(0)), STEPS + HORIZON) for s in series()
    )
    training, validation = ((w[:, :STEPS, None].copy(), w[:, STEPS:].copy()) for w in windows)
    model = keras.Sequential([keras.layers.LSTM(SIZE), keras.layers.Dense(HORIZON)])
    jit = keras.backend.backend() != "torch"
    model.compile(keras.optimizers.Adam(0.01), "mse", jit_compile=jit, steps_per_execution=steps_per_execution)
    callbacks = [
        keras.callbacks.EarlyStopping(patience=epochs, restore_best_weights=True),
        keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: tick()),
    ]
    model.fit(*training, BATCH_SIZE, epochs, verbose=0, validation_data=validation, callbacks=callbacks)


def epoch_ms(contender: str, epochs: int) -> float:
    """The best run of ten epochs, after the first two, which compile."""
    ticks: list[float] = []
    backend, _, steps = contender.partition(":")
    if backend == "funcrnn":
        with_funcrnn(epochs + 2, lambda: ticks.append(time.perf_counter()))
    else:
        os.environ["KERAS_BACKEND"] = backend
        with_keras(epochs + 2, lambda: ticks.append(time.perf_counter()), int(steps or 1))
    run = min(10, epochs)
    return 1e3 * min(b - a for a, b in itertools.pairwise(ticks[1::run])) / run


def window_memory(rows: int) -> float:
    """The series and the most that an epoch of windows adds, over the series."""
    import funcrnn as fr

    frame = pd.DataFrame({"load": np.random.default_rng(0).standard_normal(rows, np.float32)})
    tracemalloc.start()
    for _ in fr.window_batches(frame, 1024, STEPS, horizon=HORIZON).for_epoch(1):
        pass
    return 1 + tracemalloc.get_traced_memory()[1] / frame["load"].nbytes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--against", nargs="*", default=["jax", "jax:64", "torch"], help="BACKEND[:steps_per_execution]"
    )
    parser.add_argument("--tensorflow-python", default=sys.executable, help="a Python that has TensorFlow")
    parser.add_argument("--epochs", type=int, default=30)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--rows", type=int, default=10_000_000, help="for the memory; 0 leaves it out")
    parser.add_argument("--only", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.only:
        return print(epoch_ms(options.only, options.epochs))
    times = dict.fromkeys(["funcrnn", *options.against], math.inf)
    for contender in list(times) * options.rounds:
        python = options.tensorflow_python if contender.startswith("tensorflow") else sys.executable
        command = [python, __file__, "--only", contender, "--epochs", str(options.epochs)]
        printed = subprocess.run(command, check=True, capture_output=True).stdout
        times[contender] = min(times[contender], float(printed.split()[-1]))
    for contender, ms in times.items():
        print(f"{contender:16}{ms:8.1f} ms an epoch; funcrnn takes {times['funcrnn'] / ms:.2f} of that")
    if options.rows:
        print(f"windows over {options.rows:,} rows: {window_memory(options.rows):.2f} times the series' memory")


if __name__ == "__main__":
    main()
