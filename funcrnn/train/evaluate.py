"""`evaluate`: a trained model's loss and metrics."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
from jax.sharding import Mesh

from funcrnn.built_in import is_built_in
from funcrnn.cell import Params, State
from funcrnn.data.epochs import check_batches
from funcrnn.storage.trained_on import windows_of
from funcrnn.train.reuse import reusing_jit
from funcrnn.train.step import validation_step
from funcrnn.train.task import prepared
from funcrnn.train.validation import Validation


def evaluate(
    loss: Callable[..., Any] | str,
    params: Params,
    batches: Any,
    *,
    batch_size: int | None = None,
    state: State = None,
    mesh: Mesh | None = None,
    metrics: Mapping[str, Callable[[Any, Any], Any]] | None = None,
) -> dict[str, float]:
    """The loss and its other entries over all the batches, each counted by its weight, as in `fit`'s validation.

    The arguments are those of `fit`: a loss function and its parameters, or a loss's name and `(model, params)`.

    With a model, `metrics` names functions of (prediction, target). They get the model's outputs and the targets with
    one first axis, which counts examples, or steps if each has a target. Targets are shaped as for the loss: like the
    outputs, or one class an example. Weights, padding and missing targets have no part in a metric. One that gives a
    value for each example or entry is averaged, and is fastest if JAX can trace it. One that gives a single number,
    such as a score from scikit-learn, is called on NumPy arrays of all the examples that lack no target.
    A function whose first parameter is `y_true`, as in scikit-learn and Keras, gets the targets first.

    >>> import funcrnn as fr, numpy as np
    >>> windows = fr.window_batches(np.arange(100.0), 32, 5)
    >>> fr.evaluate("mae", (fr.last(), {}), windows, metrics={"worst": lambda y, t: np.max(abs(y - t))})
    {'loss': 1.0, 'worst': 1.0}
    """
    task, data = prepared(loss, params, batches, batch_size=batch_size, metrics=metrics, state=state)
    check_batches("batches", data.batches)
    task.check_like(windows_of(task.params), batches, "these")
    step = (
        _kept_step(task.loss, mesh, jax.jit)
        if is_built_in(task.loss)
        else validation_step(task.loss, mesh, reusing_jit)
    )
    return Validation(step, data.batches, task.first_state(data, state), task.metrics).means(task.params)


_kept_step = functools.lru_cache(16)(validation_step)
