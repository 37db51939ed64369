"""Products of a row with a matrix that is the same for every row and step."""

from __future__ import annotations

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from funcrnn.engine.graph.nodes import DotAxes, GraphNode, StepGraph, Var, dot_axes, dot_sizes
from funcrnn.engine.lower.reasons import FULL_PRECISION, check_algorithm
from funcrnn.engine.program.unfit import Unfit
from funcrnn.engine.targets.cuda.rows import program as ir
from funcrnn.engine.targets.cuda.rows.columns import MIXES_ROWS, Columns, Row, limit, one_row


class Matrix(NamedTuple):
    """A matrix that the program reads: block `block` of `var`, transposed to `order` and reshaped to `shape`."""

    var: Var
    order: tuple[int, ...]
    shape: tuple[int, int, int]
    block: int


def lower(columns: Columns, graph: StepGraph, node: GraphNode, side: int, row: Row, matrices: dict[Matrix, int]) -> Row:
    """`row` is operand `side` of the product. The other is numbered in `matrices`."""
    own, other, weights = dot_axes(node, side), dot_axes(node, 1 - side), node.inputs[1 - side]
    if row.axis is not None and row.axis not in own.free:
        raise Unfit("has a matrix for each row" if row.axis in own.batch else MIXES_ROWS)
    check_algorithm(node)
    precise = any(part in FULL_PRECISION for part in jax.tree.leaves(node.params["precision"]))
    blocks = grouped(row.columns, own.batch, own.free, own.summed)
    limit(blocks.shape[0] * blocks.shape[1])
    _, width, _ = dot_sizes(node, 1 - side)
    products = np.empty((*blocks.shape[:2], width), int)
    narrow = all(var.dtype == jnp.bfloat16 for var in node.inputs)
    for block, i in np.ndindex(*blocks.shape[:2]):
        matrix, transposed = _matrix(graph, weights, other, block)
        operand, number = columns.contiguous(blocks[block, i]), matrices.setdefault(matrix, len(matrices))
        products[block, i] = columns.emit(ir.Product(operand, number, transposed, width, precise, narrow))
    axis = None if row.axis is None else len(own.batch) + side * len(other.free) + own.free.index(row.axis)
    products = products.swapaxes(1, 2) if side else products
    return Row(products.reshape(one_row(node.outputs[0].shape, axis)), axis)


def grouped(columns: np.ndarray, *groups: tuple[int, ...]) -> np.ndarray:
    """`columns` with each group of axes merged into one."""
    return columns.transpose(sum(groups, ())).reshape([math.prod(columns.shape[i] for i in group) for group in groups])


def _matrix(graph: StepGraph, var: Var, axes: DotAxes, block: int) -> tuple[Matrix, bool]:
    while (node := graph.producer.get(var)) is not None and node.name == "transpose":
        order = node.params["permutation"]
        var, axes = node.inputs[0], DotAxes(*(tuple(order[i] for i in group) for group in axes))
    transposed = bool(axes.free and axes.summed and axes.free[0] < axes.summed[0])
    groups = (axes.batch, axes.free, axes.summed) if transposed else (axes.batch, axes.summed, axes.free)
    blocks, height, width = (math.prod(var.shape[i] for i in group) for group in groups)
    return Matrix(var, sum(groups, ()), (blocks, height, width), block), transposed
