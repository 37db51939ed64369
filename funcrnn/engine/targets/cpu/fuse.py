"""Rewrites that make one instruction of several."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterator

from funcrnn.engine.program.rows import Span
from funcrnn.engine.targets.cpu.code import Formula, Instruction, MatrixProducts, OuterProducts, Plan, RowLayout
from funcrnn.engine.targets.cpu.formats import Format

_ADD = "add(_,_)"


def fuse_scales(code: Plan) -> None:
    """A product with an 8-bit matrix scales its own columns, as it writes them."""
    writers = code.private_writers()
    for position, each in enumerate(code.instructions):
        if not isinstance(each, Formula) or each.operation != "mul(_,_)":
            continue
        product, scales = writers.get(each.sources[0]), each.sources[1]
        vector = code.buffers[scales.value]
        eight_bits = isinstance(product, MatrixProducts) and product.format.widened == Format.INT8
        if eight_bits and vector.layout == RowLayout.SHARED and vector.array is not None:
            assert isinstance(product, MatrixProducts)
            matrix = product.matrices[0]._replace(scales=(vector.array, scales.start))
            code.instructions[position] = MatrixProducts(each.target, product.sources, [matrix], product.format)
    code.prune()


def fuse_products(code: Plan, *, hoist: bool) -> None:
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
        for format in dict.fromkeys(each.format for each in own):
            alike = [each for each in own if each.format == format]
            factors, matrices = [each.sources[0] for each in alike], [each.matrices[0] for each in alike]
            addends = [emit(MatrixProducts(code.new_buffer(spans[0].width), factors + addends, matrices, format))]
        return addends[0]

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


def fuse_outer_products(code: Plan) -> None:
    """Sums with the same right factor pack it once."""
    sums = [each for each in code.instructions if isinstance(each, OuterProducts)]
    last = {(each.sources[0], each.format): each for each in sums}
    for each in sums:
        if (kept := last[each.sources[0], each.format]) is not each:
            kept.sources.append(each.sources[1])
            kept.results += each.results
            code.instructions.remove(each)


def fuse_maps(code: Plan, operations: Collection[str]) -> None:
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
