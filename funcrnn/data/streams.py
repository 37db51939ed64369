"""Batches that continue one another, for truncated backpropagation through time."""

from __future__ import annotations

from typing import Any

import numpy as np

from funcrnn.data.batch import Batch, Batches, check_count
from funcrnn.data.examples import Column, read_examples


def stream_batches(sequence: Any, batch_size: int, steps: int) -> Batches:
    """Cuts one long sequence into `batch_size` contiguous streams, and those into batches of `steps` steps.

    Row b of each batch continues row b of the one before, so the state can be carried over. `resets` is true at each
    stream's first step. Every step appears once: the streams' ends are padded, and `mask` is false there. The sequence
    is not copied, so it may be a memory map.

    Args:
        sequence: An array (N, ...), or a tuple or dict of them, such as `(tokens[:-1], tokens[1:])`.

    >>> import funcrnn as fr, numpy as np
    >>> [batch.data.tolist() for batch in fr.stream_batches(np.arange(1, 8), 2, 2)]
    [[[1, 2], [5, 6]], [[3, 4], [7, 0]]]
    """
    check_count("batch_size", batch_size)
    check_count("steps", steps)
    data = read_examples([sequence])
    if not data.lengths[0] or any(column.is_scalar for column in data.columns):
        raise ValueError(f"Each array must be (N, ...) with N > 0; got {[c.arrays[0].shape for c in data.columns]}.")
    each, longer = divmod(int(data.lengths[0]), batch_size)
    lengths = each + (np.arange(batch_size) < longer)
    starts = np.cumsum(lengths) - lengths

    def build(offset: int) -> Batch:
        times = np.broadcast_to(offset + np.arange(steps), (batch_size, steps))
        mask = times < lengths[:, None]
        taken = (starts[:, None] + times)[mask]

        def cut(column: Column) -> np.ndarray:
            window = column.zeros(batch_size, steps)
            window[mask] = column.arrays[0][taken]
            return window

        return Batch(data.tree(cut), mask, resets=times == 0)

    return Batches(lambda _: range(0, lengths[0], steps), build, seed=None)
