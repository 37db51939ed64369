"""What the mixing layers share: one description of a layer gives its step and its chunked form."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from funcrnn.cell import Params, PyTree, State, Timeline
from funcrnn.cells.mixers.episodes import Episodes, in_parallel
from funcrnn.cells.recurrent import Parameter, Recurrent, one_of
from funcrnn.layers.base import settings
from funcrnn.layers.checks import check_sizes, is_number
from funcrnn.layers.conv import CausalConv
from funcrnn.layers.initializers import Initializer, fan_in_uniform
from funcrnn.layers.products import dot, plus_bias, sum_type
from funcrnn.layers.sliding import zero_unless

Stage = Callable[..., Array]


class MixerState(NamedTuple):
    """The rule's state, and the inputs that the convolution still needs, (B, kernel − 1, channels)."""

    memory: Any
    recent: Any


jax.export.register_namedtuple_serialization(MixerState, serialized_name="funcrnn.MixerState")


@settings
class Mixer(Recurrent):
    """Projections, a short convolution, a recurrence and a gate.

    A layer defines `mix`, which is written once for a step, (B, D), and for whole sequences, and `rule`, which is one
    step of the recurrence.
    """

    _: dataclasses.KW_ONLY
    bias: bool = False
    w_init: Initializer = fan_in_uniform
    kernel: int | None = 4
    parallel: bool | None = one_of(None, True, False)

    outputs_state = False

    def mix(self, params: Params, x: Array, convolve: Stage, recur: Stage) -> Array:
        """The layer's output. `recur(*inputs, **constants)` runs `rule`, and `convolve(u)` the convolution."""
        raise NotImplementedError

    def rule(self, memory: State, *inputs: Any, **constants: Any) -> tuple[Array, State]:
        """One step's output and the new memory."""
        raise NotImplementedError

    def chunked(self, episodes: Episodes, memory: State, *inputs: Any, **constants: Any) -> tuple[Array, State]:
        """`rule` over inputs of (B, T, ...), with no loop over single steps."""
        raise NotImplementedError

    def zero_memory(self, zeros: Callable[..., Any]) -> State:
        """The rule's first state, from a function that makes a leaf with the given sizes after the batch axis."""
        raise NotImplementedError

    @property
    def channels(self) -> int:
        """The width of the convolution."""
        raise NotImplementedError

    def step(self, params: Params, x: Array, state: State = None, *, key: Array | None = None) -> tuple[Array, State]:
        return self._mixed(None, params, x, self.checked_state(params, x, state))

    def over_time(self, timeline: Timeline, params: Params, xs: PyTree, state: State) -> tuple[PyTree, State]:
        axis = timeline.time_axis
        has_steps = hasattr(xs, "shape") and isinstance(xs.shape[axis], int) and xs.shape[axis] > 0
        if not has_steps or timeline.needs_every_state or self.parallel is False:
            return timeline.loop(self, params, xs, state)
        state = self.checked_state(params, lax.index_in_dim(xs, 0, axis, keepdims=False), state)
        if self.parallel is None:
            # A copied file may have a new rule beside the old chunked form, so only ours are trusted unasked.
            is_ours = type(self).__module__.startswith("funcrnn.")
            return timeline.loop(self, params, xs, state, dataclasses.replace(self, parallel=True) if is_ours else None)
        ys, state = self._mixed(timeline, params, timeline.without_padding(xs), state)
        return ys if timeline.mask is None else zero_unless(timeline.mask, ys), state

    def _mixed(self, timeline: Timeline | None, params: Params, x: Array, state: Any) -> tuple[Array, State]:
        """The chunked form, or one step if there is no timeline."""
        memory, recent = state if self._has_recent else (state, None)

        def convolve(u: Array) -> Array:
            nonlocal recent
            if not self.kernel:
                return u
            own = {"w": params["conv"][:, None]} | ({"b": params["b_conv"]} if "b_conv" in params else {})
            conv = CausalConv(self.channels, self.kernel, groups=self.channels, bias="b" in own)
            u, recent = conv.step(own, u, recent) if timeline is None else conv.over_time(timeline, own, u, recent)
            return u

        def recur(*inputs: Array, **constants: Array) -> Array:
            nonlocal memory
            if timeline is None:
                y, memory = self.rule(memory, *inputs, **constants)
            else:
                y, memory = in_parallel(self.chunked, timeline, memory, inputs, constants)
            return y

        y = self.mix(params, jnp.asarray(x).astype(sum_type(x, params["w"])), convolve, recur)
        return self.output(params, x, y), MixerState(memory, recent) if self._has_recent else memory

    @property
    def _has_recent(self) -> bool:
        return (self.kernel or 1) > 1

    def zero_state(self, zeros: Any) -> State:
        memory = self.zero_memory(zeros)
        return MixerState(memory, zeros((self.kernel or 1) - 1, self.channels)) if self._has_recent else memory

    def with_dropout(self, params: Params, keep: Array) -> Params:
        raise ValueError(
            f"recurrent_dropout needs a recurrent matrix, and {self!r} has none. Put `fr.dropout` after the layer."
        )

    def linear_layout(self, suffix: str, rows: int, columns: int) -> dict[str, Parameter]:
        """The parameters that `linear` reads."""
        b = {f"b{suffix}": Parameter(self.b_init, (columns,))} if self.bias else {}
        return {f"w{suffix}": Parameter(self.w_init, (rows, columns))} | b

    def convolution_layout(self, bias: bool = False) -> dict[str, Parameter]:
        if not self.kernel:
            return {}
        b = {"b_conv": Parameter(self.b_init, (self.channels,))} if bias else {}
        return {"conv": Parameter(fan_in_uniform, (self.kernel, self.channels))} | b

    def check_divides(self, name: str, whole: str, count: int) -> None:
        if count % getattr(self, name):
            raise ValueError(
                f"{self.constructor}: `{name}` must divide {whole}, which is {count}; received {getattr(self, name)}."
            )

    def check_positive(self, name: str, most: float = math.inf) -> None:
        if not (is_number(value := getattr(self, name)) and 0 < value <= most):
            bound = "" if most == math.inf else f" and at most {most}"
            raise ValueError(f"{self.constructor}: `{name}` must be a number above 0{bound}; received {value!r}.")
        self._settle(**{name: float(value)})

    def __post_init__(self) -> None:
        super().__post_init__()
        given = {name: value for name, value in vars(self).items() if value is not None}
        check_sizes(self, **{name: given[name] for name in _OPTIONAL_SIZES if name in given})
        if "epsilon" in vars(self):
            self.check_positive("epsilon")
        changed = next(vars(owner) for owner in type(self).__mro__ if {"rule", "chunked"} & vars(owner).keys())
        if self.parallel and ("chunked" not in changed or type(self).step is not Mixer.step):
            raise ValueError(
                f"{self.constructor}: `parallel=True` needs a `chunked` method beside its `rule`, and no `step` "
                "of its own. Leave `parallel` out."
            )


_OPTIONAL_SIZES = ("kernel", "heads", "head_size", "key_size", "value_size", "rank", "inner_size", "blocks")


@settings
class KeyValueMixer(Mixer):
    """A layer of H heads, each with a memory of K × V. Its convolution is over the queries, keys and values."""

    _: dataclasses.KW_ONLY
    key_size: int | None = None
    value_size: int | None = None

    @property
    def memory_shape(self) -> tuple[int, int, int]:
        """H, K and V. As in GLA and xLSTM, values are as wide as the layer, and keys half as wide."""
        H = vars(self)["heads"]
        return H, self.key_size or math.ceil(self.size / (2 * H)), self.value_size or math.ceil(self.size / H)

    @property
    def channels(self) -> int:
        H, K, V = self.memory_shape
        return H * (2 * K + V)

    def zero_memory(self, zeros: Callable[..., Any]) -> Any:
        return zeros(*self.memory_shape)

    def queries_keys_values(self, qkv: Array, convolve: Stage) -> list[Array]:
        """Each (..., H, width), after the convolution and its silu if there is one."""
        H, K, V = self.memory_shape
        qkv = jax.nn.silu(convolve(qkv)) if self.kernel else qkv
        return [by_head(part, H) for part in parts(qkv, H * K, H * K, H * V)]


def linear(params: Params, suffix: str, x: Array) -> Array:
    """xW + b, for the parameters `w` and `b` with this suffix. There may be no `b`."""
    return plus_bias(dot(x, params[f"w{suffix}"]), params, f"b{suffix}")


def parts(a: Array, *widths: int) -> list[Array]:
    """Blocks of columns."""
    return list(lax.split(a, widths, a.ndim - 1))


def by_head(a: Array, *heads: int) -> Array:
    """(..., heads · width) as (..., heads, width)."""
    return a.reshape(*a.shape[:-1], *heads, a.shape[-1] // math.prod(heads))


def joined(a: Array, axes: int = 2) -> Array:
    """The heads side by side again."""
    return lax.collapse(a, a.ndim - axes)
