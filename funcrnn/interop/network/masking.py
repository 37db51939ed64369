"""Keras's masks, as values that flow through a graph: 1 at a step that counts and 0 elsewhere, with one feature.

They cannot be funcrnn's own masks, since Keras goes on computing at masked steps and some layers read the results.
"""

from __future__ import annotations

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from funcrnn.cell import Cell, Params, PyTree, State
from funcrnn.compose.wrappers import CellWrapper
from funcrnn.interop.network.go_backwards import output_in
from funcrnn.layers.base import Stateless, settings


@settings
class NotEqual(Stateless):
    """The mask of the steps whose token, or any of whose features, is not `value`."""

    value: float

    def step(self, params: Params, x: Array, state: State = None, *, key: Array | None = None) -> tuple[Array, None]:
        if jnp.issubdtype(x.dtype, jnp.integer):
            return (x != int(self.value))[..., None].astype(jnp.float32), None
        return (x != self.value).any(-1, keepdims=True).astype(jnp.float32), None


@settings
class Fill(Stateless):
    """From (x, mask): x, with `value` at the masked steps."""

    value: float

    arity = 2, 2

    def step(self, params: Params, x: PyTree, state: State = None, *, key: Array | None = None) -> tuple[Array, None]:
        return jnp.where(x[1] > 0, x[0], self.value), None


@settings
class Masked(CellWrapper):
    """A cell on (x, mask). A masked step holds the state, and repeats the last output or gives `zeros`."""

    _: dataclasses.KW_ONLY
    zeros: bool = False

    outputs_state = False  # pyright: ignore[reportAssignmentType, reportIncompatibleMethodOverride]

    def init(self, key: Array, xs: PyTree) -> Params:
        return self.layer.init(key, xs[0])

    def initial_state(self, params: Params, x: PyTree) -> State:
        return self.layer.initial_state(params, x[0])

    def check_values(self, xs: PyTree, mask: Any) -> None:
        pass

    def step(self, params: Params, x: PyTree, state: State = None, *, key: Array | None = None) -> tuple[Any, Any]:
        state = self.initial_state(params, x) if state is None else state
        (y, new), counts = super().step(params, x[0], state, key=key), x[1] > 0
        old = jax.tree.structure(new).unflatten(jax.tree.leaves(state))
        held = jax.tree.map(lambda new, old: jnp.where(counts, new, old), new, old)
        return jnp.where(counts, y, 0) if self.zeros else output_in(self.layer, held).astype(y.dtype), held

    def draw_noise(self, key: Array, params: Params, x: PyTree, state: State) -> tuple[Cell, Params]:
        return super().draw_noise(key, params, x[0], state)
