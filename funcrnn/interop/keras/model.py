"""Finds the recurrent layers in a Keras model's config, and their weights among the variables' names."""

from __future__ import annotations

import dataclasses
import re
from collections import Counter, defaultdict
from collections.abc import Container, Iterator
from typing import Any

from funcrnn.interop.errors import Refusal, about
from funcrnn.interop.files.source import LazyArray, check_depth
from funcrnn.interop.keras import layout
from funcrnn.interop.keras.layout import LayerConfig

_RECURRENT_KERNEL = re.compile(r"(.*/)?recurrent_kernel(_\d+)?(:\d+)?", re.DOTALL)
_CELL_WEIGHT = re.compile(r"(.*/)?(kernel|recurrent_kernel|bias)(_\d+)?(:\d+)?", re.DOTALL)
_CELL_SCOPE = re.compile(r"((lstm|gru|simple_rnn)_cell|stacked_rnn_cells)(_\d+)*")


@dataclasses.dataclass(frozen=True)
class DeclaredLayer:
    """A layer in a config. `group` is where a `.keras` file keeps its weights."""

    names: tuple[str, ...]
    group: str
    layer: LayerConfig
    frozen: bool = False


@dataclasses.dataclass(frozen=True)
class StoredCell:
    scope: tuple[str, ...]
    weights: list[LazyArray]


Matched = list[tuple[str, LayerConfig, list[StoredCell]]]


def declared_layers(model: LayerConfig) -> list[DeclaredLayer]:
    declared = [entry for entry in walk(DeclaredLayer((), "", model)) if _is_recurrent(entry.layer)]
    for entry in declared:
        with about(f"layer {'/'.join(entry.names)!r}"):
            layout.check_supported(entry.layer)
    return declared


def layer_names(model: LayerConfig) -> dict[str, str]:
    """Every layer's name, by its group."""
    return {entry.group: "/".join(entry.names) for entry in walk(DeclaredLayer((), "", model))}


def walk(parent: DeclaredLayer) -> Iterator[DeclaredLayer]:
    """Every layer inside, but for the parts of a recurrent one."""
    check_depth(len(parent.names))
    for member in members(parent):
        yield member
        if not _is_recurrent(member.layer):
            yield from walk(member)


def members(parent: DeclaredLayer) -> list[DeclaredLayer]:
    found = []
    for group, layer in _members(parent.layer.get("config") or {}):
        config = layer["config"] if isinstance(layer["config"], dict) else {}
        name, frozen = str(config.get("name") or layer.get("name", group)), config.get("trainable") is False
        found.append(DeclaredLayer((*parent.names, name), f"{parent.group}{group}/", layer, parent.frozen or frozen))
    return found


def _members(config: Any) -> Iterator[tuple[str, LayerConfig]]:
    """A model's layers, or a wrapper's, each with the name of its group."""
    layers = [layer for layer in (config if isinstance(config, list) else config.get("layers", ())) if _is_layer(layer)]
    yield from zip((f"layers/{name}" for name in group_names(layers)), layers, strict=True)
    if isinstance(config, dict):
        yield from ((key, value) for key, value in config.items() if _is_layer(value))


def group_names(layers: list[LayerConfig]) -> Iterator[str]:
    """What a `.keras` file calls the members of a list: each one's class in snake case, and a counter."""
    counts: Counter[str] = Counter()
    for layer in layers:
        stem = _snake_case(layer["class_name"].rpartition(">")[2])
        yield f"{stem}_{counts[stem]}" if counts[stem] else stem
        counts[stem] += 1


def _is_layer(value: Any) -> bool:
    return isinstance(value, dict) and "class_name" in value and isinstance(value.get("config"), (dict, list))


def _is_recurrent(layer: LayerConfig) -> bool:
    wrapper = layer["class_name"] in ("RNN", "Bidirectional") and layout.is_built_in(layer)
    return wrapper or layer["class_name"] in list(layout.KINDS) or "go_backwards" in layer["config"]


def _snake_case(name: str) -> str:
    return re.sub(r"(?<=.)(?=[A-Z][a-z])|(?<=[a-z])(?=[A-Z])", "_", re.sub(r"\W", "", name)).lower()


def cells_by_name(tensors: dict[str, LazyArray]) -> list[StoredCell]:
    """The cells among variables named `<scope>/kernel`, `<scope>/recurrent_kernel` and `<scope>/bias`."""
    cells = []
    for match in filter(None, map(_RECURRENT_KERNEL.fullmatch, tensors)):
        scope, count, output = match.groups("")
        names = [f"{scope}{leaf}{count}{output}" for leaf in ("kernel", "recurrent_kernel", "bias")]
        if names[0] not in tensors:
            raise Refusal(f"{names[0]!r} is missing; the file is incomplete")
        cells.append(StoredCell(tuple(scope.split("/")[:-1]), [tensors[name] for name in names if name in tensors]))
    scopes = {"/".join(cell.scope) for cell in cells}
    for name in tensors:
        if not (_CELL_WEIGHT.fullmatch(name) and name.rpartition("/")[0] in scopes):
            refuse_if_inside(name, scopes)
    return cells


def refuse_if_inside(path: str, cells: Container[str]) -> None:
    """A cell with further weights, such as peepholes or layer norm, is not one of Keras's own."""
    steps = path.split("/")
    check_depth(len(steps))
    if any("/".join(steps[:end]) in cells for end in range(1, len(steps))):
        raise Refusal(f"{path!r} is no weight of Keras's own SimpleRNN, GRU or LSTM; custom cells cannot be read")


def match_by_name(declared: list[DeclaredLayer], cells: list[StoredCell]) -> Matched | None:
    """Gives each layer the cells that have its name in their scope. None if the names do not settle it."""
    by_name = defaultdict(list)
    for cell in cells:
        for name in set(cell.scope):
            by_name[name].append(cell)

    def cells_of(entry: DeclaredLayer) -> list[StoredCell]:
        if named := by_name[entry.names[-1]]:
            return sorted(named, key=_is_backward)
        return [cell for name in _direction_names(entry.layer) for cell in by_name[name]]

    own = [cells_of(entry) for entry in declared]
    counts = [layout.cell_count(entry.layer) for entry in declared]
    if [len(cells) for cells in own] != counts or len({id(cell) for cells in own for cell in cells}) != sum(counts):
        return None
    return [("/".join(entry.names), entry.layer, cells) for entry, cells in zip(declared, own, strict=True)]


def _direction_names(layer: LayerConfig) -> list[str]:
    """Keras 3 may name a `Bidirectional`'s weights after its two layers alone, as in `forward_lstm`."""
    if layer["class_name"] != "Bidirectional":
        return []
    names = [str(direction["config"].get("name")) for direction in layout.directions_of(layer)]
    if names[0] == names[1]:  # the config has only the forward layer
        names[1] = names[1].removeprefix("forward_")
    return [way + name.removeprefix(way) for way, name in zip(("forward_", "backward_"), names, strict=True)]


def match_by_position(declared: list[DeclaredLayer], cells: list[StoredCell]) -> Matched:
    """As Keras itself loads a layer from an `.h5` file: trainable weights in order, then frozen ones."""
    needed = sum(layout.cell_count(entry.layer) for entry in declared)
    if needed != len(cells):
        name = declared[0].names[0]
        raise Refusal(
            f"layer {name!r} has {needed} recurrent cells, but weights for {len(cells)}; was the model built?"
        )
    remaining = iter(cells)
    own = {
        id(entry): [next(remaining) for _ in range(layout.cell_count(entry.layer))]
        for entry in sorted(declared, key=lambda entry: entry.frozen)
    }
    return [("/".join(entry.names), entry.layer, own[id(entry)]) for entry in declared]


def without_config(cells: list[StoredCell], outer: str | None = None) -> Matched:
    """Groups cells into layers by their scopes alone. `outer` is the top-level layer that holds them all, if known."""
    directions: dict[tuple[str, ...], list[StoredCell]] = defaultdict(list)
    for cell in cells:
        inner = (name for name in cell.scope[1:] if not _CELL_SCOPE.fullmatch(name))
        directions[(*cell.scope[:1], *inner)].append(cell)
    siblings = Counter(scope[:-1] for scope in directions)
    pairs = {scope[:-1] for scope in directions if scope[1:] and scope[-1].startswith("forward_")}
    layers: dict[tuple[str, ...], list[list[StoredCell]]] = defaultdict(list)
    for scope in directions:
        layers[scope[:-1] if scope[:-1] in pairs and siblings[scope[:-1]] == 2 else scope].append(directions[scope])
    matched: Matched = []
    for scope, own in layers.items():
        own.sort(key=lambda direction: _is_backward(direction[0]))
        layer = layout.bare_layer([len(direction) for direction in own])
        matched.append((_layer_name(scope, outer), layer, [cell for direction in own for cell in direction]))
    return matched


def _layer_name(scope: tuple[str, ...], outer: str | None) -> str:
    if outer is None:
        return "/".join(scope)
    if outer in scope:
        return "/".join(scope[scope.index(outer) :])
    renumbered = re.fullmatch(re.escape(outer) + r"(_\d+)+", scope[0]) if scope else None  # TensorFlow 1's scopes
    return "/".join((outer, *scope[bool(renumbered) :]))


def _is_backward(cell: StoredCell) -> bool:
    return any(name.startswith("backward_") for name in cell.scope[1:])
