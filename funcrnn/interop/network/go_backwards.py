"""Keras's `go_backwards`, which no setting of `reverse` gives under a mask."""

from __future__ import annotations

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from funcrnn.cell import Params, PyTree, State, Timeline
from funcrnn.compose.direction import Reverse
from funcrnn.compose.stack import Stack
from funcrnn.layers.base import settings


@settings
class GoBackwards(Reverse):
    """Flips the whole time axis of the outputs, padding included, where `reverse` flips each row's valid steps.

    Later layers get the mask unflipped, as in Keras, and so read what the masked steps give: the last output again
    with `padding="repeat"`, or "zeros".
    """

    _: dataclasses.KW_ONLY
    running_order: bool = True
    padding: str = "repeat"

    def over_time(self, timeline: Timeline, params: Params, xs: PyTree, state: State) -> tuple[PyTree, State]:
        if timeline.mask is None or timeline.resets is not None:
            return super().over_time(timeline, params, xs, state)
        axis = timeline.time_axis
        ys, final = timeline.member(None, self.layer, params, xs, state, flip=True)
        ys, mask = jax.tree.map(lambda y: jnp.flip(y, axis), (ys, timeline.mask))
        if self.padding == "repeat":
            steps = jnp.expand_dims(jnp.arange(mask.shape[axis]), 1 - axis)
            last = jax.lax.cummax(jnp.where(mask, steps, -1), axis)[..., None]
            first = jnp.expand_dims(output_in(self.layer, state), axis).astype(ys.dtype)
            ys = jnp.where(last < 0, first, jnp.take_along_axis(ys, last, axis))
        return ys, final


def output_in(layer: Any, state: State) -> Any:
    """The last cell's h."""
    own = state.get(layer.members[-1][0]) if isinstance(layer, Stack) and state else state
    return jnp.zeros((1, 1)) if own is None else jax.tree.leaves(own)[0]
