"""A first state that is learned."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from funcrnn.cell import Cell, FunctionCell, Layer, Params, PyTree, State
from funcrnn.compose.paths import path_of
from funcrnn.compose.shapes import one_step
from funcrnn.compose.wrappers import StateWrapper, around_states
from funcrnn.display import describe
from funcrnn.layers.function import LayerLike

NAME = "initial_state"


def learned_state(layer: LayerLike) -> Layer:
    """Makes a cell's initial state a parameter, which every sequence starts from and every reset returns to.

    The cell's parameters gain the entry `initial_state`: the state without its batch axis, as one array or a dict of
    them. It starts at the cell's own initial state. In a composite, each cell has one.

    >>> import funcrnn as fr, jax, jax.numpy as jnp
    >>> params = fr.learned_state(fr.lstm(8)).init(jax.random.key(0), jnp.ones((2, 5, 3)))
    >>> jax.tree.map(jnp.shape, params["initial_state"])
    {'c': (8,), 'h': (8,)}
    """
    return around_states(layer, "learned_state", LearnedState)


class LearnedState(StateWrapper):
    def __post_init__(self) -> None:
        super().__post_init__()
        if isinstance(self.layer, FunctionCell):
            raise TypeError(
                "learned_state needs a cell with `init` and `initial_state`; received a bare function. "
                "Subclass `fr.Cell`, or pass the learned state to `unroll` yourself."
            )

    def init(self, key: Array, xs: PyTree) -> Params:
        params = self.layer.init(key, xs)
        if not isinstance(params, Mapping) or NAME in params:
            raise TypeError(f"learned_state adds {NAME!r} to a dict of parameters; received {describe(params)}.")
        leaves = jax.tree.leaves_with_path(self.layer.initial_state(params, one_step(xs)))
        self.warn_if_idle([leaf for _, leaf in leaves])
        learned = {_name(keys): leaf[0] for keys, leaf in leaves if jnp.issubdtype(leaf.dtype, jnp.floating)}
        return {**params, NAME: learned.get("", learned)} if learned else params

    def initial_state(self, params: Params, x: PyTree) -> State:
        def leaf(keys: Any, default: Array) -> Array:
            if not jnp.issubdtype(default.dtype, jnp.floating):
                return default
            if NAME not in params:
                raise ValueError(
                    f"{self!r} needs the parameter {NAME!r}; received {sorted(params)}. Use its own `init`."
                )
            learned = params[NAME][_name(keys)] if keys else params[NAME]
            return jnp.broadcast_to(learned.astype(default.dtype), default.shape)

        return jax.tree.map_with_path(leaf, self.layer.initial_state(_own(params), x))

    def step(self, params: Params, x: PyTree, state: State = None, *, key: Array | None = None) -> tuple[Any, Any]:
        return super().step(_own(params), x, self.initial_state(params, x) if state is None else state, key=key)

    def draw_noise(self, key: Array, params: Params, x: PyTree, state: State) -> tuple[Cell, Params]:
        cell, noisy = super().draw_noise(key, _own(params), x, state)
        return cell, {**params, **noisy}


def _own(params: Params) -> Params:
    return {name: value for name, value in params.items() if name != NAME}


def _name(keys: Any) -> str:
    return path_of(keys).replace("/", ".")
