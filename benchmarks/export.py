"""Exported C, `compile_step` and an eager `step`, on one core, beside onnxruntime.

python benchmarks/export.py [c] [frame] [--older PATH] [--flags='-O2 -mavx2 -mfma']

PATH is a built checkout of another version, whose `unroll` is timed too.
"""

from __future__ import annotations

import os

if hasattr(os, "sched_setaffinity"):  # before any library counts the cores
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})

import argparse
import ctypes
import itertools
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Callable
from typing import Any
from unittest import mock

import jax
import numpy as np
from peers import onnx_session
from timing import Call, machine, normal, print_table, race, random_params

import funcrnn as fr
from funcrnn.interop.onnx.write.timeline import OnnxTimeline

STEPS, FRAMES = 10_000, 50
OLDER = """
import sys, jax, numpy as np, funcrnn as fr
model = fr.stack(getattr(fr, sys.argv[1])(int(sys.argv[2])), fr.affine(1))
xs = jax.device_put(np.random.default_rng(0).standard_normal((1, int(sys.argv[3]), 1), np.float32))
params, unroll = model.init(jax.random.key(0), xs), jax.jit(lambda params, xs: fr.unroll(model, params, xs)[0])
assert "fused" in str(fr.explain(model, params, xs))
for line in sys.stdin:
    unroll(params, xs).block_until_ready()
    print(flush=True)
"""


def exported(model: Any, params: Any, xs: np.ndarray, flags: str) -> dict[str, Callable[[], np.ndarray]]:
    with tempfile.TemporaryDirectory() as folder:
        fr.interop.to_c(model, params, xs, folder)
        with open(f"{folder}/each.c", "w") as file:
            file.write(
                '#include "model.h"\nvoid each(model_state *s, const float *xs, float *ys, size_t steps) {\n'
                "  for (size_t t = 0; t < steps; ++t) model_step(s, xs + t, ys + t);\n}\n"
            )
        command = [os.environ.get("CC", "cc"), *shlex.split(flags), "-shared", "-fPIC", "model.c", "each.c", "-lm"]
        subprocess.run([*command, "-Wl,-Bsymbolic", "-o", "model.so"], cwd=folder, check=True)
        library = ctypes.CDLL(f"{folder}/model.so")
    state, ys = ctypes.create_string_buffer(1 << 16), np.empty_like(xs)

    def through(function: Any) -> np.ndarray:
        library.model_reset(state)
        function(state, *(ctypes.c_void_p(a.ctypes.data) for a in (xs, ys)), ctypes.c_size_t(xs.size))
        return ys

    return {"run": lambda: through(library.model_run), "step": lambda: through(library.each)}


def older_unroll(path: str, name: str, size: int) -> Call:
    command = [sys.executable, "-c", OLDER, name, str(size), str(STEPS)]
    pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    child: Any = subprocess.Popen(command, cwd=path, env=os.environ | {"PYTHONPATH": path}, **pipes)

    def call() -> None:
        child.stdin.write(b"\n")
        if not child.stdout.readline():
            raise RuntimeError(f"the version in {path} did not run")

    return call


def bare_session(model: Any, params: Any, **options: Any) -> Any:
    """onnxruntime at its best: without the operators with which an exported model keeps a NaN."""
    with mock.patch.object(OnnxTimeline, "_with_nan_kept", lambda _, xs, first, ys, last, backwards: (ys, last)):
        return onnx_session(fr.interop.to_onnx(model, params, **options).SerializeToString())


def whole_signals(sizes: list[int], flags: str, older: str | None) -> None:
    rows, xs = [], normal(1, STEPS, 1)
    for name, size in itertools.product(("lstm", "gru"), sizes):
        model = fr.stack(getattr(fr, name)(size), fr.affine(1))
        params = random_params(model.init, xs)
        session = bare_session(model, params, state=False)
        calls: dict[str, Call] = {
            **exported(model, params, xs, flags),
            "peer": lambda session=session: session.run(["y"], {"x": xs})[0],
        }
        np.testing.assert_allclose(calls["run"](), calls["peer"](), atol=1e-4)
        if older and name == "lstm" and size in (16, 40):
            calls["older"] = older_unroll(older, name, size)
        ns = {name: 1e6 * time / STEPS for name, time in race(calls, seconds=0.2, rounds=20).items()}
        against = [ns[peer] / by if peer in ns else None for peer in ("peer", "older") for by in (1, ns["run"])]
        rows.append([name, size, ns["run"], ns["step"], *against])
    headers = ["Cell", "H", "model_run", "model_step", "onnxruntime", "Ratio", "Older unroll", "Ratio"]
    print_table(f"Nanoseconds for a sample, with `{flags}`, on {machine()}", headers, rows)


def streaming(step: Callable[[Any, Any], Any], x: Any, state: Any, frames: int = FRAMES) -> Call:
    def call() -> None:
        nonlocal state
        for _ in range(frames):
            y, state = step(x, state)
            np.asarray(y)

    return call


def frame_calls(name: str, size: int) -> dict[str, Call]:
    model, x = fr.stack(getattr(fr, name)(size), getattr(fr, name)(size)), normal(1, 40)
    params = jax.device_put(random_params(model.init, x))
    session = bare_session(model, params)
    names = [value.name for value in session.get_inputs()]

    def peer(x: np.ndarray, state: list[np.ndarray]) -> Any:
        y, *state = session.run(None, dict(zip(names, (x, *state), strict=True)))
        return y, state

    step, under_jit = fr.compile_step(model, params, x), jax.jit(model.step)
    zeros = [np.zeros((1, size), np.float32)] * (len(names) - 1)
    np.testing.assert_allclose(step(x, None)[0], peer(x[None], zeros)[0][0], atol=1e-5)
    first = model.initial_state(params, x)
    return {
        "compile_step": streaming(step, x, None),
        "in 8 bits": streaming(fr.compile_step(model, fr.quantize(params), x), x, None),
        "jit(step)": streaming(lambda x, state: under_jit(params, x, state), x, first),
        "step": streaming(lambda x, state: model.step(params, x, state), x, first),
        "onnxruntime": streaming(peer, x[None], zeros),
    }


def frames() -> None:
    rows, times = [], {}
    for name, size in itertools.product(("lstm", "gru"), (64, 96, 128)):
        times = {
            name: 1e3 * time / FRAMES for name, time in race(frame_calls(name, size), seconds=0.1, rounds=12).items()
        }
        rows.append([name, size, *times.values(), times["onnxruntime"] / times["compile_step"]])
    title = f"Microseconds for a frame of 40 features through two layers, on {machine()}"
    print_table(title, ["Cell", "H", *times, "Ratio"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="*", default=["c", "frame"])
    parser.add_argument("--older", metavar="PATH")
    parser.add_argument("--flags", default="-O2 -march=native")
    parser.add_argument("--sizes", type=int, nargs="+", default=[8, 16, 24, 32, 40, 48])
    options = parser.parse_args()
    if "c" in options.tables:
        whole_signals(options.sizes, options.flags, options.older)
    if "frame" in options.tables:
        frames()


if __name__ == "__main__":
    main()
