"""`output_lengths`: how many steps a model gives."""

from __future__ import annotations

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from funcrnn.display import describe
from funcrnn.layers.function import LayerLike, as_layer
from funcrnn.retiming import EVERY_STEP, Pace
from funcrnn.values import is_traced


def output_lengths(layer: LayerLike, lengths: ArrayLike | Any) -> Any:
    """Each row's valid steps after the layer's strides and pools, as a CTC loss and `ctc_decode` need them.

    A graph with several outputs gives a tuple, with None for an output that has no time.

    Args:
        layer: A layer or a whole model.
        lengths: The valid steps of its input: an integer, or an array of them. For a `mask`, pass its sum over time.

    >>> import funcrnn as fr
    >>> model = fr.stack(fr.conv1d(8, 3, stride=2, padding="valid"), fr.pool(2), fr.gru(8))
    >>> fr.output_lengths(model, [21, 9, 2]).tolist()
    [5, 2, 0]
    """
    layer, lengths = as_layer(layer, "output_lengths"), jnp.asarray(lengths)
    if not jnp.issubdtype(lengths.dtype, jnp.integer) and lengths.size:
        raise TypeError(f"lengths must be integers; received {describe(lengths)}. For a mask, pass `mask.sum(1)`.")
    if not is_traced(least := lengths.min(initial=0)) and least < 0:
        raise ValueError(f"lengths must be 0 or more; received {least}.")
    outputs = layer.paces(EVERY_STEP)
    if not any(jax.tree.leaves(outputs)):
        raise ValueError(f"{layer!r} removes time, so it has no steps to count. Leave out its `last()` or `pool()`.")

    def count(paces: frozenset[Pace]) -> Array | None:
        """Where branches meet, a step counts if it counts in each."""
        counts = [pace.count(lengths.astype(jnp.int32)) for pace in paces]
        return functools.reduce(jnp.minimum, counts) if counts else None

    return jax.tree.map(count, outputs)
