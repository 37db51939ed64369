"""Decides when each instruction runs: before the loop on a block of steps, in the loop, or after it."""

from __future__ import annotations

from collections.abc import Callable

from funcrnn.engine.program.rows import Span
from funcrnn.engine.targets.cpu.code import Copy, Instruction, Join, MatrixProducts, Narrow, OuterProducts, Phase, Plan
from funcrnn.engine.targets.cpu.formats import Format


def assign_phases(code: Plan, *, hoist: bool, lean_loop: bool) -> None:
    """Products leave the loop if they can, since more rows then share each pass over the matrix.

    Those that feed the state leave only with `hoist`. With `lean_loop`, so does everything else that can.
    """
    step = [each for each in code.instructions if each.phase == Phase.LOOP]
    recurrent = code.downstream(code.states)
    feeding = code.upstream([each for each in step if code.updates_state(each)])
    independent = [each for each in step if code.is_temporary(each.target) and each.spans[0].value not in recurrent]
    early = code.upstream(
        [
            each
            for each in independent
            if lean_loop or (isinstance(each, MatrixProducts) and (hoist or each not in feeding))
        ]
    )
    late: set[int] = set()
    for each in step:
        reads = {span.value for span in each.sources}
        deferrable = each not in feeding and (
            isinstance(each, MatrixProducts) or (lean_loop and not reads & code.states)
        )
        if each in early:
            each.phase = Phase.BEFORE
        elif isinstance(each, OuterProducts) or deferrable or reads & late:
            each.phase = Phase.AFTER
            late.update([each.target.value] if each.target else [])
    _keep_states_for_later(code)


def _keep_states_for_later(code: Plan) -> None:
    """After the loop a state holds only its last value, so whatever reads it there gets a copy made at each step."""
    copies: dict[Span, Span] = {}
    for each in code.instructions:
        for index, span in enumerate(each.sources):
            if each.phase == Phase.AFTER and span.value in code.states:
                if span not in copies:
                    copies[span] = code.new_buffer(span.width)
                each.sources[index] = copies[span]
    code.instructions[:0] = [Copy(copy, [span]) for span, copy in copies.items()]


def narrow_left_factors(code: Plan, packs: Callable[[Phase], bool]) -> None:
    """Puts a `Narrow` before each product on a matrix unit. A unit cannot read a matrix that is not packed."""
    narrowed: dict[tuple[Span, Phase, Format], Span] = {}
    instructions: list[Instruction] = []
    for each in code.instructions:
        if isinstance(each, MatrixProducts) and not packs(each.phase):
            each.format = each.format.widened
        if isinstance(each, MatrixProducts) and each.format != each.format.widened:
            for index, source in enumerate(each.sources[: len(each.matrices)]):
                if (key := (source, each.phase, each.format)) not in narrowed:
                    narrowed[key] = code.new_buffer(each.format.words(source.width))
                    instructions.append(Narrow(narrowed[key], [source], each.format, phase=each.phase))
                each.sources[index] = narrowed[key]
        instructions.append(each)
    code.instructions = instructions


def order(code: Plan) -> None:
    """Sorts the instructions by phase, and gathers row operations into runs as long as the products allow."""
    stage: dict[Instruction, int] = {}  # Even for row operations, and odd for products.
    writers: dict[int, Instruction] = {}
    position = {each: index for index, each in enumerate(code.instructions)}
    for each in code.instructions:
        needed = [writers[span.value] for span in each.sources if span.value in writers]
        ready = max((stage[writer] for writer in needed if writer.phase == each.phase), default=0)
        stage[each] = ready + ready % 2 if each.is_rowwise else ready | 1
        if each.target and code.is_temporary(each.target):
            writers[each.target.value] = each
        elif len(each.sources) == 1:  # A result is written as soon as it is known, while it is still in the cache.
            position[each] = position[needed[0]] if needed else -1

    def key(each: Instruction) -> tuple[int, ...]:
        return each.phase, code.updates_state(each), stage[each], position[each]

    code.instructions.sort(key=key)


def expand_concatenations(code: Plan) -> None:
    """One copy for each piece. Most of them vanish when storage is shared."""
    expanded: list[Instruction] = []
    for each in code.instructions:
        if not isinstance(each, Join):
            expanded.append(each)
            continue
        start = 0
        for piece in each.sources:
            expanded.append(Copy(Span(each.spans[0].value, start, piece.width), [piece], phase=each.phase))
            start += piece.width
    code.instructions = expanded
