"""A layer as a module of Equinox."""

from __future__ import annotations

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp

from funcrnn.cell import Layer, Params, PyTree, State
from funcrnn.compose.freezing import trainable
from funcrnn.interop.jax_libraries.noise import draws_noise
from funcrnn.sequence.unroll import unroll


class _Bits(eqx.Module):
    """A frozen array, as unsigned integers with the same bits.

    Equinox trains every floating-point leaf, and a gradient of zero would not stop weight decay. An integer leaf gets
    no gradient and no update, and is still saved and restored, which a static field would not be.
    """

    # Some optimisers fail on an integer leaf, and their error shows only its path. So the name gives the fix.
    filter_with_is_inexact_array: Any
    dtype: Any = eqx.field(static=True)

    def __init__(self, array: jax.Array) -> None:
        self.filter_with_is_inexact_array = array[..., None].view(f"uint{8 * min(array.dtype.itemsize, 4)}")
        self.dtype = array.dtype

    def array(self) -> Any:
        """A filter may have put None or a flag in the place of the bits, and that is passed on."""
        bits = self.filter_with_is_inexact_array
        return bits.view(self.dtype)[..., 0] if eqx.is_array(bits) else bits


class EquinoxLayer(eqx.Module):
    """`fr.interop.as_equinox` describes it."""

    trained: Params  # None in place of each frozen array
    frozen: Params  # and the reverse, with each as `_Bits`
    inference: bool  # the name that `eqx.nn.inference_mode` sets
    layer: Layer = eqx.field(static=True)
    needs_key: bool = eqx.field(static=True)

    def __init__(self, layer: Layer, xs: PyTree, params: Params) -> None:
        self.trained, frozen = eqx.partition(jax.tree.map(jnp.asarray, params), trainable(layer, params))
        self.frozen = jax.tree.map(_Bits, frozen) if jax.tree.leaves(frozen) else None
        self.inference = False
        self.layer = layer
        self.needs_key = draws_noise(layer, params, xs)

    @property
    def params(self) -> Params:
        """All the arrays, for `fr.save_model` and the exporters. In a module of gradients, the frozen ones are None."""
        if self.frozen is None:
            return self.trained
        frozen = jax.tree.map(_Bits.array, self.frozen, is_leaf=lambda node: isinstance(node, _Bits))
        return eqx.combine(self.trained, frozen)

    def __call__(self, xs: PyTree, state: State = None, *, key: jax.Array | None = None, **options: Any) -> Any:
        if not self.needs_key or self.inference:
            key = None
        elif key is None:
            raise ValueError(
                "This model has dropout or other noise, so in training it needs a key, and it received none. "
                "Call it with `key=`, or turn the noise off with `eqx.nn.inference_mode(model)`."
            )
        return unroll(self.layer, self.params, xs, state, key=key, **options)
