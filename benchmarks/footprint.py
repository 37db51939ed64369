"""Peak memory in training beside PyTorch's, and the time to the first result beside Flax's. Linux only.

    python benchmarks/footprint.py

Each figure comes from a fresh process that has run the same model at a tiny size, so that libraries are loaded and
threads started. The cache of compiled code starts empty. Memory is the growth of the resident set over three calls,
from after the first compilation.
"""

from __future__ import annotations

import concurrent.futures
import ctypes
import functools
import multiprocessing
import os
import pathlib
import re
import tempfile
import time

from cells import funcrnn_call
from peers import flax, pytorch
from timing import SHAPES, Shape, machine, print_table

CONTENDERS = {"funcrnn": funcrnn_call, "PyTorch": pytorch, "Flax": flax}


def resident_megabytes(field: str) -> float:
    return int(re.findall(rf"{field}:\s*(\d+)", pathlib.Path("/proc/self/status").read_text())[0]) / 1e3


def measure(name: str, cell: str) -> list[tuple[float, float]]:
    """For each shape, the seconds to the first result and the peak megabytes."""
    CONTENDERS[name](cell, Shape(2, 3, 4, 5), True)()
    figures = []
    for shape in SHAPES:
        call, start = CONTENDERS[name](cell, shape, True), time.perf_counter()
        call()
        seconds = time.perf_counter() - start
        time.sleep(0.05)  # XLA frees its buffers just after the results are ready.
        ctypes.CDLL(None).malloc_trim(0)
        pathlib.Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
        before = resident_megabytes("VmRSS")
        for _ in range(3):
            call()
        figures.append((seconds, resident_megabytes("VmHWM") - before))
    return figures


def main() -> None:
    rows, spawn = [], multiprocessing.get_context("spawn")
    with (
        tempfile.TemporaryDirectory() as os.environ["FUNCRNN_CACHE_DIR"],
        concurrent.futures.ProcessPoolExecutor(1, spawn, max_tasks_per_child=1) as pool,
    ):
        for cell in ("lstm", "gru"):
            figures = pool.map(functools.partial(measure, cell=cell), CONTENDERS)
            for shape, ours, torch, linen in zip(SHAPES, *figures, strict=True):
                rows.append([cell, shape, ours[1], torch[1], ours[0], linen[0]])
    headers = ["Cell", "B, T, D, H", "funcrnn, MB", "PyTorch, MB", "funcrnn, first result, s", "Flax, first result, s"]
    print_table(f"Training, on {machine()}", headers, rows)


if __name__ == "__main__":
    main()
