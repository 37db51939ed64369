"""Decides where each temporary lives."""

from __future__ import annotations

import collections

from funcrnn.engine.program.rows import Span
from funcrnn.engine.targets.cpu.code import Copy, Formula, Instruction, Phase, Plan, RowLayout


def drop_copies(code: Plan) -> None:
    """Computes a temporary in the place to which it would be copied: a concatenation, a state or an output."""
    copies = [each for each in code.instructions if isinstance(each, Copy)]
    # Concatenations come first, so that every write to a next state is known when it is moved. Outputs come last.
    for copy in sorted(copies, key=lambda each: (not code.is_temporary(each.target), not code.updates_state(each))):
        target, source = copy.spans
        movable = code.is_temporary(source) and code.is_whole(source) and source.value != target.value
        if not movable or (target.value in code.states and not _fits_in_state(code, copy)):
            continue
        code.instructions.remove(copy)
        _move(code, source.value, target)


def _fits_in_state(code: Plan, copy: Instruction) -> bool:
    """Whether the old state is read for the last time before the next one is first written."""
    state, temporary = copy.spans
    users = [each for each in code.instructions if any(span.value == temporary.value for span in each.spans)]
    if any(each.phase != Phase.LOOP for each in users):
        return False
    first = users[0]
    later = [each for each in code.instructions[code.instructions.index(first) :] if each.phase == Phase.LOOP]
    in_place = isinstance(first, Formula) and first.target == temporary
    return not any(
        span.value == state.value and not (each is first and in_place and span == state)
        for each in later
        for span in each.sources
    )


def _move(code: Plan, buffer: int, home: Span) -> None:
    def moved(span: Span) -> Span:
        return Span(home.value, home.start + span.start, span.width) if span.value == buffer else span

    for each in code.instructions:
        each.target, each.sources = each.target and moved(each.target), [moved(span) for span in each.sources]


def assign_layouts(code: Plan) -> None:
    """Gives each temporary the shortest life that serves its readers, and lets tiles use the memory of dead ones."""
    uses: dict[int, list[tuple[Phase, int, int]]] = collections.defaultdict(list)
    run = 0
    for position, each in enumerate(code.instructions):
        run += not each.is_rowwise
        for span in filter(code.is_temporary, each.spans):
            uses[span.value].append((each.phase, run if each.is_rowwise else -1, position))

    last_use: dict[int, int] = {}
    for buffer, used in uses.items():
        phases, runs, positions = map(set, zip(*used, strict=True))
        if len(phases) == 1 and len(runs) == 1 and runs != {-1}:
            code.buffers[buffer].layout, last_use[buffer] = RowLayout.TILE, max(positions)
        else:
            code.buffers[buffer].layout = RowLayout.SLOT if phases == {Phase.LOOP} else RowLayout.BLOCK
    _reuse_tiles(code, last_use)


def _reuse_tiles(code: Plan, last_use: dict[int, int]) -> None:
    free: dict[int, list[int]] = collections.defaultdict(list)
    homes: dict[int, int] = {}

    def housed(span: Span) -> Span:
        if span.value in last_use and span.value not in homes:
            vacant = free[code.buffers[span.value].width]
            homes[span.value] = vacant.pop() if vacant else span.value
        return span._replace(value=homes.get(span.value, span.value))

    for position, each in enumerate(code.instructions):
        dying = {span.value for span in each.spans if last_use.get(span.value) == position}
        each.target, each.sources = each.target and housed(each.target), [housed(span) for span in each.sources]
        for buffer in dying:
            free[code.buffers[buffer].width].append(homes[buffer])
