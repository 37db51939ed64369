"""Places a block's temporaries: the smallest in shared memory, and the rest in its part of a scratch array."""

from __future__ import annotations

from collections.abc import Mapping

from funcrnn.engine.passes.scratch import Room, lowest_room
from funcrnn.engine.program import tensors as ir
from funcrnn.values import round_up

_ALIGNMENT = 16
Rooms = dict[ir.Buffer, Room]


def placed(lives: Mapping[ir.Buffer, tuple[int, int]], shared_bytes: int) -> tuple[Rooms, Rooms]:
    """In shared memory, and in scratch. Two buffers overlap only if a barrier stands between their lives."""
    shared, scratch = Rooms(), Rooms()
    for buffer in sorted(lives, key=_bytes_of):
        room = lowest_room(shared.values(), _bytes_of(buffer), *lives[buffer])
        if room.end <= shared_bytes:
            shared[buffer] = room
        else:
            scratch[buffer] = lowest_room(scratch.values(), _bytes_of(buffer), *lives[buffer])
    return shared, scratch


def bytes_in(rooms: Rooms) -> int:
    return max((room.end for room in rooms.values()), default=_ALIGNMENT)


def _bytes_of(buffer: ir.Buffer) -> int:
    return round_up(buffer.size * buffer.dtype.itemsize, _ALIGNMENT)
