"""A recurrent layer in its place in a model: with its mask, its dropout, its state's wires and its last step."""

from __future__ import annotations

from typing import Any

from funcrnn.cell import Layer
from funcrnn.compose.direction import Reverse, bidirectional
from funcrnn.compose.freezing import freeze
from funcrnn.compose.weight_noise import recurrent_dropout
from funcrnn.interop.errors import Refusal
from funcrnn.interop.keras import layout
from funcrnn.interop.keras.whole.builder import KerasTensor
from funcrnn.interop.keras.whole.site import CallSite
from funcrnn.interop.network import recurrence as form
from funcrnn.interop.network.layers import to_layer
from funcrnn.interop.network.masking import Masked
from funcrnn.interop.network.recurrence import Backwards, BothDirections, Chain, Network
from funcrnn.interop.network.state_wires import StateWires
from funcrnn.layers.dropout import Dropout
from funcrnn.layers.pool import Last


def recurrent(site: CallSite) -> list[KerasTensor]:
    (x, *first_state), version = site.inputs, site.stored.version
    direction = layout.directions_of(site.entry.layer)[0]
    config, cell = direction["config"], layout.cells_of(direction)[0]["config"]
    network, every_step = _network(site), config.get("return_sequences", False)
    directions = _directions(network)
    _check(x, config, directions)
    widths, state = _output_widths(network), _state_widths(directions)
    if first_state and [each.shape for each in first_state] != [(width,) for width in state]:
        raise Refusal(f"its first state has the shapes {[each.shape for each in first_state]}, for widths of {state}")
    has_state_wires = bool(first_state or config.get("return_state"))
    if has_state_wires and any(isinstance(each, Chain) for each in directions):
        raise Refusal("it passes on the state of stacked cells")

    zeros = every_step and version.bidirectional_zeros if len(directions) > 1 else config.get("zero_output_for_mask")
    layer = _layer(network, cell.get("recurrent_dropout") or 0, bool(zeros) if x.mask else None)
    if version.is_frozen([not site.entry.frozen, True]):  # by a model around it
        layer = freeze(layer)
    rate = cell.get("dropout")
    sequences = [site.add(Dropout(rate, variational=True), x.wire, suffix="dropout") if rate else x.wire]
    sequences += [x.mask] if x.mask else []
    layer = StateWires(layer, sequences=len(sequences)) if has_state_wires else layer
    ports = len(widths) + len(state) * has_state_wires
    node = site.add(layer, *sequences, *(each.wire for each in first_state), params=to_layer(network)[1], ports=ports)
    wires = [f"{node}.{port}" for port in range(ports)] if ports > 1 else [node]

    mask = x.mask if version.passes_masks_on else None
    outputs = [
        KerasTensor(wire, (x.shape[0], width), mask)
        if every_step
        else KerasTensor(site.add(Last(), wire, suffix="last"), (width,))
        for wire, width in zip(wires, widths, strict=False)
    ]
    final = [KerasTensor(wire, (width,)) for wire, width in zip(wires[len(widths) :], state, strict=False)]
    return outputs + (final if config.get("return_state") else [])


def _network(site: CallSite) -> Network:
    """A layer that several models share is stored once."""
    networks, names = site.stored.networks, site.entry.names
    shared = (network for name, network in networks.items() if name.rpartition("/")[2] == names[-1])
    if (network := networks.get("/".join(names)) or next(shared, None)) is None:
        raise Refusal("it has no weights in the file; was the model built?")
    return network


def _check(x: KerasTensor, config: dict[str, Any], directions: list[Network]) -> None:
    if config.get("time_major"):
        raise Refusal("it is time-major, and a model's layers must have the batch axis first")
    width = len(form.leaves(directions[0])[0].w)
    if len(x.shape) != 2 or x.shape[1] not in (None, width):
        raise Refusal(f"it takes a sequence of {width} features, and is given the shape {x.shape}")


def _layer(network: Network, rate: float, zeros: bool | None) -> Layer:
    """`zeros` is None where there is no mask."""
    match network:
        case Backwards(inner):
            return Reverse(_layer(inner, rate, zeros), running_order=True)
        case BothDirections(forward, backward, merge):
            return bidirectional(_layer(forward, rate, zeros), _layer(backward, rate, zeros), merge=merge)
    cell = to_layer(network)[0]
    cell = recurrent_dropout(cell, rate) if rate else cell
    return cell if zeros is None else Masked(cell, zeros=zeros)


def _directions(network: Network) -> list[Network]:
    network = network.network if isinstance(network, Backwards) else network
    return [network.forward, network.backward] if isinstance(network, BothDirections) else [network]


def _output_widths(network: Network) -> list[int]:
    widths = [form.leaves(direction)[-1].size for direction in _directions(network)]
    merge = getattr(network.network if isinstance(network, Backwards) else network, "merge", None)
    return widths if merge == form.both else [sum(widths) if merge == "concat" else widths[0]]


def _state_widths(directions: list[Network]) -> list[int]:
    return [cell.size for each in directions for cell in form.leaves(each) for _ in range(1 + (cell.kind == "lstm"))]
