"""Matrix products and convolutions."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from funcrnn.interop.errors import Refusal
from funcrnn.interop.onnx.write.primitive import operator, reshaped


def _dot(a: Array, b: Array, *, dimension_numbers: Any, preferred_element_type: Any = None) -> Array:
    dtype = np.dtype(preferred_element_type or a.dtype)
    if dtype.kind in "biu" and dtype.itemsize < 4:
        return _dot(a, b, dimension_numbers=dimension_numbers, preferred_element_type=jnp.int32).astype(dtype)
    (a_summed, b_summed), (a_batch, b_batch) = dimension_numbers
    a_free = [axis for axis in range(a.ndim) if axis not in (*a_summed, *a_batch)]
    b_free = [axis for axis in range(b.ndim) if axis not in (*b_summed, *b_batch)]
    batch, rows, columns = [a.shape[k] for k in a_batch], [a.shape[k] for k in a_free], [b.shape[k] for k in b_free]
    depth = math.prod(a.shape[axis] for axis in a_summed)
    # With no batch axes, ONNX's product takes any number of axes of rows.
    leading = (*batch, math.prod(rows)) if batch or not rows else rows
    a = reshaped(a.astype(dtype).transpose(*a_batch, *a_free, *a_summed), *leading, depth)
    b = reshaped(b.astype(dtype).transpose(*b_batch, *b_summed, *b_free), *batch, depth, math.prod(columns))
    (y,) = operator("MatMul", [a, b], [((*leading, math.prod(columns)), dtype)])
    return reshaped(y, *batch, *rows, *columns)


def _convolve(
    x: Array,
    w: Array,
    *,
    window_strides: Any,
    padding: Any,
    lhs_dilation: Any,
    rhs_dilation: Any,
    dimension_numbers: Any,
    feature_group_count: int,
    batch_group_count: int,
    preferred_element_type: Any = None,
) -> Array:
    if batch_group_count != 1 or not jnp.issubdtype(x.dtype, jnp.floating) or x.ndim < 3:
        raise Refusal("ONNX cannot express a convolution of integers, with groups of rows, or over no axis")
    x, w = x.transpose(dimension_numbers.lhs_spec), w.transpose(dimension_numbers.rhs_spec)
    gaps = [(*ends, dilation - 1) for ends, dilation in zip(padding, lhs_dilation, strict=True)]
    x = lax.pad(x, jnp.zeros((), x.dtype), [(0, 0, 0), (0, 0, 0), *gaps])
    window = (1, 1, *w.shape[2:]), (1, 1, *window_strides), [(0, 0)] * x.ndim, None, (1, 1, *rhs_dilation)
    shape = (x.shape[0], w.shape[0], *lax.reduce_window_shape_tuple(x.shape, *window)[2:])
    attributes = {"strides": [*window_strides], "dilations": [*rhs_dilation], "group": feature_group_count}
    (y,) = operator("Conv", [x, w], [(shape, preferred_element_type or x.dtype)], **attributes)
    return y.transpose(np.argsort(dimension_numbers.out_spec))


DECOMPOSITIONS: dict[str, Callable[..., Any]] = {"dot_general": _dot, "conv_general_dilated": _convolve}
