"""A layer as a module of Flax NNX."""

from __future__ import annotations

from typing import Any

import jax
from flax import nnx

from funcrnn.cell import Layer, Params, PyTree, State
from funcrnn.compose.freezing import trainable
from funcrnn.interop.jax_libraries.noise import draws_noise
from funcrnn.sequence.unroll import unroll


class FrozenParam(nnx.Variable):
    """It is no `nnx.Param`, so gradients and optimisers pass over it, and checkpoints keep it."""


class NNXLayer(nnx.Module):
    """`fr.interop.as_nnx` describes it."""

    def __init__(self, layer: Layer, xs: PyTree, rngs: nnx.Rngs, params: Params) -> None:
        params = layer.init(rngs.params(), xs) if params is None else params
        self.layer = layer
        self.variables = nnx.data(jax.tree.map(_variable, params, trainable(layer, params)))
        self.deterministic = False  # the name that `train` and `eval` set
        self.rngs = nnx.data(_stream(rngs) if draws_noise(layer, params, xs) else None)

    @property
    def params(self) -> Params:
        """The arrays as they are now, for `fr.save_model` and the exporters."""
        return jax.tree.map(lambda variable: variable[...], self.variables, is_leaf=_is_variable)

    def __call__(self, xs: PyTree, state: State = None, *, key: jax.Array | None = None, **options: Any) -> Any:
        if self.deterministic:
            key = None
        elif key is None and self.rngs is not None:
            key = self.rngs()
        return unroll(self.layer, self.params, xs, state, key=key, **options)

    def set_view(self, deterministic: bool | None = None) -> None:
        """For `nnx.view`."""
        if deterministic is not None:
            self.deterministic = deterministic


def _variable(array: Any, is_trained: bool) -> nnx.Variable:
    return (nnx.Param if is_trained else FrozenParam)(jax.numpy.asarray(array))


def _is_variable(node: Any) -> bool:
    return isinstance(node, nnx.Variable)


def _stream(rngs: nnx.Rngs) -> nnx.RngStream:
    """Keys of the module's own, so that it shares no counter with another."""
    source = rngs["dropout"] if "dropout" in rngs or "default" in rngs else rngs["params"]
    return nnx.RngStream(source(), tag="dropout")
