"""`funcrnn export`: a saved model, ours or another framework's, in a form that runs without JAX."""

from __future__ import annotations

import argparse
import os
import pathlib
import re
from collections.abc import Callable

import jax

import funcrnn as fr
from funcrnn.atomic import check_writable
from funcrnn.cell import Layer, Params
from funcrnn.cli import language_model
from funcrnn.cli.terminal import escaped
from funcrnn.interop.network.example import signature_of
from funcrnn.storage import checkpoint

_OUR_ONNX = b"\x12\x07funcrnn"  # the producer's name, which follows the two bytes of the IR version


def export(options: argparse.Namespace) -> int:
    print(escaped(TARGETS[options.to](*_model(options.model), options)))
    return 0


def _model(path: str) -> tuple[Layer, Params]:
    if os.path.isdir(path) or not checkpoint.is_ours(path):
        return fr.interop.load_model(path)
    saved, _, architecture = checkpoint.read(path)
    if architecture is None and isinstance(saved.metadata, dict) and "recipe" in saved.metadata:
        saved, recipe = language_model.load(path)
        return recipe.model(len(saved.metadata["alphabet"])), saved.result
    return fr.load_model(path)


def _to_c(layer: Layer, params: Params, options: argparse.Namespace) -> str:
    if options.lengths or options.no_state:
        raise ValueError("--lengths and --no-state are for ONNX. In C, pass the number of steps, and reset the state.")
    if options.scan:
        raise ValueError("--scan is for ONNX. Leave it out.")
    signature = signature_of(layer, params)
    if any(None in x.shape for x in jax.tree.leaves(signature.inputs)):
        raise ValueError("The parameters leave the input's shape open. Call `fr.interop.to_c` with an example.")
    stem = "_".join(re.findall("[A-Za-z0-9]+", pathlib.Path(options.model).resolve().stem))[:58]
    name = options.name or (stem if stem[:1].isalpha() else f"model_{stem}".rstrip("_"))
    header, source = fr.interop.to_c(layer, params, signature.example(), options.out or ".", name=name)
    facts = header.read_text("ascii").split("\n *\n")[1]
    return f"wrote {header} and {source}\n" + re.sub(r"(?m)^ \* ", "", facts)


def _to_onnx(layer: Layer, params: Params, options: argparse.Namespace) -> str:
    if options.name:
        raise ValueError("--name is for C. Name an ONNX file with --out.")
    out = pathlib.Path(options.out or f"{pathlib.Path(options.model).resolve().stem}.onnx")
    check_writable(out)
    if out.exists() and out.stat().st_size:
        with out.open("rb") as file:
            if file.read(2 + len(_OUR_ONNX))[2:] != _OUR_ONNX:
                raise FileExistsError(
                    f"{out} is there already, and is no export of funcrnn's. Name another with --out."
                )
    choices = {"lengths": options.lengths, "state": not options.no_state, "scan": options.scan}
    graph = fr.interop.to_onnx(layer, params, out, **choices).graph
    lines = [f"wrote {out}"]
    for role, values in {"input": graph.input, "output": graph.output}.items():
        for value in values:
            sizes = (size.dim_param or str(size.dim_value) for size in value.type.tensor_type.shape.dim)
            lines.append(f"{role} {value.name} ({', '.join(sizes)})")
    return "\n".join(lines)


TARGETS: dict[str, Callable[[Layer, Params, argparse.Namespace], str]] = {"c": _to_c, "onnx": _to_onnx}
"""Each writes the files, and returns what to print."""
