"""Writes a network as the list that Keras's `set_weights` takes."""

from __future__ import annotations

import numpy as np

from funcrnn.interop.errors import Refusal, warn
from funcrnn.interop.keras.layout import GATES, MERGES
from funcrnn.interop.network import recurrence as form
from funcrnn.interop.network.recurrence import Backwards, BothDirections, Chain, Feedforward, Network, Recurrence


def weight_list(network: Network) -> list[np.ndarray]:
    """The arrays in the order of `get_weights`."""
    if isinstance(network, Feedforward):
        return list(network.arrays.values())
    if isinstance(network, Chain):
        return [array for own in network.map(weight_list).values() for array in own]
    if isinstance(network, Backwards):
        if not network.running_order:
            raise Refusal("Keras cannot express `reverse` without running_order=True: `go_backwards` flips its outputs")
        if not network.padding:
            warn(
                "with a mask, Keras's `go_backwards` puts a row's outputs at other steps than `reverse` does; "
                "in Keras, run rows without padding, or use only the last output"
            )
        return weight_list(network.network)
    if isinstance(network, BothDirections):
        if network.merge not in MERGES.values():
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
    return [form.regate(array, form.GATES[cell.kind], GATES[cell.kind]) for array in arrays]
