"""Other libraries' loops under `fr.accelerate`, beside the same calls without it: time, memory and the first call."""

from __future__ import annotations

import argparse
import os
import pathlib
import re
import statistics
import tempfile
import time
from collections.abc import Callable
from typing import Any

import jax
from chart import draw_cases
from library_cases import WORK, Work
from timing import machine, print_table, race

import funcrnn as fr

# With this, XLA compiles a whole loop as one function, as it does by itself from JAX 0.12.
WHOLE_LOOPS = "--xla_backend_extra_options=xla_cpu_small_while_loop_byte_threshold=1000000000"
HEADERS = ["Case", "JAX, ms", "Ours, ms", "Ratio", "JAX, MB", "Ours, MB", "JAX's first call, s", "Ours, s"]


def measure(work: Work, derive: Callable[[Any], Any]) -> list[float]:
    arguments, calls, megabytes, seconds = jax.device_put(work.arguments), {}, [], []
    for name, function in (("plain", work.run), ("ours", fr.accelerate(work.run))):
        jax.clear_caches()
        start = time.perf_counter()
        compiled = jax.jit(derive(function)).lower(*arguments).compile()
        seconds.append(time.perf_counter() - start)
        megabytes.append(compiled.memory_analysis().temp_size_in_bytes / 1e6)
        calls[name] = lambda compiled=compiled: jax.block_until_ready(compiled(*arguments))
    ms = race(calls)
    return [ms["plain"], ms["ours"], ms["plain"] / ms["ours"], *megabytes, *seconds]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="?", default="", help="a regular expression for their names")
    parser.add_argument("--chart", type=pathlib.Path, help="where to draw the ratios")
    arguments = parser.parse_args()
    if jax.__version_info__ < (0, 12):
        os.environ["XLA_FLAGS"] = f"{WHOLE_LOOPS} {os.environ.get('XLA_FLAGS', '')}"
    print(machine())
    cases = {name: make() for name, make in WORK.items() if re.search(arguments.cases, name, re.IGNORECASE)}
    with_gradient = {name: work for name, work in cases.items() if work.has_gradient}
    tables = {}
    for title, derive, chosen in (("Forward", lambda f: f, cases), ("Gradient", jax.value_and_grad, with_gradient)):
        with tempfile.TemporaryDirectory() as os.environ["FUNCRNN_CACHE_DIR"]:
            rows = [[name, *measure(work, derive)] for name, work in chosen.items()]
        tables[title] = {row[0]: row[3] for row in rows}
        if ratios := list(tables[title].values()):
            mean, median = statistics.geometric_mean(ratios), statistics.median(ratios)
            print_table(
                f"{title}: geometric mean {mean:.2f}, median {median:.2f}, worst {min(ratios):.2f}", HEADERS, rows
            )
    if arguments.chart:
        draw_cases(tables, f"Times as fast with fr.accelerate, on {machine()}", arguments.chart)


if __name__ == "__main__":
    main()
