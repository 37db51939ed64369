"""Notes on a trace that a layer's noise is off for want of a key, since such a layer leaves no operation there."""

from __future__ import annotations

import contextlib
import re
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from funcrnn.built_in import members
from funcrnn.cell import Layer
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


def _first_noisy(layer: Any) -> str | None:
    if type(layer).__module__.startswith("funcrnn.") and np.any(getattr(layer, "rate", 0)):
        return f"{layer.constructor} of {layer.rate}"
    return next(filter(None, map(_first_noisy, members(layer))), None)
