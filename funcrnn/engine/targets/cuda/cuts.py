"""Finds where each value of a row program must be cut, so that elementwise operations only ever join whole pieces."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator

from funcrnn.engine.program.unfit import Unfit
from funcrnn.engine.targets.cuda.rows import program as ir

MOST_PIECES = 32


def cuts_of(program: ir.Program) -> list[set[int]]:
    """The columns at which a new piece starts, for each value and then for each state."""
    cuts: list[set[int]] = [set() for _ in (*program.values, *program.next_states)]
    links = list(_links(program))
    read = (span for value in program.values for span in ir.operands_of(value))
    for span in (*read, *program.next_states, *(span for _, span in program.outputs)):
        cuts[span.value] |= {span.start, span.start + (1 if span.repeated else span.width)}
    for target, offset, _ in links:
        cuts[target].add(offset)
    while sum([_share(cuts[target], offset, cuts[span.value], span) for target, offset, span in links]):
        if max(map(len, cuts)) > MOST_PIECES + 1:
            raise Unfit(f"the step shifts or slices a row into more than {MOST_PIECES} pieces")
    return cuts


def between(cuts: Iterable[int], start: int, width: int) -> list[tuple[int, int]]:
    """The pieces of `width` columns from `start`, each as its offset from `start` and its width."""
    edges = sorted({0, width} | {cut - start for cut in cuts if start < cut < start + width})
    return [(left, right - left) for left, right in itertools.pairwise(edges)]


def placed(concat: ir.Concat) -> Iterator[tuple[int, ir.Span]]:
    """Each span of a concatenation, with the column at which it lands."""
    return zip(itertools.accumulate((span.width for span in concat.pieces), initial=0), concat.pieces, strict=False)


def _links(program: ir.Program) -> Iterator[tuple[int, int, ir.Span]]:
    """Each (target, offset, span) for which the target's columns from `offset` stand in line with the span's."""
    first_state = len(program.values)
    for index, value in enumerate(program.values):
        match value:
            case ir.Map():
                yield from ((index, 0, span) for span in value.operands)
            case ir.Concat():
                yield from ((index, offset, span) for offset, span in placed(value))
            case ir.Carried():
                yield index, 0, ir.Span(first_state + value.index, 0, value.width)
    yield from ((first_state + index, 0, span) for index, span in enumerate(program.next_states))


def _share(target: set[int], offset: int, source: set[int], span: ir.Span) -> bool:
    """Gives each side the other's cuts, and says whether any was new."""
    if span.repeated:
        return False
    before = len(target) + len(source)
    inner = {cut - offset for cut in target} | {cut - span.start for cut in source}
    inner = {cut for cut in inner if 0 < cut < span.width}
    target.update(offset + cut for cut in inner)
    source.update(span.start + cut for cut in inner)
    return len(target) + len(source) > before
