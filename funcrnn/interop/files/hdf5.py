"""Walks an HDF5 file without leaving it: HDF5 can link to, and keep data in, any other file."""

from __future__ import annotations

import dataclasses
from typing import Any

import jax.numpy as jnp
import numpy as np

from funcrnn.interop.errors import Refusal
from funcrnn.interop.files.source import LazyArray, ModelFile, check_count, check_depth, require


@dataclasses.dataclass(frozen=True)
class HDF5Index:
    """Everything by its path, which has no leading slash. The root is ""."""

    arrays: dict[str, LazyArray]
    datasets: dict[str, Any]
    attributes: dict[str, Any]

    def text(self, group: str, attribute: str) -> str | None:
        attributes = self.attributes.get(group, {})
        return _texts(attributes, attribute)[0] if attribute in attributes else None

    def names(self, group: str, attribute: str) -> list[str] | None:
        """A list of names. Keras splits a long one over attributes numbered from 0."""
        attributes = self.attributes.get(group, {})
        parts = [attribute] if attribute in attributes else []
        while attribute not in attributes and f"{attribute}{len(parts)}" in attributes:
            parts.append(f"{attribute}{len(parts)}")
        return [name for part in parts for name in _texts(attributes, part)] if parts else None

    def position(self, array: str) -> int:
        """Where an array's header lies in the file: all that is left of the order in which it was written."""
        return _h5py().h5o.get_info(self.datasets[array].id).addr


def _h5py() -> Any:
    return require("h5py", "Reading a Keras file", "'funcrnn[keras]'")


def read(source: ModelFile, file: Any) -> HDF5Index:
    h5py, tree = _h5py(), HDF5Index({}, {}, {})

    def visit(group: Any, path: tuple[str, ...]) -> None:
        steps = _join(path).split("/")
        check_depth(len(steps))
        for end in range(1, len(steps)):  # a name with backslashes stands for groups that are not in the file
            tree.attributes.setdefault("/".join(steps[:end]), {})
        tree.attributes[_join(path)] = group.attrs
        for key in group:
            name = _join((*path, key))
            check_count(len(tree.arrays) + len(tree.attributes), "groups and arrays")
            if group.id.links.get_info(key.encode()).type != h5py.h5l.TYPE_HARD:
                raise Refusal(f"{name!r} is a link to somewhere else, which Keras does not write")
            node = group[key]
            if isinstance(node, h5py.Group):
                visit(node, (*path, key))
            elif isinstance(node, h5py.Dataset) and (node.dtype.kind in "biufc" or _is_bfloat16(node)):
                tree.arrays[name], tree.datasets[name] = LazyArray(_array, source, name, node), node

    visit(source.enter_context(h5py.File(file, "r")), ())
    return tree


def _join(path: tuple[str, ...]) -> str:
    return "/".join(path).replace("\\", "/")  # some versions of Keras wrote backslashes on Windows


def _texts(attributes: Any, name: str) -> list[str]:
    declared = attributes.get_id(name)
    if 0 in declared.shape:
        return []
    if not _h5py().check_string_dtype(declared.dtype):  # reading a damaged type can crash the HDF5 library
        raise Refusal(f"its attribute {name!r} is not text; the file is damaged")
    return [value.decode() if isinstance(value, bytes) else str(value) for value in np.ravel(attributes[name])]


def _is_bfloat16(dataset: Any) -> bool:
    return dataset.dtype == np.dtype("V2")


def _array(source: ModelFile, name: str, dataset: Any) -> np.ndarray:
    if dataset.external or dataset.is_virtual:
        raise Refusal(f"{name!r} keeps its data in another file, which Keras does not write")
    source.reserve(name, dataset.shape, dataset.dtype.itemsize)
    if dataset.chunks:
        source.reserve(name, dataset.chunks, dataset.dtype.itemsize)
    array = np.asarray(dataset[()])
    return array.view(jnp.bfloat16) if _is_bfloat16(dataset) else array
