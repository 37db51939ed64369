"""Makes the chunks round each sum as the plain loop does.

A reduction leaves the order of its terms open, and the C generator picks one that suits its vectors. With a chunk in
each lane it would pick another. So each sum is written out here, term by term, in the order that the plain loop was
given. This mirrors the reductions of `targets/c/nests.py`, and `test_rounding.py` checks that the two agree.
"""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Iterator, Mapping

from funcrnn.engine.passes import cost
from funcrnn.engine.passes.schedule import NestSchedule
from funcrnn.engine.program import tensors as ir

_LONGEST_SUM = 2048  # In instructions. A longer one keeps its loop, or the C compiler would take seconds.
_MOST_TERMS_IN_TURN = 256  # Each makes the expression deeper, and Python's stack must hold all of it.


def rounded_as(program: ir.TensorProgram, schedules: Mapping[ir.Nest, NestSchedule], lanes: int) -> ir.TensorProgram:
    """`schedules` are those of the same program as the plain loop has it, in vectors of so many `lanes`."""
    by_axis = {axis: own for nest, own in schedules.items() for axis in nest.axes}
    by_target = {store.target.buffer: (store, own) for nest, own in schedules.items() for store in nest.stores}

    def written_out(nest: ir.Nest) -> ir.Nest:
        (store,) = nest.stores
        if not store.depends_on_order:
            return nest
        kept = ir.axes_in(store.target)
        summed = [axis for axis in nest.axes if axis not in kept]
        terms = math.prod(axis.extent or 1 for axis in summed)
        if terms * (1 + cost.instructions_of(nest)) > _LONGEST_SUM:
            return nest
        if all(axis in by_axis for axis in summed):
            schedule, names = by_axis[summed[0]], {axis: axis for axis in summed}
        elif store.target.buffer in by_target:  # the plain loop has joined it to another nest, whose axes it took
            theirs, schedule = by_target[store.target.buffer]
            names = {new: old for new, old in _paired_axes(theirs, store) if old in summed}
        else:
            return nest
        # A wrong pairing that is one to one only changes the order of the terms.
        is_one_to_one = len(names) == len(set(names.values())) == len(summed)
        if not is_one_to_one or any(new.extent != old.extent for new, old in names.items()):
            return nest  # the plain loop has cut the sum among its tasks
        if terms > _MOST_TERMS_IN_TURN * schedule.copies * (lanes if schedule.vector in names else 1):
            return nest
        value = _Sum(store, names, schedule, lanes).value()
        return ir.Nest(tuple(axis for axis in nest.axes if axis in kept), (ir.Store(store.target, value),))

    return dataclasses.replace(program, body=ir.map_nests(program.body, written_out))


def _paired_axes(one: ir.Store, other: ir.Store) -> Iterator[tuple[ir.Axis, ir.Axis]]:
    """The axes that stand in the same places in two forms of one store."""
    for own, theirs in zip(one.loads, other.loads, strict=False):
        for a, b in zip(own.indices, theirs.indices, strict=False):
            axes = ([term for term, _ in index.terms if isinstance(term, ir.Axis) and term.extent] for index in (a, b))
            yield from zip(*axes, strict=False)


class _Sum:
    """`names` has the store's summed axes, by their names in the schedule."""

    def __init__(self, store: ir.Store, names: Mapping[ir.Axis, ir.Axis], schedule: NestSchedule, lanes: int) -> None:
        self._store, self._names, self._schedule = store, names, schedule
        self._axes = [axis for axis in schedule.blocks if axis in names]
        self._lanes = lanes if schedule.vector in names else 1
        self._identity = ir.Number(ir.identity_of(store.combine or "", store.target.dtype), store.target.dtype)

    def value(self) -> ir.Expression:
        """The terms are dealt out to some running totals in each lane. Those are added in pairs, and then the lanes."""
        totals: list[list[ir.Expression | None]] = [[None] * self._schedule.copies for _ in range(self._lanes)]
        # Outside a loop, the generator knows that a total starts from nothing, and takes the first term as it is.
        if any((axis.extent or 1) >= 2 * self._width(axis) for axis in self._axes):
            totals = [[self._identity] * self._schedule.copies for _ in range(self._lanes)]
        for turn, point in self._points():
            for lane, own in enumerate(totals):
                place = turn % len(own)
                own[place] = self._with_term(own[place], point, lane)
        lanes = [self._in_pairs(own) for own in totals]
        return self._in_pairs(lanes) or self._identity

    def _step(self, axis: ir.Axis) -> int:
        return self._lanes if axis is self._schedule.vector else 1

    def _width(self, axis: ir.Axis) -> int:
        return self._schedule.blocks[axis] * self._step(axis)

    def _points(self) -> Iterator[tuple[int, dict[ir.Axis, int]]]:
        """In running order, each vector of terms: the number of the code that adds it, and its first indices."""
        numbers: dict[object, int] = {}
        for starts in itertools.product(*(range(0, axis.extent or 1, self._width(axis)) for axis in self._axes)):
            first = dict(zip(self._axes, starts, strict=True))
            sizes = {axis: min(self._width(axis), (axis.extent or 1) - first[axis]) for axis in self._axes}
            order = sorted(self._axes, key=lambda axis: -math.ceil(sizes[axis] / self._step(axis)))
            for offsets in itertools.product(*(range(0, sizes[axis], self._step(axis)) for axis in order)):
                # All whole blocks share the code of a loop, and what is left over has its own.
                turn = numbers.setdefault((*sizes.values(), *offsets), len(numbers))
                yield turn, {axis: first[axis] + offset for axis, offset in zip(order, offsets, strict=True)}

    def _with_term(self, total: ir.Expression | None, point: dict[ir.Axis, int], lane: int) -> ir.Expression:
        indices = {axis: index + lane * (axis is self._schedule.vector) for axis, index in point.items()}
        if any(index >= (axis.extent or 1) for axis, index in indices.items()):
            return total or self._identity
        term = ir.rewritten(self._store, {self._names[axis]: ir.Index(i) for axis, i in indices.items()}).value
        if total and self._store.combine == "add" and isinstance(term, ir.Apply) and term.operation == "mul":
            return ir.Apply("fma", (*term.arguments, total), term.dtype)
        return self._combined(total, term) or term

    def _combined(self, a: ir.Expression | None, b: ir.Expression | None) -> ir.Expression | None:
        if a is None or b is None or a is b is self._identity:
            return a or b
        return ir.Apply(self._store.combine or "", (a, b), a.dtype)

    def _in_pairs(self, values: list[ir.Expression | None]) -> ir.Expression | None:
        while len(values) > 1:
            values = [*values[2:], self._combined(*values[:2])]
        return values[0]
