"""How a member of a composite changes the steps: it shortens time, removes it, or masks some of it.

Such a layer returns `retimed(ys, mask)` from `over_time`. That marks each array with the steps that it is on.
`Timeline.member` runs a layer on the steps of its inputs and marks its outputs alike, so the new mask reaches every
later member, in any composite. `unroll` takes the marks off.

A mark may also say what `last` takes from the sequence, its *final*, where that is not the last valid step. A
bidirectional layer's has each direction's own last step. A layer that treats each step alike passes it on:
final(f(xs)) = f(final(xs)). A recurrent layer does not, since its own last step has read everything.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.core
import jax.numpy as jnp
from jax import Array

from funcrnn.cell import PyTree, State, Timeline
from funcrnn.display import describe
from funcrnn.values import by_row, is_array, over_features

Final = Callable[[bool], PyTree]
"""Computes a final from the `through_layers` of the `last` that asks. None stands for the last valid step."""


@dataclasses.dataclass(frozen=True, eq=False)
class Steps:
    """What replaces the call's own `mask` and `resets`. Without time, arrays keep a time axis of length one."""

    mask: Array | None = None
    resets: Array | None = None
    has_time: bool = True


@dataclasses.dataclass(frozen=True, eq=False)
class Marked:
    """A sequence, with what later members need to know of it.

    Attributes:
        steps: None for the steps of the composite around it.
        final: computes what `last` takes, where that is not the last valid step.
    """

    values: Array
    steps: Steps | None = None
    final: Final | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        return self.values.shape

    @property
    def dtype(self) -> Any:
        return self.values.dtype


class Pace(NamedTuple):
    """A sequence whose step k is complete once the model has read its input number `delay + k * stride`, from 0.

    `Layer.paces` gives each sequence a frozenset of these: one for each branch that has gone into it, and none if it
    has no time.
    """

    delay: int = 0
    stride: int = 1

    def then(self, other: Pace) -> Pace:
        return Pace(self.delay + other.delay * self.stride, self.stride * other.stride)

    def count(self, length: Any) -> Any:
        """The steps that come from `length` inputs, for a number or an array of them."""
        return at_least_zero((length - self.delay + self.stride - 1) // self.stride)


EVERY_STEP = frozenset({Pace()})


def joined_paces(incoming: PyTree) -> frozenset[Pace]:
    return frozenset().union(*jax.tree.leaves(incoming))


def at_least_zero(number: Any) -> Any:
    return number.clip(0) if is_array(number) else jax.core.max_dim(number, 0)


def retimed(ys: PyTree, mask: Array | None = None, *, resets: Array | None = None, has_time: bool = True) -> PyTree:
    """Outputs on steps of their own. `ys` is laid out like the inputs, and is zero where `mask` is false."""
    return on_steps(ys, Steps(mask, resets, has_time))


def on_steps(ys: PyTree, steps: Steps | None) -> PyTree:
    """Marks those of `ys` that are on no steps of their own."""

    def mark(y: Any) -> Marked:
        return Marked(y.values, y.steps or steps, y.final) if isinstance(y, Marked) else Marked(y, steps)

    return ys if steps is None else jax.tree.map(mark, ys)


def with_final(ys: PyTree, final: Final) -> PyTree:
    """Marks `ys` with their final, which is computed only if a `last` asks for it."""
    leaves, structure = jax.tree.flatten(ys)
    final = functools.cache(final)  # or each residual connection would double the work

    def of_leaf(position: int) -> Final:
        return lambda through_layers: jax.tree.leaves(final(through_layers))[position]

    return structure.unflatten(Marked(_values(y), steps_of(y), of_leaf(k)) for k, y in enumerate(leaves))


def with_final_passed_on(ys: PyTree, final: Callable[[], PyTree]) -> PyTree:
    """Marks `ys` with a final that has come through a layer. Without `through_layers`, they keep what they had."""

    def mark(y: Any, passed: Any) -> Marked:
        own = y.final if has_final(y) else lambda _: None
        return Marked(passed.values, passed.steps, lambda through: passed.final(True) if through else own(False))

    return jax.tree.map(mark, ys, with_final(ys, lambda _: final()))


def has_final(ys: PyTree) -> bool:
    return any(isinstance(y, Marked) and y.final is not None for y in jax.tree.leaves(ys))


def finals_on(plain: PyTree, marked: PyTree) -> PyTree:
    """`plain`, with the finals that `marked` has in the same places, as they enter a layer."""

    def mark(x: Any, source: Any) -> Any:
        return with_final_passed_on(x, lambda: source.final(True)) if has_final(source) else x

    return jax.tree.map(mark, plain, marked) if has_final(marked) else plain


def without_final(ys: PyTree) -> PyTree:
    """`ys` as plain arrays, but for those on steps of their own."""
    return _map_marked(lambda y: y.values if y.steps is None else Marked(y.values, y.steps), ys)


def unmarked(ys: PyTree) -> PyTree:
    return _map_marked(_values, ys)


def steps_of(y: Any) -> Steps | None:
    return y.steps if isinstance(y, Marked) else None


def on_common_steps(timeline: Timeline, xs: PyTree) -> tuple[PyTree, Steps | None]:
    """Plain arrays on one set of steps, and those steps if they are not the timeline's.

    A step counts if it counts in every input. An input without time is repeated at every step of the others.
    """
    found = list(dict.fromkeys(map(steps_of, jax.tree.leaves(xs))))
    if len(found) <= 1:
        return unmarked(xs), next(iter(found), None)
    own, axis = Steps(timeline.mask, timeline.resets, timeline.has_time), timeline.time_axis
    timed = [x for x in jax.tree.leaves(xs) if (steps_of(x) or own).has_time]
    if not timed:
        return unmarked(xs), Steps(has_time=False)
    if len({x.shape[axis] for x in timed}) > 1:
        raise ValueError(
            f"Sequences that meet must have the same number of steps; received {describe(xs)}. "
            "Shorten them alike, or remove time from each with `fr.pool()` or `fr.last()`."
        )
    xs = jax.tree.map(lambda x: _spread(_values(x), timed[0].shape[:2]), xs)
    found = list(dict.fromkeys(map(steps_of, timed)))
    if len(found) == 1:
        return xs, found[0]
    masks, resets = zip(*(((steps or own).mask, (steps or own).resets) for steps in found), strict=True)
    return xs, Steps(_combined(jnp.logical_and, masks), _combined(jnp.logical_or, resets))


def final_step(timeline: Timeline, ys: PyTree, *, flip: bool = False, through_layers: bool = True) -> PyTree:
    """Each row's final, or else its last valid step in running order, as a sequence of length one.

    It is zero for a row with no valid step.
    """
    axis, reverse = timeline.time_axis, timeline.reverse != flip

    def final(y: Any) -> Array:
        if has_final(y) and (own := y.final(through_layers)) is not None:
            return own
        values, mask, length = _values(y), (steps_of(y) or timeline).mask, y.shape[axis]
        if isinstance(length, int) and not length:
            return jnp.zeros((*y.shape[:axis], 1, *y.shape[axis + 1 :]), y.dtype)
        if mask is None:
            return jax.lax.index_in_dim(values, 0 if reverse else length - 1, axis)
        times = jnp.argmax(mask if reverse else jnp.flip(mask, axis), axis, keepdims=True)
        taken = jnp.take_along_axis(values, over_features(times if reverse else length - 1 - times, values), axis)
        return by_row(mask.any(axis, keepdims=True), taken, jnp.zeros((), y.dtype))

    return jax.tree.map(final, ys)


def has_valid_step(timeline: Timeline, y: Any) -> Array:
    """For each row of a sequence, as a mask of length one."""
    mask = (steps_of(y) or timeline).mask
    return (jnp.ones(y.shape[:2], bool) if mask is None else mask).any(timeline.time_axis, keepdims=True)


class LastState(NamedTuple):
    """The output of `last` so far. A row that has no valid step in the next chunk gives it again."""

    output: PyTree


jax.export.register_namedtuple_serialization(LastState, serialized_name="funcrnn.LastState")


def without_last_states(state: State) -> State:
    """A model's state, for a caller that keeps no earlier output, such as an exported or compiled model."""
    if not isinstance(state, dict):
        return None if isinstance(state, LastState) else state
    parts = {name: without_last_states(part) for name, part in state.items()}
    return {name: part for name, part in parts.items() if part is not None} or None


def _values(y: Any) -> Any:
    return y.values if isinstance(y, Marked) else y


def _map_marked(change: Callable[[Marked], Any], ys: PyTree) -> PyTree:
    if not any(isinstance(y, Marked) for y in jax.tree.leaves(ys)):
        return ys
    return jax.tree.map(lambda y: change(y) if isinstance(y, Marked) else y, ys)


def _spread(x: Array, leading: tuple[int, ...]) -> Array:
    return jnp.broadcast_to(x, (*leading, *x.shape[2:]))


def _combined(operation: Callable[[Array, Array], Array], flags: tuple[Array | None, ...]) -> Array | None:
    given = [each for each in flags if each is not None]
    return functools.reduce(operation, given) if given else None
