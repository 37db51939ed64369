"""Training on an NVIDIA GPU, in three comparisons that each have a target.

    python benchmarks/gpu_targets.py [--only gru recurrences layers]

- gru: the kernel against cuDNN, for H up to 256, as in `gpu.py`.
- recurrences: `fr.scan` with `backend="fused"` and `"compiled"` against `lax.scan`, all in full float32, so that they
  make the same draws. The one case that has no gradient runs forward.
- layers: the chunked form of each mixing layer against its stepwise scan, with the general kernel beside them.

A ratio under its target is reported. A result that differs from the plain scan's fails the run.
"""

from __future__ import annotations

import argparse
import dataclasses
import functools
import statistics
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import gpu
import jax
import mixers
import numpy as np
import scan
import timing
from recurrences import RECURRENCES

import funcrnn as fr

LAYER_INPUT = (4, 1024, 256)


class Row(NamedTuple):
    """`error` is the worst of any contender of ours, relative to an array's norm."""

    name: str
    milliseconds: dict[str, float]
    error: float


class Comparison(NamedTuple):
    rows: Callable[[], Iterator[Row]]
    ours: str
    theirs: str
    target: float
    tolerance: float


def raced(name: str, calls: dict[str, timing.Call]) -> Row:
    expected = calls["scan"]()
    errors = [gpu.worst_error(call(), expected) for own, call in calls.items() if own != "scan"]
    return Row(name, gpu.median_milliseconds(calls), float(np.max(errors)))


def gru() -> Iterator[Row]:
    cases = [gpu.Case("gru", "tf32", shape) for shape in gpu.SHAPES if shape.size <= 256]
    for case, functions in gpu.compile_all(cases, ["fused"]).items():
        times = gpu.measure(case, functions, with_cudnn=True)
        yield Row(str(case.shape), {name: times[name] for name in ("cudnn", "fused")}, times["fused error"])


def recurrences() -> Iterator[Row]:
    scans = {"scan": jax.lax.scan, **{name: functools.partial(fr.scan, backend=name) for name in ("fused", "compiled")}}
    for name, make in RECURRENCES.items():
        with jax.default_matmul_precision("highest"):
            case = make()
            calls = {own: scan.build(function, case, case.has_gradient).call for own, function in scans.items()}
        yield raced(name, calls)


def layers() -> Iterator[Row]:
    xs = timing.normal(*LAYER_INPUT)

    def call(layer: Any, params: Any, **options: Any) -> timing.Call:
        return timing.jax_call(lambda params, xs: fr.unroll(layer, params, xs, **options)[0], params, xs, training=True)

    for name in mixers.LAYERS:
        layer = getattr(fr, name)(xs.shape[-1])
        params = jax.jit(layer.init)(jax.random.key(0), xs)
        calls = {
            "scan": call(layer, params, backend="scan", backward="autodiff"),
            "chunked": call(dataclasses.replace(layer, parallel=True), params),
            "compiled": call(layer, params, backend="compiled"),
        }
        yield raced(name, calls)


COMPARISONS = {
    "gru": Comparison(gru, "fused", "cudnn", 1.5, gpu.TOLERANCES["tf32"]),
    "recurrences": Comparison(recurrences, "fused", "scan", 10, 1e-3),
    "layers": Comparison(layers, "chunked", "scan", 5, 2e-2),
}


def report(title: str, comparison: Comparison) -> list[str]:
    """Prints a table, and returns the cases whose results are wrong."""
    rows, ours, theirs = list(comparison.rows()), comparison.ours, comparison.theirs
    ratios = [row.milliseconds[theirs] / row.milliseconds[ours] for row in rows]
    summary = f"geometric mean {statistics.geometric_mean(ratios):.2f}, worst {min(ratios):.2f}"
    timing.print_table(
        f"{title}, ms: {summary}, target {comparison.target}",
        ["Case", *rows[0].milliseconds, f"{theirs} / {ours}", "Error"],
        [[row.name, *row.milliseconds.values(), ratio, row.error] for row, ratio in zip(rows, ratios, strict=True)],
    )
    return [f"{title}, {row.name}: {row.error:.1e}" for row in rows if not row.error < comparison.tolerance]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", nargs="+", choices=COMPARISONS, default=list(COMPARISONS))
    chosen = parser.parse_args().only
    print(gpu.machine())
    if wrong := [case for title in chosen for case in report(title, COMPARISONS[title])]:
        sys.exit("\n".join(["These results differ from the plain scan's:", *wrong]))


if __name__ == "__main__":
    main()
