"""Sums of products with weights: affine, gate and affine_recurrent."""

from __future__ import annotations

import dataclasses
import functools
import operator
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from funcrnn.cell import Params, PyTree, State, check_key
from funcrnn.display import describe
from funcrnn.layers.base import Stateless, settings
from funcrnn.layers.checks import check_bound, check_params, check_width, features, several
from funcrnn.layers.initializers import Initializer, draw, glorot, orthogonal, zeros
from funcrnn.layers.products import bias_gradient, dot, dot_backward, output_type, plus_bias, sum_type


@settings
class Affine(Stateless):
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
    dtype: Any = None
    bias: bool = True
    w_init: Initializer = glorot
    b_init: Initializer = zeros

    arity = 1, None
    sizes = ("size",)

    def init(self, key: Array, xs: PyTree) -> Params:
        inputs = self._by_weight(xs)
        b_key, *w_keys = jax.random.split(check_key(key), 1 + len(inputs))
        params = {
            name: draw(self.w_init, w_key, self.dtype, features(self, x), self.size)
            for w_key, (name, x) in zip(w_keys, inputs.items(), strict=True)
        }
        return params | ({"b": draw(self.b_init, b_key, self.dtype, self.size)} if self.bias else {})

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


@settings
class Gate(Affine):
    """y = σ(xW + b), or σ(Σ xₖWₖ + b) for several inputs. The parameters are those of `fr.affine`.

    >>> import funcrnn as fr, jax, jax.numpy as jnp
    >>> layer, x = fr.gate(2), (jnp.zeros((1, 3)), jnp.zeros((1, 5)))
    >>> layer.step(layer.init(jax.random.key(0), x), x)[0].tolist()
    [[0.5, 0.5]]
    """

    def forward(self, params: Params, x: PyTree, state: State) -> tuple[tuple[Array, None], Any]:
        a, dtype = self._sum(params, x)
        y = jax.nn.sigmoid(a)
        return (y.astype(dtype), None), (x, y)

    def backward(self, params: Params, residuals: Any, cotangents: tuple[Array, None]) -> tuple[Params, PyTree, None]:
        x, y = residuals
        return super().backward(params, x, (cotangents[0].astype(y.dtype) * y * (1 - y), None))


@settings
class AffineRecurrent(Stateless):
    """y = a + hU + b, for the inputs (a, h), where `a` is already projected.

    a is (..., N) and h is (..., H); `u` is (H, N) and `b` is (N). `clamp` bounds each element of the gradient that goes
    back to h. The gradient is then no longer the true one, and there is no forward-mode derivative.

    >>> import funcrnn as fr, jax, jax.numpy as jnp
    >>> x = (jnp.ones((2, 6)), jnp.ones((2, 3)))
    >>> jax.tree.map(jnp.shape, fr.affine_recurrent(clamp=10.0).init(jax.random.key(0), x))
    {'b': (6,), 'u': (3, 6)}
    """

    _: dataclasses.KW_ONLY
    dtype: Any = None
    clamp: float | None = None
    bias: bool = True
    u_init: Initializer = orthogonal
    b_init: Initializer = zeros

    arity = 2, 2

    def __post_init__(self) -> None:
        super().__post_init__()
        check_bound(self, "clamp", self.clamp)

    def init(self, key: Array, xs: PyTree) -> Params:
        size, width = (features(self, x) for x in several(self, xs))
        u_key, b_key = jax.random.split(check_key(key))
        b = {"b": draw(self.b_init, b_key, self.dtype, size)} if self.bias else {}
        return {"u": draw(self.u_init, u_key, self.dtype, width, size)} | b

    def forward(self, params: Params, x: PyTree, state: State) -> tuple[tuple[Array, None], Any]:
        a, h = several(self, x)
        size, width = features(self, a), features(self, h)
        check_params(self, params, {"u": (width, size)} | ({"b": (size,)} if self.bias else {}))
        dtype = sum_type(a, h, params["u"])
        hu = dot(h if self.clamp is None else _gradient_clamped(h, self.clamp), params["u"])
        y = plus_bias(jnp.asarray(a).astype(dtype) + hu.astype(dtype), params)
        return (y.astype(output_type(a, h, params["u"])), None), x

    def backward(self, params: Params, residuals: Any, cotangents: tuple[Array, None]) -> tuple[Params, PyTree, None]:
        x, (dy, _) = residuals, cotangents
        dh, du = dot_backward(x[1], params["u"], dy)
        dh = dh if self.clamp is None else jnp.clip(dh, -self.clamp, self.clamp)
        return {"u": du, **bias_gradient(dy, params)}, jax.tree.structure(x).unflatten([dy, dh]), None


# The clamp is also in the forward pass, so that `jax.grad` of a bare step agrees with the hand-written pass.
@functools.partial(jax.custom_vjp, nondiff_argnums=(1,))
def _gradient_clamped(h: Array, bound: float) -> Array:
    return h


_gradient_clamped.defvjp(lambda h, bound: (h, None), lambda bound, _, dh: (jnp.clip(dh, -bound, bound),))
