"""What a reader finds in a model, and the settings that it may have to leave to the caller."""

from __future__ import annotations

import dataclasses
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any

from funcrnn.interop.errors import Refusal
from funcrnn.interop.files.source import LazyArray
from funcrnn.interop.network import recurrence as form
from funcrnn.interop.network.recurrence import Network, Recurrence


class Choices:
    """The caller's values, each for all layers or as `{layer name: value}`, and a record of what was assumed."""

    def __init__(self, **given: Any) -> None:
        self._given = {setting: value for setting, value in given.items() if value is not None}
        self.taken: dict[str, dict[str, Any]] = defaultdict(dict)
        self.notes: dict[str, list[str]] = defaultdict(list)

    def take(self, layer: str, setting: str, default: Any) -> Any:
        given = self._given.get(setting, default)
        self.taken[layer][setting] = given.get(layer, default) if isinstance(given, Mapping) else given
        return self.taken[layer][setting]

    def with_activations(self, cell: Recurrence) -> Recurrence:
        """For bare arrays, which record none."""
        activation = form.chosen(self.take("", "activation", "tanh"))
        gates = None if cell.kind == "elman" else form.chosen(self.take("", "gate_activation", "sigmoid"))
        return dataclasses.replace(cell, activations=form.activations(cell.kind, gates, activation))

    def check_all_used(self) -> None:
        for setting, given in self._given.items():
            open_in = [layer for layer, taken in self.taken.items() if setting in taken]
            if not open_in:
                raise Refusal(f"`{setting}=` is for layers that leave that choice open, and none here does; drop it")
            if isinstance(given, Mapping) and (unknown := [layer for layer in given if layer not in open_in]):
                raise Refusal(f"`{setting}=` names {unknown}, but that choice is open only in {open_in}")


@dataclasses.dataclass(frozen=True)
class ModelContents:
    """Arrays are read on demand, so a small layer comes cheaply out of a large checkpoint."""

    tensors: dict[str, LazyArray]
    networks: Callable[[Choices], dict[str, Network]]
