"""Keeps compiled code on disk, for one user. Nothing depends on it: what is missing or damaged is built again."""

from __future__ import annotations

import contextlib
import hashlib
import os
import pathlib
from collections.abc import Callable

from funcrnn.atomic import write_atomically

_DIGEST_BYTES = hashlib.sha256().digest_size


def cached(kind: str, key: object, build: Callable[[], bytes]) -> bytes:
    """`key` is everything that the result of `build` depends on."""
    name = hashlib.sha256(repr(key).encode()).digest()

    def digest(content: bytes) -> bytes:
        return hashlib.sha256(name + content).digest()

    path = _folder() / kind / name.hex()
    with contextlib.suppress(OSError):
        stored = path.read_bytes()
        if _is_ours(path) and digest(stored[_DIGEST_BYTES:]) == stored[:_DIGEST_BYTES]:
            return stored[_DIGEST_BYTES:]
    content = build()
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
        write_atomically(path, digest(content) + content)
    return content


def _is_ours(path: pathlib.Path) -> bool:
    """An entry is code that will run, so another user's is never taken."""
    return path.stat().st_uid == os.getuid()


def _folder() -> pathlib.Path:
    caches = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return pathlib.Path(os.environ.get("FUNCRNN_CACHE_DIR") or pathlib.Path(caches, "funcrnn"))
