"""Layers that shorten time, or remove it: pool and last."""

from __future__ import annotations

import dataclasses
import warnings
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from funcrnn.cell import Cell, Params, PyTree, State, Timeline
from funcrnn.layers.base import settings
from funcrnn.layers.checks import check_sizes, features
from funcrnn.layers.products import widened
from funcrnn.layers.sliding import Sliding, WholeSequence, zero_unless
from funcrnn.layers.windowed import Windowed
from funcrnn.retiming import LastState, final_step, has_valid_step, retimed, steps_of
from funcrnn.values import by_row, check_choice, over_features


def pool(window: int | None = None, *, stride: int | None = None, kind: str = "mean", padding: str = "valid") -> Pool:
    """The mean or the maximum of each feature over time. It reads only a row's valid steps.

    Args:
        window: The number of steps in a pool. None is all of them, which removes time: (B, T, H) becomes (B, H), with
            zeros for a row that has no valid step.
        stride: The distance between pools; by default, `window`. Later members get the shorter mask.
        kind: "mean" or "max".
        padding: "valid" takes only whole windows. "same" gives ⌈T / stride⌉ steps, with fewer in the outer pools.
            A "valid" pool streams: given the state of the last call, a chunk gives the pools that it completes.

    >>> import funcrnn as fr, jax.numpy as jnp
    >>> xs = jnp.array([[1.0], [3.0], [5.0], [7.0]])
    >>> fr.unroll(fr.pool(2), {}, xs)[0].tolist(), fr.unroll(fr.pool(), {}, xs, lengths=3)[0].tolist()
    ([[2.0], [6.0]], [3.0])
    """
    return Pool(window, stride, kind, padding)


@settings
class Pool(Windowed):
    window: int | None
    stride: int | None
    statistic: str
    padding: str

    def __post_init__(self) -> None:
        check_choice("kind", self.statistic, ("mean", "max"), self.constructor)
        check_choice("padding", self.padding, ("valid", "same"), self.constructor)
        if self.window is not None:
            self._settle(stride=self.window if self.stride is None else self.stride)
            check_sizes(self, window=self.window, stride=self.stride)
        elif self.stride is not None or self.padding != "valid":
            raise ValueError("pool: `stride` and `padding` need a `window`. With none, it pools the whole sequence.")

    @property
    def sliding(self) -> Sliding | None:
        return None if self.window is None or self.stride is None else Sliding(self.window, self.stride, self.padding)

    def paces(self, incoming: PyTree) -> PyTree:
        return frozenset() if self.window is None else super().paces(incoming)

    def __repr__(self) -> str:
        given = [
            "" if self.window is None else f"{self.window}",
            "" if self.stride == self.window else f"stride={self.stride}",
            "" if self.statistic == "mean" else f"kind={self.statistic!r}",
            "" if self.padding == "valid" else f"padding={self.padding!r}",
        ]
        return f"pool({', '.join(filter(None, given))})"

    def over_time(self, timeline: Timeline, params: Params, xs: PyTree, state: State) -> tuple[PyTree, State]:
        features(self, xs)
        if self.window is not None:
            return super().over_time(timeline, params, xs, state)
        self.check_call(timeline, state)
        _warn_if_empty(self, timeline, xs)
        ys = retimed(self._over_all(xs, timeline.mask, timeline.time_axis), has_time=False)
        return ys, self.finished(timeline, xs)

    def _over_all(self, xs: Array, mask: Array | None, axis: int) -> Array:
        valid = jnp.ones(xs.shape[:2], bool) if mask is None else mask
        counts = valid.sum(axis, keepdims=True)
        if self.statistic == "max":
            return zero_unless(counts > 0, by_row(valid, xs, -jnp.inf).max(axis, keepdims=True, initial=-jnp.inf))
        return _mean(zero_unless(valid, widened(xs)).sum(axis, keepdims=True), counts).astype(xs.dtype)

    def over_windows(self, params: Params, padded: Array, valid: Array) -> Array:
        def reduced(a: Array, start: float, operation: object) -> Array:
            window, stride = ((1, size, *[1] * (a.ndim - 2)) for size in (self.window, self.stride))
            return lax.reduce_window(a, start, operation, window, stride)  # pyright: ignore[reportArgumentType]

        if self.statistic == "max":
            return reduced(by_row(valid, padded, -jnp.inf), -jnp.inf, lax.max)
        counts = reduced(valid.astype(jnp.float32), 0.0, lax.add)
        return _mean(reduced(widened(padded), 0.0, lax.add), counts).astype(padded.dtype)

    def of_window(self, params: Params, window: Array) -> Array:
        return window.max(1) if self.statistic == "max" else widened(window).mean(1).astype(window.dtype)


def _warn_if_empty(layer: WholeSequence, timeline: Timeline, x: Any) -> None:
    if x.shape[timeline.time_axis] == 0:
        cause = "Is the input shorter than the window of a convolution or a pool?"
        warnings.warn(f"{layer!r} has received no step, so it gives zeros. {cause}", stacklevel=1)


def _mean(sums: Array, counts: Array) -> Array:
    return sums / over_features(jnp.maximum(counts, 1), sums).astype(sums.dtype)


@dataclasses.dataclass(frozen=True)
class _Keep(Cell):
    def initial_state(self, params: Params, x: PyTree) -> State:
        return LastState(jax.tree.map(jnp.zeros_like, x))

    def step(self, params: Params, x: PyTree, state: State = None, *, key: Array | None = None) -> tuple[Any, Any]:
        return x, LastState(x)


@settings
class Last(WholeSequence):
    """Each row's last valid step, which removes time: (B, T, H) becomes (B, H). A row with no valid step gives zeros.

    After `bidirectional` or `reverse`, it takes each direction's own final step, as Keras does: the one that has seen
    the whole sequence. Layers between them that treat each step alike, such as dropout, a norm, an affine layer or a
    residual sum, are applied to that final step, so `stack(bidirectional(cell), f, last())` gives what
    `stack(bidirectional(cell), last(), f)` does. After a recurrent layer, or a window of several steps, it takes that
    layer's last step.

    Its state is its output. So when a batch runs in chunks, a row that has ended keeps its answer.

    Args:
        through_layers: If False, any layer between `bidirectional` and this makes it take the last step in time, at
            which the backward direction has seen one input. Models in files of format 2 were trained so.

    >>> import funcrnn as fr, jax, jax.numpy as jnp
    >>> model, xs = fr.stack(fr.gru(8), fr.last(), fr.affine(1)), jnp.ones((2, 5, 3))
    >>> fr.unroll(model, model.init(jax.random.key(0), xs), xs, lengths=jnp.array([5, 2]))[0].shape
    (2, 1)
    """

    _: dataclasses.KW_ONLY
    through_layers: bool = True

    takes_marks = True

    def initial_state(self, params: Params, x: PyTree) -> State:
        return LastState(jax.tree.map(jnp.zeros_like, x))

    def over_time(self, timeline: Timeline, params: Params, xs: PyTree, state: State) -> tuple[PyTree, State]:
        for x in jax.tree.leaves(xs):
            self.check_call(steps_of(x) or timeline, None)
            if state is None and steps_of(x):
                _warn_if_empty(self, timeline, x)
        axis = timeline.time_axis

        def newest(x: Any, y: Array, earlier: Array) -> Array:
            return by_row(has_valid_step(timeline, x), y, jnp.expand_dims(earlier, axis).astype(y.dtype))

        ys = final_step(timeline, xs, through_layers=self.through_layers)
        if state is not None:
            ys = jax.tree.map(newest, xs, ys, LastState(*state).output)
        kept = LastState(jax.tree.map(lambda y: y.squeeze(axis), ys))
        if any(map(steps_of, jax.tree.leaves(xs))):  # after a window, whose own state goes on only in a stream
            return retimed(ys, has_time=False), kept if timeline.streams else None
        if timeline.needs_every_state:  # `bptt` finds the gradient of a state only in a loop
            repeated = jax.tree.map(lambda x, y: jnp.broadcast_to(y, x.shape), xs, ys)
            _, kept = timeline.loop(_Keep(), {}, repeated, state)
            ys = jax.tree.map(lambda y: jnp.expand_dims(y, axis), kept.output)
        return retimed(ys, has_time=False), kept

    def paces(self, incoming: PyTree) -> PyTree:
        return frozenset()
