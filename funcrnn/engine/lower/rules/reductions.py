"""Reductions, products and windows: all of them combine terms over some axes."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax

from funcrnn.engine.graph.nodes import GraphNode, dot_axes
from funcrnn.engine.lower.builder import Builder
from funcrnn.engine.lower.reasons import FULL_PRECISION
from funcrnn.engine.lower.rules.rearranging import padded, reshaped, transposed
from funcrnn.engine.lower.tensor import Indices, Tensor, apply, converted, filled
from funcrnn.engine.lower.types import held_as
from funcrnn.engine.program import tensors as ir

_COMBINES = {"sum": "add", "prod": "mul", **{name: name for name in ("max", "min", "and", "or", "xor")}}


def _reduce(combine: str, b: Builder, node: GraphNode, a: Tensor) -> Tensor:
    axes, shape = node.params["axes"], node.outputs[0].shape
    a = transposed(a, sorted(range(len(a.shape)), key=lambda axis: axis in axes))
    if math.prod(a.shape[len(shape) :]) == 1:
        return reshaped(b, a, shape)
    if b.is_repeatable:  # A product that nothing else reads would be joined to the sum.
        a = b.stored(a)
    return b.reduce(combine, a.dtype, shape, a.shape[len(shape) :], lambda at, other: a.at([*at, *other]))


def _dot(b: Builder, node: GraphNode, *operands: Tensor) -> Tensor:
    (result,), (left, right) = node.outputs, (dot_axes(node, 0), dot_axes(node, 1))
    dtype, shared = held_as(result.dtype), len(left.batch)
    over = [operands[0].shape[axis] for axis in left.summed]
    shape, sides = [*result.shape, *over], []
    for a, own, start in zip(operands, (left, right), (shared, shared + len(left.free)), strict=True):
        axes = [*range(shared), *range(start, start + len(own.free)), *range(len(result.shape), len(shape))]
        a = converted(a, dtype)
        if math.prod(shape) > a.size:  # It is read several times. In its own order, a kernel can take it as it is.
            a = b.stored(a)
        sides.append(transposed(a, sum(own, ())).spread(shape, axes))

    # JAX gives the gradient of a matrix as a product and a transpose. That is stored as it will be read.
    order = b.wanted_orders.get(result, range(len(result.shape)))
    back = sorted(range(len(order)), key=order.__getitem__)

    def term(at: Indices, other: Indices) -> ir.Expression:
        return apply("mul", *(side.at([*(at[i] for i in back), *other]) for side in sides))

    product = b.reduce("add", dtype, [result.shape[i] for i in order], over, term, max(side.depth for side in sides))
    if product.buffer and product.size and math.prod(over) and isinstance(nest := b.body[-1], ir.Nest):
        b.body[-1] = ir.Nest(nest.axes, (dataclasses.replace(nest.stores[0], precision=precision_of(node)),))
    return transposed(product, back) if result in b.wanted_orders else product


def precision_of(product: GraphNode) -> str | None:
    if all(var.dtype.name == "bfloat16" for var in product.inputs):
        return ir.BFLOAT16
    return ir.HIGHEST if asks_for_full_precision(product) else None


def asks_for_full_precision(product: GraphNode) -> bool:
    return any(part in FULL_PRECISION for part in jax.tree.leaves(product.params["precision"]))


def _sliding(at: Indices, offsets: Indices, strides: Sequence[int], dilations: Sequence[int]) -> list[ir.Index]:
    return [i.times(int(s)).plus(k.times(int(d))) for i, k, s, d in zip(at, offsets, strides, dilations, strict=True)]


def _margins(padding: Sequence[Sequence[int]], dilations: Sequence[int]) -> list[tuple[int, int, int]]:
    return [(int(low), int(high), int(d) - 1) for (low, high), d in zip(padding, dilations, strict=True)]


def _reduce_window(combine: str, b: Builder, node: GraphNode, a: Tensor) -> Tensor:
    p, fill = node.params, filled((), ir.identity_of(combine, a.dtype), a.dtype)
    a = b.stored(padded(b, a, fill, _margins(p["padding"], p["base_dilation"])))

    def term(at: Indices, offsets: Indices) -> ir.Expression:
        return a.at(_sliding(at, offsets, p["window_strides"], p["window_dilation"]))

    return b.reduce(combine, a.dtype, node.outputs[0].shape, p["window_dimensions"], term)


def _convolution(b: Builder, node: GraphNode, image: Tensor, kernel: Tensor) -> Tensor:
    p, dtype = node.params, held_as(node.outputs[0].dtype)
    image_order, kernel_order, result_order = p["dimension_numbers"]
    margins = [(0, 0, 0), (0, 0, 0), *_margins(p["padding"], p["lhs_dilation"])]
    image = b.stored(padded(b, transposed(converted(image, dtype), image_order), filled((), 0, dtype), margins))
    kernel = b.stored(transposed(converted(kernel, dtype), kernel_order))
    shape = rows, features, *space = [node.outputs[0].shape[axis] for axis in result_order]
    groups = p["feature_group_count"] * p["batch_group_count"]

    def term(at: Indices, other: Indices) -> ir.Expression:
        (row, group, feature, *place), (channel, *offsets) = at, other
        row = row.plus(group.times(rows * (p["batch_group_count"] > 1)))
        source = channel.plus(group.times(kernel.shape[1] * (p["feature_group_count"] > 1)))
        seen = image.at([row, source, *_sliding(place, offsets, p["window_strides"], p["rhs_dilation"])])
        return apply("mul", seen, kernel.at([feature.plus(group.times(features // groups)), channel, *offsets]))

    result = b.reduce("add", dtype, [rows, groups, features // groups, *space], kernel.shape[1:], term)
    return transposed(b.readable(reshaped(b, result, shape)), [result_order.index(i) for i in range(len(shape))])


RULES: dict[str, Callable[..., Any]] = {
    **{f"reduce_{name}": functools.partial(_reduce, combine) for name, combine in _COMBINES.items()},
    **{f"reduce_window_{name}": functools.partial(_reduce_window, _COMBINES[name]) for name in ("sum", "max", "min")},
    "dot_general": _dot,
    "conv_general_dilated": _convolution,
}
