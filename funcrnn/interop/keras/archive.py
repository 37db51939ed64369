"""`.keras` and `.weights.h5` files. Weights sit under `layers/<class and counter>/cell/vars`, by number."""

from __future__ import annotations

import io
import re
from collections import Counter, defaultdict
from typing import Any

from funcrnn.interop.errors import Refusal
from funcrnn.interop.files import hdf5
from funcrnn.interop.files.source import LazyArray, ModelFile, parse_json, read_json, uniquely_named
from funcrnn.interop.keras import layout
from funcrnn.interop.keras import model as keras_model
from funcrnn.interop.keras.layout import LayerConfig
from funcrnn.interop.keras.model import Matched, StoredCell
from funcrnn.interop.keras.versions import KerasVersion
from funcrnn.interop.keras.whole.model import model_contents
from funcrnn.interop.network.contents import ModelContents

WEIGHTS = "model.weights.h5"

_OLD_LAYERS = "_layer_checkpoint_dependencies"
_COUNTED = re.compile(r"(.+?)(?:_(\d{1,6}))?")
_VARIABLE = re.compile(r"(.*/)?vars/(\d{1,6})", re.DOTALL)
_CELL_NAME = re.compile(r"cell|\w*(lstm|gru|rnn)_cell(_\d+)?")
_INSIDE_LAYER = re.compile(r"(?<![^/])((forward|backward)_layer/)?(cell/(cells/[^/]+/)?)?$")
_VARIABLE_NAMES = {
    r"dense|conv\dd(_transpose)?": ["kernel", "bias"],
    "embedding": ["embeddings"],
    "((lstm|gru|simple_rnn)_)?cell": ["kernel", "recurrent_kernel", "bias"],
}

Directions = dict[str | None, dict[str, StoredCell]]


def read_zip(source: ModelFile) -> ModelContents:
    archive = source.archive()
    members = archive.namelist()
    folder = min((name for name in members if _last(name) == WEIGHTS), key=len).removesuffix(WEIGHTS)
    model, metadata = (
        parse_json(source.unzip(archive, name)) if name in members else {}
        for name in (folder + "config.json", folder + "metadata.json")
    )
    tree = hdf5.read(source, io.BytesIO(source.unzip(archive, folder + WEIGHTS)))
    return contents(tree, model, metadata.get("keras_version", "3"))


def read_folder(source: ModelFile) -> ModelContents:
    """A model saved with `zipped=False`, from its `config.json`."""
    version = read_json(source.beside("metadata.json")).get("keras_version", "3")
    tree = hdf5.read(source, source.enter_context(source.beside(WEIGHTS).open("rb")))
    return contents(tree, read_json(source.path), version)


def contents(tree: hdf5.HDF5Index, model: LayerConfig | None, version: str) -> ModelContents:
    groups: dict[str, list[str]] = defaultdict(list)
    modern = _modern_groups(tree)
    for name in sorted(tree.arrays, key=_in_natural_order):
        if (match := _VARIABLE.fullmatch(name)) and not name.startswith(("optimizer/", "metrics/")):
            groups[modern.get(match[1], match[1] or "")].append(name)

    def own(entry: keras_model.DeclaredLayer) -> list[LazyArray]:
        """A layer that several models share is stored once."""
        shared = (group for group in groups if tree.text(group + "vars", "name") == entry.names[-1])
        return [tree.arrays[name] for name in groups.get(entry.group) or groups.get(next(shared, None) or "/", [])]

    tensors = _tensors(tree, groups, model) if groups else tree.arrays
    return model_contents(tensors, KerasVersion.of(version), lambda: model, lambda: _match(tree, groups, model), own)


def _modern_groups(tree: hdf5.HDF5Index) -> dict[str, str]:
    """Keras 2.12 and 2.13 have another name for `layers`, and count a layer with weights twice: lstm, lstm_2."""
    weighted = {name[: end.start()] for name in tree.arrays for end in re.finditer("/", name)}
    weightless: Counter[tuple[str, str]] = Counter()
    modern = {"": ""}
    for group in sorted(filter(None, tree.attributes), key=lambda name: _in_natural_order(name + "/")):
        parent, _, step = group.rpartition("/")
        if _last(parent) == _OLD_LAYERS and (match := _COUNTED.fullmatch(step)):
            count = (int(match[2] or 0) + weightless[parent, match[1]]) // 2
            weightless[parent, match[1]] += group not in weighted
            step = f"{match[1]}_{count}" if count else match[1]
        modern[group] = f"{modern.get(parent, parent + '/')}{'layers' if step == _OLD_LAYERS else step}/"
    return {f"{group}/": name for group, name in modern.items()}


def _in_natural_order(name: str) -> list[Any]:
    """`lstm_2` before `lstm_10`, and the forward direction before the backward one."""
    parts = re.split(r"(\d{1,9})", name.replace("forward_layer/", "a_layer/"))
    return [int(part) if index % 2 else part for index, part in enumerate(parts)]


def _name(tree: hdf5.HDF5Index, group: str) -> str:
    """The layers' own names along a path, where the file has them (from Keras 3.6), or else their groups' names."""
    steps = group.split("/")[:-1]
    names = (tree.text("/".join([*steps[: end + 1], "vars"]), "name") or step for end, step in enumerate(steps))
    return "/".join(name for name, step in zip(names, steps, strict=True) if step != "layers")


def _tensors(tree: hdf5.HDF5Index, groups: dict[str, list[str]], model: LayerConfig | None) -> dict[str, LazyArray]:
    named = keras_model.layer_names(model) if model else {}
    return uniquely_named(
        (f"{named.get(group) or _name(tree, group)}/{name}".lstrip("/"), tree.arrays[variable])
        for group, variables in groups.items()
        for variable, name in zip(variables, _variable_names(tree, group, variables), strict=True)
    )


def _variable_names(tree: hdf5.HDF5Index, group: str, variables: list[str]) -> list[str]:
    """The file only numbers a layer's variables. Those of the commonest classes get their names back."""
    plain = all(tree.datasets[variable].dtype.kind in "fV" for variable in variables)
    for pattern, names in _VARIABLE_NAMES.items():
        if plain and len(variables) <= len(names) and re.fullmatch(rf"({pattern})(_\d+)?", _last(group)):
            return names[: len(variables)]
    return [_last(variable) for variable in variables]


def _last(path: str) -> str:
    return path.removesuffix("/").rpartition("/")[2]


def _stored_layers(tree: hdf5.HDF5Index, groups: dict[str, list[str]]) -> dict[str, Directions]:
    """Each recurrent layer by its group, in the order that they were written."""
    layers: dict[str, Directions] = defaultdict(lambda: defaultdict(dict))
    positions, cells = {}, set()
    for group, variables in groups.items():
        names = _last(group), tree.text(group + "vars", "name") or ""
        if any(map(_CELL_NAME.fullmatch, names)) and any(tree.datasets[name].ndim > 1 for name in variables[1:]):
            inside: Any = _INSIDE_LAYER.search(group)
            layer = group[: inside.start()]
            layers[layer][inside[2]][_last(group)] = StoredCell((), [tree.arrays[name] for name in variables])
            positions.setdefault(layer, tree.position(variables[1]))
            cells.add(group.removesuffix("/"))
    for group in groups:
        keras_model.refuse_if_inside(group.removesuffix("/"), cells)
    return {layer: layers[layer] for layer in sorted(layers, key=positions.__getitem__)}


def _match(tree: hdf5.HDF5Index, groups: dict[str, list[str]], model: LayerConfig | None) -> Matched:
    declared = keras_model.declared_layers(model) if model else []
    stored = _stored_layers(tree, groups)
    # A subclassed model keeps a layer under an attribute, whose name its config does not give.
    by_name = {tree.text(group + "vars", "name"): group for group in stored}
    found: dict[str, tuple[str, LayerConfig]] = {}
    seen = set()
    for entry in declared:
        name, group = "/".join(entry.names), entry.group if entry.group in stored else by_name.get(entry.names[-1])
        if group is not None:
            found.setdefault(group, (name, entry.layer))
        elif entry.names[-1] not in seen:  # a shared layer is stored once
            raise Refusal(f"layer {name!r} has no weights in the file; was the model built?")
        seen.add(entry.names[-1])
    for group, directions in stored.items():
        if group not in found:
            found[group] = _name(tree, group), layout.bare_layer([len(cells) for cells in directions.values()])
    places = {group: place for place, group in enumerate(keras_model.layer_names(model) if model else ())}

    def place(group: str) -> int:
        """That of the innermost layer in the config which holds the group."""
        return max((places.get(group[: end.end()], -1) for end in re.finditer("/", group)), default=-1)

    return [(*found[group], _cells_in_order(*found[group], stored[group])) for group in sorted(found, key=place)]


def _cells_in_order(name: str, layer: LayerConfig, directions: Directions) -> list[StoredCell]:
    """Stacked cells are numbered within each class, so only a config can order cells of different classes."""
    ordered = []
    for direction, stored in zip(layout.directions_of(layer), directions.values(), strict=False):
        cells = layout.cells_of(direction)
        if len({key.rstrip("_0123456789") for key in stored}) == 1:
            ordered += stored.values()
        elif "class_name" in cells[0]:
            ordered += [stored[key] for key in keras_model.group_names(cells)]
        else:
            raise Refusal(f"the order of the stacked cells in {name!r} is not recorded; save the whole model as .keras")
    return ordered
