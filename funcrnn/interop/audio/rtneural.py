"""RTNeural's JSON, a list of layers in Keras's layout, with the gains and the skip that AIDA-X adds around them."""

from __future__ import annotations

from collections import Counter
from typing import Any, NamedTuple

import numpy as np

from funcrnn.interop.audio.values import array, count, field, sample_rate
from funcrnn.interop.errors import Refusal, about
from funcrnn.interop.files.source import LazyArray, check_count
from funcrnn.interop.network import parts
from funcrnn.interop.network import recurrence as form
from funcrnn.interop.network.contents import ModelContents, StoredLayer
from funcrnn.interop.network.layers import to_layer
from funcrnn.interop.network.parts import Part
from funcrnn.interop.network.pointwise import FrozenScale, Skip
from funcrnn.interop.network.recurrence import Network, Recurrence
from funcrnn.layers.activation import Activation

_GATES = {"gru": "zrn", "lstm": "ifgo"}
_ACTIVATIONS = ("tanh", "relu", "sigmoid", "softmax", "elu")
# The names of each type's arrays, for each number of them that it may have.
_ARRAYS = {
    **dict.fromkeys(["dense", "conv1d"], ("kernel", "kernel bias")),
    **dict.fromkeys(_GATES, ("kernel recurrent_kernel", "kernel recurrent_kernel bias")),
    "batchnorm": ("mean variance", "gamma beta mean variance"),
    "prelu": ("alpha",),
    "activation": ("",),
}
_MAX_DECIBELS = 700  # the range of float32


class ListedLayer(NamedTuple):
    kind: str
    config: dict[str, Any]
    weights: dict[str, LazyArray]


def contents(document: dict[str, Any]) -> ModelContents:
    layers = _listed(field(document, "layers", list))

    def networks(*_: Any) -> dict[str, Network]:
        return {name: _recurrence(name, layer, "D") for name, layer in layers.items() if layer.kind in _GATES}

    tensors = {f"{name}/{part}": tensor for name, layer in layers.items() for part, tensor in layer.weights.items()}
    stored = {name: StoredLayer(dict(layer.weights), layer.kind) for name, layer in layers.items() if layer.weights}
    return ModelContents(tensors, networks, stored, lambda: _model(document, layers), sample_rate(document))


def _listed(configs: list[Any]) -> dict[str, ListedLayer]:
    check_count(len(configs), "layers")
    layers, counts = {}, Counter[str]()
    for index, config in enumerate(configs):
        with about(f"layer {index}"):
            kind = field(config, "type", str).replace("time-distributed-dense", "dense")
            values = field(config, "weights", list, [])
        name = f"{kind}_{counts[kind]}"
        counts[kind] += 1
        spelled = (names.split() for names in _ARRAYS.get(kind, ()))
        names = next((each for each in spelled if len(each) == len(values)), map(str, range(len(values))))
        weights = {part: LazyArray(array, f"{name}/{part}", value) for part, value in zip(names, values, strict=True)}
        layers[name] = ListedLayer(kind, config, weights)
    return layers


def _model(document: dict[str, Any], layers: dict[str, ListedLayer]) -> Part:
    if all(layer.kind == "unknown" and not layer.weights for layer in layers.values()):
        raise Refusal("its list of `layers` is empty, or has only entries of the type 'unknown'")
    inputs = width = count(document, "in_shape")
    members = parts.rate_member(sample_rate(document))
    for name, layer in layers.items():
        if layer.kind == "unknown" and not layer.weights:
            with about(f"layer {name!r}"):
                _check_does_nothing(layer, width)
            continue
        if layer.kind in _GATES:  # whose `activation` RTNeural ignores
            cell = _recurrence(name, layer, width)
            members[name], width = to_layer(cell), cell.size
            continue
        with about(f"layer {name!r}"):
            arrays = _arrays(layer)
            if layer.kind != "activation":
                members[name] = _feedforward(layer, width, arrays)
                width = members[name][1]["w"].shape[-1]
            activation = field(layer.config, "activation", str, "")
            if activation not in ("", "linear") and layer.kind in ("dense", "conv1d", "activation"):
                if activation not in _ACTIVATIONS:
                    raise Refusal(f"its activation {activation!r} is not one of RTNeural's: {', '.join(_ACTIVATIONS)}")
                members[name if layer.kind == "activation" else f"{name}_{activation}"] = Activation(activation), {}
    return _with_gains_and_skip(document, members, inputs, width)


def _check_does_nothing(layer: ListedLayer, width: int) -> None:
    """The exporter writes an input layer or a dropout as `unknown`, and RTNeural passes over it."""
    if (activation := field(layer.config, "activation", str, "")) not in ("", "linear"):
        raise Refusal(
            f"it is of the type 'unknown' with the activation {activation!r}, which the trained model applied and "
            "RTNeural does not; change its type to 'activation', or delete it"
        )
    size = layer.config.get("shape")
    while isinstance(size, list) and size:
        size = size[-1]
    if isinstance(size, int) and size != width:
        raise Refusal(f"it is of the type 'unknown', and makes {size} features of {width}; the file does not say how")


def _arrays(layer: ListedLayer) -> dict[str, np.ndarray]:
    if layer.kind not in _ARRAYS:
        raise Refusal(f"its type is {layer.kind!r}, and only {', '.join(_ARRAYS)} can be read")
    if " ".join(layer.weights) not in _ARRAYS[layer.kind]:
        raise Refusal(f"it has {len(layer.weights)} arrays, in place of {_ARRAYS[layer.kind][-1].split()}")
    return {part: read() for part, read in layer.weights.items()}


def _recurrence(name: str, layer: ListedLayer, width: int | str) -> Recurrence:
    with about(f"layer {name!r}"):
        w, u, *bias = _arrays(layer).values()
        gates = _GATES[layer.kind]
        form.expect_shape("the recurrent kernel", u, "H", "GH")
        form.expect_shape("the recurrent kernel", u, len(u), len(gates) * len(u))
        form.expect_shape("the kernel", w, width, u.shape[1])
        if bias:
            form.expect_shape("the bias", bias[0], *(2,) * (layer.kind == "gru"), u.shape[1])
        return form.recurrence(gates, w, u, *(np.atleast_2d(bias[0]) if bias else ()))


def _feedforward(layer: ListedLayer, width: int, arrays: dict[str, np.ndarray]) -> Part:
    if layer.kind == "dense":
        return parts.dense(width, *arrays.values())
    if layer.kind == "batchnorm":
        return parts.batch_norm(width, field(layer.config, "epsilon", float), **arrays)
    if layer.kind == "prelu":
        return parts.prelu(width, arrays["alpha"])
    dilation, groups = count(layer.config, "dilation", 1), count(layer.config, "groups", 1)
    return parts.conv(width, *arrays.values(), dilation=dilation, groups=groups)


def _with_gains_and_skip(document: dict[str, Any], members: dict[str, Part], inputs: int, outputs: int) -> Part:
    layer, params = parts.stacked(members)
    if (skip := field(document, "in_skip", int, 0)) not in (0, 1):
        raise Refusal(f"`in_skip` must be 0 or 1, got {skip}")
    model = Skip(layer, 1) if skip else layer, params
    before, after = _gain(document, "in_gain", 1, inputs), _gain(document, "out_gain", outputs, outputs)
    return parts.stacked(before | ({"model": model} if skip else members) | after) if before or after else model


def _gain(document: dict[str, Any], name: str, scaled: int, width: int) -> dict[str, Part]:
    """A member that scales the first few features, or none for a gain of 0 dB."""
    decibels = field(document, name, float, 0.0)
    if abs(decibels) > _MAX_DECIBELS:
        raise Refusal(f"`{name}` is in dB, and {decibels} is no gain")
    w = np.array([10 ** (decibels / 20)] * scaled + [1] * (width - scaled), np.float32)
    return {name: (FrozenScale(), parts.parameters(w=w, b=np.zeros_like(w)))} if decibels else {}
