"""Follows the rows of the batch through a step, and emits row-program values for whatever keeps them apart.

A value of the step is one of three things. It is a `Row`, which the program computes. Or it does not depend on the
carry, so JAX can compute it before the loop, and the program reads it if it needs it. Or it is `late`: it depends on
the carry through an operation that does not fit, and can only be computed after the loop.
"""

from __future__ import annotations

import math
from collections.abc import Container
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from funcrnn.engine.graph.loop import Loop, pick
from funcrnn.engine.graph.nodes import GraphNode, Var
from funcrnn.engine.graph.operations import DISCONTINUOUS, EXACT, IDENTITIES
from funcrnn.engine.graph.row_axes import axis_after
from funcrnn.engine.lower.reasons import at_line
from funcrnn.engine.program.unfit import Unfit
from funcrnn.engine.targets.cuda.rows import program as ir
from funcrnn.engine.targets.cuda.rows.columns import MIXES_ROWS, Columns, Row, one_row
from funcrnn.engine.targets.cuda.rows.rules import elementwise, indexing, products, rearranging, reductions

STORABLE = frozenset(map(jnp.dtype, ("bool", "bfloat16", "float16", "float32", "float64")))
OPERATIONS = {*elementwise.RULES, *rearranging.RULES, *reductions.OPERATIONS, *indexing.DATA_OPERANDS, "dot_general"}


class RowSource(NamedTuple):
    """An array that the program reads: the corner `shape` of `var`, which the rest repeats, with its rows on `axis`."""

    var: Var
    shape: tuple[int, ...]
    axis: int | None


class RowAnalysis:
    """The analysis of an opened loop's step. Nodes in `outside` are left to JAX even if they would fit."""

    def __init__(self, loop: Loop, *, outside: Container[GraphNode] = ()) -> None:
        self.loop, self.count = loop, loop.rows
        self.first_axis = None if loop.rows == 1 else 0
        self.columns = Columns()
        self.sources: dict[RowSource, int] = {}
        self.matrices: dict[products.Matrix, int] = {}
        self._numbers: dict[Var, float | None] = {}
        self._distinct_shapes: dict[Var, tuple[int, ...]] = {}
        self._widest = jnp.float64 if any(var.dtype == jnp.float64 for var in loop.varying) else jnp.float32
        # The copies of a `vmap` over single rows become the rows, so what differs among them is read for each row.
        mapped = (var for level in loop.maps for var in pick(loop.body.inputs, level.operands) if loop.rows == 1)
        self._of_one_copy = loop.body.downstream(mapped)
        self.of: dict[Var, Row] = {}
        self.late: dict[Var, str] = {}
        self.everything_fits = True
        for i, var in enumerate(loop.carry):
            shape = one_row(var.shape, self.first_axis)
            if var.dtype in STORABLE and var.aval.size:
                self.of[var] = Row(self.columns.emit(ir.Carried(i, math.prod(shape))).reshape(shape), self.first_axis)
            else:
                self.late[var] = f"the state holds {var.aval.str_short()}, and the kernel carries only real numbers"
        for var in loop.xs:
            if var.dtype in STORABLE and (loop.rows == 1 or var.shape[:1] == (loop.rows,)) and var.aval.size:
                self.of[var] = self.read(var, self.first_axis)
        for node in loop.body.nodes:
            self._note_repeats(node)
            self._visit(node, node in outside)

    def _visit(self, node: GraphNode, outside: bool) -> None:
        reason = next((self.late[var] for var in node.inputs if var in self.late), None)
        if reason is None and any(var in self.of for var in node.inputs):
            try:
                if outside:
                    raise Unfit("is left until after the loop")
                results = zip(node.outputs, self._lower(node), strict=True)
                self.of.update([(var, row if node.name in EXACT else self._in_range(var, row)) for var, row in results])
            except Unfit as unfit:
                reason = at_line(node, f"`{node.name}` {unfit}")
                self.everything_fits = False
        if reason is not None and node.outputs and node.outputs[0] in self.loop.carried:
            self.late.update(dict.fromkeys(node.outputs, reason))

    def _lower(self, node: GraphNode) -> list[Row]:
        if node.name not in OPERATIONS:
            raise Unfit("has no form in the kernel")
        for var in node.outputs:
            if var.dtype not in STORABLE:
                raise Unfit(f"gives {var.dtype}, and the kernel computes only with real numbers and booleans")
        if node.name == "dot_general":
            return [self._product(node)]
        data = [node.inputs[i] for i in indexing.DATA_OPERANDS.get(node.name, range(len(node.inputs)))]
        axis = next((self.of[var].axis for var in data if var in self.of), self.first_axis)
        if node.name in indexing.DATA_OPERANDS:
            operands = [self.of[var] if var in self.of else self.read(var, axis) for var in data]
            sizes = [1 if o.axis is None else var.shape[o.axis] for o, var in zip(operands, data, strict=True)]
            if any(size != self.count for size in sizes):
                raise Unfit(MIXES_ROWS)
            return [indexing.lower(self.columns, self.loop.body, node, operands, self.count)]
        operands = [self.read(var, axis) for var in data]
        if node.name in DISCONTINUOUS and data[0].dtype == jnp.bfloat16:
            operands = [self._rounded(data[0], operand) for operand in operands]
        if axis is not None and node.name not in elementwise.RULES:
            axis = axis_after(node, 0, axis, self.count)
            if axis is None:
                raise Unfit(MIXES_ROWS)
        shape, arrays = one_row(node.outputs[0].shape, axis), [operand.columns for operand in operands]
        if node.name in rearranging.RULES:
            return [Row(np.asarray(part), axis) for part in rearranging.RULES[node.name](node.params, shape, *arrays)]
        if node.name in reductions.OPERATIONS:
            return [Row(reductions.lower(self.columns, node, shape, *arrays), axis)]
        return [Row(np.broadcast_to(elementwise.RULES[node.name](self.columns, node, *arrays), shape), axis)]

    def _product(self, node: GraphNode) -> Row:
        side = 0 if node.inputs[0] in self.of else 1
        row, weights = self.of[node.inputs[side]], node.inputs[1 - side]
        if weights in self.loop.varying:
            raise Unfit("multiplies two arrays that both change from step to step")
        if weights.dtype not in STORABLE - {jnp.dtype(bool)} or not weights.aval.size or not row.columns.size:
            raise Unfit(f"has weights of {weights.aval.str_short()}")
        return products.lower(self.columns, self.loop.body, node, side, row, self.matrices)

    def _in_range(self, var: Var, row: Row) -> Row:
        """A program may keep more digits than a value's type has, as XLA may, but it must overflow where that does."""
        narrow = var.is_inexact and jnp.finfo(var.dtype).maxexp < jnp.finfo(self._widest).maxexp
        return self._rounded(var, row) if narrow else row

    def _rounded(self, var: Var, row: Row) -> Row:
        return row._replace(columns=self.columns.map(f"round_{var.dtype.name}", row.columns))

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
            raise Unfit(f"reads {var.dtype}, and the kernel computes only with real numbers and booleans")
        shape = self._distinct_shapes.get(var, var.shape)
        has_rows = axis is not None and shape[axis] > 1
        fixed_kind = ir.Context if has_rows or var in self._of_one_copy else ir.Vector
        kind = ir.Input if var in self.loop.varying else fixed_kind
        index = self.sources.setdefault(RowSource(var, shape, axis if has_rows else None), len(self.sources))
        columns = self.columns.emit(kind(index, math.prod(one_row(shape, axis)))).reshape(one_row(shape, axis))
        return Row(np.broadcast_to(columns, one_row(var.shape, axis)), axis)

    def _number(self, var: Var) -> float | None:
        """The one number that fills `var`, if that is known while tracing."""
        real = var.dtype in STORABLE or jnp.issubdtype(var.dtype, jnp.integer)
        return float(var.constant) if var.constant is not None and not var.shape and real else self._numbers.get(var)

    def _note_repeats(self, node: GraphNode) -> None:
        """Notes a result that is one number throughout, and its shape with 1 where it is only a broadcast."""
        if len(node.inputs) != 1 or len(node.outputs) != 1:
            return
        (operand,), (var,) = node.inputs, node.outputs
        shape, number = self._distinct_shapes.get(operand, operand.shape), self._number(operand)
        if node.name == "broadcast_in_dim":
            sizes = dict(zip(node.params["broadcast_dimensions"], shape, strict=True))
            self._distinct_shapes[var] = tuple(sizes.get(i, 1) for i in range(len(var.shape)))
        elif node.name in elementwise.RULES:
            self._distinct_shapes[var] = shape
        keeps_number = node.name in ("broadcast_in_dim", "convert_element_type", "reshape", *IDENTITIES)
        if keeps_number and number is not None and var.dtype in STORABLE:
            with np.errstate(over="ignore"):
                self._numbers[var] = float(np.asarray(number).astype(var.dtype))


def find_rows(loop: Loop) -> tuple[list[int | None], bool]:
    """Each y's axis of rows (None if no row program makes it), and whether the step keeps its rows apart."""
    rows = RowAnalysis(loop.opened())
    return [(rows.of[var].axis or 0) if var in rows.of else None for var in rows.loop.ys], rows.everything_fits
