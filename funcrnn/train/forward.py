"""A model on one batch: its outputs, and which of them count."""

from __future__ import annotations

import dataclasses
from typing import Any, cast

import jax
import jax.numpy as jnp

from funcrnn.cell import Layer, Params, PyTree, State, Timeline
from funcrnn.data.batch import Batch
from funcrnn.data.inputs import advising_on_time_axes, on_every_step
from funcrnn.retiming import on_steps, retimed, steps_of
from funcrnn.sequence.timeline import Unrolling
from funcrnn.sequence.unroll import unroll
from funcrnn.values import over_features


@dataclasses.dataclass(frozen=True)
class _WithValidSteps(Layer):
    """Gives `(ys, valid)`. For each output, `valid` has its steps that count: (B, T), or (B,) if it has no time.

    `timeless` says which leaves of the inputs have no time, and were repeated at each step only to pass `unroll`.
    """

    layer: Layer
    timeless: tuple[bool, ...]

    def over_time(self, timeline: Timeline, params: Params, xs: PyTree, state: State) -> tuple[PyTree, State]:
        def valid(y: Any) -> Any:
            mask = (steps_of(y) or timeline).mask
            return on_steps(jnp.ones(y.shape[:2], bool) if mask is None else mask, steps_of(y))

        leaves, structure = jax.tree.flatten(xs)
        pairs = zip(leaves, self.timeless, strict=True)
        xs = structure.unflatten(retimed(x[:, :1], has_time=False) if timeless else x for x, timeless in pairs)
        ys, state = timeline.member(None, self.layer, params, xs, state)
        return (ys, jax.tree.map(valid, ys)), state


@dataclasses.dataclass(frozen=True)
class _CarryingForwards(Layer):
    """What runs backwards in time would need the state of the batch after, and not that of the batch before."""

    layer: Layer

    def over_time(self, timeline: Timeline, params: Params, xs: PyTree, state: State) -> tuple[PyTree, State]:
        carrying = dataclasses.replace(cast(Unrolling, timeline), carried=tuple(jax.tree.leaves(state)))
        return carrying.member(None, self.layer, params, xs, state)


def run_model(layer: Layer, params: Params, batch: Batch, state: State = None, key: Any = None) -> tuple[Any, State]:
    """`((ys, valid), state)`, for a batch whose data are the inputs. The rows that fill it up are not valid."""
    mask = batch.mask if batch.mask.ndim == 2 else None
    options: Any = {"mask": mask, "resets": batch.resets, "key": key, "batched": True}
    layer = layer if state is None or batch.resets is None else _CarryingForwards(layer)
    xs, timeless = on_every_step(batch.data)
    with advising_on_time_axes(batch.data):
        (ys, valid), state = unroll(_WithValidSteps(layer, timeless), params, xs, state, **options)
    rows = jnp.asarray(batch.row_mask)
    return (ys, jax.tree.map(lambda steps: steps & over_features(rows, steps), valid)), state
