"""Operations that move elements without changing them."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from funcrnn.interop.onnx.write.graph import OnnxGraph, OnnxValue
from funcrnn.interop.onnx.write.primitive import operator


def _broadcast(graph: OnnxGraph, out: Any, x: OnnxValue, *, shape: Any, broadcast_dimensions: Any) -> OnnxValue:
    added = [axis for axis in range(len(shape)) if axis not in broadcast_dimensions]
    aligned = graph.node("Unsqueeze", x, added) if added else x.name
    sizes = dict(zip(broadcast_dimensions, x.shape, strict=True))
    factors = [1 if size == sizes.get(axis, 1) else size for axis, size in enumerate(shape)]
    trailing = added == list(range(len(added)))
    small = x.unexpanded or x.name if trailing else aligned
    expanded = aligned if all(factor == 1 for factor in factors) else graph.node("Expand", aligned, factors)
    return OnnxValue(expanded, out.shape, out.dtype, None if small == expanded else small)


def _slice(
    graph: OnnxGraph, out: Any, x: OnnxValue, *, start_indices: Any, limit_indices: Any, strides: Any = ()
) -> str:
    rank = len(x.shape)
    return (
        graph.node("Slice", x, start_indices, limit_indices, [*range(rank)], strides or [1] * rank) if rank else x.name
    )


def _reverse(graph: OnnxGraph, out: Any, x: OnnxValue, *, dimensions: Any) -> str:
    back, end = [-1] * len(dimensions), [np.iinfo(np.int64).min] * len(dimensions)
    return graph.node("Slice", x, back, end, dimensions, back) if dimensions else x.name


def _iota(graph: OnnxGraph, out: Any, *, dtype: Any, shape: Any, dimension: int) -> OnnxValue:
    numbers = graph.cast(graph.node("Range", np.int64(0), graph.scalar(shape[dimension]), np.int64(1)), dtype)
    along = OnnxValue(numbers, (shape[dimension],), dtype)
    return _broadcast(graph, out, along, shape=shape, broadcast_dimensions=(dimension,))


RULES: dict[str, Callable[..., Any]] = {
    "broadcast_in_dim": _broadcast,
    "reshape": lambda graph, out, x, *, new_sizes: graph.node("Reshape", x, new_sizes, allowzero=1),
    "squeeze": lambda graph, out, x, *, dimensions: graph.node("Squeeze", x, dimensions) if dimensions else x,
    "transpose": lambda graph, out, x, *, permutation: graph.node("Transpose", x, perm=[*map(int, permutation)]),
    "concatenate": lambda graph, out, *parts, dimension: graph.node("Concat", *parts, axis=dimension),
    "split": lambda graph, out, x, *, sizes, axis: graph.node_of(len(out), "Split", x, sizes, axis=axis),
    "tile": lambda graph, out, x, *, reps: graph.node("Tile", x, reps),
    "slice": _slice,
    "rev": _reverse,
    "iota": _iota,
    "dim_as_value": lambda graph, out, *, dim: graph.cast(graph.scalar(dim), out.dtype),
}


def _pad(x: Array, value: Array, *, padding_config: Any) -> Array:
    if x.dtype.kind in "biu" and x.dtype.itemsize < 4:
        return _pad(x.astype(jnp.int32), value.astype(jnp.int32), padding_config=padding_config).astype(x.dtype)
    ends = [[before, after] for before, after, _ in padding_config]
    for axis, (_, _, gap) in enumerate(padding_config):
        if gap and x.shape[axis] != 0:
            spaced = jnp.stack([x, *itertools.repeat(jnp.full_like(x, value), gap)], axis + 1)
            x, ends[axis][1] = lax.collapse(spaced, axis, axis + 2), ends[axis][1] - gap
    shape = [size + before + after for size, (before, after) in zip(x.shape, ends, strict=True)]
    pads = [end[side] for side in (0, 1) for end in ends]
    return operator("Pad", [x, pads, value], [(shape, x.dtype)])[0] if any(pad != 0 for pad in pads) else x


DECOMPOSITIONS: dict[str, Callable[..., Any]] = {
    "pad": _pad,
    "stack": lambda *parts, axis: lax.concatenate([lax.expand_dims(part, [axis]) for part in parts], axis),
    "unstack": lambda x, *, axis: [lax.index_in_dim(x, k, axis, keepdims=False) for k in range(x.shape[axis])],
}
