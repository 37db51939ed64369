"""The step of any model that can be fed one frame at a time, though it may not give an output for each."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from funcrnn.built_in import is_built_in, members
from funcrnn.cell import Cell, Layer, Params, PyTree, State, Timeline, call_step
from funcrnn.display import shortened
from funcrnn.retiming import EVERY_STEP, Pace, joined_paces, steps_of, unmarked
from funcrnn.sequence.arguments import as_layer
from funcrnn.sequence.states import first_state
from funcrnn.sequence.timeline import Unrolling
from funcrnn.values import by_row, is_traced

_AT_THE_END = Pace(delay=-1, stride=0)  # which no sequence has, and no window changes


def frame_step(layer: Layer | Callable[..., Any], caller: str) -> FrameStep:
    """With `last()`, each output is that for the sequence so far. Raises a `TypeError` that names what has no step."""
    layer = as_layer(layer)
    if isinstance(layer, Cell):
        return FrameStep(layer, Pace())
    so_far = _with_last_replaced(layer, _SoFar())
    if not so_far.streams:
        raise _no_step(so_far, caller)
    outputs = jax.tree.leaves(_with_last_replaced(layer, _End()).paces(EVERY_STEP))
    if any(_AT_THE_END in paces and len(paces) > 1 for paces in outputs):
        raise _no_step(layer, caller)  # every step of a sequence that is joined to the end would depend on the future
    pace, *others = sorted(joined_paces(so_far.paces(EVERY_STEP)))
    if others:
        each = " and ".join(f"every {stride} frames from number {delay + 1}" for delay, stride in (pace, *others))
        raise TypeError(
            f"{caller} needs a model whose branches give their outputs at the same frames; this one's come {each}. "
            "Give the branches windows of one span and stride."
        )
    return FrameStep(so_far, pace)


def final_params(caller: str, params: Params, *others: PyTree) -> Params:
    """The parameters as JAX's arrays, which a step can index with a traced value. No argument may be traced."""
    if any(is_traced(leaf) for leaf in jax.tree.leaves((params, others))):
        raise TypeError(f"{caller} needs the values of its arguments. Call it outside `jit`, `grad` and `vmap`.")
    return jax.tree.map(lambda leaf: jax.device_put(leaf) if isinstance(leaf, np.ndarray) else leaf, params)


@dataclasses.dataclass(frozen=True)
class FrameStep:
    """A layer's step. If it `skips_outputs`, the output is `(y, ready)`, and `ready` tells for each row if y counts."""

    layer: Any
    pace: Pace

    @property
    def skips_outputs(self) -> bool:
        return self.pace != Pace()

    def first_state(self, params: Params, x: PyTree, state: State, rows: int) -> State:
        """The initial state, or the one given, in the form that `step` keeps."""
        if isinstance(self.layer, Cell):
            return first_state(self.layer, params, x, state, rows, None)
        return jax.jit(lambda x, state: self._run(params, x, state, idle=True)[1])(x, state)

    def step(self, params: Params, x: PyTree, state: State) -> tuple[PyTree, State]:
        if isinstance(self.layer, Cell):
            return call_step(self.layer, params, x, state, None)
        ys, state = self._run(params, x, state, idle=False)
        y = _without_time(unmarked(ys))
        if not self.skips_outputs:
            return y, state
        steps: Any = steps_of(jax.tree.leaves(ys)[0])
        return (y, steps.mask[:, 0]), state

    def _run(self, params: Params, x: PyTree, state: State, *, idle: bool) -> tuple[PyTree, State]:
        rows = len(jax.tree.leaves((x, state))[0])
        timeline = _OneFrame(
            rows=rows,
            steps=1,
            time_axis=1,
            reverse=False,
            mask=jnp.zeros((rows, 1), bool) if idle else None,
            resets=None,
            key=None,
            checkpoint=None,
            backend="scan",
            backward="autodiff",
            streams=True,
            idle=idle,
        )
        return timeline.run(self.layer, params, _with_time(x), state)


@dataclasses.dataclass(frozen=True)
class _OneFrame(Unrolling):
    """Sequences of one step. After a window, the mask says whether this frame has completed one.

    Attributes:
        idle: no step counts, so each layer only returns the state that it would start from.
    """

    idle: bool = False

    def run(self, layer: Layer, params: Params, xs: PyTree, state: State) -> tuple[PyTree, State]:
        if isinstance(layer, Cell):
            return self.loop(layer, params, xs, state)
        return layer.over_time(self, params, xs, state)

    def without_padding(self, xs: PyTree) -> PyTree:
        return xs  # a step that does not count is zeros, and there is no gradient to protect

    def loop(self, cell: Cell, params: Params, xs: PyTree, state: State, chunked: Any = None) -> tuple[PyTree, State]:
        x = _without_time(xs)
        state = first_state(cell, params, x, state, self.rows, None) if self.idle else state

        def step() -> tuple[PyTree, State]:
            return jax.tree.map(jnp.asarray, call_step(cell, params, x, state, None))

        def skipped() -> tuple[PyTree, State]:
            return jax.tree.map(jnp.zeros_like, jax.eval_shape(step)[0]), state

        def in_rows_that_count() -> tuple[PyTree, State]:
            return step() if self.rows == 1 else by_row(counts, step(), skipped())

        counts: Any = None if self.mask is None else self.mask[:, 0]
        if counts is None:
            y, new = step()
        else:
            y, new = skipped() if self.idle else jax.lax.cond(counts.any(), in_rows_that_count, skipped)
        return _with_time(y), new


@dataclasses.dataclass(frozen=True)
class _SoFar(Layer):
    """Stands for `last()`: the newest step is the last one so far."""

    stepwise = streams = True

    def over_time(self, timeline: Timeline, params: Params, xs: PyTree, state: State) -> tuple[PyTree, State]:
        return xs, None


class _End(_SoFar):
    """Stands for `last()` to find out what is computed from it."""

    def paces(self, incoming: PyTree) -> PyTree:
        return frozenset({_AT_THE_END})


def _with_last_replaced(layer: Layer, replacement: Layer) -> Layer:
    if isinstance(layer, Cell):
        return layer
    if not members(layer):
        return replacement if layer.kind == "last" and is_built_in(layer) else layer
    return layer.map_members(lambda member: _with_last_replaced(member, replacement))


def _no_step(layer: Layer, caller: str) -> TypeError:
    """Names the innermost member that needs the whole sequence."""
    path = []
    while whole := [member for member in members(layer) if not member.streams]:
        path += [name for name, member in getattr(layer, "members", ()) if member is whole[0]][:1]
        layer = whole[0]
    where = f"In its member {'/'.join(path)!r}, " if path else ""
    reason = getattr(layer, "why_no_step", "it is not a `Cell`, so it needs the whole sequence")
    return TypeError(
        f"{caller} needs a model that runs one step at a time. {where}{shortened(repr(layer))} has no step: {reason}."
    )


def _with_time(x: PyTree) -> PyTree:
    return jax.tree.map(lambda leaf: jnp.expand_dims(leaf, 1), x)


def _without_time(xs: PyTree) -> PyTree:
    return jax.tree.map(lambda leaf: jax.lax.index_in_dim(leaf, 0, 1, keepdims=False), xs)
