"""Keras's layers, whichever file they came from: matrices are (D, GH), and the GRU's order is z, r, n."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from funcrnn.interop.errors import Refusal, about
from funcrnn.interop.keras.versions import KerasVersion
from funcrnn.interop.network import recurrence as form
from funcrnn.interop.network.contents import Choices
from funcrnn.interop.network.recurrence import Backwards, BothDirections, Network, Recurrence, chosen
from funcrnn.layers.activation import Activation

KINDS = {
    **dict.fromkeys(["SimpleRNN", "SimpleRNNCell"], "elman"),
    **dict.fromkeys(["GRU", "GRUCell", "CuDNNGRU"], "gru"),
    **dict.fromkeys(["LSTM", "LSTMCell", "CuDNNLSTM"], "lstm"),
}
_WRAPPERS = ("RNN", "Bidirectional", "StackedRNNCells")
GATES = {"elman": "h", "gru": "zrn", "lstm": "ifgo"}
MERGES = {"concat": "concat", "sum": "sum", "mul": "product", "ave": "mean", None: form.both}

LayerConfig = dict[str, Any]
"""A serialised layer, `{"class_name": ..., "config": {...}}`. Whatever it lacks is inferred or left to the caller."""


def bare_layer(cell_counts: Sequence[int]) -> LayerConfig:
    """The layer of a file that holds weights alone, from the number of cells in each of its directions."""
    directions = [{"config": {"cell": {"config": {"cells": [{"config": {}}] * count}}}} for count in cell_counts]
    if len(directions) == 1:
        return directions[0]
    return {"class_name": "Bidirectional", "config": {"layer": directions[0], "backward_layer": directions[1]}}


def cell_count(layer: LayerConfig) -> int:
    return sum(len(cells_of(direction)) for direction in directions_of(layer))


def directions_of(layer: LayerConfig) -> list[LayerConfig]:
    if layer.get("class_name") != "Bidirectional":
        return [layer]
    forward = layer["config"]["layer"]
    return [forward, layer["config"].get("backward_layer") or forward]


def cells_of(direction: LayerConfig) -> list[LayerConfig]:
    cell = direction["config"]["cell"] if direction.get("class_name") in ("RNN", None) else direction
    return cell["config"]["cells"] if cell.get("class_name") in ("StackedRNNCells", None) else [cell]


def is_built_in(layer: LayerConfig) -> bool:
    """Users call their own classes RNN and LSTMCell too. Older files do not record a class's module."""
    return str(layer.get("module", "keras")).partition(".")[0] in ("keras", "tf_keras")


def check_supported(layer: LayerConfig) -> None:
    _check_class(layer, *_WRAPPERS)
    for direction in directions_of(layer):
        _check_class(direction, *_WRAPPERS)
        for cell in cells_of(direction):
            _check_class(cell)


def _check_class(layer: LayerConfig, *wrappers: str) -> None:
    name = layer.get("class_name")
    known = name in (*KINDS, *wrappers)
    if name is not None and not (known and is_built_in(layer)):
        what = f"custom {name}" if known else name
        raise Refusal(f"it is a {what}, and only Keras's own SimpleRNN, GRU and LSTM can be read")


@dataclasses.dataclass(frozen=True)
class KerasLayerReader:
    """Turns one serialised layer and its weights into a network."""

    name: str
    version: KerasVersion
    choices: Choices

    def network(
        self, layer: LayerConfig, weights: Sequence[Sequence[np.ndarray]], frozen: Sequence[tuple[str, ...]]
    ) -> Network:
        """For each cell, the forward direction's first, `weights` has its arrays and `frozen` those not to train."""
        with about(f"layer {self.name!r}"):
            check_supported(layer)
            if len(weights) != cell_count(layer):
                raise Refusal(f"it has {cell_count(layer)} cells, but weights for {len(weights)}; was the model built?")
            remaining = zip(weights, frozen, strict=True)
            network, *backward = (self._direction(direction, remaining) for direction in directions_of(layer))
            if backward:
                network = BothDirections(network, backward[0], self._merge(layer["config"]))
            if not self._goes_backwards(directions_of(layer)[0]):
                return network
            zeros = backward or layer["config"].get("zero_output_for_mask")
            return Backwards(network, running_order=True, padding="zeros" if zeros else "repeat")

    def _goes_backwards(self, layer: LayerConfig) -> bool:
        if "class_name" in layer:
            return bool(layer["config"].get("go_backwards"))
        return self.choices.take(self.name, "go_backwards", False)

    def _direction(self, layer: LayerConfig, remaining: Iterator[tuple[Sequence[np.ndarray], Any]]) -> Network:
        cells: list[Network] = []
        width: int | str = "D"
        for settings in cells_of(layer):
            weights, frozen = next(remaining)
            cell = dataclasses.replace(self._cell(settings, weights, width), frozen=frozen)
            cells.append(cell)
            width = cell.size
        return form.chain(cells)

    def _merge(self, config: dict[str, Any]) -> Any:
        merge = config["merge_mode"] if "merge_mode" in config else self.choices.take(self.name, "merge", "concat")
        if callable(merge) or merge in MERGES.values():
            return merge
        if merge not in list(MERGES):
            raise Refusal(f'the merge must be "concat", "sum", "mul", "ave" or a function, got {merge!r}')
        return MERGES[merge]

    def _cell(self, layer: LayerConfig, weights: Sequence[np.ndarray], width: int | str) -> Recurrence:
        config = layer["config"]
        if len(weights) not in ((2 + bool(config["use_bias"]),) if "use_bias" in config else (2, 3)):
            raise Refusal(f"a cell has two kernels and, with use_bias, a bias; got {len(weights)} arrays")
        w, u, *bias = weights
        kind = form.kind_from_shape("recurrent_kernel", u.shape, gates_axis=1)
        if "class_name" in layer:
            kind, units = KINDS[layer["class_name"]], config["units"]
            form.expect_shape("recurrent_kernel", u, int(units), len(GATES[kind]) * int(units))
        form.expect_shape("kernel", w, width, u.shape[1])
        cudnn_bias = kind != "elman" and bias and bias[0].shape == (2 * u.shape[1],)
        if cudnn_bias and layer.get("class_name", "CuDNN").startswith("CuDNN"):
            return _cudnn_cell(kind, w, u, bias[0])
        reset = self._reset(layer, bias) if kind == "gru" else "after"
        if bias:
            form.expect_shape("bias", bias[0], *(2,) * (kind == "gru" and reset == "after"), u.shape[1])
        biases = np.atleast_2d(bias[0]) if bias else ()
        return form.recurrence(GATES[kind], w, u, *biases, reset=reset, activations=self._activations(kind, config))

    def _reset(self, layer: LayerConfig, bias: list[np.ndarray]) -> str:
        if "class_name" in layer:
            return "after" if layer["config"].get("reset_after") else "before"
        if bias:
            return "after" if bias[0].ndim == 2 else "before"
        return form.checked_reset(self.choices.take(self.name, "reset", self.version.reset))

    def _activations(self, kind: str, config: dict[str, Any]) -> tuple[Activation, ...]:
        activation = self._activation(config.get("activation", ...), "activation", "tanh")
        if kind == "elman":
            return (activation,)
        gates = self._activation(
            config.get("recurrent_activation", ...), "gate_activation", self.version.gate_activation
        )
        return form.activations(kind, gates, activation)

    def _activation(self, recorded: Any, setting: str, default: str) -> Activation:
        names = self.version.activations
        if callable(recorded):
            return chosen(recorded)
        if recorded is None or recorded in list(names):
            return names[recorded or "linear"]
        choice = self.choices.take(self.name, setting, default if recorded is ... else None)
        if choice is None:
            label = custom_name(recorded)
            raise Refusal(f"its {setting} {label!r} is not one that funcrnn knows; pass a JAX function as `{setting}=`")
        return names[choice] if choice in list(names) else chosen(choice)


def custom_name(recorded: Any) -> Any:
    if not isinstance(recorded, dict):
        return recorded
    return recorded["config"] if isinstance(recorded.get("config"), str) else recorded.get("class_name")


def _cudnn_cell(kind: str, w: np.ndarray, u: np.ndarray, bias: np.ndarray) -> Recurrence:
    """cuDNN reads each gate's block of memory as (H, D), and keeps two biases."""
    gates = len(GATES[kind])
    w = np.hstack([block.reshape(block.shape[::-1]).T for block in np.hsplit(w, gates)])
    u = np.hstack([block.T for block in np.hsplit(u, gates)])
    return form.recurrence(GATES[kind], w, u, *np.split(bias, 2))


def from_arrays(arrays: list[np.ndarray], choices: Choices) -> Network:
    return KerasLayerReader("", KerasVersion.of("3"), choices).network(bare_layer([1]), [arrays], [()])
