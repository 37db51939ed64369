"""JAX's default generator, Threefry-2x32 (Salmon and others, 2011). A key comes as a list of its two words."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from funcrnn.engine.graph.internals import drawing_function
from funcrnn.engine.graph.nodes import GraphNode

_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))
_PARITY = np.uint32(0x1BD11BDA)


def _threefry(_: GraphNode, key: Array, other_key: Array, x: Array, y: Array) -> Sequence[Array]:
    keys = key, other_key, key ^ other_key ^ _PARITY
    x, y = x + key, y + other_key
    for turn in range(1, 6):
        for bits in _ROTATIONS[(turn - 1) % 2]:
            x += y
            y = x ^ ((y << np.uint32(bits)) | (y >> np.uint32(32 - bits)))
        x, y = x + keys[turn % 3], y + (keys[(turn + 1) % 3] + np.uint32(turn))
    return jnp.broadcast_arrays(x, y)


def _counters(node: GraphNode) -> list[Array]:
    shape = node.params["shape"]
    strides = [np.uint32(math.prod(shape[axis + 1 :])) for axis in range(len(shape))]
    zeros = jnp.zeros(shape, np.uint32)
    return [zeros, sum((jax.lax.broadcasted_iota(np.uint32, shape, i) * by for i, by in enumerate(strides)), zeros)]


def _for_each_key(
    node: GraphNode, name: str, key: Sequence[Array], *arrays: Array, settings: Sequence[str] = ()
) -> Array:
    from jax.extend.random import threefry_prng_impl  # on first use: `jax.extend` is slow to import

    def on_one_key(first: Array, second: Array, *rest: Array) -> Array:
        with node.as_traced():
            return getattr(threefry_prng_impl, name)(jnp.stack([first, second]), *rest, *map(node.params.get, settings))

    function, words = on_one_key, jnp.broadcast_arrays(*key, *arrays)
    for _ in words[0].shape:
        function = jax.vmap(function)
    return function(*words)


def _seed(seeds: Array) -> Array:
    from jax.extend.random import threefry_prng_impl  # on first use: `jax.extend` is slow to import

    return jnp.vectorize(threefry_prng_impl.seed, signature="()->(2)")(seeds)


def _words(data: Array) -> Sequence[Array]:
    return jnp.unstack(data, axis=-1)


def _by_rejection(node: GraphNode, key: Sequence[Array], parameter: Array) -> Array:
    """JAX's own sampler, so that the draws are JAX's."""
    avals = [var.aval for var in node.inputs]
    return drawing_function(node.primitive, avals, node.outputs[0].aval, **node.params)(jnp.stack(key, -1), parameter)


def _gather(node: GraphNode, key: Sequence[Array], indices: Array) -> list[Array]:
    return [node.apply(word, indices, fill_value=np.iinfo(np.uint32).max)[0] for word in key]


REWRITES: dict[str, Callable[..., Any]] = {
    "threefry2x32": _threefry,
    "iota_2x32_shape": _counters,
    "random_gamma_grad": lambda _, shape, draw: jax.lax.random_gamma_grad(shape, draw),  # pyright: ignore
}
ON_KEYS: dict[str, Callable[..., Any]] = {
    "random_seed": lambda _, seeds: _words(_seed(seeds)),
    "random_wrap": lambda _, data: _words(data),
    "random_unwrap": lambda _, key: jnp.stack(key, -1),
    "random_clone": lambda _, key: key,
    "random_split": lambda node, key: _words(_for_each_key(node, "split", key, settings=["shape"])),
    "random_fold_in": lambda node, key, data: _words(_for_each_key(node, "fold_in", key, data)),
    "random_bits": lambda node, key: _for_each_key(node, "random_bits", key, settings=["bit_width", "shape"]),
    "random_gamma": _by_rejection,
    "random_poisson": _by_rejection,
    "gather": _gather,
}
