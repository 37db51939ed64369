"""Instructions that change a few places of a large buffer, and how to mask them, undo them and do them again.

A `where` between an array and an updated one is the update under a mask. A loop that writes to a buffer whose old
contents are still wanted keeps a *journal* of what it overwrites. Either way the cost is that of the places touched.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from funcrnn.engine.lower.tensor import apply, constant
from funcrnn.engine.program import tensors as ir

Instructions = tuple[ir.Instruction, ...]

SPARSE = 8
"""A write is sparse if it touches at most one place in so many. Undoing one and doing it again takes five passes."""


class Journal(NamedTuple):
    """`recorded` is the original work, with a note of what it overwrites. `undo` must come before any `redo`."""

    recorded: Instructions
    undo: Instructions
    redo: Instructions


def points_of(nest: ir.Nest) -> int:
    return math.prod(axis.extent or 1 for axis in nest.axes)


def repeated(edits: Sequence[ir.Instruction]) -> Instructions:
    """The same work with axes of its own, since the passes take an axis to belong to one nest."""
    return ir.map_nests(edits, lambda nest: _nest(nest.axes, nest.stores[0]))


def masked(
    edits: Sequence[ir.Instruction], buffer: ir.Buffer, mask: Callable[[Sequence[ir.Index]], ir.Expression]
) -> Instructions:
    """The edits, leaving the buffer as it is at each place where `mask` is false."""

    def change(nest: ir.Nest) -> ir.Nest:
        (store,) = nest.stores
        if store.target.buffer is not buffer:
            return nest
        value = apply("select", mask(store.target.indices), store.target, store.value)
        return ir.Nest(nest.axes, (ir.Store(store.target, value),))

    return ir.map_nests(edits, change)


def always_overwrites(body: Sequence[ir.Instruction], buffer: ir.Buffer) -> bool:
    """Whether much of the buffer is written whichever branches are taken, so that a copy costs less than a journal."""
    for part in body:
        if isinstance(part, ir.Nest):
            if part.stores[0].target.buffer is buffer and SPARSE * points_of(part) > buffer.size:
                return True
        elif isinstance(part, ir.Repeat | ir.While) and always_overwrites(part.body, buffer):
            return True
    return False


def journal_of(body: Sequence[ir.Instruction], buffer: ir.Buffer) -> Journal:
    """The journal of what these instructions write to the buffer."""
    recorded, undo, redo = (), (), ()
    for part in body:
        if buffer not in ir.written_by([part]):
            own = Journal((part,), (), ())
        elif isinstance(part, ir.Nest):
            own = _of_write(part)
        elif isinstance(part, ir.Branch):
            own = Journal(*((ir.Branch(part.flag, inner),) for inner in journal_of(part.body, buffer)))
        else:
            own = _of_loop(part, buffer)
        recorded, undo, redo = (*recorded, *own.recorded), (*own.undo, *undo), (*redo, *own.redo)
    return Journal(recorded, undo, redo)


def _of_write(nest: ir.Nest, slots: Sequence[int] = (), slot: Sequence[ir.Index] = ()) -> Journal:
    """In a loop, each note is an array of so many `slots`, of which this turn has `slot`."""
    target = nest.stores[0].target

    def note(axes: Sequence[ir.Axis], like: ir.Expression) -> ir.Load:
        buffer = ir.Buffer((*slots, *(axis.extent for axis in axes)), like.dtype)
        return ir.Load(buffer, (*slot, *map(ir.Index.of, axes)))

    # What an index takes from outside the nest will have changed by the time of the undoing, so it is noted too.
    notes, indices = [], []
    for index in target.indices:
        own = ir.Index(index.offset, tuple(pair for pair in index.terms if pair[0] in nest.axes))
        rest = ir.Index(0, tuple(pair for pair in index.terms if pair[0] not in nest.axes))
        if rest.terms:
            varying = ir.axes_in(ir.Load(target.buffer, (rest,)))
            axes, start = [axis for axis in nest.axes if axis in varying], ir.Position(rest)
            noted = note(axes, start)
            notes.append(_nest(axes, ir.Store(noted, start)))
            own = own.plus(ir.Index.of(noted))
        indices.append(own)

    place, old, new = ir.Load(target.buffer, tuple(indices)), note(nest.axes, target), note(nest.axes, target)
    return Journal(
        recorded=(*notes, _nest(nest.axes, ir.Store(old, place)), nest),
        undo=(_nest(nest.axes, ir.Store(new, place)), _nest(nest.axes, ir.Store(place, old))),
        redo=(_nest(nest.axes, ir.Store(place, new)),),
    )


def _of_loop(loop: ir.Instruction, buffer: ir.Buffer) -> Journal:
    """Each write takes the next slot. Once all are taken the buffer is copied, which so many writes have paid for."""
    writes = [nest for nest in ir.nests_of([loop]) if nest.stores[0].target.buffer is buffer]
    capacity = max(1, buffer.size // (SPARSE * sum(map(points_of, writes))))
    count, slot = (ir.Load(ir.Buffer((), ir.INT32), ()) for _ in range(2))
    slots, now = (capacity + 1,), (ir.Index.of(slot),)  # The last slot takes what comes after the copy.
    writer = ir.Load(ir.Buffer(slots, ir.INT32), now)
    before, after = (ir.Buffer(buffer.shape, buffer.dtype) for _ in range(2))
    journals = {nest: _of_write(nest, slots, now) for nest in writes}
    taken, overflowed = apply("min", count, capacity), apply("lt", capacity, count)

    def recording(part: ir.Instruction) -> Instructions:
        if part in journals:
            return (
                *_if(apply("eq", count, capacity), _copy(buffer, before)),
                _set(slot, taken),
                _set(count, apply("add", slot, 1)),
                _set(writer, constant(writes.index(part), ir.INT32)),
                *journals[part].recorded,
            )
        if isinstance(part, ir.Repeat | ir.While | ir.Branch):
            return (dataclasses.replace(part, body=tuple(new for old in part.body for new in recording(old))),)
        return (part,)

    def of_the_writer(choices: Sequence[Instructions]) -> Instructions:
        return tuple(part for i, choice in enumerate(choices) for part in _if(apply("eq", writer, i), *choice))

    zero = constant(0, ir.INT32)
    undo_one = (_set(slot, apply("sub", slot, 1)), *of_the_writer([own.undo for own in journals.values()]))
    redo_one = (*of_the_writer([own.redo for own in journals.values()]), _set(slot, apply("add", slot, 1)))
    return Journal(
        recorded=(_set(count, zero), *recording(loop)),
        undo=(
            *_if(overflowed, _copy(buffer, after), _copy(before, buffer)),
            _set(slot, taken),
            *_while(apply("lt", 0, slot), *undo_one),
        ),
        redo=(
            _set(slot, zero),
            *_while(apply("lt", slot, taken), *redo_one),
            *_if(overflowed, _copy(after, buffer)),
        ),
    )


def _nest(axes: Sequence[ir.Axis], store: ir.Store) -> ir.Nest:
    own = {axis: ir.Axis(axis.extent) for axis in axes}
    return ir.Nest(tuple(own.values()), (ir.rewritten(store, {old: ir.Index.of(new) for old, new in own.items()}),))


def _set(target: ir.Load, value: ir.Expression) -> ir.Nest:
    return ir.Nest((), (ir.Store(target, value),))


def _copy(source: ir.Buffer, target: ir.Buffer) -> ir.Nest:
    axes = [None if size == 1 else ir.Axis(size) for size in source.shape]
    at = tuple(ir.Index.of(axis) if axis else ir.Index() for axis in axes)
    return ir.Nest(tuple(filter(None, axes)), (ir.Store(ir.Load(target, at), ir.Load(source, at)),))


def _if(condition: ir.Expression, *body: ir.Instruction) -> Instructions:
    flag = ir.Buffer((), ir.BOOL)
    return _set(ir.Load(flag, ()), condition), ir.Branch(flag, body)


def _while(condition: ir.Expression, *body: ir.Instruction) -> Instructions:
    flag = ir.Load(ir.Buffer((), ir.BOOL), ())
    return _set(flag, condition), ir.While(flag.buffer, (*body, _set(flag, condition)))
