"""TensorFlow.js's `model.json`: a Keras config, and weights in shards that are joined in the manifest's order."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from funcrnn.interop.errors import Refusal
from funcrnn.interop.files.source import LazyArray, ModelFile, check_count
from funcrnn.interop.keras import model as keras_model
from funcrnn.interop.keras.versions import KerasVersion
from funcrnn.interop.keras.whole.model import model_contents
from funcrnn.interop.keras.whole.weights import by_name
from funcrnn.interop.network.contents import ModelContents

_DTYPES = {"float32": "<f4", "int32": "<i4", "bool": "?", "complex64": "<c8"}
_QUANTISED = {"uint8": "u1", "uint16": "<u2", "float16": "<f2"}


def read(source: ModelFile, model: dict[str, Any]) -> ModelContents:
    tensors: dict[str, LazyArray] = {}
    for group in model["weightsManifest"]:
        tensors |= _group(source, group)
        check_count(len(tensors), "tensors")
    # An optimiser's slots are named after their weights, as in `gru/kernel/m`.
    weights = {name: read for name, read in tensors.items() if name.rpartition("/")[0] not in tensors}
    topology = model.get("modelTopology") or {}
    config, matched = functools.partial(_config, topology), functools.partial(_match, topology, weights)
    return model_contents(tensors, KerasVersion(()), config, matched, functools.partial(by_name, weights))


def _config(topology: dict[str, Any]) -> dict[str, Any]:
    if "node" in topology:
        raise Refusal("it is a TensorFlow.js graph model, which has no layers; convert with tfjs_layers_model")
    return topology.get("model_config", topology)


def _match(topology: dict[str, Any], tensors: dict[str, LazyArray]) -> keras_model.Matched:
    declared = keras_model.declared_layers(_config(topology))
    cells = keras_model.cells_by_name(tensors)
    matched = keras_model.match_by_name(declared, cells) if declared else keras_model.without_config(cells)
    if matched is None:
        names = ["/".join(entry.names) for entry in declared]
        raise Refusal(f"its manifest does not hold one set of weights for each of the layers {names}")
    return matched


def _group(source: ModelFile, group: dict[str, Any]) -> dict[str, LazyArray]:
    check_count(len(group["paths"]), "shards")
    shards = [source.beside(name) for name in group["paths"]]
    data = functools.cache(lambda: b"".join(shard.read_bytes() for shard in shards))
    tensors, offset = {}, 0
    for weight in group["weights"]:
        tensors[str(weight["name"])] = LazyArray(_array, data, offset, weight)
        offset += source.reserve(weight["name"], weight["shape"], _stored_dtype(weight).itemsize)
    if (size := sum(shard.stat().st_size for shard in shards)) != offset:
        raise Refusal(
            f"its shards {group['paths']} hold {size:,} bytes, but the manifest declares {offset:,}; "
            "one is truncated, changed, or from another model"
        )
    return tensors


def _stored_dtype(weight: dict[str, Any]) -> np.dtype:
    known, described = (_QUANTISED, weight["quantization"]) if weight.get("quantization") else (_DTYPES, weight)
    if described["dtype"] not in known:
        raise Refusal(f"{weight['name']!r} has the type {described['dtype']!r}, not one of {list(known)}")
    return np.dtype(known[described["dtype"]])


def _array(data: Callable[[], bytes], offset: int, weight: dict[str, Any]) -> np.ndarray:
    stored = np.ndarray(weight["shape"], _stored_dtype(weight), data(), offset)
    if not (quantisation := weight.get("quantization")):
        return stored.copy()
    if stored.dtype.kind == "u":
        stored = stored * float(quantisation["scale"]) + float(quantisation["min"])
    return np.asarray(stored.round() if weight["dtype"] == "int32" else stored, _DTYPES[weight["dtype"]])
