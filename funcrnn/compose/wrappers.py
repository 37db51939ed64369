"""Wrappers that change one cell's step, and how they reach the cells inside a composite."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, ClassVar

from jax import Array

from funcrnn.cell import Cell, Layer, Params, PyTree, State, call_step, member_key
from funcrnn.compose.members import Wrapper
from funcrnn.layers.affine import AffineRecurrent
from funcrnn.layers.base import Stateless
from funcrnn.layers.function import LayerLike, as_layer


class CellWrapper(Wrapper, Cell):
    """A cell around one other, to which it passes everything by default."""

    innermost: ClassVar[bool] = False

    @property
    def outputs_state(self) -> bool:
        return getattr(self.layer, "outputs_state", False)

    def step(self, params: Params, x: PyTree, state: State = None, *, key: Array | None = None) -> tuple[Any, Any]:
        return call_step(self.layer, params, x, state, member_key(key, "layer"))

    def draw_noise(self, key: Array, params: Params, x: PyTree, state: State) -> tuple[Cell, Params]:
        cell, params = self.layer.draw_noise(member_key(key, "layer"), params, x, state)
        return self.map_layers(lambda _: cell), params

    def map_members(self, change: Callable[[Cell], Cell]) -> Cell:
        return self.map_layers(change)


def around_cells(layer: LayerLike, owner: str, wrap: Callable[[Cell], Cell], *, for_weights: bool = False) -> Layer:
    """Wraps a cell, or each recurrent cell inside a composite, which so keeps its way of running over time.

    A wrapper of the state stops at a graph that has delayed wires. One that is `for_weights` goes on to its nodes.
    """
    wrapped = []

    def visit(layer: Any, *, inside: bool = True) -> Layer:
        whole = getattr(layer, "innermost", False) or (getattr(layer, "has_delays", False) and not for_weights)
        if hasattr(layer, "map_layers") and not whole:
            return layer.map_layers(visit)
        if inside and isinstance(layer, Stateless) and not (for_weights and isinstance(layer, AffineRecurrent)):
            return layer
        wrapped.append(layer)
        return wrap(as_cell(layer, owner))

    result = visit(as_layer(layer, owner), inside=False)
    if not wrapped:
        fix = ' Name its recurrent matrices by path, as in `weights="*/w_1"`.' if for_weights else ""
        raise ValueError(f"{owner} acts on recurrent cells, and found none in {result!r}.{fix}")
    return result


def as_cell(layer: LayerLike, owner: str) -> Cell:
    layer = as_layer(layer, owner)
    if not isinstance(layer, Cell):
        raise TypeError(
            f"{owner} needs a layer that runs one step at a time; received {layer!r}, which needs the whole sequence. "
            f"Put the cells inside it in {owner} instead."
        )
    return layer
