"""This checkout beside another, such as the last release, on the cases of the other CPU benchmarks.

    python benchmarks/against.py ../release [--tables training inference ...] [--shapes 8,100,1,650 ...]

The other checkout needs its native library built in place (`make in-place GPU_PYTHON=python`). Each runs in a process
of its own, and the two take turns, since a shared machine's speed drifts. A ratio is the other's time over ours.
"""

from __future__ import annotations

import argparse
import itertools
import multiprocessing
import pathlib
import re
import statistics
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from typing import Any, NamedTuple

from tabulate import tabulate

Call = Callable[[], Any]
HEADLINE = "1,1000,40,64", "16,200,32,64", "32,100,128,256", "64,50,512,512"
NARROW = *HEADLINE, "1,100,512,512"
STOCK, CUSTOM = ("lstm", "gru"), ("layer-norm-lstm", "peephole-lstm", "slstm", "own")
MIXERS = "mamba", "mamba2", "gated_delta_net", "gla", "mlstm", "rg_lru"


class Table(NamedTuple):
    """`kind` is "plain", "padded", "bfloat16", "quantized" or "scan". A scan's steps have their own shapes."""

    kind: str
    passes: tuple[str, ...]
    models: tuple[str, ...] = ()
    shapes: tuple[str, ...] = ("",)


class Case(NamedTuple):
    kind: str
    which_pass: str
    model: str
    shape: str


FORWARD, GRADIENT, BOTH = ("forward",), ("gradient",), ("forward", "gradient")
TABLES = {
    "training": Table("plain", GRADIENT, STOCK, HEADLINE),
    "inference": Table("plain", FORWARD, STOCK, HEADLINE),
    "custom": Table("plain", GRADIENT, CUSTOM, HEADLINE),
    "one-row": Table("plain", BOTH, STOCK, ("1,100,512,512",)),
    "padding-256": Table("padded", BOTH, STOCK, ("32,100,128,256",)),
    "padding-32": Table("padded", BOTH, ("lstm",), ("64,200,16,32",)),
    "padding-mamba2": Table("padded", BOTH, ("mamba2",), ("8,256,256,256",)),
    "bfloat16-training": Table("bfloat16", GRADIENT, STOCK, NARROW),
    "bfloat16-inference": Table("bfloat16", FORWARD, STOCK, NARROW),
    "quantized": Table("quantized", FORWARD, STOCK, NARROW),
    "mixers": Table("plain", GRADIENT, MIXERS, ("4,512,256,256",)),
    "scan-forward": Table("scan", FORWARD),
    "scan-gradient": Table("scan", GRADIENT),
}


class Worker:
    """Runs in a checkout's process. It imports late, so that it finds that checkout's package and benchmarks."""

    call: Call

    @staticmethod
    def enter(checkout: pathlib.Path) -> None:
        sys.path[:0] = [str(checkout), str(checkout / "benchmarks")]
        import funcrnn

        if not pathlib.Path(funcrnn.__file__).is_relative_to(checkout):
            raise RuntimeError(f"funcrnn came from {funcrnn.__file__}, not from {checkout}. Uninstall it first.")

    @staticmethod
    def recurrences(gradient: bool) -> tuple[str, ...]:
        from recurrences import RECURRENCES

        return tuple(name for name, make in RECURRENCES.items() if not gradient or make().has_gradient)

    @classmethod
    def build(cls, case: Case) -> None:
        cls.call = _scan_call(case) if case.kind == "scan" else _layer_call(case)

    @classmethod
    def time(cls, seconds: float) -> float:
        from timing import race

        return race({"call": cls.call}, seconds, rounds=1)["call"]


def _scan_call(case: Case) -> Call:
    from recurrences import RECURRENCES
    from scan import build

    import funcrnn as fr

    return build(fr.scan, RECURRENCES[case.model](), case.which_pass == "gradient").call


def _layer_call(case: Case) -> Call:
    import jax
    import jax.numpy as jnp
    import numpy as np
    from cells import BUILT_IN, model
    from timing import Shape, jitted, normal, with_gradients

    import funcrnn as fr

    BUILT_IN.update({name: getattr(fr, name) for name in MIXERS})
    shape = Shape.parse(case.shape)
    _, params, xs = model(case.model, shape)
    arguments = [params, xs]
    if case.which_pass == "gradient":
        arguments.append(normal(shape.rows, shape.steps, shape.size))
    if case.kind == "bfloat16":
        arguments = jax.tree.map(lambda array: array.astype(jnp.bfloat16), arguments)
    if case.kind == "quantized":
        arguments[0] = fr.quantize(params)
    options = {}
    if case.kind == "padded":
        lengths = (np.arange(shape.rows) + 0.5) / shape.rows * shape.steps
        options["lengths"] = np.random.default_rng(0).permutation(lengths.round().astype(np.int32))

    def run(options: dict[str, Any], *arguments: Any) -> Any:
        function = model(case.model, shape, **options)[0]
        return (with_gradients(function) if case.which_pass == "gradient" else function)(*arguments)

    return jitted(run, options, *arguments)


def rows_of(table: Table, workers: list[ProcessPoolExecutor], pattern: str, rounds: int) -> Iterator[list[Any]]:
    """A time is the best of the rounds. The ratio is the median of theirs, each of two neighbouring times."""
    models = table.models or workers[0].submit(Worker.recurrences, table.passes == GRADIENT).result()
    for case in itertools.starmap(Case, itertools.product([table.kind], table.passes, models, table.shapes)):
        if not re.search(pattern, " ".join(case)):
            continue
        for building in [worker.submit(Worker.build, case) for worker in workers]:
            building.result()
        times = [[worker.submit(Worker.time, 0.05).result() for worker in workers] for _ in range(rounds)]
        ratio = statistics.median(theirs / ours for theirs, ours in times)
        yield [*case[1:], *map(min, zip(*times, strict=True)), ratio]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("other", type=pathlib.Path, help="the root of the other checkout")
    parser.add_argument("--tables", nargs="+", choices=TABLES, default=list(TABLES))
    parser.add_argument("--shapes", nargs="+", metavar="B,T,D,H", help="in place of each table's own")
    parser.add_argument("--cases", default="", help="a regular expression for their passes, models and shapes")
    parser.add_argument("--rounds", type=int, default=7)
    arguments = parser.parse_args()

    checkouts = arguments.other.resolve(), pathlib.Path(__file__).resolve().parents[1]
    context = multiprocessing.get_context("spawn")
    workers = [ProcessPoolExecutor(1, context, Worker.enter, (checkout,)) for checkout in checkouts]
    for name in arguments.tables:
        table = TABLES[name]
        if arguments.shapes and table.kind != "scan":
            table = table._replace(shapes=arguments.shapes)
        if rows := list(rows_of(table, workers, arguments.cases, arguments.rounds)):
            ratios = [row[-1] for row in rows]
            print(f"\n{name}: geometric mean {statistics.geometric_mean(ratios):.2f}, worst {min(ratios):.2f}\n")
            headers = "Pass", "Model", "B, T, D, H", "Other, ms", "Ours, ms", "Ratio"
            print(tabulate(rows, headers, "github", floatfmt=".3g"), flush=True)


if __name__ == "__main__":
    main()
