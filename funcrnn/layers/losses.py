"""Losses, as layers from (prediction, target) or (prediction, target, mask) to a loss for each row."""

from __future__ import annotations

from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from funcrnn.cell import Params, PyTree, State
from funcrnn.display import describe
from funcrnn.layers.base import Stateless, settings
from funcrnn.layers.checks import check_same_shapes, features, several
from funcrnn.layers.embedding import check_ids
from funcrnn.layers.products import sum_type
from funcrnn.values import by_row, is_traced


class _Loss(Stateless):
    advice_on_arguments = "Make the layer and then call it, as in `fr.mse()(prediction, target)`."
    arity = 2, 3
    masks_entries: ClassVar[bool] = False

    def __call__(self, prediction: Array, target: Array, mask: Array | None = None) -> Array:
        """The loss of each row, outside a model."""
        return self.step({}, (prediction, target) if mask is None else (prediction, target, mask))[0]

    def _inputs(self, x: PyTree) -> tuple[Array, Array, Array | None]:
        """Prediction, target and mask. Masked rows are zeroed first, so that NaN in them reaches nothing."""
        prediction, target, *rest = several(self, x)
        features(self, prediction)
        mask = rest[0] if rest else None
        shapes = [prediction.shape[:-1], *([prediction.shape] if self.masks_entries else [])]
        if mask is not None and (mask.dtype != bool or mask.shape not in shapes):
            raise ValueError(
                f"{self!r} takes a mask of one boolean a row, bool{list(prediction.shape[:-1])}; "
                f"{'or one an entry; ' if self.masks_entries else ''}received {describe(mask)}."
            )
        dtype = sum_type(prediction, target)
        target = target.astype(dtype) if jnp.issubdtype(target.dtype, jnp.floating) else target
        return _kept(mask, jnp.asarray(prediction).astype(dtype)), _kept(mask, target), mask


@settings
class SoftmaxCE(_Loss):
    """Softmax cross-entropy: −Σ p log softmax(logits), for each row.

    The inputs are (logits, target) or (logits, target, mask). Logits are (..., C). The target is a distribution p of
    the same shape, or class indices (...). The loss is (...), in float32 at least, and zero where the mask is false.
    An index outside [0, C) is an error or, under `jit`, a loss of NaN.

    >>> import funcrnn as fr, jax.numpy as jnp
    >>> logits, classes = jnp.array([[1e4, 0.0], [1e4, 0.0]]), jnp.array([0, 1])
    >>> fr.softmax_ce()(logits, classes).tolist()
    [0.0, 10000.0]
    """

    def forward(self, params: Params, x: PyTree, state: State) -> tuple[tuple[Array, None], Any]:
        self.check_values(x, None)
        logits, target, mask = self._inputs(x)
        p = self._distribution(logits, target)
        surprise = -jax.nn.log_softmax(logits)
        # A class with a logit of −∞ and no weight adds nothing.
        finite = jnp.where((p == 0) & (surprise == jnp.inf), 0, surprise)
        return (_kept(mask, jnp.sum(p * finite, -1)), None), (x, p, surprise, finite, mask)

    def backward(self, params: Params, residuals: Any, cotangents: tuple[Array, None]) -> tuple[Params, PyTree, None]:
        x, p, surprise, finite, mask = residuals
        dloss = _kept(mask, cotangents[0])[..., None]
        dlogits = dloss * (jnp.exp(-surprise) * jnp.sum(p, -1, keepdims=True) - p)
        dtarget = dloss * finite if jnp.issubdtype(x[1].dtype, jnp.floating) else None
        return {}, _like(x, dlogits, dtarget), None

    def check_values(self, xs: PyTree, mask: Any) -> None:
        logits, target, *own_mask = several(self, xs)
        if not jnp.issubdtype(target.dtype, jnp.integer) or any(is_traced(m) for m in own_mask):
            return
        if own_mask and own_mask[0].shape == target.shape and not is_traced(target):
            target = np.where(own_mask[0], target, 0)
        check_ids(f"{self!r} takes classes", target, mask, features(self, logits), "Give a logit to every class")

    def _distribution(self, logits: Array, target: Array) -> Array:
        is_index = jnp.issubdtype(target.dtype, jnp.integer)
        if target.shape != (logits.shape[:-1] if is_index else logits.shape):
            raise ValueError(
                f"{self!r} takes, for logits of {describe(logits)}, integer classes of {list(logits.shape[:-1])} or "
                f"distributions of {list(logits.shape)}; input 1 is {describe(target)}."
            )
        if not is_index:
            return target.astype(logits.dtype)
        p = jax.nn.one_hot(target, logits.shape[-1], dtype=logits.dtype)
        return jnp.where(p.any(-1, keepdims=True), p, jnp.nan)


@settings
class MSE(_Loss):
    """Mean squared error: the mean of (prediction − target)² over the features of each row.

    The inputs are (prediction, target) or (prediction, target, mask); the first two are (..., D). The loss is (...), in
    float32 at least, and zero where the mask is false. A mask of (..., D), such as `~jnp.isnan(target)`, leaves single
    entries out of each row's mean.

    >>> import funcrnn as fr, jax.numpy as jnp
    >>> fr.mse()(jnp.array([[1.0, 3.0], [jnp.nan, 0.0]]), jnp.zeros((2, 2)), jnp.array([True, False])).tolist()
    [5.0, 0.0]
    """

    masks_entries = True

    def forward(self, params: Params, x: PyTree, state: State) -> tuple[tuple[Array, None], Any]:
        check_same_shapes(self, several(self, x)[:2])
        prediction, target, mask = self._inputs(x)
        error = prediction - target
        if mask is None or mask.shape != error.shape:
            return (jnp.mean(error * error, -1), None), (x, error, None)
        count = mask.astype(error.dtype).sum(-1, keepdims=True).clip(1)
        return (jnp.sum(error * error / count, -1), None), (x, error, count)

    def backward(self, params: Params, residuals: Any, cotangents: tuple[Array, None]) -> tuple[Params, PyTree, None]:
        x, error, count = residuals
        dprediction = cotangents[0][..., None] * error * (2 / (error.shape[-1] if count is None else count))
        return {}, _like(x, dprediction, -dprediction), None


def _kept(mask: Array | None, a: Array) -> Array:
    return a if mask is None else by_row(mask, a, jnp.zeros_like(a))


def _like(x: PyTree, dprediction: Array, dtarget: Array | None) -> PyTree:
    return jax.tree.structure(x).unflatten([dprediction, dtarget, None][: len(x)])
