"""Recognises the nests that are matrix products, and so could run on the prebuilt kernels."""

from __future__ import annotations

import collections
import math
from collections.abc import Container, Iterable
from typing import NamedTuple

from funcrnn.engine.passes import cost
from funcrnn.engine.passes.plan import fixed_operands
from funcrnn.engine.program import tensors as ir
from funcrnn.engine.program.products import is_large_matrix


class WeightProduct(NamedTuple):
    """`target[rows, blocks, column] = add over depth of left[rows, blocks, depth] * weights[blocks, depth, column]`.

    The weights are the same at every step. Each point of the `blocks`, such as a head, has a matrix of its own.
    """

    left: ir.Expression
    weights: ir.Load
    rows: tuple[ir.Axis, ...]
    blocks: tuple[ir.Axis, ...]
    depth: ir.Axis
    column: ir.Axis

    @property
    def size(self) -> int:
        return points_of((*self.blocks, self.depth, self.column))


class OuterSum(NamedTuple):
    """`result[blocks, height, width] = add over all steps and rows of left[rows, blocks, height] * right[..., width]`.

    Attributes:
        result: where the total goes, indexed by this nest's axes, and before them by the task's if it has a share.
        others: the nests that clear the running total, add the step's term to it, and copy it to the result.
    """

    left: ir.Expression
    right: ir.Expression
    rows: tuple[ir.Axis, ...]
    blocks: tuple[ir.Axis, ...]
    height: ir.Axis
    width: ir.Axis
    result: ir.Load
    others: tuple[ir.Nest, ...]

    @property
    def size(self) -> int:
        return points_of((*self.blocks, self.height, self.width))


def points_of(axes: Iterable[ir.Axis]) -> int:
    return math.prod(axis.extent or 1 for axis in axes)


def axes_of(value: ir.Expression) -> set[ir.Axis]:
    """The axes on which a value depends."""
    return ir.axes_in(ir.Load(ir.Buffer((1,), value.dtype), (ir.Index.of(value),)))


def strides_of(access: ir.Load) -> ir.Index:
    """The place of an element in a buffer of static shape, in row-major order."""
    place = ir.Index()
    for size, index in zip(access.buffer.shape, access.indices, strict=True):
        place = place.times(size).plus(index)
    return place


def weight_products(program: ir.TensorProgram) -> dict[ir.Nest, WeightProduct]:
    """Those inside the loop over the steps."""
    fixed = fixed_operands(program)
    nests = ir.nests_of(part for part in program.body if isinstance(part, ir.Block))
    return {nest: found for nest in nests if (found := _weight_product(nest, fixed))}


def factors_of(nest: ir.Nest) -> list[tuple[ir.Expression, ir.Expression]]:
    """The two factors of a sum of products, in both orders."""
    store, term = nest.stores[0], nest.stores[0].value
    if store.combine != "add" or not isinstance(term, ir.Apply) or term.operation != "mul" or term.dtype.kind != "f":
        return []
    left, right = term.arguments
    return [(left, right), (right, left)]


def _weight_product(nest: ir.Nest, fixed: Container[ir.Buffer]) -> WeightProduct | None:
    kept = ir.axes_in(nest.stores[0].target)
    summed = [axis for axis in nest.axes if axis not in kept]
    for left, weights in factors_of(nest) if len(summed) == 1 else ():
        if not isinstance(weights, ir.Load) or weights.buffer not in fixed:
            continue
        strides, of_left, depth = dict(strides_of(weights).terms), axes_of(left), summed[0]
        columns = [axis for axis in nest.axes if axis in strides and axis not in of_left and axis is not depth]
        if not columns or depth not in strides or not strides.keys() <= set(nest.axes):
            continue
        column = min(columns, key=strides.__getitem__)
        blocks = tuple(axis for axis in nest.axes if axis in strides and axis not in (depth, column))
        if min(strides[depth], strides[column]) == 1 and _suits_kernels(depth, column, blocks):
            rows = tuple(axis for axis in nest.axes if axis not in strides)
            return WeightProduct(left, weights, rows, blocks, depth, column)
    return None


def _suits_kernels(one: ir.Axis, other: ir.Axis, blocks: Iterable[ir.Axis]) -> bool:
    return is_large_matrix(one.extent or 1, other.extent or 1) and points_of(blocks) <= cost.MOST_BLOCKS


def outer_sums(program: ir.TensorProgram) -> dict[ir.Nest, OuterSum]:
    """None of the `weight_products` is among them: such a call makes only the term, so its total must stay."""
    users: dict[ir.Buffer, list[ir.Instruction]] = collections.defaultdict(list)
    for part in ir.walk(program.body):
        for buffer in dict.fromkeys(ir.buffers_of(part)):
            users[buffer].append(part)
    with_weights = weight_products(program)
    nests = (nest for nest in ir.nests_of(program.body) if nest not in with_weights)
    return {nest: found for nest in nests if (found := _outer_sum(nest, users, program))}


def _outer_sum(
    nest: ir.Nest, users: dict[ir.Buffer, list[ir.Instruction]], program: ir.TensorProgram
) -> OuterSum | None:
    term = nest.stores[0].target
    kept = _whole_axes(term)
    if not factors_of(nest) or kept is None or len(kept) < 2 or not (others := _totalling(nest, users, program)):
        return None
    *blocks, height, width = kept
    if (height.extent or 1) > (width.extent or 1):  # Sums that share a factor most often share the wider one.
        height, width = width, height
    copied_to = others[-1].stores[0].target
    result = ir.Load(copied_to.buffer, (*copied_to.indices[: -len(term.indices)], *term.indices))
    rows = tuple(axis for axis in nest.axes if axis not in kept)
    for left, right in factors_of(nest):
        if width not in axes_of(left) and height not in axes_of(right) and _suits_kernels(height, width, blocks):
            return OuterSum(left, right, rows, tuple(blocks), height, width, result, others)
    return None


def _whole_axes(access: ir.Load, skipped: int = 0) -> list[ir.Axis] | None:
    """The axes that run over a whole buffer, one for each of its dimensions longer than 1, after those skipped."""
    axes = []
    for size, index in list(zip(access.buffer.shape, access.indices, strict=True))[skipped:]:
        if index.axis is not None and index.axis.extent == size:
            axes.append(index.axis)
        elif size != 1:
            return None
    return axes if len(set(axes)) == len(axes) else None


def _totalling(
    nest: ir.Nest, users: dict[ir.Buffer, list[ir.Instruction]], program: ir.TensorProgram
) -> tuple[ir.Nest, ...] | None:
    """The nests `total = 0`, `total += term` and `result = total`, if nothing else uses the term or the total."""
    term = nest.stores[0].target.buffer
    match users[term]:
        case [
            _,
            ir.Nest(_, (ir.Store(total, ir.Apply("accumulate", (ir.Load() as old, ir.Load() as new))),)) as adding,
        ]:
            pass
        case _:
            return None
    same_points = old.indices == new.indices == total.indices and _whole_axes(total) is not None
    if not same_points or old.buffer is not total.buffer or new.buffer is not term or total.buffer.shape != term.shape:
        return None
    match users[total.buffer]:
        case [
            ir.Nest(_, (ir.Store(_, ir.Number(0)),)) as clearing,
            _,
            ir.Nest(_, (ir.Store(result, ir.Load() as read),)) as copying,
        ]:
            is_whole = _whole_axes(read) is not None and result.indices[-len(read.indices) :] == read.indices
            is_last = clearing in program.body and copying in program.body and result.buffer in program.results
            return (clearing, adding, copying) if is_whole and is_last and len(users[result.buffer]) == 1 else None
    return None
