"""What differs between versions of Keras: their defaults, and what the name of an activation means."""

from __future__ import annotations

import dataclasses
import re

import jax

from funcrnn.layers.activation import Activation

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


@dataclasses.dataclass(frozen=True)
class KerasVersion:
    activations: dict[str, Activation]
    gate_activation: str = "sigmoid"
    reset: str = "after"

    @classmethod
    def of(cls, version: str) -> KerasVersion:
        numbers = tuple(int(number) for number in re.findall(r"\d{1,4}", version)[:2])
        if numbers >= (3,):
            return cls(KERAS_3)
        if numbers >= (2, 4) or version in ("2.2.4-tf", "2.3.0-tf"):  # TensorFlow 2
            return cls(KERAS_2)
        return cls(KERAS_2, "sigmoid" if numbers >= (2, 3) else "hard_sigmoid", "before")
