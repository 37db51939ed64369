"""Finds the rows of a program: the directions along which it does not mix, and so can be cut into tasks.

An axis that indexes a dimension of a temporary as it stands belongs with that dimension. A `Direction` is a set of axes
and dimensions that belong together in this way: the batch, the heads, the channels, or a `vmap`.
"""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Hashable, Iterable, Sequence

from funcrnn.engine.graph.reach import reachable
from funcrnn.engine.program import tensors as ir

Dimension = tuple[ir.Buffer, int]


@dataclasses.dataclass(eq=False)
class Direction:
    """Attributes:
    apart: whether nothing moves along it, so that it holds rows.
    summed: buffers that hold a sum along it, which only adds up into results. Each task makes its share of them.
    """

    extent: int
    axes: set[ir.Axis] = dataclasses.field(default_factory=set)
    dimensions: dict[ir.Buffer, int] = dataclasses.field(default_factory=dict)
    apart: bool = True
    summed: set[ir.Buffer] = dataclasses.field(default_factory=set)


def directions_of(program: ir.TensorProgram) -> list[Direction]:
    """Every direction, with those that hold the most data first."""
    nests, outside = ir.nests_of(program.body), {*program.operands, *program.results}
    groups, mixed = _groups(nests, outside)
    calls = ir.calls_of(program.body)
    passed = {buffer for call in calls for buffer in call.buffers}
    mixed.update((buffer, i) for buffer in passed for i in range(len(buffer.shape)))  # a routine takes them whole
    has_effect = any(call.has_effect for call in calls)  # each task would repeat it
    nest_of = {axis: nest for nest in nests for axis in nest.axes}
    readers: dict[ir.Buffer, list[ir.Store]] = collections.defaultdict(list)
    writers: dict[ir.Buffer, list[tuple[ir.Nest, ir.Store]]] = collections.defaultdict(list)
    for nest in nests:
        for store in nest.stores:
            writers[store.target.buffer].append((nest, store))
            for load in store.loads:
                readers[load.buffer].append(store)
    flags = {part.flag for part in ir.walk(program.body) if isinstance(part, ir.While | ir.Branch)}

    directions = []
    for group in groups:
        axes = [member for member in group if isinstance(member, ir.Axis)]
        dimensions: list[Dimension] = [member for member in group if isinstance(member, tuple)]
        if axes:
            direction = Direction(axes[0].extent or 0, set(axes), dict(sorted(dimensions, key=lambda d: d[1])))
            once = len({nest_of[axis] for axis in axes}) == len(axes) and len(direction.dimensions) == len(dimensions)
            direction.apart = once and mixed.isdisjoint(group) and not has_effect
            if direction.apart:
                reducing = [s for a in axes for s in nest_of[a].stores if not _moves_along(s.target, a)]
                summed = _only_added(direction, reducing, readers, writers)
                direction.apart = summed is not None and flags.isdisjoint(summed) and passed.isdisjoint(summed)
                direction.summed = summed or set()
            directions.append(direction)
    directions.sort(key=lambda direction: -sum(buffer.size for buffer in direction.dimensions))
    return _with_twins_joined(directions, nest_of, program)


def _moves_along(access: ir.Load, axis: ir.Axis) -> bool:
    return any(term is axis for index in access.indices if not index.computed for term, _ in index.terms)


def _groups(nests: Iterable[ir.Nest], outside: set[ir.Buffer]) -> tuple[list[list[Hashable]], set[Hashable]]:
    """The axes and dimensions that belong together, and those of them that some access does not take as they stand."""
    group: dict[Hashable, list[Hashable]] = {}
    mixed: set[Hashable] = set()
    for nest in nests:
        group.update((axis, [axis]) for axis in nest.axes)
        for access in nest.accesses:
            for i, index in enumerate(() if access.buffer in outside else access.indices):
                dimension, axis = (access.buffer, i), index.axis
                if axis not in nest.axes or axis is None or axis.extent != access.buffer.shape[i]:
                    mixed.update([dimension, *(term for term, _ in index.terms)])
                    continue
                small, large = sorted((group[axis], group.setdefault(dimension, [dimension])), key=len)
                if small is not large:
                    large += small
                    group.update((member, large) for member in small)
    return list({id(members): members for members in group.values()}.values()), mixed


def _only_added(
    direction: Direction,
    reducing: Sequence[ir.Store],
    readers: dict[ir.Buffer, list[ir.Store]],
    writers: dict[ir.Buffer, list[tuple[ir.Nest, ir.Store]]],
) -> set[ir.Buffer] | None:
    """The buffers that these reductions flow into, if they hold nothing else and are only copied and added."""
    if any(store.combine != "add" for store in reducing):
        return None
    summed = reachable((s.target.buffer for s in reducing), lambda buffer: (s.target.buffer for s in readers[buffer]))

    def is_share(value: ir.Expression) -> bool:
        if isinstance(value, ir.Apply):
            return value.operation in ("add", "sub", "accumulate") and all(map(is_share, value.arguments))
        if isinstance(value, ir.Load):
            return value.buffer in summed and not any(index.computed for index in value.indices)
        return isinstance(value, ir.Number) and value.value == 0

    for nest, store in (pair for buffer in summed for pair in writers[buffer]):
        if store in reducing:
            if any(load.buffer in summed for load in store.loads):
                return None
        elif (
            store.scatters
            or store.combine not in (None, "add")
            or not is_share(store.value)
            or not direction.axes.isdisjoint(nest.axes)
        ):
            return None
    return summed


def _with_twins_joined(
    directions: list[Direction], nest_of: dict[ir.Axis, ir.Nest], program: ir.TensorProgram
) -> list[Direction]:
    """Joins rows of one length that never meet, as in two states that ignore each other: tasks would redo one."""
    joined: list[Direction] = []

    def places(direction: Direction) -> set[Hashable]:
        return {*(nest_of[axis] for axis in direction.axes), *direction.dimensions, *direction.summed}

    def indexed(direction: Direction) -> set[Dimension]:
        accesses = ((axis, access) for axis in direction.axes for access in nest_of[axis].accesses)
        return {(a.buffer, i) for axis, a in accesses for i, index in enumerate(a.indices) if index.axis is axis}

    def never_meet(one: Direction, other: Direction) -> bool:
        # Rows that end early must really be the same rows, and not just as many.
        if program.padding and indexed(one).isdisjoint(indexed(other)):
            return False
        shares_unseen = all(a.summed.isdisjoint(_touched(b, nest_of)) for a, b in ((one, other), (other, one)))
        return shares_unseen and places(one).isdisjoint(places(other))

    for direction in directions:
        alike = (other for other in joined if other.apart and direction.apart and other.extent == direction.extent)
        if twin := next((other for other in alike if never_meet(other, direction)), None):
            twin.axes |= direction.axes
            twin.dimensions |= direction.dimensions
            twin.summed |= direction.summed
        else:
            joined.append(direction)
    return joined


def _touched(direction: Direction, nest_of: dict[ir.Axis, ir.Nest]) -> set[ir.Buffer]:
    return {access.buffer for axis in direction.axes for access in nest_of[axis].accesses}
