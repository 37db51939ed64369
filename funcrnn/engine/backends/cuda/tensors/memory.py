"""Places a block's temporaries: the smallest in shared memory, and the rest in its part of a scratch array."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from funcrnn.engine.backends.cuda.layout import round_up
from funcrnn.engine.program import tensors as ir

_ALIGNMENT = 16


class Room(NamedTuple):
    """Bytes from `start` to before `end`, which are taken from stage `first` to stage `last`."""

    start: int
    end: int
    first: int
    last: int


Rooms = dict[ir.Buffer, Room]


def placed(lives: Mapping[ir.Buffer, tuple[int, int]], shared_bytes: int) -> tuple[Rooms, Rooms]:
    """In shared memory, and in scratch. Two buffers overlap only if a barrier stands between their lives."""
    shared, scratch = Rooms(), Rooms()
    for buffer in sorted(lives, key=_bytes_of):
        room = _lowest_room(shared, _bytes_of(buffer), *lives[buffer])
        if room.end <= shared_bytes:
            shared[buffer] = room
        else:
            scratch[buffer] = _lowest_room(scratch, _bytes_of(buffer), *lives[buffer])
    return shared, scratch


def bytes_in(rooms: Rooms) -> int:
    return max((room.end for room in rooms.values()), default=_ALIGNMENT)


def _bytes_of(buffer: ir.Buffer) -> int:
    return round_up(buffer.size * buffer.dtype.itemsize, _ALIGNMENT)


def _lowest_room(rooms: Rooms, size: int, first: int, last: int) -> Room:
    start = 0
    for other in sorted(room for room in rooms.values() if room.first <= last and first <= room.last):
        if start + size <= other.start:
            break
        start = max(start, other.end)
    return Room(start, start + size, first, last)
