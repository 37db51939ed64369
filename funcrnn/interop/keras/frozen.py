"""Which of a layer's weights Keras does not train, by our names for them."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from funcrnn.interop.files.source import LazyArray
from funcrnn.interop.keras import layout
from funcrnn.interop.keras.layout import LayerConfig
from funcrnn.interop.keras.model import DeclaredLayer, StoredCell
from funcrnn.interop.keras.versions import KerasVersion

_OUR_NAMES = {
    **dict.fromkeys(["kernel", "embeddings", "alpha", "gamma"], ("w",)),
    "recurrent_kernel": ("u",),
    "bias": ("b", "b_hn"),
    "beta": ("b",),
}
_CELL_ROLES = "kernel", "recurrent_kernel", "bias"


def is_frozen(version: KerasVersion, entry: DeclaredLayer) -> bool:
    return version.is_frozen([not entry.frozen, _trainable(entry.layer)])


def in_layer(version: KerasVersion, entry: DeclaredLayer, roles: list[str], arrays: list[LazyArray]) -> tuple[str, ...]:
    """For a layer that is not recurrent."""
    return _names(roles, arrays, is_frozen(version, entry))


def in_cells(version: KerasVersion, layer: LayerConfig, cells: Sequence[StoredCell]) -> list[tuple[str, ...]]:
    """For each cell of a recurrent layer, the forward direction's first."""
    nestings = [(layer, way, cell) for way in layout.directions_of(layer) for cell in layout.cells_of(way)]
    return [
        _names(_CELL_ROLES, cell.weights, version.is_frozen(list(map(_trainable, nesting))))
        for nesting, cell in zip(nestings, cells, strict=False)
    ]


def _trainable(layer: LayerConfig) -> bool | None:
    return layer["config"].get("trainable")


def _names(roles: Iterable[str], arrays: Sequence[LazyArray], layer_is_frozen: bool) -> tuple[str, ...]:
    names: list[str] = []
    for role, array in zip(roles, arrays, strict=False):
        if layer_is_frozen if array.trainable is None else not array.trainable:
            names += _OUR_NAMES.get(role, ())
    return tuple(names)
