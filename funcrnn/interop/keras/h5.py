"""Keras 2's `.h5` files, whole models and weights alone. Attributes give the order: HDF5's own is alphabetical."""

from __future__ import annotations

from funcrnn.interop.errors import Refusal
from funcrnn.interop.files import hdf5
from funcrnn.interop.files.source import LazyArray, ModelFile, parse_json, unused_name
from funcrnn.interop.keras import archive
from funcrnn.interop.keras import model as keras_model
from funcrnn.interop.keras.versions import KerasVersion
from funcrnn.interop.network.contents import Choices, ModelContents
from funcrnn.interop.network.recurrence import Network


def read(source: ModelFile) -> ModelContents:
    tree = hdf5.read(source, source.open())
    root = "model_weights" if tree.names("model_weights", "layer_names") is not None else ""
    layer_names = tree.names(root, "layer_names")
    if layer_names is None:
        return archive.contents(tree, model=None, version="3")
    layers = {name: _weights(tree, f"{root}/{name}".lstrip("/")) for name in dict.fromkeys(layer_names)}
    version = tree.text(root, "keras_version") or tree.text("", "keras_version") or "2.0"

    def networks(choices: Choices) -> dict[str, Network]:
        config = tree.text("", "model_config")
        declared = keras_model.declared_layers(parse_json(config)) if config else []
        return keras_model.networks(_match(layers, declared), KerasVersion.of(version), choices)

    top_level = _weights(tree, f"{root}/top_level_model_weights".lstrip("/"))
    return ModelContents(_tensors([*layers.values(), top_level]), networks)


def _weights(tree: hdf5.HDF5Index, group: str) -> dict[str, LazyArray]:
    names = tree.names(group, "weight_names") or []
    if missing := [name for name in names if f"{group}/{name}" not in tree.arrays]:
        raise Refusal(f"{missing[0]!r} is listed but missing; the file is incomplete")
    return {name: tree.arrays[f"{group}/{name}"] for name in names}


def _tensors(layers: list[dict[str, LazyArray]]) -> dict[str, LazyArray]:
    tensors: dict[str, LazyArray] = {}
    for weights in layers:
        for name, read_array in weights.items():
            tensors[unused_name(name.removesuffix(":0"), tensors)] = read_array
    return tensors


def _match(layers: dict[str, dict[str, LazyArray]], declared: list[keras_model.DeclaredLayer]) -> keras_model.Matched:
    inside: dict[str, list[keras_model.DeclaredLayer]] = {name: [] for name in layers}
    for entry in declared:
        inside.setdefault(entry.names[0], []).append(entry)
    matched: keras_model.Matched = []
    for name, own in inside.items():
        cells = keras_model.cells_by_name(layers.get(name, {}))
        if own:
            matched += keras_model.match_by_name(own, cells) or keras_model.match_by_position(own, cells)
        else:
            matched += keras_model.without_config(cells, outer=name)
    return matched
