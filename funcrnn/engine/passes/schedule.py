"""The order of a nest's loops, and how much of each is written out."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from funcrnn.engine.passes import cost
from funcrnn.engine.program import tensors as ir

_CHAINS = 8  # Independent sums that keep two multipliers of latency four busy.
_LONGEST_BODY, _MOST_VECTORS_IN_FULL = 160, 16
_LARGE = 16 << 10


class NestSchedule(NamedTuple):
    """Attributes:
    vector: the axis along the lanes.
    blocks: the axes from the outermost, each with how many of its points, or vectors, one turn of its loop takes.
    copies: the running totals that share one result of a reduction, so that each need not wait for the last.
    """

    vector: ir.Axis | None
    blocks: dict[ir.Axis, int]
    copies: int = 1


def turns_of(nest: ir.Nest, vector: ir.Axis | None, lanes: int) -> dict[ir.Axis, int]:
    return {axis: -(-(axis.extent or 1) // (lanes if axis is vector else 1)) for axis in nest.axes}


def length_in_full(nest: ir.Nest, vector: ir.Axis | None, lanes: int) -> int:
    """About how many instructions it has with no loop left."""
    return math.prod(turns_of(nest, vector, lanes).values()) * (1 + cost.instructions_of(nest))


def schedule(nest: ir.Nest, vector: ir.Axis | None, lanes: int, registers: int, longest: int) -> NestSchedule:
    """A nest of up to `longest` instructions is written out in full."""
    turns = turns_of(nest, vector, lanes)
    is_long_array = vector is not None and turns[vector] > 2 and math.prod(turns.values()) > _MOST_VECTORS_IN_FULL
    in_full = length_in_full(nest, vector, lanes) <= longest and not (is_long_array and not nest.stores[0].combine)
    if nest.stores[0].scatters:
        return NestSchedule(vector, turns if in_full else dict.fromkeys(turns, 1))
    targets = [ir.axes_in(store.target) for store in nest.stores if store.combine]

    def depth(axis: ir.Axis) -> tuple[int, bool]:
        # A strip of a product's matrix stays in the cache while the rows pass over it.
        reduced = sum(axis not in target for target in targets)
        return reduced, (axis is vector) == bool(reduced or not targets)

    order = sorted(nest.axes, key=depth)
    if in_full:
        blocks = turns
    elif targets:
        blocks = _register_tile(nest, turns, vector, targets, registers, order)
    else:
        blocks = dict.fromkeys(order, 1)
        room = max(1, 32 // (1 + cost.instructions_of(nest)))
        # The columns of short rows are written out together, so that they can be moved as whole vectors.
        columns = {a for own in nest.accesses if vector for a in cost.column_axes(own, vector, False) or ()}
        blocks |= {axis: turns[axis] for axis in order if axis in columns}
        room = max(1, room // math.prod(blocks.values()))
        for axis in (axis for axis in reversed(order) if axis not in columns):
            blocks[axis] = turns[axis] if turns[axis] <= room else math.gcd(turns[axis], 1 << (room.bit_length() - 1))
            room = max(1, room // turns[axis])
    return NestSchedule(vector, {axis: blocks[axis] for axis in order}, _copies(blocks, turns, targets))


def _totals(blocks: dict[ir.Axis, int], targets: Sequence[set[ir.Axis]]) -> int:
    return sum(math.prod(size for axis, size in blocks.items() if axis in target) for target in targets)


def _copies(blocks: dict[ir.Axis, int], turns: dict[ir.Axis, int], targets: Sequence[set[ir.Axis]]) -> int:
    if not targets:
        return 1
    terms = min(math.prod(size for axis, size in turns.items() if axis not in target) for target in targets)
    return max(1, min(_CHAINS // _totals(blocks, targets), terms // 3))


def _register_tile(
    nest: ir.Nest,
    turns: dict[ir.Axis, int],
    vector: ir.Axis | None,
    targets: Sequence[set[ir.Axis]],
    registers: int,
    order: Sequence[ir.Axis],
) -> dict[ir.Axis, int]:
    """The blocks, on the vector axis and one other, that need the fewest cycles for a point."""
    instructions = max(cost.instructions_of(nest), len(targets))
    loads = [load for store in nest.stores for load in (*store.loads, *([] if store.combine else [store.target]))]
    made = {store.target.buffer for store in nest.stores}
    accesses = {(load.buffer, load.indices): ir.axes_in(load) for load in loads}
    costs = [
        (axes, 2 if vector in axes and buffer.size * 4 > _LARGE and buffer not in made else 1)
        for (buffer, _), axes in accesses.items()
    ]

    def cycles(blocks: dict[ir.Axis, int]) -> float:
        mean = {axis: turns[axis] / -(-turns[axis] // size) for axis, size in blocks.items()}
        points = math.prod(mean.values())
        rolled = next((axis for axis in reversed(order) if blocks[axis] < turns[axis]), None)
        running = [target for target in targets if rolled not in target]
        totals = _totals(blocks, running) * _copies(blocks, turns, targets)
        held = min((math.prod(blocks[a] for a in blocks if a in axes) for axes, _ in costs), default=0)
        if totals + held + 2 + 2 * (instructions > 4) > registers or points * instructions > _LONGEST_BODY:
            return math.inf if points > 1 else 1e9
        moved = sum(weight * math.prod(mean[a] for a in mean if a in axes) for axes, weight in costs if rolled in axes)
        moved += 2 * _totals(blocks, [target for target in targets if rolled in target])
        terms = points * len(running) / max(totals, 1)
        ragged = sum(turns[axis] % size > 0 for axis, size in blocks.items())
        busy = max(points * instructions / 2, moved / 2, 4 * max(terms, 1)) + moved / 16 + 0.5
        return busy / points * (1 + 0.02 * ragged) + 0.001 * points

    ones = dict.fromkeys(turns, 1)
    widths = [{vector: size} for size in range(1, min(turns[vector], 12) + 1)] if vector else [{}]
    heights = [{axis: size} for axis in turns if axis is not vector for size in range(2, min(turns[axis], 16) + 1)]
    return min(({**ones, **width, **height} for width, height in itertools.product(widths, [{}, *heights])), key=cycles)
