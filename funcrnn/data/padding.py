"""Batches with one sequence in each row, padded at the end."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from funcrnn.data.arrays import filled_up
from funcrnn.data.batch import Batch, Batches, check_count, in_groups, shuffled
from funcrnn.data.examples import Column, Examples, read_examples


def pad_sequences(
    examples: Iterable[Any], steps: int | None = None, *, length: Callable[[Any], int] | None = None
) -> Batch:
    """Pads ragged examples with zeros into one `Batch` with `lengths` and `mask`.

    Args:
        examples: Each an array (T, ...), or a tuple or dict of such arrays and of scalars, such as a label.
        steps: The T to pad to. By default, that of the longest example. Nothing is ever cut.
        length: Gives an example's T, where its arrays differ in length, as a transcript and its sound do. Arrays of
            another length are padded to their own longest.

    >>> import funcrnn as fr
    >>> batch = fr.pad_sequences([[1, 2, 3], [4]])
    >>> batch.data.tolist(), batch.lengths.tolist()
    ([[1, 2, 3], [4, 0, 0]], [3, 1])
    """
    data = read_examples(examples, length)
    longest = int(data.lengths.max())
    if steps is not None:
        check_count("steps, which must hold the longest example,", steps, least=longest)
    count = len(data.lengths)
    return padder(data, count)((np.arange(count), longest if steps is None else steps))


def bucket_batches(
    examples: Iterable[Any],
    batch_size: int,
    *,
    buckets: int = 4,
    seed: int | None = 0,
    length: Callable[[Any], int] | None = None,
) -> Batches:
    """Batches of examples of similar length, in at most `buckets` shapes, so that there is little to pad or compile.

    Each example appears once in an epoch. One batch is filled up with rows of length 0. The result has a length, can be
    indexed, and `fit` reshuffles it at each epoch. With `seed=None` the order is by length. `examples` and `length` are
    as in `pad_sequences`.

    >>> import funcrnn as fr
    >>> batches = fr.bucket_batches([[1] * n for n in (9, 2, 8, 3)], 2, seed=None)
    >>> [batch.lengths.tolist() for batch in batches], batches[0].data.shape
    ([[2, 3], [8, 9]], (2, 3))
    """
    check_count("batch_size", batch_size)
    check_count("buckets", buckets)
    data = read_examples(examples, length)
    widths = np.array([group[-1] for group in in_groups(np.sort(data.lengths), batch_size)])
    ends = _bucket_ends(widths, buckets)

    def plan(rng: np.random.Generator | None) -> list[tuple[np.ndarray, int]]:
        order = shuffled(len(data.lengths), rng)
        by_length = order[np.argsort(data.lengths[order], kind="stable")]
        entries = [
            (rows, int(widths[end - 1]))
            for end, bucket in zip(ends, np.split(by_length, ends[:-1] * batch_size), strict=True)
            for rows in in_groups(bucket[shuffled(len(bucket), rng)], batch_size)
        ]
        return [entries[i] for i in shuffled(len(entries), rng)]

    return Batches(plan, padder(data, batch_size), seed)


def _bucket_ends(widths: np.ndarray, buckets: int) -> np.ndarray:
    """Where to cut batches of rising width into buckets: again and again, at the place that saves the most padding."""
    index, padded, ends = np.arange(len(widths)), np.full(len(widths), widths[-1]), np.array([len(widths)])
    while len(ends) < buckets:
        starts = np.concatenate([[0], ends])[np.searchsorted(ends, index, side="right")]
        saved = (index + 1 - starts) * (padded - widths)
        if not saved[best := saved.argmax()]:
            break
        padded[starts[best] : best + 1] = widths[best]
        ends = np.sort(np.append(ends, best + 1))
    return ends


def padder(data: Examples, batch_size: int) -> Callable[[tuple[np.ndarray, int]], Batch]:
    longest = {column.name: max(map(len, column.arrays)) for column in data.columns if not column.is_scalar}

    def build(entry: tuple[np.ndarray, int]) -> Batch:
        rows, steps = entry

        def pad(column: Column) -> np.ndarray:
            if column.is_scalar:
                return filled_up(np.array([column.arrays[i] for i in rows], column.dtype), batch_size)
            padded = column.zeros(batch_size, steps if column.timed else longest[column.name])
            for row, i in zip(padded, rows, strict=False):
                row[: len(column.arrays[i])] = column.arrays[i]
            return padded

        lengths = filled_up(data.lengths[rows], batch_size)
        return Batch(data.tree(pad), np.arange(steps) < lengths[:, None], lengths=lengths)

    return build
