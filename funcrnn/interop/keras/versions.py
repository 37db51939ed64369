"""What differs between versions of Keras: their defaults, and what the name of an activation means."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Sequence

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
    "log_softmax": Activation(jax.nn.log_softmax),
    "log_sigmoid": Activation(jax.nn.log_sigmoid),
}
KERAS_2 = KERAS_3 | {"hard_sigmoid": Activation("hard_sigmoid", 0.2)}


@dataclasses.dataclass(frozen=True)
class KerasVersion:
    """TensorFlow.js has no `numbers`: it behaves as the first versions of Keras 2 do."""

    numbers: tuple[int, ...]
    from_tensorflow_2: bool = False

    @classmethod
    def of(cls, version: str) -> KerasVersion:
        numbers = tuple(int(number) for number in re.findall(r"\d{1,4}", version)[:3]) or (2,)
        return cls(numbers, numbers >= (2, 4) or version in ("2.2.4-tf", "2.3.0-tf"))

    @property
    def is_tfjs(self) -> bool:
        return not self.numbers

    @property
    def activations(self) -> dict[str, Activation]:
        return KERAS_3 if self.numbers >= (3,) else KERAS_2

    @property
    def gate_activation(self) -> str:
        return "sigmoid" if self.from_tensorflow_2 or self.numbers >= (2, 3) else "hard_sigmoid"

    @property
    def reset(self) -> str:
        return "after" if self.from_tensorflow_2 else "before"

    @property
    def bidirectional_zeros(self) -> bool:
        """Whether a `Bidirectional` gives zeros at masked steps, and not its last outputs."""
        return self.from_tensorflow_2

    @property
    def merges_read_masks(self) -> bool:
        """Whether a step counts after a merge if it did in any input, and `Multiply` skips masked factors."""
        return self.numbers >= (3, 4)

    @property
    def merges_drop_masks(self) -> bool:
        return (3,) <= self.numbers < (3, 4)

    @property
    def passes_masks_on(self) -> bool:
        """Whether a mask outlives a recurrent layer or a `TimeDistributed`. One release drops it, with a warning."""
        return self.numbers != (3, 16, 0)

    def is_frozen(self, trainable: Sequence[bool | None]) -> bool:
        """From the `trainable` of a layer and of those around it, outermost first. None is not recorded.

        In Keras 3 the innermost decides. Before it, a frozen layer froze everything inside.
        """
        recorded = [flag for flag in trainable if flag is not None]
        return not all(recorded[-1:] if self.numbers >= (3,) else recorded)
