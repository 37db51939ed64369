"""Objects of other libraries, and bare arrays in their layouts."""

from __future__ import annotations

import dataclasses
import functools
import importlib
from collections.abc import Mapping
from typing import Any

import numpy as np

from funcrnn.interop import jax_libraries, keras_layout, onnx_layout, torch_layout
from funcrnn.interop import recurrence as form
from funcrnn.interop.activations import chosen
from funcrnn.interop.choices import Choices
from funcrnn.interop.errors import Refusal
from funcrnn.interop.files import Contents, check_depth, unused_name
from funcrnn.interop.keras_layout import Dialect, Reader
from funcrnn.interop.recurrence import Network, Recurrence

# Each layout's arrays in order, and how many of them may be given.
LAYOUTS = {
    "torch": ("weight_ih, weight_hh[, bias_ih, bias_hh][, weight_hr]", (2, 3, 4, 5)),
    "keras": ("kernel, recurrent_kernel[, bias]", (2, 3)),
    "onnx": ("W, R[, B[, P]]", (2, 3, 4)),
    "flax": ("input kernel, recurrent kernel[, bias[, the bias of hn]]", (2, 3, 4)),
    "equinox": ("weight_ih, weight_hh[, bias[, bias_n]]", (2, 3, 4)),
    "haiku": ("w, b of an LSTM, or w_i, w_h, b of a GRU", (2, 3)),
}
_KERAS = ("keras", "tf_keras")


def is_model(model: Any) -> bool:
    libraries = {_library(owner) for owner in type(model).__mro__}
    return isinstance(model, Mapping) or bool(libraries & {"torch", *_KERAS})


def _library(owner: type) -> str:
    return owner.__module__.partition(".")[0]


def contents(model: Any) -> Contents:
    """A state dict, a PyTorch module, or a Keras layer or model."""
    if isinstance(model, Mapping):
        return torch_layout.contents(dict(_flattened(model, "", 0)))
    if any(_library(owner) in _KERAS for owner in type(model).__mro__):
        tensors: dict[str, Any] = {}
        for variable in model.weights:
            name = getattr(variable, "path", variable.name).removesuffix(":0")
            tensors[unused_name(name, tensors)] = functools.partial(np.array, variable)
        return Contents(tensors, functools.partial(_keras_networks, model))
    known = {name: module.nonlinearity for name, module in model.named_modules() if hasattr(module, "nonlinearity")}
    return torch_layout.contents(dict(_flattened(model.state_dict(), "", 0)), known)


def _flattened(tree: Mapping[Any, Any], prefix: str, depth: int) -> Any:
    check_depth(depth)
    for key, value in tree.items():
        if isinstance(value, Mapping):
            yield from _flattened(value, f"{prefix}{key}.", depth + 1)
        elif hasattr(value, "shape"):
            yield f"{prefix}{key}", functools.partial(as_array, value)


def as_array(value: Any) -> np.ndarray:
    """A copy, so that further training in the other library changes nothing here."""
    if hasattr(value, "detach"):
        value = value.detach().cpu()
        value = (value.float() if str(value.dtype) == "torch.bfloat16" else value).numpy()
    return np.array(value)


def _keras_networks(model: Any, choices: Choices) -> dict[str, Network]:
    networks: dict[str, Network] = {}
    for names, layer in _keras_layers(model, ()):
        library = importlib.import_module(next(_library(c) for c in type(layer).__mro__ if _library(c) in _KERAS))
        reader = Reader(unused_name("/".join(names) or layer.name, networks), Dialect.of(library.__version__), choices)
        config = library.saving.serialize_keras_object(layer)
        networks[reader.name] = reader.network(
            config, [cell.get_weights() for cell in _keras_cells(layer) if cell.built]
        )
    return networks


def _keras_layers(layer: Any, names: tuple[str, ...]) -> Any:
    if any(hasattr(layer, mark) for mark in ("go_backwards", "forward_layer", "state_size")):
        yield names, layer
    else:
        for member in layer._flatten_layers(include_self=False, recursive=False):
            yield from _keras_layers(member, (*names, member.name))


def _keras_cells(layer: Any) -> list[Any]:
    if hasattr(layer, "forward_layer"):
        return _keras_cells(layer.forward_layer) + _keras_cells(layer.backward_layer)
    cell = getattr(layer, "cell", layer)
    return list(getattr(cell, "cells", [cell]))


def from_jax_library(cell: Any, params: Any) -> Recurrence:
    owner = cell if isinstance(cell, type) else type(cell)
    match _library(owner), owner.__name__:
        case "haiku", name if name in jax_libraries.HAIKU_CELLS:
            return jax_libraries.from_haiku(cell, {} if params is None else params)
        case "flax", name if name in jax_libraries.FLAX_CELLS:
            return jax_libraries.from_flax(cell, params)
        case "equinox", name if name in jax_libraries.EQUINOX_CELLS:
            return jax_libraries.from_equinox(cell.weight_ih, cell.weight_hh, cell.bias, getattr(cell, "bias_n", None))
    raise Refusal(
        f"a {owner.__module__}.{owner.__name__} is not a built-in RNN, GRU or LSTM of PyTorch, Keras, Flax, Equinox or "
        "Haiku; pass the cell itself, or run any JAX cell under `fr.unroll` as a function of (params, x, state)"
    )


def from_arrays(layout: str, given: tuple[Any, ...], choices: Choices) -> Network:
    if layout not in LAYOUTS:
        raise Refusal(f"the layout must be one of {', '.join(LAYOUTS)}; got {layout!r}")
    if len(given) not in LAYOUTS[layout][1]:
        raise Refusal(f"the {layout} layout takes the arrays {LAYOUTS[layout][0]}; got {len(given)}")
    arrays = [as_array(array) for array in given]
    match layout:
        case "torch":
            names = ["weight_ih", "weight_hh", *["bias_ih", "bias_hh"] * (len(arrays) > 3), "weight_hr"]
            cell = torch_layout.from_weights(dict(zip(names, arrays, strict=False)))
            return torch_layout.with_activation(cell, "", choices)
        case "keras":
            return Reader("", Dialect.of("3"), choices).network(keras_layout.bare_layer([1]), [arrays])
        case "onnx":
            return _from_onnx_arrays(dict(zip("WRBP", arrays, strict=False)), choices)
        case "haiku":
            return jax_libraries.from_haiku_arrays(*arrays)
        case "equinox":
            return jax_libraries.from_equinox(*arrays)
        case _:
            return _with_chosen_activations(jax_libraries.packed(*arrays), choices)


def _from_onnx_arrays(weights: dict[str, np.ndarray], choices: Choices) -> Network:
    form.expect_shape("R", weights["R"], "directions", "GH", "H")
    kind = form.kind_from_shape("each direction of R", weights["R"].shape[1:], gates_axis=0)
    attributes: dict[str, Any] = {"direction": "bidirectional" if len(weights["R"]) == 2 else "forward"}
    if kind == "gru":
        attributes["linear_before_reset"] = form.checked_reset(choices.take("", "reset", "before")) == "after"
    network: Any = onnx_layout.from_node(kind, attributes, weights)
    if isinstance(network, form.Pair):
        return form.Pair(*(_with_chosen_activations(cell, choices) for cell in (network.forward, network.backward)))
    return _with_chosen_activations(network, choices)


def _with_chosen_activations(cell: Any, choices: Choices) -> Recurrence:
    activation = chosen(choices.take("", "activation", "tanh"))
    gates = None if cell.kind == "elman" else chosen(choices.take("", "gate_activation", "sigmoid"))
    return dataclasses.replace(cell, activations=form.activations(cell.kind, gates, activation))
