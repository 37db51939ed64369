"""Runs the large products before and after a loop on the CPU's kernels, for all steps at once.

XLA would copy the operands of a product that sums over their leading axes, as a weight's gradient does, and then
multiply at a fraction of the processor's rate. The kernels read them in place, in 16 or 8 bits too, and skip padding.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from funcrnn.decompositions import complex as pairs
from funcrnn.engine.graph.all_steps import AllSteps
from funcrnn.engine.graph.loop import Loop
from funcrnn.engine.graph.nodes import DotAxes, GraphNode, Var, dot_axes, dot_sizes
from funcrnn.engine.graph.quantized import quantized_block
from funcrnn.engine.lower import coverage
from funcrnn.engine.lower.padding import Flags
from funcrnn.engine.lower.rules.reductions import precision_of
from funcrnn.engine.lower.types import NARROW_FLOATS, held_as
from funcrnn.engine.program import products
from funcrnn.engine.runtime import installed, kernels
from funcrnn.engine.runtime.cores import cores

# In multiply-adds, of which a core does some 50,000 in a microsecond.
_LEAST_WORK = 100_000  # A native call costs XLA about 2 microseconds.
_WORK_PER_THREAD = 2_500_000  # Waking one takes 10.
_SHORTEST_SIDE = 8
_MOST_BLOCKS = 64
_NARROWEST_STRIP = 128  # Each thread packs the whole left factor, which costs it 3% at this width.
_SHORTEST_RUN = 256  # Of the rows that a thread takes. Adding its share to the others' costs as much as 40 rows.
_NOTHING = np.zeros(1, np.int8)  # In place of an array that a routine does not read.


class _Weights(NamedTuple):
    """A matrix, or with `transposed` its transpose, and the scales of its own columns if it has 8 bits."""

    values: jax.Array
    transposed: bool
    scales: jax.Array | None = None


class OutsideProducts:
    """Gives `values` the products that suit the kernels, and leaves the others to it."""

    def __init__(self, loop: Loop, values: AllSteps, flags: Flags | None) -> None:
        self._loop, self._values, self._flags = loop, values, flags

    def provide(self, variables: Iterable[Var]) -> None:
        """Those with weights, among values that are in the graph's order."""
        for var in variables:
            node = self._loop.body.producer[var]
            changing = [side for side, operand in enumerate(node.inputs) if operand in self._loop.varying]
            if len(changing) != 1 or not self._suits(node, most_blocks=1):
                continue
            _, width, depth = dot_sizes(node, 1 - changing[0])
            if min(width, depth) >= _SHORTEST_SIDE:
                self._values.provide(var, *self._product(node, changing[0]))

    def totals(self, terms: Iterable[Var]) -> dict[Var, jax.Array]:
        """Of the terms that are products of two changing values."""
        totals = {}
        for term in terms:
            node = self._loop.body.producer.get(term)
            if not node or not self._loop.varying.issuperset(node.inputs) or not self._suits(node, _MOST_BLOCKS):
                continue
            (_, height, _), (_, width, _) = dot_sizes(node, 0), dot_sizes(node, 1)
            if min(height, width) >= _SHORTEST_SIDE:
                totals[term] = self._total(node)
        return totals

    def _suits(self, node: GraphNode, most_blocks: int) -> bool:
        if node.name != "dot_general" or coverage.obstacle(node):
            return False
        blocks, _, depth = dot_sizes(node, 0)
        work = self._loop.steps * node.outputs[0].aval.size * depth
        kinds = {"c" if var.dtype.kind == "c" else var.is_inexact for var in (*node.inputs, *node.outputs)}
        return kinds in ({True}, {"c"}) and blocks <= most_blocks and work >= _LEAST_WORK

    def _stacked(self, node: GraphNode, side: int) -> tuple[jax.Array, int, DotAxes]:
        """An operand for all steps, its time axis, and where its other axes are."""
        var = node.inputs[side]
        time = self._loop.time_axis_for(var)
        moved = (tuple(axis + (axis >= time) for axis in group) for group in dot_axes(node, side))
        return self._values.stacked(var, time), time, DotAxes(*moved)

    # Products with weights

    def _product(self, node: GraphNode, side: int) -> tuple[jax.Array, int]:
        """The result, and its time axis."""
        (array, time, axes), result, flags = self._stacked(node, side), node.outputs[0], self._flags
        rows = sorted((time, *axes.free))
        needed = flags and flags.spread(flags.needed, node.inputs[side], time, rows)
        to_next_step = math.prod(array.shape[axis] for axis in rows if axis > time) * (-1 if self._loop.reverse else 1)
        multiply = functools.partial(_multiply, needed=needed, to_next_step=to_next_step, precision=precision_of(node))

        left, weights = _matrix(array, rows, (*axes.batch, *axes.summed)), self._weights(node, 1 - side)
        if result.dtype.kind == "c":
            left, right = left.astype(result.dtype), weights.values.astype(result.dtype)
            on_parts: Any = lambda a, b: multiply(a, weights._replace(values=b))  # noqa: E731
            made = jax.lax.complex(*pairs.multiply((left.real, left.imag), (right.real, right.imag), on_parts))
        else:
            made = multiply(left.astype(held_as(result.dtype)), weights).astype(result.dtype)

        row_shape, ones = [array.shape[axis] for axis in rows], [1] * len(axes.batch)
        column_shape = [node.inputs[1 - side].shape[axis] for axis in dot_axes(node, 1 - side).free]
        if side == 0:
            return made.reshape(*ones, *row_shape, *column_shape), len(ones) + rows.index(time)
        return made.T.reshape(*ones, *column_shape, *row_shape), len(ones) + len(column_shape) + rows.index(time)

    def _weights(self, node: GraphNode, side: int) -> _Weights:
        var, axes = node.inputs[side], dot_axes(node, side)
        transposed = 0 not in axes.summed
        block = quantized_block(self._loop.body, var)
        if block and len(axes.summed) == 1 and block.scales.dtype == node.outputs[0].dtype == np.float32:
            rows, columns = (slice(own.start, own.stop, own.step) for own in (block.rows, block.columns))
            values, scales = (jnp.asarray(self._values.once(part)) for part in (block.values, block.scales))
            return _Weights(values[rows, columns], transposed != block.transposed, scales[columns])
        array, free = jnp.asarray(self._values.once(var)), (*axes.batch, *axes.free)
        return _Weights(
            _matrix(array, free, axes.summed) if transposed else _matrix(array, axes.summed, free), transposed
        )

    # Sums of outer products

    def _total(self, node: GraphNode) -> jax.Array:
        (a, a_time, a_axes), (b, b_time, b_axes) = self._stacked(node, 0), self._stacked(node, 1)
        summed = sorted([(a_time, b_time), *zip(a_axes.summed, b_axes.summed, strict=True)])
        a_rows, b_rows = zip(*summed, strict=True)
        active = None
        for var, time, rows in zip(node.inputs, (a_time, b_time), (a_rows, b_rows), strict=True):
            if self._flags and active is None:
                active = self._flags.spread(self._flags.active, var, time, rows)

        term, blocks = node.outputs[0], dot_sizes(node, 0)[0]
        left, right = _matrix(a, a_rows, a_axes.batch + a_axes.free), _matrix(b, b_rows, b_axes.batch + b_axes.free)
        total: Any = functools.partial(_outer_sums, blocks=blocks, active=active, precision=precision_of(node))
        if term.dtype.kind == "c":
            left, right = left.astype(term.dtype), right.astype(term.dtype)
            parts = pairs.multiply((left.real, left.imag), (right.real, right.imag), total)
            return jax.lax.complex(*parts).reshape(term.shape)
        return total(left.astype(held_as(term.dtype)), right.astype(held_as(term.dtype))).reshape(term.shape)


def _matrix(array: jax.Array, rows: Sequence[int], columns: Sequence[int]) -> jax.Array:
    return array.transpose(*rows, *columns).reshape(math.prod(array.shape[axis] for axis in rows), -1)


def _multiply(
    left: jax.Array, weights: _Weights, needed: jax.Array | None, to_next_step: int, precision: str | None
) -> jax.Array:
    """A row that is not `needed` repeats that of the step before."""
    values, transposed, scales = weights
    if scales is not None and transposed:
        left, scales = left * scales[None], None
    is_narrow = values.dtype == np.int8 or values.dtype in NARROW_FLOATS
    values = values if is_narrow and left.dtype == np.float32 else values.astype(left.dtype)
    (rows, depth), width = left.shape, values.shape[0 if transposed else 1]
    first_scale = None if scales is None else 0
    matrix = products.StoredMatrix(values.dtype, 0, values.shape[1], transposed, depth, width, first_scale, precision)
    settings = [rows, 0 if needed is None else to_next_step, *matrix.settings(kernels.chosen(), rows, rows)]
    result = jax.ShapeDtypeStruct((rows, width), left.dtype)
    return _call("multiply_all_rows", [left, values, scales, needed], result, settings, _threads(rows * depth * width))


def _outer_sums(
    left: jax.Array, right: jax.Array, blocks: int, active: jax.Array | None, precision: str | None
) -> jax.Array:
    """`left.T @ right` for each block of columns, over the rows that are `active`."""
    rows, height, width = len(left), left.shape[1] // blocks, right.shape[1] // blocks
    threads, runs, strips = _threads(rows * blocks * height * width), 1, 1
    if blocks < threads and width >= threads * _NARROWEST_STRIP:
        strips = threads
    elif blocks < threads:
        runs = max(1, min(threads, rows // _SHORTEST_RUN))
    chosen = kernels.chosen()
    format = products.format_of_sum(left.dtype, precision, chosen)
    settings = [chosen.number, format, rows, height, width, runs, blocks, strips, active is not None]
    result = jax.ShapeDtypeStruct((runs, blocks, height, width), left.dtype)
    return functools.reduce(jnp.add, _call("sum_all_outer_products", [left, right, active], result, settings, threads))


def _threads(work: int) -> int:
    return min(cores(), 1 + work // _WORK_PER_THREAD)


def _call(routine: str, arrays: Sequence[Any], result: Any, settings: Sequence[int], threads: int) -> Any:
    call = jax.ffi.ffi_call(installed.ROUTINE, result, vmap_method="sequential")
    attributes = {"routine": installed.as_words([routine]), "settings": np.array(settings, np.int64)}
    return call(*(_NOTHING if a is None else a for a in arrays), **attributes, members=np.int64(threads))
