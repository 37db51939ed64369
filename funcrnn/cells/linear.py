"""Cells that are linear in their state, and so can also run in parallel over time."""

from __future__ import annotations

import dataclasses
from typing import Any

import chex
import jax
import jax.numpy as jnp
from jax import Array, lax

from funcrnn.cell import Params, PyTree, State, Timeline
from funcrnn.cells.recurrent import Recurrent
from funcrnn.layers.base import settings


@settings
class LinearRecurrent(Recurrent):
    """h' = a·h + b, where a and b depend on the input alone. Such steps compose: (a₂a₁, a₂b₁ + b₂)."""

    _: dataclasses.KW_ONLY
    parallel: bool = False

    def coefficients(self, params: Params, x: Array) -> tuple[State, State]:
        """a and b, each shaped like the state, for x of (..., D)."""
        raise NotImplementedError

    def readout(self, params: Params, x: Array, h: State) -> Array:
        return h

    def times(self, a: State, h: State) -> State:
        return a * h

    def one(self) -> State:
        """The a that changes nothing."""
        return 1

    def step(self, params: Params, x: Array, state: State = None, *, key: Array | None = None) -> tuple[Array, State]:
        h = self.checked_state(params, x, state)
        h = self._advanced(*self.coefficients(params, x), h)
        return self.output(params, x, self.readout(params, x, h)), h

    def over_time(self, timeline: Timeline, params: Params, xs: PyTree, state: State) -> tuple[PyTree, State]:
        axis = timeline.time_axis
        has_steps = hasattr(xs, "shape") and isinstance(xs.shape[axis], int) and xs.shape[axis] > 0
        if not (self.parallel and has_steps) or timeline.needs_every_state:
            return timeline.loop(self, params, xs, state)
        h = self.checked_state(params, lax.index_in_dim(xs, 0, axis, keepdims=False), state)
        xs = timeline.without_padding(xs)
        mask, resets = (None if flags is None else flags[..., None] for flags in (timeline.mask, timeline.resets))

        a, b = self.coefficients(params, xs)
        chex.assert_trees_all_equal_shapes(a, b)
        if mask is not None:
            a, b = _where(mask, a, self.one()), _where(mask, b, _zero(b))
        cuts, last_cut = running_cuts(resets, axis, timeline.reverse)
        hs = self._every_state(a, b, cuts, h, axis, timeline.reverse)
        ys = self.output(params, xs, self.readout(params, xs, hs))
        h = jax.tree.map(lambda leaf: lax.index_in_dim(leaf, 0 if timeline.reverse else -1, axis, keepdims=False), hs)
        return (ys if mask is None else _where(mask, ys, 0)), _where(last_cut, _zero(h), h)

    def _advanced(self, a: State, b: State, h: State, cut: Array | None = None) -> State:
        """a·h + b, or b alone after a reset. Selecting, not multiplying by 0, keeps NaN from crossing it."""
        return jax.tree.map(jnp.add, self.times(a, _where(cut, _zero(h), h)), b)

    def _every_state(self, a: State, b: State, cuts: Array | None, h: State, axis: int, reverse: bool) -> State:
        def compose(earlier: Any, later: Any) -> Any:
            (a1, b1, cut1), (a2, b2, cut2) = earlier, later
            a = self.times(a2, _where(cut2, _zero(a1), a1))
            return a, self._advanced(a2, b2, b1, cut2), None if cut2 is None else cut1 | cut2

        a, b, cuts = lax.associative_scan(compose, (a, b, cuts), reverse, axis)
        return self._advanced(a, b, jax.tree.map(lambda leaf: jnp.expand_dims(leaf, axis), h), cuts)


def running_cuts(resets: Array | None, axis: int, reverse: bool) -> tuple[Array | None, Array | None]:
    """Whether the state is reset before each step, and after the last, in the order of running."""
    if resets is None or not reverse:
        return resets, None
    first = lax.slice_in_dim(resets, 0, 1, axis=axis)
    return jnp.concatenate([lax.slice_in_dim(resets, 1, None, axis=axis), first & False], axis), first.squeeze(axis)


def _where(condition: Array | None, then: State, otherwise: State) -> State:
    return otherwise if condition is None else jax.tree.map(lambda p, q: jnp.where(condition, p, q), then, otherwise)


def _zero(like: State) -> State:
    return jax.tree.map(lambda _: 0, like)
