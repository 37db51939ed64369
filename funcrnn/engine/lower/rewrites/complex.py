"""Complex primitives, from `decompositions/complex.py`. An argument that is complex comes as a list of two."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from funcrnn.decompositions.complex import FUNCTIONS, Pair, as_pair, convert, multiply, power
from funcrnn.decompositions.fourier import fft
from funcrnn.engine.graph.nodes import GraphNode
from funcrnn.engine.lower.types import held_as


def _bilinear(node: GraphNode, a: Any, b: Any) -> Pair:
    dtype = held_as(node.outputs[0].dtype)
    return multiply(as_pair(a), as_pair(b), lambda x, y: node.apply(x, y, preferred_element_type=dtype)[0])


def _gather(node: GraphNode, a: Pair, indices: Array) -> Pair:
    fill = complex(node.params["fill_value"] or 0)
    return [node.apply(part, indices, fill_value=own)[0] for part, own in zip(a, (fill.real, fill.imag), strict=True)]


def _cumprod(node: GraphNode, a: Pair) -> Array:
    return lax.associative_scan(lax.mul, lax.complex(*a), node.params["reverse"], node.params["axis"])


def _product(node: GraphNode, a: Pair) -> Array:
    axes, shape = node.params["axes"], node.outputs[0].shape
    factors = jnp.moveaxis(lax.complex(*a), axes, tuple(range(len(axes)))).reshape(-1, *shape)
    return lax.scan(lambda total, factor: (total * factor, None), jnp.ones(shape, factors.dtype), factors)[0]


def _on_parts(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda _, *arguments: function(*arguments)


REWRITES: dict[str, Callable[..., Any]] = {
    **{name: _on_parts(function) for name, function in FUNCTIONS.items()},
    **dict.fromkeys(("dot_general", "conv_general_dilated"), _bilinear),
    "integer_pow": lambda node, a: power(a, node.params["y"]),
    "convert_element_type": lambda node, a: convert(a, node.outputs[0].dtype, held_as(node.outputs[0].dtype)),
    "gather": _gather,
    "cumprod": _cumprod,
    "reduce_prod": _product,
    "fft": lambda node, a: fft(a, **node.params),
}
LINEAR = frozenset(
    {"add", "add_any", "sub", "neg", "reduce_sum", "cumsum", "scatter-add", "scatter-sub", "reduce_window_sum"}
)
"""These act on each part alone."""
