"""`funcrnn export`: a saved model, ours or another framework's, in a form that runs without JAX."""

from __future__ import annotations

import argparse
import os
import pathlib
from collections.abc import Callable

import funcrnn as fr
from funcrnn.atomic import check_writable
from funcrnn.cell import Layer, Params
from funcrnn.cli import language_model
from funcrnn.cli.terminal import escaped
from funcrnn.train import checkpoint

_OUR_ONNX = b"\x12\x07funcrnn"  # the producer's name, which follows the two bytes of the IR version


def export(options: argparse.Namespace) -> int:
    print(escaped(TARGETS[options.to](*_model(options.model), options)))
    return 0


def _model(path: str) -> tuple[Layer, Params]:
    if os.path.isdir(path) or not checkpoint.is_ours(path):
        return fr.interop.load_model(path)
    saved, _, architecture = checkpoint.read_all(path)
    if architecture is None and isinstance(saved.metadata, dict) and "recipe" in saved.metadata:
        saved, recipe = language_model.load(path)
        return recipe.model(len(saved.metadata["alphabet"])), saved.result
    return fr.load_model(path)


def _to_onnx(layer: Layer, params: Params, options: argparse.Namespace) -> str:
    out = pathlib.Path(options.out or f"{pathlib.Path(options.model).resolve().stem}.onnx")
    check_writable(out)
    if out.exists() and out.stat().st_size:
        with out.open("rb") as file:
            if file.read(2 + len(_OUR_ONNX))[2:] != _OUR_ONNX:
                raise FileExistsError(
                    f"{out} is there already, and is no export of funcrnn's. Name another with --out."
                )
    graph = fr.interop.to_onnx(layer, params, out, lengths=options.lengths, state=not options.no_state).graph
    lines = [f"wrote {out}"]
    for role, values in {"input": graph.input, "output": graph.output}.items():
        for value in values:
            sizes = (size.dim_param or str(size.dim_value) for size in value.type.tensor_type.shape.dim)
            lines.append(f"{role} {value.name} ({', '.join(sizes)})")
    return "\n".join(lines)


TARGETS: dict[str, Callable[[Layer, Params, argparse.Namespace], str]] = {"onnx": _to_onnx}
"""Each writes the files, and returns what to print."""
