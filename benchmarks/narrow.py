"""funcrnn in bfloat16 against PyTorch's, and `fr.quantize` against onnxruntime's dynamic quantisation, on the CPU.

    python benchmarks/narrow.py [--tables training inference quantized] [--shapes 8,100,1,650 ...]

In the last table both run the same model on the same inputs. An error is the norm of the difference from the float32
outputs, as a share of theirs. onnxruntime quantises no GRU, so its GRU stays in float32.
"""

from __future__ import annotations

import argparse
import logging
import pathlib
import statistics
import tempfile
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from cells import model
from peers import onnx_model, onnx_session
from timing import SHAPES, Call, Shape, jitted, machine, normal, print_table, race, with_gradients

import funcrnn as fr
from funcrnn.engine.runtime.cores import cores

TABLES = ("training", "inference", "quantized")


def ours(cell: str, shape: Shape, training: bool, dtype: Any) -> Call:
    function, *arguments = model(cell, shape)
    if training:
        function, arguments = with_gradients(function), [*arguments, normal(*shape[:2], shape.size)]
    return jitted(function, *jax.tree.map(lambda a: a.astype(dtype), arguments))


def pytorch(cell: str, shape: Shape, training: bool) -> Call:
    import torch

    torch.set_num_threads(cores())
    module = getattr(torch.nn, cell.upper())(shape.features, shape.size).bfloat16()
    xs, d_outputs = (torch.from_numpy(normal(shape.steps, shape.rows, width)).bfloat16() for width in shape[2:])
    if training:
        inputs = [xs.requires_grad_(), *module.parameters()]
        return lambda: torch.autograd.grad(module(xs)[0], inputs, d_outputs)
    return torch.inference_mode()(lambda: module(xs)[0])


def bfloat16_row(cell: str, shape: Shape, training: bool) -> list[Any]:
    wide, narrow = (ours(cell, shape, training, dtype) for dtype in (jnp.float32, jnp.bfloat16))
    if not (worst := max(jax.tree.leaves(jax.tree.map(error, narrow(), wide())))) < 0.02:
        raise SystemExit(f"{cell} at {shape}: bfloat16 differs from float32 by {worst:.1e} of its norm.")
    times = race({"float32": wide, "bfloat16": narrow, "PyTorch": pytorch(cell, shape, training)}, 0.2, 4)
    return [cell, shape, *times.values(), times["PyTorch"] / times["bfloat16"]]


def quantized_row(cell: str, shape: Shape) -> list[Any]:
    from onnxruntime.quantization import QuantType, quantize_dynamic

    function, params, xs = model(cell, shape)
    gates = (0, 3, 1, 2) if cell == "lstm" else (1, 0, 2)

    def reordered(array: np.ndarray) -> np.ndarray:
        blocks = np.split(array, len(gates), -1)
        return np.concatenate([blocks[gate] for gate in gates], -1).T[None]

    biases = [params["b"], np.zeros_like(params["b"])]
    if cell == "gru":
        biases[1][-shape.size :] = params["b_hn"]
    weights = reordered(params["w"]), reordered(params["u"]), np.concatenate(list(map(reordered, biases)), 1)
    graph, feed = onnx_model(cell, shape, weights)
    feed = {name: np.zeros_like(array) for name, array in feed.items()} | {"x": xs.swapaxes(0, 1).copy()}
    with tempfile.TemporaryDirectory() as folder:
        path = pathlib.Path(folder, "model.onnx")
        quantize_dynamic(graph, path, per_channel=True, weight_type=QuantType.QInt8)
        session = onnx_session(path.read_bytes())
    calls = {
        "float32": jitted(function, params, xs),
        "ours": jitted(function, fr.quantize(params), xs),
        "theirs": lambda: session.run(None, feed)[0][:, 0].swapaxes(0, 1),
    }
    errors = [f"{error(calls[name](), calls['float32']()):.2%}" for name in ("ours", "theirs")]
    times = race(calls, 0.2, 4)
    return [cell, shape, *times.values(), *errors, times["theirs"] / times["ours"]]


def error(got: Any, want: Any) -> float:
    return float(np.linalg.norm(np.float32(got) - want) / np.linalg.norm(want))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tables", nargs="+", choices=TABLES, default=list(TABLES))
    parser.add_argument("--cells", nargs="+", choices=("lstm", "gru"), default=["lstm", "gru"])
    parser.add_argument("--shapes", nargs="+", type=Shape.parse, metavar="B,T,D,H")
    arguments = parser.parse_args()
    shapes = arguments.shapes or [*SHAPES[:2], Shape(1, 100, 512, 512), *SHAPES[2:]]
    logging.disable(logging.WARNING)  # onnxruntime advises steps that do nothing for a single node

    print(machine())
    for table in arguments.tables:
        cases = [(cell, shape) for cell in arguments.cells for shape in shapes]
        if table == "quantized":
            columns = ["float32", "8 bits", "onnxruntime", "Our error", "Its error"]
            rows = [quantized_row(*case) for case in cases]
        else:
            columns, rows = ["float32", "bfloat16", "PyTorch"], [bfloat16_row(*c, table == "training") for c in cases]
        print_table(f"{table.capitalize()}, in milliseconds", ["Cell", "B, T, D, H", *columns, "Ratio"], rows)
        for cell in arguments.cells:
            print(f"Geometric mean, {cell}: {statistics.geometric_mean(r[-1] for r in rows if r[0] == cell):.2f}")


if __name__ == "__main__":
    main()
