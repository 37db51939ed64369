"""Whatever holds inputs and targets, as the batches that a `ModelLoss` takes."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import jax
import numpy as np

from funcrnn.cell import PyTree
from funcrnn.data.arrays import as_array, check_not_grouped, filled_up, is_pandas
from funcrnn.data.batch import Batch, Batches, OrderedBatches, check_count
from funcrnn.data.epochs import check_batches
from funcrnn.data.examples import read_examples
from funcrnn.data.inputs import is_ragged, ragged_inputs, steps_of_example
from funcrnn.data.padding import bucket_batches, padder
from funcrnn.data.shuffle import ShuffledGroups
from funcrnn.display import describe

_LABELS = "The targets", "The weights"

# Each further shape of batch compiles for about a second. Over 20 epochs, at about a microsecond for each step of a
# row (an LSTM of 64 in benchmarks/waiting.py), so many padded steps cost as much.
_PADDING_WORTH_A_SHAPE = 50_000


def pair_batches(name: str, source: Any, batch_size: int, seed: int | None) -> Any:
    """Batches from `(inputs, targets)` or `(inputs, targets, weights)` of all the examples. Others are given back."""
    check_count("batch_size", batch_size)
    check_not_grouped(source)
    if hasattr(source, "shape"):
        raise TypeError(
            f"{name} must be a pair `(inputs, targets)`, or batches of such pairs; received one array or frame. "
            "To forecast a series, pass `fr.window_batches(series, batch_size, steps)`."
        )
    if isinstance(source, Batch):
        return [source]
    if type(source) is not tuple or len(source) not in (2, 3) or _are_batches(*source[:2]):
        if not callable(source):
            check_batches(name, source)
        return source
    xs, *labels = source
    if isinstance(labels[0], tuple | Mapping):
        raise _several_targets(labels[0])
    if is_ragged(xs):
        return _ragged_batches(ragged_inputs(xs), labels, batch_size, seed)
    return array_batches((sequences(xs), *map(as_array, labels, _LABELS)), batch_size, seed)


def _ragged_batches(inputs: list[PyTree], labels: list[Any], batch_size: int, seed: int | None) -> Batches:
    """Buckets by length, unless all the padding that they would save costs less than compiling them."""
    columns = [
        part if isinstance(part, list) else as_array(part, name) for part, name in zip(labels, _LABELS, strict=False)
    ]
    count = _check_counts([len(inputs), *map(len, columns)])
    examples = list(zip(inputs, *columns, strict=True))
    lengths = [steps_of_example(xs) for xs in inputs]
    steps = max(lengths)
    if count * steps - sum(lengths) > _PADDING_WORTH_A_SHAPE:
        return bucket_batches(examples, batch_size, seed=seed, length=_input_length)
    pad = padder(read_examples(examples, _input_length), batch_size)
    return OrderedBatches(lambda rng: ShuffledGroups(count, batch_size, rng), lambda rows: pad((rows, steps)), seed)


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
    """One batch from any loader, as a `Batch` of `(inputs, targets)` or `(inputs, targets, weights)`."""
    data = batch.data if isinstance(batch, Batch) else batch
    if not isinstance(data, tuple | list) or len(data) not in (2, 3):
        raise TypeError(
            "With a model, each batch is a pair `(inputs, targets)`, or `(inputs, targets, weights)`; received "
            f"{describe(data)}. For other batches, pass a loss function of `(params, batch)` and `(model, params)`."
        )
    if isinstance(batch, Batch):
        return batch._replace(data=tuple(data))
    xs, ys = sequences(data[0]), data[1]
    if isinstance(ys, Mapping) or (isinstance(ys, tuple) and len(ys) != len(jax.tree.leaves(xs)[0])):
        raise _several_targets(ys)
    labels = list(map(as_array, data[1:], _LABELS))
    return Batch((xs, *labels), np.ones(len(labels[0]), bool))


class PairsOf:
    """A loader's batches as pairs, each time that it is iterated."""

    def __init__(self, source: Any) -> None:
        self._source = source

    def __len__(self) -> int:
        return len(self._source)

    def __iter__(self) -> Iterator[Batch]:
        return map(as_pair, self._source)


def as_pairs(source: Any) -> Any:
    """A source of the same kind, whose batches are those of `as_pair`."""
    if isinstance(source, Iterator):
        return map(as_pair, source)
    if isinstance(source, Iterable):
        return source if isinstance(source, Batches) else PairsOf(source)
    return lambda epoch: map(as_pair, source(epoch))


def with_first(source: Any) -> tuple[Any, Any]:
    """A source with all the batches of this one, and the first of them."""
    epoch: Any = iter(source if isinstance(source, Iterable) else source(0))
    if (first := next(epoch, None)) is None:
        raise ValueError("There are no batches. If they came from a generator, it may have been used up already.")
    return itertools.chain([first], epoch) if isinstance(source, Iterator) else source, first


def _are_batches(first: Any, second: Any) -> bool:
    """Whether the two are batches, whose inputs are alike, rather than inputs and targets."""
    if isinstance(second, Batch) or (isinstance(first, Batch) and isinstance(second, tuple)):
        return True
    if not (isinstance(first, tuple | list) and isinstance(second, tuple) and len(first) == len(second) in (2, 3)):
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
    return steps_of_example(example[0])


def _check_counts(counts: list[int]) -> int:
    if len(set(counts)) != 1 or not counts[0]:
        raise ValueError(
            f"Inputs, targets and weights need the same number of examples, first, and 1 or more; got {counts}. "
            "A list holds examples: for a model with several inputs, pass a tuple or a dict of them."
        )
    return counts[0]
