"""Windows that slide over time, for convolutions and pools. A window sees only its row's valid steps, side by side."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from funcrnn.cell import Params, PyTree, State, Timeline
from funcrnn.layers.base import Builtin
from funcrnn.retiming import Pace, Steps, at_least_zero, retimed
from funcrnn.values import by_row, over_features


class WholeSequence(Builtin):
    """A layer that needs a whole sequence at once, and one sequence to a row."""

    why_no_step: Any = "it needs the whole sequence"

    def step(self, params: Params, x: PyTree, state: State = None, *, key: Array | None = None) -> tuple[Any, Any]:
        raise TypeError(f"{self!r} has no step: {self.why_no_step}. Run it with `fr.unroll`.")

    def check_call(self, timeline: Timeline | Steps, state: State) -> None:
        if not timeline.has_time:
            raise ValueError(f"{self!r} needs a sequence, and a layer before it has removed time. Put it earlier.")
        if timeline.resets is not None:
            raise ValueError(
                f"{self!r} cannot honour `resets`: it would mix the sequences that share a row. "
                "Give each sequence a row of its own, with `lengths`, as `fr.bucket_batches` does."
            )
        if state is not None:
            raise ValueError(
                f"{self!r} cannot stream: it needs the whole sequence in one call, and received the state of an "
                "earlier one. To start the other layers from a state, leave this layer's entry out of it."
            )

    def finished(self, timeline: Timeline, xs: PyTree) -> State:
        """An empty state. It is there so that a call which is given it, to carry on, can be refused."""
        return jnp.zeros((jax.tree.leaves(xs)[0].shape[1 - timeline.time_axis], 0), bool)


def is_finished(state: Any) -> bool:
    """Whether an array of a state is what `finished` gives."""
    return state.dtype == bool and state.shape[1:] == (0,)


class Sliding(NamedTuple):
    """Windows of `span` steps, one every `stride`. "same" pads as TensorFlow does, with the odd step at the end."""

    span: int
    stride: int
    padding: str

    @property
    def keeps_steps(self) -> bool:
        return self.stride == 1 and (self.padding != "valid" or self.span == 1)

    @property
    def pace(self) -> Pace:
        return Pace(self.span - 1 if self.padding == "valid" else 0, self.stride)

    def count(self, length: Any) -> Any:
        """The number of windows, for a number or an array of them."""
        return self.pace.count(length)

    def covered(self, count: Any) -> Any:
        return (count - 1) * self.stride + self.span

    def lead(self, length: Any) -> Any:
        """The padding before the first step."""
        if self.padding == "same":
            return at_least_zero(self.covered(self.count(length)) - length) // 2
        return self.span - 1 if self.padding == "causal" else 0


def slide(
    timeline: Timeline, xs: Array, mask: Array | None, sliding: Sliding, reduce: Callable[[Array, Array], Array]
) -> PyTree:
    """The outputs in the call's order, from `xs` and `mask` in running order.

    `reduce(padded, valid)` takes (B, covered, ...) with (B, covered) booleans, and gives one step a window.
    """
    rows, steps = xs.shape[:2]
    count = sliding.count(steps)
    if isinstance(count, int) and not count:
        ys = reduce(jnp.zeros((rows, sliding.span, *xs.shape[2:]), xs.dtype), jnp.ones((rows, sliding.span), bool))
        return retimed(in_call_order(timeline, ys[:, :0]))
    covered = sliding.covered(count)
    if mask is None:
        lead = sliding.lead(steps)
        padded, valid = (_padded(a, lead, covered - steps - lead) for a in (xs, jnp.ones((rows, steps), bool)))
        ys = in_call_order(timeline, reduce(padded, valid))
        return ys if sliding.keeps_steps else retimed(ys)
    lengths = mask.sum(1, jnp.int32, keepdims=True)
    ys = reduce(*gathered(xs, mask, jnp.arange(covered, dtype=jnp.int32)[None] - sliding.lead(lengths)))
    if sliding.keeps_steps:
        return in_call_order(timeline, scattered(ys, mask))
    times, counts = jnp.arange(count, dtype=jnp.int32)[None], sliding.count(lengths)
    if timeline.reverse:  # so that, in the call's order, the valid steps come first
        ys, valid = _taken(ys, times - (count - counts)), times >= count - counts
    else:
        valid = times < counts
    return retimed(*in_call_order(timeline, (zero_unless(valid, ys), valid)))


def in_running_order(timeline: Timeline, xs: PyTree) -> PyTree:
    """(B, T, ...), with the step that runs first at 0."""
    xs = jax.tree.map(lambda x: jnp.swapaxes(x, timeline.time_axis, 1), xs)
    return jax.tree.map(lambda x: jnp.flip(x, 1), xs) if timeline.reverse else xs


def in_call_order(timeline: Timeline, ys: PyTree) -> PyTree:
    ys = jax.tree.map(lambda y: jnp.flip(y, 1), ys) if timeline.reverse else ys
    return jax.tree.map(lambda y: jnp.swapaxes(y, timeline.time_axis, 1), ys)


def gathered(xs: Array, mask: Array, places: Array) -> tuple[Array, Array]:
    """Each row's valid steps with these numbers, or zero where it has no such step; and where it has."""
    places = jnp.broadcast_to(places, (mask.shape[0], places.shape[1]))
    valid = (places >= 0) & (places < mask.sum(1, jnp.int32, keepdims=True))
    return zero_unless(valid, _taken(xs, _taken(jnp.argsort(~mask, 1, stable=True), places))), valid


def scattered(ys: Array, mask: Array) -> Array:
    """Puts each row's first steps in the places of its valid ones."""
    return zero_unless(mask, _taken(ys, jnp.cumsum(mask, 1, jnp.int32) - 1))


def zero_unless(mask: Array, ys: Array) -> Array:
    return by_row(mask, ys, jnp.zeros((), ys.dtype))


def _taken(xs: Array, times: Array) -> Array:
    return jnp.take_along_axis(xs, over_features(times, xs), 1, mode="clip")


def _padded(xs: Array, before: int, after: int) -> Array:
    return jax.lax.pad(xs, jnp.zeros((), xs.dtype), [(0, 0, 0), (before, after, 0), *[(0, 0, 0)] * (xs.ndim - 2)])
