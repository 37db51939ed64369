"""Reductions along a row."""

from __future__ import annotations

import math

import numpy as np

from funcrnn.engine.graph.nodes import GraphNode
from funcrnn.engine.program.unfit import Unfit
from funcrnn.engine.targets.cuda.rows.columns import Columns

OPERATIONS = {"reduce_sum": "add", "reduce_max": "max", "reduce_min": "min", "reduce_or": "max", "reduce_and": "min"}


def lower(columns: Columns, node: GraphNode, shape: tuple[int, ...], a: np.ndarray) -> np.ndarray:
    """`shape` is that of one row of the result."""
    axes = tuple(node.params["axes"])
    if not a.size:
        raise Unfit("has an empty operand")
    groups = np.moveaxis(a, axes, range(-len(axes), 0)).reshape(math.prod(shape), -1)
    return columns.reduce(OPERATIONS[node.name], groups).reshape(shape)
