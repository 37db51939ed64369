"""Times cells built with `fr.graph` beside the built-in ones, and linear cells in parallel beside their loop."""

from __future__ import annotations

import argparse
import pathlib
import runpy
from typing import Any

from timing import SHAPES, Call, Shape, jax_call, machine, normal, print_table, race, random_params

import funcrnn as fr

NERV = runpy.run_path(str(pathlib.Path(__file__).parents[1] / "tests" / "compose" / "nerv_graphs.py"))
PAIRS = {
    "gru": lambda size: (fr.gru(size, reset="before"), NERV["gru_graph"](size)),
    "lstm": lambda size: (fr.lstm(size, peephole="full"), NERV["lstm_graph"](size)),
    "min_gru": lambda size: (fr.min_gru(size), fr.min_gru(size, parallel=True)),
    "lru": lambda size: (fr.lru(size), fr.lru(size, parallel=True)),
}


def training(layer: fr.Layer, shape: Shape) -> Call:
    def outputs(params: Any, xs: Any) -> Any:
        return fr.unroll(layer, params, xs, backend="fused")[0]

    xs = normal(*shape[:3])
    return jax_call(outputs, random_params(layer.init, xs), xs, training=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cells", nargs="+", choices=list(PAIRS), default=list(PAIRS))
    parser.add_argument("--shapes", nargs="+", type=Shape.parse, default=SHAPES, metavar="B,T,D,H")
    options, rows = parser.parse_args(), []
    for name in options.cells:
        for shape in options.shapes:
            cell, other = PAIRS[name](shape.size)
            times = race({"cell": training(cell, shape), "other": training(other, shape)}, seconds=0.6)
            rows.append((name, str(shape), times["cell"], times["other"], times["other"] / times["cell"]))
    headers = ["cell", "B, T, D, H", "built in", "graph or parallel", "ratio"]
    print_table(f"Forward and backward, ms; {machine()}", headers, rows)


if __name__ == "__main__":
    main()
