"""Tells a file's format from its content."""

from __future__ import annotations

import contextlib
import os
import pathlib
from collections.abc import Callable, Iterator

from funcrnn.interop import array_files, keras_archive, keras_h5, onnx_file, tfjs, torch_file
from funcrnn.interop.errors import Refusal, about, as_damage
from funcrnn.interop.files import Contents, Source, as_text, first_bytes, refuse_placeholder

Path = str | os.PathLike[str]
Format = tuple[str, Callable[[Source], Contents]]

_READABLE = "safetensors, npz, torch.save, .keras, Keras .h5, TensorFlow.js model.json or ONNX"
_COMPRESSED = (b"\x1f\x8b", b"BZh", b"\xfd7zXZ", b"\x28\xb5\x2f\xfd", b"7z\xbc\xaf", b"Rar!")


@contextlib.contextmanager
def opened(path: Path) -> Iterator[tuple[str, Contents]]:
    """The format's name and the file's contents. Whatever goes wrong inside the block names the file."""
    given = pathlib.Path(path)
    with about(str(given)), Source(_model_in(given) if given.is_dir() else given) as source:
        name, read = ("Keras", keras_archive.read_folder) if _is_keras_folder(given) else _format(source)
        with as_damage(name):
            yield name, read(source)


def _is_keras_folder(path: pathlib.Path) -> bool:
    return (path / keras_archive.WEIGHTS).is_file() and (path / "config.json").is_file()


def _model_in(folder: pathlib.Path) -> pathlib.Path:
    if _is_keras_folder(folder):
        return folder / "config.json"
    if (folder / "model.json").is_file():
        return folder / "model.json"
    if (folder / "saved_model.pb").is_file():
        raise Refusal("it is a TensorFlow SavedModel, which cannot be read; save the model as .keras or .h5")
    raise Refusal("it is a folder with no model.json and no Keras model in it; pass the model's file")


def _format(source: Source) -> Format:
    if not source.path.is_file():
        raise Refusal("it is not a regular file")
    head = first_bytes(source.path)
    if not head:
        raise Refusal("the file is empty; save or download it again")
    refuse_placeholder(head, "it")
    if head.startswith(b"PK") and head[2:4] in (b"\x03\x04", b"\x05\x06"):
        with as_damage("zip"):
            return _zip_format(source.archive().namelist())
    if head.startswith(b"\x89HDF"):
        return "Keras HDF5", keras_h5.read
    if head[4:9] == b"\0\0\0\0{":
        return "safetensors", array_files.read_safetensors
    if torch_file.LEGACY_MAGIC in head[:32]:
        return "PyTorch", torch_file.read_legacy
    if as_text(head).startswith(("{", "[")):
        return "TensorFlow.js", tfjs.read
    if head.startswith(b"\x08"):  # a protocol buffer whose first field is the IR version
        return "ONNX", onnx_file.read
    raise Refusal(_why_unreadable(head))


def _zip_format(names: list[str]) -> Format:
    if any(name.endswith("/data.pkl") for name in names):
        return "PyTorch", torch_file.read_zip
    if any(name.rpartition("/")[2] == keras_archive.WEIGHTS for name in names):
        return "Keras", keras_archive.read_zip
    if any(name.endswith("/archive_format") for name in names):
        raise Refusal("it is a `torch.export` archive; save `torch.export.load(path).state_dict` with `torch.save`")
    if not names or any(name.endswith(".npy") for name in names):
        return "npz", array_files.read_npz
    raise Refusal(f"it is a zip of other files, such as {names[0]!r}; unpack it and pass the model's file")


def _why_unreadable(head: bytes) -> str:
    if head.startswith(_COMPRESSED) or head[257:262] == b"ustar":
        return "it is a compressed file or an archive; unpack it and pass the model's file"
    if head[4:8] in (b"TFL3", b"ORTM"):
        return "it is a TensorFlow Lite or ONNX Runtime model; pass the file that it was converted from"
    if head.startswith(b"\x93NUMPY"):
        return "it holds one unnamed array; read it with `np.load` and use `from_arrays`"
    if head.startswith(b"\x80"):
        return "it is a plain pickle, or a truncated PyTorch file; save the state dict with `torch.save`"
    return f"it is truncated, or not a {_READABLE} file: it begins {head[:8]!r}"
