"""Loads the native libraries that were built when funcrnn was installed, and tells XLA about them."""

from __future__ import annotations

import ctypes
import functools
import os
import pathlib
import sys
from collections.abc import Iterable

import jax
import numpy as np

GENERATED, ROUTINE, PARALLEL = "funcrnn_generated_loop", "funcrnn_routine", "funcrnn_parallel_loop"
TARGETS = {"cpu": GENERATED, "cuda": "funcrnn_cuda_loop"}
_PLATFORMS = {"cpu": "cpu", "cuda": "CUDA"}
_FOLDERS = {"cpu": ("runtime",), "cuda": ("targets", "cuda")}
_SYMBOLS = {
    "cpu": {target: {"execute": target} for target in (GENERATED, ROUTINE, PARALLEL)},
    "cuda": {TARGETS["cuda"]: {"initialize": "funcrnn_cuda_initialize", "execute": TARGETS["cuda"]}},
}


@functools.cache
def register(room: str) -> ctypes.CDLL | str:
    """The library of "cpu" or "cuda", with its FFI target registered; or the reason why there is none."""
    path = os.environ.get(f"FUNCRNN_{room.upper()}_LIBRARY") or _installed_file(room, f"libfuncrnn_{room}.so")
    if path is None:
        return _why_not_built()
    try:
        library = ctypes.CDLL(os.fspath(path))
        for target, stages in _SYMBOLS[room].items():
            handlers = {stage: jax.ffi.pycapsule(getattr(library, symbol)) for stage, symbol in stages.items()}
            jax.ffi.register_ffi_target(target, handlers, platform=_PLATFORMS[room])
    except (OSError, AttributeError, jax.errors.JaxRuntimeError) as error:
        return f"the native library does not load: {error}"
    return library


def as_words(names: Iterable[str]) -> np.ndarray:
    """Names as an attribute of a native call. Each ends with a zero."""
    text = b"".join(name.encode() + b"\0" for name in names)
    return np.frombuffer(text + bytes(-len(text) % 8), np.int64)


def _why_not_built() -> str:
    """cmake/install.cmake leaves a record of each build that failed."""
    record = _installed_file("cpu", "build_failure.txt")
    if record is None:
        return "the native library was not built; install funcrnn with pip, which builds it"
    causes = "; ".join(record.read_text("utf-8", errors="replace").splitlines())
    return f"the native library was not built when funcrnn was installed: {causes!r}. Mend that, and install it again"


def _installed_file(room: str, name: str) -> pathlib.Path | None:
    # An editable install keeps the library apart from the sources, in another folder of one of the packages above it.
    parts = ["funcrnn", "engine", *_FOLDERS[room]]
    for depth in (2, 1):
        for folder in sys.modules[".".join(parts[:depth])].__path__:
            if (path := pathlib.Path(folder, *parts[depth:], name)).is_file():
                return path
    return None
