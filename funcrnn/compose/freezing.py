"""Parameters that training leaves alone.

A built-in layer keeps its rules in the setting `frozen`, so a frozen layer has the same type, paths and speed.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

import jax

from funcrnn.built_in import members
from funcrnn.cell import Cell, Layer, Params, PyTree, State, Timeline, call_step
from funcrnn.compose.direction import Bidirectional
from funcrnn.compose.learned_state import NAME, LearnedState
from funcrnn.compose.members import NamedMembers, Wrapper
from funcrnn.compose.paths import by_path, matches, unknown_path
from funcrnn.display import describe
from funcrnn.layers.base import Builtin
from funcrnn.layers.function import LayerLike, as_layer


def freeze(layer: LayerLike, pattern: str = "*", *, frozen: bool = True) -> Any:
    """The same layer, with parameters that `fit` leaves as they are, under weight decay too.

    Its outputs, paths and gradients do not change, and `save_model` keeps what is frozen. Where two calls disagree,
    the later one holds, and one on a whole model overrules those on its members.

    Args:
        layer: A layer or a whole model.
        pattern: The parameters, as in `find_params`, by their paths inside `layer`. By default, all of them.
        frozen: False unfreezes them, also in a model from Keras. Statistics, such as a batch norm's, never train.

    >>> import funcrnn as fr, jax, jax.numpy as jnp
    >>> model = fr.stack(fr.freeze(fr.affine(8)), head=fr.affine(1))
    >>> params = model.init(jax.random.key(0), jnp.ones((5, 3)))
    >>> fr.trainable(model, params)
    {'affine_0': {'b': False, 'w': False}, 'head': {'b': True, 'w': True}}
    >>> fr.trainable(fr.freeze(model, "b", frozen=False), params)["affine_0"]
    {'b': True, 'w': False}
    """
    layer = as_layer(layer, "freeze")
    if not isinstance(pattern, str) or pattern[:1] in ("", "!"):
        raise TypeError(
            f"freeze takes a layer, and then one pattern of paths, such as 'lstm_*'; received {describe(pattern)} as "
            "the pattern. To unfreeze, pass `frozen=False`."
        )
    if pattern == "*":
        layer = _without_rules(layer)
        if not frozen and not _has_rules(layer):
            return layer
    if not isinstance(layer, Builtin):
        layer = (FrozenCell if isinstance(layer, Cell) else Frozen)(layer)
    return dataclasses.replace(layer, frozen=(*layer.frozen, pattern if frozen else f"!{pattern}"))


def trainable(layer: LayerLike, params: Params) -> PyTree:
    """A tree like `params`, with True for each array that trains and False for each that is frozen.

    `fit` follows it. In a loop of your own, `optax.selective_transform` takes its negation as `freeze_mask`.

    >>> import funcrnn as fr, jax, jax.numpy as jnp
    >>> cell = fr.freeze(fr.elman(8), "u")
    >>> fr.trainable(cell, cell.init(jax.random.key(0), jnp.ones((5, 3))))
    {'b': True, 'u': False, 'w': True}
    """
    paths = list(by_path(params))
    frozen, never_trained = _frozen_paths(as_layer(layer, "trainable"), paths)
    return jax.tree.structure(params).unflatten(path not in frozen and path not in never_trained for path in paths)


class Frozen(Wrapper):
    """Holds the rules of a layer of the user's, which has no setting for them."""

    made_by = "freeze"

    @property
    def takes_marks(self) -> bool:  # pyright: ignore[reportIncompatibleVariableOverride]
        return not isinstance(self, Cell)

    def over_time(self, timeline: Timeline, params: Params, xs: PyTree, state: State) -> tuple[PyTree, State]:
        return timeline.member(None, self.layer, params, xs, state, marks=True)


class FrozenCell(Frozen, Cell):
    wrap_members = True

    @property
    def outputs_state(self) -> bool:
        return self.layer.outputs_state

    def step(self, params: Params, x: PyTree, state: State = None, *, key: Any = None) -> tuple[Any, Any]:
        return call_step(self.layer, params, x, state, key)

    def draw_noise(self, key: Any, params: Params, x: PyTree, state: State) -> tuple[Cell, Params]:
        return self.layer.draw_noise(key, params, x, state)


def _frozen_paths(layer: Layer, paths: list[str]) -> tuple[set[str], set[str]]:
    """Of a layer's `paths`, those that its rules freeze, and those that never train."""
    frozen: set[str] = set()
    never_trained = {path for path in paths if isinstance(layer, Builtin) and path in layer.never_trained}
    for prefix, member, own in _members_with_paths(layer, paths):
        inner_frozen, inner_never_trained = _frozen_paths(member, own)
        frozen |= {prefix + path for path in inner_frozen}
        never_trained |= {prefix + path for path in inner_never_trained}
    for rule in _rules(layer):
        pattern = rule.removeprefix("!")
        found = {path for path in paths if matches(path, pattern)}
        if paths and not found:
            raise unknown_path(pattern, dict.fromkeys(paths))
        frozen = frozen | found if rule == pattern else frozen - found
    return frozen, never_trained


def _members_with_paths(layer: Layer, paths: list[str]) -> Iterator[tuple[str, Layer, list[str]]]:
    """Each member, with the start of its paths and the rest of each."""
    if isinstance(layer, LearnedState):
        yield "", layer.layer, [path for path in paths if path.split("/")[0] != NAME]
        return
    for prefix, member in _prefixes(layer, paths):
        yield prefix, member, [path.removeprefix(prefix) for path in paths if path.startswith(prefix)]


def _prefixes(layer: Layer, paths: list[str]) -> list[tuple[str, Layer]]:
    if isinstance(layer, NamedMembers):
        return [(f"{name}/", member) for name, member in layer.members]
    if isinstance(layer, Bidirectional):
        return [("forward/", layer.forward_layer), ("backward/", layer.backward_layer)]
    if type(layer).__module__.startswith("funcrnn."):  # any other composite of ours has its one member's parameters
        return [("", member) for member in members(layer)]
    return _prefixes_by_attribute(layer, paths)


def _prefixes_by_attribute(layer: Layer, paths: list[str]) -> list[tuple[str, Layer]]:
    """A composite of the user's tells us nothing, unless it keeps a member's parameters under the member's name."""
    attributes: Mapping[str, Any] = getattr(layer, "__dict__", {})
    names = {path.split("/")[0] for path in paths}
    found = [(f"{name}/", value) for name, value in attributes.items() if isinstance(value, Layer) and name in names]
    for member in _layers_inside(layer):
        if _has_rules(member) and not any(member is known for _, known in found):
            raise ValueError(
                f"{type(layer).__name__} holds a frozen layer, {member!r}, and it cannot be told which parameters are "
                "that layer's. Keep them under the name of the attribute that holds it; or unfreeze it, and freeze "
                "the outer layer by path, as in `fr.freeze(model, 'encoder')`."
            )
    return found


def _rules(layer: Layer) -> tuple[str, ...]:
    return layer.frozen if isinstance(layer, Builtin) else ()


def _has_rules(layer: Layer) -> bool:
    return bool(_rules(layer)) or any(map(_has_rules, _layers_inside(layer)))


def _layers_inside(layer: Layer) -> list[Layer]:
    """Whether or not its `map_members` tells of them."""
    attributes = jax.tree.leaves(list(getattr(layer, "__dict__", {}).values()))
    return members(layer) or [value for value in attributes if isinstance(value, Layer)]


def _without_rules(layer: Layer) -> Layer:
    if isinstance(layer, Frozen):
        return _without_rules(layer.layer)
    if not _has_rules(layer):
        return layer
    layer = layer.map_members(_without_rules)
    return dataclasses.replace(layer, frozen=()) if isinstance(layer, Builtin) else layer
