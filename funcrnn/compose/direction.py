"""Layers that run backwards in time, or both ways."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import Array

from funcrnn.cell import Layer, Params, PyTree, State, Timeline, is_function, member_key
from funcrnn.compose.members import Composite, Wrapper, blaming, entries, masked, present
from funcrnn.display import describe
from funcrnn.layers.base import settings, shown
from funcrnn.layers.function import LayerLike, as_layer
from funcrnn.retiming import final_step, joined_paces, on_common_steps, on_steps, with_final
from funcrnn.values import check_choice, over_features

Merge = str | Callable[[Any, Any], Any]

_MERGES: dict[str, Callable[[Array, Array], Array]] = {
    "concat": lambda a, b: jnp.concatenate([a, b], -1),
    "sum": jnp.add,
    "mean": lambda a, b: (a + b) / 2,
    "product": jnp.multiply,
}


def bidirectional(forward: LayerLike, backward: LayerLike | None = None, *, merge: Merge = "concat") -> Bidirectional:
    """Runs one layer from the first step and another from the last, and merges their outputs at each step.

    Parameters and states are dicts of `forward` and `backward`, each initialised on its own. With `lengths` or a
    `mask`, each row's backward run starts at its own last valid step.

    Args:
        forward: Any layer.
        backward: By default, a layer with the same settings.
        merge: "concat" (on the last axis), "sum", "mean", "product", or a function of the two output sequences that
            treats every step alike.

    >>> import funcrnn as fr, jax, jax.numpy as jnp
    >>> layer, xs = fr.bidirectional(fr.gru(8)), jnp.ones((2, 5, 3))
    >>> ys, state = fr.unroll(layer, layer.init(jax.random.key(0), xs), xs, lengths=jnp.array([5, 2]))
    >>> ys.shape, state["backward"].shape
    ((2, 5, 16), (2, 8))
    """
    layers = (as_layer(layer, "bidirectional") for layer in (forward, forward if backward is None else backward))
    return Bidirectional(*layers, merge=merge)


@settings
class Bidirectional(Composite):
    forward_layer: Layer
    backward_layer: Layer
    _: dataclasses.KW_ONLY
    merge: Merge = "concat"

    def __post_init__(self) -> None:
        if not is_function(self.merge):
            check_choice("merge", self.merge, _MERGES, self.constructor)

    def __repr__(self) -> str:
        backward = "" if self.backward_layer == self.forward_layer else f", {self.backward_layer!r}"
        merge = "" if self.merge == "concat" else f", merge={shown(self.merge)}"
        return f"bidirectional({self.forward_layer!r}{backward}{merge})"

    @property
    def stepwise(self) -> bool:
        return self.forward_layer.stepwise and self.backward_layer.stepwise

    @property
    def _layers(self) -> dict[str, Any]:
        return {"forward": self.forward_layer, "backward": self.backward_layer}

    def init(self, key: Array, xs: PyTree) -> Params:
        return present({name: layer.init(member_key(key, name), xs) for name, layer in self._layers.items()})

    def initial_state(self, params: Params, x: PyTree) -> State:
        own = entries(self, self._layers, params, None)
        return present({name: layer.initial_state(own[name][0], x) for name, layer in self._layers.items()}) or None

    def over_time(self, timeline: Timeline, params: Params, xs: PyTree, state: State) -> tuple[PyTree, State]:
        ys, states = {}, {}
        for name, (own, own_state) in entries(self, self._layers, params, state).items():
            with blaming(f"the {name} layer of a bidirectional"):
                layer, flip = self._layers[name], name == "backward"
                ys[name], states[name] = timeline.member(name, layer, own, xs, own_state, flip=flip, marks=True)

        def final(through_layers: bool) -> PyTree:
            forward = final_step(timeline, ys["forward"], through_layers=through_layers)
            backward = final_step(timeline, ys["backward"], flip=True, through_layers=through_layers)
            return self._merged(forward, backward)

        both, steps = on_common_steps(timeline, (ys["forward"], ys["backward"]))
        if isinstance(self.merge, str):
            merged = self._merged(*both)
        else:
            merged = timeline.member(None, _Merging(self.merge), {}, on_steps(both, steps), None)[0]
        return with_final(on_steps(merged, steps), final), present(states) or None

    def paces(self, incoming: PyTree) -> PyTree:
        return joined_paces([layer.paces(incoming) for layer in self._layers.values()])

    def check_values(self, xs: PyTree, mask: Any) -> None:
        for layer in self._layers.values():
            layer.check_values(xs, mask)

    def map_members(self, change: Callable[[Any], Any]) -> Self:
        forward, backward = change(self.forward_layer), change(self.backward_layer)
        return dataclasses.replace(self, forward_layer=forward, backward_layer=backward)

    def _merged(self, forward: PyTree, backward: PyTree) -> PyTree:
        if not isinstance(self.merge, str):
            return self.merge(forward, backward)
        compared = slice(-1 if self.merge == "concat" else None)
        shapes = [jax.tree.map(lambda y: y.shape[compared], ys) for ys in (forward, backward)]
        if shapes[0] != shapes[1]:
            raise ValueError(
                f"merge={self.merge!r} needs outputs that match; the directions gave {describe(forward)} and "
                f"{describe(backward)}. Give them one size, or pass a function as `merge`."
            )
        return jax.tree.map(_MERGES[self.merge], forward, backward)


@dataclasses.dataclass(frozen=True)
class _Merging(Layer):
    """A user's function of both directions, which padding must not reach."""

    merge: Callable[[Any, Any], Any]

    def over_time(self, timeline: Timeline, params: Params, xs: PyTree, state: State) -> tuple[PyTree, State]:
        return masked(timeline, self.merge(*timeline.without_padding(xs))), None


@settings
class Reverse(Wrapper):
    """Runs a layer against the direction of the layers around it. Its parameters and state are the layer's own.

    Outputs stay in input order. With `running_order` they come in the order that they were computed, as from Keras's
    `go_backwards`; masked steps then keep their places.

    >>> import funcrnn as fr, jax.numpy as jnp
    >>> layer = fr.reverse(lambda params, x, h: (h + x, h + x))
    >>> fr.unroll(layer, {}, jnp.array([[1.0], [2.0], [4.0]]), jnp.zeros(1))[0][:, 0].tolist()
    [7.0, 6.0, 4.0]
    """

    _: dataclasses.KW_ONLY
    running_order: bool = False

    @property
    def stepwise(self) -> bool:
        return self.layer.stepwise

    def over_time(self, timeline: Timeline, params: Params, xs: PyTree, state: State) -> tuple[PyTree, State]:
        if self.running_order and timeline.resets is not None:
            raise ValueError("running_order=True would move outputs across `resets`. Leave one of the two out.")
        ys, state = timeline.member(None, self.layer, params, xs, state, flip=True, marks=True)
        ordered = jax.tree.map(lambda y: _flipped(timeline, y), ys) if self.running_order else ys
        return with_final(ordered, lambda through: final_step(timeline, ys, flip=True, through_layers=through)), state


def _flipped(timeline: Timeline, y: Any) -> Any:
    """Each row's valid steps in the opposite order."""
    y, steps = on_common_steps(timeline, y)
    mask, axis = (steps or timeline).mask, timeline.time_axis
    if mask is None:
        return on_steps(jnp.flip(y, axis), steps)
    valid_first = jnp.argsort(~mask, axis, stable=True)
    valid_after = mask.sum(axis, keepdims=True) - jnp.cumsum(mask, axis)
    source = jnp.take_along_axis(valid_first, valid_after, axis, mode="clip")
    return on_steps(masked(steps or timeline, jnp.take_along_axis(y, over_features(source, y), axis)), steps)
