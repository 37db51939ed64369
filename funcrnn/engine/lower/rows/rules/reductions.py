"""Reductions along a row."""

from __future__ import annotations

import math

import numpy as np

from funcrnn.engine.lower.rows.columns import MIXES_ROWS, Columns, Row, one_row
from funcrnn.engine.lower.unfit import Unfit
from funcrnn.engine.trace.graph import GraphNode

OPERATIONS = {"reduce_sum": "add", "reduce_max": "max", "reduce_min": "min", "reduce_or": "max", "reduce_and": "min"}


def lower(columns: Columns, node: GraphNode, row: Row) -> Row:
    axes = tuple(node.params["axes"])
    if row.axis in axes:
        raise Unfit(MIXES_ROWS)
    if not row.columns.size:
        raise Unfit("has an empty operand")
    axis = None if row.axis is None else row.axis - sum(a < row.axis for a in axes)
    shape = one_row(node.outputs[0].shape, axis)
    groups = np.moveaxis(row.columns, axes, range(-len(axes), 0)).reshape(math.prod(shape), -1)
    return Row(columns.reduce(OPERATIONS[node.name], groups).reshape(shape), axis)
