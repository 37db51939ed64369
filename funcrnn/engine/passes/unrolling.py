"""Decides which nests and inner loops are written out in full, with no loop left."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from funcrnn.engine.passes import cost
from funcrnn.engine.passes.schedule import USUAL_BODY, NestSchedule, length_in_full, schedule, turns_of
from funcrnn.engine.passes.vectors import nests_of_steps
from funcrnn.engine.program import tensors as ir

_MOST_VECTORS_ONCE = 24  # What runs once is written out only if it may be a state that stays in registers.


class Schedules(NamedTuple):
    """The schedule of each nest. Those of up to `limit` instructions are written out."""

    of: dict[ir.Nest, NestSchedule]
    limit: int


def schedules_for(
    body: Sequence[ir.Instruction],
    vector_of: Mapping[ir.Nest, ir.Axis | None],
    lanes: int,
    registers: int,
    most: float = math.inf,
) -> Schedules:
    """With the highest limit, up to `most`, that keeps the whole program short."""
    lengths = {nest: length_in_full(nest, vector_of[nest], lanes) for nest in ir.nests_of(body)}
    limits = (limit for limit in cost.LONGEST_NESTS if limit <= most)
    limit = next((limit for limit in limits if _length(body, lengths, limit) <= cost.LONGEST_PROGRAM), 0)
    repeated = set(nests_of_steps(body))

    def scheduled(nest: ir.Nest) -> NestSchedule:
        turns = turns_of(nest, vector_of[nest], lanes)
        if nest in repeated or nest.stores[0].combine or math.prod(turns.values()) <= _MOST_VECTORS_ONCE:
            return schedule(nest, vector_of[nest], lanes, registers, limit)
        return NestSchedule(vector_of[nest], dict.fromkeys(turns, 1))

    return Schedules({nest: scheduled(nest) for nest in lengths}, limit)


def written_out(part: ir.Instruction, lengths: Mapping[ir.Nest, int], limit: int) -> int | None:
    """The count of a `Repeat` that is short enough to need no loop. `lengths` has each nest's, in full."""
    if not isinstance(part, ir.Repeat) or part.count.terms or part.count.offset > cost.MOST_TURNS_IN_FULL:
        return None
    is_short = all(lengths[nest] <= limit for nest in ir.nests_of(part.body))
    return part.count.offset if is_short and _length(part.body, lengths, limit) <= cost.LONGEST_REPEAT else None


def _length(body: Sequence[ir.Instruction], lengths: Mapping[ir.Nest, int], limit: int) -> int:
    """Of the code, if nests of up to `limit` instructions are written out."""
    total = 0
    for part in body:
        if isinstance(part, ir.Nest):
            total += min(lengths[part], max(limit, USUAL_BODY))
        elif isinstance(part, ir.Block):
            total += _length(part.body, lengths, limit) * (written_out(part, lengths, limit) or 1)
    return total
