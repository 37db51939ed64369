"""Moves trees onto a mesh and back, and lets the processes of one run agree."""

from __future__ import annotations

from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from funcrnn.cell import PyTree
from funcrnn.values import is_traced


def copied(batch: PyTree) -> PyTree:
    """`batch` in memory of its own. JAX reads host memory in place and late, when a loader may have filled it again."""

    def copy(leaf: Any) -> Any:
        if is_traced(leaf) or (isinstance(leaf, jax.Array) and not _may_share_a_buffer(leaf)):
            return leaf
        return np.asarray(leaf).copy()

    return jax.tree.map(copy, batch)


def row_specs(tree: PyTree, axes: tuple[str, ...]) -> PyTree:
    """Splits the first axis of each leaf over `axes`. Scalars, and everything if there are no axes, are replicated."""
    return jax.tree.map(lambda leaf: PartitionSpec(axes) if axes and np.ndim(leaf) else PartitionSpec(), tree)


def dividing_axes(tree: PyTree, mesh: Mesh) -> tuple[str, ...]:
    """The mesh's axes if the rows divide evenly between its devices, else none: each device then takes them all."""
    shapes = [np.shape(leaf) for leaf in jax.tree.leaves(tree) if np.ndim(leaf)]
    if len({shape[0] for shape in shapes}) > 1:
        raise ValueError(f"With a mesh, each array of the batch and the state must start with B; got shapes {shapes}.")
    return tuple(mesh.axis_names) if shapes and shapes[0][0] % mesh.size == 0 else ()


def placed(tree: PyTree, mesh: Mesh, axes: tuple[str, ...] = ()) -> PyTree:
    """`tree` on the mesh. Every process holds all of it, and keeps only what belongs to its own devices."""

    def place(leaf: Any, spec: PartitionSpec) -> jax.Array:
        sharding = NamedSharding(mesh, spec)
        if sharding.is_fully_addressable or _spans_processes(leaf):
            return jax.device_put(leaf, sharding)
        whole = np.asarray(leaf)
        return jax.make_array_from_callback(whole.shape, sharding, lambda index: whole[index])

    return jax.tree.map(place, tree, row_specs(tree, axes))


def local(tree: PyTree) -> PyTree:
    """`tree` whole, on one device of this process. If it is sharded between processes, all must call this."""

    def fetch(leaf: Any) -> Any:
        if not isinstance(leaf, jax.Array) or len(leaf.sharding.device_set) == 1:
            return leaf
        if leaf.is_fully_replicated:
            return leaf.addressable_data(0)
        whole = multihost_utils.process_allgather(leaf, tiled=True) if _spans_processes(leaf) else jax.device_get(leaf)
        return jax.device_put(whole)

    return jax.tree.map(fetch, tree)


def of_every_process(number: int, mesh: Mesh | None) -> list[int]:
    """The number that each process passed. It waits for them all."""
    return multihost_utils.process_allgather(np.int32(number)).ravel().tolist() if is_shared(mesh) else [number]


def is_shared(mesh: Mesh | None) -> bool:
    return mesh is not None and mesh.is_multi_process


def _may_share_a_buffer(leaf: jax.Array) -> bool:
    on_host = leaf.is_fully_addressable and all(device.platform == "cpu" for device in leaf.devices())
    return on_host and len(leaf.devices()) == 1 and leaf.ndim > 0 and isinstance(leaf.dtype, np.dtype)


def _spans_processes(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array) and not leaf.is_fully_addressable
