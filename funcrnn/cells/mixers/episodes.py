"""Brings a call of `unroll` into the one form that the chunked recurrences take: batch first, forward in time."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from funcrnn.cell import PyTree, State, Timeline
from funcrnn.cells.linear import running_cuts
from funcrnn.layers.sliding import in_call_order, in_running_order
from funcrnn.values import over_features, vary, varying_axes


class Episodes(NamedTuple):
    """Booleans (B, T), or None: the steps that count, and those before which the state is zeroed.

    Every input is finite, and is zero at a step that does not count.
    """

    valid: Array | None
    cuts: Array | None

    def forgetting(self, log_decay: Array) -> Array:
        """`log_decay`, with nothing left of the state at a cut."""
        return where(self.cuts, -jnp.inf, log_decay)


def in_parallel(
    chunked: Callable[..., Any],
    timeline: Timeline,
    state: State,
    inputs: tuple[Array, ...],
    constants: dict[str, Array],
) -> tuple[Array, State]:
    """What `timeline.loop` gives for the rule that `chunked` describes, but for the outputs at masked steps."""
    cuts, last_cut = running_cuts(timeline.resets, timeline.time_axis, timeline.reverse)
    inputs, episodes = in_running_order(timeline, (inputs, Episodes(timeline.mask, cuts)))
    inputs = inputs if episodes.valid is None else where(~episodes.valid, 0, inputs)
    # Inside `shard_map`, a scan's first carry must be marked as differing along every mesh axis that later ones do.
    state = vary(state, varying_axes((state, inputs, constants, episodes)))
    ys, state = _keeping_nan_in_place(functools.partial(chunked, **constants), episodes, state, inputs)
    return in_call_order(timeline, ys), where(last_cut, 0, state)


def _keeping_nan_in_place(chunked: Callable[..., Any], episodes: Episodes, state: State, inputs: PyTree) -> Any:
    """In a matrix product, 0 · NaN would carry NaN back in time and across a cut. So it is taken out, and put back."""
    # Without the barrier, XLA spends seconds on folding this test of a state of zeros.
    bad_state, bad = _not_finite(lax.optimization_barrier(state), 1), _not_finite(inputs, 2)
    ys, state = chunked(episodes, where(bad_state, 0, state), *where(bad, 0, inputs))
    time = jnp.arange(bad.shape[1], dtype=jnp.int32)[None]
    last_bad = lax.cummax(jnp.where(bad, time, jnp.where(bad_state, -1, -2)[:, None]), 1)
    spoiled = last_bad >= (-1 if episodes.cuts is None else lax.cummax(jnp.where(episodes.cuts, time, -1), 1))
    return where(spoiled, jnp.nan, ys), where(spoiled[:, -1], jnp.nan, state)


def _not_finite(tree: PyTree, leading: int) -> Array:
    each = [~jnp.isfinite(leaf).all(tuple(range(leading, leaf.ndim))) for leaf in jax.tree.leaves(tree)]
    return functools.reduce(jnp.logical_or, each)


def where(flags: Array | None, value: float, tree: PyTree) -> PyTree:
    """`tree`, with `value` wherever the flags along its leading axes are set."""
    return tree if flags is None else jax.tree.map(lambda a: jnp.where(over_features(flags, a), value, a), tree)
