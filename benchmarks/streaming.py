"""The latency of one stream (B = 1) that is fed in short chunks, with the state passed on, beside onnxruntime's.

python benchmarks/streaming.py
"""

from __future__ import annotations

import itertools

import jax
import numpy as np
from cells import BUILT_IN
from peers import onnx_runtime
from timing import Call, Shape, machine, normal, print_table, race, random_params

import funcrnn as fr


def stream(name: str, shape: Shape, backend: str) -> Call:
    """Like onnxruntime's caller, this one has each chunk as a NumPy array, and wants the outputs as one."""
    cell, xs = BUILT_IN[name](shape.size), normal(*shape[:3])
    params = jax.device_put(random_params(cell.init, xs))
    state = cell.initial_state(params, xs[:, 0])
    unroll = jax.jit(lambda params, xs, state: fr.unroll(cell, params, xs, state, backend=backend))

    def call() -> np.ndarray:
        nonlocal state
        outputs, state = unroll(params, xs, state)
        return np.asarray(outputs)

    return call


def main() -> None:
    rows = []
    for name, (features, size), steps in itertools.product(
        ("lstm", "gru"), ((40, 64), (128, 256), (512, 512)), (1, 4, 16)
    ):
        shape = Shape(1, steps, features, size)
        calls = {backend: stream(name, shape, backend) for backend in ("auto", "scan")}
        times = race(calls | {"onnxruntime": onnx_runtime(name, shape, training=False)}, seconds=0.06)
        rows.append([name, shape, *(1e3 * time for time in times.values())])
    headers = ["Cell", "B, T, D, H", "funcrnn", "lax.scan", "onnxruntime"]
    print_table(f"Microseconds for a chunk, on {machine()}", headers, rows)


if __name__ == "__main__":
    main()
