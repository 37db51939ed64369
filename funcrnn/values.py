"""What every part asks of arrays, plain values and trees of them."""

from __future__ import annotations

import numbers
from collections.abc import Callable, Collection, Iterable
from typing import Any

import jax
import jax.core
import jax.numpy as jnp
import numpy as np


def is_array(value: Any) -> bool:
    return isinstance(value, jax.Array | jax.core.Tracer | np.ndarray | np.generic)


def is_traced(value: Any) -> bool:
    return isinstance(value, jax.core.Tracer)


def is_key(value: Any) -> bool:
    return isinstance(value, jax.Array) and jnp.issubdtype(value.dtype, jax.dtypes.prng_key)


def is_integer(value: Any) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)


def check_choice(name: str, value: Any, choices: Collection[Any], owner: str | None = None) -> None:
    if not any(value is choice or (isinstance(value, str) and value == choice) for choice in choices):
        subject = f"{owner}: `{name}`" if owner else name
        raise ValueError(f"{subject} must be one of {', '.join(map(repr, choices))}; received {value!r}.")


def over_features(per_row: jax.Array, like: jax.Array) -> jax.Array:
    """A value for each row, with an axis of size 1 for each of the further axes of `like`."""
    return jnp.expand_dims(per_row, tuple(range(per_row.ndim, like.ndim)))


def by_row(chosen: jax.Array, these: Any, others: Any) -> Any:
    """`jnp.where` on pytrees, with `chosen` along the leading axes."""
    return jax.tree.map(lambda a, b: jnp.where(over_features(chosen, a), a, b), these, others)


def varying_axes(tree: Any) -> frozenset[Any]:
    """The mesh axes along which any of its arrays differs, inside `shard_map`."""
    arrays = (leaf for leaf in jax.tree.leaves(tree) if isinstance(leaf, jax.Array))
    return frozenset().union(*(jax.typeof(array).manual_axis_type.varying for array in arrays))


def vary(tree: Any, axes: frozenset[Any]) -> Any:
    """Marks each array as differing along these mesh axes."""

    def marked(leaf: Any) -> Any:
        missing = axes - varying_axes(leaf)
        return jax.lax.pcast(leaf, tuple(missing), to="varying") if missing and is_array(leaf) else leaf

    return jax.tree.map(marked, tree) if axes else tree


def partition(tree: Any, is_chosen: Callable[[Any], bool]) -> tuple[list[Any], Callable[[Iterable[Any]], Any]]:
    """The chosen leaves, and a function that gives the tree with others in their places. It keeps none of them."""
    leaves, structure = jax.tree.flatten(tree)
    rest = {i: leaf for i, leaf in enumerate(leaves) if not is_chosen(leaf)}

    def rebuilt(chosen: Iterable[Any]) -> Any:
        chosen = iter(chosen)
        return structure.unflatten(rest[i] if i in rest else next(chosen) for i in range(structure.num_leaves))

    return [leaf for i, leaf in enumerate(leaves) if i not in rest], rebuilt


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def round_up(a: int, multiple: int) -> int:
    return ceil_div(a, multiple) * multiple
