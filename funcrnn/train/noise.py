"""Finds dropout, or other noise, that is off because `fit` was given no key."""

from __future__ import annotations

import inspect
import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import jax

from funcrnn.cell import takes_key
from funcrnn.sequence.idle_noise import idle_noise_in

if TYPE_CHECKING:
    from jax.extend import core


class NoiseCheck:
    """Warns once, of a loss that would draw from a key or of a noise layer that gets none."""

    def __init__(self, loss: Callable[..., Any]) -> None:
        self._loss, self._has_warned = loss, False

    def try_with_key(self, *arguments: Any) -> None:
        """`arguments` are those of one call of the loss."""
        loss = self._loss
        if takes_key(loss) and (_requires_key(loss) or _draws_from_key(loss, arguments)):
            self._warn("The loss uses a `key`, but `fit` was given none", "")

    def read_trace(self, step: core.ClosedJaxpr) -> None:
        """`unroll` marks the trace where it runs a noise layer with no key."""
        if layer := idle_noise_in(step.jaxpr):
            self._warn(f"The model has {layer}, but no key reaches it", ", and hand the loss's `key` on to `unroll`")

    def _warn(self, cause: str, fix: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            message = f"{cause}, so dropout is off, as is any other noise. Pass `key=jax.random.key(0)` to `fit`{fix}."
            warnings.warn(message, RuntimeWarning, stacklevel=1)


def _requires_key(loss: Callable[..., Any]) -> bool:
    return inspect.signature(loss).parameters["key"].default is inspect.Parameter.empty


def _draws_from_key(loss: Callable[..., Any], arguments: Any) -> bool:
    """Drawing from an "rbg" key is one operation of XLA's, which splitting the key does not use."""
    try:
        lowered = jax.jit(lambda arguments, key: loss(*arguments, key=key)).lower(
            arguments, jax.random.key(0, impl="rbg")
        )
    except Exception:  # a loss need not work with a key that it will never get
        return False
    return "rng_bit_generator" in lowered.as_text()
