"""Rewrites that make one instruction of several."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterator

from funcrnn.engine.backends.cpu.code import OUTER, PRODUCT, Code, Instruction
from funcrnn.engine.program import Span

_ADD = "add(_,_)"


def fuse_products(code: Code, *, hoist: bool) -> None:
    """Makes each sum of products one accumulation. With `hoist`, the terms that need no state form one of their own."""
    writers, recurrent = code.private_writers(), code.downstream(code.states)

    def terms(span: Span) -> list[Span]:
        added = span in writers and writers[span].operation == _ADD
        return [term for source in writers[span].sources for term in terms(source)] if added else [span]

    def is_product(span: Span) -> bool:
        return span in writers and writers[span].operation == PRODUCT

    def accumulate(spans: list[Span]) -> Span:
        products, addends = (
            [writers[span] for span in spans if is_product(span)],
            [s for s in spans if not is_product(s)],
        )
        while len(addends) > 1:
            addends[:2] = [emit(_ADD, addends[:2], [], spans[0].width)]
        if not products:
            return addends[0]
        factors, matrices = [each.sources[0] for each in products], [each.matrices[0] for each in products]
        return emit(PRODUCT, factors + addends, matrices, spans[0].width)

    def emit(operation: str, sources: list[Span], matrices: list[tuple[int, bool]], width: int) -> Span:
        target = code.new_buffer(width)
        rewritten.append(Instruction(operation, target, sources, matrices))
        return target

    inner = {span for each in code.instructions if each.operation == _ADD for span in each.sources if span in writers}
    rewritten: list[Instruction] = []
    for each in code.instructions:
        spans = [term for source in each.sources for term in terms(source)] if each.operation == _ADD else []
        if each.target in inner or not any(map(is_product, spans)):
            rewritten.append(each)
            continue
        early, late = [s for s in spans if s.value not in recurrent], [s for s in spans if s.value in recurrent]
        accumulate([accumulate(early), *late] if hoist and any(map(is_product, early)) else spans)
        rewritten[-1].target = each.target
    code.instructions = rewritten
    code.prune()


def fuse_outer_products(code: Code) -> None:
    """Sums with the same right factor pack it once."""
    last = {each.sources[0]: each for each in code.instructions if each.operation == OUTER}
    for each in [each for each in code.instructions if each.operation == OUTER]:
        if (kept := last[each.sources[0]]) is not each:
            kept.sources.append(each.sources[1])
            kept.matrices += each.matrices
            code.instructions.remove(each)


def fuse_maps(code: Code, operations: Collection[str]) -> None:
    """Computes a value in the registers of its only reader, wherever the library has the two as one operation."""
    writers = code.private_writers()
    for each in code.instructions:
        if not each.operation.endswith(")"):
            continue
        inner = {s: writers[s] for s in each.sources if s in writers and writers[s].phase == each.phase}
        fusions = [fusion for fusion in _fusions(each, inner) if fusion[0] in operations]
        each.operation, each.sources = max(fusions, key=lambda fusion: len(fusion[0]))
    code.prune()


def _fusions(outer: Instruction, inner: dict[Span, Instruction]) -> Iterator[tuple[str, list[Span]]]:
    """Every way to write the instruction with some of its sources replaced by their formulas."""
    name = outer.operation.partition("(")[0]
    for order in [outer.sources, outer.sources[::-1]] if name in ("add", "mul") else [outer.sources]:
        choices = [[("_", [s]), *([(inner[s].operation, inner[s].sources)] if s in inner else [])] for s in order]
        for choice in itertools.product(*choices):
            yield f"{name}({','.join(formula for formula, _ in choice)})", [s for _, spans in choice for s in spans]
