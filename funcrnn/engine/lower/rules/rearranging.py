"""Operations that only move elements, to places that are known while tracing."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

from funcrnn.engine.graph.nodes import GraphNode
from funcrnn.engine.graph.operations import IDENTITIES
from funcrnn.engine.lower.builder import Builder
from funcrnn.engine.lower.pieces import is_bordered, window_of
from funcrnn.engine.lower.tensor import IndexMap, Indices, Tensor, joined, replaced
from funcrnn.engine.program import tensors as ir

TAKE_PIECES = frozenset({*IDENTITIES, "concatenate", "stack", "pad", "reshape", "squeeze", "slice"})
"""These rules can be given tensors in pieces, which may then be written straight to where they are wanted."""


def _flattening(fine: Sequence[int], coarse: Sequence[int]) -> IndexMap | None:
    """From indices in `fine` to those in `coarse`, if each dimension of that is a run of whole dimensions."""
    if not set(itertools.accumulate(coarse, int.__mul__)) <= {1, *itertools.accumulate(fine, int.__mul__)}:
        return None

    def flatten(indices: Indices) -> Indices:
        rest, result = zip(indices, fine, strict=True), []
        for size in coarse:
            total, covered = ir.Index(), 1
            while covered < size:
                index, own = next(rest)
                total, covered = total.times(own).plus(index if own > 1 else 0), covered * own
            result.append(total)
        return result

    return flatten


def reshaped(b: Builder, a: Tensor, shape: Sequence[int]) -> Tensor:
    merge, split = _flattening(a.shape, shape), _flattening(shape, a.shape)
    if merge and (a.pieces or not split):
        return a.placed(shape, merge)
    if split:
        return b.readable(a).view(shape, split)
    edges = sorted({1, *itertools.accumulate(a.shape, int.__mul__)} & {1, *itertools.accumulate(shape, int.__mul__)})
    return reshaped(b, reshaped(b, a, [high // low for low, high in itertools.pairwise(edges)]), shape)


def transposed(a: Tensor, order: Sequence[int]) -> Tensor:
    order = list(order)
    return a.view([a.shape[i] for i in order], lambda at: [at[order.index(i)] for i in range(len(order))])


def padded(b: Builder, a: Tensor, fill: Tensor, config: Sequence[Sequence[int]]) -> Tensor:
    fill = b.stored(fill)
    for axis, (low, high, between) in enumerate(config):
        size = a.shape[axis]
        if between and size > 1:
            spaced = b.copy(fill.spread(replaced(a.shape, axis, size + (size - 1) * between), ()))
            b.write(a, spaced.window([0] * len(config), a.shape, replaced([1] * len(config), axis, between + 1)))
            a, size = spaced, spaced.shape[axis]
        total = low + size + high
        before = min(max(low, 0), total)
        kept = max(size + min(low, 0) + min(high, 0), 0)
        if kept < size:
            a = b.readable(a).part(axis, min(max(-low, 0), size), kept)
        margins = [fill.spread(replaced(a.shape, axis, width), ()) for width in (before, total - before - kept)]
        a = joined([margins[0], a, margins[1]], axis)
    return a


def _reshape_in_order(b: Builder, node: GraphNode, a: Tensor) -> Tensor:
    return reshaped(b, transposed(a, node.params["dimensions"]), node.outputs[0].shape)


def _stack(b: Builder, node: GraphNode, *tensors: Tensor) -> Tensor:
    axis = node.params["axis"]
    return joined([reshaped(b, a, replaced(node.outputs[0].shape, axis, 1)) for a in tensors], axis)


def _split(_: Builder, node: GraphNode, a: Tensor) -> list[Tensor]:
    sizes = [int(size) for size in node.params["sizes"]]
    starts = itertools.accumulate(sizes, initial=0)
    return [a.part(node.params["axis"], start, size) for start, size in zip(starts, sizes, strict=False)]


def _slice(b: Builder, node: GraphNode, a: Tensor) -> Tensor:
    starts, strides = ([int(i) for i in node.params[name] or ()] for name in ("start_indices", "strides"))
    if is_bordered(a) and set(strides) <= {1}:
        return window_of(b, a, starts, node.outputs[0].shape)
    return b.readable(a).window(starts, node.outputs[0].shape, strides)


def _reverse(_: Builder, node: GraphNode, a: Tensor) -> Tensor:
    strides = [-1 if axis in node.params["dimensions"] else 1 for axis in range(len(a.shape))]
    return a.window([(size - 1) * (by < 0) for size, by in zip(a.shape, strides, strict=True)], a.shape, strides)


def _tile(b: Builder, node: GraphNode, a: Tensor) -> Tensor:
    shape = [size for pair in zip(node.params["reps"], a.shape, strict=True) for size in pair]
    return reshaped(b, b.spread(a, shape, range(1, len(shape), 2)), node.outputs[0].shape)


def _broadcast(b: Builder, node: GraphNode, a: Tensor) -> Tensor:
    return b.spread(a, node.outputs[0].shape, node.params["broadcast_dimensions"])


def is_view(node: GraphNode) -> bool:
    """Whether its rule only changes indices."""
    if node.name == "reshape":
        return not math.prod(node.inputs[0].shape) or bool(_flattening(node.outputs[0].shape, node.inputs[0].shape))
    return node.name in _VIEWS


_VIEWS = frozenset({*IDENTITIES, "broadcast_in_dim", "squeeze", "transpose", "slice", "split", "unstack", "rev"})
RULES: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(IDENTITIES, lambda _, __, *tensors: list(tensors)),
    **dict.fromkeys(("reshape", "squeeze"), lambda b, node, a: reshaped(b, a, node.outputs[0].shape)),
    "reshape[dimensions]": _reshape_in_order,
    "broadcast_in_dim": _broadcast,
    "transpose": lambda _, node, a: transposed(a, node.params["permutation"]),
    "slice": _slice,
    "split": _split,
    "unstack": lambda _, node, a: [a.row(ir.Index(i), node.params["axis"]) for i in range(len(node.outputs))],
    "rev": _reverse,
    "tile": _tile,
    "concatenate": lambda _, node, *tensors: joined(tensors, node.params["dimension"]),
    "stack": _stack,
    "pad": lambda b, node, a, fill: padded(b, a, fill, [list(map(int, c)) for c in node.params["padding_config"]]),
}
