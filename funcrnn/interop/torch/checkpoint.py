"""`torch.save` files, in the zip form and in the form from before PyTorch 1.6, read without PyTorch."""

from __future__ import annotations

import functools
import io
import mmap
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np

from funcrnn.interop.errors import Refusal
from funcrnn.interop.files.pickle import PickledObject, unpickle
from funcrnn.interop.files.source import LazyArray, ModelFile
from funcrnn.interop.network.contents import ModelContents
from funcrnn.interop.torch import layout
from funcrnn.interop.torch.search import TYPED_TENSOR, TensorSearch, numpy_parts

LEGACY_MAGIC = (0x1950A86A20F9469CFC6C).to_bytes(10, "little")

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
    if not any(member.CRC for member in archive.filelist):  # as after `set_crc32_options(False)`
        for member in archive.filelist:
            del member.CRC
    pickled = min((name for name in archive.namelist() if name.endswith("/data.pkl")), key=len)
    folder = pickled.removesuffix("data.pkl")
    if folder + "byteorder" in archive.namelist() and source.unzip(archive, folder + "byteorder") == b"big":
        raise Refusal("it was saved on a big-endian machine; load and save it with PyTorch on this one")
    root = unpickle(io.BytesIO(source.unzip(archive, pickled)))[0]

    @functools.cache
    def code(module: str) -> str:
        name = f"{folder}code/{module.replace('.', '/')}.py"
        return source.unzip(archive, name).decode() if name in archive.NameToInfo else ""

    search = TensorSearch(code)
    return _contents(source, search, root, functools.cache(lambda key: source.unzip(archive, f"{folder}data/{key}")))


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

    return _contents(source, TensorSearch(lambda _: ""), root, functools.cache(read))


def _contents(source: ModelFile, search: TensorSearch, root: Any, storage: Callable[[str], bytes]) -> ModelContents:
    search.visit(root, "", ())
    tensors = {name: each and LazyArray(_array, source, storage, name, each) for name, each in search.tensors.items()}
    return layout.contents(tensors, search.activations)


def _array(source: ModelFile, read_storage: Callable[[str], bytes], name: str, tensor: PickledObject) -> np.ndarray:
    if tensor.name.startswith("numpy."):
        return _numpy_array(source, name, tensor)
    reference, offset, shape, strides = tensor.arguments[:4]
    storage, metadata = reference.arguments, list(tensor.arguments[6:])
    dtype = _dtype(metadata.pop(0) if tensor.name == TYPED_TENSOR else storage[1])
    if any(metadata):
        raise Refusal(f"{name!r} is a lazily negated or conjugated view; save a `.clone()` of it")
    if len(storage) > 5 and storage[5] is not None:  # a view of a storage, before PyTorch 0.4
        offset += storage[5][1]
    if not source.reserve(name, shape, dtype.itemsize):
        return np.zeros(shape, dtype)
    data = read_storage(storage[2])
    try:
        return np.ndarray(shape, dtype, data, offset * dtype.itemsize, [n * dtype.itemsize for n in strides]).copy()
    except (TypeError, ValueError) as error:
        raise Refusal(f"{name!r} reaches past the end of its data; the file is truncated or damaged") from error


def _numpy_array(source: ModelFile, name: str, array: PickledObject) -> np.ndarray:
    """Older versions of PyTorch save a tensor on an XLA device as one of these."""
    data, dtype, shape, order = numpy_parts(array)
    if isinstance(data, PickledObject):  # how protocol 2 spells bytes
        data = data.arguments[0] if data.arguments else b""
    dtype = np.dtype(dtype.state[1] + dtype.arguments[0])
    source.reserve(name, shape, dtype.itemsize)
    flat = np.frombuffer(data.encode("latin1") if isinstance(data, str) else data, dtype)
    return flat.reshape(shape, order=order).astype(dtype.newbyteorder("="))


def _dtype(named: PickledObject) -> np.dtype:
    kind = named.name.rpartition(".")[2]
    if kind not in _DTYPES:
        raise Refusal(f"it holds a {kind!r}, which is not supported; convert the model to float32")
    return np.dtype(_DTYPES[kind])
