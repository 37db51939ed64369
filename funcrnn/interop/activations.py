"""Keras's names for activations."""

from __future__ import annotations

from typing import Any

import jax

from funcrnn.interop.errors import Refusal
from funcrnn.layers.activation import Activation, as_activation

TANH, SIGMOID, RELU = Activation("tanh"), Activation("sigmoid"), Activation("relu")

_SAME_AS_OURS = "tanh sigmoid relu softsign softplus selu silu gelu elu relu6 softmax hard_sigmoid"
KERAS_3 = {name: Activation(name) for name in _SAME_AS_OURS.split()} | {
    "linear": Activation("identity"),
    "exponential": Activation("exp"),
    "swish": Activation("silu"),
    "leaky_relu": Activation("leaky_relu", 0.2),
    "mish": Activation(jax.nn.mish),
    "hard_tanh": Activation(jax.nn.hard_tanh),
    "hard_silu": Activation(jax.nn.hard_silu),
    "hard_swish": Activation(jax.nn.hard_silu),
    "log_sigmoid": Activation(jax.nn.log_sigmoid),
}
KERAS_2 = KERAS_3 | {"hard_sigmoid": Activation("hard_sigmoid", 0.2)}


def chosen(activation: Any, names: dict[str, Activation] | None = None) -> Activation:
    """The caller's choice. A name means what it does in the file's framework, if that has it in `names`."""
    if names and isinstance(activation, str) and activation in names:
        return names[activation]
    try:
        return as_activation(activation)
    except (ValueError, TypeError) as error:
        raise Refusal(str(error)) from None


def name_of(activation: Activation) -> str:
    constants = [f"{value:.4g}" for value in (activation.alpha, activation.beta) if value is not None]
    name = activation.name or getattr(activation.function, "__name__", "function")
    constants += [] if activation.clip is None else [f"clip={activation.clip:.4g}"]
    return f"{name}({', '.join(constants)})" if constants else name
