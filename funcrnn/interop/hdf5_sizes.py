"""Holds the sizes that an HDF5 file declares against the file's own, before the HDF5 library acts on them.

The library allocates first and checks afterwards, so one damaged byte can cost gigabytes, or loop for ever. The
layouts are those of the HDF5 file format specification, version 3.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

from funcrnn.interop.errors import Refusal

_ATTRIBUTE, _CONTINUATION, _SYMBOL_TABLE = 0x0C, 0x10, 0x11
_VARIABLE_LENGTH = 9
_NO_MORE_GAPS = 1


class Sizes:
    """Checks over a file's bytes. Making one checks the root group, which the library reads as it opens the file."""

    def __init__(self, data: Any) -> None:
        self._data = data
        self._sound_heaps: set[int] = set()
        version = self._number(8, 1)
        widths = 13 if version < 2 else 9
        self._address, self._length = self._number(widths, 1), self._number(widths + 1, 1)
        if not {self._address, self._length} <= {2, 4, 8}:
            raise _damaged("its first header")
        root = 24 + 4 * version + 5 * self._address if version < 2 else 12 + 3 * self._address
        self.check_object(self._number(root, self._address))

    def check_object(self, address: int) -> None:
        """Checks the header of a group or an array, with its names and its attributes."""
        for kind, start in self._messages(address):
            if kind == _SYMBOL_TABLE:
                self._check_names(self._number(start + self._address, self._address))
            elif kind == _ATTRIBUTE:
                self._check_attribute(start)

    def check_span(self, what: str, start: int, size: int) -> None:
        if start + size > len(self._data):
            raise Refusal(
                f"{what} declares {size:,} bytes from byte {start:,}, in a file of {len(self._data):,}; "
                "it is truncated or damaged, so save or download it again"
            )

    def read(self, what: str, start: int, size: int) -> bytes:
        self.check_span(what, start, size)
        return self._data[start : start + size]

    def _number(self, start: int, width: int) -> int:
        return int.from_bytes(self.read("a header", start, width), "little")

    def _messages(self, address: int) -> Iterator[tuple[int, int]]:
        """The kind and the start of each message in an object's header, which is a chain of blocks."""
        modern = self._data[address : address + 4] == b"OHDR"
        if modern:
            flags = self._number(address + 5, 1)
            field, width = address + 6 + 16 * bool(flags & 32) + 4 * bool(flags & 16), 1 << (flags & 3)
            blocks = [(field + width, self._number(field, width))]
            kind_width, prefix, frame = 1, 6 if flags & 4 else 4, 4  # a later block has a signature and a checksum
        else:
            blocks = [(address + 16, self._number(address + 8, 4))]
            kind_width, prefix, frame = 2, 8, 0
        total = 0
        while blocks:
            position, size = blocks.pop()
            self.check_span("a header", position, size)
            self.check_span("a chain of headers", 0, total := total + max(size, prefix))
            end = position + size
            while (start := position + prefix) <= end:
                kind = self._number(position, kind_width)
                position = start + self._number(position + kind_width, 2)
                if kind == _CONTINUATION:
                    following, size = self._number(start, self._address), self._length_after_address(start)
                    blocks.append((following + frame, size - 2 * frame))
                yield kind, start

    def _length_after_address(self, start: int) -> int:
        return self._number(start + self._address, self._length)

    def _check_names(self, heap: int) -> None:
        size, gap = (self._number(heap + 8 + field * self._length, self._length) for field in range(2))
        start, gaps = self._number(heap + 8 + 2 * self._length, self._address), set()
        self.check_span("a list of names", start, size)
        while gap != _NO_MORE_GAPS and gap < size:
            if gap in gaps:
                raise _damaged("a list of names")
            gaps.add(gap)
            gap = self._number(start + gap, self._length)

    def _check_attribute(self, start: int) -> None:
        version = self._number(start, 1)
        name_size, type_size, space_size = (self._number(start + offset, 2) for offset in (2, 4, 6))
        alignment = 8 if version == 1 else 1
        datatype = start + 8 + (version == 3) + _rounded_up(name_size, alignment)
        space = datatype + _rounded_up(type_size, alignment)
        if self._number(datatype, 1) & 15 == _VARIABLE_LENGTH:
            character = self._number(datatype + 12, 4)
            self._check_texts(space + _rounded_up(space_size, alignment), self._count(space), character)

    def _count(self, space: int) -> int:
        version, rank = self._number(space, 1), self._number(space + 1, 1)
        if version > 1 and self._number(space + 3, 1) == 2:  # an attribute with no value
            return 0
        shape = space + (8 if version == 1 else 4)
        return math.prod(self._number(shape + axis * self._length, self._length) for axis in range(rank))

    def _check_texts(self, start: int, count: int, character: int) -> None:
        """Each text is a length, the address of the heap that holds it, and an index there."""
        stride, total = 8 + self._address, 0
        self.check_span("an attribute", start, count * stride)
        for entry in range(start, start + count * stride, stride):
            total += self._number(entry, 4) * character
            self.check_span("a text attribute", 0, max(total, character))
            if heap := self._number(entry + 4, self._address):
                self._check_heap(heap)

    def _check_heap(self, heap: int) -> None:
        if heap in self._sound_heaps:
            return
        prefix, size = _rounded_up(8 + self._length, 8), self._number(heap + 8, self._length)
        self.check_span("a heap of texts", heap, size)
        position, end = heap + prefix, heap + size
        while position + prefix <= end:
            index, size = self._number(position, 2), self._number(position + 8, self._length)
            step = prefix + _rounded_up(size, 8) if index else size
            if not prefix <= step <= end - position:
                raise _damaged("the heap that holds its names")
            position += step
        self._sound_heaps.add(heap)


def _rounded_up(size: int, alignment: int) -> int:
    return -(-size // alignment) * alignment


def _damaged(what: str) -> Refusal:
    return Refusal(f"{what} is damaged; save or download the file again")
