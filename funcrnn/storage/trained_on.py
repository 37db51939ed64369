"""Remembers which windows some parameters were trained on.

`fit` returns only parameters, and those must stay a plain tree. So the note is kept beside their arrays, for as long as
those live, and goes into a file and out of it with them. It can only turn a call into an error, and never changes a
result. Arrays that are computed from them are other parameters, and have no note.
"""

from __future__ import annotations

import functools
import weakref
from typing import Any, NamedTuple

import jax
import numpy as np

from funcrnn.cell import Params
from funcrnn.data.window_settings import WindowSettings
from funcrnn.quantized import is_quantized


class _Note(NamedTuple):
    windows: WindowSettings
    leaves: int  # so that a part of a model has no note


_notes: dict[int, tuple[_Note, weakref.ref[Any]]] = {}  # by the `id` of each array


def note_windows(params: Params, windows: WindowSettings | None) -> None:
    if windows is None:
        return
    leaves = jax.tree.leaves(params, is_leaf=is_quantized)
    note = _Note(windows, len(leaves))
    for leaf in leaves:
        if isinstance(leaf, jax.Array | np.ndarray):
            # Called when the array is freed, before its id is reused. `pop` takes the dead reference as its default.
            forget = functools.partial(_notes.pop, id(leaf))
            _notes[id(leaf)] = note, weakref.ref(leaf, forget)


def windows_of(params: Params) -> WindowSettings | None:
    """None unless all the arrays were noted together. Matrices that `quantize` has since replaced do not count."""
    leaves = jax.tree.leaves(params, is_leaf=is_quantized) if _notes else []
    found = [_notes.get(id(leaf), [None])[0] for leaf in leaves if not is_quantized(leaf)]
    note = found[0] if found else None
    is_whole = note is not None and note.leaves == len(leaves) and all(other == note for other in found)
    return note.windows if note and is_whole else None
