"""Convolution over time."""

from __future__ import annotations

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from funcrnn.cell import Cell, Params, PyTree, State, Timeline, check_key
from funcrnn.display import describe
from funcrnn.layers.base import Builtin, settings
from funcrnn.layers.checks import check_params, check_width, features
from funcrnn.layers.initializers import Initializer, draw, glorot, zeros
from funcrnn.layers.products import along_rows, dot, output_type, plus_bias, sum_type
from funcrnn.layers.sliding import (
    Sliding,
    gathered,
    in_call_order,
    in_running_order,
    scattered,
    zero_unless,
)
from funcrnn.layers.windowed import Windowed
from funcrnn.values import check_choice

# Up to this kernel size, a depthwise convolution is a sum of shifted copies, which XLA fuses into one pass.
_MOST_SHIFTS = 32


def conv1d(
    size: int,
    kernel: int,
    *,
    stride: int = 1,
    dilation: int = 1,
    groups: int = 1,
    padding: str = "causal",
    dtype: Any = None,
    bias: bool = True,
    w_init: Initializer = glorot,
    b_init: Initializer = zeros,
) -> Conv:
    """A convolution over time: y[t] = Σₖ x[t · stride + k · dilation − lead] Wₖ + b.

    x is (B, T, D), `w` is (kernel, D / groups, size) as in Keras, and `b` is (size). It reads only a row's valid steps,
    so a padded row equals that row alone.

    A causal convolution of stride 1 is a cell. Its state is the (kernel − 1) · dilation inputs that it still needs,
    oldest first, so it streams and obeys resets. A strided or "valid" one streams too: given the state of the last
    call, a chunk gives the outputs that it completes. It refuses resets. A "same" one refuses both.

    Args:
        size: The number of output features.
        kernel: The number of steps that one output reads.
        stride: The distance between outputs. Later members of a stack or a graph get the shorter mask.
        dilation: The distance between the steps that one output reads.
        groups: Splits inputs and outputs into this many independent blocks. With D, it is depthwise.
        padding: "causal" puts zeros before the sequence, and "same" on both sides; each gives ⌈T / stride⌉ steps.
            "valid" gives only the outputs that need no padding.

    >>> import funcrnn as fr, jax, jax.numpy as jnp
    >>> layer, xs = fr.conv1d(8, 3, stride=2), jnp.ones((2, 10, 4))
    >>> fr.unroll(layer, layer.init(jax.random.key(0), xs), xs)[0].shape
    (2, 5, 8)
    """
    made = CausalConv if padding == "causal" and stride == 1 else WholeConv
    shape = {"stride": stride, "dilation": dilation, "groups": groups, "padding": padding}
    return made(size, kernel, **shape, dtype=dtype, bias=bias, w_init=w_init, b_init=b_init)


@settings
class Conv(Builtin):
    size: int
    kernel: int
    _: dataclasses.KW_ONLY
    stride: int = 1
    dilation: int = 1
    groups: int = 1
    padding: str = "causal"
    dtype: Any = None
    bias: bool = True
    w_init: Initializer = glorot
    b_init: Initializer = zeros

    sizes = "size", "kernel", "stride", "dilation", "groups"
    made_by = "conv1d"

    def __post_init__(self) -> None:
        super().__post_init__()
        check_choice("padding", self.padding, ("causal", "same", "valid"), self.constructor)
        if self.size % self.groups:
            raise ValueError(f"conv1d: `groups` must divide `size`; received {self.groups} and {self.size}.")

    @property
    def span(self) -> int:
        return (self.kernel - 1) * self.dilation + 1

    def init(self, key: Array, xs: PyTree) -> Params:
        width = features(self, xs)
        if width % self.groups:
            raise ValueError(f"{self!r}: `groups` must divide the number of input features; received {width}.")
        w_key, b_key = jax.random.split(check_key(key))
        b = {"b": draw(self.b_init, b_key, self.dtype, self.size)} if self.bias else {}
        shape = self.kernel, width // self.groups, self.size // self.groups
        return {"w": draw(self.w_init, w_key, self.dtype, *shape, blocks=self.groups)} | b

    def check_input(self, params: Params, x: PyTree, rank: int) -> None:
        check_params(self, params, {"w": (self.kernel, None, self.size)} | ({"b": (self.size,)} if self.bias else {}))
        check_width(self, x, params["w"].shape[1] * self.groups)
        if x.ndim != rank:
            raise ValueError(f"{self!r} takes sequences of (B, T, D), or steps of (B, D); received {describe(x)}.")

    def by_shifts(self, params: Params) -> bool:
        return params["w"].shape[1] == 1 and self.groups == self.size and self.kernel <= _MOST_SHIFTS

    def convolved(self, params: Params, padded: Array, episodes: Array | None = None) -> Array:
        """(B, windows, size) in the type of the sums, from (B, T, D) that needs no more padding.

        With `episodes` (B, T), which needs `by_shifts`, a window reads only the episode of its last step.
        """
        dtype = sum_type(padded, params["w"])
        padded, w = padded.astype(dtype), jnp.asarray(params["w"]).astype(dtype)
        if self.by_shifts(params):
            reach = padded.shape[1] - self.span + 1
            starts = range(0, self.span, self.dilation)
            taps = [lax.slice_in_dim(padded, k, k + reach, self.stride, 1) for k in starts]
            if episodes is not None:
                own = episodes[:, self.span - 1 :]
                taps = [zero_unless(episodes[:, k : k + reach] == own, a) for k, a in zip(starts, taps, strict=True)]
            ys = _depthwise(taps, w)
        else:
            layout = "NWC", "WIO", "NWC"
            ys = lax.conv_general_dilated(padded, w, [self.stride], "VALID", None, [self.dilation], layout, self.groups)
        return plus_bias(ys, params)

    def one_output(self, params: Params, window: Array) -> Array:
        """(B, size) in the type of the sums, from (B, span, D)."""
        taps, w = window[:, :: self.dilation], jnp.asarray(params["w"])
        if w.shape[1] == 1 and self.groups == self.size:
            y = _depthwise(list(jnp.unstack(taps, axis=1)), w)
        elif self.groups == 1:
            y = dot(lax.collapse(taps, 1), lax.collapse(w, 0, 2))
        else:
            taps = taps.reshape(*taps.shape[:2], self.groups, w.shape[1])
            blocks = w.reshape(*w.shape[:2], self.groups, -1).astype(taps.dtype)
            y = lax.collapse(jnp.einsum("bkgd,kdgn->bgn", taps, blocks), 1)
        return plus_bias(y, params)


class WholeConv(Conv, Windowed):
    @property
    def sliding(self) -> Sliding:
        return Sliding(self.span, self.stride, self.padding)

    def over_time(self, timeline: Timeline, params: Params, xs: PyTree, state: State) -> tuple[PyTree, State]:
        self.check_input(params, xs, 3)
        return super().over_time(timeline, params, xs, state)

    def over_windows(self, params: Params, padded: Array, valid: Array) -> Array:
        return self.convolved(params, padded).astype(output_type(padded, params["w"]))

    def of_window(self, params: Params, window: Array) -> Array:
        wide = window.astype(sum_type(window, params["w"]))
        return self.one_output(params, wide).astype(output_type(window, params["w"]))


class CausalConv(Conv, Cell):
    def initial_state(self, params: Params, x: PyTree) -> State:
        self.check_input(params, x, 2)
        return jnp.zeros((x.shape[0], self.span - 1, x.shape[1]), sum_type(x, params["w"])) if self.span > 1 else None

    def step(self, params: Params, x: Array, state: State = None, *, key: Array | None = None) -> tuple[Array, State]:
        state = self._checked_state(params, x, state)
        now = jnp.asarray(x).astype(sum_type(x, params["w"]))[:, None]
        window = now if state is None else jnp.concatenate([state, now], 1)
        y = self.one_output(params, window)
        return y.astype(output_type(x, params["w"])), None if state is None else window[:, 1:]

    def over_time(self, timeline: Timeline, params: Params, xs: PyTree, state: State) -> tuple[PyTree, State]:
        is_sequence = getattr(xs, "ndim", 0) == 3 and xs.shape[timeline.time_axis] != 0
        if not is_sequence or self.span == 1 or timeline.needs_every_state:
            return timeline.loop(self, params, xs, state)
        first = self._checked_state(params, lax.index_in_dim(xs, 0, timeline.time_axis, keepdims=False), state)
        if timeline.resets is not None and not self.by_shifts(params):
            return timeline.loop(self, params, xs, state)
        xs, mask, resets = in_running_order(timeline, (xs, timeline.mask, timeline.resets))
        steps = xs.shape[1]

        def after(before: Array, sequence: Array) -> Array:
            valid = sequence if mask is None else gathered(sequence, mask, jnp.arange(steps, dtype=jnp.int32)[None])[0]
            return jnp.concatenate([before, valid.astype(before.dtype)], 1)

        padded, episodes = after(first, xs), None
        kept = padded
        if resets is not None:
            counts = jnp.cumsum(resets, 1, jnp.int32)
            numbers = counts - resets.astype(jnp.int32) if timeline.reverse else counts
            episodes = after(jnp.zeros(first.shape[:2], jnp.int32), numbers)
            kept = zero_unless(episodes == counts[:, -1:], padded)
        ys = self.convolved(params, padded, episodes).astype(output_type(xs, params["w"]))
        if mask is None:
            return in_call_order(timeline, ys), kept[:, steps:]
        newest = mask.sum(1, jnp.int32, keepdims=True) + jnp.arange(self.span - 1, dtype=jnp.int32)[None]
        return in_call_order(timeline, scattered(ys, mask)), jnp.take_along_axis(kept, newest[..., None], 1)

    def _checked_state(self, params: Params, x: Array, state: State) -> Any:
        first = self.initial_state(params, x)
        if state is not None and getattr(state, "shape", ()) != getattr(first, "shape", None):
            raise ValueError(
                f"{self!r} needs a state of {describe(first)} for a step of {describe(x)}; received {describe(state)}. "
                "Pass None to start, or the state that the last call returned for this batch."
            )
        return first if state is None else jnp.asarray(state).astype(first.dtype)


def _depthwise(taps: list[Array], w: Array) -> Array:
    first, *rest = (tap * along_rows(w[k, 0], tap) for k, tap in enumerate(taps))
    return sum(rest, first)
