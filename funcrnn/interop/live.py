"""Objects of other libraries, and bare arrays in their layouts."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

import numpy as np

from funcrnn.interop import jax_libraries, keras_layout, keras_live, onnx_layout, torch_layout
from funcrnn.interop import recurrence as form
from funcrnn.interop.activations import chosen
from funcrnn.interop.choices import Choices
from funcrnn.interop.errors import Refusal
from funcrnn.interop.files import Contents, check_depth
from funcrnn.interop.keras_layout import Dialect, Reader
from funcrnn.interop.recurrence import Network, Recurrence

# Each layout's arrays in order, and how many of them may be given.
_LAYOUTS = {
    "torch": ("weight_ih, weight_hh[, bias_ih, bias_hh][, weight_hr]", (2, 3, 4, 5)),
    "keras": ("kernel, recurrent_kernel[, bias]", (2, 3)),
    "onnx": ("W, R[, B[, P]]", (2, 3, 4)),
    "flax": ("input kernel, recurrent kernel[, bias[, the bias of hn]]", (2, 3, 4)),
    "equinox": ("weight_ih, weight_hh[, bias[, bias_n]]", (2, 3, 4)),
    "haiku": ("w, b of an LSTM, or w_i, w_h, b of a GRU", (2, 3)),
}


def is_model(model: Any) -> bool:
    return isinstance(model, Mapping) or bool(keras_live.library_of(model)) or _comes_from(model, "torch")


def holds_weights(model: Any) -> bool:
    return is_model(model) or _comes_from(model, "equinox", "flax.nnx")


def _comes_from(model: Any, *packages: str) -> bool:
    return any(f"{owner.__module__}.".startswith(f"{name}.") for owner in type(model).__mro__ for name in packages)


def contents(model: Any) -> Contents:
    """A state dict, a PyTorch module, or a Keras layer or model."""
    if isinstance(model, Mapping):
        return torch_layout.contents(dict(_flattened(model, "", 0)))
    if keras_live.library_of(model):
        return keras_live.contents(model)
    if not hasattr(model, "named_modules"):
        raise Refusal("it is not a module or a state dict; for one layer's bare tensors, use `from_arrays`")
    members = model.named_modules(remove_duplicate=False)
    known = {name: each.nonlinearity for name, each in members if getattr(each, "nonlinearity", "") in ("tanh", "relu")}
    return torch_layout.contents(dict(_flattened(model.state_dict(), "", 0)), known)


def _flattened(tree: Any, prefix: str, depth: int) -> Any:
    check_depth(depth)
    for key, value in tree.items() if isinstance(tree, Mapping) else enumerate(tree):
        if isinstance(value, (Mapping, list, tuple)):
            yield from _flattened(value, f"{prefix}{key}.", depth + 1)
        elif hasattr(value, "shape"):
            yield f"{prefix}{key}", functools.partial(_as_array, f"{prefix}{key}", value)


def _as_array(name: str, value: Any) -> np.ndarray:
    """A copy, so that further training in the other library changes nothing here."""
    if not hasattr(value, "detach"):
        return np.array(value)
    try:
        narrow = str(value.dtype).startswith(("torch.bfloat16", "torch.float8"))
        return np.array((value.float() if narrow else value).numpy(force=True))
    except (TypeError, RuntimeError, ValueError) as error:
        raise Refusal(f"{name!r} must be a dense tensor that holds its values: {error}") from error


def from_jax_library(cell: Any, params: Any) -> Recurrence:
    owner = cell if isinstance(cell, type) else type(cell)
    if isinstance(cell, type) and not owner.__module__.startswith("haiku"):
        raise Refusal(f"got the class {owner.__name__}; pass a layer that was made from it")
    match owner.__module__.partition(".")[0], owner.__name__:
        case "haiku", name if name in jax_libraries.HAIKU_CELLS:
            return jax_libraries.from_haiku(cell, params if isinstance(params, Mapping) else {})
        case "flax", name if name in jax_libraries.FLAX_CELLS:
            return jax_libraries.from_flax(cell, params)
        case "equinox", name if name in jax_libraries.EQUINOX_CELLS:
            return jax_libraries.from_equinox(cell.weight_ih, cell.weight_hh, cell.bias, getattr(cell, "bias_n", None))
    raise Refusal(
        f"a {owner.__module__}.{owner.__name__} is not a built-in RNN, GRU or LSTM of PyTorch, Keras, Flax, Equinox or "
        "Haiku; pass the cell itself, or run any JAX cell under `fr.unroll` as a function of (params, x, state)"
    )


def from_arrays(layout: str, given: tuple[Any, ...], choices: Choices) -> Network:
    if layout not in _LAYOUTS:
        raise Refusal(f"the layout must be one of {', '.join(_LAYOUTS)}; got {layout!r}")
    while given and given[-1] is None:  # a layer without a bias
        given = given[:-1]
    if len(given) not in _LAYOUTS[layout][1]:
        raise Refusal(f"the {layout} layout takes the arrays {_LAYOUTS[layout][0]}; got {len(given)}")
    arrays = [_as_array(f"array {index}", array) for index, array in enumerate(given)]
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
