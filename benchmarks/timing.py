"""How every CPU benchmark takes its times and prints them."""

from __future__ import annotations

import math
import pathlib
import platform
import statistics
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from tabulate import tabulate

from funcrnn.engine.runtime import kernels
from funcrnn.engine.runtime.cores import cores

Call = Callable[[], Any]


class Shape(NamedTuple):
    """B, T, D and H."""

    rows: int
    steps: int
    features: int
    size: int

    def __str__(self) -> str:
        return ", ".join(map(str, self))

    @classmethod
    def parse(cls, text: str) -> Shape:
        return cls(*map(int, text.split(",")))


SHAPES = (Shape(1, 1000, 40, 64), Shape(16, 200, 32, 64), Shape(32, 100, 128, 256), Shape(64, 50, 512, 512))


def race(
    calls: Mapping[str, Call], seconds: float = 0.3, rounds: int = 3, always: Sequence[str] = ()
) -> dict[str, float]:
    """The median milliseconds of each call, in the best of some rounds in which the contenders take turns.

    If some are to run `always`, the others stop after two rounds if they take twice as long as their own fastest.
    """
    for call in calls.values():
        call()
    times = dict.fromkeys(calls, math.inf)
    for done in range(rounds):
        bar = 2 * min(ms for name, ms in times.items() if name not in always) if always and done >= 2 else math.inf
        for name in [name for name, ms in times.items() if ms <= bar or name in always]:
            times[name] = min(times[name], _median(calls[name], seconds / rounds))
    return times


def _wait_until_idle() -> None:
    """The threads of the contender before may spin for a good while after its last call."""
    for _ in range(100):
        used = time.process_time()
        time.sleep(0.012)
        if time.process_time() - used < 0.001:
            return


def _median(call: Call, seconds: float) -> float:
    _wait_until_idle()
    times: list[float] = []
    while sum(times) < seconds or (len(times) < 3 and sum(times) < 0.1):
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return 1e3 * statistics.median(times)


def jitted(function: Callable[..., Any], *arguments: Any) -> Call:
    compiled, arguments = jax.jit(function), jax.device_put(arguments)
    return lambda: jax.block_until_ready(compiled(*arguments))


def jax_call(function: Callable[[Any, Any], Any], params: Any, xs: Any, training: bool) -> Call:
    """`function(params, xs)`, and in training the gradients of both from a random gradient of its result."""
    if not training:
        return jitted(function, params, xs)
    return jitted(with_gradients(function), params, xs, normal(*jax.eval_shape(function, params, xs).shape))


def with_gradients(function: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    def both(params: Any, xs: Any, d_outputs: Any) -> Any:
        outputs, pull_back = jax.vjp(function, params, xs)
        return outputs, pull_back(d_outputs)

    return both


def normal(*shape: int) -> np.ndarray:
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def random_params(init: Callable[..., Any], *arguments: Any) -> Any:
    """Parameters of the usual scale, without the time that it takes to compile initialisers."""
    shapes = jax.eval_shape(init, jax.random.key(0), *arguments)
    return jax.tree.map(lambda leaf: normal(*leaf.shape) / max(leaf.shape) ** 0.5, shapes)


def machine() -> str:
    described = pathlib.Path("/proc/cpuinfo").read_text() if platform.system() == "Linux" else ""
    names = [line.partition(":")[2].strip() for line in described.splitlines() if line.startswith("model name")]
    vectors = kernels.chosen().name
    return f"{names[0] if names else platform.machine()}, {cores()} cores, {vectors}, JAX {jax.__version__}"


def print_table(title: str, headers: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    cells = [
        [f"{cell:.3g}" if isinstance(cell, float) and cell < 1000 else _plain(cell) for cell in row] for row in rows
    ]
    print(f"\n{title}\n\n{tabulate(cells, headers, 'github', disable_numparse=True)}", flush=True)


def _plain(cell: Any) -> str:
    return "" if cell is None else f"{cell:.0f}" if isinstance(cell, float) else str(cell)
