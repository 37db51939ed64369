"""Keeps padding out of every value and gradient.

A scan cannot skip a padded row, and throwing its result away is not enough: the backward pass multiplies the row's
zero cotangent by the step's slope there, which may be NaN. So a padded row *repeats a step that counts*, input and
state alike, and what it then computes is as finite as the real thing.

Where the step keeps rows apart, any such step will do. It is the row's first (its *stand-in*), which native code
never even reads. Where rows meet, the choice shows in the values, so it is the first valid row at the same time: that
is the same however the sequence is cut into chunks. `guards.py` stops the gradients that are left.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from funcrnn.cell import PyTree, State
from funcrnn.engine.graph.masking import or_another_row
from funcrnn.engine.graph.row_axes import RowAxes
from funcrnn.sequence.traced import TracedFunction
from funcrnn.values import by_row, over_features


class Mixing(NamedTuple):
    """Whether rows may meet: anywhere in the step, on a way from the state, and on a way from state to state."""

    anywhere: bool = True
    after_state: bool = True
    in_recurrence: bool = True

    @staticmethod
    def of(step: TracedFunction, rows: int) -> Mixing:
        graph, count = step.graph, len(jax.tree.leaves(step.structure.unflatten(step.graph.outputs)[1]))
        state, new = (part[len(part) - count :] for part in (step.arguments, graph.outputs))
        axes, carried = RowAxes(graph, dict.fromkeys(step.arguments, 0), rows), graph.downstream(state)
        meeting, recurrence = axes.meeting(graph.nodes, graph.outputs), axes.meeting(graph.upstream(new), new)
        return Mixing(bool(meeting), not carried.isdisjoint(meeting), not carried.isdisjoint(recurrence))


def filled_from_each_step(xs: PyTree, mask: jax.Array, time_axis: int) -> PyTree:
    """`xs`, with a valid row of the same step at each masked one, where there is any.

    A boolean is false there instead, so that a step which is given the mask as an input can leave those rows out.
    """

    def one_step(x: PyTree, mask: jax.Array) -> PyTree:
        def unless_masked(leaf: jax.Array) -> jax.Array:
            return leaf & over_features(mask | ~mask.any(), leaf) if leaf.dtype == jnp.bool_ else leaf

        return jax.tree.map(unless_masked, _from_this_step(x, mask, x))

    return jax.vmap(one_step, time_axis, time_axis)(xs, mask)


def first_valid_state(
    state: State, initial: State, resets: Any, mask: jax.Array, time_axis: int, reverse: bool
) -> State:
    """The state that each row's first valid step takes. `initial` is what a reset makes of it."""
    if resets is not None:
        before = jax.lax.cumsum(mask.astype(jnp.int32), time_axis, reverse) - (0 if reverse else mask) == 0
        state = by_row((resets & before).any(time_axis), initial, state)
    return or_another_row(state, mask.any(time_axis))


def state_to_run(state: State, mask: jax.Array, stand_in: State, mixing: Mixing) -> State:
    """The state that a step runs on. Rows that meet only after the recurrence keep theirs, and so native code."""
    if mixing.in_recurrence:
        return _from_this_step(state, mask, stand_in)
    return by_row(mask | mask.any() if mixing.after_state else mask, state, stand_in)


def _from_this_step(tree: PyTree, mask: jax.Array, otherwise: PyTree) -> PyTree:
    def copied(leaf: jax.Array, spare: jax.Array) -> jax.Array:
        return jnp.where(mask.any(), jax.lax.dynamic_index_in_dim(leaf, jnp.argmax(mask)), spare)

    return by_row(mask, tree, jax.tree.map(copied, tree, otherwise))
