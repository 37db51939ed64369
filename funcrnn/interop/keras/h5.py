"""Keras 2's `.h5` files, whole models and weights alone. Attributes give the order: HDF5's own is alphabetical."""

from __future__ import annotations

import functools
from typing import Any

from funcrnn.interop.errors import Refusal
from funcrnn.interop.files import hdf5
from funcrnn.interop.files.source import LazyArray, ModelFile, parse_json, uniquely_named
from funcrnn.interop.keras import archive
from funcrnn.interop.keras import model as keras_model
from funcrnn.interop.keras.versions import KerasVersion
from funcrnn.interop.keras.whole.model import model_contents
from funcrnn.interop.keras.whole.weights import by_position
from funcrnn.interop.network.contents import ModelContents, by_layer


def read(source: ModelFile) -> ModelContents:
    tree = hdf5.read(source, source.open())
    root = "model_weights" if tree.names("model_weights", "layer_names") is not None else ""
    layer_names = tree.names(root, "layer_names")
    if layer_names is None:
        return archive.contents(tree, model=None, version="3")
    layers = {name: _weights(tree, f"{root}/{name}".lstrip("/")) for name in dict.fromkeys(layer_names)}
    version = tree.text(root, "keras_version") or tree.text("", "keras_version") or "2.0"

    def config() -> Any:
        if version.startswith(("0.", "1.")):
            raise Refusal(f"it is a Keras {version} file; load and save it with Keras 2.2, which converts its weights")
        return parse_json(tree.text("", "model_config") or "{}")

    def matched() -> keras_model.Matched:
        return _match(layers, keras_model.declared_layers(config()))

    @functools.cache
    def tops() -> dict[str, keras_model.DeclaredLayer]:
        return {top.names[0]: top for top in keras_model.members(keras_model.DeclaredLayer((), "", config()))}

    def weights_of(entry: keras_model.DeclaredLayer) -> list[LazyArray]:
        return by_position(KerasVersion.of(version), tops()[entry.names[0]], layers.get(entry.names[0], {}), entry)

    everything = layers | {"": _weights(tree, f"{root}/top_level_model_weights".lstrip("/"))}
    weights = [(layer, name.removesuffix(":0"), own[name]) for layer, own in everything.items() for name in own]
    in_layers = ((name if layer in ("", *name.split("/")) else f"{layer}/{name}", a) for layer, name, a in weights)
    tensors = uniquely_named(each[1:] for each in weights)
    stored = by_layer(uniquely_named(in_layers))
    return model_contents(tensors, KerasVersion.of(version), config, matched, weights_of, stored)


def _weights(tree: hdf5.HDF5Index, group: str) -> dict[str, LazyArray]:
    names = tree.names(group, "weight_names") or []
    if missing := [name for name in names if f"{group}/{name}" not in tree.arrays]:
        raise Refusal(f"{missing[0]!r} is listed but missing; the file is incomplete")
    return {name: tree.arrays[f"{group}/{name}"] for name in names}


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
