"""Layers of Keras's for which time is an axis like any other. Their shapes leave out the batch axis, as Keras's do.

An array with one further axis has no time. In any other, the first is time.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from funcrnn.cell import Layer, Params, PyTree, State, Timeline
from funcrnn.compose.members import Composite, masked
from funcrnn.compose.shapes import one_step
from funcrnn.layers.base import Builtin, Stateless, settings
from funcrnn.layers.sliding import WholeSequence, in_call_order, in_running_order
from funcrnn.retiming import retimed, steps_of, unmarked
from funcrnn.sequence.unroll import unroll
from funcrnn.values import check_choice

Shape = tuple[int | None, ...]


def _unit(x: Array, axis: int) -> Array:
    return x * jax.lax.rsqrt(jnp.maximum(jnp.sum(x * x, axis, keepdims=True), 1e-14))


def _dot(xs: list[Array], first: int, second: int, normalize: int) -> Array:
    a, b = (_unit(x, axis) if normalize else x for x, axis in zip(xs, (first, second), strict=True))
    y = jax.lax.dot_general(a, b, (((first,), (second,)), ((0,), (0,))))
    return y[:, None] if y.ndim == 1 else y


def _reshape(xs: list[Array], *shape: int) -> Array:
    missing = math.prod(xs[0].shape[1:]) // abs(math.prod(shape))
    return xs[0].reshape(xs[0].shape[0], *(missing if size < 0 else size for size in shape))


def _pad(xs: list[Array], before: int, after: int) -> Array:
    return jax.lax.pad(xs[0], jnp.zeros((), xs[0].dtype), [(0, 0, 0), (before, after, 0), (0, 0, 0)])


OPERATIONS: dict[str, Callable[..., Array]] = {
    "reshape": _reshape,
    "repeat": lambda xs, count: jnp.broadcast_to(xs[0][:, None], (xs[0].shape[0], count, xs[0].shape[1])),
    "permute": lambda xs, *axes: xs[0].transpose(0, *axes),
    "pad": _pad,
    "upsample": lambda xs, count: jnp.repeat(xs[0], count, 1),
    "concatenate": jnp.concatenate,
    "softmax": lambda xs, axis: jax.nn.softmax(xs[0], axis),
    "dot": _dot,
}


@settings
class InputShape(Builtin):
    """Checks the shape of a model's input, where later layers depend on it. With `tokens`, it is of integers."""

    shape: Shape
    _: dataclasses.KW_ONLY
    tokens: bool = False

    def over_time(self, timeline: Timeline, params: Params, xs: PyTree, state: State) -> tuple[PyTree, State]:
        shape = (xs.shape[timeline.time_axis], *xs.shape[2:])
        compared = list(zip(self.shape, shape, strict=False))[timeline.for_shapes :]
        if len(shape) != len(self.shape) or any(wanted not in (None, size) for wanted, size in compared):
            raise ValueError(f"The model was built for sequences of shape {self.shape}; received {shape}.")
        return masked(timeline, xs), None

    def paces(self, incoming: PyTree) -> PyTree:
        return incoming


class StepInput(InputShape, Stateless):
    """For a model that takes any number of steps, and so may run one at a time."""

    def step(self, params: Params, x: Array, state: State = None, *, key: Array | None = None) -> tuple[Array, None]:
        return x, None


@settings
class OnTensors(WholeSequence):
    """One of `OPERATIONS`, on inputs of these `shapes`. Padding is read as zeros, and every output step counts."""

    operation: str
    arguments: tuple[int, ...]
    shapes: tuple[Shape, ...]

    arity = 1, None
    takes_marks = True

    def __post_init__(self) -> None:
        check_choice("operation", self.operation, OPERATIONS, self.constructor)

    def __repr__(self) -> str:
        return f"{self.operation}({', '.join(map(str, self.arguments))})"

    def output_shape(self, steps: int) -> tuple[int, ...]:
        """Where a number of steps is free, it is taken to be `steps`."""
        xs = [jax.ShapeDtypeStruct((1, *(size or steps for size in shape)), jnp.float32) for shape in self.shapes]
        return jax.eval_shape(lambda xs: OPERATIONS[self.operation](xs, *self.arguments), xs).shape[1:]

    def over_time(self, timeline: Timeline, params: Params, xs: PyTree, state: State) -> tuple[PyTree, State]:
        inputs = jax.tree.leaves(xs)
        if timeline.for_shapes:
            shape = self.output_shape(math.prod(abs(size) + 1 for size in self.arguments))
            return jnp.zeros((inputs[0].shape[0], 1, *shape[len(shape) > 1 :]), inputs[0].dtype), None
        arrays = []
        for x, shape in zip(inputs, self.shapes, strict=True):
            steps = steps_of(x) or timeline
            if steps.has_time:
                self.check_call(steps, state)
            array = in_running_order(timeline, masked(steps, unmarked(x)))
            arrays.append(array if len(shape) > 1 else array[:, 0])
        y = OPERATIONS[self.operation](arrays, *self.arguments)
        return retimed(in_call_order(timeline, y if y.ndim > 2 else y[:, None]), has_time=y.ndim > 2), None


@settings
class TimeDistributed(Composite, Stateless):
    """Runs a whole model on each step. Unless the step is itself a `sequence`, the model gets it as one of length 1.

    Where it is a whole imported model, `shapes` has that of one step of each input.
    """

    layer: Layer
    _: dataclasses.KW_ONLY
    sequence: bool = True
    shapes: tuple[Shape, ...] = dataclasses.field(default=(), repr=False)

    wrap_members = False

    def init(self, key: Array, xs: PyTree) -> Params:
        return self.layer.init(key, self._inputs(one_step(xs)))

    def map_members(self, change: Callable[[Any], Any]) -> TimeDistributed:
        return dataclasses.replace(self, layer=change(self.layer))

    def draw_noise(self, key: Array, params: Params, x: PyTree, state: State) -> tuple[Any, Params]:
        return self, params

    def step(self, params: Params, x: PyTree, state: State = None, *, key: Array | None = None) -> tuple[Any, None]:
        plain: dict[str, Any] = {"backend": "scan", "backward": "autodiff"}  # which every backend and exporter can read
        return unroll(self.layer, params, self._inputs(x), batched=True, key=key, **plain)[0], None

    def _inputs(self, x: PyTree) -> PyTree:
        return x if self.sequence else jax.tree.map(lambda leaf: leaf[:, None], x)
