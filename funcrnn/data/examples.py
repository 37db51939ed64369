"""Reads examples, which are trees of sequences and scalars, into checked columns of NumPy arrays."""

from __future__ import annotations

import dataclasses
import numbers
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax
import numpy as np

from funcrnn.data.arrays import as_array, check_not_grouped, is_pandas


@dataclasses.dataclass(frozen=True)
class Column:
    """One leaf of every example. `timed` says that its first axis is the example's own time axis."""

    name: str
    arrays: list[np.ndarray]
    dtype: np.dtype
    timed: bool

    @property
    def is_scalar(self) -> bool:
        return self.arrays[0].ndim == 0

    def zeros(self, *leading: int) -> np.ndarray:
        return np.zeros((*leading, *self.arrays[0].shape[1:]), self.dtype)


@dataclasses.dataclass(frozen=True)
class Examples:
    structure: Any
    columns: list[Column]
    lengths: np.ndarray

    def tree(self, of_column: Callable[[Column], np.ndarray]) -> Any:
        return self.structure.unflatten(of_column(column) for column in self.columns)


def read_examples(source: Iterable[Any], length: Callable[[Any], int] | None = None) -> Examples:
    """Without `length`, all the sequences of an example must be equally long."""
    check_not_grouped(source)
    if isinstance(source, Mapping | str | bytes):
        raise TypeError(f"Pass an iterable with one entry for each example; got a {type(source).__name__}.")
    examples = list(source)
    if not examples:
        raise ValueError("There are no examples. If they came from a generator, it may have been used up already.")
    named, structure = jax.tree.flatten_with_path(examples[0], is_leaf=is_list_of_numbers)
    rows = [_leaves(example, index, structure) for index, example in enumerate(examples)]
    leaves = {jax.tree_util.keystr(path): [row[i] for row in rows] for i, (path, _) in enumerate(named)}
    for name, arrays in leaves.items():
        _check_alike(name, arrays)
    sizes = {name: np.array([len(a) for a in arrays]) for name, arrays in leaves.items() if arrays[0].ndim}
    if not sizes:
        raise ValueError("An example must hold a sequence, (T, ...); got only scalars. For one example, pass [it].")
    lengths = _common_lengths(sizes) if length is None else np.array([length(example) for example in examples])
    timed = [name for name, size in sizes.items() if (size == lengths).all()]
    columns = [Column(name, arrays, _dtype(arrays), name in timed) for name, arrays in leaves.items()]
    return Examples(structure, columns, lengths.astype(np.int32))


def is_list_of_numbers(node: Any) -> bool:
    return isinstance(node, list) and (
        not node or isinstance(node[0], numbers.Number | np.generic) or is_list_of_numbers(node[0])
    )


def _leaves(example: Any, index: int, structure: Any) -> list[np.ndarray]:
    leaves, own = jax.tree.flatten(example, is_leaf=is_list_of_numbers)
    if own != structure:
        raise ValueError(f"Examples must be alike: example {index} is {own}, and example 0 is {structure}.")
    if any(isinstance(leaf, np.ma.MaskedArray) and np.ma.is_masked(leaf) for leaf in leaves):
        raise TypeError(
            f"Example {index} is a masked array, whose mask would be lost. Pass `(x.filled(0), ~x.mask)` in its place."
        )
    return [as_array(leaf, f"Example {index}") if is_pandas(leaf) else np.asarray(leaf) for leaf in leaves]


def _check_alike(name: str, arrays: list[np.ndarray]) -> None:
    for index, array in enumerate(arrays):
        if array.dtype.kind in "OSU":
            raise TypeError(f"Examples must hold numbers: example {index}{name} has dtype {array.dtype}. Encode it.")
        if (array.ndim, array.shape[1:]) != (arrays[0].ndim, arrays[0].shape[1:]):
            raise ValueError(
                f"Examples may differ only along their first axis, time: example {index}{name} is {array.shape}, "
                f"and example 0{name} is {arrays[0].shape}. For inputs and targets held apart, pass `zip(xs, ys)`."
            )


def _common_lengths(sizes: dict[str, np.ndarray]) -> np.ndarray:
    (first, lengths), *others = sizes.items()
    for name, size in others:
        if (differ := np.flatnonzero(size != lengths)).size:
            i = differ[0]
            raise ValueError(
                f"An example's sequences must be equally long: example {i}{first} has {lengths[i]} steps, and "
                f"example {i}{name} {size[i]}. `pad_sequences` and `bucket_batches` take `length=` to say which counts."
            )
    return lengths


def _dtype(arrays: list[np.ndarray]) -> np.dtype:
    """An empty list reads as float64, which must not turn its neighbours' tokens into floats."""
    return np.result_type(*({array.dtype for array in arrays if array.size} or {arrays[0].dtype}))
