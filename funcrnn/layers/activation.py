"""Activation functions, as layers and as the settings of a cell."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from funcrnn.cell import Params, State, is_function
from funcrnn.layers.base import Stateless, settings
from funcrnn.layers.checks import features, is_number
from funcrnn.layers.products import widened
from funcrnn.values import check_choice

ActivationLike = str | Callable[[Array], Array]

# Each name's function of (x, alpha, beta), and its defaults for as many of alpha and beta as it takes.
_NAMED: dict[str, tuple[Callable[..., Array], tuple[float, ...]]] = {
    "sigmoid": (jax.nn.sigmoid, ()),
    "tanh": (jnp.tanh, ()),
    "relu": (jax.nn.relu, ()),
    "identity": (jax.nn.identity, ()),
    "softmax": (jax.nn.softmax, ()),
    "softsign": (jax.nn.soft_sign, ()),
    "softplus": (jax.nn.softplus, ()),
    "silu": (jax.nn.silu, ()),
    "gelu": (lambda x: jax.nn.gelu(x, approximate=False), ()),
    "selu": (jax.nn.selu, ()),
    "relu6": (jax.nn.relu6, ()),
    "exp": (jnp.exp, ()),
    "elu": (jax.nn.elu, (1.0,)),
    "leaky_relu": (jax.nn.leaky_relu, (0.01,)),
    "thresholded_relu": (lambda x, alpha: jnp.where(x <= alpha, 0, x), (1.0,)),
    "hard_sigmoid": (lambda x, alpha, beta: jnp.clip(alpha * x + beta, 0, 1), (1 / 6, 0.5)),
    "scaled_tanh": (lambda x, alpha, beta: alpha * jnp.tanh(beta * x), (1.0, 1.0)),
    "affine": (lambda x, alpha, beta: alpha * x + beta, (1.0, 0.0)),
}
_KNOWN_FUNCTIONS = [(function, name) for name, (function, _) in _NAMED.items()] + [
    (jax.nn.hard_sigmoid, "hard_sigmoid"),
    (jax.lax.logistic, "sigmoid"),
    (jax.lax.tanh, "tanh"),
]


@settings
class Activation(Stateless):
    """An activation function, by name: a stateless layer, and a value for a cell's `activation` settings.

    The names are sigmoid, tanh, relu, identity, softmax, softsign, softplus, silu, gelu, selu, relu6, exp, and

        hard_sigmoid       clip(αx + β, 0, 1)        α = 1/6, β = 0.5
        scaled_tanh        α tanh(βx)                α = β = 1
        affine             αx + β                    α = 1, β = 0
        leaky_relu         x, or αx below 0          α = 0.01
        elu                x, or α(eˣ − 1) below 0   α = 1
        thresholded_relu   x above α, else 0         α = 1

    `function` may also be any function from an array to one of the same shape. `clip` bounds its argument.

    >>> import funcrnn as fr
    >>> round(float(fr.activation("hard_sigmoid", alpha=0.2)(1.0)), 4)
    0.7
    """

    function: ActivationLike
    alpha: float | None = None
    beta: float | None = None
    _: dataclasses.KW_ONLY
    clip: float | None = None

    def __post_init__(self) -> None:
        self._settle(function=next((name for f, name in _KNOWN_FUNCTIONS if f is self.function), self.function))
        if not is_function(self.function):
            check_choice("function", self.function, _NAMED, self.constructor)
        if self.clip is not None and is_number(self.clip) and self.clip < 0:
            raise ValueError(f"activation: `clip` bounds the size of the argument; received {self.clip}, below 0.")
        defaults = _NAMED[self.name][1] if self.name else ()
        for position, setting in enumerate(("alpha", "beta")):
            value = getattr(self, setting)
            if value is not None and (position >= len(defaults) or not is_number(value)):
                takes = "a plain number for" if position < len(defaults) else "no"
                raise ValueError(f"The activation {self.function!r} takes {takes} `{setting}`; received {value!r}.")
            if position < len(defaults):
                self._settle(**{setting: defaults[position] if value is None else float(value)})

    @property
    def name(self) -> str | None:
        """None for a function of the user's own."""
        return self.function if isinstance(self.function, str) else None

    @property
    def kind(self) -> str:
        return self.name or "activation"

    def __repr__(self) -> str:
        has_constructor = self.name in ("sigmoid", "tanh", "softmax") and self.clip is None
        return f"{self.name}()" if has_constructor else super().__repr__()

    def __call__(self, a: Array) -> Array:
        a = a if self.clip is None else jnp.clip(a, -self.clip, self.clip)
        if not isinstance(self.function, str):
            return self.function(a)
        function, defaults = _NAMED[self.function]
        return function(a, *[self.alpha, self.beta][: len(defaults)])

    def pullback(self, a: Array, y: Array, dy: Array) -> Array:
        """da, for y = self(a). The common functions read only y, so that `a` need not be stored."""
        match self.name if self.clip is None else None:
            case "sigmoid":
                return dy * y * (1 - y)
            case "tanh":
                return dy * (1 - y * y)
            case "relu":
                return jnp.where(y > 0, dy, 0)
            case "softmax":
                return y * (dy - jnp.sum(y * dy, -1, keepdims=True))
            case _:
                return jax.vjp(self, a)[1](dy)[0]

    def forward(self, params: Params, x: Array, state: State) -> tuple[tuple[Array, None], Any]:
        features(self, x)
        a = widened(x)
        y = self(a)
        return (y.astype(jnp.result_type(x)), None), (a, y)

    def backward(self, params: Params, residuals: Any, cotangents: tuple[Array, None]) -> tuple[Any, Array, None]:
        (a, y), (dy, _) = residuals, cotangents
        return {}, self.pullback(a, y, widened(dy)), None


def as_activation(function: ActivationLike, clip: float | None = None) -> Activation:
    """With the tighter of its own bound and `clip`."""
    activation = function if isinstance(function, Activation) else Activation(function)
    if clip is None or (activation.clip is not None and activation.clip <= clip):
        return activation
    return dataclasses.replace(activation, clip=clip)


def sigmoid() -> Activation:
    """The layer y = 1 / (1 + e⁻ˣ), on any shape.

    >>> import funcrnn as fr, jax.numpy as jnp
    >>> fr.sigmoid().step({}, jnp.zeros((1, 2)))[0].tolist()
    [[0.5, 0.5]]
    """
    return Activation("sigmoid")


def tanh() -> Activation:
    """The layer y = tanh(x), on any shape.

    >>> import funcrnn as fr, jax.numpy as jnp
    >>> fr.tanh().step({}, jnp.array([[0.0, 20.0]]))[0].tolist()
    [[0.0, 1.0]]
    """
    return Activation("tanh")


def softmax() -> Activation:
    """The layer y = eˣ / Σ eˣ, over the last axis.

    >>> import funcrnn as fr, jax.numpy as jnp
    >>> fr.softmax().step({}, jnp.full((1, 4), 1e4))[0].tolist()
    [[0.25, 0.25, 0.25, 0.25]]
    """
    return Activation("softmax")
