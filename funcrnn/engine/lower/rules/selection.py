"""`select_n`, which among versions of one table costs only the places where they differ."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from funcrnn.engine.lower.builder import Builder, is_far_smaller
from funcrnn.engine.lower.edits import masked
from funcrnn.engine.lower.tensor import Tensor, apply, edited, mapped, whole
from funcrnn.engine.program import tensors as ir


def select(which: ir.Expression, *cases: ir.Expression) -> ir.Expression:
    """The case whose number is `which`, or the nearest to it."""
    result = cases[0]
    for i, case in enumerate(cases[1:], 1):
        result = apply("select", which if which.dtype == ir.BOOL else apply("le", i, which), result, case)
    return result


def is_chosen(which: ir.Expression, case: int, last: int) -> ir.Expression:
    """Whether `select` takes this one of the cases from 0 to `last`."""
    if which.dtype == ir.BOOL:
        return which if case else apply("not", which)
    return apply("eq", apply("min", apply("max", which, 0), last), case)


def of_one_table(b: Builder, which: Tensor, cases: Sequence[Tensor]) -> Tensor | None:
    """The selection as edits of one table, or None if it takes a pass over every element.

    Each case keeps its own edits, under the mask that says where it is chosen. If one flag chooses for all elements,
    a case may also be a mere filling, as in `where(done, 0, table)`: that is written only when it is chosen.
    """
    if all(case is cases[0] for case in cases):
        return cases[0]
    table = next(filter(None, map(b.table_of, cases)), None)
    if table is None or (choice := _before_broadcast(which, table)) is None:
        return None
    versions = {i: case for i, case in enumerate(cases) if case.buffer is table}
    fillings = {i: _before_broadcast(case, table) for i, case in enumerate(cases) if i not in versions}
    if fillings and (choice.size > 1 or None in fillings.values()):
        return None

    def mask_for(case: int) -> Tensor:
        mask = mapped(functools.partial(is_chosen, case=case, last=len(cases) - 1), ir.BOOL, choice)
        return b.copy(mask).spread(table.shape, range(len(choice.shape)))

    shared = _shared_start([case.edits for case in versions.values()])
    edits = list(shared)
    for i, case in versions.items():
        if own := case.edits[len(shared) :]:
            edits += masked(own, table, mask_for(i).at)
    for i, filling in fillings.items():
        assert filling is not None
        values = b.detached(filling).spread(table.shape, range(len(filling.shape)))
        flag = b.flag(mask_for(i).at([ir.Index()] * len(table.shape)))
        with b.captured() as writing:
            b.write(values, whole(table))
        edits.append(ir.Branch(flag, tuple(writing)))
    return edited(table, edits)


def _before_broadcast(tensor: Tensor, table: ir.Buffer) -> Tensor | None:
    """The tensor with a size of 1 along each axis on which it does not depend, if it is then far the smaller."""
    if tensor.pieces or tensor.edits:
        return None
    axes = [ir.Axis(size) for size in tensor.shape]
    element = tensor.at([ir.Index.of(axis) for axis in axes])
    used = ir.axes_in(ir.Load(table, (ir.Index.of(element),)))
    small = tensor.view([size if axis in used else 1 for axis, size in zip(axes, tensor.shape, strict=True)], list)
    return small if is_far_smaller(small, table) else None


def _shared_start(sequences: Sequence[Sequence[ir.Instruction]]) -> list[ir.Instruction]:
    shared = []
    for first, *others in zip(*sequences, strict=False):
        if any(other is not first for other in others):
            break
        shared.append(first)
    return shared
