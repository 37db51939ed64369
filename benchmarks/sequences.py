"""What masks, resets, ragged batches, length and checkpointing cost on the CPU, in an LSTM's training step.

python benchmarks/sequences.py
"""

from __future__ import annotations

from typing import Any

import jax
import numpy as np
from timing import SHAPES, Call, Shape, jitted, machine, normal, print_table, race, random_params, with_gradients

import funcrnn as fr


def training(shape: Shape, **options: Any) -> tuple[Any, ...]:
    """A function and its arguments. The options are among them, so that XLA cannot fold them."""
    cell, xs = fr.lstm(shape.size), normal(*shape[:3])

    def step(options: dict[str, Any], *arguments: Any) -> Any:
        return with_gradients(lambda params, xs: fr.unroll(cell, params, xs, **options)[0])(*arguments)

    return step, options, random_params(cell.init, xs), xs, normal(shape.rows, shape.steps, shape.size)


def temporary_megabytes(function: Any, *arguments: Any) -> float:
    return jax.jit(function).lower(*arguments).compile().memory_analysis().temp_size_in_bytes / 1e6


def options_table() -> None:
    rows = []
    for shape in SHAPES:
        draw = np.random.default_rng(0).random(shape[:2])
        lengths = np.round((np.arange(shape.rows) + 0.5) / shape.rows * shape.steps).astype(np.int32)
        options = {
            "plain": {},
            "mask": {"mask": draw < 2},
            "resets": {"resets": draw < 0.05},
            "ragged": {"lengths": lengths},
        }
        times = race({name: jitted(*training(shape, **given)) for name, given in options.items()}, rounds=6)
        plain = times.pop("plain")
        rows.append([shape, plain, *(f"{time / plain:.2f}" for time in times.values())])
    headers = ["B, T, D, H", "Plain, ms", "Mask, all true", "Resets", "Half padding"]
    print_table("Time over the plain call's", headers, rows)


def length_table() -> None:
    rows = []
    for shape in SHAPES[:3]:
        cases = {"usual": training(shape), "long": training(shape._replace(steps=10 * shape.steps))}
        times = {name: race({name: jitted(*case)})[name] for name, case in cases.items()}
        usual, long = (temporary_megabytes(*case) for case in cases.values())
        rows.append([shape, times["long"] / times["usual"], long / usual])
    print_table("Ten times the steps", ["B, T, D, H", "Time", "Temporary memory"], rows)


def checkpoint_table() -> None:
    shape = Shape(8, 100_000, 16, 128)
    cell, xs = fr.lstm(shape.size), normal(*shape[:3])
    params = random_params(cell.init, xs)

    def gradient(checkpoint: bool | None) -> Any:
        return jax.grad(lambda params, xs: fr.unroll(cell, params, xs, checkpoint=checkpoint)[1].h.sum())

    calls: dict[str, Call] = {str(on): jitted(gradient(on), params, xs) for on in (None, True)}
    times = race(calls, rounds=2)
    rows = [
        [
            str(on),
            times[str(on)],
            f"{times[str(on)] / times['None']:.2f}",
            temporary_megabytes(gradient(on), params, xs),
        ]
        for on in (None, True)
    ]
    print_table(f"A loss on the last state, at {shape}", ["checkpoint", "ms", "Ratio", "Temporary MB"], rows)


if __name__ == "__main__":
    print(machine())
    options_table()
    length_table()
    checkpoint_table()
