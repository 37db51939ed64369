"""JAX's primitives that only move elements, on arrays of column numbers. Each follows the axis that holds the rows."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from funcrnn.engine.lower.rows.columns import MIXES_ROWS, Row, one_row
from funcrnn.engine.lower.unfit import Unfit
from funcrnn.engine.trace.graph import GraphNode


def _require(condition: bool) -> None:
    if not condition:
        raise Unfit(MIXES_ROWS)


def _broadcast(node: GraphNode, row: Row) -> list[Row]:
    places, shape = node.params["broadcast_dimensions"], node.outputs[0].shape
    axis = None if row.axis is None else places[row.axis]
    expanded = np.expand_dims(
        row.columns.transpose(np.argsort(places)), [i for i in range(len(shape)) if i not in places]
    )
    return [Row(np.broadcast_to(expanded, one_row(shape, axis)), axis)]


def _reshape(node: GraphNode, row: Row) -> list[Row]:
    old, new = node.inputs[0].shape, node.outputs[0].shape
    axis = None
    if row.axis is not None:
        ahead = math.prod(old[: row.axis])
        axis = next((i for i, size in enumerate(new) if size == old[row.axis] and math.prod(new[:i]) == ahead), None)
        _require(axis is not None)
    return [Row(row.columns.reshape(one_row(new, axis)), axis)]


def _transpose(node: GraphNode, row: Row) -> list[Row]:
    order = tuple(node.params["permutation"])
    return [Row(row.columns.transpose(order), None if row.axis is None else order.index(row.axis))]


def _slice(node: GraphNode, row: Row) -> list[Row]:
    _require(row.axis is None or node.outputs[0].shape[row.axis] == node.inputs[0].shape[row.axis])
    strides = node.params["strides"] or [1] * row.columns.ndim
    slices = tuple(map(slice, node.params["start_indices"], node.params["limit_indices"], strides))
    return [Row(np.asarray(row.columns[slices]), row.axis)]


def _split(node: GraphNode, row: Row) -> list[Row]:
    along = node.params["axis"]
    _require(along != row.axis)
    return [Row(part, row.axis) for part in np.split(row.columns, np.cumsum(node.params["sizes"])[:-1], along)]


def _unstack(node: GraphNode, row: Row) -> list[Row]:
    along = node.params["axis"]
    _require(along != row.axis)
    axis = None if row.axis is None else row.axis - (along < row.axis)
    return [Row(np.asarray(part), axis) for part in np.moveaxis(row.columns, along, 0)]


def _reverse(node: GraphNode, row: Row) -> list[Row]:
    _require(row.axis not in node.params["dimensions"])
    return [Row(np.flip(row.columns, tuple(node.params["dimensions"])), row.axis)]


def _tile(node: GraphNode, row: Row) -> list[Row]:
    _require(row.axis is None or node.params["reps"][row.axis] == 1)
    return [Row(np.tile(row.columns, node.params["reps"]), row.axis)]


def _concatenate(node: GraphNode, *rows: Row) -> list[Row]:
    along, axis = node.params["dimension"], rows[0].axis
    _require(along != axis)
    return [Row(np.concatenate([row.columns for row in rows], along), axis)]


def _stack(node: GraphNode, *rows: Row) -> list[Row]:
    along, axis = node.params["axis"], rows[0].axis
    return [Row(np.stack([row.columns for row in rows], along), None if axis is None else axis + (along <= axis))]


def _pad(node: GraphNode, row: Row, filler: Row) -> list[Row]:
    columns = row.columns
    for along, (low, high, interior) in enumerate(node.params["padding_config"]):
        _require(along != row.axis or (low, high, interior) == (0, 0, 0))
        size = columns.shape[along]
        sources = np.full(low + high + size + max(size - 1, 0) * interior, size)
        places = low + np.arange(size) * (interior + 1)
        kept = (places >= 0) & (places < len(sources))
        sources[places[kept]] = np.arange(size)[kept]
        extra = np.broadcast_to(filler.columns, one_row(columns.shape, along))
        columns = np.concatenate([columns, extra], along).take(sources, along)
    return [Row(columns, row.axis)]


RULES: dict[str, Callable[..., list[Row]]] = {
    "broadcast_in_dim": _broadcast,
    "reshape": _reshape,
    "squeeze": _reshape,
    "transpose": _transpose,
    "slice": _slice,
    "split": _split,
    "unstack": _unstack,
    "rev": _reverse,
    "tile": _tile,
    "concatenate": _concatenate,
    "stack": _stack,
    "pad": _pad,
}
