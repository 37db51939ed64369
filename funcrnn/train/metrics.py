"""The `metrics` of `fit` and `evaluate`: functions of (prediction, target), beside the loss.

One that JAX can trace, and that gives a value for each example, is averaged in the compiled step. Any other, such as
scikit-learn's F1 score, need not be a mean over examples. The step then hands out its examples, and the function is
called on all of them at once.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from funcrnn.display import describe
from funcrnn.train.argument_order import in_its_order
from funcrnn.train.objective import COUNT, EXAMPLES, RESERVED, Metrics
from funcrnn.values import over_features

MetricFunctions = tuple[tuple[str, Callable[[Any, Any], Any]], ...]


def checked_metrics(metrics: Any) -> MetricFunctions:
    if metrics is None:
        return ()
    if not isinstance(metrics, Mapping) or not all(isinstance(n, str) and callable(f) for n, f in metrics.items()):
        raise TypeError(
            '`metrics` maps names to functions of (prediction, target), as in {"mae": lambda y, t: abs(y - t)}; '
            f"received {metrics!r:.100}. A cross-entropy records its accuracy by itself."
        )
    if taken := [name for name in metrics if name in ("loss", "weight", *RESERVED)]:
        raise ValueError(f"The history has its own {taken[0]!r}. Give that metric another name.")
    return tuple(metrics.items())


def in_step(functions: MetricFunctions, prediction: Array, targets: Array, valid: Array) -> Metrics:
    """Each metric that is a mean over examples; and, if there are others, the examples. A step counts as one."""
    prediction, targets = (a.reshape(valid.size, *a.shape[valid.ndim :]) for a in (prediction, targets))
    present = over_features(valid.ravel(), targets) & ~jnp.isnan(targets)
    results: Metrics = {}
    for name, function in functions:
        if not _is_by_example(function, prediction, targets):
            results[EXAMPLES] = prediction, targets, present.all(tuple(range(1, present.ndim)))
            continue
        values = function(*in_its_order(function, prediction, targets))
        by_entry = values.shape == targets.shape[: values.ndim]
        if not by_entry and values.shape != prediction.shape:
            raise _wrong_shape(name, values, prediction, targets)
        there = present.all(tuple(range(values.ndim if by_entry else 1, present.ndim)))
        there = jnp.broadcast_to(over_features(there, values), values.shape)
        results |= {name: mean_where(values, there), COUNT + name: there.sum(dtype=jnp.float32)}
    return results


def mean_where(values: Array, there: Array) -> Array:
    """0 if there is nothing."""
    values = values.astype(jnp.promote_types(values.dtype, jnp.float32))
    return jnp.where(there, values, 0).sum() / there.sum(dtype=values.dtype).clip(1)


def on_host(functions: MetricFunctions, batches: Iterable[Metrics]) -> dict[str, float]:
    """The metrics that `in_step` left out, over the examples of these batches."""
    batches = list(batches)
    if EXAMPLES not in batches[0]:
        return {}
    kept = [(ys[there], targets[there]) for ys, targets, there in (batch[EXAMPLES] for batch in batches)]
    prediction, targets = map(np.concatenate, zip(*kept, strict=True))
    results = {}
    for name, function in functions:
        if name not in batches[0]:
            values = _called_on_host(name, function, prediction, targets) if len(targets) else np.asarray(math.nan)
            if values.ndim and values.shape not in (targets.shape[: values.ndim], prediction.shape):
                raise _wrong_shape(name, values, prediction, targets)
            results[name] = float(values.mean())
    return results


def _called_on_host(name: str, function: Callable[..., Any], prediction: np.ndarray, targets: np.ndarray) -> np.ndarray:
    try:
        return np.asarray(function(*in_its_order(function, prediction, targets)))
    except ValueError as error:
        error.add_note(
            f"The metric {name!r} was given the model's outputs, {describe(prediction)}, and the targets, "
            f"{describe(targets)}. If it needs classes, make them from the logits: "
            "`lambda logits, classes: score(classes, logits.argmax(-1))`, or `logits > 0` for 'sigmoid_ce'."
        )
        raise


def _is_by_example(function: Callable[..., Any], prediction: Array, targets: Array) -> bool:
    arguments = in_its_order(function, prediction, targets)
    try:
        return jax.eval_shape(lambda *arrays: function(*arrays), *arguments).ndim > 0
    except Exception:  # it needs NumPy arrays; any other fault shows when it gets them
        return False


def _wrong_shape(name: str, values: Any, prediction: Any, targets: Any) -> ValueError:
    return ValueError(
        f"The metric {name!r} must give one number, or a value for each example or target. For a prediction of "
        f"{describe(prediction)} and targets of {describe(targets)}, it gave {describe(values)}."
    )
