"""Loads a library that a C compiler has built. The work is done by native/loader.cc, which XLA's calls use too."""

from __future__ import annotations

import contextlib
import ctypes
import hashlib
import os
import pathlib
import weakref
from typing import Any

import numpy as np

from funcrnn.engine.program.unfit import Unfit
from funcrnn.engine.runtime import cache, installed

_LONGEST_MESSAGE = 600


class CompilerError(Unfit):
    """There is no C compiler, or it failed, or what it built does not load."""


class Library:
    """Stays loaded while this object lives. Raises `CompilerError`.

    `words` is the form in which XLA's program carries it: a digest, the size, and the bytes.
    """

    def __init__(self, content: bytes) -> None:
        if isinstance(native := installed.register("cpu"), str):
            raise CompilerError(native)
        self._native = native
        digest, size = hashlib.sha256(content).digest()[:16], np.int64(len(content)).tobytes()
        packed = digest + size + content + bytes(-len(content) % 8)
        self.words = np.frombuffer(packed, np.int64)
        if folder := choose_folder():
            cache.prune_at_times(folder, digest)
        self._held = _checked(native.funcrnn_hold_library, packed, ctypes.c_size_t(len(self.words)))
        release = weakref.finalize(self, native.funcrnn_release_library, self._held)
        release.atexit = False  # another thread may still be running its code

    def function(self, name: str) -> Any:
        """A C function that returns nothing. It keeps the library loaded."""
        address = _checked(self._native.funcrnn_library_function, self._held, name.encode())
        function: Any = ctypes.cast(address, ctypes.CFUNCTYPE(None))
        function.library = self
        return function


def choose_folder() -> pathlib.Path | None:
    """Tells the loader where to put a library that it cannot load from memory."""
    if not isinstance(native := installed.register("cpu"), str):
        with contextlib.suppress(OSError):  # the loader says so, if it comes to need one
            folder = cache.private_folder("loaded")
            native.funcrnn_set_library_folder(os.fsencode(folder))
            return folder
    return None


def _checked(function: Any, *arguments: Any) -> ctypes.c_void_p:
    error = ctypes.create_string_buffer(_LONGEST_MESSAGE)
    function.restype = ctypes.c_void_p
    if address := function(*arguments, error, ctypes.c_size_t(len(error))):
        return ctypes.c_void_p(address)
    raise CompilerError(f"what the C compiler built does not load: {error.value.decode(errors='replace')!r}")
