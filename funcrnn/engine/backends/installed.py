"""Finds the native libraries that were built when funcrnn was installed."""

from __future__ import annotations

import importlib
import pathlib


def library_path(room: str) -> str | None:
    """The library of engine/backends/cpu or engine/backends/cuda, or None if it was not built."""
    # An editable install keeps the library apart from the sources, in another folder of one of these packages.
    for package, below in ((f"funcrnn.engine.backends.{room}", "."), ("funcrnn", f"engine/backends/{room}")):
        for folder in importlib.import_module(package).__path__:
            if (path := pathlib.Path(folder, below, f"libfuncrnn_{room}.so")).is_file():
                return str(path)
    return None
