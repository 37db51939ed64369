"""Estimates what a nest costs, in processor cycles, and which of its axes should fill the vectors."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Container, Iterable, Iterator
from typing import NamedTuple

from funcrnn.engine.program import tensors as ir

_INSTRUCTIONS = {**dict.fromkeys(ir.FUNCTIONS, 20), "exp": 12, "pow": 80, "lgamma": 200, "div": 6, "sqrt": 6, "max": 3}
_PER_CYCLE = 2


class AccessShape(NamedTuple):
    """Axes are given by their places in the nest. `contiguous` are those along which a vector is one load."""

    axes: tuple[int, ...]
    contiguous: tuple[int, ...]


class NestShape(NamedTuple):
    """All that the cost of a nest depends on, besides its extents."""

    instructions: int
    accesses: tuple[AccessShape, ...]
    reductions: tuple[AccessShape, ...]
    may_fill: tuple[int, ...]


def instructions_of(nest: ir.Nest) -> int:
    """At one point."""
    operations = (part.operation for store in nest.stores for part in store.parts if isinstance(part, ir.Apply))
    return sum(_INSTRUCTIONS.get(operation, 1) for operation in operations)


def shape_of(nest: ir.Nest, innermost: Callable[[ir.Buffer], int | None], packed: Container[ir.Buffer]) -> NestShape:
    """`innermost` gives the dimension of a buffer that is contiguous. `packed` ones can be read in any order."""
    place = {axis: i for i, axis in enumerate(nest.axes)}

    def access_shape(access: ir.Load) -> AccessShape:
        axes = sorted(place[axis] for axis in ir.axes_in(access) if axis in place)
        if access.buffer in packed and not any(index.computed for index in access.indices):
            return AccessShape(tuple(axes), tuple(axes))
        inner = innermost(access.buffer)
        if inner is None:
            return AccessShape(tuple(axes), ())
        indices = list(access.indices)
        own = indices[inner].terms
        indices[inner] = ir.Index(0, tuple(pair for pair in own if pair[0] not in place))
        elsewhere = ir.axes_in(ir.Load(access.buffer, tuple(indices)))
        return AccessShape(
            tuple(axes), tuple(place[a] for a, by in own if a in place and by == 1 and a not in elsewhere)
        )

    (store,) = nest.stores
    target = access_shape(store.target)
    # Two lanes of a scatter must never meet.
    distinct = {term for index in store.target.indices if not index.computed for term, _ in index.terms}
    return NestShape(
        instructions_of(nest),
        tuple(sorted([*map(access_shape, store.loads), *([] if store.combine else [target])])),
        (target,) if store.combine else (),
        tuple(i for axis, i in place.items() if axis in distinct or not store.scatters),
    )


@functools.lru_cache(maxsize=1 << 14)
def cheapest(shape: NestShape, extents: tuple[int, ...], lanes: int, memory: float = 1) -> tuple[float, int | None]:
    """The cycles, and the place of the axis for the lanes. `memory` is the cost of a load: 1 from the first cache."""
    choices = [None, *(i for i in reversed(shape.may_fill) if extents[i] > 1)]
    return min(((_cycles(shape, extents, lanes, memory, i), i) for i in choices), key=lambda pair: pair[0])


def _cycles(shape: NestShape, extents: tuple[int, ...], lanes: int, memory: float, vector: int | None) -> float:
    turns = [-(-extent // lanes) if i == vector else extent for i, extent in enumerate(extents)]

    def moving(access: AccessShape) -> float:
        count = math.prod(turns[i] for i in access.axes)
        if vector is None or vector not in access.axes:
            return count
        return count * (memory if vector in access.contiguous else 2 * min(extents[vector], lanes))

    points = math.prod(turns)
    total = points * shape.instructions + sum(map(moving, (*shape.accesses, *shape.reductions)))
    for target in shape.reductions:
        across = vector is not None and vector not in target.axes
        total += points * (not shape.instructions) + across * (8 + 4 * math.prod(turns[i] for i in target.axes))
    return (total + 2 * (vector is not None)) / _PER_CYCLE


def weighted_nests(body: Iterable[ir.Instruction], weight: float = 1 / 64) -> Iterator[tuple[ir.Nest, float]]:
    """Each nest, and about how often it runs for one step of a loop of 64."""
    for part in body:
        if isinstance(part, ir.Nest):
            yield part, weight
        elif isinstance(part, ir.Repeat):
            count = 64 if part.count.terms else part.count.offset
            yield from weighted_nests(part.body, weight * min(count / part.per, part.most or count))
        elif isinstance(part, ir.Block):
            yield from weighted_nests(part.body, weight * (4 if isinstance(part, ir.While) else 1))
