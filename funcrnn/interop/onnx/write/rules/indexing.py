"""Reading and writing at computed places. Indices out of range are clamped or dropped as in JAX."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from funcrnn.interop.onnx.write.graph import OnnxGraph, OnnxValue
from funcrnn.interop.onnx.write.primitive import operator, reshaped


def _dynamic_slice(graph: OnnxGraph, out: Any, x: OnnxValue, *starts: OnnxValue, slice_sizes: Any) -> str:
    given = graph.node("Concat", *(graph.node("Unsqueeze", graph.cast(s, np.int64), [0]) for s in starts), axis=0)
    most = [size - taken for size, taken in zip(x.shape, slice_sizes, strict=True)]
    first = graph.node("Max", graph.node("Min", given, most), [0])
    return graph.node("Slice", x, first, graph.node("Add", first, slice_sizes))


RULES: dict[str, Callable[..., Any]] = {"dynamic_slice": _dynamic_slice}


def _starts(
    shape: Sequence[Any], sizes: Sequence[Any], indices: Array, mapped: Sequence[int], batching: dict[int, int]
) -> tuple[dict[int, Array], Array]:
    """Where each window starts along each indexed axis, clamped, and whether it needed no clamping."""
    starts = {axis: lax.broadcasted_iota(jnp.int32, indices.shape[:-1], along) for axis, along in batching.items()}
    inside = jnp.ones(indices.shape[:-1], bool)
    for position, axis in enumerate(mapped):
        given = lax.index_in_dim(indices, position, indices.ndim - 1, keepdims=False)
        given = _as_int32(given)
        starts[axis] = jnp.maximum(jnp.minimum(given, shape[axis] - sizes[axis]), 0)
        inside &= starts[axis] == given
    return starts, inside


def _as_int32(indices: Array) -> Array:
    """An index that does not fit stays out of range, where a plain conversion could wrap it around into the range."""
    if np.can_cast(indices.dtype, np.int32):
        return indices.astype(jnp.int32)
    low = -1 if jnp.issubdtype(indices.dtype, jnp.signedinteger) else 0
    return jnp.clip(indices, low, np.iinfo(np.int32).max).astype(jnp.int32)


def _gather(
    x: Array, indices: Array, *, dimension_numbers: Any, slice_sizes: Any, mode: Any, fill_value: Any = 0
) -> Array:
    numbers, count = dimension_numbers, indices.ndim - 1
    batching = dict(zip(numbers.operand_batching_dims, numbers.start_indices_batching_dims, strict=True))
    starts, inside = _starts(x.shape, slice_sizes, indices, numbers.start_index_map, batching)
    kept = [axis for axis in range(x.ndim) if axis not in (*numbers.collapsed_slice_dims, *batching)]
    whole = [axis for axis in kept if slice_sizes[axis] == x.shape[axis]]
    partial = [axis for axis in kept if axis not in whole]
    indexed = [axis for axis in range(x.ndim) if axis not in whole]

    grid = (*indices.shape[:-1], *(slice_sizes[axis] for axis in partial))
    zeros = jnp.zeros(indices.shape[:-1], jnp.int32)
    places = [lax.broadcast_in_dim(starts.get(axis, zeros), grid, range(count)) for axis in indexed]
    for position, axis in enumerate(partial):
        places[indexed.index(axis)] += lax.broadcasted_iota(jnp.int32, grid, count + position)
    shape = (*grid, *(x.shape[axis] for axis in whole))
    y = _taken(x.transpose(*indexed, *whole), places, shape)
    if mode == lax.GatherScatterMode.FILL_OR_DROP:
        y = jnp.where(lax.broadcast_in_dim(inside, shape, range(count)), y, jnp.array(fill_value, x.dtype))
    return jnp.moveaxis(y, [count + (partial + whole).index(axis) for axis in kept], numbers.offset_dims)


def _taken(x: Array, places: list[Array], shape: tuple[Any, ...]) -> Array:
    """x[*places]."""
    if not places:
        return jnp.broadcast_to(x, shape)
    sizes = x.shape[: len(places)]
    rows = reshaped(x, math.prod(sizes), *x.shape[len(places) :])
    return operator("Gather", [rows, _flat(places, sizes)], [(shape, x.dtype)])[0]


def _flat(places: list[Array], sizes: Sequence[Any]) -> Array:
    return functools.reduce(lambda flat, k: flat * sizes[k] + places[k], range(1, len(places)), places[0])


def _scatter(
    reduction: str,
    x: Array,
    indices: Array,
    updates: Array,
    *,
    dimension_numbers: Any,
    mode: Any,
    update_consts: Any = (),
) -> Array:
    numbers = dimension_numbers
    batching = dict(zip(numbers.operand_batching_dims, numbers.scatter_indices_batching_dims, strict=True))
    kept = [axis for axis in range(x.ndim) if axis not in (*numbers.inserted_window_dims, *batching)]
    windows = dict(zip(kept, numbers.update_window_dims, strict=True))
    sizes = [updates.shape[windows[axis]] if axis in windows else 1 for axis in range(x.ndim)]
    starts, inside = _starts(x.shape, sizes, indices, numbers.scatter_dims_to_operand_dims, batching)
    others = [axis for axis in range(updates.ndim) if axis not in numbers.update_window_dims]

    places = [jnp.zeros(updates.shape, jnp.int32) for _ in range(max(x.ndim, 1))]
    for axis, start in starts.items():
        places[axis] += lax.broadcast_in_dim(start, updates.shape, others)
    for axis, along in windows.items():
        places[axis] += lax.broadcasted_iota(jnp.int32, updates.shape, along)
    flat = _flat(places, x.shape)
    if mode != lax.GatherScatterMode.CLIP:  # what is dropped goes to one spare element
        flat = jnp.where(lax.broadcast_in_dim(inside, updates.shape, others), flat, x.size)
    spare = jnp.concatenate([x.ravel(), jnp.zeros(1, x.dtype)])
    (y,) = operator(
        "ScatterElements", [spare, flat.ravel(), updates.ravel()], [(spare.shape, x.dtype)], reduction=reduction
    )
    return lax.slice_in_dim(y, 0, x.size).reshape(x.shape)


def _combining(reduction: str) -> Callable[..., Array]:
    """The primitive's name already says what its `update_jaxpr` does."""
    return lambda *operands, update_jaxpr, **params: _scatter(reduction, *operands, **params)


def _dynamic_update_slice(x: Array, update: Array, *starts: Array) -> Array:
    axes = tuple(range(x.ndim))
    numbers, mode = lax.ScatterDimensionNumbers(axes, (), axes), lax.GatherScatterMode.CLIP
    return _scatter("none", x, jnp.stack(starts), update, dimension_numbers=numbers, mode=mode) if axes else update


DECOMPOSITIONS: dict[str, Callable[..., Any]] = {
    "gather": _gather,
    "scatter": functools.partial(_scatter, "none"),
    "scatter-add": _combining("add"),
    "scatter-mul": _combining("mul"),
    "scatter-sub": lambda x, indices, updates, **params: _combining("add")(x, indices, -updates, **params),
    "dynamic_update_slice": _dynamic_update_slice,
}
