"""What convolutions and pools share: sliding over a whole sequence, or over a stream that comes in chunks."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from funcrnn.cell import Params, PyTree, State, Timeline
from funcrnn.display import describe
from funcrnn.layers.sliding import Sliding, WholeSequence, gathered, in_call_order, in_running_order, slide, zero_unless
from funcrnn.retiming import Steps, joined_paces, retimed
from funcrnn.values import by_row, vary, varying_axes


class WindowState(NamedTuple):
    """Where a window stands in a stream.

    Attributes:
        recent: The last span − 1 inputs, (B, span − 1, ...), oldest first.
        wait: How many more inputs pass before the one that completes a window. Until there has been a mask, it is the
            same for all rows, and is held as the shape (B, 0, wait). So the number of a chunk's outputs is known even
            under `jit`. After that it is (B,) integers.
    """

    recent: Array
    wait: Array

    @property
    def is_by_row(self) -> bool:
        return self.wait.ndim == 1

    def by_row(self) -> WindowState:
        return (
            self if self.is_by_row else self._replace(wait=jnp.full(self.wait.shape[:1], self.wait.shape[2], "int32"))
        )


jax.export.register_namedtuple_serialization(WindowState, serialized_name="funcrnn.WindowState")


def carries_windows(state: State) -> bool:
    """Whether a composite's state is that of an earlier chunk, for a window inside it."""
    parts = jax.tree.leaves(state, is_leaf=lambda part: isinstance(part, WindowState))
    return any(isinstance(part, WindowState) for part in parts)


class Windowed(WholeSequence):
    """A layer whose every output comes from a window of its inputs."""

    @property
    def sliding(self) -> Any:
        """Its `Sliding`, or None if the window is the whole sequence."""
        raise NotImplementedError

    def over_windows(self, params: Params, padded: Array, valid: Array) -> Array:
        """One step for each window of `padded`, (B, T, ...). `valid`, (B, T), is false at the padding."""
        raise NotImplementedError

    def of_window(self, params: Params, window: Array) -> Array:
        """The output for a single window, (B, span, ...)."""
        raise NotImplementedError

    @property
    def stepwise(self) -> bool:
        return self.sliding is not None and self.sliding.span == self.sliding.stride == 1

    @property
    def streams(self) -> bool:
        """Where "same" windows lie depends on the length, which a stream does not know."""
        return self.sliding is not None and (self.sliding.padding != "same" or self.sliding.span == 1)

    @property
    def why_no_step(self) -> str:
        return "it does not give an output for every input" if self.streams else "it needs the whole sequence"

    def paces(self, incoming: PyTree) -> PyTree:
        return frozenset(pace.then(self.sliding.pace) for pace in joined_paces(incoming))

    def over_time(self, timeline: Timeline, params: Params, xs: PyTree, state: State) -> tuple[PyTree, State]:
        if self.stepwise:
            self.check_call(Steps(has_time=timeline.has_time), None)
            return self._each_step(timeline, params, xs), None
        streams = self.streams and timeline.streams
        self.check_call(timeline, None if streams else state)
        reduce = functools.partial(self.over_windows, params)
        running, mask = in_running_order(timeline, (xs, timeline.mask))
        if not streams:
            return slide(timeline, running, mask, self.sliding, reduce), self.finished(timeline, xs)

        before = self._first_state(running) if state is None else self._checked_state(running, state)
        if mask is not None or not isinstance(running.shape[1], int):
            before = before.by_row()
        if before.is_by_row and running.shape[1] == 1:
            return self._one_step(timeline, params, running, mask, before)
        joined, joined_mask = _after_recent(running, mask, before)
        if state is None:
            ys = slide(timeline, running, mask, self.sliding, reduce)
        else:
            unpadded = self.sliding._replace(padding="valid")
            ys = slide(timeline, *_from_next_window(joined, joined_mask, before), unpadded, reduce)
        return ys, _advanced(before, joined, joined_mask, self.sliding)

    def _each_step(self, timeline: Timeline, params: Params, xs: Array) -> Array:
        """For a window of one step, which needs no state."""
        xs, mask = in_running_order(timeline, (timeline.without_padding(xs), timeline.mask))
        if xs.shape[1] == 1:
            ys = self.of_window(params, xs)[:, None]
        else:
            ys = self.over_windows(params, xs, jnp.ones(xs.shape[:2], bool))
        return in_call_order(timeline, ys if mask is None else zero_unless(mask, ys))

    def _one_step(
        self, timeline: Timeline, params: Params, xs: Array, mask: Array | None, state: WindowState
    ) -> tuple[PyTree, State]:
        """A chunk of one step, in operations that can be written as C. The new mask says if it gave an output."""
        counts = jnp.ones(state.wait.shape, bool) if mask is None else mask[:, 0]
        window = jnp.concatenate([state.recent, xs if mask is None else zero_unless(mask, xs)], 1)
        is_complete = state.wait == 0
        after = WindowState(window[:, 1:], jnp.where(is_complete, self.sliding.stride, state.wait) - 1)
        gives = counts & is_complete
        y = zero_unless(gives, self._of_window_if(gives.any(), params, window))
        ys = retimed(*in_call_order(timeline, (y[:, None], gives[:, None])))
        return ys, after if mask is None else by_row(counts, after, state)

    def _of_window_if(self, is_needed: Array, params: Params, window: Array) -> Array:
        """With a long stride, most steps complete no window, and should cost nothing."""
        if self.sliding.stride == 1:
            return self.of_window(params, window)
        like = jax.eval_shape(lambda: self.of_window(params, window))
        zeros = vary(jnp.zeros(like.shape, like.dtype), varying_axes((params, window)))
        return jax.lax.cond(is_needed, lambda: self.of_window(params, window), lambda: zeros)

    def _first_state(self, xs: Array) -> WindowState:
        """Zeros before the sequence are a causal window's padding. Any other waits until they have passed."""
        rows = xs.shape[0]
        recent = jnp.zeros((rows, self.sliding.span - 1, *xs.shape[2:]), xs.dtype)
        return WindowState(recent, jnp.zeros((rows, 0, self.sliding.pace.delay), "int32"))

    def _checked_state(self, xs: Array, state: State) -> WindowState:
        wanted = (xs.shape[0], self.sliding.span - 1, *xs.shape[2:])
        if not isinstance(state, WindowState) or state.recent.shape != wanted:
            raise ValueError(
                f"{self!r} needs a state with its last inputs, of shape {wanted}; received {describe(state)}. "
                "Pass None to start, or the state that the last call returned for this batch."
            )
        return WindowState(jnp.asarray(state.recent).astype(xs.dtype), jnp.asarray(state.wait))


def _after_recent(xs: Array, mask: Array | None, state: WindowState) -> tuple[Array, Array | None]:
    """The recent inputs and then the chunk. They have a mask if, and only if, each row has a wait of its own."""
    joined = jnp.concatenate([state.recent, xs], 1)
    if not state.is_by_row:
        return joined, None
    mask = jnp.ones(xs.shape[:2], bool) if mask is None else mask
    return joined, jnp.concatenate([jnp.ones(state.recent.shape[:2], bool), mask], 1)


def _from_next_window(joined: Array, mask: Array | None, state: WindowState) -> tuple[Array, Array | None]:
    """Leaves out the steps before the start of the next window."""
    if mask is None:
        return joined[:, state.wait.shape[2] :], None
    return joined, mask & (jnp.cumsum(mask, 1, jnp.int32) > state.wait[:, None])


def _advanced(state: WindowState, joined: Array, mask: Array | None, sliding: Sliding) -> WindowState:
    """The state after the chunk."""
    kept = sliding.span - 1
    if mask is None:
        steps = joined.shape[1] - kept
        left = state.wait.shape[2] - steps
        wait = left if left >= 0 else left % sliding.stride
        return WindowState(joined[:, steps:], jnp.zeros((joined.shape[0], 0, wait), "int32"))
    steps = mask.sum(1, jnp.int32) - kept
    recent, _ = gathered(joined, mask, steps[:, None] + jnp.arange(kept, dtype=jnp.int32)[None])
    left = state.wait - steps
    return WindowState(recent, jnp.where(left >= 0, left, left % sliding.stride))
