"""Batches of single frames with their neighbours, for frame-level training."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np

from funcrnn.data.arrays import filled_up
from funcrnn.data.batch import Batch, Batches, check_count, in_groups, shuffled
from funcrnn.data.examples import Column, read_examples


def frame_batches(
    examples: Iterable[Any], batch_size: int, *, context: int | tuple[int, int] = 0, seed: int | None = 0
) -> Batches:
    """Shuffles the frames of all examples together, each with a window of its neighbours, as speech toolkits do.

    Features (T, D) become (batch_size, before + 1 + after, D). A window never leaves its example: the first or last
    frame is repeated. Each frame appears once in an epoch, and `mask`, (batch_size,), is false at the last batch's end.

    Args:
        examples: Each the features, or `(features, *labels)`. A label is (T, ...) or a scalar, and gets no window.
        context: The number of frames on each side, or `(before, after)`.

    >>> import funcrnn as fr
    >>> (batch,) = fr.frame_batches([([1, 2], 0), ([7], 1)], 3, context=1, seed=None)
    >>> batch.data[0].tolist(), batch.data[1].tolist()
    ([[1, 1, 2], [1, 2, 2], [7, 7, 7]], [0, 0, 1])
    """
    check_count("batch_size", batch_size)
    before, after = context if isinstance(context, tuple | list) else (context, context)
    check_count("context", before, least=0)
    check_count("context", after, least=0)
    data = read_examples(examples)
    features = data.columns[0]
    if features.name not in ("", "[0]") or features.is_scalar:
        raise TypeError(
            f"An example must be features (T, ...), or a tuple that starts with them; got {data.structure}."
        )
    ends = np.cumsum(data.lengths)
    joined = {column.name: _joined(column) for column in data.columns}

    def build(frames: np.ndarray) -> Batch:
        owners = np.searchsorted(ends, frames, side="right")
        first, last = (ends - data.lengths)[owners], ends[owners] - 1
        windows = np.clip(frames[:, None] + np.arange(-before, after + 1), first[:, None], last[:, None])

        def take(column: Column) -> np.ndarray:
            taken = joined[column.name][windows if column is features else owners if column.is_scalar else frames]
            return filled_up(taken, batch_size)

        return Batch(data.tree(take), np.arange(batch_size) < len(frames))

    return Batches(lambda rng: in_groups(shuffled(int(ends[-1]), rng), batch_size), build, seed)


def _joined(column: Column) -> np.ndarray:
    return (np.stack if column.is_scalar else np.concatenate)(column.arrays, dtype=column.dtype, casting="unsafe")
