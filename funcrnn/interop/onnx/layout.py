"""ONNX's recurrent nodes, in and out: matrices are (directions, GH, D), in the orders i, o, f, g and z, r, n."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from funcrnn.interop.errors import Refusal
from funcrnn.interop.network import recurrence as form
from funcrnn.interop.network.contents import Choices
from funcrnn.interop.network.recurrence import Backwards, BothDirections, Network, Recurrence
from funcrnn.layers.activation import Activation

KINDS = {"RNN": "elman", "GRU": "gru", "LSTM": "lstm"}
_GATES = {"elman": "h", "gru": "zrn", "lstm": "iofg"}
_ATTRIBUTES = {"activations", "activation_alpha", "activation_beta", "clip", "direction", "hidden_size"}
_OWN_ATTRIBUTES = {"elman": set(), "gru": {"linear_before_reset"}, "lstm": {"input_forget"}}
# Of the cells that are written as a node. It could have peepholes and coupled gates too, but OpenVINO ignores those.
_FEATURES = {"no bias", 'reset="before"', "clipped gates"}
NO_CLIP = float(np.finfo(np.float32).max)
_SHAPE_ATTRIBUTES = {"layout", "output_sequence"}  # of the node's inputs and outputs: the weights are the same

# Our name for each of ONNX's, and the defaults of its alpha and beta. None has no default.
_ACTIVATIONS: dict[str, tuple[str, tuple[float | None, ...]]] = {
    "Relu": ("relu", ()),
    "Tanh": ("tanh", ()),
    "Sigmoid": ("sigmoid", ()),
    "Softsign": ("softsign", ()),
    "Softplus": ("softplus", ()),
    "Elu": ("elu", (1.0,)),
    "LeakyRelu": ("leaky_relu", (0.01,)),
    "ThresholdedRelu": ("thresholded_relu", (1.0,)),
    "Affine": ("affine", (1.0, 0.0)),
    "HardSigmoid": ("hard_sigmoid", (0.2, 0.5)),
    "ScaledTanh": ("scaled_tanh", (None, None)),
}
_NAMES = {ours: name for name, (ours, _) in _ACTIVATIONS.items()}


def from_node(kind: str, attributes: Mapping[str, Any], weights: Mapping[str, np.ndarray]) -> Network:
    """`weights` has W and R. It may have B and P, and the parts h and c of a first state, each (directions, H)."""
    if unknown := set(attributes) - _ATTRIBUTES - _OWN_ATTRIBUTES[kind] - _SHAPE_ATTRIBUTES:
        raise Refusal(f"the attributes {sorted(unknown)} are not ones that ONNX gives this node")
    direction = attributes.get("direction", "forward")
    if direction not in ("forward", "reverse", "bidirectional"):
        raise Refusal(f'direction must be "forward", "reverse" or "bidirectional", got {direction!r}')
    count = 2 if direction == "bidirectional" else 1
    _check_shapes(weights, count, len(_GATES[kind]), attributes.get("hidden_size"))
    clip = attributes.get("clip")
    if clip is not None and not clip > 0:
        raise Refusal(f"clip must be positive, got {clip}")
    settings = {
        "clip": None if clip == NO_CLIP else clip,
        "coupled": bool(attributes.get("input_forget")),
        "reset": "before" if kind == "gru" and not attributes.get("linear_before_reset") else "after",
    }
    cells = [
        _cell(kind, {name: array[index] for name, array in weights.items()}, settings | {"activations": activations})
        for index, activations in enumerate(_activations(kind, attributes, count))
    ]
    return BothDirections(*cells) if count == 2 else Backwards(cells[0]) if direction == "reverse" else cells[0]


def from_arrays(arrays: list[np.ndarray], choices: Choices) -> Network:
    form.expect_shape("R", arrays[1], "directions", "GH", "H")
    kind = form.kind_from_shape("each direction of R", arrays[1].shape[1:], gates_axis=0)
    attributes: dict[str, Any] = {"direction": "bidirectional" if len(arrays[1]) == 2 else "forward"}
    if kind == "gru":
        attributes["linear_before_reset"] = form.checked_reset(choices.take("", "reset", "before")) == "after"
    network: Any = from_node(kind, attributes, dict(zip("WRBP", arrays, strict=False)))
    if isinstance(network, Recurrence):
        return choices.with_activations(network)
    return BothDirections(choices.with_activations(network.forward), choices.with_activations(network.backward))


def _check_shapes(weights: Mapping[str, np.ndarray], directions: int, gates: int, declared: Any) -> None:
    form.expect_shape("R", weights["R"], directions, "GH", "H")
    if "P" in weights and gates != 4:
        raise Refusal("only an LSTM has peepholes, P")
    size = weights["R"].shape[2] if declared is None else int(declared)
    shapes = {"R": (gates * size, size), "W": (gates * size, "D"), "B": (2 * gates * size,), "P": (3 * size,)}
    for name, array in weights.items():
        form.expect_shape(name, array, directions, *shapes.get(name, (size,)))


def _cell(kind: str, weights: dict[str, np.ndarray], settings: dict[str, Any]) -> Recurrence:
    biases = np.split(weights["B"], 2) if "B" in weights else ()
    peephole = form.regate(form.floats(weights["P"]), "iof", "ifo") if "P" in weights else None
    if "h" in weights or "c" in weights:
        nothing = np.zeros_like(weights["R"][0])
        settings["first_state"] = {
            part: form.floats(weights.get(part, nothing)) for part in "hc"[: 1 + (kind == "lstm")]
        }
    return form.recurrence(_GATES[kind], weights["W"].T, weights["R"].T, *biases, peephole=peephole, **settings)


def _activations(kind: str, attributes: Mapping[str, Any], directions: int) -> list[tuple[Any, ...]]:
    defaults = form.DEFAULT_ACTIVATIONS[kind]
    names, each = attributes.get("activations"), len(defaults)
    if not names:
        return [defaults] * directions
    if len(names) != each * directions and (kind, len(names)) != ("elman", 2):  # RNN's own default lists two
        raise Refusal(f"activations must list {each} for each direction, got {names}")
    constants = iter(attributes.get("activation_alpha", ())), iter(attributes.get("activation_beta", ()))
    activations = [_activation(name, constants) for name in names]
    return [tuple(activations[each * index : each * (index + 1)]) for index in range(directions)]


def _activation(name: str, constants: Sequence[Iterator[float]]) -> Activation:
    """Each activation takes the next alpha and the next beta only if it has one."""
    known = {key.lower(): value for key, value in _ACTIVATIONS.items()}
    if name.lower() not in known:
        raise Refusal(f"the activation {name!r} is not one of ONNX's: {', '.join(_ACTIVATIONS)}")
    ours, defaults = known[name.lower()]
    values = [next(given, default) for given, default in zip(constants, defaults, strict=False)]
    if None in values:
        raise Refusal(f"{name} has no default alpha and beta, and the node gives none")
    return Activation(ours, *values)


@dataclasses.dataclass(frozen=True)
class RecurrentNode:
    operator: str
    attributes: dict[str, Any]
    weights: dict[str, np.ndarray]


def has_node(cell: Recurrence) -> bool:
    names = {*_NAMES, "identity"} - {"softplus"}  # onnxruntime's overflows from 89 on
    named = all(each.name in names and each.clip is None for each in cell.activations)
    return named and set(cell.features) <= _FEATURES


def fit_one_node(forward: Recurrence, backward: Recurrence) -> bool:
    """A node's two directions share every setting but their activations."""
    return forward.like(dataclasses.replace(backward, activations=forward.activations))


def to_node(cells: Sequence[Recurrence], *, backwards: bool) -> RecurrentNode:
    """From one cell that has a node, or from two that fit one node."""
    first = cells[0]
    direction = "bidirectional" if len(cells) == 2 else "reverse" if backwards else "forward"
    attributes: dict[str, Any] = {"hidden_size": first.size, "direction": direction}
    if any(cell.activations != form.DEFAULT_ACTIVATIONS[cell.kind] for cell in cells):
        attributes |= _activation_attributes([activation for cell in cells for activation in cell.activations])
    if first.clip is not None:
        attributes["clip"] = float(first.clip)
    if first.kind == "gru":
        attributes["linear_before_reset"] = int(first.reset == "after")
    each = [_weights(cell) for cell in cells]
    operator = next(operator for operator, kind in KINDS.items() if kind == first.kind)
    return RecurrentNode(
        operator, attributes, {name: np.stack([weights[name] for weights in each]) for name in each[0]}
    )


def _weights(cell: Recurrence) -> dict[str, np.ndarray]:
    def regate(array: np.ndarray) -> np.ndarray:
        return form.regate(array, form.GATES[cell.kind], _GATES[cell.kind])

    weights = {"W": regate(cell.w).T, "R": regate(cell.u).T}
    if cell.b is not None:
        weights["B"] = regate(form.two_biases(cell)).ravel()
    return weights


def _activation_attributes(activations: list[Activation]) -> dict[str, Any]:
    activations = [Activation("affine") if each == Activation("identity") else each for each in activations]
    attributes = {
        "activations": [_NAMES[str(activation.name)] for activation in activations],
        "activation_alpha": [activation.alpha for activation in activations if activation.alpha is not None],
        "activation_beta": [activation.beta for activation in activations if activation.beta is not None],
    }
    return {name: values for name, values in attributes.items() if values}
