"""Follows the rows of the batch through a step, and emits row-program values for whatever keeps them apart.

A value of the step is one of three things. It is a `Row`, which the program computes. Or it does not depend on the
carry, so JAX can compute it before the loop, and the program reads it if it needs it. Or it is `late`: it depends on
the carry through an operation that does not fit, and can only be computed after the loop.
"""

from __future__ import annotations

import math
from collections.abc import Container, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from funcrnn.engine import elementwise, indexing, rearranging
from funcrnn.engine import program as ir
from funcrnn.engine.columns import Columns, Unfit, limit
from funcrnn.engine.graph import Graph, Node, Var
from funcrnn.engine.rearranging import MIXES_ROWS, Row, one_row

STORABLE = frozenset(map(jnp.dtype, ("bool", "bfloat16", "float16", "float32", "float64")))
REDUCTIONS = {"reduce_sum": "add", "reduce_max": "max", "reduce_min": "min", "reduce_or": "max", "reduce_and": "min"}


class Source(NamedTuple):
    """An array that the program reads: the corner `shape` of `var`, which the rest repeats, with its rows on `axis`."""

    var: Var
    shape: tuple[int, ...]
    axis: int | None


class Matrix(NamedTuple):
    """A matrix that the program reads: block `block` of `var`, transposed to `order` and reshaped to `shape`."""

    var: Var
    order: tuple[int, ...]
    shape: tuple[int, int, int]
    block: int


class Rows:
    """The analysis of one step. Nodes in `outside` are left to JAX even if they would fit."""

    def __init__(
        self,
        graph: Graph,
        carry: Sequence[Var],
        xs: Sequence[Var],
        rows: int,
        *,
        outside: Container[Node] = (),
        always_true: Var | None = None,
        join: bool = False,
    ) -> None:
        self.graph, self.count = graph, rows
        self.first_axis = None if rows == 1 else 0
        self.columns = Columns(join=join)
        self.sources: list[Source] = []
        self.matrices: list[Matrix] = []
        self.varying = graph.downstream((*carry, *xs))
        self.carried = graph.downstream(carry)
        self.of: dict[Var, Row] = {}
        self.late: dict[Var, str] = {}
        self.everything_fits = True
        for i, var in enumerate(carry):
            shape = one_row(var.shape, 0)
            if var.dtype in STORABLE and var.aval.size:
                self.of[var] = Row(self.columns.emit(ir.Carried(i, math.prod(shape))).reshape(shape), self.first_axis)
            else:
                self.late[var] = f"the state holds {var.aval.str_short()}, and the fused loop carries only real numbers"
        for var in xs:
            if var.dtype in STORABLE and var.shape[:1] == (rows,) and var.aval.size:
                self.of[var] = self.read(var, self.first_axis)
        if always_true is not None:
            self.of[always_true] = Row(self.columns.literal(1).reshape(1), self.first_axis)
        for node in graph.nodes:
            self._visit(node, node in outside)

    def _visit(self, node: Node, outside: bool) -> None:
        reason = next((self.late[var] for var in node.inputs if var in self.late), None)
        if reason is None and any(var in self.of for var in node.inputs):
            try:
                if outside:
                    raise Unfit("is left until after the loop")
                self.of.update(zip(node.outputs, self._lower(node), strict=True))
            except Unfit as unfit:
                reason = f"`{node.name}` {unfit}"
                self.everything_fits = False
        if reason is not None and node.outputs and node.outputs[0] in self.carried:
            self.late.update(dict.fromkeys(node.outputs, reason))

    def _lower(self, node: Node) -> list[Row]:
        known = (*elementwise.RULES, *rearranging.RULES, *REDUCTIONS, *indexing.DATA_OPERANDS, "dot_general")
        if node.name not in known:
            raise Unfit("is not an operation of the fused loop")
        for var in node.outputs:
            if var.dtype not in STORABLE:
                raise Unfit(f"gives {var.dtype}, and the fused loop computes only with real numbers and booleans")
        if node.name == "dot_general":
            return [self._product(node)]
        if node.name in REDUCTIONS:
            return [self._reduction(node)]
        data = [node.inputs[i] for i in indexing.DATA_OPERANDS.get(node.name, range(len(node.inputs)))]
        axis = next((self.of[var].axis for var in data if var in self.of), self.first_axis)
        if node.name in indexing.DATA_OPERANDS:
            operands = [self.of[var] if var in self.of else self.read(var, axis) for var in data]
            sizes = [1 if o.axis is None else var.shape[o.axis] for o, var in zip(operands, data, strict=True)]
            if any(size != self.count for size in sizes):
                raise Unfit(MIXES_ROWS)
            return [indexing.lower(self.columns, self.graph, node, operands, self.count)]
        operands = [self.read(var, axis) for var in data]
        if node.name in rearranging.RULES:
            return rearranging.RULES[node.name](node, *operands)
        result = elementwise.RULES[node.name](self.columns, node, *(operand.columns for operand in operands))
        return [Row(np.broadcast_to(result, one_row(node.outputs[0].shape, axis)), axis)]

    def read(self, var: Var, axis: int | None) -> Row:
        """`var` with its rows on `axis`. What JAX computes outside the loop can be read along any axis."""
        if var in self.of:
            if self.of[var].axis != axis:
                raise Unfit(MIXES_ROWS)
            return self.of[var]
        if var in self.late or not var.aval.size:
            raise Unfit("reads a value that is not in the loop")
        axis = axis if var.shape else None
        if axis is not None and (axis >= len(var.shape) or var.shape[axis] not in (1, self.count)):
            raise Unfit(MIXES_ROWS)
        number = self._number(var)
        if number is not None:
            return Row(np.broadcast_to(self.columns.literal(number), one_row(var.shape, axis)), axis)
        if var.dtype not in STORABLE:
            raise Unfit(f"reads {var.dtype}, and the fused loop computes only with real numbers and booleans")
        shape = self._distinct_shape(var)
        has_rows = axis is not None and shape[axis] > 1
        kind = ir.Input if var in self.varying else ir.Context if has_rows else ir.Vector
        index = _index_in(self.sources, Source(var, shape, axis if has_rows else None))
        columns = self.columns.emit(kind(index, math.prod(one_row(shape, axis)))).reshape(one_row(shape, axis))
        return Row(np.broadcast_to(columns, one_row(var.shape, axis)), axis)

    def _number(self, var: Var) -> float | None:
        """The one number that fills `var`, if that is known while tracing."""
        node = self.graph.producer.get(var)
        if node is None:
            real = var.dtype in STORABLE or jnp.issubdtype(var.dtype, jnp.integer)
            return float(var.constant) if var.constant is not None and not var.shape and real else None
        if node.name not in ("broadcast_in_dim", "convert_element_type", "reshape", *elementwise.IDENTITIES):
            return None
        number = self._number(node.inputs[0]) if var.dtype in STORABLE else None
        with np.errstate(over="ignore"):
            return None if number is None else float(np.asarray(number).astype(var.dtype))

    def _distinct_shape(self, var: Var) -> tuple[int, ...]:
        """The shape of `var`, with 1 along the axes over which it is only a broadcast."""
        node = self.graph.producer.get(var)
        if node is not None and node.name == "broadcast_in_dim":
            sizes = dict(zip(node.params["broadcast_dimensions"], self._distinct_shape(node.inputs[0]), strict=True))
            return tuple(sizes.get(i, 1) for i in range(len(var.shape)))
        if node is not None and node.name in elementwise.RULES and len(node.inputs) == 1:
            return self._distinct_shape(node.inputs[0])
        return var.shape

    def _reduction(self, node: Node) -> Row:
        row, axes = self.of[node.inputs[0]], tuple(node.params["axes"])
        if row.axis in axes:
            raise Unfit(MIXES_ROWS)
        if not row.columns.size:
            raise Unfit("has an empty operand")
        axis = None if row.axis is None else row.axis - sum(a < row.axis for a in axes)
        shape = one_row(node.outputs[0].shape, axis)
        groups = np.moveaxis(row.columns, axes, range(-len(axes), 0)).reshape(math.prod(shape), -1)
        return Row(self.columns.reduce(REDUCTIONS[node.name], groups).reshape(shape), axis)

    def _product(self, node: Node) -> Row:
        side = 0 if node.inputs[0] in self.of else 1
        row, weights = self.of[node.inputs[side]], node.inputs[1 - side]
        own, other = dot_axes(node, side), dot_axes(node, 1 - side)
        if weights in self.varying:
            raise Unfit("multiplies two arrays that both change from step to step")
        if row.axis is not None and row.axis not in own.free:
            raise Unfit("has a matrix for each row" if row.axis in own.batch else MIXES_ROWS)
        if weights.dtype not in STORABLE - {jnp.dtype(bool)} or not weights.aval.size or not row.columns.size:
            raise Unfit(f"has weights of {weights.aval.str_short()}")
        blocks = grouped(row.columns, own.batch, own.free, own.summed)
        limit(blocks.shape[0] * blocks.shape[1])
        width = math.prod(weights.shape[i] for i in other.free)
        products = np.empty((*blocks.shape[:2], width), int)
        for block, i in np.ndindex(*blocks.shape[:2]):
            matrix, transposed = self._matrix(weights, other, block)
            operand = self.columns.contiguous(blocks[block, i])
            products[block, i] = self.columns.emit(ir.Product(operand, matrix, transposed, width, _is_precise(node)))
        axis = None if row.axis is None else len(own.batch) + side * len(other.free) + own.free.index(row.axis)
        products = products.swapaxes(1, 2) if side else products
        return Row(products.reshape(one_row(node.outputs[0].shape, axis)), axis)

    def _matrix(self, var: Var, axes: DotAxes, block: int) -> tuple[int, bool]:
        node = self.graph.producer.get(var)
        if node is not None and node.name == "transpose":
            moved = DotAxes(*(tuple(node.params["permutation"][i] for i in group) for group in axes))
            return self._matrix(node.inputs[0], moved, block)
        transposed = bool(axes.free and axes.summed and axes.free[0] < axes.summed[0])
        groups = (axes.batch, axes.free, axes.summed) if transposed else (axes.batch, axes.summed, axes.free)
        blocks, height, width = (math.prod(var.shape[i] for i in group) for group in groups)
        return _index_in(self.matrices, Matrix(var, sum(groups, ()), (blocks, height, width), block)), transposed


class DotAxes(NamedTuple):
    batch: tuple[int, ...]
    free: tuple[int, ...]
    summed: tuple[int, ...]


def dot_axes(node: Node, side: int) -> DotAxes:
    summed, batch = (tuple(map(int, pair[side])) for pair in node.params["dimension_numbers"])
    return DotAxes(batch, tuple(i for i in range(len(node.inputs[side].shape)) if i not in batch + summed), summed)


def grouped(columns: np.ndarray, *groups: tuple[int, ...]) -> np.ndarray:
    """`columns` with each group of axes merged into one."""
    return columns.transpose(sum(groups, ())).reshape([math.prod(columns.shape[i] for i in group) for group in groups])


def _is_precise(node: Node) -> bool:
    precision = node.params.get("precision")
    fast = (None, jax.lax.Precision.DEFAULT, jax.lax.Precision.HIGH, jax.lax.DotAlgorithmPreset.TF32_TF32_F32)
    return any(part not in fast for part in (precision if isinstance(precision, tuple) else (precision,)))


def _index_in(items: list[Any], item: Any) -> int:
    if item not in items:
        items.append(item)
    return items.index(item)
