"""Compares a model's outputs with their targets, by a named loss or by a function of (prediction, target)."""

from __future__ import annotations

import dataclasses
import functools
import inspect
import math
from collections.abc import Callable
from typing import Any, cast

import jax.numpy as jnp
import optax
from jax import Array

from funcrnn.cell import Layer
from funcrnn.display import describe
from funcrnn.layers.losses import MSE, SoftmaxCE
from funcrnn.layers.products import along_rows
from funcrnn.train.argument_order import in_its_order
from funcrnn.values import over_features

Loss = str | Callable[..., Any]

_BY_ENTRY: dict[str, Callable[[Array, Array], Any]] = {
    "mse": optax.squared_error,
    "mae": lambda prediction, target: jnp.abs(prediction - target),
    "huber": optax.huber_loss,
    "sigmoid_ce": optax.sigmoid_binary_cross_entropy,
}
NAMES = (*_BY_ENTRY, "softmax_ce")
_IF_OF_A_BATCH = "\nIf it is a loss of the parameters, write `def loss(params, batch)`, and `xs, ys = batch.data`."
_SAME_AS_NAMED = (
    (optax.softmax_cross_entropy, "softmax_ce"),
    (optax.softmax_cross_entropy_with_integer_labels, "softmax_ce"),
    (optax.sigmoid_binary_cross_entropy, "sigmoid_ce"),
)
_ROUNDING = 0.02  # a distribution that was written with two decimals, or in bfloat16, may sum to so much more or less
_SKIP = "To leave a target out, make it NaN."


@dataclasses.dataclass(frozen=True)
class Comparison:
    """The terms of a loss on one batch.

    Attributes:
        losses: One value for each term.
        there: Like `losses`: false for padding and for missing targets.
        targets: As the loss took them, with NaN where they are missing.
        valid: (B,) or (B, T): the examples, or their steps, that are no padding.
        correct: Like `losses`, for a loss that records accuracy.
        faults: For each rule that the targets must keep, its wording and where they break it.
    """

    losses: Array
    there: Array
    targets: Array
    valid: Array
    correct: Array | None = None
    faults: dict[str, Array] = dataclasses.field(default_factory=dict)


def checked_loss(loss: Any) -> Loss:
    """Its name, if it has one."""
    if isinstance(loss, MSE | SoftmaxCE):
        return loss.kind
    is_function = callable(loss) and not isinstance(loss, Layer)
    if not is_function and not (isinstance(loss, str) and loss in NAMES):
        raise ValueError(
            f"With a model, the loss is one of {', '.join(map(repr, NAMES))}, or a function of (prediction, target); "
            f"received {loss!r}."
        )
    return cast(Loss, next((name for function, name in _SAME_AS_NAMED if function is loss), loss))


def optax_name(loss: Loss) -> str:
    """The name of the optax function that the loss is, or is a `partial` of. Otherwise it is empty."""
    function: Any = loss.func if isinstance(loss, functools.partial) else loss
    return function.__name__ if str(getattr(function, "__module__", "")).startswith("optax.") else ""


def squashing_in(loss: Loss) -> str | None:
    """The function that the loss applies to a model's outputs to make them probabilities, if we know of one."""
    name = loss if isinstance(loss, str) else optax_name(loss)
    if "sigmoid" in name:
        return "sigmoid"
    return "softmax" if any(word in name for word in ("softmax", "cross_entropy", "ctc")) else None


def compare(loss: Loss, ys: Array, targets: Array, valid: Array) -> Comparison:
    if loss == "softmax_ce":
        return _by_class(ys, targets, valid)
    if loss is optax.ctc_loss:
        return _by_alignment(ys, targets, valid)
    if isinstance(loss, str):
        targets = _shaped(targets, ys.shape, valid, ys)
    compared = _by_function(loss, ys, targets, valid)
    if loss == "sigmoid_ce":
        return dataclasses.replace(compared, correct=(ys > 0) == (compared.targets > 0.5))
    return compared


def _by_class(logits: Array, targets: Array, valid: Array) -> Comparison:
    count = logits.shape[-1]
    if count == 1:
        raise ValueError("'softmax_ce' needs a logit for each class, and the model gives one. Use 'sigmoid_ce'.")
    if targets.size == logits.size and targets.shape[-1] == count:
        targets = p = _shaped(targets, logits.shape, valid, logits).astype(logits.dtype)
        there = over_features(valid, p[..., 0]) & ~jnp.isnan(p).any(-1)
        rule = (
            "A target for 'softmax_ce' is a class, or a distribution that sums to 1; received one that does not, or "
            f"that is negative. Where several labels may hold at once, use 'sigmoid_ce'. {_SKIP}"
        )
        faults = {rule: there & ((jnp.abs(p.sum(-1) - 1) > _ROUNDING) | (p < 0).any(-1))}
    else:
        targets = _shaped(targets, logits.shape[:-1], valid, logits)
        there = over_features(valid, targets) & ~jnp.isnan(targets)
        p = (targets.astype(logits.dtype)[..., None] == along_rows(jnp.arange(count), logits)).astype(logits.dtype)
        faults = _class_faults(targets, there, count)
    correct = logits.argmax(-1) == p.argmax(-1)
    return Comparison(SoftmaxCE()(logits, p, there), there, targets, valid, correct, faults)


def _by_alignment(logits: Array, labels: Array, valid: Array) -> Comparison:
    """CTC. Class 0 is the blank, which is never a label, so zeros pad each row's labels."""
    if valid.ndim != 2 or logits.ndim != 3 or labels.ndim != 2:
        raise ValueError(
            "`optax.ctc_loss` takes logits for each step, (B, T, C), and labels of (B, L); the model gives "
            f"{describe(logits)}, and the targets are {describe(labels)}."
        )
    rows, is_label = valid.any(1), jnp.nan_to_num(labels) != 0
    classes = jnp.where(is_label, labels, 0).astype(jnp.int32)
    losses = optax.ctc_loss(logits, (~valid).astype(logits.dtype), classes, (~is_label).astype(logits.dtype))
    faults = _class_faults(labels, is_label & rows[:, None], logits.shape[-1])
    rule = "For `optax.ctc_loss`, 0 is the blank and pads the labels at their end; received a label after a 0."
    faults[f"{rule} Number the labels from 1."] = rows[:, None] & is_label[:, 1:] & ~is_label[:, :-1]
    return Comparison(losses, rows, labels, rows, faults=faults)


def _by_function(loss: Loss, ys: Array, targets: Array, valid: Array) -> Comparison:
    """The function gets targets that are shaped like the outputs if they can be, and else as they are."""
    has_classes = False
    if _fits(targets, ys.shape, valid):
        targets = targets.reshape(ys.shape).astype(ys.dtype)
    elif _fits(targets, ys.shape[:-1], valid) and (optax_name(loss) or not jnp.issubdtype(targets.dtype, jnp.floating)):
        targets, has_classes = targets.reshape(ys.shape[:-1]), bool(optax_name(loss))
    elif targets.shape[: valid.ndim] != valid.shape:
        raise _misfit(ys, targets, valid)
    present = over_features(valid, targets) & ~jnp.isnan(targets)

    # A loss need not be finite at zero, and its gradient there would be NaN.
    safe_ys = jnp.where(present if ys.shape == targets.shape else over_features(valid, ys), ys, 0.5)
    safe_targets = jnp.where(present, targets, jnp.asarray(0.5).astype(targets.dtype))
    try:
        losses = _called(loss, safe_ys, safe_targets.astype(jnp.int32) if has_classes else safe_targets)
    except (TypeError, ValueError, AssertionError, LookupError) as error:
        raise ValueError(
            f"The loss, called with the model's output, {describe(ys)}, and the targets, {describe(targets)}, failed: "
            f"{error}\n{_advice_on_shapes(ys, targets, valid)}{'' if optax_name(loss) else _IF_OF_A_BATCH}"
        ) from error
    _check_terms(losses, ys, targets, valid)

    there = present.all(tuple(range(losses.ndim, present.ndim)))
    faults = _class_faults(targets, present, ys.shape[-1]) if has_classes else _label_faults(loss, targets, present)
    return Comparison(losses, there, targets, valid, faults=faults)


def _called(loss: Loss, ys: Array, targets: Array) -> Any:
    function = _BY_ENTRY[loss] if isinstance(loss, str) else loss
    takes_mean = optax_name(loss) and "reduce_fn" in inspect.signature(function).parameters
    options = {"reduce_fn": None} if takes_mean else {}
    return function(*in_its_order(function, ys, targets), **options)


def _check_terms(losses: Any, ys: Array, targets: Array, valid: Array) -> None:
    if not isinstance(losses, Array) or losses.ndim < valid.ndim:
        raise ValueError(
            f"A loss of (prediction, target) must give a value for each entry, {describe(targets)}, or for each "
            f"example, so that padding and missing targets can be left out; it gave {describe(losses)}. Take no mean "
            "over the batch in it. A loss that compares examples with one another is a function of (params, batch)."
        )
    if losses.shape != targets.shape[: losses.ndim]:
        raise ValueError(
            f"The loss broadcast the model's output, {describe(ys)}, against the targets, {describe(targets)}, and "
            f"gave {describe(losses)}. It must give a value for each target or for each example. "
            f"{_advice_on_shapes(ys, targets, valid)}"
        )


def _class_faults(classes: Array, there: Array, count: int) -> dict[str, Array]:
    rule = f"The model gives {count} logits, so the classes are 0 to {count - 1}; received"
    classes = classes.astype(jnp.result_type(float))
    return {
        f"{rule} a class above that. If yours count from 1, subtract 1; or give the last layer an output for each "
        "class.": there & (classes >= count),
        f"{rule} a negative class. Number them from 0. {_SKIP}": there & (classes < 0),
        f"{rule} a target that is no whole number. To predict a quantity, use 'mse'.": there & (classes % 1 != 0),
    }


def _label_faults(loss: Loss, labels: Array, there: Array) -> dict[str, Array]:
    if squashing_in(loss) == "sigmoid":
        rule = (
            "A sigmoid's cross-entropy takes labels of 0 and 1, or probabilities; received a label outside that range. "
            f"For −1 and 1, pass `labels > 0`. For more than two classes, use 'softmax_ce'. {_SKIP}"
        )
        return {rule: there & ((labels < 0) | (labels > 1))}
    if optax_name(loss) in ("hinge_loss", "perceptron_loss"):
        rule = f"`{optax_name(loss)}` takes labels of −1 and 1; received another. For 0 and 1, pass `2 * labels - 1`."
        return {rule: there & (jnp.abs(labels) != 1)}
    return {}


def _fits(targets: Array, shape: tuple[int, ...], valid: Array) -> bool:
    """Whether the shapes differ only by axes of size one, or the model gives each row's targets as one vector."""
    lead = valid.ndim
    own, wanted = ([size for size in each[lead:] if size != 1] for each in (targets.shape, shape))
    is_flat = len(wanted) == 1 and wanted[0] == math.prod(own)
    return targets.shape[:lead] == shape[:lead] == valid.shape and (own == wanted or is_flat)


def _shaped(targets: Array, shape: tuple[int, ...], valid: Array, ys: Array) -> Array:
    if not _fits(targets, shape, valid):
        raise _misfit(ys, targets, valid)
    return targets.reshape(shape)


def _misfit(ys: Array, targets: Array, valid: Array) -> ValueError:
    return ValueError(
        f"The model's output, {describe(ys)}, does not fit the targets, {describe(targets)}. "
        f"{_advice_on_shapes(ys, targets, valid)}"
    )


def _advice_on_shapes(ys: Array, targets: Array, valid: Array) -> str:
    if targets.shape[: valid.ndim] != valid.shape:
        return (
            "The model gives an output at each step. For one prediction a sequence, put `fr.last()` or `fr.pool()` in "
            "it; otherwise give it a target for each of its steps."
        )
    if ys.shape == targets.shape:
        return "With a model, a loss is a function of (prediction, target), or of (params, batch)."
    outputs, count = (math.prod(array.shape[valid.ndim :]) for array in (ys, targets))
    if valid.ndim == 1 and targets.ndim == 3 and targets.shape[-1] == outputs:
        return f"For a target at each step, take `fr.last()` or `fr.pool()` out. For a forecast, give {count} outputs."
    advice = f"It gives {outputs} numbers for {count} targets. Give its last layer one output for each target"
    if count == 1:
        return f"{advice}. If they are classes, use 'softmax_ce'; for quantiles, `fr.pinball`."
    return f"{advice}, or for each class or quantile of each."
