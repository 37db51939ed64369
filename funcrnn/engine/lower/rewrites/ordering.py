"""Searching, sorting and running totals, as reductions. They have no branches, so they vectorise across rows."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from funcrnn.decompositions.linalg import first, positions
from funcrnn.engine.graph.nodes import GraphNode

LONGEST_SORT = 256
_LONGEST_AT_ONCE = 32
_RUNNING: dict[str, tuple[Callable[..., Array], Callable[..., Array]]] = {
    "cumsum": (lax.add, lax.reduce_sum),
    "cumprod": (lax.mul, lax.reduce_prod),
    "cummax": (lax.max, lax.reduce_max),
    "cummin": (lax.min, lax.reduce_min),
}


def _argmax(reduce: Callable[..., Array], node: GraphNode, a: Array) -> Array:
    (axis,) = node.params["axes"]
    return first((a == reduce(a, axis, keepdims=True)) | (a != a), axis).astype(node.outputs[0].dtype)


def _in_total_order(a: Array) -> Array:
    """Integers that compare as the floats do, with -0 below 0 and NaN beyond infinity."""
    if a.dtype.kind != "f":
        return a.astype(np.int32) if a.dtype == np.bool_ else a
    bits = lax.bitcast_convert_type(a, np.dtype(f"i{a.dtype.itemsize}"))
    return jnp.where(bits < 0, bits ^ np.iinfo(bits.dtype).max, bits)


def _sort(node: GraphNode, *arrays: Array) -> list[Array]:
    """An element's place is the number of those that come before it."""
    moved = [jnp.moveaxis(a, node.params["dimension"], -1) for a in arrays]
    order = jnp.arange(moved[0].shape[-1], dtype=np.int32)
    earlier = order[:, None] < order
    for key in reversed(moved[: node.params["num_keys"]]):
        key = _in_total_order(
            jnp.where(key != key, np.nan, jnp.where(key == 0, 0, key)) if key.dtype.kind == "f" else key
        )
        earlier = (key[..., None] < key[..., None, :]) | ((key[..., None] == key[..., None, :]) & earlier)
    source = first(earlier.sum(-2, dtype=np.int32)[..., None] == order, -2)
    return [jnp.moveaxis(_take(a, source), -1, node.params["dimension"]) for a in moved]


def _take(a: Array, places: Array) -> Array:
    return jnp.take_along_axis(a, places, -1, mode="clip")


def _top_k(node: GraphNode, a: Array) -> list[Array]:
    axis = node.params.get("axis", -1)
    a = jnp.moveaxis(a, axis, -1)
    keys = _in_total_order(a)

    def draw(left: Array, _: None) -> tuple[Array, Array]:
        place = first(left & (keys == jnp.where(left, keys, np.iinfo(keys.dtype).min).max(-1, keepdims=True)))
        return left & (positions(keys) != place[..., None]), place

    places = jnp.moveaxis(lax.scan(draw, jnp.ones(a.shape, bool), length=node.params["k"])[1], 0, -1)
    return [jnp.moveaxis(result, -1, axis) for result in (_take(a, places), places)]


def _running(node: GraphNode, a: Array) -> Array:
    axis, reverse = node.params["axis"], node.params["reverse"]
    combine, reduce = _RUNNING.get(node.name, (jnp.logaddexp, None))
    a = jnp.moveaxis(jnp.flip(a, axis) if reverse else a, axis, -1)
    if reduce is not None and a.shape[-1] <= _LONGEST_AT_ONCE:
        order = jnp.arange(a.shape[-1], dtype=np.int32)
        neutral = {"cumsum": 0, "cumprod": 1}.get(node.name, a[..., :1, None])
        totals = reduce(jnp.where(order[:, None] <= order, a[..., None], neutral), (a.ndim - 1,))
    else:
        _, rest = lax.scan(lambda total, x: (new := combine(total, x), new), a[..., 0], jnp.moveaxis(a[..., 1:], -1, 0))
        totals = jnp.concatenate([a[..., :1], jnp.moveaxis(rest, 0, -1)], -1)
    totals = jnp.moveaxis(totals, -1, axis)
    return jnp.flip(totals, axis) if reverse else totals


def _compare(operation: Callable[..., Array], _: GraphNode, *arrays: Array) -> Array:
    return operation(*map(_in_total_order, arrays))


REWRITES: dict[str, Callable[..., Any]] = {
    **dict.fromkeys((*_RUNNING, "cumlogsumexp"), _running),
    **{f"{name}_to": functools.partial(_compare, getattr(jax.lax, name)) for name in ("eq", "lt", "le")},
    "argmax": functools.partial(_argmax, jnp.max),
    "argmin": functools.partial(_argmax, jnp.min),
    "sort": _sort,
    "top_k": _top_k,
}
