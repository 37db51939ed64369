"""One long series on `fr.scan`, beside `lax.scan` and loops written by hand in Numba and SciPy.

The gradient is that of the sum of the squared outputs, for the parameters. "In order" is `fr.scan` with running in
parallel in time turned off. Under JAX 0.10, give `lax.scan` its best with
XLA_FLAGS=--xla_backend_extra_options=xla_cpu_small_while_loop_byte_threshold=1000000000.
"""

from __future__ import annotations

import argparse
import functools
import re
import statistics
from collections.abc import Callable, Mapping
from typing import Any
from unittest import mock

import jax
import numpy as np
from series import FILTERS, STUBBORN, Series, normal
from timing import Call, jitted, machine, print_table, race

import funcrnn as fr
from funcrnn.engine.targets.time import plan

OURS, IN_ORDER = "fr.scan", "in order"
AUDIO_RATE = 48_000
Function = Callable[..., Any]


def with_gradient(function: Function, gradient: bool) -> Function:
    return jax.grad(lambda *arguments: (function(*arguments) ** 2).sum()) if gradient else function


def both_ways(function: Function, *arguments: Any) -> dict[str, Call]:
    """The function as it is, and compiled with no loop in parallel in time."""
    with mock.patch.object(plan, "FEWEST_STEPS", 2**62):
        in_order = jitted(lambda *own: function(*own), *arguments)
        in_order()
    return {OURS: jitted(function, *arguments), IN_ORDER: in_order}


def outputs_on(scan: Function, series: Series, **options: Any) -> Function:
    return lambda params, start, xs: scan(functools.partial(series.step, params), start, xs, **options)[1]


def contenders(series: Series, gradient: bool) -> dict[str, Call]:
    arguments = series.params, series.start, series.xs
    calls = both_ways(with_gradient(outputs_on(fr.scan, series), gradient), *arguments)
    for unroll in series.unrolls:
        function = with_gradient(outputs_on(jax.lax.scan, series, unroll=unroll), gradient)
        calls["lax.scan" + f", unroll={unroll}" * (unroll > 1)] = jitted(function, *arguments)
    if not gradient:
        calls |= {name: functools.partial(run, *arguments) for name, run in series.by_hand.items()}
    return calls


def check(calls: Mapping[str, Call]) -> None:
    results = {name: np.concatenate(jax.tree.leaves(call()), axis=None) for name, call in calls.items()}
    expected = results[IN_ORDER]
    for name, result in results.items():
        np.testing.assert_allclose(result, expected, atol=2e-3 * np.nanmax(np.abs(expected)), err_msg=name)


def filters(pattern: str, dtype: type, gradient: bool) -> None:
    rows, ratios = [], []
    for name in filter(re.compile(pattern).search, FILTERS):
        series = FILTERS[name](dtype)
        check(calls := contenders(series, gradient))
        times = race(calls)
        peer = min(times.keys() - {OURS, IN_ORDER}, key=times.__getitem__)
        ratio = times[peer] / times[OURS]
        rows.append([name, times[OURS], times[IN_ORDER], peer, times[peer], ratio])
        if not (gradient and name.startswith("Kalman")):  # there `lax.scan` is too weak a peer to count
            ratios.append(ratio)
    rows.append(["Geometric mean", None, None, None, None, statistics.geometric_mean(ratios) if ratios else None])
    title = f"{'Gradient' if gradient else 'Forward'}, {np.dtype(dtype)}, in ms"
    print_table(title, ["Series", OURS, IN_ORDER, "Fastest peer", "Its time", "Ratio"], rows)


def stubborn(pattern: str) -> None:
    rows = []
    for name in filter(re.compile(pattern).search, STUBBORN):
        series, ratios = STUBBORN[name](np.float32), []
        for gradient in (False, True):
            function = with_gradient(outputs_on(fr.scan, series), gradient)
            times = race(both_ways(function, series.params, series.start, series.xs), rounds=5)
            ratios.append(times[OURS] / times[IN_ORDER])
        rows.append([name, *ratios])
    print_table("Loops that do not forget: the time over that in order", ["Series", "Forward", "Gradient"], rows)


def cells(pattern: str, seconds: float) -> None:
    audio, rows = 0.3 * normal(np.float32, 1, int(seconds * AUDIO_RATE), 1), []
    for cell in (fr.gru(8), fr.gru(16), fr.lstm(8), fr.lstm(16)):
        if not re.search(pattern, repr(cell)):
            continue
        params, row = cell.init(jax.random.key(0), audio[:, :1]), [repr(cell)]
        for gradient in (False, True):
            function = with_gradient(lambda params, xs, cell=cell: fr.unroll(cell, params, xs)[0], gradient)
            check(calls := both_ways(function, params, audio))
            times = race(calls, rounds=2)
            row += [times[OURS], times[IN_ORDER] / times[OURS]]
        rows.append(row)
    headers = ["Cell", "Forward, ms", "Gain", "Gradient, ms", "Gain"]
    print_table(f"{seconds:g} s of audio, and the gain over running in order", headers, rows)


def main() -> None:
    tables = ["float32", "float64", "stubborn", "cells"]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("pattern", nargs="?", default="", help="a regular expression for the rows' names")
    parser.add_argument("--tables", nargs="+", choices=tables, default=tables)
    parser.add_argument("--seconds", type=float, default=60, help="of audio, for the cells")
    arguments = parser.parse_args()
    print(machine())
    for dtype in (np.float32, np.float64):
        for gradient in (False, True) if dtype.__name__ in arguments.tables else ():
            with jax.enable_x64(dtype is np.float64):
                filters(arguments.pattern, dtype, gradient)
    if "stubborn" in arguments.tables:
        stubborn(arguments.pattern)
    if "cells" in arguments.tables:
        cells(arguments.pattern, arguments.seconds)


if __name__ == "__main__":
    main()
