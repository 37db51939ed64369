"""The JSON of GuitarML and Automated-GuitarAmpModelling: a PyTorch RNN `rec`, a linear layer `lin`, and a skip."""

from __future__ import annotations

from typing import Any

from funcrnn.interop.audio.values import array, count, field, sample_rate
from funcrnn.interop.errors import Refusal, about
from funcrnn.interop.files.source import LazyArray, check_count
from funcrnn.interop.network import parts
from funcrnn.interop.network import recurrence as form
from funcrnn.interop.network.contents import ModelContents
from funcrnn.interop.network.layers import to_layer
from funcrnn.interop.network.pointwise import Skip
from funcrnn.interop.network.recurrence import Network, Recurrence

_KINDS = {"RNN": "elman", "GRU": "gru", "LSTM": "lstm"}


def contents(document: dict[str, Any]) -> ModelContents:
    config, state_dict = field(document, "model_data", dict), field(document, "state_dict", dict)
    tensors = {name: LazyArray(array, name, value) for name, value in state_dict.items()}

    def networks(*_: Any) -> dict[str, Network]:
        return {"rec": form.chain(list(_cells(config, tensors)))}

    def model() -> parts.Part:
        cells = _cells(config, tensors)
        with about("layer 'lin'"):
            bias = tensors["lin.bias"]() if "lin.bias" in tensors else None
            head = parts.dense(cells[-1].size, _read(tensors, "lin.weight").T, bias)
        if unread := [name for name, tensor in tensors.items() if not tensor.was_read]:
            raise Refusal(f"it also holds {unread[:4]}, for which a SimpleRNN has no place")
        members = {"rec": to_layer(form.chain(list(cells))), "lin": head}
        layer, params = parts.stacked(parts.rate_member(sample_rate(document)) | members)
        skip, inputs, outputs = field(config, "skip", int, 1), len(cells[0].w), head[1]["w"].shape[1]
        if skip < 0 or min(skip, inputs) not in (0, 1, outputs):
            raise Refusal(f"`skip` is {skip}, but it has {inputs} inputs to add to {outputs} outputs")
        return Skip(layer, skip) if skip else layer, params

    return ModelContents(tensors, networks, model=model, sample_rate=sample_rate(document))


def _cells(config: dict[str, Any], tensors: dict[str, LazyArray]) -> list[Recurrence]:
    if (name := field(config, "model", str, "SimpleRNN")) != "SimpleRNN":
        raise Refusal(f"it is a GuitarML model of the kind {name!r}; only SimpleRNN can be read")
    if (unit := field(config, "unit_type", str)) not in _KINDS:
        raise Refusal(f"its `unit_type` is {unit!r}, not one of {list(_KINDS)}")
    gates, size, width = form.GATES[_KINDS[unit]], count(config, "hidden_size"), count(config, "input_size")
    # The trainer records `num_layers`, but some of its versions build one layer whatever that says.
    depth = sum(name.startswith("rec.weight_ih_l") for name in tensors) or 1
    check_count(depth, "layers")
    cells = []
    for index in range(depth):
        shapes = {"weight_ih": (size if index else width,), "weight_hh": (size,), "bias_ih": (), "bias_hh": ()}
        arrays = [_read(tensors, f"rec.{part}_l{index}", len(gates) * size, *rest) for part, rest in shapes.items()]
        cells.append(form.recurrence(gates, *(each.T for each in arrays)))
    if unread := [name for name, tensor in tensors.items() if name.startswith("rec.") and not tensor.was_read]:
        raise Refusal(f"layer 'rec' also holds {unread[:4]}, for which a SimpleRNN has no place")
    return cells


def _read(tensors: dict[str, LazyArray], name: str, *shape: int) -> Any:
    if name not in tensors:
        raise Refusal(f"{name!r} is missing from its `state_dict`; the file is incomplete")
    value = tensors[name]()
    if shape:
        form.expect_shape(repr(name), value, *shape)
    return value
