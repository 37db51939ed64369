"""The file that a run saves to: it is ours, no other run has it, and a failure to write it loses nothing."""

from __future__ import annotations

import contextlib
import os
import pathlib
import tempfile
import zlib
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from funcrnn import devices
from funcrnn.atomic import check_writable
from funcrnn.storage import architecture, checkpoint
from funcrnn.storage.checkpoint import FilePath
from funcrnn.train.history import History


@contextlib.contextmanager
def claimed(path: FilePath | None, mesh: Mesh | None) -> Iterator[None]:
    """Keeps other runs off `path`. The lock is the operating system's, so it ends with its process."""
    with contextlib.ExitStack() as stack:
        if path is not None:
            _in_first_process(lambda: stack.enter_context(_locked(path)), path, mesh)
        yield


def check_replaceable(path: FilePath) -> None:
    check_writable(path)
    if os.path.exists(path) and os.path.getsize(path) and not checkpoint.is_ours(path):
        raise FileExistsError(
            f"Saving would overwrite {path}, which is no funcrnn model, or is a damaged one. "
            "Name another file, or delete this one."
        )


def save_run(path: FilePath, history: History, mesh: Mesh | None) -> None:
    """No process returns before the file is there."""

    def write() -> None:
        check_replaceable(path)
        _write(path, history)

    _in_first_process(write, path, mesh)


def rescued(error: OSError, path: FilePath, history: History) -> OSError:
    """The error for a last save that failed. It holds the history, which also goes to the temporary folder."""
    message = f"The run could not be saved: {error}\nThe parameters are in this error's `history.checkpoint.result`."
    with contextlib.suppress(OSError):
        if jax.process_index() == 0:
            _write(copy := os.path.join(tempfile.mkdtemp(prefix="funcrnn-"), os.path.basename(path)), history)
            message += f" The run was also saved as {copy}: move that file to a safe place."
    failure: Any = type(error)(message)
    failure.errno, failure.history = error.errno, history
    return failure


def _write(path: FilePath, history: History) -> None:
    tables = {"training": history.training, "validation": history.validation}
    arrays = jax.tree.map(lambda column: np.array(column, np.float64), tables, is_leaf=lambda x: type(x) is list)
    model = None if history.model is None else architecture.encode(history.model)
    checkpoint.write(path, history.checkpoint, arrays, model)


@contextlib.contextmanager
def _locked(path: FilePath) -> Iterator[None]:
    import filelock

    check_replaceable(path)
    target = pathlib.Path(path).resolve()
    lock = target.with_name(f".{target.name[:50]}.{zlib.crc32(os.fsencode(target.name)):08x}.lock")
    try:
        held = filelock.FileLock(lock).acquire(blocking=False)
    except filelock.Timeout:
        raise BlockingIOError(f"Another run is saving to {path}. Name another file, or stop that run.") from None
    with held:
        try:
            yield
        finally:
            with contextlib.suppress(OSError):
                lock.unlink()


def _in_first_process(action: Callable[[], Any], path: FilePath, mesh: Mesh | None) -> None:
    """If it fails there, it fails in every process, so that none is left waiting for the others."""
    try:
        if jax.process_index() == 0:
            action()
    except OSError:
        devices.of_every_process(1, mesh)
        raise
    if any(devices.of_every_process(0, mesh)):
        raise OSError(f"The first process cannot write {path}. Its error says why.")
