"""Works out what each member of a composite receives, without computing it."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from funcrnn.cell import Cell, Layer, Params, PyTree, State, call_step
from funcrnn.retiming import Marked


def one_step(xs: PyTree) -> PyTree:
    """A step of zeros for a batch of one, with the features of `xs`, which may lack its batch and time axes.

    Beside a batch of sequences, an input for the same rows whose second axis is not theirs has no time.
    """

    def spare_axes(leaf: Any) -> int:
        return np.ndim(leaf) - jnp.issubdtype(jnp.result_type(leaf), jnp.inexact)

    leaves = jax.tree.leaves(xs)
    sequences = [np.shape(leaf)[:2] for leaf in leaves if spare_axes(leaf) >= 2]

    def is_timeless(leaf: Any) -> bool:
        shape = np.shape(leaf)[:2]
        return bool(sequences) and shape[:1] == sequences[0][:1] and shape not in sequences

    timed = [leaf for leaf in leaves if not is_timeless(leaf)]
    leading = max(0, min(2, max(map(spare_axes, timed), default=0), *map(np.ndim, timed)))

    def step(leaf: Any) -> jax.Array:
        return jnp.zeros((1, *np.shape(leaf)[1 if is_timeless(leaf) else leading :]), jnp.result_type(leaf))

    return jax.tree.map(step, xs)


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
    streams = False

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
