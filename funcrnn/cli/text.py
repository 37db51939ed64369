"""Reads a text file, however it was saved, into one small integer a character."""

from __future__ import annotations

import os
import pathlib
import stat
import unicodedata
import zlib
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import numpy as np

from funcrnn.cli.memory import check_fits, host_memory

_CHUNK = 1 << 20
_CODE_POINTS = 0x110000
_MOST_CHARACTERS = 1 << 16
_CONTROLS = [*range(1, 9), *range(14, 27), *range(28, 32)]  # not white space, nor the escape in coloured logs


class TokenizedText(NamedTuple):
    """`tokens[i]` is the place of the text's i-th character in `alphabet`, which is sorted."""

    tokens: np.ndarray
    alphabet: str
    encoding: str = "utf-8"

    def checksum(self) -> int:
        return zlib.crc32(self.tokens.data, zlib.crc32(self.alphabet.encode()))


def read_text(path: str | os.PathLike[str], encoding: str | None = None) -> TokenizedText:
    """Reads the file in two passes, so that only the tokens are kept: one or two bytes a character."""
    if not stat.S_ISREG(os.stat(path).st_mode):
        raise ValueError(f"{path} is not an ordinary file. Pass one text file.")
    check_fits(f"Reading {path}", os.path.getsize(path), host_memory(), "Train on a part of it.")
    encoding = encoding or _detected_encoding(path)
    try:
        return _read(path, encoding)
    except UnicodeError as error:
        raise ValueError(
            f"{path} is not valid {encoding}: {_where(error)}. Name its encoding with --encoding."
        ) from None


def text_of(string: str) -> TokenizedText:
    return _tokenized("The text", lambda: [_tidied(string)])


def encode(string: str, alphabet: str) -> np.ndarray:
    string = _tidied(string)
    if unknown := sorted(set(string) - set(alphabet)):
        shown = ", ".join(map(repr, unknown[:10]))
        raise ValueError(f"The prompt may use only characters that were in the training text; these were not: {shown}.")
    return np.array([alphabet.index(character) for character in string], np.int32)


def _read(path: str | os.PathLike[str], encoding: str) -> TokenizedText:
    def chunks() -> Iterator[str]:
        with open(path, encoding=encoding) as file:
            # Ending a chunk at a line's end keeps a letter together with its accents.
            while chunk := file.read(_CHUNK) + file.readline(_CHUNK):
                yield _tidied(chunk)

    return _tokenized(str(path), chunks)._replace(encoding=encoding)


def _tidied(string: str) -> str:
    """One spelling for each character: no byte-order marks, "\\n" for every line end, and accents composed."""
    return unicodedata.normalize("NFC", string.replace("\ufeff", "").replace("\r\n", "\n").replace("\r", "\n"))


def _tokenized(name: str, chunks: Callable[[], Iterable[str]]) -> TokenizedText:
    counts = np.zeros(_CODE_POINTS, np.int64)
    for chunk in chunks():
        found = np.bincount(_code_points(chunk))
        counts[: len(found)] += found
        if counts[0] or counts[_CONTROLS].sum() > 1 + counts.sum() // 100:
            raise ValueError(f"{name} looks like a binary file: it holds control characters. Pass plain text.")
    points = np.flatnonzero(counts)
    if not len(points):
        raise ValueError(f"{name} is empty.")
    if len(points) > _MOST_CHARACTERS:
        raise ValueError(f"{name} has {len(points):,} different characters; the most is {_MOST_CHARACTERS:,}.")
    token_of = np.zeros(_CODE_POINTS, np.min_scalar_type(len(points) - 1))
    token_of[points] = np.arange(len(points))
    tokens, filled = np.empty(counts.sum(), token_of.dtype), 0
    for chunk in chunks():
        room = tokens[filled : filled + len(chunk)]
        room[:] = token_of[_code_points(chunk[: len(room)])]
        filled += len(chunk)
    if filled != len(tokens):
        raise ValueError(f"{name} changed while it was being read. Train on a copy.")
    return TokenizedText(tokens, "".join(map(chr, points)))


def _code_points(string: str) -> np.ndarray:
    return np.frombuffer(string.encode("utf-32-le"), "<u4")


def _detected_encoding(path: str | os.PathLike[str]) -> str:
    import chardet

    data = pathlib.Path(path).read_bytes()
    if not data:
        raise ValueError(f"{path} is empty.")
    if (encoding := chardet.detect(data, max_bytes=len(data))["encoding"]) is None:
        raise ValueError(f"{path} looks like a binary file. Pass plain text, or name its encoding with --encoding.")
    return encoding


def _where(error: UnicodeError) -> str:
    if not isinstance(error, UnicodeDecodeError):
        return str(error)
    return f"it breaks at the end of {error.object[max(0, error.start - 20) : error.end]!r}"
