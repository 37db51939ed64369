"""One call of one layer, as the function that converts it sees it."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

from funcrnn.cell import Layer, Params
from funcrnn.interop.errors import Refusal
from funcrnn.interop.files.source import LazyArray
from funcrnn.interop.keras.model import DeclaredLayer
from funcrnn.interop.keras.versions import KerasVersion
from funcrnn.interop.keras.whole.builder import KerasTensor, ModelBuilder
from funcrnn.interop.network.recurrence import Network
from funcrnn.interop.network.tensors import OnTensors

Weights = Callable[[DeclaredLayer], list[LazyArray]]


@dataclasses.dataclass(frozen=True)
class StoredModel:
    """What a file or a live model holds. `weights` gives a layer's arrays in order, if it is not recurrent."""

    version: KerasVersion
    weights: Weights
    networks: dict[str, Network]


@dataclasses.dataclass(frozen=True)
class CallSite:
    builder: ModelBuilder
    stored: StoredModel
    entry: DeclaredLayer
    name: str
    inputs: list[KerasTensor]

    @property
    def kind(self) -> str:
        return self.entry.layer["class_name"]

    @property
    def config(self) -> dict[str, Any]:
        return self.entry.layer["config"]

    @property
    def x(self) -> KerasTensor:
        if len(self.inputs) != 1:
            raise Refusal(f"it is given {len(self.inputs)} inputs, in place of one")
        return self.inputs[0]

    def add(self, layer: Layer, *sources: str, params: Params = None, suffix: str = "", ports: int = 1) -> str:
        name = f"{self.name}_{suffix}" if suffix else self.name
        return self.builder.add(name, (layer, params or {}), *sources, owner=(self.entry.names, suffix), ports=ports)

    def on_tensors(self, operation: str, *arguments: int, inputs: list[KerasTensor] | None = None) -> KerasTensor:
        inputs = inputs or self.inputs
        layer = OnTensors(operation, arguments, tuple(x.shape for x in inputs))
        steps = 720720  # which any likely reshape divides
        first, second = layer.output_shape(steps), layer.output_shape(2 * steps)
        shape = tuple(size if size == other else None for size, other in zip(first, second, strict=True))
        if None in shape[len(shape) > 1 :]:
            raise Refusal("the width of its output depends on the number of steps, which the model leaves open")
        return KerasTensor(self.add(layer, *(x.wire for x in inputs)), shape)

    def size(self, setting: str, default: int | None = None) -> int:
        """A setting that may be written as a list of one."""
        value = self.config.get(setting) or default
        (size,) = as_list(value)
        return size

    def axis(self, rank: int) -> int:
        """Counted from the batch axis, in a tensor that has `rank` others."""
        axes = as_list(self.config.get("axis", -1))
        if len(axes) != 1 or axes[0] is None or not axes[0] % (rank + 1):
            raise Refusal(f"its axis is {self.config['axis']}, and it can be read only over one axis of a row")
        return axes[0] % (rank + 1)

    def expect(self, **settings: Any) -> None:
        for setting, wanted in settings.items():
            if (value := self.config.get(setting)) not in (None, wanted):
                raise Refusal(f"it has {setting}={value!r}, and can be read only with {wanted!r}")


def as_list(value: Any) -> list[Any]:
    if isinstance(value, dict):  # a tuple, as Keras 2 and Keras 3 may write one
        value = value["items"] if "items" in value else value["config"]["value"]
    return list(value) if isinstance(value, (list, tuple)) else [value]
