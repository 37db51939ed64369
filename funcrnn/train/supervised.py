"""A model and a named loss, as the loss function that `fit` and `evaluate` take."""

from __future__ import annotations

import dataclasses
import functools
import math
import warnings
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array

from funcrnn.cell import Cell, Layer, Params, PyTree, State, Timeline
from funcrnn.compose.direction import Bidirectional, Reverse
from funcrnn.compose.stack import Stack
from funcrnn.data.batch import Batch
from funcrnn.display import describe
from funcrnn.layers.activation import Activation
from funcrnn.layers.losses import MSE, SoftmaxCE
from funcrnn.layers.products import along_rows, widened
from funcrnn.retiming import on_steps, steps_of
from funcrnn.sequence.unroll import unroll
from funcrnn.train.objective import Metrics
from funcrnn.values import over_features

_BY_ENTRY: dict[str, Callable[[Array, Array], Any]] = {
    "mse": optax.squared_error,
    "mae": lambda prediction, target: jnp.abs(prediction - target),
    "huber": optax.huber_loss,
    "sigmoid_ce": optax.sigmoid_binary_cross_entropy,
}
NAMES = (*_BY_ENTRY, "softmax_ce")


@dataclasses.dataclass(frozen=True)
class _WithValidSteps(Layer):
    """Gives `(ys, valid)`. For each output, `valid` has its steps that count: (B, T), or (B,) if it has no time."""

    layer: Layer

    def over_time(self, timeline: Timeline, params: Params, xs: PyTree, state: State) -> tuple[PyTree, State]:
        def valid(y: Any) -> Any:
            mask = (steps_of(y) or timeline).mask
            return on_steps(jnp.ones(y.shape[:2], bool) if mask is None else mask, steps_of(y))

        ys, state = timeline.member(None, self.layer, params, xs, state)
        return (ys, jax.tree.map(valid, ys)), state


@dataclasses.dataclass(frozen=True, eq=False)
class _Afresh(Layer):
    """Starts from its initial state in place of one that is `carried`. A state that another layer hands it stays."""

    layer: Layer
    carried: list[Array]

    def initial_state(self, params: Params, x: PyTree) -> State:
        return self.layer.initial_state(params, x)

    def over_time(self, timeline: Timeline, params: Params, xs: PyTree, state: State) -> tuple[PyTree, State]:
        is_carried = any(leaf is own for leaf in jax.tree.leaves(state) for own in self.carried)
        return timeline.member(None, self.layer, params, xs, None if is_carried else state, marks=True)


@dataclasses.dataclass(frozen=True)
class _CarryingForwards(Layer):
    """What runs backwards in time would need the state of the batch after, and not that of the batch before."""

    layer: Layer

    def over_time(self, timeline: Timeline, params: Params, xs: PyTree, state: State) -> tuple[PyTree, State]:
        afresh = functools.partial(_Afresh, carried=jax.tree.leaves(state))

        def changed(layer: Layer) -> Layer:
            if isinstance(layer, Reverse):
                return layer.map_members(afresh)
            if isinstance(layer, Bidirectional):
                return Bidirectional(changed(layer.forward_layer), afresh(layer.backward_layer), merge=layer.merge)
            return layer if isinstance(layer, Cell) else layer.map_members(changed)

        return timeline.member(None, changed(self.layer), params, xs, state)


def run_model(layer: Layer, params: Params, batch: Batch, state: State = None, key: Any = None) -> tuple[Any, State]:
    """`((ys, valid), state)`, for a batch whose data are the inputs. The rows that fill it up are not valid."""
    mask = batch.mask if batch.mask.ndim == 2 else None
    options: Any = {"mask": mask, "resets": batch.resets, "key": key, "batched": True}
    layer = layer if state is None or batch.resets is None else _CarryingForwards(layer)
    (ys, valid), state = unroll(_WithValidSteps(layer), params, batch.data, state, **options)
    rows = jnp.asarray(batch.row_mask)
    return (ys, jax.tree.map(lambda steps: steps & over_features(rows, steps), valid)), state


@dataclasses.dataclass(frozen=True)
class ModelLoss:
    """The mean of a loss over the targets that are there: not padding, and not NaN."""

    layer: Layer
    loss: str | Callable[[Array, Array], Any]

    def __call__(self, params: Params, batch: Batch, state: State = None, key: Any = None) -> Any:
        xs, targets = batch.data
        (ys, valid), last = run_model(self.layer, params, batch._replace(data=xs), state, key)
        if not isinstance(ys, Array) or not isinstance(targets, Array):
            raise TypeError(
                f"A named loss compares one output with one array of targets; received {describe(ys)} and "
                f"{describe(targets)}. For several, write a loss function of `(params, batch)`."
            )
        metrics = _by_class(ys, targets, valid) if self.loss == "softmax_ce" else self._by_entry(ys, targets, valid)
        return metrics if state is None else (metrics, last)

    def _by_entry(self, ys: Array, targets: Array, valid: Array) -> Metrics:
        ys = widened(ys)
        targets = _shaped(targets, ys.shape, valid, ys).astype(ys.dtype)
        there = over_features(valid, ys) & ~jnp.isnan(targets)
        # A loss of the user's need not be finite at zero, and its gradient there would be NaN.
        safe = jnp.where(there, ys, 0.5), jnp.where(there, targets, 0.5)
        losses = (_BY_ENTRY[self.loss] if isinstance(self.loss, str) else self.loss)(*safe)
        if jnp.shape(losses) != ys.shape:
            raise ValueError(
                f"A loss of (prediction, target) must give a value for each entry, {describe(ys)}, so that missing "
                f"targets can be left out; it gave {describe(losses)}. Take no mean or sum in it."
            )
        right = {"accuracy": (ys > 0) == (targets > 0.5)} if self.loss == "sigmoid_ce" else {}
        return _means(there, loss=losses, **right)


def model_loss(loss: Any, layer: Layer) -> ModelLoss:
    loss = loss.kind if isinstance(loss, MSE | SoftmaxCE) else loss
    if not callable(loss) and loss not in NAMES:
        raise ValueError(
            f"With a model, the loss is one of {', '.join(map(repr, NAMES))}, or a function of (prediction, target); "
            f"received {loss!r}."
        )
    end = layer
    while isinstance(end, Stack):
        end = end.members[-1][1]
    if isinstance(end, Activation) and loss == f"{end.name}_ce":
        message = f"{loss!r} takes logits, and the model ends in {end!r}, which would so be applied twice."
        warnings.warn(f"{message} Leave that layer out while training.", RuntimeWarning, stacklevel=4)
    return ModelLoss(layer, loss)


def _by_class(logits: Array, targets: Array, valid: Array) -> Metrics:
    logits, count = widened(logits), logits.shape[-1]
    if count == 1:
        raise ValueError("'softmax_ce' needs a logit for each class, and the model gives one. Use 'sigmoid_ce'.")
    if targets.size == logits.size and targets.shape[-1] == count:
        p = _shaped(targets, logits.shape, valid, logits).astype(logits.dtype)
        missing = jnp.isnan(p).any(-1)
    else:
        classes = _shaped(targets, logits.shape[:-1], valid, logits).astype(logits.dtype)[..., None]
        hits, missing = classes == along_rows(jnp.arange(count), logits), jnp.isnan(classes[..., 0])
        p = jnp.where(hits.any(-1, keepdims=True), hits.astype(logits.dtype), jnp.nan)
    there = over_features(valid, missing) & ~missing
    return _means(there, loss=SoftmaxCE()(logits, p, there), accuracy=logits.argmax(-1) == p.argmax(-1))


def _shaped(targets: Array, shape: tuple[int, ...], valid: Array, ys: Array) -> Array:
    """The targets in this shape, if they differ by axes of size one, or the model gives each row's as one vector."""
    lead = valid.ndim
    own, wanted = ([size for size in each[lead:] if size != 1] for each in (targets.shape, shape))
    is_flat = len(wanted) == 1 and wanted[0] == math.prod(own)
    if targets.shape[:lead] != shape[:lead] or not (own == wanted or is_flat):
        fix = "For one prediction a sequence, put `fr.last()` or `fr.pool()` in the model. " if lead == 2 else ""
        raise ValueError(
            f"The model's output, {describe(ys)}, does not fit the targets, {describe(targets)}. "
            f"{fix}Give its last layer one output for each target, or for each class."
        )
    return targets.reshape(shape)


def _means(there: Array, **values: Array) -> Metrics:
    weight = there.sum(dtype=jnp.float32)
    dtype = values["loss"].dtype
    means = {
        name: jnp.where(there, v.astype(dtype), 0).sum() / weight.clip(1).astype(dtype) for name, v in values.items()
    }
    return means | {"weight": weight}
