"""Writes a network as a PyTorch state dict."""

from __future__ import annotations

from typing import Any

import numpy as np

from funcrnn.interop.errors import Refusal
from funcrnn.interop.network import recurrence as form
from funcrnn.interop.network.recurrence import Backwards, BothDirections, Chain, Feedforward, Network, Recurrence
from funcrnn.layers.activation import Activation

TORCH_ACTIVATIONS = {name: Activation(name) for name in ("hard_sigmoid", "gelu", "leaky_relu", "elu")}


def state_dict(network: Network) -> dict[str, np.ndarray]:
    """A stack that one module can hold becomes that module. Any other has a module for each member, by name."""
    if isinstance(network, Backwards):
        raise Refusal("PyTorch cannot express a layer that runs backwards only; export the layer inside `reverse`")
    if isinstance(network, Feedforward):
        names = {"w": "weight", "b": "bias"}
        return {names[key]: array.T if network.kind == "affine" else array for key, array in network.arrays.items()}
    members = network.members.values() if isinstance(network, Chain) else [network]
    if "last" in (leaf.kind for leaf in form.leaves(network)) and _runs_both_ways(network):
        raise Refusal(
            "PyTorch cannot express `last` after `bidirectional`: `output[:, -1]` is another value. Export the model "
            "without `last`, and in PyTorch take `torch.cat([h_n[-2], h_n[-1]], -1)` in its place"
        )
    layers = [member for member in members if getattr(member, "kind", None) not in ("dropout", "last")]
    if isinstance(network, Chain) and not _fit_one_module(layers):
        return {f"{name}.{key}": array for name, own in network.map(state_dict).items() for key, array in own.items()}
    return {
        f"{key}_l{index}{suffix}": array
        for index, layer in enumerate(layers)
        for suffix, cell in zip(("", "_reverse"), _directions(layer), strict=False)
        for key, array in _weights(cell).items()
    }


def _runs_both_ways(network: Network) -> bool:
    if isinstance(network, Chain):
        return any(map(_runs_both_ways, network.members.values()))
    return isinstance(network, BothDirections)


def _fit_one_module(layers: list[Any]) -> bool:
    return _alike(
        [layer.forward for layer in layers] if all(isinstance(layer, BothDirections) for layer in layers) else layers
    )


def _alike(cells: list[Any]) -> bool:
    return all(isinstance(cell, Recurrence) and cell.like(cells[0]) for cell in cells)


def _directions(layer: Any) -> list[Any]:
    if not isinstance(layer, BothDirections):
        return [layer]
    if layer.merge != "concat":
        raise Refusal(f'PyTorch cannot express merge={layer.merge!r}: it joins two directions by "concat" alone')
    cells = [layer.forward, layer.backward]
    if not _alike(cells):
        raise Refusal("PyTorch cannot express a bidirectional layer unless it is two cells with the same settings")
    return cells


def _weights(cell: Recurrence) -> dict[str, np.ndarray]:
    form.refuse_features(cell, "PyTorch", supported={"a projection"})
    if cell.activations not in (form.DEFAULT_ACTIVATIONS[cell.kind], (form.RELU,)):
        names = ", ".join(map(form.name_of, cell.activations))
        raise Refusal(f"PyTorch cannot express the activations ({names}) in its {cell.kind} layer")
    weights = {"weight_ih": cell.w.T, "weight_hh": cell.u.T}
    if cell.b is not None:
        weights["bias_ih"], weights["bias_hh"] = form.two_biases(cell)
    if cell.projection is not None:
        weights["weight_hr"] = cell.projection.T
    return weights
