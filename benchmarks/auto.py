"""Whether `backend="auto"` picks the faster of native code and the scan on the CPU.

python benchmarks/auto.py [--cells lstm gru] [--shapes 1,1,8,8 ...]
"""

from __future__ import annotations

import argparse
import itertools

from cells import BUILT_IN, funcrnn_call
from timing import Shape, machine, print_table, race

GRID = [
    Shape(rows, steps, min(size, 256), size)
    for size, rows, steps in itertools.product((8, 128, 2048), (1, 32), (1, 4, 32))
]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--cells", nargs="+", choices=BUILT_IN, default=["lstm"])
    parser.add_argument("--shapes", nargs="+", type=Shape.parse, default=GRID, metavar="B,T,D,H")
    arguments = parser.parse_args()

    rows, losses = [], []
    for cell, shape in itertools.product(arguments.cells, arguments.shapes):
        rows.append([cell, shape])
        for training in (False, True):
            times = race(
                {name: funcrnn_call(cell, shape, training, backend=name) for name in ("auto", "fused", "scan")}, 0.06
            )
            losses.append(times["auto"] / min(times["fused"], times["scan"]))
            rows[-1] += [times["fused"], times["scan"], f"{losses[-1]:.2f}"]
    headers = ["Cell", "B, T, D, H", "Fused", "Scan", "Auto / best", "Training: fused", "Scan", "Auto / best"]
    print_table(f"Milliseconds, on {machine()}", headers, rows)
    print(f"\nWorst case {max(losses):.2f}.")


if __name__ == "__main__":
    main()
