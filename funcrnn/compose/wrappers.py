"""Wrappers that change one cell's step, and how they reach the cells inside a composite."""

from __future__ import annotations

import dataclasses
import warnings
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from funcrnn.built_in import members
from funcrnn.cell import Cell, FunctionCell, Layer, Params, PyTree, State, call_step, member_key, overrides
from funcrnn.compose.graph import LayerGraph
from funcrnn.compose.members import Wrapper
from funcrnn.layers.affine import AffineRecurrent
from funcrnn.layers.base import Builtin, Stateless, settings
from funcrnn.layers.conv import Conv
from funcrnn.layers.function import LayerLike, as_layer

REACH_INSIDE = "To reach the layers inside yours, define `map_members`, and on a cell set `wrap_members = True`."


class CellWrapper(Wrapper, Cell):
    """A cell around one other, to which it passes everything by default."""

    @property
    def outputs_state(self) -> bool:
        return self.layer.outputs_state

    def step(self, params: Params, x: PyTree, state: State = None, *, key: Array | None = None) -> tuple[Any, Any]:
        return call_step(self.layer, params, x, state, member_key(key, "layer"))

    def draw_noise(self, key: Array, params: Params, x: PyTree, state: State) -> tuple[Cell, Params]:
        cell, params = self.layer.draw_noise(member_key(key, "layer"), params, x, state)
        return self.map_members(lambda _: cell), params


@settings
class StateWrapper(CellWrapper):
    """Acts on a cell's state. It is `optional` around a user's member that may be stateless beside one that is not."""

    _: dataclasses.KW_ONLY
    optional: bool = dataclasses.field(default=False, repr=False)

    def warn_if_idle(self, state: State) -> None:
        if not self.optional and not any(jnp.issubdtype(leaf.dtype, jnp.floating) for leaf in jax.tree.leaves(state)):
            message = f"{self.constructor} does nothing around {self.layer!r}, which has no floating-point state."
            warnings.warn(f"{message} {REACH_INSIDE}", stacklevel=1)


def around_states(layer: LayerLike, owner: str, wrap: Callable[..., Cell]) -> Layer:
    """`around_cells`, for a `StateWrapper`."""
    cells: list[Cell] = []
    around_cells(layer, owner, lambda cell: cells.append(cell) or cell)
    if len(cells) == 1 or not any(isinstance(cell, FunctionCell) or overrides(cell, "initial_state") for cell in cells):
        return around_cells(layer, owner, wrap)
    return around_cells(layer, owner, lambda c: wrap(c, optional=not isinstance(c, Builtin) and not cells_held(c)))


def around_cells(layer: LayerLike, owner: str, wrap: Callable[[Cell], Cell], *, for_weights: bool = False) -> Layer:
    """Wraps a cell, or each recurrent cell inside a composite, which so keeps its way of running over time.

    A wrapper of the state stops at a graph that has delayed wires. One that is `for_weights` goes on to its nodes.
    """
    wrapped = []

    def visit(layer: Layer, *, inside: bool = True) -> Layer:
        if members(layer) and (layer.wrap_members or (for_weights and isinstance(layer, LayerGraph))):
            return layer.map_members(visit)
        if inside and _has_no_recurrence(layer) and not (for_weights and isinstance(layer, AffineRecurrent)):
            return layer
        wrapped.append(layer)
        return wrap(as_cell(layer, owner))

    result = visit(as_layer(layer, owner), inside=False)
    if not wrapped:
        fix = ' Name its recurrent matrices by path, as in `weights="*/w_1"`.' if for_weights else ""
        raise ValueError(f"{owner} acts on recurrent cells, and found none in {result!r}.{fix}")
    return result


def cells_held(layer: Layer) -> list[Layer]:
    """The recurrent cells inside a layer, whether or not its `map_members` tells of them."""
    attributes = jax.tree.leaves(list(vars(layer).values()), is_leaf=lambda value: isinstance(value, Layer))
    found = []
    for member in members(layer) or [value for value in attributes if isinstance(value, Layer)]:
        found += cells_held(member) or ([member] if overrides(member, "initial_state") and not members(member) else [])
    return found


def _has_no_recurrence(layer: Layer) -> bool:
    return isinstance(layer, Stateless | Conv) or (isinstance(layer, Builtin) and not isinstance(layer, Cell))


def as_cell(layer: LayerLike, owner: str) -> Cell:
    layer = as_layer(layer, owner)
    if not isinstance(layer, Cell):
        raise TypeError(
            f"{owner} needs a layer that runs one step at a time; received {layer!r}, which needs the whole sequence. "
            f"Put the cells inside it in {owner} instead. {REACH_INSIDE}"
        )
    return layer
