"""The form that every format is read into and written from: NumPy arrays in funcrnn's layout, and their settings."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

import chex
import jax.numpy as jnp
import numpy as np

from funcrnn.interop.errors import Refusal, about, warn
from funcrnn.layers.activation import Activation, as_activation
from funcrnn.layers.base import storable

TANH, SIGMOID, RELU = Activation("tanh"), Activation("sigmoid"), Activation("relu")
KINDS = {1: "elman", 3: "gru", 4: "lstm"}
GATES = {"elman": "h", "gru": "rzn", "lstm": "ifgo"}
DEFAULT_ACTIVATIONS = {"elman": (TANH,), "gru": (SIGMOID, TANH), "lstm": (SIGMOID, TANH, TANH)}


@dataclasses.dataclass(frozen=True)
class Recurrence:
    """One direction of one layer. `activations` are those of the gates, the candidate and the output.

    An LSTM has all four blocks here, even with coupled gates. `frozen` names the arrays that do not train.
    """

    kind: str
    w: np.ndarray
    u: np.ndarray
    activations: tuple[Activation, ...]
    b: np.ndarray | None = None
    b_hn: np.ndarray | None = None
    peephole: np.ndarray | None = None
    projection: np.ndarray | None = None
    reset: str = "after"
    coupled: bool = False
    clip: float | None = None
    first_state: dict[str, np.ndarray] | None = None
    frozen: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        width = len(GATES[self.kind]) * self.size
        chex.assert_shape([self.w, self.u], (None, width))
        if self.b is not None:
            chex.assert_shape(self.b, (width,))

    @property
    def size(self) -> int:
        return self.w.shape[1] // len(GATES[self.kind])

    @property
    def features(self) -> list[str]:
        """The names of whatever sets it apart from the plain cell, other than its activations."""
        present = {
            "no bias": self.b is None,
            "diagonal peepholes": self.peephole is not None and self.peephole.ndim == 1,
            "full peepholes": self.peephole is not None and self.peephole.ndim == 2,
            "a projection": self.projection is not None,
            'reset="before"': self.kind == "gru" and self.reset == "before",
            "coupled gates": self.coupled,
            "clipped gates": self.clip is not None,
        }
        return [name for name, holds in present.items() if holds]

    def like(self, other: Recurrence) -> bool:
        """Whether the two have the same settings. Their inputs' widths may differ."""
        first, second = ((c.kind, c.u.shape, c.activations, c.clip, c.features) for c in (self, other))
        return first == second


@dataclasses.dataclass(frozen=True)
class BothDirections:
    forward: Network
    backward: Network
    merge: Any = "concat"


@storable
def both(forward: Any, backward: Any) -> tuple[Any, Any]:
    """The merge that keeps the two directions' outputs apart."""
    return forward, backward


@dataclasses.dataclass(frozen=True)
class Backwards:
    """With `padding`, the masked steps are flipped too, as in `GoBackwards`."""

    network: Network
    running_order: bool = False
    padding: str | None = None


@dataclasses.dataclass(frozen=True)
class Chain:
    members: dict[str, Network]

    def map(self, convert: Callable[[Network], Any]) -> dict[str, Any]:
        """A refusal names the member that it is about."""
        converted = {}
        for name, member in self.members.items():
            with about(f"member {name!r}"):
                converted[name] = convert(member)
        return converted


@dataclasses.dataclass(frozen=True)
class Feedforward:
    """An embedding, an affine layer, an activation, a dropout or a `last`, on its way out."""

    kind: str
    arrays: dict[str, np.ndarray]
    activation: Activation | None = None


Network = Recurrence | BothDirections | Backwards | Chain | Feedforward


def leaves(network: Network) -> list[Any]:
    match network:
        case Chain(members):
            return [leaf for member in members.values() for leaf in leaves(member)]
        case BothDirections(forward, backward):
            return leaves(forward) + leaves(backward)
        case Backwards(inner):
            return leaves(inner)
        case _:
            return [network]


def chain(members: list[Network]) -> Network:
    return members[0] if len(members) == 1 else Chain({str(index): member for index, member in enumerate(members)})


def recurrence(
    order: str,
    w: np.ndarray,
    u: np.ndarray,
    b: np.ndarray | None = None,
    recurrent_b: np.ndarray | None = None,
    **settings: Any,
) -> Recurrence:
    """From `w` (D, GH), `u` (H, GH) and up to two biases (GH), whose gates come in `order`."""
    kind = KINDS[len(order)]
    w, u = (regate(floats(array), order, GATES[kind]) for array in (w, u))
    settings = {"activations": DEFAULT_ACTIVATIONS[kind], **settings}
    if b is None:
        return Recurrence(kind, w, u, **settings)
    b = regate(floats(b), order, GATES[kind])
    second = np.zeros_like(b) if recurrent_b is None else regate(floats(recurrent_b), order, GATES[kind])
    if kind == "gru" and settings.get("reset", "after") == "after":
        r, z, settings["b_hn"] = np.split(second, 3)
        second = np.concatenate([r, z, np.zeros_like(z)])
    return Recurrence(kind, w, u, b=b + second, **settings)


def activations(kind: str, gates: Any, activation: Activation) -> tuple[Activation, ...]:
    """For the libraries that have one activation for the gates and one for the rest."""
    return {"elman": (activation,), "gru": (gates, activation), "lstm": (gates, activation, activation)}[kind]


def chosen(activation: Any) -> Activation:
    try:
        return as_activation(activation)
    except (ValueError, TypeError) as error:
        raise Refusal(str(error)) from None


def name_of(activation: Activation) -> str:
    constants = [f"{value:.4g}" for value in (activation.alpha, activation.beta) if value is not None]
    name = activation.name or getattr(activation.function, "__name__", "function")
    constants += [] if activation.clip is None else [f"clip={activation.clip:.4g}"]
    return f"{name}({', '.join(constants)})" if constants else name


def checked_reset(reset: Any) -> str:
    if reset not in ("after", "before"):
        raise Refusal(f'`reset` must be "after" or "before", got {reset!r}')
    return reset


def two_biases(cell: Recurrence) -> np.ndarray:
    """The input bias and the recurrent bias, (2, GH), for formats that keep both."""
    biases = np.zeros((2, cell.w.shape[1]), cell.w.dtype)
    if cell.b is not None:
        biases[0] = cell.b
    if cell.b_hn is not None:
        biases[1, -cell.size :] = cell.b_hn
    return biases


def regate(array: np.ndarray, source: str, target: str) -> np.ndarray:
    """Reorders the gates' blocks along the last axis. A gate that `source` lacks gets zeros."""
    blocks = dict(zip(source, np.split(array, len(source), axis=-1), strict=True))
    return np.concatenate([blocks.get(gate, np.zeros_like(blocks[source[0]])) for gate in target], axis=-1)


def floats(array: Any) -> np.ndarray:
    """float32 or float64. Narrower types widen exactly, so that two biases are summed without loss."""
    array = np.asarray(array)
    if not jnp.issubdtype(array.dtype, jnp.floating):
        raise Refusal(f"weights must be floating point, got {array.dtype}; dequantise the model first")
    return array.astype(np.float64 if array.dtype.itemsize >= 8 else np.float32, copy=False)


def kind_from_shape(name: str, shape: tuple[int, ...], *, gates_axis: int) -> str:
    """The kind of cell whose recurrent matrix has this shape."""
    if len(shape) == 2 and min(shape) > 0:
        gates, rest = divmod(shape[gates_axis], shape[1 - gates_axis])
        if not rest and gates in KINDS:
            return KINDS[gates]
    layout = "(H, GH)" if gates_axis else "(GH, H)"
    raise Refusal(f"{name} must have shape {layout} with G = 1, 3 or 4 gates, got {shape}; is it in another layout?")


def expect_shape(name: str, array: np.ndarray, *shape: int | str) -> None:
    """A letter in `shape` stands for any positive size."""
    sizes = zip(array.shape, shape, strict=False)
    if array.ndim != len(shape) or not all(got > 0 and (isinstance(want, str) or got == want) for got, want in sizes):
        wanted = ", ".join(map(str, shape))
        raise Refusal(f"{name} must have shape ({wanted}) to fit the layer's other weights, got {array.shape}")


def refuse_features(cell: Recurrence, target: str, *, supported: set[str]) -> None:
    if missing := [feature for feature in cell.features if feature not in {"no bias", *supported}]:
        raise Refusal(f"{target} cannot express {' or '.join(missing)} in its {cell.kind} layer")


def warn_of_namesakes(network: Network, target: str, theirs: dict[str, Activation]) -> None:
    """Weights carry no activation, and the one that `target` calls by the same name may be another function."""
    used = (leaf.activations if isinstance(leaf, Recurrence) else [leaf.activation] for leaf in leaves(network))
    for ours in dict.fromkeys(each for own in used for each in own if each):
        name = ours.name or getattr(ours.function, "__name__", "")
        if theirs.get(name, ours) != ours:
            formula = f"clip({ours.alpha:.6g} * x + {ours.beta:.6g}, 0, 1)" if ours.name == "hard_sigmoid" else "ours"
            warn(
                f"this layer's {name_of(ours)} is not {target}'s {name_of(theirs[name])}, which gives other outputs; "
                f"give the {target} layer a function of your own that computes {formula}"
            )
