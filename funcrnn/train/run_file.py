"""The file that a run saves to: it is ours, no other run has it, and a failure to write it loses nothing."""

from __future__ import annotations

import contextlib
import itertools
import os
import pathlib
import shutil
import tempfile
import zlib
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from funcrnn import devices
from funcrnn.atomic import check_writable, write_atomically
from funcrnn.data.epochs import Walk
from funcrnn.storage import checkpoint
from funcrnn.storage.checkpoint import FilePath
from funcrnn.train.history import History
from funcrnn.train.monitor import LOWEST_LOSS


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


class RunFile:
    """Saves one run. The first save puts aside any other model that is in the file.

    Attributes:
        holds_run: Whether the file is this run's: it was resumed from there, or has saved there.
        old_file: Where the other model was put.
    """

    def __init__(self, path: FilePath, mesh: Mesh | None, *, holds_run: bool, architecture: Any, walk: Walk) -> None:
        self.path, self.holds_run = path, holds_run
        self.old_file: pathlib.Path | None = None
        self._mesh, self._architecture, self._walk = mesh, architecture, walk

    def save(self, history: History) -> None:
        """No process returns before the file is there."""

        def write() -> None:
            check_replaceable(self.path)
            if not self.holds_run and checkpoint.is_ours(self.path):
                self.old_file = _copied_aside(self.path)
            self._write(self.path, history)

        _in_first_process(write, self.path, self._mesh)
        self.holds_run = True

    def rescued(self, error: OSError, history: History) -> OSError:
        """The error for a last save that failed. It holds the history, which also goes to the temporary folder."""
        message = f"The run could not be saved: {error}\n"
        message += "The parameters are in this error's `history.checkpoint.result`."
        with contextlib.suppress(OSError):
            if jax.process_index() == 0:
                copy = os.path.join(tempfile.mkdtemp(prefix="funcrnn-"), os.path.basename(self.path))
                self._write(copy, history)
                message += f" The run was also saved as {copy}: move that file to a safe place."
        failure: Any = type(error)(message)
        failure.errno, failure.history = error.errno, history
        return failure

    def _write(self, path: FilePath, history: History) -> None:
        tables: dict[str, Any] = {"training": history.training, "validation": history.validation}
        if history.monitor != LOWEST_LOSS:
            name, direction = history.monitor
            tables["monitor"] = {name: [1 if direction == "max" else -1]}
        if record := self._walk.record(history.checkpoint.position):
            tables["epoch"] = record
        arrays = jax.tree.map(lambda column: np.array(column, np.float64), tables, is_leaf=lambda x: type(x) is list)
        checkpoint.write(path, history.checkpoint, arrays, self._architecture)


def _copied_aside(path: FilePath) -> pathlib.Path:
    """Copies `model.safetensors` to `model.old-1.safetensors`, or to the next number that is free or holds the same."""
    target = pathlib.Path(path).resolve()
    content = target.read_bytes()

    def holds_same(other: pathlib.Path) -> bool:
        return other.is_file() and other.stat().st_size == len(content) and other.read_bytes() == content

    names = (target.with_name(f"{target.stem[:200]}.old-{number}{target.suffix}") for number in itertools.count(1))
    copy = next(name for name in names if not os.path.lexists(name) or holds_same(name))
    write_atomically(copy, content)
    with contextlib.suppress(OSError):  # some file systems have no permissions
        shutil.copystat(target, copy)
    return copy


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
