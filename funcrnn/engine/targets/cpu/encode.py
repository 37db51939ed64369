"""Writes a plan as the words that native/plan.cc reads."""

from __future__ import annotations

import numpy as np

from funcrnn.engine.program import rows as ir
from funcrnn.engine.targets.cpu import library
from funcrnn.engine.targets.cpu.code import (
    ColumnSum,
    Factor,
    Instruction,
    MatrixProducts,
    Narrow,
    OuterProducts,
    Phase,
    Plan,
    RowLayout,
    RowOperation,
)
from funcrnn.engine.targets.cpu.formats import Format
from funcrnn.engine.targets.cpu.tuning import Tuning

_ROWWISE, _TOTAL, _PRODUCT, _OUTER_PRODUCTS, _NARROW = range(5)


def encode(code: Plan, tuning: Tuning, program: ir.Program, rows: int, steps: int) -> np.ndarray:
    """The header, the regions, the region of active steps, and the instructions of each phase."""
    used = {span.value for each in code.instructions for span in each.spans}
    regions = {buffer: index for index, buffer in enumerate(sorted(used | ({code.active} - {None})))}  # pyright: ignore
    words = [library.chosen_instruction_set(), program.dtype == np.float64, rows, steps, program.reverse]
    words += [tuning.groups, tuning.members, tuning.pipelined, tuning.rows_at_once, tuning.block_rows]
    words += [_tile_rows(code, tuning), len(regions)]
    for buffer in (code.buffers[index] for index in regions):
        words += [buffer.layout, buffer.width, *([] if buffer.array is None else [buffer.array])]
    words.append(-1 if code.active is None else regions[code.active])
    for phase in Phase:
        instructions = [each for each in code.instructions if each.phase == phase]
        words += [len(instructions), *(word for each in instructions for word in _instruction(each, regions, tuning))]
    return np.array(words, np.int64)


def _tile_rows(code: Plan, tuning: Tuning) -> int:
    """Counts the tiles of the fullest phase, and twice the widest row for whatever else passes through the cache."""
    columns = 1
    for phase in Phase:
        spans = [span for each in code.instructions if each.phase == phase and each.is_rowwise for span in each.spans]
        tiles = {span.value for span in spans if code.buffers[span.value].layout == RowLayout.TILE}
        widest = max((span.width for span in spans), default=0)
        columns = max(columns, sum(max(code.buffers[tile].width, 16) for tile in tiles) + 2 * widest)
    return min(max(tuning.tile_columns // columns, 1), 32)


def _instruction(instruction: Instruction, regions: dict[int, int], tuning: Tuning) -> list[int]:
    first, *others = operands = [(regions[span.value], span.start) for span in instruction.spans]
    width = instruction.spans[0].width

    def terms(matrices: list[Factor], format: Format) -> list[int]:
        words = [format, *first, len(matrices)]
        for (*matrix, scales), left in zip(matrices, others, strict=False):
            scaling = [] if format.widened != Format.INT8 else [1, *scales] if scales else [0]
            words += [*matrix, *scaling, *left]
        return words

    match instruction:
        case RowOperation():
            number = library.loaded().operations.index(instruction.operation)
            return [_ROWWISE, max(span.width for span in instruction.spans), number, *sum(operands, ())]
        case ColumnSum():
            return [_TOTAL, width, *first, instruction.result]
        case Narrow():
            return [_NARROW, instruction.sources[0].width, instruction.format, *first, *others[0]]
        case OuterProducts():
            lefts = zip(instruction.results, instruction.sources[1:], strict=True)
            results = [Factor(result, False, left.width) for result, left in lefts]
            return [_OUTER_PRODUCTS, width, *terms(results, instruction.format)]
        case MatrixProducts():
            addend = [1, *others[-1]] if len(others) > len(instruction.matrices) else [0]
            packs = tuning.packs(instruction.phase)
            return [_PRODUCT, width, *terms(instruction.matrices, instruction.format), packs, *addend]
    raise TypeError(f"The interpreter has no {type(instruction).__name__}.")
