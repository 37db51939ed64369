"""Keeps compiled code on disk, for one user. Nothing depends on it: what is missing or damaged is built again."""

from __future__ import annotations

import atexit
import contextlib
import functools
import hashlib
import os
import pathlib
import re
import shutil
import sys
import tempfile
from collections.abc import Callable

from funcrnn.atomic import write_atomically

# For each kind of entry. A loop's library takes 15 to 100 KB, so the count is usually reached first.
MOST_ENTRIES, MOST_BYTES = 4096, 256 << 20
# Listing a full folder takes 20 ms, and far longer over a network, so only one new entry in so many does it.
_ENTRIES_PER_PRUNING = 16
_DIGEST_BYTES = hashlib.sha256().digest_size
_ENTRY_OR_DRAFT = re.compile(r"\.?[0-9a-f]{32,64}(\.so|\.dll)?(\.[0-9a-f-]+\.tmp)?")


def cached(kind: str, key: object, build: Callable[[], bytes]) -> bytes:
    """`key` is everything that the result of `build` depends on."""
    name = hashlib.sha256(repr(key).encode()).digest()

    def digest(content: bytes) -> bytes:
        return hashlib.sha256(name + content).digest()

    path = _root() / kind / name.hex()
    with contextlib.suppress(OSError):
        stored = path.read_bytes()
        if _is_ours(path) and digest(stored[_DIGEST_BYTES:]) == stored[:_DIGEST_BYTES]:
            with contextlib.suppress(OSError):
                os.utime(path)  # `prune` spares what was used last
            return stored[_DIGEST_BYTES:]
    content = build()
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
        write_atomically(path, digest(content) + content)
    prune_at_times(path.parent, name)
    return content


def prune_at_times(folder: pathlib.Path, digest: bytes) -> None:
    """The digest of the new entry decides, so processes that each add only one still share the work."""
    if digest[0] % _ENTRIES_PER_PRUNING == 0:
        prune(folder)


def prune(folder: pathlib.Path) -> None:
    """Deletes the entries that were used longest ago, until the rest are within the limits. Other files are left."""
    entries = []
    with contextlib.suppress(OSError), os.scandir(folder) as listing:
        for entry in listing:
            if _ENTRY_OR_DRAFT.fullmatch(entry.name):
                with contextlib.suppress(OSError):  # another process may be pruning too
                    status = entry.stat()
                    entries.append((max(status.st_mtime, status.st_atime), status.st_size, entry.path))
    total = 0
    for count, (_, size, path) in enumerate(sorted(entries, reverse=True), start=1):
        total += size
        if count > MOST_ENTRIES or total > MOST_BYTES:
            with contextlib.suppress(OSError):  # Windows keeps a library that is loaded
                os.unlink(path)


def private_folder(kind: str) -> pathlib.Path:
    """A folder of ours that can be written: in the cache, or failing that one that lasts as long as the process."""
    folder = _root() / kind
    with contextlib.suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True, mode=0o700)
        if _is_ours(folder) and os.access(folder, os.W_OK):
            return folder
    return _temporary_folder(kind)


@functools.cache
def _temporary_folder(kind: str) -> pathlib.Path:
    folder = tempfile.mkdtemp(prefix=f"funcrnn-{kind}-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return pathlib.Path(folder)


def _is_ours(path: pathlib.Path) -> bool:
    """An entry is code that will run, so another user's is never taken.

    Windows has no user ids. There the default folder is in the user's profile, which other users cannot write.
    """
    return not hasattr(os, "getuid") or path.stat().st_uid == os.getuid()


def _root() -> pathlib.Path:
    caches = os.environ.get("LOCALAPPDATA" if sys.platform == "win32" else "XDG_CACHE_HOME")
    default = pathlib.Path(caches or os.path.expanduser("~/.cache"), "funcrnn")
    return pathlib.Path(os.environ.get("FUNCRNN_CACHE_DIR") or default).absolute()
