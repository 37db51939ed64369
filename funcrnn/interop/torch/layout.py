"""PyTorch's state dicts: matrices are (GH, D), gates are in our order, and there are two biases."""

from __future__ import annotations

import dataclasses
import functools
import re
from collections import defaultdict
from collections.abc import Mapping
from typing import NoReturn

import numpy as np

from funcrnn.interop.errors import Refusal, about
from funcrnn.interop.files.source import MAX_DEPTH, LazyArray
from funcrnn.interop.network import recurrence as form
from funcrnn.interop.network.contents import Choices, ModelContents, StoredLayer, by_layer
from funcrnn.interop.network.recurrence import BothDirections, Network, Recurrence, chosen

# The short names, as in `enc_w_ih`, are the ones in PyTorch's equations.
_WEIGHT = re.compile(r"(?:(.*)[._/])?(w|b)(?:eight|ias)?_(ih|hh|hr)(?:_l(\d{1,4}))?(_reverse)?", re.DOTALL)
_OTHER_WEIGHT = re.compile(r"(?:(.*?)\.)??(?:parametrizations\.(\w+)\.original\d?|((?:weight|bias)\w*))", re.DOTALL)
_PACKED = re.compile(r"(?:(.*)\.)?(_all_weight_values\..*|_packed_weight_[ih]h|_frozen)", re.DOTALL)
_WHY_PACKED = "its weights are quantised, sparse or frozen; save the state dict from before quantising or freezing it"
_NORM = re.compile(r"norm|(?<![a-z])[lb]n(?![a-z])", re.IGNORECASE)

Direction = dict[str, LazyArray]
Module = dict[tuple[int, bool], Direction]


def contents(tensors: Mapping[str, LazyArray | None], activations: Mapping[str, str] | None = None) -> ModelContents:
    """`activations` has the nonlinearity of each RNN module for which it is known."""
    matches = {name: _PACKED.fullmatch(name) or _WEIGHT.fullmatch(name) for name in tensors}
    owners = {name: match[1] or "" for name, match in matches.items() if match}
    packed = {owner: StoredLayer({}, "packed", _WHY_PACKED) for name, owner in owners.items() if not tensors[name]}
    rest = {name: array for name, array in tensors.items() if owners.get(name) not in packed}
    arrays = {name: array for name, array in rest.items() if array}
    networks = functools.partial(_networks, arrays, activations or {})
    return ModelContents(tensors, networks, by_layer(rest) | packed, _no_architecture)


def _no_architecture() -> NoReturn:
    raise Refusal("PyTorch's weights come with no architecture, which is in the Python code of the model's `forward`")


def _networks(tensors: dict[str, LazyArray], activations: Mapping[str, str], choices: Choices) -> dict[str, Network]:
    tensors = _without_weight_drop(tensors)
    modules, networks = _modules(tensors), {}
    for name, further in _further_tensors(tensors, modules).items():
        choices.notes[name].append(
            f"it also holds {further[:4]}; if they act inside the recurrence, it is not the same"
        )
    for name, module in modules.items():
        with about(f"layer {name!r}"):
            networks[name] = _network(module, name, activations.get(name), choices)
    return networks


def _without_weight_drop(tensors: dict[str, LazyArray]) -> dict[str, LazyArray]:
    """AWD-LSTM trains `weight_hh_l0_raw`. The module's own weight is absent, or is the last draw of its dropout."""
    plain = dict(tensors)
    for raw in tensors:
        if raw.endswith("_raw") and _WEIGHT.fullmatch(name := raw.removesuffix("_raw")):
            wrapper, dot, own_name = name.rpartition(".")
            inside = f"{wrapper}{dot}module."  # fastai keeps it on a wrapper
            plain[inside + own_name if inside + "weight_ih_l0" in tensors else name] = plain.pop(raw)
    return plain


def _modules(tensors: dict[str, LazyArray]) -> dict[str, Module]:
    modules: dict[str, Module] = defaultdict(lambda: defaultdict(dict))
    for name, tensor in tensors.items():
        if match := _WEIGHT.fullmatch(name):
            prefix, what, side, layer, reverse = match.groups()
            direction = modules[prefix or ""][int(layer or 0), bool(reverse)]
            if direction.setdefault(f"{'weight' if what == 'w' else 'bias'}_{side}", tensor) is not tensor:
                raise Refusal(f"{name!r} is there twice, under two spellings; use `from_arrays` with the right one")
    return modules


def _further_tensors(tensors: dict[str, LazyArray], modules: dict[str, Module]) -> dict[str, list[str]]:
    """Those inside a recurrent module, where PyTorch's own have none. One that is surely part of a cell is refused."""
    further = defaultdict(list)
    for name in (name for name in tensors if not _WEIGHT.fullmatch(name)):
        match = _OTHER_WEIGHT.fullmatch(name)
        if match and ((match[1] or "") in modules or (match[2] or match[3]).startswith(("weight_ih", "weight_hh"))):
            raise Refusal(
                f"{name!r} is no weight of a plain PyTorch RNN, GRU or LSTM; remove pruning and weight normalisation "
                "before saving, or build the layer with `tensors` and `from_arrays`"
            )
        steps = name.split(".", MAX_DEPTH)
        for owner in filter(modules.__contains__, (".".join(steps[:end]) for end in range(len(steps)))):
            if _NORM.search(name, len(owner)):
                raise Refusal(
                    f"{name!r} is a normalisation inside a recurrent cell, and custom cells cannot be read; "
                    "write the cell's step, and take its weights from `tensors`"
                )
            further[owner].append(name)
    return further


def _network(module: Module, name: str, activation: str | None, choices: Choices) -> Network:
    directions = (False, True) if any(reverse for _, reverse in module) else (False,)
    members: list[Network] = []
    width: int | str = "D"
    for layer in range(max(module)[0] + 1):
        cells = []
        for reverse in directions:
            arrays = {key: read() for key, read in module.get((layer, reverse), {}).items()}
            cell = _from_weights(arrays, f"_l{layer}{'_reverse' * reverse}" if len(module) > 1 else "", width)
            width = cell.w.shape[0]
            cells.append(_with_activation(cell, name, choices, activation))
        members.append(BothDirections(*cells) if len(cells) == 2 else cells[0])
        width = sum(cell.u.shape[0] for cell in cells)
    return form.chain(members)


def from_arrays(arrays: list[np.ndarray], choices: Choices) -> Network:
    names = ["weight_ih", "weight_hh", *["bias_ih", "bias_hh"] * (len(arrays) > 3), "weight_hr"]
    return _with_activation(_from_weights(dict(zip(names, arrays, strict=False))), "", choices)


def _with_activation(cell: Recurrence, name: str, choices: Choices, known: str | None = None) -> Recurrence:
    if cell.kind != "elman":
        return cell
    activation = choices.recorded_activation(name, known) if known else choices.take(name, "activation", "tanh")
    return dataclasses.replace(cell, activations=(chosen(activation),))


def _from_weights(arrays: Mapping[str, np.ndarray], suffix: str = "", width: int | str = "D") -> Recurrence:
    """One direction of one layer. `suffix` completes the arrays' names in messages."""
    has_bias = "bias_ih" in arrays or "bias_hh" in arrays
    for key in ["weight_ih", "weight_hh", *["bias_ih", "bias_hh"] * has_bias]:
        if key not in arrays:
            raise Refusal(f"{key}{suffix} is missing; save the module's whole state dict")
    w, u, projection = arrays["weight_ih"], arrays["weight_hh"], arrays.get("weight_hr")
    if projection is None:
        kind = form.kind_from_shape(f"weight_hh{suffix}", u.shape, gates_axis=0)
    else:
        form.expect_shape(f"weight_hr{suffix}", projection, "P", "H")
        form.expect_shape(f"weight_hh{suffix}", u, 4 * projection.shape[1], projection.shape[0])
        kind, projection = "lstm", form.floats(projection).T
    form.expect_shape(f"weight_ih{suffix}", w, len(u), width)
    for key in ["bias_ih", "bias_hh"] * has_bias:
        form.expect_shape(key + suffix, arrays[key], len(u))
    biases = arrays.get("bias_ih"), arrays.get("bias_hh")
    return form.recurrence(form.GATES[kind], w.T, u.T, *biases, projection=projection)
