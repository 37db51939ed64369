"""Forward and backward on an NVIDIA GPU: funcrnn's two paths against cuDNN, Flax and a plain scan.

    python benchmarks/gpu.py [--cells lstm gru] [--types bfloat16] [--shapes 16,1024,256,256] [--json FILE]

Each contender computes the outputs and the gradients of the parameters and the inputs, from a random gradient of the
outputs, in its own default layout. A time is the median of several calls, each waited for, with the contenders taking
turns. funcrnn's results are also held against the plain scan's in full float32, and a difference fails the run.
"""

from __future__ import annotations

import argparse
import concurrent.futures
import functools
import itertools
import json
import os
import pathlib
import statistics
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import timing
import torch

import funcrnn as fr

SHAPES = [*timing.SHAPES, *(timing.Shape(16, 1024, width, width) for width in (64, 256, 768))]
CELLS = {"lstm": fr.lstm, "gru": fr.gru, "layer-norm-lstm": lambda size: fr.lstm(size, layer_norm=True)}
FLAX_CELLS = {"lstm": nn.OptimizedLSTMCell, "gru": nn.GRUCell}
CUDNN_CELLS = {"lstm": torch.nn.LSTM, "gru": torch.nn.GRU}
# The error allowed, relative to each array's norm. "tf32" is float32 with both frameworks' default precision.
TOLERANCES = {"float32": 1e-4, "tf32": 5e-3, "bfloat16": 5e-2, "float16": 1e-2}
CONTENDERS = ("fused", "hoisted", "scan", "flax", "cudnn")
RATIOS = (("cudnn", "fused"), ("scan", "fused"), ("hoisted", "fused"), ("flax", "hoisted"))
TURNS, TURN_SECONDS = 5, 0.02
# XLA tunes every product of every contender, which takes most of the time; so by default only the LSTM has two types.
DEFAULT_TYPES = {"lstm": ["tf32", "float16"], "gru": ["tf32"], "layer-norm-lstm": ["tf32"]}


class Case(NamedTuple):
    cell: str
    type: str
    shape: timing.Shape

    @property
    def dtype(self) -> str:
        return "float32" if self.type == "tf32" else self.type

    def __str__(self) -> str:
        return f"{self.cell} | {self.type} | {', '.join(map(str, self.shape))}"


def arrays_of(case: Case) -> tuple[Any, np.ndarray, np.ndarray]:
    """Parameters, inputs and the outputs' gradient. The weights are small enough that rounding errors die away."""
    rows, steps, features, size = case.shape
    rng = np.random.default_rng(0)
    xs, dys = (rng.standard_normal((rows, steps, n), np.float32).astype(case.dtype) for n in (features, size))
    return random_like(jax.eval_shape(CELLS[case.cell](size).init, jax.random.key(0), xs), case), xs, dys


def random_like(tree: Any, case: Case) -> Any:
    rng = np.random.default_rng(1)
    return jax.tree.map(
        lambda a: (rng.uniform(-1, 1, a.shape) / max(a.shape[0] * (len(a.shape) - 1), 4) ** 0.5).astype(case.dtype),
        tree,
    )


@functools.cache
def compiled(case: Case, contender: str, *, tuned: bool = True) -> Any:
    """`(params, xs, dys) -> (ys, (dparams, dxs))`."""
    params, xs, dys = jax.eval_shape(lambda: shapes_of(case, contender))

    def run(params: Any, xs: jax.Array) -> jax.Array:
        if contender == "flax":
            return flax_layer(case).apply(params, xs)
        backward = "autodiff" if contender == "scan" else "auto"
        return fr.unroll(CELLS[case.cell](case.shape[3]), params, xs, backend=contender, backward=backward)[0]

    with jax.default_matmul_precision("highest" if case.type == "float32" else "default"):
        return (
            jax.jit(timing.with_gradients(run))
            .lower(params, xs, dys)
            .compile({} if tuned else {"xla_gpu_autotune_level": 0})
        )


def shapes_of(case: Case, contender: str) -> Any:
    rows, steps, features, size = case.shape
    xs, dys = (jnp.zeros((rows, steps, n), case.dtype) for n in (features, size))
    layer = flax_layer(case) if contender == "flax" else CELLS[case.cell](size)
    return jax.tree.map(lambda a: a.astype(case.dtype), layer.init(jax.random.key(0), xs)), xs, dys


def flax_layer(case: Case) -> nn.RNN:
    dtype = jnp.dtype(case.dtype)
    cell = FLAX_CELLS[case.cell](
        case.shape[3], dtype=dtype, param_dtype=dtype, recurrent_kernel_init=nn.initializers.zeros
    )
    return nn.RNN(cell)


def cudnn_call(case: Case, xs: np.ndarray, dys: np.ndarray) -> Callable[[], Any]:
    torch.backends.cudnn.allow_tf32 = case.type != "float32"
    dtype = getattr(torch, case.dtype)
    layer = CUDNN_CELLS[case.cell](*case.shape[2:], device="cuda", dtype=dtype)
    inputs, cotangents = (
        torch.tensor(a.astype(np.float32)).to("cuda", dtype).swapaxes(0, 1).contiguous() for a in (xs, dys)
    )
    inputs.requires_grad_()

    def call() -> None:
        torch.autograd.grad(layer(inputs)[0], [inputs, *layer.parameters()], cotangents)
        torch.cuda.synchronize()

    return call


def worst_error(actual: Any, expected: Any) -> float:
    pairs = zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True)
    widened = ((np.asarray(a).astype(np.float32), np.asarray(b).astype(np.float32)) for a, b in pairs)
    return float(np.max([np.linalg.norm(a - b) / np.linalg.norm(b) for a, b in widened]))


def median_milliseconds(calls: dict[str, Callable[[], Any]]) -> dict[str, float]:
    times: dict[str, list[float]] = {name: [] for name in calls}
    for call in calls.values():
        call()
    for _, (name, call) in itertools.product(range(TURNS), calls.items()):
        end = time.perf_counter() + TURN_SECONDS
        while (start := time.perf_counter()) < end:
            call()
            times[name].append(1e3 * (time.perf_counter() - start))
    return {name: statistics.median(own) for name, own in times.items()}


def measure(case: Case, functions: dict[str, Any], with_cudnn: bool) -> dict[str, float]:
    params, xs, dys = arrays_of(case)
    ours = jax.device_put((params, xs, dys))
    calls = {}
    for name, function in functions.items():
        own = jax.device_put(random_like(function.args_info[0][0], case)) if name == "flax" else ours[0]
        calls[name] = lambda function=function, own=own: jax.block_until_ready(function(own, *ours[1:]))
    expected = functions["oracle"](*jax.tree.map(lambda a: a.astype(jnp.float32), ours))
    errors = {f"{name} error": worst_error(calls[name](), expected) for name in ("fused", "hoisted") if name in calls}
    del calls["oracle"]
    if with_cudnn and case.cell in CUDNN_CELLS:
        calls["cudnn"] = cudnn_call(case, xs, dys)
    return median_milliseconds(calls) | errors


def compile_all(cases: list[Case], contenders: list[str]) -> dict[Case, dict[str, Any]]:
    """Every JAX contender of every case. The oracle is the plain scan in full float32."""
    with concurrent.futures.ThreadPoolExecutor(os.cpu_count()) as pool:
        jobs = {}
        for case in cases:
            names = [name for name in contenders if name != "cudnn" and (name != "flax" or case.cell in FLAX_CELLS)]
            jobs[case] = {name: pool.submit(compiled, case, name) for name in names}
            jobs[case]["oracle"] = pool.submit(compiled, case._replace(type="float32"), "scan", tuned=False)
    return {case: {name: job.result() for name, job in own.items()} for case, own in jobs.items()}


def compiled_cases(arguments: argparse.Namespace) -> Iterator[tuple[Case, dict[str, Any]]]:
    """Compiles a cell's shapes together, and nothing while they are timed."""
    for cell in arguments.cells:
        for kind in arguments.types or DEFAULT_TYPES[cell]:
            yield from compile_all(
                [Case(cell, kind, shape) for shape in arguments.shapes], arguments.contenders
            ).items()


def table_row(case: Case, times: dict[str, float]) -> str:
    cells = [f"{times[name]:.2f}" if name in times else "" for name in CONTENDERS]
    cells += [f"{times[slow] / times[fast]:.1f}" if {slow, fast} <= set(times) else "" for slow, fast in RATIOS]
    cells.append(f"{times['fused error']:.0e}" if "fused" in times else "")
    return f"| {case} | {' | '.join(cells)} |"


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--cells", nargs="+", choices=CELLS, default=list(CELLS))
    parser.add_argument("--types", nargs="+", choices=TOLERANCES)
    parser.add_argument("--shapes", nargs="+", type=timing.Shape.parse, default=SHAPES, metavar="B,T,D,H")
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=list(CONTENDERS))
    parser.add_argument("--json", type=pathlib.Path, help="also write the times and errors to this file")
    return parser.parse_args()


def machine() -> str:
    """The GPU and the libraries. Ends the run if there is no GPU."""
    if jax.default_backend() != "gpu" or not torch.cuda.is_available():
        sys.exit("This benchmark needs an NVIDIA GPU that both JAX and PyTorch can use.")
    warnings.filterwarnings("ignore", "RNN module weights are not part of single contiguous chunk")
    versions = f"JAX {jax.__version__}, PyTorch {torch.__version__}, cuDNN {torch.backends.cudnn.version()}"
    return f"{jax.devices()[0].device_kind}, {versions}"


def main() -> None:
    arguments = parse_arguments()
    print(f"{machine()}. Milliseconds, forward and backward.\n")
    heads = ["cell", "type", "B, T, D, H", *CONTENDERS, *(f"{slow} / {fast}" for slow, fast in RATIOS), "error"]
    print(f"| {' | '.join(heads)} |\n{'|---' * len(heads)}|", flush=True)
    results, wrong = {}, []
    for case, functions in compiled_cases(arguments):
        results[str(case)] = times = measure(case, functions, "cudnn" in arguments.contenders)
        print(table_row(case, times), flush=True)
        errors = {name: error for name, error in times.items() if name.endswith("error")}
        wrong += [f"{case}: {name} {error:.1e}" for name, error in errors.items() if not error < TOLERANCES[case.type]]
    if arguments.json:
        arguments.json.write_text(json.dumps(results, indent=1))
    if wrong:
        sys.exit("\n".join(["These results differ from the plain scan's in float32:", *wrong]))


if __name__ == "__main__":
    main()
