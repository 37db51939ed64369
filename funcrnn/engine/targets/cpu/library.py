"""What the native library offers."""

from __future__ import annotations

import ctypes
import functools
import itertools
import os
from typing import Any, NamedTuple

from funcrnn.engine.runtime import installed
from funcrnn.engine.targets.cpu.formats import Format

TARGET = installed.TARGETS["cpu"]


class Library(NamedTuple):
    """What the library offers. A plan refers to each by its position."""

    instruction_sets: tuple[str, ...]
    """Those that this processor runs, widest first."""
    operations: tuple[str, ...]
    formats: tuple[frozenset[Format], ...]
    """Those of each instruction set, for float32."""


@functools.cache
def load() -> Library | str:
    """The library, or the reason why there is none."""
    if isinstance(native := installed.register("cpu"), str):
        return native
    sets = _names(native.funcrnn_instruction_set)
    formats = tuple(frozenset(f for f in Format if native.funcrnn_has_format(i, f)) for i in range(len(sets)))
    return Library(sets, _names(native.funcrnn_operation), formats)


def loaded() -> Library:
    """The library, or an error."""
    library = load()
    if isinstance(library, str):
        raise RuntimeError(f"The fused loop cannot run on the CPU: {library}.")
    return library


def chosen_instruction_set() -> int:
    """The widest instruction set, unless FUNCRNN_CPU_VECTORS names another when a loop is compiled."""
    offered = loaded().instruction_sets
    name = os.environ.get("FUNCRNN_CPU_VECTORS") or offered[0]
    if name not in offered:
        raise ValueError(f"FUNCRNN_CPU_VECTORS must be one of {', '.join(offered)} on this processor; it is {name!r}.")
    return offered.index(name)


def _names(function: Any) -> tuple[str, ...]:
    function.restype = ctypes.c_char_p
    return tuple(name.decode() for name in itertools.takewhile(bool, map(function, itertools.count())))
