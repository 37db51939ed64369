"""Neural Amp Modeler's `.nam` files, which keep every weight, and the first state, in one flat list."""

from __future__ import annotations

import itertools
import math
from typing import Any

import numpy as np

from funcrnn.interop.audio.values import array, count, field, sample_rate
from funcrnn.interop.errors import Refusal
from funcrnn.interop.files.source import LazyArray, check_count
from funcrnn.interop.network import parts
from funcrnn.interop.network.contents import ModelContents
from funcrnn.interop.network.layers import to_layer
from funcrnn.interop.network.recurrence import Network, recurrence


def contents(document: dict[str, Any]) -> ModelContents:
    if (architecture := field(document, "architecture", str)) != "LSTM":
        raise Refusal(f"it is a Neural Amp Modeler model of the architecture {architecture!r}; only LSTM can be read")
    config = field(document, "config", dict)
    if config.get("parametric"):
        raise Refusal("it is a parametric Neural Amp Modeler model; export a snapshot of one setting")
    size, depth = count(config, "hidden_size"), count(config, "num_layers")
    check_count(depth, "layers")
    widths = {f"lstm_{index}": size if index else count(config, "input_size") for index in range(depth)}
    shapes: dict[str, tuple[int, ...]] = {}
    for name, width in widths.items():
        own = {"weight": (4 * size, width + size), "bias": (4 * size,), "h": (size,), "c": (size,)}
        shapes |= {f"{name}.{part}": shape for part, shape in own.items()}
    outputs = count(config, "out_channels", 1)
    shapes |= {"head.weight": (outputs, size), "head.bias": (outputs,)}
    tensors = _cut(array("weights", field(document, "weights", list)), shapes)

    def networks(*_: Any) -> dict[str, Network]:
        return {name: _lstm(tensors, name, width) for name, width in widths.items()}

    def model() -> parts.Part:
        head = parts.dense(size, tensors["head.weight"]().T, tensors["head.bias"]())
        cells = {name: to_layer(network) for name, network in networks().items()}
        return parts.stacked(parts.rate_member(sample_rate(document)) | cells | {"head": head})

    return ModelContents(tensors, networks, model=model, sample_rate=sample_rate(document))


def _cut(weights: np.ndarray, shapes: dict[str, tuple[int, ...]]) -> dict[str, LazyArray]:
    *ends, total = itertools.accumulate(map(math.prod, shapes.values()))
    if weights.shape != (total,):
        raise Refusal(f"its config calls for a flat list of {total:,} weights, but it has {weights.shape}")
    pieces = zip(shapes.items(), np.split(weights, ends), strict=True)
    return {name: LazyArray(np.reshape, piece, shape) for (name, shape), piece in pieces}


def _lstm(tensors: dict[str, LazyArray], name: str, width: int) -> Network:
    matrix, b, h, c = (tensors[f"{name}.{part}"]() for part in ("weight", "bias", "h", "c"))
    return recurrence("ifgo", matrix.T[:width], matrix.T[width:], b, first_state={"h": h, "c": c})
