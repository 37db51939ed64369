"""Rewrites that make one instruction of several."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterator

from funcrnn.engine.backends.cpu.code import Code, Formula, Instruction, MatrixProducts, OuterProducts
from funcrnn.engine.program.rows import Span

_ADD = "add(_,_)"


def fuse_products(code: Code, *, hoist: bool) -> None:
    """Makes each sum of products one accumulation. With `hoist`, the terms that need no state form one of their own."""
    writers, recurrent = code.private_writers(), code.downstream(code.states)
    products = {span: each for span, each in writers.items() if isinstance(each, MatrixProducts)}

    def terms(addition: Instruction) -> list[Span]:
        found, waiting = [], addition.sources[::-1]
        while waiting:
            if _adds(writers.get(span := waiting.pop())):
                waiting += writers[span].sources[::-1]
            else:
                found.append(span)
        return found

    def accumulate(spans: list[Span]) -> Span:
        own, addends = [products[s] for s in spans if s in products], [s for s in spans if s not in products]
        while len(addends) > 1:
            addends[:2] = [emit(Formula(code.new_buffer(spans[0].width), addends[:2], _ADD))]
        if not own:
            return addends[0]
        factors, matrices = [each.sources[0] for each in own], [each.matrices[0] for each in own]
        return emit(MatrixProducts(code.new_buffer(spans[0].width), factors + addends, matrices))

    def emit(instruction: Instruction) -> Span:
        rewritten.append(instruction)
        return instruction.spans[0]

    inner = {span for each in code.instructions if _adds(each) for span in each.sources if span in writers}
    rewritten: list[Instruction] = []
    for each in code.instructions:
        spans = terms(each) if _adds(each) and each.target not in inner else []
        if products.keys().isdisjoint(spans):
            rewritten.append(each)
            continue
        early, late = [s for s in spans if s.value not in recurrent], [s for s in spans if s.value in recurrent]
        accumulate([accumulate(early), *late] if hoist and not products.keys().isdisjoint(early) else spans)
        rewritten[-1].target = each.target
    code.instructions = rewritten
    code.prune()


def fuse_outer_products(code: Code) -> None:
    """Sums with the same right factor pack it once."""
    sums = [each for each in code.instructions if isinstance(each, OuterProducts)]
    last = {each.sources[0]: each for each in sums}
    for each in sums:
        if (kept := last[each.sources[0]]) is not each:
            kept.sources.append(each.sources[1])
            kept.results += each.results
            code.instructions.remove(each)


def fuse_maps(code: Code, operations: Collection[str]) -> None:
    """Computes a value in the registers of its only reader, wherever the library has the two as one operation."""
    writers = {span: each for span, each in code.private_writers().items() if isinstance(each, Formula)}
    for each in code.instructions:
        if isinstance(each, Formula):
            inner = {s: writers[s] for s in each.sources if s in writers and writers[s].phase == each.phase}
            fusions = [fusion for fusion in _fusions(each, inner) if fusion[0] in operations]
            each.operation, each.sources = max(fusions, key=lambda fusion: len(fusion[0]))
    code.prune()


def _adds(instruction: Instruction | None) -> bool:
    return isinstance(instruction, Formula) and instruction.operation == _ADD


def _fusions(outer: Formula, inner: dict[Span, Formula]) -> Iterator[tuple[str, list[Span]]]:
    """Every way to write the instruction with some of its sources replaced by their formulas."""
    name = outer.operation.partition("(")[0]
    for order in [outer.sources, outer.sources[::-1]] if name in ("add", "mul") else [outer.sources]:
        choices = [[("_", [s]), *([(inner[s].operation, inner[s].sources)] if s in inner else [])] for s in order]
        for choice in itertools.product(*choices):
            yield f"{name}({','.join(formula for formula, _ in choice)})", [s for _, spans in choice for s in spans]
