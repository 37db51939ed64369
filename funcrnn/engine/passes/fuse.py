"""Joins nests that run over the same points, so that a large array is passed over once."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence

from funcrnn.engine.program import tensors as ir

_FEWEST_POINTS = 33  # Smaller nests are written out in full, where joining them changes nothing.
_MANY_POINTS = 1000  # A few arrays of this size fill the first cache.
_MOST_STORES = 48  # Keeps the body of a loop short enough for the processor's cache of decoded instructions.
_MOST_REDUCTIONS = 5  # Each needs registers for its running totals, and there may be only 16.
_LOOK_BACK = 64  # The nests that are tried as hosts, which keeps this pass linear.


def fused(
    body: Sequence[ir.Instruction], vector_of: dict[ir.Nest, ir.Axis | None], *, sums_in_order: bool = False
) -> tuple[ir.Instruction, ...]:
    """The same work in fewer nests. `vector_of` has the axis that fills the lanes, and learns the new ones.

    Sums in order stay alone, since a nest that is joined to another takes that one's order of axes.
    """

    def may_join(nest: ir.Nest) -> bool:
        return _is_fusible(nest) and not (sums_in_order and nest.stores[0].depends_on_order)

    done: list[ir.Instruction] = []
    last_read: dict[ir.Buffer, int] = {}
    last_write: dict[ir.Buffer, int] = {}
    barrier = 0
    for part in _largest_last(body):
        if not isinstance(part, ir.Nest):
            if isinstance(part, ir.Block):
                done.append(dataclasses.replace(part, body=fused(part.body, vector_of, sums_in_order=sums_in_order)))
            else:
                done.append(part)
            barrier = len(done)
            continue
        (store,) = part.stores
        waits_for = [last_write.get(access.buffer, 0) for access in part.accesses]
        earliest = max(barrier, len(done) - _LOOK_BACK, last_read.get(store.target.buffer, 0), *waits_for)
        for place in range(earliest, len(done)) if may_join(part) else ():
            host = done[place]
            if isinstance(host, ir.Nest) and may_join(host) and (joined := _joined(host, part, vector_of)):
                done[place] = joined
                vector_of[joined] = vector_of[host]
                break
        else:
            place = len(done)
            done.append(part)
        last_write[store.target.buffer] = place
        last_read.update((load.buffer, max(place, last_read.get(load.buffer, 0))) for load in store.loads)
    return tuple(done)


def _largest_last(body: Sequence[ir.Instruction]) -> list[ir.Instruction]:
    """An order in which the largest nests wait for all the others that can go first, and so come to stand together."""
    large = max([_MANY_POINTS, *(_points(part) // 2 for part in body if isinstance(part, ir.Nest))])
    written: dict[ir.Buffer, int] = {}
    used: dict[ir.Buffer, int] = {}
    rounds, barrier = [], 0  # Large nests run in the odd rounds.
    for part in body:
        if not isinstance(part, ir.Nest):
            rounds.append(barrier := max(rounds, default=0))
            continue
        target = part.stores[0].target.buffer
        ready = max(barrier, used.get(target, 0), *(written.get(access.buffer, 0) for access in part.accesses))
        written[target] = own = ready | 1 if _points(part) > large else ready + ready % 2
        used.update((access.buffer, max(own, used.get(access.buffer, 0))) for access in part.accesses)
        rounds.append(own)
    return [body[i] for i in sorted(range(len(body)), key=rounds.__getitem__)]


def _points(nest: ir.Nest) -> int:
    return math.prod(axis.extent or 0 for axis in nest.axes)


def is_product(nest: ir.Nest) -> bool:
    """Whether it is a reduction that reads every element more than once, and so gains from a tile of registers."""
    store = nest.stores[0]
    return bool(store.combine) and not any(ir.axes_in(access) >= set(nest.axes) for access in nest.accesses)


def _is_fusible(nest: ir.Nest) -> bool:
    return _points(nest) >= _FEWEST_POINTS and not nest.stores[0].scatters and not is_product(nest)


def _joined(host: ir.Nest, guest: ir.Nest, vector_of: dict[ir.Nest, ir.Axis | None]) -> ir.Nest | None:
    if len(host.axes) != len(guest.axes) or len(host.stores) >= _MOST_STORES:
        return None
    pairs = _paired_axes(host, guest)
    vector = vector_of[guest]
    if pairs is None or (vector and pairs[vector]) is not vector_of[host]:
        return None
    store = ir.rewritten(guest.stores[0], {own: ir.Index.of(theirs) for own, theirs in pairs.items()})
    if store.combine and sum(bool(other.combine) for other in host.stores) >= _MOST_REDUCTIONS:
        return None
    for other in host.stores:
        for writer, reader in ((other, store), (store, other)):
            for access in (*reader.loads, reader.target):
                same_point = access.indices == writer.target.indices and not writer.combine
                if access.buffer is writer.target.buffer and not same_point:
                    return None
    return ir.Nest(host.axes, (*host.stores, store))


def _paired_axes(host: ir.Nest, guest: ir.Nest) -> dict[ir.Axis, ir.Axis] | None:
    """The host's axis for each of the guest's, judging by an array that both pass over in full."""
    for own in guest.accesses:
        for theirs in host.accesses:
            if own.buffer is theirs.buffer:
                pairs = {
                    a.axis: b.axis
                    for a, b in zip(own.indices, theirs.indices, strict=True)
                    if a.axis in guest.axes and b.axis in host.axes and a.axis and b.axis
                }
                distinct = len(set(pairs.values())) == len(guest.axes)
                if distinct and all(a.extent == b.extent for a, b in pairs.items()):
                    return pairs
    return None
