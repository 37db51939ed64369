"""Searching, sorting and running totals, as reductions, which vectorise across rows. Long sorts are a routine."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from funcrnn.decompositions.linalg import at, first, positions
from funcrnn.engine.graph.nodes import GraphNode
from funcrnn.engine.lower.rules import routines
from funcrnn.values import round_up

# Comparing every pair is level with the radix sort at about 130 elements, and twice as slow here. But it also runs on
# a GPU and in exported code, and still beats XLA's sort.
_LONGEST_SORT_BY_PAIRS = 256
_VECTOR = 16  # The most lanes of 32 bits that a processor has.
_SHORTEST_IN_GROUPS = 512  # A pass over 32 vectors takes as long as the three more reductions of a draw by groups.
_LONGEST_AT_ONCE = 32  # A masked sum over two vectors of totals takes no longer than a chain of additions.
_RUNNING: dict[str, tuple[Callable[..., Array], Callable[..., Array]]] = {
    "cumsum": (lax.add, lax.reduce_sum),
    "cumprod": (lax.mul, lax.reduce_prod),
    "cummax": (lax.max, lax.reduce_max),
    "cummin": (lax.min, lax.reduce_min),
}


def is_long_sort(node: GraphNode) -> bool:
    """Whether it is left to the native routine."""
    return node.name == "sort" and node.inputs[0].shape[node.params["dimension"]] > _LONGEST_SORT_BY_PAIRS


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
    moved = [jnp.moveaxis(a, node.params["dimension"], -1) for a in arrays]
    keys = [_in_total_order(_canonical(key)) for key in moved[: node.params["num_keys"]]]
    order = _order_by_routine(keys) if is_long_sort(node) else _order_by_pairs(keys)
    return [jnp.moveaxis(_take(a, order), -1, node.params["dimension"]) for a in moved]


def _canonical(key: Array) -> Array:
    """A sort takes all zeros for equal, and all NaNs."""
    return jnp.where(key != key, np.nan, jnp.where(key == 0, 0, key)) if key.dtype.kind == "f" else key


def _order_by_pairs(keys: Sequence[Array]) -> Array:
    """Where each element of the sorted row comes from. An element's place is the number of those before it."""
    places = jnp.arange(keys[0].shape[-1], dtype=np.int32)
    earlier = places[:, None] < places
    for key in reversed(keys):
        earlier = (key[..., None] < key[..., None, :]) | ((key[..., None] == key[..., None, :]) & earlier)
    return first(earlier.sum(-2, dtype=np.int32)[..., None] == places, -2)


def _order_by_routine(keys: Sequence[Array]) -> Array:
    words = jnp.stack([word for key in keys for word in _unsigned_words(key)], -2)
    *batch, count, length = words.shape
    order = jax.ShapeDtypeStruct(keys[0].shape, np.int32)
    return routines.call("sorted_order", [words], [order], [math.prod(batch), count, length])[0]


def _unsigned_words(key: Array) -> list[Array]:
    """Words of 32 bits, the most significant first, that compare as these integers do."""
    if key.dtype.kind == "i":
        key = lax.bitcast_convert_type(key ^ key.dtype.type(np.iinfo(key.dtype).min), f"u{key.dtype.itemsize}")
    return [word.astype(np.uint32) for word in ([key >> 32, key] if key.dtype.itemsize == 8 else [key])]


def _take(a: Array, places: Array) -> Array:
    return jnp.take_along_axis(a, places, -1, mode="clip")


def _top_k(node: GraphNode, a: Array) -> list[Array]:
    axis, count = node.params.get("axis", -1), node.params["k"]
    a = jnp.moveaxis(a, axis, -1)
    draws = _draws_by_groups if a.shape[-1] >= _SHORTEST_IN_GROUPS else _draws
    places = jnp.vectorize(functools.partial(draws, count=count), signature="(n)->(k)")(_in_total_order(a))
    return [jnp.moveaxis(result, -1, axis) for result in (_take(a, places), places)]


def _largest(keys: Array, left: Array) -> Array:
    return jnp.where(left, keys, np.iinfo(keys.dtype).min).max(-1)


def _place_of_largest(keys: Array, left: Array) -> Array:
    return first(left & (keys == _largest(keys, left)))


def _draws(keys: Array, count: int) -> Array:
    """The places of the largest keys, taken one at a time from those that are left."""

    def draw(left: Array, _: None) -> tuple[Array, Array]:
        place = _place_of_largest(keys, left)
        return left & (positions(keys) != place), place

    return lax.scan(draw, jnp.ones(keys.shape, bool), length=count)[1]


def _draws_by_groups(keys: Array, count: int) -> Array:
    """The same for a long row. With the largest of each group at hand, a draw looks only at those and at one group."""
    size = round_up(math.isqrt(len(keys)), _VECTOR)
    groups = jnp.pad(keys, (0, -len(keys) % size)).reshape(-1, size)
    left = size * positions(groups, 0) + positions(groups) < len(keys)

    def draw(state: tuple[Array, ...], _: None) -> tuple[tuple[Array, ...], Array]:
        left, leaders, counts = state
        group = _place_of_largest(leaders, counts > 0)
        own, own_left = at(groups, group, 0)[0], at(left, group, 0)[0]
        place = first(own_left & (own == leaders.max()))
        own_left &= positions(own) != place
        is_drawn = positions(leaders) == group
        leaders = jnp.where(is_drawn, _largest(own, own_left), leaders)
        left = lax.dynamic_update_index_in_dim(left, own_left, group, 0, allow_negative_indices=False)
        return (left, leaders, counts - is_drawn.astype(np.int32)), size * group + place

    return lax.scan(draw, (left, _largest(groups, left), left.sum(-1, np.int32)), length=count)[1]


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
