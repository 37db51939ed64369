"""Losses and metrics take (prediction, target) here and in optax, but (y_true, y_pred) in scikit-learn and Keras."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

_TARGET_NAMES = "y_true", "labels_true"  # the second is that of scikit-learn's scores for clusters


def in_its_order(function: Callable[..., Any], prediction: Any, target: Any) -> tuple[Any, Any]:
    """The two arguments, with the target first if the function's first parameter is named for it."""
    try:
        first = next(iter(inspect.signature(function).parameters), None)
    except ValueError:  # one that is written in C may have no signature
        first = None
    return (target, prediction) if first in _TARGET_NAMES else (prediction, target)
