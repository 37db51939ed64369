"""A model and a loss of its outputs, as the function of `(params, batch)` that `fit` and `evaluate` take."""

from __future__ import annotations

import dataclasses
import math
import numbers
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from funcrnn.cell import Params, State
from funcrnn.data.batch import Batch
from funcrnn.display import describe
from funcrnn.layers.products import widened
from funcrnn.train import metrics
from funcrnn.train.forward import run_model
from funcrnn.train.logits import Readout
from funcrnn.train.losses import Comparison, Loss, compare, squashing_in
from funcrnn.train.metrics import MetricFunctions, mean_where
from funcrnn.train.objective import FAULT, Metrics
from funcrnn.values import over_features

ClassWeights = tuple[tuple[float, float], ...]


@dataclasses.dataclass(frozen=True)
class ModelLoss:
    """The mean of a loss over the targets that are there: not padding, and not NaN.

    Weights multiply its terms, and the mean is still over their number, as in Keras.
    """

    readout: Readout
    loss: Loss
    metrics: MetricFunctions = ()
    class_weight: ClassWeights = ()

    def __call__(self, params: Params, batch: Batch, state: State = None, key: Any = None) -> Any:
        xs, targets, *weights = batch.data
        (ys, valid), last = run_model(self.readout.layer, params, batch._replace(data=xs), state, key)
        if not isinstance(ys, Array) or not isinstance(targets, Array):
            raise TypeError(
                f"A named loss compares one output with one array of targets; received {describe(ys)} and "
                f"{describe(targets)}. For several, write a loss function of `(params, batch)`."
            )
        ys = widened(ys)
        compared = compare(self.loss, self.readout.for_loss(ys), targets, valid)
        if weights:
            compared = _with_sample_weights(compared, weights[0], targets)
        if self.class_weight:
            compared = self._with_class_weights(compared, ys.shape[-1])
        results = _means(compared)
        if self.metrics:
            own = metrics.in_step(self.metrics, self.readout.as_predicted(ys), compared.targets, compared.valid)
            results = {name: mean for name, mean in results.items() if name not in dict(self.metrics)} | own
        return results if state is None else (results, last)

    def _with_class_weights(self, compared: Comparison, outputs: int) -> Comparison:
        count = {"sigmoid": 2, "softmax": outputs}.get(squashing_in(self.loss) or "")
        if count and (unknown := [label for label, _ in self.class_weight if label not in range(count)]):
            raise ValueError(f"The classes are 0 to {count - 1}, and `class_weight` has {unknown[0]:g}.")
        targets, losses = compared.targets, compared.losses
        classes = targets if targets.shape == losses.shape else targets.argmax(-1)
        if classes.shape != losses.shape:
            raise ValueError(f"`class_weight` needs one class for each of the loss's terms, {describe(losses)}.")
        labels, weights = (jnp.asarray(column, losses.dtype)[None] for column in zip(*self.class_weight, strict=True))
        hits = jnp.round(classes.astype(losses.dtype)).reshape(-1, 1) == labels
        factors = jnp.where(hits.any(1), jnp.where(hits, weights, 0).sum(1), 1)
        return dataclasses.replace(compared, losses=losses * factors.reshape(losses.shape))


def checked_class_weight(class_weight: Any, loss: Loss) -> ClassWeights:
    """From a dict by class, or from a weight for each class in turn."""
    if loss in ("mse", "mae", "huber"):
        raise ValueError(f"{loss!r} has no classes to weigh. To weigh examples, pass `(inputs, targets, weights)`.")
    pairs = []
    if hasattr(class_weight, "items"):
        pairs = list(class_weight.items())
    elif np.ndim(class_weight) == 1:
        pairs = list(enumerate(np.asarray(class_weight).tolist()))
    are_numbers = all(isinstance(number, numbers.Real) for pair in pairs for number in pair)
    if not pairs or not are_numbers or not all(0 <= weight < math.inf for _, weight in pairs):
        raise ValueError(
            f"`class_weight` gives classes a weight of 0 or more, as in {{0: 1.0, 1: 9.0}}; received "
            f"{class_weight!r:.100}. scikit-learn's `compute_class_weight` works out balanced ones."
        )
    return tuple((float(label), float(weight)) for label, weight in pairs)


def _with_sample_weights(compared: Comparison, weights: Array, targets: Array) -> Comparison:
    """`targets` are as they were given: the loss may have flattened them."""
    losses, given = compared.losses, weights
    while weights.ndim > 1 and weights.shape[-1] == 1:
        weights = weights[..., 0]
    if weights.shape == losses.shape[: weights.ndim]:
        weights = jnp.broadcast_to(over_features(weights, losses), losses.shape)
    elif weights.shape == targets.shape[: weights.ndim] and targets.size == losses.size:
        weights = jnp.broadcast_to(over_features(weights, targets), targets.shape).reshape(losses.shape)
    else:
        raise ValueError(
            f"There must be one weight for each example, or for each of its steps or targets, {describe(losses)}; "
            f"received {describe(given)}."
        )
    weights = jnp.where(compared.there, weights.astype(losses.dtype), 0)
    faults = compared.faults | {"A weight must be 0 or more; received one that is negative or NaN.": ~(weights >= 0)}
    return dataclasses.replace(compared, losses=losses * weights, faults=faults)


def _means(compared: Comparison) -> Metrics:
    """A fault makes the loss NaN, so that no step is taken on it."""
    loss = mean_where(compared.losses, compared.there)
    results: Metrics = {"weight": compared.there.sum(dtype=jnp.float32)}
    if compared.correct is not None:
        results["accuracy"] = mean_where(compared.correct, compared.there)
    for rule, broken in compared.faults.items():
        results[FAULT + rule] = broken.any()
        loss += jnp.where(broken.any(), jnp.nan, 0)
    return results | {"loss": loss}
