"""Zoneout."""

from __future__ import annotations

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from funcrnn.cell import Layer, Params, PyTree, State
from funcrnn.compose.wrappers import StateWrapper, around_states
from funcrnn.display import describe
from funcrnn.layers.base import settings
from funcrnn.layers.checks import check_rate
from funcrnn.layers.dropout import happens
from funcrnn.layers.function import LayerLike


def zoneout(layer: LayerLike, rate: float | tuple[float, ...]) -> Layer:
    """Zoneout (Krueger et al., 2016, arXiv:1606.01305): each element of the state keeps its old value with this rate.

    The mask is fresh at each step, and nothing is rescaled. It is on only with a key. `rate` is one number, or one for
    each leaf of the state, as (0.05, 0.5) for an LSTM's h and c. Where a cell's output is its state's first leaf, it is
    zoned out with it; a cell of your own says so with `outputs_state = True`. Names, parameters and state are those of
    `layer`; in a composite, each cell has its masks.

    >>> import funcrnn as fr, jax, jax.numpy as jnp
    >>> cell, xs = fr.zoneout(fr.lstm(8), (0.05, 0.5)), jnp.ones((2, 5, 3))
    >>> fr.unroll(cell, cell.init(jax.random.key(0), xs), xs, key=jax.random.key(1))[0].shape
    (2, 5, 8)
    """
    rate = tuple(rate) if isinstance(rate, tuple | list) else rate
    return around_states(layer, "zoneout", lambda cell, **options: Zoneout(cell, rate, cell.outputs_state, **options))


@settings
class Zoneout(StateWrapper):
    rate: float | tuple[float, ...]
    zones_output: bool = dataclasses.field(repr=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        for rate in self.rate if isinstance(self.rate, tuple) else (self.rate,):
            check_rate(self, rate)

    def step(self, params: Params, x: PyTree, state: State = None, *, key: Array | None = None) -> tuple[Any, Any]:
        state = self.initial_state(params, x) if state is None else state
        y, new_state = super().step(params, x, state, key=key)
        if key is None:
            return y, new_state
        self.warn_if_idle(new_state)
        leaves, structure = jax.tree.flatten(new_state)
        for position, (old, rate) in enumerate(zip(jax.tree.leaves(state), self._rates(state), strict=True)):
            new = leaves[position]
            if rate and jnp.issubdtype(new.dtype, jnp.floating):
                stays = happens(jax.random.fold_in(key, position), rate, new.shape)
                leaves[position] = jnp.where(stays, old.astype(new.dtype), new)
        return leaves[0].astype(y.dtype) if self.zones_output else y, structure.unflatten(leaves)

    def _rates(self, state: State) -> tuple[float, ...]:
        count = len(jax.tree.leaves(state))
        if isinstance(self.rate, tuple) and len(self.rate) != count:
            raise ValueError(
                f"zoneout takes one rate, or one for each leaf of {describe(state)}; received {self.rate}."
            )
        return self.rate if isinstance(self.rate, tuple) else (self.rate,) * count
