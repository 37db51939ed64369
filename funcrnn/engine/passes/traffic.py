"""Counts the data that one thread writes and another then reads, which must cross between their caches.

For a stencil that is a row at the edge of each band. For a transpose it is half of the array, and sharing the step can
then cost more than it saves.
"""

from __future__ import annotations

import collections
import math
from collections.abc import Sequence
from typing import NamedTuple

from funcrnn.engine.passes import boxes, cost
from funcrnn.engine.program import tensors as ir


class Touch(NamedTuple):
    """The elements that the thread with this piece of the work reads, or writes: at most `points` in the box."""

    buffer: ir.Buffer
    piece: int
    box: boxes.Box
    writes: bool
    points: int


Stage = Sequence[Touch] | ir.Swap
"""What happens between two meetings of the threads."""


def cycles(stages: Sequence[Stage], pieces: int) -> float:
    """That each thread waits in one step, once the step before has left each buffer with those who last wrote it."""
    writers: dict[ir.Buffer, list[Touch]] = collections.defaultdict(list)
    moved = 0.0
    for _ in range(2):
        moved = 0.0
        for stage in stages:
            if isinstance(stage, ir.Swap):
                writers[stage.one], writers[stage.other] = writers[stage.other], writers[stage.one]
            else:
                moved += _cycles_fetching(stage, writers, pieces * cost.SECOND_CACHE)
                _note_writes(stage, writers)
    return moved / pieces


def _cycles_fetching(stage: Sequence[Touch], writers: dict[ir.Buffer, list[Touch]], cached: int) -> float:
    """A buffer of more than `cached` bytes comes from further away, whoever wrote it.

    A thread that reads one buffer in several ways is taken to fetch only what the worst of them needs.
    """
    fetched: dict[tuple[ir.Buffer, int], float] = collections.defaultdict(float)
    made = {(touch.buffer, touch.piece, touch.box) for touch in stage if touch.writes}
    for read in {touch for touch in stage if (touch.buffer, touch.piece, touch.box) not in made}:
        if read.buffer.size * read.buffer.dtype.itemsize > cached:
            continue
        foreign = sum(_common(read, write) for write in writers[read.buffer] if write.piece != read.piece)
        key = read.buffer, read.piece
        lines = min(foreign, _common(read, read)) * read.buffer.dtype.itemsize / cost.LINE
        is_hidden = read.points >= cost.USES_TO_HIDE_MOVING * _common(read, read)
        per_line = cost.CYCLES_PER_LINE_HIDDEN if is_hidden else cost.CYCLES_PER_LINE_MOVED
        fetched[key] = max(fetched[key], lines * per_line)
    return sum(fetched.values())


def _note_writes(stage: Sequence[Touch], writers: dict[ir.Buffer, list[Touch]]) -> None:
    """A write replaces the earlier ones of which it covers at least half."""
    for write in (touch for touch in stage if touch.writes):
        kept = (old for old in writers[write.buffer] if 2 * _common(old, write) < _common(old, old))
        writers[write.buffer] = [*kept, write]


def _common(one: Touch, other: Touch) -> float:
    """The elements in both boxes. Along a dimension where that cannot be told, as many as can be."""
    sides = []
    for a, b, size in zip(one.box, other.box, one.buffer.shape, strict=True):
        if a.terms == b.terms:
            side = min(a.high, b.high) - max(a.low, b.low) + 1
        else:
            side = min(a.high - a.low, b.high - b.low) + 1
        sides.append(max(0, min(side, size or 1)))
    return min(math.prod(sides), one.points, other.points)
