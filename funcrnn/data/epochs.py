"""Walks any source of batches, epoch after epoch, from any position."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sized
from typing import Any

from funcrnn.data.arrays import check_not_grouped
from funcrnn.data.batch import Batch, Batches

END_OF_EPOCH = object()


def walk(source: Any, position: Mapping[str, int], epochs: int | None) -> Iterator[tuple[int, int, Any]]:
    """Yields `(epoch, index, batch)`, and END_OF_EPOCH in place of a batch after each epoch. An empty epoch ends it."""
    skipped = position["batch"]
    for epoch in itertools.islice(itertools.count(), position["epoch"], epochs):
        index = skipped
        for batch in _from(_epoch_of(source, epoch), skipped):
            yield epoch, index, batch
            index += 1
        if not index:
            return
        yield epoch, index, END_OF_EPOCH
        skipped = 0


def total_steps(source: Any, steps: int | None, epochs: int | None) -> int | None:
    """How long the run should be, where that can be told."""
    try:
        by_epochs = len(source) * epochs if epochs is not None and isinstance(source, Sized) else None
    except TypeError:  # a PyTorch loader over a stream has a `__len__` that raises
        by_epochs = None
    return min((limit for limit in (steps, by_epochs) if limit is not None), default=None)


def check_batches(name: str, source: Any) -> None:
    check_not_grouped(source)
    if isinstance(source, Batch | Mapping | str) or not isinstance(source, Iterable):
        raise TypeError(f"{name} must be an iterable of batches; got a {type(source).__name__}. For one, pass [batch].")
    shapes = [getattr(item, "shape", None) for item in source] if type(source) is tuple else []
    if all(shapes) and len({len(shape) for shape in shapes if shape}) > 1:
        raise TypeError(
            f"{name} must be an iterable of like batches; got a tuple of arrays of shapes {shapes}. "
            "For inputs and targets, pass [(xs, ys)], or `fr.bucket_batches(zip(xs, ys), batch_size)`."
        )


def _epoch_of(source: Any, epoch: int) -> Iterable[Any]:
    if isinstance(source, Batches):
        return source.for_epoch(epoch)
    return source if isinstance(source, Iterable) else source(epoch)


def _from(batches: Iterable[Any], start: int) -> Iterator[Any]:
    if isinstance(batches, Batches):
        return (batches[index] for index in range(start, len(batches)))
    return itertools.islice(batches, start, None)
