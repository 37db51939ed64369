"""The two forms that `fit` and `evaluate` take: a loss function with parameters, or a named loss with a model."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

import jax

from funcrnn.cell import Layer, Params, State
from funcrnn.data.batch import Batch
from funcrnn.data.pairs import pair_batches, with_first
from funcrnn.layers.losses import MSE, SoftmaxCE
from funcrnn.train.supervised import model_loss

BATCH_SIZE = 32


@dataclasses.dataclass(frozen=True)
class Task:
    """`params` is None for a `model` that has none yet."""

    loss: Callable[..., Any]
    params: Params
    model: Layer | None

    @classmethod
    def of(cls, loss: Any, params: Any, batch_size: int | None) -> Task:
        if isinstance(params, Layer):
            return cls(model_loss(loss, params), None, params)
        if type(params) is tuple and len(params) == 2 and isinstance(params[0], Layer):
            return cls(model_loss(loss, params[0]), params[1], params[0])
        if isinstance(loss, str | MSE | SoftmaxCE) or not callable(loss):
            raise TypeError(
                "The first two arguments are a loss function and its parameters, or a loss's name and a model: "
                f'`"mse", model` or `"mse", (model, params)`. Received {type(loss).__name__} and '
                f"{type(params).__name__}."
            )
        if batch_size is not None:
            raise TypeError("`batch_size` is for a model and whole arrays. A loss function takes batches ready-made.")
        return cls(loss, params, None)

    def data(self, name: str, source: Any, batch_size: int | None, seed: int | None) -> tuple[Any, Batch | None]:
        """The batches that the loss takes. With a model, also the first of them."""
        if self.model is None or source is None:
            return source, None
        batches, first = with_first(pair_batches(name, source, BATCH_SIZE if batch_size is None else batch_size, seed))
        self.model.check_values(first.data[0], first.mask)
        return batches, first

    def started(self, key: jax.Array, first: Batch | None) -> Task:
        if self.model is None or first is None or self.params is not None:
            return self
        return dataclasses.replace(self, params=self.model.init(key, first.data[0]))

    def first_state(self, first: Batch | None, given: State) -> State:
        """Batches with resets may continue one another, so a model's state is carried through them."""
        if given is not None or self.model is None or first is None or first.resets is None:
            return given
        return self.model.initial_state(self.params, jax.tree.map(lambda x: x[:, 0], first.data[0]))
