"""Cuts a long step into C functions, so that the compiler's time and memory grow in proportion to it."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence

from funcrnn.engine.passes import cost
from funcrnn.engine.passes.schedule import NestSchedule
from funcrnn.engine.program import tensors as ir


def in_functions(
    body: Sequence[ir.Instruction],
    schedules: Mapping[ir.Nest, NestSchedule],
    copies_of: Callable[[ir.Instruction], int | None],
) -> tuple[ir.Instruction, ...]:
    """`copies_of` says how many times the body of an instruction is written out, if it is not a loop in C."""

    def length(part: ir.Instruction) -> int:
        if isinstance(part, ir.Nest):
            return math.prod(schedules[part].blocks.values()) * (1 + cost.instructions_of(part))
        if isinstance(part, ir.Block) and not isinstance(part, ir.Part):
            return 1 + (copies_of(part) or 1) * sum(map(length, part.body))
        return 1

    def cut(body: Sequence[ir.Instruction]) -> tuple[ir.Instruction, ...]:
        done: list[ir.Instruction] = []
        group: list[ir.Instruction] = []
        total = 0
        for part in body:
            own = length(part)
            # Only the first function has the pointers that are swapped.
            stays = any(isinstance(inner, ir.Swap | ir.Part) for inner in ir.walk([part]))
            stays = stays or (isinstance(part, ir.Block) and own > cost.USUAL_FUNCTION)
            if group and (stays or total + own > cost.USUAL_FUNCTION):
                done.append(ir.Part(ir.Axis(1), tuple(group)))
                group, total = [], 0
            if not stays:
                group.append(part)
                total += own
            elif isinstance(part, ir.Block) and not isinstance(part, ir.Part):
                done.append(dataclasses.replace(part, body=cut(part.body)))
            else:
                done.append(part)
        return (*done, ir.Part(ir.Axis(1), tuple(group))) if group else tuple(done)

    return cut(body) if sum(map(length, body)) > cost.LONGEST_FUNCTION else tuple(body)
