"""Which product kernels the native library has for this processor."""

from __future__ import annotations

import ctypes
import functools
import itertools
import os
from typing import Any

from funcrnn.engine.program.products import Format, InstructionSet
from funcrnn.engine.runtime import installed


@functools.cache
def instruction_sets() -> tuple[InstructionSet, ...]:
    """Those that this processor runs, widest first. The native library must be installed."""
    native: Any = installed.register("cpu")
    native.funcrnn_instruction_set.restype = ctypes.c_char_p
    found = []
    for number, name in enumerate(itertools.takewhile(bool, map(native.funcrnn_instruction_set, itertools.count()))):
        formats = frozenset(format for format in Format if native.funcrnn_has_format(number, int(format)))
        found.append(InstructionSet(name.decode(), number, formats))
    return tuple(found)


def chosen() -> InstructionSet:
    """The widest instruction set, unless FUNCRNN_CPU_VECTORS names another when a loop is compiled."""
    offered = {found.name: found for found in instruction_sets()}
    name = os.environ.get("FUNCRNN_CPU_VECTORS") or next(iter(offered))
    if name not in offered:
        raise ValueError(f"FUNCRNN_CPU_VECTORS must be one of {', '.join(offered)} on this processor; it is {name!r}.")
    return offered[name]
