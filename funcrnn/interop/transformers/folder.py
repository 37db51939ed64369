"""Finds the config and the weights, whole or in shards."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection
from typing import NoReturn

from funcrnn.interop.errors import Refusal, about
from funcrnn.interop.files.source import LazyArray, ModelFile, check_count, read_json
from funcrnn.interop.network.contents import ModelContents
from funcrnn.interop.transformers import mamba

_WEIGHTS = "model.safetensors", "model.safetensors.index.json", "pytorch_model.bin", "pytorch_model.bin.index.json"

ReadArrays = Callable[[ModelFile], dict[str, LazyArray]]


def is_model(names: Collection[str]) -> bool:
    return "config.json" in names and any(name.startswith(("model-0", *_WEIGHTS)) for name in names)


def read(read_arrays: ReadArrays, source: ModelFile) -> ModelContents:
    """`source` is the config, and `read_arrays` reads one file of weights."""
    config = read_json(source.path)
    if not isinstance(config, dict):
        raise Refusal("its config.json is not a JSON object; save the model again")
    tensors: dict[str, LazyArray] = {}
    for name in _shards(source):
        path = source.beside(name)
        with about(f"its file {name!r}"):
            # Language models are larger than the usual limit. The one on how far a file may expand still holds.
            tensors |= read_arrays(source.enter_context(ModelFile(path, most_bytes=math.inf)))
    return ModelContents(tensors, _no_cells, model=lambda: mamba.language_model(config, tensors))


def _shards(source: ModelFile) -> list[str]:
    name = next((name for name in _WEIGHTS if (source.path.parent / name).exists()), _WEIGHTS[1])
    if not name.endswith(".json"):
        return [name]
    shards = sorted(set(read_json(source.beside(name))["weight_map"].values()))
    check_count(len(shards), "shards")
    return shards


def _no_cells(_: object) -> NoReturn:
    raise Refusal("it is a Transformers model; read it whole with `fr.interop.load_model`, or pass one file of weights")
