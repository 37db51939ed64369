"""`torch.save` files, in the zip form and in the form from before PyTorch 1.6, read without PyTorch.

Only the records on the allow-list below are given a meaning: tensors, parameters, dicts and modules. The rest of a
checkpoint (arguments, schedulers, paths) is passed over.
"""

from __future__ import annotations

import functools
import io
import mmap
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np

from funcrnn.interop.errors import Refusal
from funcrnn.interop.files import pickle
from funcrnn.interop.files.pickle import PickledObject, unpickle
from funcrnn.interop.files.source import ModelFile, check_count, check_depth, unused_name
from funcrnn.interop.network.contents import ModelContents
from funcrnn.interop.torch import layout

LEGACY_MAGIC = (0x1950A86A20F9469CFC6C).to_bytes(10, "little")
MAX_NAME = 1000

_TYPED_TENSOR = "torch._utils._rebuild_tensor_v3"  # names its own type, since its storage has none
_TENSORS = {"torch._utils._rebuild_tensor", "torch._utils._rebuild_tensor_v2", _TYPED_TENSOR}
_PARAMETERS = {"torch._utils._rebuild_parameter", "torch._utils._rebuild_parameter_with_state"}
_DTYPES = {
    "DoubleStorage": np.float64,
    "FloatStorage": np.float32,
    "HalfStorage": np.float16,
    "BFloat16Storage": jnp.bfloat16,
    "LongStorage": np.int64,
    "IntStorage": np.int32,
    "ShortStorage": np.int16,
    "CharStorage": np.int8,
    "ByteStorage": np.uint8,
    "BoolStorage": np.bool_,
    "ComplexFloatStorage": np.complex64,
    "ComplexDoubleStorage": np.complex128,
    "QInt8Storage": np.int8,
    "QUInt8Storage": np.uint8,
    "QInt32Storage": np.int32,
    "UntypedStorage": np.uint8,
    **{name: getattr(jnp, name) for name in ("uint16", "uint32", "uint64", "float8_e4m3fn", "float8_e5m2")},
}


def read_zip(source: ModelFile) -> ModelContents:
    archive = source.archive()
    pickled = min((name for name in archive.namelist() if name.endswith("/data.pkl")), key=len)
    folder = pickled.removesuffix("data.pkl")
    if folder + "byteorder" in archive.namelist() and source.unzip(archive, folder + "byteorder") == b"big":
        raise Refusal("it was saved on a big-endian machine; load and save it with PyTorch on this one")
    root = unpickle(io.BytesIO(source.unzip(archive, pickled)))[0]
    return _contents(source, root, functools.cache(lambda key: source.unzip(archive, f"{folder}data/{key}")))


def read_legacy(source: ModelFile) -> ModelContents:
    """Five pickles (magic, version, system, the object, its storages' keys), then each storage after its length."""
    stream = source.enter_context(mmap.mmap(source.open().fileno(), 0, access=mmap.ACCESS_READ))
    _, _, _, (root, storages), (keys, _) = (unpickle(stream) for _ in range(5))
    itemsizes = {storage[2]: _dtype(storage[1]).itemsize for storage in storages if storage[0] == "storage"}
    spans = {}
    for key in keys:
        size = itemsizes[key] * int.from_bytes(stream.read(8), "little")
        spans[key] = (stream.tell(), size)
        stream.seek(size, io.SEEK_CUR)

    def read(key: str) -> bytes:
        start, size = spans[key]
        return stream[start : start + source.reserve(f"storage {key}", [size])]

    return _contents(source, root, functools.cache(read))


def _contents(source: ModelFile, root: Any, read_storage: Callable[[str], bytes]) -> ModelContents:
    search = _TensorSearch()
    search.visit(root, "", ())
    tensors = {
        name: functools.partial(_array, source, read_storage, name, record) for name, record in search.tensors.items()
    }
    return layout.contents(tensors, search.activations)


class _TensorSearch:
    """Finds the tensors in a checkpoint, and names each by its path."""

    def __init__(self) -> None:
        self.tensors: dict[str, PickledObject] = {}
        self.activations: dict[str, str] = {}
        self._visits = 0

    def visit(self, value: Any, name: str, ancestors: tuple[int, ...]) -> None:
        if isinstance(value, PickledObject) and value.name in _PARAMETERS:
            value = value.arguments[0]
        if (
            isinstance(value, PickledObject) and value.name == "torch._tensor._rebuild_from_type_v2"
        ):  # it had attributes
            value = value.arguments[0](*value.arguments[2])
        if isinstance(value, PickledObject) and value.name in _TENSORS:
            self.tensors[unused_name(name, self.tensors)] = value
            return check_count(len(self.tensors), "tensors")
        check_depth(len(ancestors))
        for key, child in self._children(value, name):
            self._visits += 1
            if self._visits > pickle.MAX_OPERATIONS:
                raise Refusal(f"it unfolds to more than the limit of {pickle.MAX_OPERATIONS:,} values")
            if isinstance(child, (list, tuple, dict, PickledObject)) and id(child) not in (*ancestors, id(value)):
                self.visit(child, _join(name, key), (*ancestors, id(value)))

    def _children(self, value: Any, name: str) -> Any:
        if isinstance(value, (list, tuple)):
            return enumerate(value)
        if isinstance(value, dict):
            return value.items()
        if not isinstance(value, PickledObject):
            return ()
        if value.name == "collections.OrderedDict" and value.arguments:  # as Python 2 wrote it
            return value.arguments[0]
        state = value.state if isinstance(value.state, dict) else {}
        if state.get("nonlinearity") in ("tanh", "relu"):
            self.activations[name] = state["nonlinearity"]
        if _is_module(value):
            parts = (state.get(part) for part in ("_parameters", "_buffers", "_modules"))
            return (
                item
                for part in parts
                for item in (part.items if isinstance(part, PickledObject) else part or {}).items()
            )
        if value.name.startswith("__torch__."):  # TorchScript
            return (item for item in state.items() if item[0] != "_flat_weights")
        if value.name == "torch._dynamo.eval_frame.OptimizedModule":  # from `torch.compile`
            return [("_orig_mod", value.arguments[0])]
        return [*value.items.items(), *(item for item in state.items() if _is_module(item[1]))]


def _is_module(value: Any) -> bool:
    return isinstance(value, PickledObject) and isinstance(value.state, dict) and "_modules" in value.state


def _join(prefix: str, key: Any) -> str:
    key = key if isinstance(key, (str, int)) else "?"
    if len(prefix) + len(str(key)) > MAX_NAME:
        raise Refusal(f"it holds a name of more than {MAX_NAME:,} characters")
    return f"{prefix}.{key}" if prefix else str(key)


def _array(source: ModelFile, read_storage: Callable[[str], bytes], name: str, tensor: PickledObject) -> np.ndarray:
    reference, offset, shape, strides = tensor.arguments[:4]
    storage, metadata = reference.arguments, list(tensor.arguments[6:])
    dtype = _dtype(metadata.pop(0) if tensor.name == _TYPED_TENSOR else storage[1])
    if any(metadata):
        raise Refusal(f"{name!r} is a lazily negated or conjugated view; save a `.clone()` of it")
    if len(storage) > 5 and storage[5] is not None:  # a view of a storage, before PyTorch 0.4
        offset += storage[5][1]
    if not source.reserve(name, shape, dtype.itemsize):
        return np.zeros(shape, dtype)
    data = read_storage(storage[2])
    if not all(isinstance(n, int) and n >= 0 for n in (offset, *strides)):
        raise Refusal(f"{name!r} has a negative offset or stride; the file is damaged")
    last = offset + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    if (last + 1) * dtype.itemsize > len(data):
        raise Refusal(f"{name!r} reaches past the end of its data; the file is truncated or damaged")
    return np.ndarray(shape, dtype, data, offset * dtype.itemsize, [n * dtype.itemsize for n in strides]).copy()


def _dtype(named: PickledObject) -> np.dtype:
    kind = named.name.rpartition(".")[2]
    if kind not in _DTYPES:
        raise Refusal(f"it holds a {kind!r}, which is not supported; convert the model to float32")
    return np.dtype(_DTYPES[kind])
