"""Logits for a cross-entropy, from a model that may end in a sigmoid or a softmax and must not be squashed twice."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from funcrnn.built_in import is_built_in
from funcrnn.cell import Layer, Params, PyTree
from funcrnn.compose.direction import Reverse
from funcrnn.compose.freezing import Frozen
from funcrnn.compose.graph import LayerGraph
from funcrnn.compose.members import NamedMembers
from funcrnn.layers.activation import Activation
from funcrnn.layers.affine import Gate
from funcrnn.layers.dropout import Dropout
from funcrnn.layers.function import Function
from funcrnn.layers.pool import Last, Pool
from funcrnn.sequence.squashed import gives_probabilities
from funcrnn.sequence.unroll import unroll

_SQUASHING: dict[str, Callable[[Any], Array]] = {"sigmoid": jax.nn.sigmoid, "softmax": jax.nn.softmax}
_IDENTITY = Activation("identity")
_PROBE = np.array([[-30, 0.5, 30], [2, -1.5, 0.25]], np.float32)


@dataclasses.dataclass(frozen=True)
class Readout:
    """What to run for a loss, and how to read its result.

    Attributes:
        layer: The model; or, if `removed`, the model without its last function. That keeps the gradient of an example
            which is so wrong that its probability rounds to 0 or 1.
        squashing: "sigmoid" or "softmax" if the loss applies that, and the model gives probabilities. Otherwise None.
    """

    layer: Layer
    squashing: str | None = None
    removed: bool = False

    def for_loss(self, ys: Array) -> Array:
        if self.squashing is None or self.removed:
            return ys
        limits = jnp.finfo(ys.dtype)
        logs = jnp.log(jnp.maximum(ys, limits.tiny))
        return logs if self.squashing == "softmax" else logs - jnp.log(jnp.maximum(1 - ys, limits.epsneg))

    def as_predicted(self, ys: Array) -> Array:
        """What the whole model gives."""
        return _SQUASHING[self.squashing](ys) if self.squashing and self.removed else ys


def readout(model: Layer, squashing: str | None, params: Params, xs: PyTree) -> Readout:
    """`squashing` is the function that the loss applies to its logits, if any. `xs` is a batch of inputs."""
    if squashing is None:
        return Readout(model)
    ending = _ending(model)
    if ending is None:
        is_hidden = not is_built_in(model) and _hides_squashing(model, params, xs)
        return Readout(model, squashing if is_hidden else None)
    if ending.function == squashing and ending.without is not None:
        return Readout(ending.without, squashing, removed=True)
    return Readout(model, squashing)


def _hides_squashing(model: Layer, params: Params, xs: PyTree) -> bool:
    """Whether code of the user's ends in a sigmoid or a softmax."""

    def outputs(params: Params, xs: PyTree) -> PyTree:
        return unroll(model, params, xs, batched=True, backend="scan", backward="autodiff")[0]

    try:
        jaxpr = jax.make_jaxpr(outputs)(params, xs).jaxpr
    except Exception:  # the step reports what is wrong with the model
        return False
    return gives_probabilities(jaxpr)


class _Ending(NamedTuple):
    """The function that makes a layer's outputs probabilities, and the layer without it where there is such a one."""

    function: str
    without: Layer | None


def _ending(layer: Layer) -> _Ending | None:
    if isinstance(layer, Activation | Function):
        function = _squashing_of(layer)
        return None if function is None else _Ending(function, _IDENTITY)
    if isinstance(layer, Gate):
        return _Ending("sigmoid", None)
    if isinstance(layer, NamedMembers):
        return _ending_among_members(layer)
    if isinstance(layer, Reverse | Frozen) or layer.kind == "time_distributed":
        wrapper: Any = layer
        inner = _ending(wrapper.layer)
        if inner is not None and inner.without is not None:
            return inner._replace(without=layer.map_members(lambda _: inner.without))
        return inner
    return None


def _ending_among_members(layer: NamedMembers) -> _Ending | None:
    members, can_remove = dict(layer.members), True
    for name, is_shared in _way_back(layer):
        member = members[name]
        can_remove &= not is_shared
        if isinstance(member, Last | Dropout) or (isinstance(member, Activation) and member == _IDENTITY):
            continue
        if isinstance(member, Pool):
            can_remove = False  # a mean of probabilities is one too, but not that of the mean of the logits
            continue
        found = _ending(member)
        if found is None:
            return None
        if found.without is None or not can_remove:
            return found._replace(without=None)
        return found._replace(
            without=dataclasses.replace(layer, members=tuple((members | {name: found.without}).items()))
        )
    return None


def _way_back(layer: NamedMembers) -> Iterator[tuple[str, bool]]:
    """The members that the output comes through, from the last, each with whether something else reads it too."""
    if not isinstance(layer, LayerGraph):
        yield from zip(reversed(dict(layer.members)), itertools.repeat(False))
        return
    feeds, sources = dict(layer.wiring.feeds), layer.wiring.outputs
    while len(sources) == 1 and sources[0].node in feeds and sources[0].port is None and not sources[0].delay:
        name = sources[0].node
        yield name, sum(read.node == name for read in layer.wiring.reads) > 1
        sources = feeds[name]


def _squashing_of(layer: Activation | Function) -> str | None:
    """ "sigmoid", "softmax", or "other" for any other function that gives probabilities. It is told by its values."""
    if isinstance(layer, Activation) and layer.name in _SQUASHING and layer.clip is None:
        return layer.name
    try:
        ys = np.asarray(layer.step({}, jnp.asarray(_PROBE))[0], np.float32)
    except Exception:  # it may need other inputs than these, and then it is no plain activation
        return None
    for name, function in _SQUASHING.items():
        if ys.shape == _PROBE.shape and np.allclose(ys, function(_PROBE), rtol=1e-5, atol=1e-12):
            return name
    return "other" if ys.size and 0 <= ys.min() < 0.5 < ys.max() <= 1 else None
