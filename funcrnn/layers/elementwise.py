"""Layers that treat each feature by itself: combiner, elem_mul, bias and window."""

from __future__ import annotations

import dataclasses
import functools
import operator
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from funcrnn.cell import Params, PyTree, State
from funcrnn.layers.base import Builtin, Stateless, settings
from funcrnn.layers.checks import check_params, check_same_shapes, check_width, features, is_number, several
from funcrnn.layers.initializers import Initializer, draw, ones, zeros
from funcrnn.layers.products import along_rows, output_type, sum_rows, sum_type, widened


@settings
class Combiner(Stateless):
    """y = Σ λₖ xₖ, for a tuple of inputs of one shape and a constant λₖ for each.

    >>> import funcrnn as fr, jax.numpy as jnp
    >>> fr.combiner([1, -2]).step({}, (jnp.array([[5.0]]), jnp.array([[1.0]])))[0].tolist()
    [[3.0]]
    """

    weights: Any

    def __post_init__(self) -> None:
        if not (isinstance(self.weights, tuple | list) and self.weights and all(map(is_number, self.weights))):
            raise TypeError(
                f"combiner takes a list with a number for each input, as [1, -1]; received {self.weights!r}."
            )
        self._settle(weights=tuple(map(float, self.weights)))

    @property
    def arity(self) -> tuple[int, int | None]:  # pyright: ignore[reportIncompatibleVariableOverride]
        return len(self.weights), len(self.weights)

    def forward(self, params: Params, x: PyTree, state: State) -> tuple[tuple[Array, None], Any]:
        inputs, dtype = _matching(self, x)
        y = functools.reduce(operator.add, map(_scaled, self.weights, inputs))
        return (y.astype(dtype), None), x

    def backward(self, params: Params, residuals: Any, cotangents: tuple[Array, None]) -> tuple[Params, PyTree, None]:
        dy = widened(cotangents[0])
        return {}, jax.tree.structure(residuals).unflatten(_scaled(weight, dy) for weight in self.weights), None


@settings
class ElemMul(Stateless):
    """y = x₀ ⊙ x₁ ⊙ …, for a tuple of two or more inputs of one shape.

    >>> import funcrnn as fr, jax.numpy as jnp
    >>> fr.elem_mul().step({}, (jnp.array([[2.0]]), jnp.array([[3.0]])))[0].tolist()
    [[6.0]]
    """

    arity = 2, None

    def forward(self, params: Params, x: PyTree, state: State) -> tuple[tuple[Array, None], Any]:
        inputs, dtype = _matching(self, x)
        return (functools.reduce(operator.mul, inputs).astype(dtype), None), x

    def backward(self, params: Params, residuals: Any, cotangents: tuple[Array, None]) -> tuple[Params, PyTree, None]:
        inputs, _ = _matching(self, residuals)
        dy = widened(cotangents[0])
        dx = [functools.reduce(operator.mul, inputs[:k] + inputs[k + 1 :], dy) for k in range(len(inputs))]
        return {}, jax.tree.structure(residuals).unflatten(dx), None


@settings
class Bias(Stateless):
    """y = x + b, for x (..., D) and `b` (D), which starts at 0.

    >>> import funcrnn as fr, jax.numpy as jnp
    >>> fr.bias().step({"b": jnp.array([1.0, 2.0])}, jnp.ones((1, 2)))[0].tolist()
    [[2.0, 3.0]]
    """

    _: dataclasses.KW_ONLY
    dtype: Any = None
    b_init: Initializer = zeros

    def init(self, key: Array, xs: PyTree) -> Params:
        return {"b": draw(self.b_init, key, self.dtype, features(self, xs))}

    def forward(self, params: Params, x: Array, state: State) -> tuple[tuple[Array, None], Any]:
        x, b, dtype = _with_vector(self, params, "b", x)
        return ((x + b).astype(dtype), None), None

    def backward(self, params: Params, residuals: Any, cotangents: tuple[Array, None]) -> tuple[Params, Array, None]:
        dy, _ = cotangents
        return {"b": sum_rows(dy)}, dy, None


@settings
class Window(Stateless):
    """y = x ⊙ w, a scale for each feature, for x (..., D) and `w` (D), which starts at 1.

    >>> import funcrnn as fr, jax.numpy as jnp
    >>> fr.window().step({"w": jnp.array([1.0, 2.0])}, jnp.full((1, 2), 3.0))[0].tolist()
    [[3.0, 6.0]]
    """

    _: dataclasses.KW_ONLY
    dtype: Any = None
    w_init: Initializer = ones

    def init(self, key: Array, xs: PyTree) -> Params:
        return {"w": draw(self.w_init, key, self.dtype, features(self, xs))}

    def forward(self, params: Params, x: Array, state: State) -> tuple[tuple[Array, None], Any]:
        x, w, dtype = _with_vector(self, params, "w", x)
        return ((x * w).astype(dtype), None), x

    def backward(self, params: Params, residuals: Any, cotangents: tuple[Array, None]) -> tuple[Params, Array, None]:
        x, dy = residuals, widened(cotangents[0])
        return {"w": sum_rows(dy * x)}, dy * along_rows(params["w"], dy), None


def _scaled(weight: float, x: Array) -> Array:
    return x if weight == 1 else weight * x


def _matching(layer: Builtin, x: PyTree) -> tuple[list[Array], Any]:
    """The inputs in the type of the sums, and the output's type."""
    inputs = several(layer, x)
    check_same_shapes(layer, inputs)
    return [jnp.asarray(x_k).astype(sum_type(*inputs)) for x_k in inputs], output_type(*inputs)


def _with_vector(layer: Builtin, params: Params, name: str, x: Array) -> tuple[Array, Array, Any]:
    """x and a parameter, in one shape and the type of the sums, and the output's type."""
    check_params(layer, params, {name: (None,)})
    check_width(layer, x, params[name].shape[0])
    wide = jnp.asarray(x).astype(sum_type(x, params[name]))
    return wide, along_rows(params[name], wide), output_type(x, params[name])
