"""safetensors and npz: flat files of named arrays."""

from __future__ import annotations

import io
import zipfile
from typing import Any

import numpy as np

from funcrnn.interop.errors import Refusal
from funcrnn.interop.files.source import LazyArray, ModelFile, check_count, open_member

_MAX_NPY_HEADER = 10_000


def read_safetensors(source: ModelFile) -> tuple[dict[str, LazyArray], dict[str, str]]:
    """The arrays and the metadata."""
    import safetensors

    file: Any = source.enter_context(safetensors.safe_open(source.path, framework="numpy"))
    names = file.offset_keys()
    check_count(len(names), "tensors")

    def read(name: str) -> np.ndarray:
        declared = file.get_slice(name)
        if declared.get_dtype().startswith(("F4", "F6_", "F8_")):
            raise Refusal(f"{name!r} has the type {declared.get_dtype()}; convert the model to 16 bits or more")
        source.reserve(name, declared.get_shape(), 8 if declared.get_dtype().endswith("64") else 4)
        return file.get_tensor(name)

    return {name: LazyArray(read, name) for name in names}, file.metadata() or {}


def read_npz(source: ModelFile) -> dict[str, LazyArray]:
    archive = source.archive()
    members = [name for name in archive.namelist() if name.endswith(".npy") and not name.startswith("__MACOSX/")]
    numeric = [name for name in members if _npy_header(archive, name)[1].kind in "biufc"]

    def read(name: str) -> np.ndarray:
        shape, dtype = _npy_header(archive, name)
        source.reserve(name, shape, dtype.itemsize)
        with open_member(archive, name) as member:
            return np.lib.format.read_array(member, allow_pickle=False)

    if members and not numeric:
        raise Refusal("it holds only pickled objects or text; save the arrays with `np.savez(path, **state_dict)`")
    return {name.removesuffix(".npy"): LazyArray(read, name) for name in numeric}


def _npy_header(archive: zipfile.ZipFile, name: str) -> tuple[tuple[int, ...], np.dtype]:
    with open_member(archive, name) as member:
        head = io.BytesIO(member.read(_MAX_NPY_HEADER))
    first_version = np.lib.format.read_magic(head) == (1, 0)
    read = np.lib.format.read_array_header_1_0 if first_version else np.lib.format.read_array_header_2_0
    shape, _, dtype = read(head)
    return shape, dtype
