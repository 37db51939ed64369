"""Writes a model as a header and a source file."""

from __future__ import annotations

import pathlib
import re
from collections.abc import Callable
from typing import Any

from funcrnn.atomic import check_writable, write_atomically
from funcrnn.cell import Layer, Params, PyTree, State
from funcrnn.interop.errors import Refusal, printable
from funcrnn.interop.network.sample_rate import sample_rate_of
from funcrnn.sequence.frames.c_files import c_files
from funcrnn.sequence.frames.stepping import frame_step

# On the compiler's search path, a header of ours would hide the standard one.
_HEADERS = ("math", "stddef", "stdint", "stdio", "stdlib", "string", "float", "limits", "time", "features", "signal")


def write_c(
    layer: Layer | Callable[..., Any],
    params: Params,
    xs: PyTree,
    folder: pathlib.Path,
    *,
    state: State,
    name: str,
    record_example: bool,
) -> tuple[pathlib.Path, pathlib.Path]:
    if not isinstance(name, str) or not re.fullmatch("[A-Za-z][A-Za-z0-9_]{0,63}", name) or name.lower() in _HEADERS:
        raise Refusal(
            "`name` starts the names of the files and functions, so it must be a letter and then up to 63 letters, "
            f"digits or underscores, and no standard header's; got {printable(repr(name))}"
        )
    try:
        model = frame_step(layer, "to_c")
    except TypeError as error:
        raise _NoStep(*error.args) from None
    texts = c_files(
        model, params, xs, state, name, record_example=record_example, sample_rate=sample_rate_of(model.layer)
    )
    folder.mkdir(parents=True, exist_ok=True)
    paths = folder / f"{name}.h", folder / f"{name}.c"
    for path in paths:
        check_writable(path)
        if path.exists() and path.stat().st_size:
            with path.open("rb") as file:
                if b"written by funcrnn" not in file.readline(200).lower():
                    raise FileExistsError(f"{path} is there already, and funcrnn did not write it. Use another name.")
    for path, text in zip(paths, texts, strict=True):
        write_atomically(path, text.encode("ascii"))
    return paths


class _NoStep(Refusal, TypeError):
    """As `step` itself raises a `TypeError`, and the other exporters a `Refusal`."""
