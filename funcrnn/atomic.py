"""Writes a file so that a reader, or a crash, finds either all of the old one or all of the new."""

from __future__ import annotations

import contextlib
import os
import pathlib
import shutil
import sys
import time
import uuid

# Windows cannot replace a file that is open, and virus scanners and search indexers open each new one for a moment.
_WAITS = (0.01, 0.03, 0.1, 0.3, 1.0, 3.0) if sys.platform == "win32" else ()


def write_atomically(path: str | os.PathLike[str], content: bytes) -> None:
    check_writable(path)
    target = pathlib.Path(path).resolve()
    draft = target.with_name(f".{target.name[:50]}.{uuid.uuid4().hex[:8]}.tmp")
    try:
        with open(draft, "xb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        with contextlib.suppress(OSError):
            shutil.copymode(target, draft)
        _replace(draft, target)
    except OSError as error:  # it names the draft, or no file at all
        raise OSError(error.errno, error.strerror or str(error), os.fspath(path)) from None
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()


def _replace(draft: pathlib.Path, target: pathlib.Path) -> None:
    for seconds in _WAITS:
        with contextlib.suppress(PermissionError):
            return os.replace(draft, target)
        time.sleep(seconds)
    os.replace(draft, target)


def check_writable(path: str | os.PathLike[str]) -> None:
    target = pathlib.Path(path).resolve()
    if target.exists() and not target.is_file():
        raise OSError(f"Cannot write {path}: it exists, and is not an ordinary file.")
    if not target.parent.is_dir():
        raise FileNotFoundError(f"Cannot write {path}: there is no folder {target.parent}.")
    if not os.access(target.parent, os.W_OK | os.X_OK):
        raise PermissionError(f"Cannot write {path}: the folder {target.parent} is not writable.")
