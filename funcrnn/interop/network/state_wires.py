"""Keras's `initial_state` and `return_state`: a recurrent layer's state as values that flow through a graph."""

from __future__ import annotations

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from funcrnn.cell import Params, PyTree, State, Timeline
from funcrnn.compose.members import Wrapper
from funcrnn.layers.base import settings
from funcrnn.retiming import retimed, unmarked


@settings
class StateWires(Wrapper):
    """Takes the layer's `sequences` inputs, then any first state. Gives its outputs, then its final state.

    A state is its arrays in Keras's order: h before c, and the forward direction before the backward one.
    """

    _: dataclasses.KW_ONLY
    sequences: int = 1

    takes_marks = True
    why_no_step = "a state passes between layers only at the end of a sequence"

    def init(self, key: Array, xs: PyTree) -> Params:
        return self.layer.init(key, self._split(xs)[0])

    def initial_state(self, params: Params, x: PyTree) -> State:
        own, given = self._split(x)
        return None if given else self.layer.initial_state(params, own)

    def check_values(self, xs: PyTree, mask: Any) -> None:
        pass

    def over_time(self, timeline: Timeline, params: Params, xs: PyTree, state: State) -> tuple[PyTree, State]:
        (own, given), axis = self._split(xs), timeline.time_axis
        if given:
            x = jax.tree.map(lambda x: jnp.zeros((1, *x.shape[2:]), x.dtype), own)
            like = jax.eval_shape(self.layer.initial_state, params, x)
            state = _filled(like, [jnp.squeeze(part, axis) for part in unmarked(given)])
        ys, final = timeline.member(None, self.layer, params, own, state, marks=True)
        parts = retimed([jnp.expand_dims(part, axis) for part in _arrays(final)], has_time=False)
        return (*jax.tree.leaves(ys), *parts), None if given else final

    def _split(self, xs: PyTree) -> tuple[PyTree, tuple[Any, ...]]:
        xs = xs if isinstance(xs, tuple) else (xs,)
        return xs[0] if self.sequences == 1 else xs[: self.sequences], xs[self.sequences :]


def _arrays(state: State) -> list[Array]:
    return jax.tree.leaves((state["forward"], state["backward"]) if isinstance(state, dict) else state)


def _filled(like: State, arrays: list[Array]) -> State:
    if not isinstance(like, dict):
        return jax.tree.structure(like).unflatten(arrays)
    count = len(jax.tree.leaves(like["forward"]))
    return {"forward": _filled(like["forward"], arrays[:count]), "backward": _filled(like["backward"], arrays[count:])}
