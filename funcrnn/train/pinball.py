"""The loss for forecasts of quantiles."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable

import jax.numpy as jnp
import numpy as np
from jax import Array

from funcrnn.display import describe


def pinball(quantiles: float | Iterable[float]) -> Callable[[Array, Array], Array]:
    """The loss for `fit` that makes a model predict these quantiles of each target.

    The model gives one number for each quantile of each target: on a last axis, or flattened into its last axis, with
    the quantiles of one target side by side. The loss of a target is the mean, over the quantiles q, of q times the
    error where the prediction is too low, and 1 − q times the error where it is too high.

    >>> import funcrnn as fr, numpy as np
    >>> loss = fr.pinball([0.25, 0.75])
    >>> loss(np.array([[0.0, 4.0], [1.0, 1.0]]), np.array([2.0, 1.0])).tolist()
    [0.5, 0.0]
    """
    levels = np.atleast_1d(np.asarray(list(quantiles) if isinstance(quantiles, Iterable) else quantiles, float))
    if levels.ndim != 1 or not levels.size or not ((levels > 0) & (levels < 1)).all():
        raise ValueError(f"Quantiles lie between 0 and 1, as in `fr.pinball([0.1, 0.5, 0.9])`; received {quantiles!r}.")
    return Pinball(tuple(levels.tolist()))


@dataclasses.dataclass(frozen=True)
class Pinball:
    quantiles: tuple[float, ...]

    def __call__(self, prediction: Array, target: Array) -> Array:
        count = len(self.quantiles)
        if prediction.size != target.size * count or prediction.shape[-1] % count:
            raise ValueError(
                f"With {count} quantiles, the model must give {count} numbers for each target, on its last axis; it "
                f"gives {describe(prediction)} for targets of {describe(target)}."
            )
        errors = jnp.expand_dims(target, -1) - jnp.reshape(prediction, (*target.shape, count))
        levels = jnp.broadcast_to(jnp.asarray(self.quantiles, errors.dtype), errors.shape)
        return jnp.maximum(levels * errors, (levels - 1) * errors).mean(-1)
