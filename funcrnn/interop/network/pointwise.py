"""Layers of other frameworks that act on one step, and that funcrnn has no public counterpart of."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from funcrnn.cell import Params, PyTree, State
from funcrnn.compose.residual import CellResidual
from funcrnn.layers.base import Stateless, settings
from funcrnn.layers.checks import check_params, check_width, features, several
from funcrnn.layers.products import along_rows
from funcrnn.values import check_choice

_MERGES: dict[str, Callable[[tuple[Array, ...]], Array]] = {
    "concat": lambda xs: jnp.concatenate(xs, -1),
    "sum": lambda xs: functools.reduce(jnp.add, xs),
    "difference": lambda xs: functools.reduce(jnp.subtract, xs),
    "product": lambda xs: functools.reduce(jnp.multiply, xs),
    "mean": lambda xs: functools.reduce(jnp.add, xs) / len(xs),
    "max": lambda xs: functools.reduce(jnp.maximum, xs),
    "min": lambda xs: functools.reduce(jnp.minimum, xs),
    "quotient": lambda xs: xs[0] / xs[1],
}


@settings
class Merge(Stateless):
    """One array from several, whose shapes broadcast."""

    how: str

    arity = 1, None

    def __post_init__(self) -> None:
        check_choice("how", self.how, _MERGES, self.constructor)

    def step(self, params: Params, x: PyTree, state: State = None, *, key: Array | None = None) -> tuple[Array, None]:
        return _MERGES[self.how](several(self, x)), None


@settings
class FrozenScale(Stateless):
    """y = x ⊙ w + b, with no gradient for `w` and `b`: they hold statistics or gains, of any magnitude."""

    never_trained = "w", "b"

    def init(self, key: Array, xs: PyTree) -> Params:
        return {"w": jnp.ones(features(self, xs)), "b": jnp.zeros(features(self, xs))}

    def step(self, params: Params, x: Array, state: State = None, *, key: Array | None = None) -> tuple[Array, None]:
        w, b = jax.lax.stop_gradient(_vectors(self, params, "wb", x))
        return x * w + b, None


@settings
class ParametricRelu(Stateless):
    """y = x, or w ⊙ x below 0."""

    def init(self, key: Array, xs: PyTree) -> Params:
        return {"w": jnp.zeros(features(self, xs))}

    def step(self, params: Params, x: Array, state: State = None, *, key: Array | None = None) -> tuple[Array, None]:
        (w,) = _vectors(self, params, "w", x)
        return jnp.where(x < 0, w * x, x), None


@settings
class Skip(CellResidual):
    """y = layer(x) + x[..., :count]. An amplifier's other inputs are its knobs."""

    count: int

    made_by = "skip"

    def _sum(self, x: PyTree, y: PyTree) -> PyTree:
        return super()._sum(jnp.broadcast_to(x[..., : self.count], y.shape), y)


def _vectors(layer: Any, params: Params, names: str, x: Array) -> list[Array]:
    check_params(layer, params, dict.fromkeys(names, (None,)))
    check_width(layer, x, params["w"].shape[0])
    return [along_rows(params[name], x) for name in names]
