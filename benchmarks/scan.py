"""`fr.scan` beside `jax.lax.scan` on two sets of steps: time, memory, and the first call.

The gradient is that of the sum of the squared outputs, for the parameters.
"""

from __future__ import annotations

import argparse
import contextlib
import functools
import os
import pathlib
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
from chart import draw_cases
from recurrences import RECURRENCES, Recurrence
from recurrences_wide import WIDE
from timing import machine, print_table, race

import funcrnn as fr

SETS = {"recurrences": RECURRENCES, "wide": WIDE}


class Built(NamedTuple):
    call: Callable[[], Any]
    seconds: float
    megabytes: float


def build(scan: Callable[..., Any], case: Recurrence, gradient: bool) -> Built:
    def outputs(params: Any, init: Any, xs: Any) -> jax.Array:
        def one(params: Any) -> jax.Array:
            return scan(functools.partial(case.step, params), init, xs)[1]

        return jax.vmap(one)(params) if case.is_ensemble else one(params)

    function = jax.grad(lambda *arguments: (outputs(*arguments) ** 2).sum()) if gradient else outputs
    arguments, start = (case.params, case.init, case.xs), time.perf_counter()
    compiled = jax.jit(function).lower(*arguments).compile()
    seconds, memory = time.perf_counter() - start, compiled.memory_analysis()
    return Built(lambda: jax.block_until_ready(compiled(*arguments)), seconds, memory.temp_size_in_bytes / 1e6)


def contenders(case: Recurrence, gradient: bool) -> tuple[Built, Built, Built]:
    """`lax.scan`, and `fr.scan` with an empty cache of compiled code and then with a full one."""
    with tempfile.TemporaryDirectory() as os.environ["FUNCRNN_CACHE_DIR"]:
        theirs, cold, warm = (build(scan, case, gradient) for scan in (jax.lax.scan, fr.scan, fr.scan))
    for ours, expected in zip(jax.tree.leaves(warm.call()), jax.tree.leaves(theirs.call()), strict=True):
        np.testing.assert_allclose(ours, expected, atol=1e-3 * np.abs(expected).max())
    return theirs, cold, warm


@contextlib.contextmanager
def busy_processes(count: int) -> Iterator[None]:
    processes = [subprocess.Popen([sys.executable, "-c", "while True: pass"]) for _ in range(count)]
    try:
        yield
    finally:
        for process in processes:
            process.kill()
            process.wait()


def report(title: str, built: dict[str, tuple[Built, Built, Built]]) -> dict[str, float]:
    """Prints a table, and returns each case's ratio."""
    rows = []
    for name, (theirs, cold, warm) in built.items():
        ms = race({"lax": theirs.call, "ours": warm.call})
        later = (f"{own.seconds - theirs.seconds:+.1f}" for own in (cold, warm))
        rows.append([name, ms["lax"], ms["ours"], ms["lax"] / ms["ours"], theirs.megabytes, warm.megabytes, *later])
    ratios = [row[3] for row in rows]
    headers = [
        "Case",
        "lax.scan, ms",
        "fr.scan, ms",
        "Ratio",
        "lax.scan, MB",
        "fr.scan, MB",
        "First call, s",
        "Cached, s",
    ]
    mean, median = statistics.geometric_mean(ratios), statistics.median(ratios)
    print_table(f"{title}: geometric mean {mean:.2f}, median {median:.2f}, worst {min(ratios):.2f}", headers, rows)
    return dict(zip(built, ratios, strict=True))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="?", default="", help="a regular expression for their names")
    parser.add_argument("--set", choices=SETS, default="recurrences", help="the steps of which file")
    parser.add_argument("--float64", action="store_true")
    parser.add_argument("--busy", type=int, default=0, help="also time them beside this many processes that spin")
    parser.add_argument("--chart", type=pathlib.Path, help="where to draw the ratios")
    arguments = parser.parse_args()
    jax.config.update("jax_enable_x64", arguments.float64)
    print(machine())
    makers = SETS[arguments.set]
    cases = {name: make() for name, make in makers.items() if re.search(arguments.cases, name, re.IGNORECASE)}
    ratios = {}
    for title, gradient in (("Forward", False), ("Gradient", True)):
        built = {name: contenders(case, gradient) for name, case in cases.items() if case.has_gradient or not gradient}
        if built:
            ratios[title] = report(title, built)
        if built and arguments.busy:
            with busy_processes(arguments.busy):
                report(f"{title}, on a busy machine", built)
    if arguments.chart:
        draw_cases(ratios, f"Times as fast as lax.scan, on {machine()}", arguments.chart)


if __name__ == "__main__":
    main()
