"""Gathers, scatters and dynamic slices at indices that are constants: JAX itself works out where each column goes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax
import jax.core
import numpy as np

from funcrnn.engine.graph.nodes import GraphNode, StepGraph, Var
from funcrnn.engine.program.unfit import Unfit
from funcrnn.engine.targets.cuda.rows.columns import MIXES_ROWS, Columns, Row

DATA_OPERANDS = {
    "gather": (0,),
    "dynamic_slice": (0,),
    "dynamic_update_slice": (0, 1),
    "scatter": (0, 2),
    "scatter-add": (0, 2),
}
_MOST_ELEMENTS = 1 << 24


def lower(columns: Columns, graph: StepGraph, node: GraphNode, data: Sequence[Row], rows: int) -> Row:
    """The result of `node`, whose data operands are `data`."""
    places = DATA_OPERANDS[node.name]
    indices = {i: _constant(graph, var) for i, var in enumerate(node.inputs) if i not in places}
    if sum(row.columns.size for row in data) * rows > _MOST_ELEMENTS:
        raise Unfit("is too large to analyse")
    table = np.concatenate([columns.literal(0)[None], *(row.columns.ravel() for row in data)])
    starts = np.cumsum([1, *(row.columns.size for row in data)])
    labels = [_labels(row, int(start), rows) for row, start in zip(data, starts, strict=False)]

    def moved(*operands: np.ndarray) -> np.ndarray:
        arguments = {**indices, **dict(zip(places, operands, strict=True))}
        return np.asarray(_on_labels(node, [arguments[i] for i in range(len(node.inputs))]))

    if node.name != "scatter-add":
        return _row_of(moved(*labels), table, rows)
    empty = np.zeros_like(labels[0])
    if moved(empty, np.ones_like(labels[1])).max(initial=0) > 1:
        raise Unfit("adds to one place more than once")
    added = _row_of(moved(empty, labels[1]), table, rows, [data[0].axis])
    return Row(columns.map("add", data[0].columns, added.columns), added.axis)


def _on_labels(node: GraphNode, arguments: list[Any]) -> jax.Array:
    with jax.core.eval_context():
        if node.name.startswith("scatter"):
            scatter = jax.lax.scatter if node.name == "scatter" else jax.lax.scatter_add
            target, indices, updates = arguments
            return scatter(target, indices, updates, node.params["dimension_numbers"], mode=node.params["mode"])
        return node.apply(*arguments, **({"fill_value": -1} if node.name == "gather" else {}))[0]


def _constant(graph: StepGraph, var: Var) -> Any:
    recipe = graph.between((), [var])
    if graph.frontier([var], set(graph.inputs)) or any(node.name == "pvary" for node in recipe.nodes):
        raise Unfit("has indices that are not constants")
    with jax.core.eval_context():
        return recipe()[0]


def _labels(row: Row, start: int, rows: int) -> np.ndarray:
    """Labels each element of the whole batch with its place in the table and its row."""
    places = (start + np.arange(row.columns.size)).reshape(row.columns.shape)
    return (places * rows + _row_numbers(row.columns.ndim, row.axis, rows)).astype(np.int32)


def _row_numbers(rank: int, axis: int | None, rows: int) -> np.ndarray:
    return np.arange(rows).reshape([rows if i == axis else 1 for i in range(rank)])


def _row_of(labels: np.ndarray, table: np.ndarray, rows: int, axes: Sequence[int | None] = ()) -> Row:
    if (labels < 0).any():
        raise Unfit("reads out of bounds")
    places, origins = np.divmod(labels, rows)
    if rows == 1:
        return Row(np.asarray(table[places]), None)
    for axis in axes or [i for i, size in enumerate(labels.shape) if size == rows]:
        first = places.take([0], axis)
        if (places == first).all() and ((origins == _row_numbers(labels.ndim, axis, rows)) | (places == 0)).all():
            return Row(table[first], axis)
    raise Unfit(MIXES_ROWS)
