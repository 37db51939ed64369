"""What the batching functions return: a sequence of batches, each built when it is asked for."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from funcrnn.display import describe
from funcrnn.values import is_integer


class Batch(NamedTuple):
    """NumPy arrays for one step of training. B is the batch axis, and T time.

    Attributes:
        data: The tree of one example, with each sequence (B, T, ...) and each scalar (B,). Padding is zero.
        mask: (B, T) booleans, true at real steps. For frames, (B,).
        lengths: (B,), where a row is one sequence.
        resets: (B, T) booleans, true where a sequence starts, where a row is not one sequence.

    >>> import funcrnn as fr
    >>> data, mask, lengths, resets = fr.pad_sequences([[5, 6], [7]])
    >>> mask.tolist(), resets
    ([[True, True], [True, False]], None)
    """

    data: Any
    mask: np.ndarray
    lengths: np.ndarray | None = None
    resets: np.ndarray | None = None

    @property
    def row_mask(self) -> np.ndarray:
        """(B,) booleans, false at the empty rows that fill up a short batch. Use it in a loss on each row's label."""
        return self.mask if self.mask.ndim == 1 else np.any(self.mask, 1)


jax.export.register_namedtuple_serialization(Batch, serialized_name="funcrnn.Batch")


class Batches:
    """One epoch of batches. It has a length, can be indexed, and gives the same batches each time it is iterated.

    `plan(rng)` lists what goes into each batch, and `build` turns one entry into arrays. With no seed, `rng` is None.

    >>> import funcrnn as fr
    >>> batches = fr.bucket_batches([[1], [2], [3]], 2)
    >>> isinstance(batches, fr.Batches), len(batches.for_epoch(1))
    (True, 2)
    """

    def __init__(
        self, plan: Callable[[Any], Any], build: Callable[[Any], Batch], seed: int | None, epoch: int = 0
    ) -> None:
        if seed is not None:
            check_count("seed", seed, least=0)
        self._plan, self._build, self._seed, self._second_seed = plan, build, seed, 0
        self._entries = self._planned(epoch)

    def for_epoch(self, epoch: int) -> Batches:
        """The same data, shuffled as in that epoch."""
        batches = copy.copy(self)
        batches._entries = self._planned(epoch)
        return batches

    def _planned(self, epoch: int) -> Any:
        return self._plan(None if self._seed is None else np.random.default_rng([self._seed, epoch, self._second_seed]))

    def __len__(self) -> int:
        return len(self._entries)

    def __getitem__(self, index: int) -> Batch:
        return self._build(self._entries[index])

    def __iter__(self) -> Iterator[Batch]:
        return map(self._build, self._entries)

    def __repr__(self) -> str:
        return f"Batches({len(self):,}{f', the first with data {describe(self[0].data)}' if len(self) else ''})"


class OrderedBatches(Batches):
    """Batches whose entries list their examples, and keep the examples' own order if they are not shuffled."""

    def in_order(self) -> Iterator[tuple[Batch, int]]:
        """Each batch, with the number of its rows that hold an example."""
        return ((self._build(entry), len(entry)) for entry in self._plan(None))


def without_empty_rows(batch: Any) -> Any:
    """A `Batch` without the rows at its end that only fill it up. If there are none, it is the same object."""
    if not isinstance(batch, Batch) or not isinstance(batch.mask, np.ndarray):
        return batch
    rows, real = len(batch.mask), np.flatnonzero(batch.row_mask)
    if not real.size or real[-1] == rows - 1:
        return batch
    return jax.tree.map(lambda leaf: leaf[: real[-1] + 1] if np.shape(leaf)[:1] == (rows,) else leaf, batch)


def reshuffled(batches: Batches, second_seed: int) -> Batches:
    """The same batches, with an order that follows from this number too. 0 leaves it as it is."""
    batches = copy.copy(batches)
    batches._second_seed = second_seed
    return batches.for_epoch(0)


def shuffled(count: int, rng: np.random.Generator | None) -> np.ndarray:
    return np.arange(count) if rng is None else rng.permutation(count)


def in_groups(items: Any, size: int) -> list[Any]:
    return [items[start : start + size] for start in range(0, len(items), size)]


def check_count(name: str, value: Any, least: int = 1) -> None:
    if not is_integer(value):
        raise TypeError(f"{name} must be a whole number; got {value!r}.")
    if int(value) < least:
        raise ValueError(f"{name} must be at least {least}; got {value}.")
