"""Sums of products with weights: affine, gate and affine_recurrent."""

from __future__ import annotations

import dataclasses
import functools
import operator
from typing import Any

import jax
from jax import Array

from funcrnn.cell import Params, PyTree, State
from funcrnn.layers.base import Stateless, settings
from funcrnn.layers.checks import check_params, check_sizes, check_width, describe, features
from funcrnn.layers.initializers import Initializer, Parametric, glorot, zeros
from funcrnn.layers.products import bias_gradient, dot, dot_backward, output_type, plus_bias, sum_type


@settings
class Affine(Parametric, Stateless):
    """y = xW + b, or Σ xₖWₖ + b for a tuple or dict of inputs.

    x is (..., D), `w` is (D, size) and `b` is (size). Several inputs have one matrix each, named by position or key:
    `w_0`, `w_1`, and so on.

    >>> import funcrnn as fr, jax, jax.numpy as jnp
    >>> x = (jnp.ones((2, 3)), jnp.ones((2, 5)))
    >>> jax.tree.map(jnp.shape, fr.affine(4).init(jax.random.key(0), x))
    {'b': (4,), 'w_0': (3, 4), 'w_1': (5, 4)}
    """

    size: int
    _: dataclasses.KW_ONLY
    bias: bool = True
    w_init: Initializer = glorot
    b_init: Initializer = zeros

    def __post_init__(self) -> None:
        super().__post_init__()
        check_sizes(self, size=self.size)

    def init(self, key: Array, xs: PyTree) -> Params:
        inputs = self._by_weight(xs)
        b_key, *w_keys = jax.random.split(key, 1 + len(inputs))
        params = {
            name: self.draw(self.w_init, w_key, features(self, x), self.size)
            for w_key, (name, x) in zip(w_keys, inputs.items(), strict=True)
        }
        return params | ({"b": self.draw(self.b_init, b_key, self.size)} if self.bias else {})

    def forward(self, params: Params, x: PyTree, state: State) -> tuple[tuple[Array, None], Any]:
        a, dtype = self._sum(params, x)
        return (a.astype(dtype), None), x

    def backward(self, params: Params, residuals: Any, cotangents: tuple[Array, None]) -> tuple[Params, PyTree, None]:
        x, (da, _) = residuals, cotangents
        dparams, dx = bias_gradient(da, params), {}
        for name, x_k in self._by_weight(x).items():
            dx[name], dparams[name] = dot_backward(x_k, params[name], da)
        return dparams, jax.tree.structure(x).unflatten(dx.values()), None

    def _sum(self, params: Params, x: PyTree) -> tuple[Array, Any]:
        """The sum before it is rounded, and the output's type."""
        inputs = self._by_weight(x)
        bias = {"b": (self.size,)} if self.bias else {}
        check_params(self, params, dict.fromkeys(inputs, (None, self.size)) | bias)
        for name, x_k in inputs.items():
            check_width(self, x_k, params[name].shape[0])
        operands = [*inputs.values(), *(params[name] for name in inputs)]
        products = [dot(x_k, params[name]).astype(sum_type(*operands)) for name, x_k in inputs.items()]
        return plus_bias(functools.reduce(operator.add, products), params), output_type(*operands)

    def _by_weight(self, x: PyTree) -> dict[str, Array]:
        leaves = jax.tree.leaves_with_path(x)
        if not leaves:
            raise ValueError(f"{self!r} needs at least one input array; received {describe(x)}.")
        if len(leaves) == 1:
            return {"w": leaves[0][1]}
        return {f"w_{jax.tree_util.keystr(path, simple=True, separator='_')}": leaf for path, leaf in leaves}
