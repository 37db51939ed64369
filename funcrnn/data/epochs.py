"""Walks any source of batches, epoch after epoch, from any position."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import jax
import numpy as np

from funcrnn.data.arrays import check_not_grouped
from funcrnn.data.batch import Batch, Batches

END_OF_EPOCH = object()


@dataclasses.dataclass
class _Epoch:
    """What is known of an epoch's batches."""

    size: tuple[int, ...]  # that of the first
    is_even: bool = True  # whether all so far had that size
    count: int | None = None


class Walk:
    """Goes through the epochs of a source of batches.

    A position counts batches, and so means another place once their size changes. A walk therefore notes each epoch's
    batch size, which is saved with the position, and refuses to resume within an epoch in another size.
    """

    def __init__(self, source: Any, epochs: int | None) -> None:
        self._source, self._limit = source, epochs
        self._epochs: dict[int, _Epoch] = {}

    def starting_at(self, position: Mapping[str, int]) -> Iterator[tuple[int, int, Any]]:
        """Yields `(epoch, index, batch)`, and END_OF_EPOCH in place of a batch after each epoch, until one is empty."""
        skipped = position["batch"]
        for epoch in itertools.islice(itertools.count(), position["epoch"], self._limit):
            batches, index = _epoch_of(self._source, epoch), skipped
            for batch in self._resumed(batches, epoch, skipped) if skipped else batches:
                if not index:
                    self._epochs[epoch] = _Epoch(_size(batch), count=_length(batches))
                self._epochs[epoch].is_even &= _size(batch) == self._epochs[epoch].size
                yield epoch, index, batch
                index += 1
            if not index:
                return
            if epoch in self._epochs:
                self._epochs[epoch].count = index
            yield epoch, index, END_OF_EPOCH
            skipped = 0

    def record(self, position: Mapping[str, int]) -> dict[str, list[int]] | None:
        """What to save with a position, for `recall`."""
        if (known := self._epochs.get(position["epoch"])) is None:
            return None
        is_over = known.count == position["batch"]
        return {"size": list(known.size), "is_even": [int(known.is_even)], "is_over": [int(is_over)]}

    def recall(self, position: Mapping[str, int], record: Mapping[str, Any]) -> None:
        size, count = tuple(map(int, record["size"])), position["batch"] if record["is_over"][0] else None
        self._epochs[position["epoch"]] = _Epoch(size, bool(record["is_even"][0]), count)

    def _resumed(self, batches: Iterable[Any], epoch: int, skipped: int) -> Iterable[Any]:
        """The rest of the epoch that a run was saved in."""
        if isinstance(batches, Batches):
            first, rest = batches[0], map(batches.__getitem__, range(skipped, len(batches)))
        else:
            loader = iter(batches)
            first, rest = next(loader, END_OF_EPOCH), itertools.islice(loader, skipped - 1, None)
        if first is END_OF_EPOCH:
            return ()
        known = self._epochs.setdefault(epoch, _Epoch(_size(first)))
        if known.size != _size(first) and known.count == skipped:
            return ()
        if known.size != _size(first) and known.is_even:
            raise ValueError(
                f"The run stopped within epoch {epoch + 1}, in batches of {_shown(known.size)}. With batches of "
                f"{_shown(_size(first))} it would repeat or skip examples. First finish that epoch in the old size, "
                f"with `epochs={epoch + 1}`. Or start a new run from the file's `.result`."
            )
        known.count = _length(batches)
        return rest


def total_steps(source: Any, steps: int | None, epochs: int | None) -> int | None:
    """How long the run should be, where that can be told."""
    by_epochs = None if epochs is None or (length := _length(source)) is None else length * epochs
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


def _length(source: Any) -> int | None:
    try:
        return len(source)
    except TypeError:  # it has none, or is a PyTorch loader over a stream
        return None


def _size(batch: Any) -> tuple[int, ...]:
    """Its rows; and its steps too, where a row is not one example."""
    if isinstance(batch, Batch):
        return np.shape(batch.mask)[: 1 if batch.resets is None else 2]
    shapes = (getattr(leaf, "shape", ()) for leaf in jax.tree.leaves(batch))
    return tuple(next(filter(None, shapes), ())[:1])


def _shown(size: tuple[int, ...]) -> str:
    return " and ".join(f"{count} {unit}" for count, unit in zip(size, ("rows", "steps"), strict=False)) or "scalars"
