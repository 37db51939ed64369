"""Live layers and models of Keras 3, and of Keras 2 as `tf_keras`."""

from __future__ import annotations

import importlib
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from funcrnn.interop.errors import Refusal
from funcrnn.interop.files.source import LazyArray, uniquely_named
from funcrnn.interop.keras.layout import LayerConfig
from funcrnn.interop.keras.model import Matched, StoredCell
from funcrnn.interop.keras.versions import KerasVersion
from funcrnn.interop.keras.whole.model import model_contents
from funcrnn.interop.network.contents import ModelContents, by_layer

_LIBRARIES = ("keras", "tf_keras")
_SETTINGS = ("units", "use_bias", "reset_after", "go_backwards", "merge_mode", "zero_output_for_mask")
_ACTIVATIONS = ("activation", "recurrent_activation")
_MEMBERS = {"forward_layer": "layer", "backward_layer": "backward_layer", "cell": "cell"}


def library_of(layer: Any) -> str | None:
    return next((name for name in map(_package, type(layer).__mro__) if name in _LIBRARIES), None)


def _package(thing: Any) -> str:
    return str(getattr(thing, "__module__", "")).partition(".")[0]


def contents(model: Any) -> ModelContents:
    try:
        variables = model.weights
    except ValueError as error:  # Keras 2
        raise Refusal("it has no weights; was the model built?") from error
    arrays = {id(variable): LazyArray(np.array, variable) for variable in variables}
    trained = {id(variable) for variable in model.trainable_variables}
    for identity, array in arrays.items():
        array.trainable = identity in trained
    tensors = uniquely_named((getattr(v, "path", v.name).removesuffix(":0"), arrays[id(v)]) for v in variables)
    layers = list(_walk(model, ()))
    version = KerasVersion.of(importlib.import_module(str(library_of(model))).__version__)
    # An inner layer comes after the one that holds it, and so gets its own weights.
    owners = {id(variable): "/".join(names) or layer.name for names, layer in layers for variable in layer.weights}
    in_layers = ((f"{owners[id(v)]}/{v.name.rpartition('/')[2].removesuffix(':0')}", arrays[id(v)]) for v in variables)

    def matched() -> Matched:
        found: Matched = []
        for names, layer in (entry for entry in layers if _is_recurrent(entry[1])):
            cells = [StoredCell((), [arrays[id(v)] for v in cell.weights]) for cell in _cells(layer) if cell.built]
            found.append(("/".join(names) or layer.name, _serialised(layer), cells))
        return found

    own = {names: [arrays[id(v)] for v in layer.weights] for names, layer in layers}
    stored = by_layer(uniquely_named(in_layers))
    return model_contents(tensors, version, lambda: _config(model), matched, lambda e: own.get(e.names, []), stored)


def _config(model: Any) -> LayerConfig:
    """What saving the model would record."""
    if not hasattr(model, "layers"):
        raise Refusal("it is one layer; put it in a `keras.Sequential`, or use `from_module`")
    try:
        config = model.get_config()
    except (NotImplementedError, TypeError, ValueError) as error:
        raise Refusal(f"Keras cannot describe its architecture ({str(error).strip()[:200]})") from error
    return {"class_name": type(model).__name__, "module": type(model).__module__, "config": config}


def _walk(layer: Any, names: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], Any]]:
    yield names, layer
    if not _is_recurrent(layer):
        for member in layer._flatten_layers(include_self=False, recursive=False):
            yield from _walk(member, (*names, member.name))


def _is_recurrent(layer: Any) -> bool:
    return any(hasattr(layer, mark) for mark in ("go_backwards", "forward_layer", "state_size"))


def _cells(layer: Any) -> list[Any]:
    if hasattr(layer, "forward_layer"):
        return _cells(layer.forward_layer) + _cells(layer.backward_layer)
    cell = layer.cell if _is_layer(getattr(layer, "cell", None)) else layer
    return list(getattr(cell, "cells", [cell]))


def _is_layer(value: Any) -> bool:
    return hasattr(value, "get_weights")  # a CuDNN layer's `cell` is only a record of its sizes


def _serialised(layer: Any) -> LayerConfig:
    """Keras's own serialiser fails on most of JAX's functions, and keeps only the names of others."""
    own = {name: getattr(layer, name) for name in (*_SETTINGS, *_ACTIVATIONS, *_MEMBERS) if hasattr(layer, name)}
    config = {name: own[name] for name in _SETTINGS if name in own}
    config |= {name: _activation(own[name]) for name in _ACTIVATIONS if name in own}
    config |= {key: _serialised(own[name]) for name, key in _MEMBERS.items() if _is_layer(own.get(name))}
    config["cells"] = [_serialised(cell) for cell in getattr(layer, "cells", ())]
    return {"class_name": type(layer).__name__, "module": type(layer).__module__, "config": config}


def _activation(function: Any) -> Any:
    """A user's `hard_sigmoid` need not be Keras's, and JAX's `gelu` is not."""
    name = getattr(function, "__name__", type(function).__name__)
    if _package(function) == "jax":
        return function
    if name == "gelu" and ".ops." in function.__module__:  # the tanh form, unlike the activation of that name
        return jax.nn.gelu
    return name if _package(function) in (*_LIBRARIES, "tensorflow") else {"class_name": name}
