"""Factorisations of small matrices, from `decompositions/linalg.py`."""

from __future__ import annotations

from jax import Array

from funcrnn.decompositions.linalg import FUNCTIONS
from funcrnn.engine.graph.nodes import GraphNode

LARGEST_MATRIX = 32


def _rewrite(node: GraphNode, *arrays: Array) -> Array | list[Array]:
    return FUNCTIONS[node.name](*arrays, **node.params)


REWRITES = dict.fromkeys(FUNCTIONS, _rewrite)
