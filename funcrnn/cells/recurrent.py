"""What the built-in recurrent cells share: their settings, their `w`, `u` and `b`, and the checks on a step."""

from __future__ import annotations

import dataclasses
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import Array

from funcrnn.cell import Cell, Params, PyTree, State
from funcrnn.layers.base import settings
from funcrnn.layers.checks import check_params, check_sizes, check_width, describe, features
from funcrnn.layers.initializers import Initializer, Parametric, glorot, orthogonal, zeros
from funcrnn.layers.products import DroppedRows, output_type, sum_type

Shapes = dict[str, tuple[int | None, ...]]


@settings
class Recurrent(Parametric, Cell):
    """A cell of `size` units that projects its input: `w` (D, GH) and `b` (GH), drawn one gate at a time."""

    size: int
    _: dataclasses.KW_ONLY
    bias: bool = True
    w_init: Initializer = glorot
    b_init: Initializer = zeros

    outputs_state: ClassVar[bool] = True

    def __post_init__(self) -> None:
        super().__post_init__()
        check_sizes(self, size=self.size)

    @property
    def gates(self) -> int:
        return 1

    def shapes(self) -> Shapes:
        """Every parameter's shape, with None for the input's width."""
        columns = self.gates * self.size
        return {"w": (None, columns)} | ({"b": (columns,)} if self.bias else {})

    def init(self, key: Array, xs: PyTree) -> Params:
        w_key, b_key = jax.random.split(key)
        w = self.draw(self.w_init, w_key, features(self, xs), self.size, blocks=self.gates)
        return {"w": w} | ({"b": self.draw(self.b_init, b_key, self.size, blocks=self.gates)} if self.bias else {})

    def initial_state(self, params: Params, x: PyTree) -> State:
        self.check_input(params, x)
        return self.zero_state(lambda size: jnp.zeros((*x.shape[:-1], size), sum_type(x, params["w"])))

    def zero_state(self, zeros: Any) -> State:
        """The state's structure, from a function that makes a leaf of a given width."""
        return zeros(self.size)

    def with_dropout(self, params: Params, keep: Array) -> Params:
        """The parameters under recurrent dropout. `keep` is shaped like the state's first leaf."""
        return {**params, "keep": keep}

    def check_input(self, params: Params, x: PyTree) -> None:
        check_params(self, params, self.shapes())
        features(self, x)
        if len(x.shape) != 2:
            raise ValueError(
                f"{self!r} takes steps of shape (B, D), from sequences of (B, T, D) or (T, D); received a step of "
                f"{describe(x)}. Add a missing axis with `x[None]` or `x[..., None]`, or flatten the features."
            )
        check_width(self, x, params["w"].shape[0])

    def checked_state(self, params: Params, x: Array, state: State) -> Any:
        """Checks a step's arguments, and returns the state in its own structure and in the type of the sums."""
        self.check_input(params, x)
        like = self.zero_state(lambda size: jax.ShapeDtypeStruct((*x.shape[:-1], size), sum_type(x, params["w"])))
        expected, structure = jax.tree.flatten(like)
        leaves = list(state) if isinstance(state, tuple) and isinstance(like, tuple) else [state]
        if [getattr(leaf, "shape", None) for leaf in leaves] != [leaf.shape for leaf in expected]:
            raise ValueError(
                f"{self!r} needs a state of {describe(like)} for a step of {describe(x)}; received {describe(state)}. "
                "Pass None to start, or the state that the last call returned for this batch."
            )
        return structure.unflatten(jnp.asarray(leaf).astype(expected[0].dtype) for leaf in leaves)

    def output(self, params: Params, x: Array, h: Array) -> Array:
        """h, in the promoted type of the input and the weights."""
        return h.astype(output_type(x, params["w"]))


@settings
class FullyRecurrent(Recurrent):
    """A cell whose gates read its last output, through `u` (H, GH)."""

    _: dataclasses.KW_ONLY
    u_init: Initializer = orthogonal

    @property
    def output_size(self) -> int:
        return self.size

    def shapes(self) -> Shapes:
        return super().shapes() | {"u": (self.output_size, self.gates * self.size)}

    def init(self, key: Array, xs: PyTree) -> Params:
        key, u_key = jax.random.split(key)
        return super().init(key, xs) | {
            "u": self.draw(self.u_init, u_key, self.output_size, self.size, blocks=self.gates)
        }

    def with_dropout(self, params: Params, keep: Array) -> Params:
        return {**params, "u": DroppedRows(params["u"], keep)}


def dropped(params: Params, update: Array) -> Array:
    """What a step adds to the state, under the recurrent dropout of a cell that has no recurrent matrix."""
    return update * params["keep"].astype(update.dtype) if "keep" in params else update
