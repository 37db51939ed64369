"""A layer as a module of Equinox."""

from __future__ import annotations

from typing import Any

import equinox as eqx
import jax

from funcrnn.cell import Layer, Params, PyTree, State
from funcrnn.compose.freezing import trainable
from funcrnn.interop.jax_libraries.noise import draws_noise
from funcrnn.sequence.unroll import unroll


class EquinoxLayer(eqx.Module):
    """`fr.interop.as_equinox` describes it."""

    params: Params
    inference: bool  # the name that `eqx.nn.inference_mode` sets
    layer: Layer = eqx.field(static=True)
    needs_key: bool = eqx.field(static=True)

    def __init__(self, layer: Layer, xs: PyTree, params: Params) -> None:
        self.params = jax.tree.map(jax.numpy.asarray, params)
        self.inference = False
        self.layer = layer
        self.needs_key = draws_noise(layer, params, xs)

    def __call__(self, xs: PyTree, state: State = None, *, key: jax.Array | None = None, **options: Any) -> Any:
        if not self.needs_key or self.inference:
            key = None
        elif key is None:
            raise ValueError(
                "This model has dropout or other noise, so in training it needs a key, and it received none. "
                "Call it with `key=`, or turn the noise off with `eqx.nn.inference_mode(model)`."
            )
        params = jax.tree.map(_with_gradient_if, self.params, trainable(self.layer, self.params))
        return unroll(self.layer, params, xs, state, key=key, **options)


def _with_gradient_if(array: jax.Array, is_trained: bool) -> jax.Array:
    return array if is_trained else jax.lax.stop_gradient(array)
