"""Keras's layers, in and out, whichever file they came from: matrices are (D, GH), and the GRU's order is z, r, n."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from funcrnn.interop import recurrence as form
from funcrnn.interop.activations import KERAS_2, KERAS_3, chosen
from funcrnn.interop.choices import Choices
from funcrnn.interop.errors import Refusal, about
from funcrnn.interop.recurrence import Backwards, Chain, Network, Pair, Recurrence, Stateless
from funcrnn.layers.activation import Activation

KINDS = {
    **dict.fromkeys(["SimpleRNN", "SimpleRNNCell"], "elman"),
    **dict.fromkeys(["GRU", "GRUCell", "CuDNNGRU"], "gru"),
    **dict.fromkeys(["LSTM", "LSTMCell", "CuDNNLSTM"], "lstm"),
}
_WRAPPERS = ("RNN", "Bidirectional", "StackedRNNCells")
_GATES = {"elman": "h", "gru": "zrn", "lstm": "ifgo"}
_MERGES = {"concat": "concat", "sum": "sum", "mul": "product", "ave": "mean", None: form.both}

Layer = dict[str, Any]
"""A serialised layer, `{"class_name": ..., "config": {...}}`. Whatever it lacks is inferred or left to the caller."""


@dataclasses.dataclass(frozen=True)
class Dialect:
    """What differs between versions of Keras."""

    activations: dict[str, Activation]
    gate_activation: str = "sigmoid"
    reset: str = "after"

    @classmethod
    def of(cls, version: str) -> Dialect:
        numbers = tuple(int(number) for number in re.findall(r"\d{1,4}", version)[:2])
        if numbers >= (3,):
            return cls(KERAS_3)
        if numbers >= (2, 4) or version in ("2.2.4-tf", "2.3.0-tf"):  # TensorFlow 2
            return cls(KERAS_2)
        return cls(KERAS_2, "sigmoid" if numbers >= (2, 3) else "hard_sigmoid", "before")


def bare_layer(cell_counts: Sequence[int]) -> Layer:
    """The layer of a file that holds weights alone, from the number of cells in each of its directions."""
    directions = [{"config": {"cell": {"config": {"cells": [{"config": {}}] * count}}}} for count in cell_counts]
    if len(directions) == 1:
        return directions[0]
    return {"class_name": "Bidirectional", "config": {"layer": directions[0], "backward_layer": directions[1]}}


def cell_count(layer: Layer) -> int:
    return sum(len(cells_of(direction)) for direction in directions_of(layer))


def directions_of(layer: Layer) -> list[Layer]:
    if layer.get("class_name") != "Bidirectional":
        return [layer]
    forward = layer["config"]["layer"]
    return [forward, layer["config"].get("backward_layer") or forward]


def cells_of(direction: Layer) -> list[Layer]:
    cell = direction["config"]["cell"] if direction.get("class_name") in ("RNN", None) else direction
    return cell["config"]["cells"] if cell.get("class_name") in ("StackedRNNCells", None) else [cell]


def is_built_in(layer: Layer) -> bool:
    """Users call their own classes RNN and LSTMCell too. Older files do not record a class's module."""
    return str(layer.get("module", "keras")).partition(".")[0] in ("keras", "tf_keras")


def check_supported(layer: Layer) -> None:
    _check_class(layer, *_WRAPPERS)
    for direction in directions_of(layer):
        _check_class(direction, *_WRAPPERS)
        for cell in cells_of(direction):
            _check_class(cell)


def _check_class(layer: Layer, *wrappers: str) -> None:
    name = layer.get("class_name")
    known = name in (*KINDS, *wrappers)
    if name is not None and not (known and is_built_in(layer)):
        what = f"custom {name}" if known else name
        raise Refusal(f"it is a {what}, and only Keras's own SimpleRNN, GRU and LSTM can be read")


@dataclasses.dataclass(frozen=True)
class Reader:
    """Turns one serialised layer and its weights into a network."""

    name: str
    dialect: Dialect
    choices: Choices

    def network(self, layer: Layer, weights: Sequence[Sequence[np.ndarray]]) -> Network:
        """`weights` has a list of arrays for each cell, the forward direction's first."""
        with about(f"layer {self.name!r}"):
            check_supported(layer)
            if len(weights) != cell_count(layer):
                raise Refusal(f"it has {cell_count(layer)} cells, but weights for {len(weights)}; was the model built?")
            remaining = iter(weights)
            network, *backward = (self._direction(direction, remaining) for direction in directions_of(layer))
            if backward:
                network = Pair(network, backward[0], self._merge(layer["config"]))
            return Backwards(network, running_order=True) if self._goes_backwards(directions_of(layer)[0]) else network

    def _goes_backwards(self, layer: Layer) -> bool:
        if "class_name" in layer:
            return bool(layer["config"].get("go_backwards"))
        return self.choices.take(self.name, "go_backwards", False)

    def _direction(self, layer: Layer, weights: Iterator[Sequence[np.ndarray]]) -> Network:
        cells: list[Network] = []
        width: int | str = "D"
        for settings in cells_of(layer):
            cell = self._cell(settings, next(weights), width)
            cells.append(cell)
            width = cell.size
        return form.chain(cells)

    def _merge(self, config: dict[str, Any]) -> Any:
        merge = config["merge_mode"] if "merge_mode" in config else self.choices.take(self.name, "merge", "concat")
        if callable(merge) or merge in _MERGES.values():
            return merge
        if merge not in list(_MERGES):
            raise Refusal(f'the merge must be "concat", "sum", "mul", "ave" or a function, got {merge!r}')
        return _MERGES[merge]

    def _cell(self, layer: Layer, weights: Sequence[np.ndarray], width: int | str) -> Recurrence:
        config = layer["config"]
        if len(weights) not in ((2 + bool(config["use_bias"]),) if "use_bias" in config else (2, 3)):
            raise Refusal(f"a cell has two kernels and, with use_bias, a bias; got {len(weights)} arrays")
        w, u, *bias = weights
        kind = form.kind_from_shape("recurrent_kernel", u.shape, gates_axis=1)
        if "class_name" in layer:
            kind, units = KINDS[layer["class_name"]], config["units"]
            form.expect_shape("recurrent_kernel", u, int(units), len(_GATES[kind]) * int(units))
        form.expect_shape("kernel", w, width, u.shape[1])
        cudnn_bias = kind != "elman" and bias and bias[0].shape == (2 * u.shape[1],)
        if cudnn_bias and layer.get("class_name", "CuDNN").startswith("CuDNN"):
            return _cudnn_cell(kind, w, u, bias[0])
        reset = self._reset(layer, bias) if kind == "gru" else "after"
        if bias:
            form.expect_shape("bias", bias[0], *(2,) * (kind == "gru" and reset == "after"), u.shape[1])
        biases = np.atleast_2d(bias[0]) if bias else ()
        return form.recurrence(_GATES[kind], w, u, *biases, reset=reset, activations=self._activations(kind, config))

    def _reset(self, layer: Layer, bias: list[np.ndarray]) -> str:
        if "class_name" in layer:
            return "after" if layer["config"].get("reset_after") else "before"
        if bias:
            return "after" if bias[0].ndim == 2 else "before"
        return form.checked_reset(self.choices.take(self.name, "reset", self.dialect.reset))

    def _activations(self, kind: str, config: dict[str, Any]) -> tuple[Activation, ...]:
        activation = self._activation(config.get("activation", ...), "activation", "tanh")
        if kind == "elman":
            return (activation,)
        gates = self._activation(
            config.get("recurrent_activation", ...), "gate_activation", self.dialect.gate_activation
        )
        return form.activations(kind, gates, activation)

    def _activation(self, recorded: Any, setting: str, default: str) -> Activation:
        names = self.dialect.activations
        if callable(recorded):
            return chosen(recorded)
        if recorded is None or recorded in list(names):
            return names[recorded or "linear"]
        choice = self.choices.take(self.name, setting, default if recorded is ... else None)
        if choice is None:
            label = _custom_name(recorded)
            raise Refusal(f"its {setting} {label!r} is not one that funcrnn knows; pass a JAX function as `{setting}=`")
        return chosen(choice, names)


def _custom_name(recorded: Any) -> Any:
    if not isinstance(recorded, dict):
        return recorded
    return recorded["config"] if isinstance(recorded.get("config"), str) else recorded.get("class_name")


def _cudnn_cell(kind: str, w: np.ndarray, u: np.ndarray, bias: np.ndarray) -> Recurrence:
    """cuDNN reads each gate's block of memory as (H, D), and keeps two biases."""
    gates = len(_GATES[kind])
    w = np.hstack([block.reshape(block.shape[::-1]).T for block in np.hsplit(w, gates)])
    u = np.hstack([block.T for block in np.hsplit(u, gates)])
    return form.recurrence(_GATES[kind], w, u, *np.split(bias, 2))


def weight_list(network: Network) -> list[np.ndarray]:
    """The arrays in the order of `get_weights`."""
    if isinstance(network, Stateless):
        return list(network.arrays.values())
    if isinstance(network, Chain):
        return [array for own in network.map(weight_list).values() for array in own]
    if isinstance(network, Backwards):
        if not network.running_order:
            raise Refusal("Keras cannot express `reverse` without running_order=True: `go_backwards` flips its outputs")
        return weight_list(network.network)
    if isinstance(network, Pair):
        if network.merge not in _MERGES.values():
            raise Refusal(f"Keras cannot express merge={network.merge!r} in its Bidirectional layer")
        return weight_list(network.forward) + weight_list(network.backward)
    return _weights(network)


def _weights(cell: Recurrence) -> list[np.ndarray]:
    form.refuse_features(cell, "Keras", supported={'reset="before"'})
    if cell.kind == "lstm" and cell.activations[1] != cell.activations[2]:
        raise Refusal("Keras cannot express an LSTM whose candidate and output have different activations")
    arrays = [cell.w, cell.u]
    if cell.b is not None:
        arrays.append(cell.b if cell.b_hn is None else form.two_biases(cell))
    return [form.regate(array, form.GATES[cell.kind], _GATES[cell.kind]) for array in arrays]
