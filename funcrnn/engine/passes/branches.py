"""Takes a choice out of a large nest, if it is the same at all of its points.

A masked step ends with `state[i, j] = select(active, state[i, j], new[i, j])`. Where a task has one row, that reads
both arrays only to keep one. Two copies of the nest, one for each value of `active`, each read just what they need.
"""

from __future__ import annotations

import collections
import dataclasses
import functools
from collections.abc import Hashable, Iterator, Sequence

from funcrnn.engine.passes import cost
from funcrnn.engine.passes.products import points_of
from funcrnn.engine.program import tensors as ir


def with_branches(
    body: Sequence[ir.Instruction], vector_of: dict[ir.Nest, ir.Axis | None]
) -> tuple[ir.Instruction, ...]:
    """`vector_of` has the axis that fills the lanes, and learns the new nests."""
    done: list[ir.Instruction] = []
    for part in body:
        if isinstance(part, ir.Block):
            done.append(dataclasses.replace(part, body=with_branches(part.body, vector_of)))
        elif isinstance(part, ir.Nest) and (condition := _commonest_condition(part)):
            done += _branched(part, condition, vector_of)
        else:
            done.append(part)
    return tuple(done)


def _place(value: ir.Expression) -> Hashable:
    return (value.buffer, value.indices) if isinstance(value, ir.Load) else None


def _commonest_condition(nest: ir.Nest) -> ir.Load | None:
    if points_of(nest.axes) < cost.FEWEST_POINTS_BRANCHED:
        return None
    parts = (part for store in nest.stores for part in store.parts)
    choosers = (part.arguments[0] for part in parts if isinstance(part, ir.Apply) and part.operation == "select")
    loads = (own for own in choosers if isinstance(own, ir.Load) and own.dtype == ir.BOOL)
    written = ir.written_by([nest])
    steady = [
        own
        for own in loads
        if ir.axes_in(own).isdisjoint(nest.axes)
        and own.buffer not in written
        and not any(index.computed for index in own.indices)
    ]
    counts = collections.Counter(map(_place, steady))
    return max(steady, key=lambda own: counts[_place(own)], default=None)


def _branched(nest: ir.Nest, condition: ir.Load, vector_of: dict[ir.Nest, ir.Axis | None]) -> Iterator[ir.Instruction]:
    for holds, test in ((True, condition), (False, ir.Apply("not", (condition,), ir.BOOL))):
        flag = ir.Buffer((), ir.BOOL)
        testing = ir.Nest((), (ir.Store(ir.Load(flag, ()), test),))
        copy = ir.Nest(nest.axes, tuple(_assuming(store, condition, holds) for store in nest.stores))
        vector_of[testing], vector_of[copy] = None, vector_of[nest]
        yield from (testing, ir.Branch(flag, (copy,)))


def _assuming(store: ir.Store, condition: ir.Load, holds: bool) -> ir.Store:
    @functools.cache
    def chosen(value: ir.Expression) -> ir.Expression:
        if not isinstance(value, ir.Apply):
            return value
        if value.operation == "select" and _place(value.arguments[0]) == _place(condition):
            return chosen(value.arguments[2 if holds else 1])
        return ir.Apply(value.operation, tuple(map(chosen, value.arguments)), value.dtype)

    return dataclasses.replace(store, value=chosen(store.value))
