"""What every reader shares: the limits, and a file opened so that nothing it declares is taken on trust."""

from __future__ import annotations

import contextlib
import functools
import importlib
import json
import math
import os
import pathlib
import zipfile
from collections.abc import Iterable, Sequence
from typing import Any, BinaryIO

import numpy as np

from funcrnn.interop.errors import Refusal

MAX_BYTES = 4 << 30
MAX_EXPANSION = 100
FREE_BYTES = 256 << 20
MAX_JSON_BYTES = 64 << 20
MAX_DEPTH = 32
MAX_ITEMS = 100_000


class LazyArray(functools.partial[np.ndarray]):
    """Read on demand, so that a small layer comes cheaply out of a large checkpoint."""

    was_read = False
    trainable: bool | None = None  # which only a live model tells for each array

    def __call__(self) -> np.ndarray:
        self.was_read = True
        return super().__call__()


class ModelFile(contextlib.ExitStack):
    """A model file and the files beside it that it names, with an account of the bytes decoded from them."""

    def __init__(self, path: pathlib.Path, most_bytes: float | None = None) -> None:
        super().__init__()
        self.path = path
        self._most_bytes = most_bytes or MAX_BYTES
        self._sizes = {path: path.stat().st_size}
        self._decoded = 0

    def reserve(self, what: str, shape: Sequence[int], itemsize: int = 1) -> int:
        """Counts an array against the limits before it is allocated, and returns its size in bytes."""
        if len(shape) > MAX_DEPTH or not all(isinstance(n, int) and 0 <= n < 2**63 for n in shape):
            raise Refusal(f"{what!r} declares a shape that no array can have; the file is damaged")
        size = math.prod(shape) * itemsize
        self._decoded += size
        limit = min(self._most_bytes, max(FREE_BYTES, MAX_EXPANSION * sum(self._sizes.values())))
        if self._decoded > limit:
            raise Refusal(
                f"{what!r} declares {size:,} bytes, which passes the limit of {limit:,} decoded bytes for a file of "
                "this size; if the file is sound, save the recurrent layers on their own"
            )
        return size

    def beside(self, name: str) -> pathlib.Path:
        """A file that this one names, which must lie in or under its folder."""
        target = pathlib.Path(os.path.realpath(self.path.parent / name.replace("\\", "/")))
        if not self._keeps(target):
            raise Refusal(f"it refers to {name!r}, which is outside its folder; keep a model's files together")
        if not target.is_file():
            raise Refusal(f"it needs the file {name!r}, which is missing; copy the model's whole folder")
        refuse_placeholder(first_bytes(target), f"its file {name!r}")
        self._sizes[target] = target.stat().st_size
        return target

    def _keeps(self, target: pathlib.Path) -> bool:
        """Whether a real path is in the model's folder, or where a download cache keeps what that folder links to."""
        folder = self.path.parent.resolve()
        if target.is_relative_to(folder) or target.parent == self.path.resolve().parent:
            return True
        # Hugging Face's CACHE/MODEL/snapshots/REVISION links to MODEL/blobs, and from there to CACHE/blobs.
        models = [parent.parent for parent in folder.parents if parent.name == "snapshots"]
        stores = [owner / "blobs" for model in models for owner in (model, model.parent)]
        return any(target.is_relative_to(store.resolve()) for store in stores)

    def open(self) -> BinaryIO:
        return self.enter_context(self.path.open("rb"))

    def archive(self) -> zipfile.ZipFile:
        archive = self.enter_context(zipfile.ZipFile(self.path))
        check_count(len(archive.filelist), "files")
        return archive

    def unzip(self, archive: zipfile.ZipFile, name: str) -> bytes:
        size = self.reserve(name, [archive.getinfo(name).file_size])
        with open_member(archive, name) as member:
            return member.read(size)


def open_member(archive: zipfile.ZipFile, name: str) -> Any:
    # zipfile bounds what one read inflates for deflate alone.
    if archive.getinfo(name).compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise Refusal(f"{name!r} is compressed with a method other than deflate; zip it again with default settings")
    return archive.open(name)


def first_bytes(path: pathlib.Path) -> bytes:
    with path.open("rb") as file:
        return file.read(512)


def refuse_placeholder(head: bytes, subject: str) -> None:
    """Names the things that people find in place of a model."""
    text = ascii_start(head)
    if text.startswith(b"version https://git-lfs"):
        raise Refusal(f"{subject} is a Git LFS pointer, not the weights; run `git lfs pull`")
    if text.lower().startswith((b"<!doctype html", b"<html")):
        raise Refusal(f"{subject} is a web page, not the weights; download the raw file")


def ascii_start(head: bytes) -> bytes:
    """Without blanks, a byte order mark, or the zeros that pad wide characters."""
    return head.replace(b"\0", b"").lstrip(b"\xef\xbb\xbf\xfe\xff").lstrip()


def read_json(path: pathlib.Path) -> Any:
    with path.open("rb") as file:
        return parse_json(file.read(MAX_JSON_BYTES + 1))


def parse_json(text: bytes | str) -> Any:
    if len(text) > MAX_JSON_BYTES:
        raise Refusal(f"its JSON is longer than the limit of {MAX_JSON_BYTES:,} bytes")
    try:
        return json.loads(text, parse_float=_number)
    except (json.JSONDecodeError, UnicodeDecodeError) as error:
        raise Refusal(f"its JSON is truncated or damaged: {error}") from error
    except RecursionError as error:
        raise Refusal("its JSON is nested too deeply") from error


def _number(text: str) -> float:
    """JSON has one type of number, so a size may be written as 3.0."""
    number = float(text)
    return int(number) if number.is_integer() else number


def check_depth(depth: int) -> None:
    if depth > MAX_DEPTH:
        raise Refusal(f"it is nested deeper than the limit of {MAX_DEPTH} levels")


def check_count(count: int, what: str) -> None:
    if count > MAX_ITEMS:
        raise Refusal(f"it holds more than the limit of {MAX_ITEMS:,} {what}")


def unused_name(name: str, taken: Any) -> str:
    return name if name not in taken else unused_name(f"{name}#{len(taken)}", taken)


def uniquely_named(items: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    named: dict[str, Any] = {}
    for name, item in items:
        named[unused_name(name, named)] = item
    return named


def require(module: str, purpose: str, install: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(f"{purpose} needs the {module} package: pip install {install}") from error
