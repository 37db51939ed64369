"""Between the common form and funcrnn's own layers, in both directions."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np

from funcrnn.cell import Layer, Params
from funcrnn.cells.elman import Elman
from funcrnn.cells.gru import GRU
from funcrnn.cells.lstm import LSTM
from funcrnn.compose.direction import Bidirectional, Reverse, bidirectional
from funcrnn.compose.learned_state import learned_state
from funcrnn.compose.members import warn_of_unused
from funcrnn.compose.stack import Stack, stack
from funcrnn.compose.weight_noise import DropConnect, RecurrentDropout
from funcrnn.compose.zoneout import Zoneout
from funcrnn.interop.errors import Refusal, about
from funcrnn.interop.network import recurrence as form
from funcrnn.interop.network.go_backwards import GoBackwards
from funcrnn.interop.network.parts import with_frozen
from funcrnn.interop.network.recurrence import Backwards, BothDirections, Chain, Feedforward, Network, Recurrence
from funcrnn.layers.activation import Activation
from funcrnn.layers.affine import Affine
from funcrnn.layers.checks import check_params
from funcrnn.layers.dropout import Dropout
from funcrnn.layers.embedding import Embedding
from funcrnn.layers.function import Function
from funcrnn.layers.pool import Last

CELLS: dict[str, Any] = {"elman": Elman, "gru": GRU, "lstm": LSTM}
NOISE_WRAPPERS = Zoneout, DropConnect, RecurrentDropout  # which do nothing without a key
_ACTIVATION_SETTINGS = {
    "elman": ("activation",),
    "gru": ("gate_activation", "activation"),
    "lstm": ("gate_activation", "activation", "output_activation"),
}
_CARRIED_SETTINGS = {"size", "bias", "reset", "peephole", "projection", "coupled", "clip"}
_INIT_SETTINGS = {"w_init", "u_init", "b_init", "dtype", "forget_bias", "chrono", "frozen"}


def to_layer(network: Any) -> tuple[Layer, Params]:
    match network:
        case Chain(members):
            layers, params = zip(*map(to_layer, members.values()), strict=True)
            model = stack(*layers)
            return model, {name: own for (name, _), own in zip(model.members, params, strict=True)}
        case BothDirections(forward, backward, merge):
            layers, params = zip(to_layer(forward), to_layer(backward), strict=True)
            return bidirectional(*layers, merge=merge), {"forward": params[0], "backward": params[1]}
        case Backwards(inner, running_order, padding):
            layer, params = to_layer(inner)
            layer = GoBackwards(layer, padding=padding) if padding else Reverse(layer, running_order=running_order)
            return layer, params
        case Recurrence(first_state=None):
            return with_frozen((_cell(network), _params(network)), network.frozen)
        case _:
            state = {name: jnp.asarray(array) for name, array in network.first_state.items()}
            first = {"initial_state": state if network.kind == "lstm" else state["h"]}
            return learned_state(_cell(network)), _params(network) | first


def _cell(cell: Recurrence) -> Layer:
    # Plain names where they will do, so that an imported cell equals the one that a user would write.
    plain = [each.function if each == Activation(each.function) else each for each in cell.activations]
    settings: dict[str, Any] = dict(zip(_ACTIVATION_SETTINGS[cell.kind], plain, strict=True))
    if cell.kind == "gru":
        settings["reset"] = cell.reset
    if cell.kind == "lstm":
        settings["output_activation"] = None if plain[2] == plain[1] else plain[2]
        settings["peephole"] = None if cell.peephole is None else "diagonal"
        settings["projection"] = None if cell.projection is None else cell.projection.shape[1]
        settings["coupled"] = cell.coupled
    return CELLS[cell.kind](cell.size, bias=cell.b is not None, clip=cell.clip, **settings)


def _params(cell: Recurrence) -> Params:
    arrays = {"w": cell.w, "u": cell.u, "b": cell.b, "b_hn": cell.b_hn, "p": cell.peephole, "w_proj": cell.projection}
    arrays = {name: array for name, array in arrays.items() if array is not None}
    if cell.coupled:
        arrays = _regated(arrays, "ifgo", "igo")
    return {name: jnp.asarray(array) for name, array in arrays.items()}


def _regated(arrays: dict[str, np.ndarray], source: str, target: str) -> dict[str, np.ndarray]:
    orders = dict.fromkeys("wub", (source, target)) | {"p": (source.replace("g", ""), target.replace("g", ""))}
    return {name: form.regate(array, *orders[name]) if name in orders else array for name, array in arrays.items()}


def to_network(layer: Any, params: Params, target: str) -> Network:
    """Subclasses are refused with everything else unknown, since they may compute anything."""
    if isinstance(layer, Stack):
        if isinstance(params, Mapping):
            warn_of_unused(layer, dict(layer.members), params)
        return Chain({name: _member(name, member, params, target) for name, member in layer.members})
    if type(layer) is Bidirectional:
        forward = _member("forward", layer.forward_layer, params, target)
        return BothDirections(forward, _member("backward", layer.backward_layer, params, target), layer.merge)
    if type(layer) in (Reverse, GoBackwards):
        return Backwards(to_network(layer.layer, params, target), layer.running_order, getattr(layer, "padding", None))
    if type(layer) in CELLS.values():
        return _recurrence(layer, params, target)
    if type(layer) is Embedding:
        return Feedforward("embedding", _arrays(layer, params, {"w": (layer.vocabulary, layer.size)}))
    if type(layer) is Affine:
        bias = {"b": (layer.size,)} if layer.bias else {}
        return Feedforward("affine", _arrays(layer, params, {"w": (None, layer.size)} | bias))
    if type(layer) is Activation:
        return Feedforward("activation", {}, layer)
    if type(layer) is Function:
        return Feedforward("activation", {}, _known_activation(layer, target))
    if type(layer) in NOISE_WRAPPERS:
        return to_network(layer.layer, params, target)
    if type(layer) is Dropout:
        return Feedforward("dropout", {})
    if type(layer) is Last and layer.through_layers:
        return Feedforward("last", {})
    if isinstance(layer, Mapping):
        raise Refusal("the layer comes first and its parameters second; got a dict as the layer")
    raise Refusal(
        f"{target} cannot express {layer!r}; elman, gru, lstm, embedding, affine, activations, dropout and last "
        "can be exported, in stacks and in either or both directions"
    )


def _known_activation(layer: Function, target: str) -> Activation:
    activation = Activation(layer.function)
    if activation.name is None:
        raise Refusal(
            f"{target} cannot express the function {layer!r}, whose code cannot be seen; "
            "if it is an activation, write `fr.activation(name)` in its place"
        )
    return activation


def _member(name: str, layer: Layer, params: Params, target: str) -> Network:
    if not isinstance(params, Mapping):
        raise Refusal(f"the parameters must be a dict by member, as from `init`; got a {type(params).__name__}")
    with about(f"member {name!r}"):
        return to_network(layer, params.get(name, {}), target)


def _arrays(layer: Any, params: Params, shapes: dict[str, Any]) -> dict[str, np.ndarray]:
    check_params(layer, params, shapes)
    return {name: form.floats(params[name]) for name in shapes}


def _recurrence(cell: Any, params: Params, target: str) -> Recurrence:
    handled = {*_CARRIED_SETTINGS, *_ACTIVATION_SETTINGS[cell.kind], *_INIT_SETTINGS}
    for field in dataclasses.fields(cell):
        value = getattr(cell, field.name)
        if field.name not in handled and value != field.default:
            raise Refusal(f"{target} cannot express {field.name}={value!r} in its {cell.kind} layer")
    coupled = getattr(cell, "coupled", False)
    width = np.shape(params["w"])[:1] if isinstance(params, Mapping) and "w" in params else (1,)
    cell.initial_state(params, np.zeros((1, *width), np.float32))  # refuses another layer's parameters
    arrays = {name: form.floats(array) for name, array in params.items()}
    arrays = _regated(arrays, "igo", "ifgo") if coupled else arrays
    return Recurrence(
        cell.kind,
        arrays["w"],
        arrays["u"],
        dataclasses.replace(cell, clip=None).activations,
        b=arrays.get("b"),
        b_hn=arrays.get("b_hn"),
        peephole=arrays.get("p"),
        projection=arrays.get("w_proj"),
        reset=getattr(cell, "reset", "after"),
        coupled=coupled,
        clip=cell.clip,
    )
