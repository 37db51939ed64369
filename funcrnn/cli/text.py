"""Reads a text file, however it was saved, into one small integer a character."""

from __future__ import annotations

import codecs
import os
import stat
import unicodedata
import zlib
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import numpy as np

_CHUNK = 1 << 20
_CODE_POINTS = 0x110000
_MOST_CHARACTERS = 1 << 16
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",  # before UTF-16's, with which it starts
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8",
}
_CONTROLS = [*range(1, 9), *range(14, 27), *range(28, 32)]  # not white space, nor the escape in coloured logs


class Text(NamedTuple):
    """`tokens[i]` is the place of the text's i-th character in `alphabet`, which is sorted."""

    tokens: np.ndarray
    alphabet: str
    encoding: str = "utf-8"

    def checksum(self) -> int:
        return zlib.crc32(self.tokens.data, zlib.crc32(self.alphabet.encode()))


def read_text(path: str | os.PathLike[str], encoding: str | None = None) -> Text:
    """Reads the file in two passes, so that only the tokens are ever held: one or two bytes a character."""
    if not stat.S_ISREG(os.stat(path).st_mode):
        raise ValueError(f"{path} is not an ordinary file. Pass one text file.")
    try:
        return _read(path, encoding or _guess_encoding(path))
    except UnicodeError as error:
        raise ValueError(f"{path} is not valid text ({_where(error)}). Name its encoding with --encoding.") from None


def text_of(string: str) -> Text:
    return _tokenized("The text", lambda: [_tidied(string)])


def encode(string: str, alphabet: str) -> np.ndarray:
    string = _tidied(string)
    if unknown := sorted(set(string) - set(alphabet)):
        shown = ", ".join(map(repr, unknown[:10]))
        raise ValueError(f"The prompt may use only characters that were in the training text; these were not: {shown}.")
    return np.array([alphabet.index(character) for character in string], np.int32)


def _read(path: str | os.PathLike[str], encoding: str) -> Text:
    def chunks() -> Iterator[str]:
        with open(path, encoding=encoding) as file:
            # Ending a chunk at a line's end keeps a letter together with its accents.
            while chunk := file.read(_CHUNK) + file.readline(_CHUNK):
                yield _tidied(chunk)

    return _tokenized(str(path), chunks)._replace(encoding=encoding)


def _tidied(string: str) -> str:
    """One spelling for each character: no byte-order marks, "\\n" for every line end, and accents composed."""
    return unicodedata.normalize("NFC", string.replace("\ufeff", "").replace("\r\n", "\n").replace("\r", "\n"))


def _tokenized(name: str, chunks: Callable[[], Iterable[str]]) -> Text:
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
    return Text(tokens, "".join(map(chr, points)))


def _code_points(string: str) -> np.ndarray:
    return np.frombuffer(string.encode("utf-32-le"), "<u4")


def _guess_encoding(path: str | os.PathLike[str]) -> str:
    with open(path, "rb") as file:
        start = file.read(4096)
    if marked := next((name for mark, name in _MARKS.items() if start.startswith(mark)), None):
        return marked
    even, odd = start[::2].count(0), start[1::2].count(0)
    if max(even, odd) > len(start) // 4 + 10 * min(even, odd):
        return "utf-16-be" if even > odd else "utf-16-le"
    return "cp1252" if _is_8_bit(path) else "utf-8"


def _is_8_bit(path: str | os.PathLike[str]) -> bool:
    """Whether most of what is not ASCII is not UTF-8. UTF-8 with a few bad bytes must not be read as something else."""
    valid = invalid = 0
    with open(path, encoding="utf-8", errors="surrogateescape") as file:
        while chunk := file.read(_CHUNK):
            if "\0" in chunk:
                raise ValueError(f"{path} looks like a binary file: it holds NUL bytes. Pass plain text.")
            if not chunk.isascii():
                decoded = len(chunk.encode("utf-32-le", "ignore")) // 4
                valid += decoded - len(chunk.encode("ascii", "ignore"))
                invalid += len(chunk) - decoded
    return invalid > 10 * valid


def _where(error: UnicodeError) -> str:
    if not isinstance(error, UnicodeDecodeError):
        return str(error)
    encoding = "Windows-1252" if error.encoding == "charmap" else error.encoding
    return f"as {encoding}, it breaks at the end of {error.object[max(0, error.start - 20) : error.end]!r}"
