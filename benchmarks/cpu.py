"""funcrnn against the fastest of its peers on the CPU, in float32, on every core.

    python benchmarks/cpu.py [--tables training inference custom] [--shapes 8,100,1,650 ...] [--chart FILE.svg]

Training gives the outputs and the gradients of the parameters and the inputs. funcrnn's results are also held against
a plain scan's, and a difference fails the run.
"""

from __future__ import annotations

import argparse
import functools
import pathlib
import statistics
from typing import NamedTuple

import jax
import numpy as np
import torch
from cells import funcrnn_call, model, pytorch_loop
from chart import draw
from peers import PEERS
from timing import SHAPES, Call, Shape, jitted, machine, normal, print_table, race

PRODUCT_SIZE = 1536
TABLES = {
    "training": ("Training", ("lstm", "gru")),
    "inference": ("Inference", ("lstm", "gru")),
    "custom": ("Training, cells that no framework fuses", ("layer-norm-lstm", "peephole-lstm", "slstm", "own")),
}


class Result(NamedTuple):
    cell: str
    shape: Shape
    ours: float
    others: dict[str, float]
    share_of_limit: float

    @property
    def ratio(self) -> float:
        return min(self.others.values()) / self.ours


@functools.cache
def large_product() -> Call:
    """The fastest of PyTorch's, NumPy's and XLA's. It runs in every race, since a shared machine's speed drifts."""
    a = normal(PRODUCT_SIZE, PRODUCT_SIZE)
    tensor = torch.from_numpy(a)
    calls = {"torch": lambda: tensor @ tensor, "xla": jitted(jax.numpy.matmul, a, a), "numpy": lambda: a @ a}
    times = race(calls)
    return calls[min(times, key=times.__getitem__)]


def measure(table: str, cell: str, shape: Shape, peers: list[str]) -> Result:
    training = table != "inference"
    ours, scan = (
        funcrnn_call(cell, shape, training, **how) for how in ({}, {"backend": "scan", "backward": "autodiff"})
    )
    check(ours, scan, f"{cell} at {shape}")
    if table == "custom":
        others = {"PyTorch": pytorch_loop(cell, shape, training), "lax.scan": scan}
    else:
        others = {name: call for name in peers if (call := PEERS[name](cell, shape, training))}
    times = race({"funcrnn": ours, "product": large_product(), **others}, rounds=6, always=("funcrnn", "product"))
    limit = 2 * PRODUCT_SIZE**3 / times.pop("product")
    weights = sum(leaf.size for leaf in jax.tree.leaves(model(cell, shape)[1]) if leaf.ndim == 2)
    milliseconds, operations = times.pop("funcrnn"), 2 * weights * shape.rows * shape.steps * (3 if training else 1)
    return Result(cell, shape, milliseconds, times, operations / milliseconds / limit)


def check(ours: Call, oracle: Call, case: str) -> None:
    for got, want in zip(jax.tree.leaves(ours()), jax.tree.leaves(oracle()), strict=True):
        if not (error := np.linalg.norm(got - want) / np.linalg.norm(want)) < 1e-3:
            raise SystemExit(f"{case}: funcrnn differs from the plain scan by {error:.1e} of its norm.")


def report(title: str, results: list[Result]) -> None:
    peers, ratios = list(results[0].others), [result.ratio for result in results]
    rows = [[r.cell, r.shape, r.ours, *r.others.values(), f"{r.ratio:.2f}", f"{r.share_of_limit:.0%}"] for r in results]
    print_table(f"{title}, in milliseconds", ["Cell", "B, T, D, H", "funcrnn", *peers, "Ratio", "Of limit"], rows)
    print(f"\nGeometric mean {statistics.geometric_mean(ratios):.2f}, worst case {min(ratios):.2f}.", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tables", nargs="+", choices=TABLES, default=list(TABLES))
    parser.add_argument("--shapes", nargs="+", type=Shape.parse, default=SHAPES, metavar="B,T,D,H")
    parser.add_argument("--peers", nargs="+", choices=PEERS, default=list(PEERS))
    parser.add_argument("--chart", type=pathlib.Path, help="where to draw the ratios")
    arguments = parser.parse_args()

    print(machine())
    ratios = {}
    for table in arguments.tables:
        title, cells = TABLES[table]
        results = [measure(table, cell, shape, arguments.peers) for cell in cells for shape in arguments.shapes]
        report(title, results)
        ratios[title] = {(result.cell, str(result.shape)): result.ratio for result in results}
    if arguments.chart:
        draw(ratios, machine(), arguments.chart)


if __name__ == "__main__":
    main()
