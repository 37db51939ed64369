"""A model's inputs as a tuple or dict of arrays, of which some may have no time axis."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from funcrnn.cell import PyTree
from funcrnn.data.arrays import as_array, check_not_grouped
from funcrnn.data.examples import is_list_of_numbers


def leading_sequence(xs: PyTree, time_axis: int = 1) -> Any:
    """The leaf that says how many steps there are.

    That is one with axes for time and features, if there is one; then tokens; and else the longest.
    """

    def rank(leaf: Any) -> tuple[bool, bool, int]:
        steps = leaf.shape[time_axis] if leaf.ndim > time_axis else 0
        has_features = leaf.ndim > time_axis + 1
        return has_features and steps > 1, not jnp.issubdtype(leaf.dtype, jnp.inexact) and steps > 1, steps

    leaves = jax.tree.leaves(xs)
    return leaves[0] if len(leaves) == 1 else max(leaves, key=rank)


def on_every_step(xs: PyTree) -> tuple[PyTree, tuple[bool, ...]]:
    """A batch of inputs as (B, T, ...) throughout, and which leaves had to be repeated for that.

    A leaf has no time if it is (B,), (B, S) with S other than T, or (B, 1, ...). Floats of (B,) are one feature.
    """
    leaves, structure = jax.tree.flatten(xs)
    rows, steps = leading_sequence(xs).shape[:2]
    timeless = tuple(leaf.shape[1:2] != (steps,) for leaf in leaves)

    def repeated(leaf: Any) -> Any:
        if leaf.ndim > 2 and leaf.shape[1] != 1:
            raise ValueError(
                f"A model's sequences must be equally long; received inputs of shapes {[x.shape for x in leaves]}. "
                "An input with no time axis is (examples,), (examples, features) or (examples, 1, ...)."
            )
        if leaf.ndim == 1 and jnp.issubdtype(leaf.dtype, jnp.inexact):
            leaf = leaf[:, None]
        one_step = leaf if leaf.ndim > 2 else leaf[:, None]
        library = np if isinstance(leaf, np.ndarray) else jnp
        return library.broadcast_to(one_step, (rows, steps, *one_step.shape[2:]))

    spread = (repeated(leaf) if flag else leaf for leaf, flag in zip(leaves, timeless, strict=True))
    return structure.unflatten(spread), timeless


@contextlib.contextmanager
def advising_on_time_axes(xs: PyTree) -> Iterator[None]:
    """If a model fails on a batch with a leaf that may have been mistaken for a sequence, the error says so."""
    try:
        yield
    except (ValueError, TypeError) as error:
        leading = leading_sequence(xs)
        for path, leaf in jax.tree.leaves_with_path(xs):
            if leaf is not leading and leaf.shape == leading.shape[:2] and jnp.issubdtype(leaf.dtype, jnp.inexact):
                error.add_note(
                    f"The input {jax.tree_util.keystr(path)} was taken for a sequence, since it has {leaf.shape[1]} "
                    "columns and there are as many steps. If those are features with no time axis, pass `x[:, None]`."
                )
        raise


def is_ragged(xs: Any) -> bool:
    """A list of examples; or a tuple or dict that holds a list with a sequence for each example."""
    if isinstance(xs, list):
        return True
    lists = filter(_is_list, jax.tree.leaves(xs, is_leaf=_is_list))
    return any(not is_list_of_numbers(part) or len({np.shape(item) for item in part}) > 1 for part in lists)


def ragged_inputs(xs: Any) -> list[PyTree]:
    """The inputs of each example. A vector with no time gets a time axis of length one, so that it is not padded."""
    check_not_grouped(xs)
    examples = _by_example(xs) if isinstance(xs, tuple | dict) else list(xs)
    if not examples or len(jax.tree.leaves(examples[0], is_leaf=is_list_of_numbers)) == 1:
        return examples
    examples = [jax.tree.map(_as_input, example, is_leaf=is_list_of_numbers) for example in examples]
    lengths = [steps_of_example(example) for example in examples]

    def with_time_axis(*column: np.ndarray) -> list[np.ndarray]:
        shapes = {array.shape for array in column}
        is_vector = len(shapes) == 1 and column[0].ndim == 1 and set(lengths) != {len(column[0])}
        is_timed = all(array.shape[:1] in ((), (1,), (n,)) for array, n in zip(column, lengths, strict=True))
        if not is_vector and not is_timed:
            raise ValueError(
                "The sequences of one example must be equally long, and an input with no time must have one shape; "
                f"received lengths {lengths[:8]} beside shapes {[array.shape for array in column[:8]]}."
            )
        return [array[None] if is_vector else array for array in column]

    return _by_example(jax.tree.map(with_time_axis, *examples))


def steps_of_example(xs: PyTree) -> int:
    leaves = jax.tree.leaves(xs, is_leaf=is_list_of_numbers)
    return len(leaves[0] if len(leaves) == 1 else leading_sequence(leaves, time_axis=0))


def _by_example(xs: PyTree) -> list[PyTree]:
    parts, structure = jax.tree.flatten(xs, is_leaf=_is_list)
    columns: list[Iterable[Any]] = [part if isinstance(part, list) else _as_input(part) for part in parts]
    if len(counts := {len(part) for part in parts}) > 1:
        raise ValueError(f"Each of the inputs needs the same number of examples; received {sorted(counts)}.")
    return [structure.unflatten(example) for example in zip(*columns, strict=True)]


def _as_input(leaf: Any) -> np.ndarray:
    return as_array(leaf, "The inputs")


def _is_list(node: Any) -> bool:
    return isinstance(node, list)
