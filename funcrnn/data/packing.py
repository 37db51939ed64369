"""Batches with many sequences in each row, parted by resets."""

from __future__ import annotations

import bisect
from collections.abc import Iterable
from typing import Any

import numpy as np

from funcrnn.data.batch import Batch, Batches, check_count, in_groups, shuffled
from funcrnn.data.examples import Column, read_examples

Row = list[tuple[int, slice]]  # each example in the row, and the steps that it takes


def pack_batches(examples: Iterable[Any], batch_size: int, steps: int, *, seed: int | None = 0) -> Batches:
    """Packs whole examples end to end into batches of one shape, (batch_size, steps, ...), with `resets` and `mask`.

    Passing both to `unroll` gives each example the outputs that it has alone. An example's scalars are repeated at each
    of its steps. Each example appears once in an epoch, and `fit` packs them afresh at each. `examples` is as in
    `pad_sequences`.

    >>> import funcrnn as fr
    >>> (batch,) = fr.pack_batches([[1, 2], [3, 4, 5], [6, 7]], 2, 4, seed=None)
    >>> batch.data.tolist(), batch.resets.astype(int).tolist()
    ([[1, 2, 6, 7], [3, 4, 5, 0]], [[1, 0, 1, 0], [1, 0, 0, 0]])
    """
    check_count("batch_size", batch_size)
    data = read_examples(examples)
    check_count("steps, which must hold the longest example,", steps, least=max(1, int(data.lengths.max())))

    def plan(rng: np.random.Generator | None) -> list[list[Row]]:
        rows = _best_fit(shuffled(len(data.lengths), rng), data.lengths, steps)
        return in_groups([rows[i] for i in shuffled(len(rows), rng)], batch_size)

    def build(rows: list[Row]) -> Batch:
        places = [(b, i, span) for b, row in enumerate(rows) for i, span in row]

        def pack(column: Column) -> np.ndarray:
            packed = column.zeros(batch_size, steps)
            for b, i, span in places:
                packed[b, span] = column.arrays[i]
            return packed

        mask, resets = np.zeros((2, batch_size, steps), bool)
        for b, _, span in places:
            mask[b, span] = resets[b, span.start] = True
        return Batch(data.tree(pack), mask, resets=resets)

    return Batches(plan, build, seed)


def _best_fit(order: np.ndarray, lengths: np.ndarray, steps: int) -> list[Row]:
    """Puts each example, in turn, into the fullest row that has room for it."""
    rows: list[Row] = []
    open_rows: list[tuple[int, int]] = []  # (free steps, row), sorted
    for i in order[lengths[order] > 0].tolist():
        length = int(lengths[i])
        fit = bisect.bisect_left(open_rows, (length, 0))
        free, row = open_rows.pop(fit) if fit < len(open_rows) else (steps, len(rows))
        if row == len(rows):
            rows.append([])
        rows[row].append((i, slice(steps - free, steps - free + length)))
        if free > length:
            bisect.insort(open_rows, (free - length, row))
    return rows
