"""Respells writes to a large array whose derivative, as JAX takes it, would pass over the whole array.

One is a write that is kept or not, `where(hit, log.at[i].set(x), log)`: it becomes a write that is dropped unless
`hit`. The other is a write to several places that might be the same: all but the last of equal places are dropped.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from funcrnn.engine.graph.nodes import GraphNode, StepGraph, Var
from funcrnn.engine.graph.patches import is_large, is_uniform

_SCATTERS = ("scatter", "scatter-add", "scatter-sub")
_MOST_PLACES = 64  # Each is compared with every other.


def with_cheap_writes(graph: StepGraph, *operands: Any) -> list[Any]:
    """The graph's outputs."""
    writes: dict[GraphNode, Sequence[Any]] = {}  # with their operands

    def history(var: Var) -> list[Var]:
        """The value, and what it was before each of the writes that made it."""
        node = graph.producer.get(var)
        return [var, *history(node.inputs[0])] if node in writes else [var]

    def apply(node: GraphNode, *values: Any) -> Sequence[Any]:
        if not any(map(is_large, node.outputs)):
            return node.apply(*values)
        if _can_be_dropped(node) or node.name == "dynamic_update_slice":
            writes[node] = values
            return _write(node, values, None)
        if node.name != "select_n" or node.inputs[0].dtype != jnp.bool_ or not is_uniform(graph, node.inputs[0]):
            return node.apply(*values)
        histories = [history(var) for var in node.inputs[1:]]
        common = next((var for var in histories[0] if var in histories[1]), None)
        made = [[graph.producer[var] for var in own[: own.index(common)]] for own in histories] if common else []
        if not any(made):
            return node.apply(*values)
        which, array = jnp.ravel(values[0])[0], writes[(made[0] or made[1])[-1]][0]
        for chosen, own in zip((~which, which), made, strict=True):
            for write in reversed(own):
                (array,) = _write(write, (array, *writes[write][1:]), chosen)
        return [array]

    return graph(*operands, apply=apply)


def _can_be_dropped(node: GraphNode) -> bool:
    """Whether it is a scatter that an index out of range turns off. That of `a.at[:].add(x)` has no index at all."""
    if node.name not in _SCATTERS:
        return False
    return node.params["mode"] == lax.GatherScatterMode.FILL_OR_DROP and node.inputs[1].shape[-1] > 0


def _write(node: GraphNode, values: Sequence[Any], only_if: Any) -> Sequence[Any]:
    if node.name == "dynamic_update_slice":
        array, update, *starts = values
        if only_if is not None:
            old = lax.dynamic_slice_p.bind(array, *starts, slice_sizes=node.inputs[1].shape)
            update = lax.select(only_if, update, old)
        return node.apply(array, update, *starts)
    array, indices, updates = values
    nowhere = jnp.iinfo(node.inputs[1].dtype).max
    if nowhere < max(node.outputs[0].shape):
        indices, nowhere = jnp.asarray(indices, jnp.int32), jnp.iinfo(jnp.int32).max
    changes = {"indices_are_sorted": False}
    if only_if is not None:
        indices = jnp.where(only_if, indices, nowhere)
    if _may_be_made_unique(node):
        indices = jnp.where(_is_overwritten(indices)[..., None], nowhere, indices)
        changes["unique_indices"] = True
    return node.apply(array, indices, updates, **changes)


def _may_be_made_unique(node: GraphNode) -> bool:
    """For a list of single places, perhaps one list for each member of a `vmap`. Windows could overlap in part."""
    numbers, (*lists, _) = node.params["dimension_numbers"], node.inputs[1].shape
    are_points = set(numbers.scatter_dims_to_operand_dims) <= set(numbers.inserted_window_dims)
    is_list = bool(lists) and tuple(numbers.scatter_indices_batching_dims) == tuple(range(len(lists) - 1))
    is_plain = node.name == "scatter" and not node.params["unique_indices"]
    return is_plain and are_points and is_list and lists[-1] <= _MOST_PLACES


def _is_overwritten(indices: Any) -> jax.Array:
    order = jnp.arange(indices.shape[-2], dtype=jnp.int32)
    same = (indices[..., :, None, :] == indices[..., None, :, :]).all(-1)
    return (same & jnp.broadcast_to(order[:, None] < order[None, :], same.shape)).any(-1)
