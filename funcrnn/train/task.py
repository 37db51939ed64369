"""The forms that `fit` and `evaluate` take, as one loss function with its parameters and its batches."""

from __future__ import annotations

import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from funcrnn.built_in import is_built_in
from funcrnn.cell import Layer, Params, PyTree, State, takes_key
from funcrnn.compose.freezing import trainable
from funcrnn.data.batch import Batch
from funcrnn.data.inputs import on_every_step
from funcrnn.data.pairs import as_pair, as_pairs, pair_batches, with_first
from funcrnn.data.window_settings import WindowSettings
from funcrnn.data.windows import Windows
from funcrnn.train.logits import readout
from funcrnn.train.losses import checked_loss, optax_name, squashing_in
from funcrnn.train.metrics import MetricFunctions, checked_metrics
from funcrnn.train.pinball import Pinball
from funcrnn.train.supervised import ModelLoss, checked_class_weight

BATCH_SIZE = 32


@dataclasses.dataclass(frozen=True)
class Data:
    """Batches as the loss takes them. `first` is the first of them, if they are a model's inputs and targets."""

    batches: Any
    first: Batch | None = None


@dataclasses.dataclass(frozen=True)
class Task:
    """`loss` is a function of `(params, batch)`: the user's own, or a `ModelLoss`."""

    loss: Callable[..., Any]
    params: Params
    model: Layer | None = None
    batch_size: int = BATCH_SIZE

    @property
    def metrics(self) -> MetricFunctions:
        return self.loss.metrics if isinstance(self.loss, ModelLoss) else ()

    def trainable(self) -> PyTree:
        """A flag for each parameter, or None if all of them train."""
        flags = None if self.model is None else trainable(self.model, self.params)
        if jax.tree.leaves(flags) and not any(jax.tree.leaves(flags)):
            raise ValueError(
                "Every parameter of the model is frozen. To train it, pass `fr.freeze(model, frozen=False)`."
            )
        return None if all(jax.tree.leaves(flags)) else flags

    def training_loss(self, class_weight: Any) -> Callable[..., Any]:
        if class_weight is None:
            return self.loss
        if not isinstance(self.loss, ModelLoss):
            raise TypeError(
                "`class_weight` is for a model and a loss of its outputs. Your own loss weighs its own terms."
            )
        return dataclasses.replace(self.loss, class_weight=checked_class_weight(class_weight, self.loss.loss))

    def window_settings(self, source: Any) -> WindowSettings | None:
        """What this loss relies on, if the batches are windows."""
        if not isinstance(source, Windows):
            return None
        return source.settings if isinstance(self.loss, ModelLoss) else source.settings.of_inputs()

    def check_like(self, trained_on: WindowSettings | None, source: Any, name: str) -> None:
        """Refuses data that a model would misread, given the windows that it was `trained_on`."""
        if trained_on is None:
            return
        if given := self.window_settings(source):
            trained_on.check_windows(given, name)
        elif isinstance(self.loss, ModelLoss) and type(source) is tuple and source:
            trained_on.check_inputs(source[0])

    def held_out(self, source: Any) -> Data:
        if self.model is None:
            return Data(source)
        return self.data(*with_first(pair_batches("validation", source, self.batch_size, None)))

    def data(self, batches: Any, first: Any) -> Data:
        if self.model is None or not isinstance(self.loss, ModelLoss):
            return Data(batches)
        first = as_pair(first)
        self.model.check_values(on_every_step(first.data[0])[0], first.mask)
        return Data(as_pairs(batches), first)

    def first_state(self, data: Data, given: State) -> State:
        """Batches with resets may continue one another, so a model's state is carried through them."""
        if given is not None or self.model is None or data.first is None or data.first.resets is None:
            return given
        return self.model.initial_state(self.params, jax.tree.map(lambda x: x[:, 0], data.first.data[0]))


def model_and_params(given: Any) -> tuple[Layer | None, Params]:
    """The parameters are None for a model that has none yet."""
    if isinstance(given, Layer):
        return given, None
    is_pair = type(given) is tuple and len(given) == 2 and isinstance(given[0], Layer)
    return given if is_pair else (None, given)


def prepared(
    loss: Any,
    given: Any,
    source: Any,
    *,
    batch_size: int | None,
    metrics: Any,
    state: State,
    init_key: jax.Array | None = None,
    seed: int | None = None,
) -> tuple[Task, Data]:
    """From the first arguments of `fit` or `evaluate`. `seed` shuffles whole arrays."""
    model, params = model_and_params(given)
    if model is None:
        _check_without_model(loss, params, batch_size, metrics)
        return Task(loss, params), Data(source)
    loss, functions = checked_loss(loss), checked_metrics(metrics)
    batch_size = BATCH_SIZE if batch_size is None else batch_size
    batches, first = with_first(pair_batches("batches", source, batch_size, seed))
    if params is None:
        if init_key is None:
            raise TypeError("`evaluate` needs the model's parameters too: pass `(model, params)`.")
        params = _first_params(model, init_key, on_every_step(as_pair(first).data[0])[0])
    if isinstance(loss, str) or not _takes_batches(loss, params, first, state):
        xs, _ = on_every_step(as_pair(first).data[0])
        loss = ModelLoss(readout(model, squashing_in(loss), params, xs), loss, functions)
    elif functions:
        raise TypeError(_OWN_METRICS)
    task = Task(loss, params, model, batch_size)
    return task, task.data(batches, first)


def _first_params(model: Layer, key: jax.Array, xs: PyTree) -> Params:
    """An `init` of the user's may need real values, so only ours is compiled."""
    return _compiled_init(model, key, xs) if is_built_in(model) else model.init(key, xs)


# It runs once, so it is not worth optimising: an LSTM's then takes 0.4 s, against 1.1 s optimised or step by step.
@functools.partial(jax.jit, static_argnums=0, compiler_options={"xla_backend_optimization_level": 0})
def _compiled_init(model: Layer, key: jax.Array, xs: PyTree) -> Params:
    return model.init(key, xs)


_OWN_METRICS = (
    "`metrics` are for a model and a loss of its outputs. A loss of `(params, batch)` returns its own, in a dict such "
    'as {"loss": ..., "accuracy": ...}.'
)


def _check_without_model(loss: Any, params: Params, batch_size: int | None, metrics: Any) -> None:
    if isinstance(loss, str | Layer | Pinball) or not callable(loss):
        raise TypeError(
            "The first two arguments are a loss function and its parameters, or a loss's name and a model: "
            f'`"mse", model` or `"mse", (model, params)`. Received {type(loss).__name__} and '
            f"{type(params).__name__}."
        )
    if batch_size is not None:
        raise TypeError("`batch_size` is for a model and whole arrays. A loss function takes batches ready-made.")
    if metrics is not None:
        raise TypeError(_OWN_METRICS)


def _takes_batches(loss: Callable[..., Any], params: Params, batch: Any, state: State) -> bool:
    """Whether a loss that comes with a model is of `(params, batch)`, and not of `(prediction, target)`.

    The name of its second argument may say so. If not, it is tried: a loss of predictions fails on parameters.
    """
    if optax_name(loss) or isinstance(loss, Pinball):
        return False
    if list(inspect.signature(loss).parameters)[1:2] == ["batch"]:
        return True
    arguments = params, jax.tree.map(np.asarray, batch), *([] if state is None else [state])
    keywords = {"key": None} if takes_key(loss) else {}
    try:
        jax.eval_shape(lambda arguments: loss(*arguments, **keywords), arguments)
    except Exception:  # the step reports any fault that it has as a loss of predictions
        return False
    return True
