"""The one dependency analysis, for graphs and programs alike."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable
from typing import TypeVar

Item = TypeVar("Item", bound=Hashable)


def reachable(starts: Iterable[Item], neighbours: Callable[[Item], Iterable[Item]]) -> set[Item]:
    """The starts, and all that steps to neighbours lead to. It does not recurse, and visits nothing else."""
    reached = set(starts)
    waiting = list(reached)
    while waiting:
        fresh = set(neighbours(waiting.pop())) - reached
        reached |= fresh
        waiting += fresh
    return reached


def leading_to(ends: Iterable[Item], items: Iterable[Item], neighbours: Callable[[Item], Iterable[Item]]) -> set[Item]:
    """The ends, and those of `items` from which one of them is reachable."""
    opposite: dict[Item, list[Item]] = {}
    for item in items:
        for neighbour in neighbours(item):
            opposite.setdefault(neighbour, []).append(item)
    return reachable(ends, lambda item: opposite.get(item, ()))
