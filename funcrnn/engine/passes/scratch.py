"""Places temporaries in one block of memory. Two overlap only if one is done with before the other is first used."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import NamedTuple, TypeVar

Item = TypeVar("Item")


class Room(NamedTuple):
    """The places from `start` to before `end`, which are taken from time `first` to time `last`."""

    start: int
    end: int
    first: float
    last: float


def lowest_room(taken: Iterable[Room], size: int, first: float, last: float) -> Room:
    start = 0
    for other in sorted(room for room in taken if room.first <= last and first <= room.last):
        if start + size <= other.start:
            break
        start = max(start, other.end)
    return Room(start, start + size, first, last)


def rooms_for(sizes: Mapping[Item, int], lives: Mapping[Item, tuple[float, float]]) -> dict[Item, Room]:
    """Each item, in the order of their first uses, takes the lowest room that is free for all its life."""
    rooms: dict[Item, Room] = {}
    taken: list[Room] = []
    for item in sorted(sizes, key=lives.__getitem__):
        first, last = lives[item]
        taken = [room for room in taken if room.last >= first]
        rooms[item] = lowest_room(taken, sizes[item], first, last)
        taken.append(rooms[item])
    return rooms
