"""Finds noise that is off for want of a key. Such a layer leaves no operation in a trace, so the trace is marked."""

from __future__ import annotations

import contextlib
import re
import warnings
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from funcrnn.built_in import members
from funcrnn.cell import Cell, Layer, overrides, takes_key
from funcrnn.sequence.arguments import CallSettings

if TYPE_CHECKING:  # it is slow to import, so functions do that on first use
    from jax.extend import core

_MARK = "noise_is_off_in"


def marking_idle_noise(layer: Layer, settings: CallSettings, key: Any) -> contextlib.AbstractContextManager[Any]:
    """A named scope, which stays on the operations also where JAX reuses a trace."""
    noisy = None if key is not None or settings.concrete else _first_noisy(layer)
    return contextlib.nullcontext() if noisy is None else jax.named_scope(f"{_MARK}[{noisy}]")


def idle_noise_in(jaxpr: core.Jaxpr) -> str | None:
    """A noise layer that was run with no key, such as "dropout of 0.1"."""
    from jax.extend import core

    for eqn in jaxpr.eqns:
        if found := re.search(rf"{_MARK}\[(.*?)\]", str(eqn.source_info.name_stack)):
            return found[1]
        for inner in core.jaxprs_in_params(eqn.params):
            if noisy := idle_noise_in(inner):
                return noisy
    return None


def warn_of_dropped_key(layer: Layer) -> None:
    """For a layer that is run with a key: warns of each cell in it that holds noise, and whose step takes no key.

    One with `wrap_members` is left to `HeldNoise`, which sees whether a key arrives.
    """
    if isinstance(layer, Cell) and not layer.wrap_members and not overrides(layer, "draw_noise"):
        step = layer.step if overrides(layer, "step") else layer.forward
        if not takes_key(step) and (noisy := _first_noisy(layer)):
            warnings.warn(
                f"{layer.kind} holds {noisy}, but its step takes no `key`, so that noise is off. Write "
                "`def step(self, params, x, state, *, key=None)`, and pass the key on to its members.",
                stacklevel=1,
            )
    for member in _held(layer):
        warn_of_dropped_key(member)


def _first_noisy(layer: Any) -> str | None:
    if type(layer).__module__.startswith("funcrnn.") and np.any(getattr(layer, "rate", 0)):
        return f"{layer.constructor} of {layer.rate}"
    return next(filter(None, map(_first_noisy, _held(layer))), None)


def _held(layer: Any) -> list[Any]:
    """Its members. A layer of the user's may hold them without `map_members`."""
    if (declared := members(layer)) or type(layer).__module__.startswith("funcrnn."):
        return declared
    groups = (value if isinstance(value, tuple | list) else [value] for value in vars(layer).values())
    return [part for group in groups for part in group if isinstance(part, Layer)]
