"""Settings that change a layer's result, and that a file may leave unrecorded."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from funcrnn.interop.errors import Refusal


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

    def check_all_used(self) -> None:
        for setting, given in self._given.items():
            open_in = [layer for layer, taken in self.taken.items() if setting in taken]
            if not open_in:
                raise Refusal(f"`{setting}=` is for layers that leave that choice open, and none here does; drop it")
            if isinstance(given, Mapping) and (unknown := [layer for layer in given if layer not in open_in]):
                raise Refusal(f"`{setting}=` names {unknown}, but that choice is open only in {open_in}")
