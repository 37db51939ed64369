"""Tells which reader a source is for: a live object by its class, a file by its content."""

from __future__ import annotations

import contextlib
import functools
import os
import pathlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NoReturn

from funcrnn.interop.audio import guitarml, nam, rtneural
from funcrnn.interop.errors import Refusal, about, as_damage
from funcrnn.interop.files import arrays, unreadable
from funcrnn.interop.files.source import LazyArray, ModelFile, ascii_start, first_bytes, read_json, refuse_placeholder
from funcrnn.interop.keras import archive as keras_archive
from funcrnn.interop.keras import h5, tfjs
from funcrnn.interop.keras import live as keras_live
from funcrnn.interop.network.contents import Choices, ModelContents
from funcrnn.interop.onnx import read as onnx_file
from funcrnn.interop.torch import checkpoint
from funcrnn.interop.torch import layout as torch_layout
from funcrnn.interop.torch import live as torch_live
from funcrnn.interop.transformers import folder as transformers_folder

Format = tuple[str, Callable[[ModelFile], ModelContents]]

_READABLE = "safetensors, npz, torch.save, .keras, Keras .h5, TensorFlow.js model.json, ONNX or audio model"
_AUDIO_FORMATS = {
    ("in_shape", "layers"): ("RTNeural", rtneural.contents),
    ("model_data",): ("GuitarML", guitarml.contents),
    ("architecture", "config"): ("Neural Amp Modeler", nam.contents),
}


@contextlib.contextmanager
def opened(source: Any) -> Iterator[tuple[str, ModelContents]]:
    """The format's name and the model's contents. Whatever goes wrong inside the block names the source."""
    if isinstance(source, (str, os.PathLike)):
        yield from _opened_file(pathlib.Path(source))
    elif is_model(source):
        with about(f"this {type(source).__name__}"):
            is_keras = not isinstance(source, Mapping) and keras_live.library_of(source)
            yield type(source).__name__, (keras_live if is_keras else torch_live).contents(source)
    else:
        raise TypeError(
            f"expected a path, a state dict, or a PyTorch or Keras model; got a {type(source).__name__}. "
            "For a cell of Flax, Equinox or Haiku, use `from_module`."
        )


def is_model(source: Any) -> bool:
    return isinstance(source, Mapping) or comes_from(source, "torch", "keras", "tf_keras")


def comes_from(source: Any, *packages: str) -> bool:
    return any(f"{owner.__module__}.".startswith(f"{name}.") for owner in type(source).__mro__ for name in packages)


def _opened_file(given: pathlib.Path) -> Iterator[tuple[str, ModelContents]]:
    with about(str(given)):
        path, known = _model_in(given) if given.is_dir() else (given, None)
        with ModelFile(path) as source:
            name, read = known or _format(source)
            with as_damage(name):
                yield name, read(source)


def _model_in(folder: pathlib.Path) -> tuple[pathlib.Path, Format | None]:
    """The file to start from, and the format if only the folder tells it."""
    names = sorted(os.listdir(folder))
    if keras_archive.WEIGHTS in names and "config.json" in names:
        return folder / "config.json", ("Keras", keras_archive.read_folder)
    if "model.json" in names:
        return folder / "model.json", None
    if transformers_folder.is_model(names):
        return folder / "config.json", ("Transformers", functools.partial(transformers_folder.read, _arrays_in))
    unreadable.refuse_by_names(names)
    raise Refusal(
        f"it is a folder with no model.json and no Keras or Transformers model in it; "
        f"pass the model's file, of {names[:8]}"
    )


def _arrays_in(source: ModelFile) -> dict[str, LazyArray]:
    name, read = _format(source)
    with as_damage(name):
        return read(source).arrays


def _format(source: ModelFile) -> Format:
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
        return "Keras HDF5", h5.read
    if head[4:9] == b"\0\0\0\0{":
        return "safetensors", _read_safetensors
    if checkpoint.LEGACY_MAGIC in head[:32]:
        return "PyTorch", checkpoint.read_legacy
    unreadable.refuse_by_content(head)
    if ascii_start(head).startswith((b"{", b"[")):
        return _json_format(read_json(source.path))
    if head.startswith(b"\x08"):  # a protocol buffer whose first field is the IR version
        return "ONNX", onnx_file.read
    unreadable.refuse_by_names([source.path.name])
    raise Refusal(f"it is truncated, or not a {_READABLE} file: it begins {head[:8]!r}")


def _json_format(document: Any) -> Format:
    keys = document if isinstance(document, dict) else {}
    if "weightsManifest" in keys:
        return "TensorFlow.js", lambda source: tfjs.read(source, document)
    if audio := [entry for marks, entry in _AUDIO_FORMATS.items() if all(mark in keys for mark in marks)]:
        name, contents = audio[0]
        return name, lambda _: contents(document)
    unreadable.refuse_by_keys(document)
    raise Refusal(
        "this JSON has no `weightsManifest`, and is not RTNeural's, GuitarML's or Neural Amp Modeler's; "
        "pass the file that holds the model's weights"
    )


def _zip_format(names: list[str]) -> Format:
    if any(name.endswith("/data.pkl") for name in names):
        return "PyTorch", checkpoint.read_zip
    if any(name.rpartition("/")[2] == keras_archive.WEIGHTS for name in names):
        return "Keras", keras_archive.read_zip
    unreadable.refuse_by_names(name for name in names if not name.endswith(".npy"))
    if not names or any(name.endswith(".npy") for name in names):
        return "npz", lambda source: torch_layout.contents(arrays.read_npz(source))
    raise Refusal(f"it is a zip of other files, such as {names[0]!r}; unpack it and pass the model's file")


def _read_safetensors(source: ModelFile) -> ModelContents:
    tensors, metadata = arrays.read_safetensors(source)
    if "funcrnn" in metadata:
        return ModelContents(tensors, _refuse_ours, model=_refuse_ours)
    return torch_layout.contents(tensors)


def _refuse_ours(*_: Choices) -> NoReturn:
    raise Refusal("it was written by funcrnn; read it with `fr.load`, or with `fr.load_model` if it is a whole model")
