"""Finds dropout, or other noise, that is off because the loss hands it no key."""

from __future__ import annotations

import warnings
from typing import TYPE_CHECKING

from funcrnn.sequence.idle_noise import idle_noise_in

if TYPE_CHECKING:
    from jax.extend import core


class NoiseCheck:
    """Warns once of a noise layer that gets no key."""

    def __init__(self) -> None:
        self._has_warned = False

    def read_trace(self, step: core.ClosedJaxpr) -> None:
        """`unroll` marks the trace where it runs a noise layer with no key."""
        if not self._has_warned and (layer := idle_noise_in(step.jaxpr)):
            self._has_warned = True
            warnings.warn(
                f"The model has {layer}, but no key reaches it, so dropout is off, as is any other noise. "
                "Give the loss a parameter `key`, and hand that on to `unroll`.",
                RuntimeWarning,
                stacklevel=1,
            )
