"""What a reader finds in a model, and the settings that it may have to leave to the caller."""

from __future__ import annotations

import dataclasses
import re
from collections import defaultdict
from collections.abc import Callable, Container, Mapping
from typing import Any, NoReturn

from funcrnn.cell import Layer, Params
from funcrnn.interop.errors import Refusal, warn
from funcrnn.interop.files.source import LazyArray
from funcrnn.interop.network import recurrence as form
from funcrnn.interop.network.recurrence import Network, Recurrence

_RECURRENT_NAME = re.compile(r".*(cell|lstm|gru|rnn)(_?\d+)?(?=[./]|$)", re.IGNORECASE)
_PLAIN_WEIGHT = re.compile(r"weight|bias|kernel|embeddings|gamma|beta|[01]|(running|moving|num_batches)_\w+")


class Choices:
    """The caller's values, each for all layers or as `{layer name: value}`, and a record of what was assumed."""

    def __init__(self, **given: Any) -> None:
        self._given = {setting: value for setting, value in given.items() if value is not None}
        self.taken: dict[str, dict[str, Any]] = defaultdict(dict)
        self._confirmed: list[str] = []
        self.notes: dict[str, list[str]] = defaultdict(list)

    def take(self, layer: str, setting: str, default: Any) -> Any:
        given = self._given.get(setting, default)
        self.taken[layer][setting] = given.get(layer, default) if isinstance(given, Mapping) else given
        return self.taken[layer][setting]

    def recorded_activation(self, layer: str, recorded: str) -> str:
        """The file decides, but a caller may say the same."""
        given = self._given.get("activation", recorded)
        if form.chosen(given.get(layer, recorded) if isinstance(given, Mapping) else given).name == recorded:
            self._confirmed.append(layer)
        return recorded

    def with_activations(self, cell: Recurrence) -> Recurrence:
        """For bare arrays, which record none."""
        activation = form.chosen(self.take("", "activation", "tanh"))
        gates = None if cell.kind == "elman" else form.chosen(self.take("", "gate_activation", "sigmoid"))
        return dataclasses.replace(cell, activations=form.activations(cell.kind, gates, activation))

    def assumed(self, layer: str) -> str:
        """The settings that neither the file nor the caller gave, as keywords."""
        taken = self.taken.get(layer, {})
        return ", ".join(f"{name}={value!r}" for name, value in taken.items() if not self._is_given(layer, name))

    def _is_given(self, layer: str, setting: str) -> bool:
        given = self._given.get(setting)
        return layer in given if isinstance(given, Mapping) else given is not None

    def warn(self) -> None:
        if guesses := [f"{self.assumed(layer)} for layer {layer!r}" for layer in self.taken if self.assumed(layer)]:
            warn(
                "the weights do not record every setting, and with a wrong one the outputs are wrong; pass these "
                f"keywords to confirm or change what was assumed: {'; '.join(guesses)}"
            )
        for layer, notes in self.notes.items():
            for note in notes:
                warn(f"layer {layer!r}: {note}")

    def check_all_used(self) -> None:
        for setting, given in self._given.items():
            open_in = [layer for layer, taken in self.taken.items() if setting in taken]
            open_in += self._confirmed if setting == "activation" else []
            if not open_in:
                raise Refusal(f"`{setting}=` is for layers that leave that choice open, and none here does; drop it")
            if isinstance(given, Mapping) and (unknown := [layer for layer in given if layer not in open_in]):
                raise Refusal(f"`{setting}=` names {unknown}, but that choice is open only in {open_in}")


@dataclasses.dataclass(frozen=True)
class StoredLayer:
    """Any layer or node that has weights. One that is recurrent and cannot be read has an `obstacle`."""

    weights: dict[str, LazyArray | None]
    kind: str = ""
    obstacle: str = ""

    @property
    def unread(self) -> list[str]:
        return [name for name, array in self.weights.items() if array is None or not array.was_read]


def no_architecture() -> NoReturn:
    raise Refusal("it holds weights but no architecture; save the whole model if its framework can")


@dataclasses.dataclass(frozen=True)
class ModelContents:
    """A tensor that cannot be decoded is None. `layers` are by default those that the tensors' names spell.

    `networks` gives the recurrent layers, for `load`, and `model` the whole model, for `load_model`.
    """

    tensors: Mapping[str, LazyArray | None]
    networks: Callable[[Choices], dict[str, Network]]
    layers: dict[str, StoredLayer] | None = None
    model: Callable[[], tuple[Layer, Params]] = no_architecture
    sample_rate: float | None = None

    @property
    def arrays(self) -> dict[str, LazyArray]:
        return {name: array for name, array in self.tensors.items() if array is not None}

    @property
    def stored(self) -> dict[str, StoredLayer]:
        return by_layer(self.tensors) if self.layers is None else self.layers

    def left_out(self, read: Container[str]) -> dict[str, StoredLayer]:
        """The layers that are not among the networks `read`."""
        return {name: each for name, each in self.stored.items() if name not in read and (each.unread or each.obstacle)}

    def lost(self, read: Container[str]) -> dict[str, str]:
        """Why each recurrent layer was left out. Where weights are all there is, a custom cell is told by its name."""
        left = self.left_out(read)
        taken = [name for name in self.stored if name not in left]
        lost = {name: layer.obstacle for name, layer in left.items() if layer.obstacle}
        for name, layer in left.items():
            match = None if layer.kind or layer.obstacle else _RECURRENT_NAME.match(name)
            is_plain = match and match[0] == name and all(map(_PLAIN_WEIGHT.fullmatch, layer.weights))
            if match and not is_plain and not any(other.startswith(match[0]) for other in taken):
                lost.setdefault(match[0], "by its name it is recurrent, but its weights are no built-in cell's")
        return lost


def by_layer(tensors: Mapping[str, LazyArray | None]) -> dict[str, StoredLayer]:
    """`head.weight` and `head/kernel` belong to `head`."""
    layers: dict[str, StoredLayer] = {}
    for name, array in tensors.items():
        cut = max(name.rfind("."), name.rfind("/"))
        layers.setdefault(name[:cut] if cut > 0 else name, StoredLayer({})).weights[name[cut + 1 :]] = array
    return layers
