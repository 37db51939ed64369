"""Deals the points of a nest to the threads of a task."""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from funcrnn.engine.program import tensors as ir
from funcrnn.engine.targets.cuda.layout import WARP


class Deal(NamedTuple):
    """Each point of the `parallel` axes goes to `lanes` neighbouring threads, which take turns along the `inner` ones.

    Only a reduction has more than one lane. A scatter's inner axes are those along which it may write a place twice.
    """

    parallel: tuple[ir.Axis, ...]
    inner: tuple[ir.Axis, ...]
    lanes: int = 1

    def owner(self, access: ir.Load) -> Hashable | None:
        """Equal for two accesses only if a thread reaches the same elements in both. None where that is not known."""
        if self.lanes > 1 or any(index.computed for index in access.indices) or ir.axes_in(access) & {*self.inner}:
            return None
        place = {axis: i for i, axis in enumerate(self.parallel)}
        indices = tuple((i.offset, frozenset((place.get(t, t), by) for t, by in i.terms)) for i in access.indices)
        return tuple(axis.extent for axis in self.parallel), indices


def count_of(axes: Sequence[ir.Axis]) -> int:
    return math.prod(axis.extent or 1 for axis in axes)


def deal(nest: ir.Nest, team: int) -> Deal:
    (store,) = nest.stores
    kept = ir.axes_in(store.target) if store.combine else set(nest.axes)
    apart = _never_meeting(nest) if store.scatters else kept
    parallel, inner = (tuple(axis for axis in nest.axes if (axis in apart) == wanted) for wanted in (True, False))
    if team == 1 or store.scatters or not inner:
        return Deal(parallel, inner)
    # Neighbouring threads should read neighbouring elements of the largest array; failing that, none should be idle.
    largest = max(store.loads, key=lambda load: count_of([a for a in nest.axes if a in ir.axes_in(load)]), default=None)
    wanted = WARP if largest and _last_axes(largest) & {*inner} else max(team // count_of(parallel), 1)
    return Deal(parallel, inner, 1 << (min(wanted, WARP, max(count_of(inner) // 4, 1)).bit_length() - 1))


def _last_axes(access: ir.Load) -> set[ir.Axis]:
    """Those that index the dimension whose elements are neighbours."""
    indices = [index for index, size in zip(access.indices, access.buffer.shape, strict=True) if size != 1]
    return ir.axes_in(ir.Load(access.buffer, tuple(indices[-1:])))


def _never_meeting(nest: ir.Nest) -> set[ir.Axis]:
    """The axes of a scatter that alone move some index of the target, wherever it is read or written."""
    target, own, found = nest.stores[0].target, set(nest.axes), set()
    for i, index in enumerate(target.indices):
        direct = {term for term, _ in index.terms} & own
        computed = ir.Load(target.buffer, tuple(map(ir.Index.of, index.computed)))
        alike = all(access.indices[i] == index for access in nest.accesses if access.buffer is target.buffer)
        if len(direct) == 1 and alike and own.isdisjoint(ir.axes_in(computed)):
            found |= direct
    return found
