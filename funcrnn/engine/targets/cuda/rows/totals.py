"""Sums over every row and step: the gradients of biases and of weights."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from funcrnn.engine.graph.nodes import GraphNode, Var, dot_axes
from funcrnn.engine.lower.reasons import check_algorithm
from funcrnn.engine.program.unfit import Unfit
from funcrnn.engine.targets.cuda.rows import program as ir
from funcrnn.engine.targets.cuda.rows.analysis import RowAnalysis
from funcrnn.engine.targets.cuda.rows.columns import limit
from funcrnn.engine.targets.cuda.rows.rules.products import grouped


class ProgramTotal(NamedTuple):
    """Sums of the program, and how to get a term's total from their results."""

    sums: list[ir.Sum]
    assemble: Callable[[Sequence[jax.Array]], jax.Array]


def reduces_rows(rows: RowAnalysis, term: Var) -> bool:
    node = rows.loop.body.producer.get(term)
    return node is not None and node.name in _RULES and any(var in rows.of for var in node.inputs)


def program_totals(rows: RowAnalysis, terms: Sequence[Var]) -> dict[Var, ProgramTotal]:
    """Those of the terms that the program can total over its rows."""
    totals = {}
    for term in terms:
        if term not in rows.of and reduces_rows(rows, term):
            node = rows.loop.body.producer[term]
            with contextlib.suppress(Unfit):
                totals[term] = _RULES[node.name](rows, node)
    return totals


def _column_sum(rows: RowAnalysis, node: GraphNode) -> ProgramTotal:
    row, axes = rows.of[node.inputs[0]], tuple(node.params["axes"])
    if row.axis is not None and row.axis not in axes:
        raise Unfit("keeps the rows")
    sums = [ir.Sum(None, rows.columns.contiguous(row.columns))]
    return ProgramTotal(sums, lambda totals: totals[0].reshape(row.columns.shape).sum(axes))


def _outer_sums(rows: RowAnalysis, node: GraphNode) -> ProgramTotal:
    check_algorithm(node)
    axes, side = [dot_axes(node, 0), dot_axes(node, 1)], 0 if node.inputs[0] in rows.of else 1
    axis = rows.of[node.inputs[side]].axis
    if axis is not None and axis not in axes[side].summed:
        raise Unfit("keeps the rows")
    left, right = (
        grouped(
            rows.read(var, None if axis is None else own.summed[axes[side].summed.index(axis)]).columns,
            *(own.batch, own.summed, own.free),
        )
        for var, own in zip(node.inputs, axes, strict=True)
    )
    blocks, shape = left.shape[:2], node.outputs[0].shape
    limit(math.prod(blocks))
    span = rows.columns.contiguous
    narrow = all(var.dtype == jnp.bfloat16 for var in node.inputs)
    sums = [ir.Sum(span(left[place]), span(right[place]), narrow) for place in np.ndindex(*blocks)]
    return ProgramTotal(sums, lambda totals: jnp.stack(totals).reshape(*blocks, -1).sum(1).reshape(shape))


_RULES = {"reduce_sum": _column_sum, "dot_general": _outer_sums}
