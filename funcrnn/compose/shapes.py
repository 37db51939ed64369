"""Works out what each member of a composite receives, without computing it."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from funcrnn.cell import Cell, Layer, Params, PyTree, State, call_step
from funcrnn.retiming import Marked


def one_step(xs: PyTree) -> PyTree:
    """A step of zeros for a batch of one, with the features of `xs`, which may lack its batch and time axes."""
    leaves = jax.tree.leaves(xs)
    spare = [np.ndim(leaf) - jnp.issubdtype(jnp.result_type(leaf), jnp.inexact) for leaf in leaves]
    leading = max(0, min(2, max(spare, default=0), *(np.ndim(leaf) for leaf in leaves)))
    return jax.tree.map(lambda leaf: jnp.zeros((1, *np.shape(leaf)[leading:]), jnp.result_type(leaf)), xs)


def as_sequence(x: PyTree) -> PyTree:
    """A batched step as a sequence of length one."""
    return jax.tree.map(lambda leaf: leaf[:, None], x)


def output_like(layer: Layer, params: Params, x: PyTree, state: State = None) -> PyTree:
    """Zeros in the place of the layer's output for the batched step `x`."""
    ys = jax.eval_shape(lambda: _SingleStep().member(None, layer, params, as_sequence(x), state)[0])
    return jax.tree.map(lambda y: jnp.zeros((y.shape[0], *y.shape[2:]), y.dtype), ys)


def _one_step_long(y: Any) -> Any:
    return jnp.zeros((y.shape[0], 1, *y.shape[2:]), y.dtype) if isinstance(y, Marked) else y


class _SingleStep:
    """The timeline of a batch-major sequence of length one."""

    time_axis = 1
    reverse = False
    mask = None
    resets = None
    has_time = True
    for_shapes = True
    needs_every_state = True

    def loop(
        self, cell: Cell, params: Params, xs: PyTree, state: State, chunked: Layer | None = None
    ) -> tuple[PyTree, State]:
        x = jax.tree.map(lambda leaf: leaf[:, 0], xs)
        y, state = call_step(cell, params, x, state, None)
        return as_sequence(y), state

    def member(
        self, name: str | None, layer: Layer, params: Params, xs: PyTree, state: State, **_: bool
    ) -> tuple[PyTree, State]:
        ys, state = layer.over_time(self, params, xs, state)
        return jax.tree.map(_one_step_long, ys), state

    def without_padding(self, xs: PyTree) -> PyTree:
        return xs
