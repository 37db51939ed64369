"""The weights of the layers that are not recurrent: what each class has, and how to find them by name or position."""

from __future__ import annotations

import re
from typing import Any

from funcrnn.interop.errors import Refusal
from funcrnn.interop.files.source import LazyArray
from funcrnn.interop.keras import model as keras_model
from funcrnn.interop.keras.frozen import is_frozen
from funcrnn.interop.keras.model import DeclaredLayer
from funcrnn.interop.keras.versions import KerasVersion

_STATISTICS = ("moving_mean", "moving_variance", "mean", "variance", "count")
_ROLE = re.compile(r"(?:(.*)/)?(\w+?)(?:_\d+)?(?::\d+)?(?:#\d+)?", re.DOTALL)


def roles(layer: dict[str, Any]) -> list[str]:
    """The names of a layer's own weights, in Keras's order."""
    config = layer["config"]
    match layer["class_name"]:
        case "Dense" | "Conv1D":
            return ["kernel", *["bias"] * config.get("use_bias", True)]
        case "Embedding":
            return ["embeddings"]
        case "PReLU":
            return ["alpha"]
        case "LayerNormalization" | "BatchNormalization" as kind:
            learned = ["gamma"] * config.get("scale", True) + ["beta"] * config.get("center", True)
            return learned + ["moving_mean", "moving_variance"] * (kind == "BatchNormalization")
        case "Normalization" if config.get("mean") is None:
            return ["mean", "variance", "count"]
    return []


def by_position(
    version: KerasVersion, top: DeclaredLayer, tensors: dict[str, LazyArray], entry: DeclaredLayer
) -> list[LazyArray]:
    """As Keras loads a layer of an `.h5` file, which may be a model: trainable weights in order, then the others."""
    in_cells = [array for cell in keras_model.cells_by_name(tensors) for array in cell.weights]
    stored = {name: array for name, array in tensors.items() if not any(array is other for other in in_cells)}
    wanted = [(each, role) for each in (top, *keras_model.walk(top)) for role in roles(each.layer)]
    ordered = sorted(wanted, key=lambda pair: top.frozen or is_frozen(version, pair[0]) or pair[1] in _STATISTICS)
    if len(ordered) != len(stored):
        raise Refusal(f"the file has the weights {list(stored)[:8]} for it, which do not match its config")
    own = {role: array for (each, role), array in zip(ordered, stored.values(), strict=True) if each == entry}
    return [own[role] for role in roles(entry.layer)]


def by_name(tensors: dict[str, LazyArray], entry: DeclaredLayer) -> list[LazyArray]:
    """A weight is named after its layer, or after the `TimeDistributed` around that."""
    found = []
    for role in roles(entry.layer):
        scopes = {name: scope for name in tensors for scope, own in [_split(name)] if own == role and scope}
        for owner in entry.names[:-3:-1] if entry.group.endswith("layer/") else entry.names[-1:]:
            scores = {name: len({*scope} & {*entry.names}) for name, scope in scopes.items() if scope[-1] == owner}
            if best := [name for name, score in scores.items() if score == max(scores.values())]:
                if len(best) > 1:
                    raise Refusal(f"its {role} may be any of {best}")
                found.append(tensors[best[0]])
                break
    return found


def _split(name: str) -> tuple[list[str], str]:
    match = _ROLE.fullmatch(name)
    return (match[1].split("/") if match[1] else [], match[2]) if match else ([], name)
