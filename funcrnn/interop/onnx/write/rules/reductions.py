"""Reductions, running totals, sorting and pooling."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from funcrnn.interop.errors import Refusal
from funcrnn.interop.onnx.write.graph import OnnxGraph, OnnxValue
from funcrnn.interop.onnx.write.inlining import InliningGraph
from funcrnn.interop.onnx.write.primitive import operator, reshaped

_REDUCTIONS = {"sum": "Sum", "max": "Max", "min": "Min", "or": "Max", "and": "Min"}
_RUNNING = {"cummax": jnp.maximum, "cummin": jnp.minimum, "cumprod": jnp.multiply, "cumlogsumexp": jnp.logaddexp}


def _as_numbers(graph: OnnxGraph, x: OnnxValue) -> Any:
    if x.dtype == np.uint64:
        raise Refusal("ONNX cannot express a reduction or a sort of uint64; convert it to int64")
    return graph.widened(x, x.dtype)


def _reduce(name: str, graph: InliningGraph, out: Any, x: OnnxValue, *, axes: Any) -> str | OnnxValue:
    if name in ("or", "and") and x.dtype != jnp.bool_:
        raise Refusal(f"ONNX cannot express the operation `reduce_{name}` on the bits of integers")
    if not axes:
        return x
    if name == "sum" and jnp.issubdtype(x.dtype, jnp.integer):  # onnxruntime's sum in int32 does not wrap around
        return graph.cast(graph.node("ReduceSum", graph.cast(x, np.int64), axes, keepdims=0), x.dtype)
    if name == "sum":
        return graph.node("ReduceSum", x, axes, keepdims=0)
    y = graph.node(f"Reduce{_REDUCTIONS[name]}", _as_numbers(graph, x), axes=[*map(int, axes)], keepdims=0)
    if x.dtype == jnp.bool_:
        return graph.node("Greater", y, np.int32(0))  # and no cast, since the maximum of no flags is below 0
    if not jnp.issubdtype(x.dtype, jnp.floating):
        return graph.narrowed(y, x.dtype)
    # ONNX's maximum and minimum may pass over a NaN.
    has_nan = graph.inline(lambda x: jnp.isnan(x).any(axes), x)
    return graph.node("Where", has_nan, np.float32("nan"), y)


def _cumsum(graph: OnnxGraph, out: Any, x: OnnxValue, *, axis: int, reverse: bool) -> str:
    return graph.narrowed(graph.node("CumSum", _as_numbers(graph, x), np.int64(axis), reverse=int(reverse)), x.dtype)


def _position(kind: str, graph: InliningGraph, out: Any, x: OnnxValue, *, axes: Any, index_dtype: Any) -> Any:
    found = graph.cast(graph.node(kind, _as_numbers(graph, x), axis=int(axes[0]), keepdims=0), index_dtype)
    if not jnp.issubdtype(x.dtype, jnp.floating):
        return found

    def or_first_nan(x: Array, found: Array) -> Array:
        return jnp.where(jnp.isnan(x).any(axes), lax.argmax(jnp.isnan(x), axes[0], index_dtype), found)

    return graph.inline(or_first_nan, x, OnnxValue(found, out.shape, out.dtype))


def _top_k(graph: OnnxGraph, out: list[Any], x: OnnxValue, *, k: Any, axis: int = -1, is_stable: bool = True) -> Any:
    values, positions = graph.node_of(2, "TopK", _as_numbers(graph, x), [k], axis=axis)
    return [graph.narrowed(values, x.dtype), graph.cast(positions, out[1].dtype)]


def _sort(graph: InliningGraph, out: Any, *operands: OnnxValue, dimension: int, is_stable: bool, num_keys: int) -> Any:
    if num_keys != 1:
        raise Refusal("ONNX cannot express a sort by several keys")
    keys, count = _as_numbers(graph, operands[0]), operands[0].shape[dimension]
    if operands[0].dtype == jnp.bool_:  # OpenVINO's sort is not stable, so no two of these keys are equal
        keys = graph.inline(
            lambda x: count * x.astype(jnp.int32) + lax.broadcasted_iota(jnp.int32, x.shape, dimension), operands[0]
        )
    _, order = graph.node_of(2, "TopK", keys, [count], axis=dimension, largest=0)  # which is stable
    return [graph.node("GatherElements", x, order, axis=dimension) for x in operands]


RULES: dict[str, Callable[..., Any]] = {
    **{f"reduce_{name}": functools.partial(_reduce, name) for name in _REDUCTIONS},
    "argmax": functools.partial(_position, "ArgMax"),
    "argmin": functools.partial(_position, "ArgMin"),
    "cumsum": _cumsum,
    "top_k": _top_k,
    "sort": _sort,
}


def _product(x: Array, *, axes: Any) -> Array:
    """onnxruntime's product of integers stops at the largest one, where JAX's wraps around."""
    shape = [size for axis, size in enumerate(x.shape) if axis not in axes]
    if axes and jnp.issubdtype(x.dtype, jnp.floating):
        return operator("ReduceProd", [x], [(shape, x.dtype)], axes=[*map(int, axes)], keepdims=0)[0]
    factors = reshaped(jnp.moveaxis(x, axes, range(len(axes))), math.prod(x.shape[axis] for axis in axes), *shape)
    ones = jnp.ones(shape, x.dtype)
    return ones if 0 in x.shape else lax.scan(lambda product, factor: (product * factor, None), ones, factors)[0]


def _running(combine: Callable[[Array, Array], Array], x: Array, *, axis: int, reverse: bool) -> Array:
    def step(carry: tuple[Array, Array], item: Array) -> tuple[tuple[Array, Array], Array]:
        started, total = carry
        total = jnp.where(started, combine(total, item), item)
        return (jnp.ones((), bool), total), total

    x = jnp.moveaxis(x, axis, 0)
    first = jnp.zeros((), bool), jnp.zeros(x.shape[1:], x.dtype)
    return jnp.moveaxis(lax.scan(step, first, x, reverse=reverse)[1], 0, axis)


def _pool(
    kind: str,
    x: Array,
    *,
    window_dimensions: Any,
    window_strides: Any,
    padding: Any,
    base_dilation: Any,
    window_dilation: Any,
) -> Array:
    axes = [axis for axis in range(x.ndim) if (window_dimensions[axis], window_strides[axis]) != (1, 1)]
    if len(axes) > 3 or max(window_dilation) > 1 or not jnp.issubdtype(x.dtype, jnp.floating):
        raise Refusal("ONNX cannot express a pool that is dilated, of integers, or over more than three axes")
    window, strides = ([each[axis] for axis in axes] for each in (window_dimensions, window_strides))
    sign = -1 if kind == "min" else 1
    gaps = [(*ends, dilation - 1) for ends, dilation in zip(padding, base_dilation, strict=True)]
    x = lax.pad(sign * x, jnp.array(0 if kind == "sum" else -jnp.inf, x.dtype), gaps)
    if not axes:
        return sign * x
    shape = lax.reduce_window_shape_tuple(x.shape, window_dimensions, window_strides, [(0, 0)] * x.ndim)
    last = range(-len(axes), 0)
    x, pooled = jnp.moveaxis(x, axes, last), [shape[axis] for axis in axes]
    rest = x.shape[: -len(axes)]
    images = reshaped(x, math.prod(rest), 1, *x.shape[-len(axes) :])

    def pooled_by(name: str, images: Array) -> Array:
        results = [((math.prod(rest), 1, *pooled), images.dtype)]
        return operator(name, [images], results, kernel_shape=window, strides=strides)[0]

    if kind == "sum":
        y = pooled_by("AveragePool", images) * math.prod(window)
    else:
        # `MaxPool` passes over NaN and −∞. A second pool tells a window with a NaN (2), or with only −∞ (0).
        found = pooled_by("MaxPool", jnp.where(jnp.isnan(images), 2, (images > -jnp.inf).astype(images.dtype)))
        y = sign * jnp.where(found == 1, pooled_by("MaxPool", images), jnp.where(found == 2, jnp.nan, -jnp.inf))
    return jnp.moveaxis(reshaped(y, *rest, *pooled), last, axes)


DECOMPOSITIONS: dict[str, Callable[..., Any]] = {
    "reduce_prod": _product,
    **{name: functools.partial(_running, combine) for name, combine in _RUNNING.items()},
    **{f"reduce_window_{kind}": functools.partial(_pool, kind) for kind in ("sum", "max", "min")},
}
