"""Folds an embedding into the input product of the cell after it: E[ids] W = one_hot(ids) (E W).

The product is then as deep as the vocabulary, not as the embedding. In training it also needs no gradient for its
input, and no scatter into the table.
"""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from funcrnn.cell import Cell, Params, PyTree, State
from funcrnn.layers.embedding import Embedding
from funcrnn.layers.products import dot
from funcrnn.quantized import is_quantized

Members = tuple[tuple[str, Any], ...]
_MOST_FORWARD_WORK = 1.1  # Of the plain product's. Training, which saves a whole product of three, gains all the same.


def with_embeddings_folded(members: Members, params: Params, xs: PyTree) -> tuple[Members, Params]:
    """A stack's members and parameters, changed where that is less work for these inputs."""
    shape = next((jnp.shape(leaf)[:2] for leaf in jax.tree.leaves(xs)), ())
    if not isinstance(params, Mapping) or not all(isinstance(size, int) for size in shape):
        return members, params
    layers = dict(members)
    for (first, embedding), (second, cell) in itertools.pairwise(members):
        table, w = (_matrix(params.get(name)) for name in (first, second))
        if type(embedding) is not Embedding or not getattr(cell, "projects_input", False) or table is None or w is None:
            continue
        vocabulary, size, tokens = embedding.vocabulary, embedding.size, math.prod(shape)
        fits = (table.shape, w.shape, w.dtype) == ((vocabulary, size), (size, cell.gates * cell.size), table.dtype)
        if fits and vocabulary * (size + tokens) <= _MOST_FORWARD_WORK * size * tokens:
            layers[first] = OneHot(embedding)
            params = {**params, second: {**params[second], "w": dot(table, w).astype(w.dtype)}}
    return tuple(layers.items()), params


def _matrix(params: Params) -> Any:
    w = params.get("w") if isinstance(params, Mapping) else None
    return w if hasattr(w, "shape") and not is_quantized(w) else None


@dataclasses.dataclass(frozen=True)
class OneHot(Cell):
    """The embedding with the identity for its table."""

    embedding: Embedding

    def step(self, params: Params, x: Array, state: State = None, *, key: Array | None = None) -> tuple[Array, None]:
        ids = self.embedding.checked_ids(params, x)
        rows = jax.nn.one_hot(ids.astype(int), self.embedding.vocabulary, dtype=jnp.result_type(params["w"]))
        return jnp.where(rows.any(-1, keepdims=True), rows, jnp.nan), None
