"""Whatever holds inputs and targets, as the batches that a `ModelLoss` takes."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import jax
import numpy as np

from funcrnn.cell import PyTree
from funcrnn.data.arrays import as_array, filled_up, is_pandas
from funcrnn.data.batch import Batch, Batches, OrderedBatches, check_count
from funcrnn.data.epochs import check_batches
from funcrnn.data.padding import bucket_batches
from funcrnn.data.shuffle import ShuffledGroups
from funcrnn.display import describe


def pair_batches(name: str, source: Any, batch_size: int, seed: int | None) -> Any:
    """Batches from a pair `(inputs, targets)` of all the examples. Any other source is given back."""
    check_count("batch_size", batch_size)
    if hasattr(source, "shape"):
        raise TypeError(
            f"{name} must be a pair `(inputs, targets)`, or batches of such pairs; received one array or frame. "
            "To forecast a series, pass `fr.window_batches(series, batch_size, steps)`."
        )
    if isinstance(source, Batch):
        return [source]
    if type(source) is not tuple or len(source) != 2 or _are_batches(*source):
        if not callable(source):
            check_batches(name, source)
        return source
    xs, ys = source
    if isinstance(ys, tuple | Mapping):
        raise _several_targets(ys)
    if isinstance(xs, list):
        ys = ys if isinstance(ys, list) else as_array(ys, "The targets")
        _check_counts([len(xs), len(ys)])
        return bucket_batches(zip(xs, ys, strict=True), batch_size, seed=seed, length=_input_length)
    return array_batches((sequences(xs), as_array(ys, "The targets")), batch_size, seed)


def array_batches(arrays: PyTree, batch_size: int, seed: int | None) -> OrderedBatches:
    """Batches of the rows of whole arrays. Their `mask` is (batch_size,)."""
    count = _check_counts([len(array) if array.ndim else 0 for array in jax.tree.leaves(arrays)])

    def build(rows: np.ndarray) -> Batch:
        # Copies of real rows fill a batch up, since a model need not be finite at zero.
        data = jax.tree.map(lambda array: array[np.resize(rows, batch_size)], arrays)
        return Batch(data, filled_up(np.ones(len(rows), bool), batch_size))

    return OrderedBatches(lambda rng: ShuffledGroups(count, batch_size, rng), build, seed)


def sequences(xs: PyTree) -> PyTree:
    """NumPy arrays of (N, T, ...)."""
    xs = jax.tree.map(lambda leaf: as_array(leaf, "The inputs"), xs, is_leaf=lambda node: isinstance(node, list))
    if is_one_sequence(xs):
        raise ValueError(
            f"The inputs must be (examples, steps, features), or tokens of (examples, steps); received {describe(xs)}. "
            "For a single feature, pass `xs[..., None]`. To cut one series into examples, use `fr.window_batches`."
        )
    return xs


def is_one_sequence(xs: PyTree) -> bool:
    """By `unroll`'s rule. A frame is always one."""
    return all(is_pandas(x) or np.ndim(x) <= 1 + (x.dtype.kind not in "iub") for x in jax.tree.leaves(xs))


def as_pair(batch: Any) -> Batch:
    """One batch from any loader, as a `Batch` of `(inputs, targets)`."""
    data = batch.data if isinstance(batch, Batch) else batch
    if not isinstance(data, tuple | list) or len(data) != 2:
        raise TypeError(
            f"With a model, each batch is a pair `(inputs, targets)`; received {describe(data)}. "
            "For other batches, write a loss function of `(params, batch)`."
        )
    if isinstance(batch, Batch):
        return batch._replace(data=tuple(data))
    xs, ys = sequences(data[0]), data[1]
    if isinstance(ys, Mapping) or (isinstance(ys, tuple) and len(ys) != len(jax.tree.leaves(xs)[0])):
        raise _several_targets(ys)
    targets = as_array(ys, "The targets")
    return Batch((xs, targets), np.ones(len(targets), bool))


class PairsOf:
    """A loader's batches as pairs, each time that it is iterated."""

    def __init__(self, source: Any) -> None:
        self._source = source

    def __len__(self) -> int:
        return len(self._source)

    def __iter__(self) -> Iterator[Batch]:
        return map(as_pair, self._source)


def with_first(source: Any) -> tuple[Any, Batch]:
    """The source, giving `Batch`es of pairs, and the first that it gives."""
    epoch: Any = iter(source if isinstance(source, Iterable) else source(0))
    if (first := next(epoch, None)) is None:
        raise ValueError("There are no batches. If they came from a generator, it may have been used up already.")
    if isinstance(source, Iterator):
        pairs = map(as_pair, itertools.chain([first], epoch))
    elif isinstance(source, Iterable):
        pairs = source if isinstance(source, Batches) else PairsOf(source)
    else:
        return lambda epoch: map(as_pair, source(epoch)), as_pair(first)
    return pairs, as_pair(first)


def _are_batches(first: Any, second: Any) -> bool:
    """Whether the two are batches, whose inputs are alike, rather than inputs and targets."""
    if isinstance(second, Batch) or (isinstance(first, Batch) and isinstance(second, tuple)):
        return True
    if not (isinstance(first, tuple | list) and isinstance(second, tuple) and len(first) == len(second) == 2):
        return False
    inputs = (jax.tree.leaves(batch[0], is_leaf=lambda node: isinstance(node, list)) for batch in (first, second))
    ranks = [[np.ndim(leaf) for leaf in leaves] for leaves in inputs]
    return ranks[0] == ranks[1]


def _several_targets(targets: Any) -> TypeError:
    return TypeError(
        f"With a model, the targets are one array; received {describe(targets)}. Join them with "
        "`np.concatenate(..., axis=-1)`, or write a loss function of `(params, batch)`."
    )


def _input_length(example: Any) -> int:
    return len(jax.tree.leaves(example[0], is_leaf=lambda node: isinstance(node, list))[0])


def _check_counts(counts: list[int]) -> int:
    if len(set(counts)) != 1 or not counts[0]:
        raise ValueError(f"Inputs and targets need the same number of examples, first, and 1 or more; got {counts}.")
    return counts[0]
