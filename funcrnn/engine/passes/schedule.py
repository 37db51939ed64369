"""The order of a nest's loops, and how much of each is written out."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from funcrnn.engine.passes import cost
from funcrnn.engine.passes.products import axes_of
from funcrnn.engine.program import tensors as ir
from funcrnn.values import ceil_div

_CHAINS = cost.PER_CYCLE * cost.LATENCY  # So many independent sums keep the multipliers busy.
_FEWEST_TERMS = 3  # For each copy of a total. With fewer, adding the copies up costs more than they save.
_MOST_VECTORS_IN_FULL = 16  # A longer array cannot stay in registers, so writing its nest out gains nothing.

# The body of a loop, in instructions.
_SHORTEST_BODY = 12  # Counting and branching, which are two more, then run beside the others for free.
USUAL_BODY = 32  # A short row then needs no loop of its own.
_LONGEST_TILE = 160  # Of a product.

# For a tile of registers. These were set on the products of `benchmarks/narrow.py` and `mixers.py`.
_WIDEST_TILE, _TALLEST_TILE = 12, 16
_SPARE_REGISTERS = 2  # For the operands that pass through, and as many again if a point takes several operations.
_FEW_INSTRUCTIONS = 4
_LOOP_CYCLES, _CYCLES_BESIDE_LOAD = 0.5, 1 / 16  # Neither is quite hidden behind the arithmetic.
_COST_OF_REMAINDER, _COST_OF_POINT = 0.02, 0.001  # They only break ties, in favour of shorter code.

Blocks = dict[ir.Axis, int]


class NestSchedule(NamedTuple):
    """Attributes:
    vector: the axis along the lanes.
    blocks: the axes from the outermost, each with how many of its points, or vectors, one turn of its loop takes.
    copies: the running totals that share one result of a reduction, so that each need not wait for the last.
    """

    vector: ir.Axis | None
    blocks: Blocks
    copies: int = 1


def turns_of(nest: ir.Nest, vector: ir.Axis | None, lanes: int) -> dict[ir.Axis, int]:
    return {axis: ceil_div(axis.extent or 1, lanes if axis is vector else 1) for axis in nest.axes}


def length_in_full(nest: ir.Nest, vector: ir.Axis | None, lanes: int) -> int:
    """About how many instructions it has with no loop left."""
    return math.prod(turns_of(nest, vector, lanes).values()) * (1 + cost.instructions_of(nest))


def schedule(nest: ir.Nest, vector: ir.Axis | None, lanes: int, registers: int, longest: int) -> NestSchedule:
    """A nest of up to `longest` instructions is written out in full. Where that is few, the loops are short too."""
    turns = turns_of(nest, vector, lanes)
    is_long_array = vector is not None and turns[vector] > 2 and math.prod(turns.values()) > _MOST_VECTORS_IN_FULL
    in_full = length_in_full(nest, vector, lanes) <= longest and not (is_long_array and not nest.stores[0].combine)
    if nest.stores[0].scatters:
        # Lanes that go to places of their own are stored one by one, and some thousand such stores take GCC minutes.
        if any(vector in axes_of(term) for index in nest.stores[0].target.indices for term in index.computed):
            in_full = lanes * length_in_full(nest, vector, lanes) <= longest
        return NestSchedule(vector, turns if in_full else dict.fromkeys(turns, 1))
    targets = [ir.axes_in(store.target) for store in nest.stores if store.combine]

    def depth(axis: ir.Axis) -> tuple[int, bool]:
        # A strip of a product's matrix stays in the cache while the rows pass over it.
        reduced = sum(axis not in target for target in targets)
        return reduced, (axis is vector) == bool(reduced or not targets)

    turns = {axis: turns[axis] for axis in sorted(nest.axes, key=depth)}
    if in_full:
        blocks = turns
    elif targets:
        is_plain_sum = cost.instructions_of(nest) == 0
        longest_tile = max(longest, _SHORTEST_BODY) if is_plain_sum else _LONGEST_TILE
        blocks = _RegisterTiles(nest, turns, vector, targets, registers, longest_tile).best()
    else:
        blocks = _plain_blocks(nest, turns, vector, min(max(longest, _SHORTEST_BODY), USUAL_BODY))
    return NestSchedule(vector, blocks, _copies(blocks, turns, targets))


def with_terms_in_order(nest: ir.Nest, own: NestSchedule) -> NestSchedule:
    """The schedule with one running total for each sum. The sum is alone in its nest, and no vector runs along it."""
    if not nest.stores[0].depends_on_order:
        return own
    kept = ir.axes_in(nest.stores[0].target)
    summed = [axis for axis in own.blocks if axis not in kept]
    # The points of a block are written out in an order of their own, so only the innermost axis may have several.
    return NestSchedule(own.vector, own.blocks | dict.fromkeys(summed[:-1], 1))


def _plain_blocks(nest: ir.Nest, turns: Blocks, vector: ir.Axis | None, length: int) -> Blocks:
    """For a nest that reduces nothing: its inner axes are written out until the body has about this length."""
    # The columns of short rows are written out together, so that they can be moved as whole vectors.
    columns = {a for own in nest.accesses if vector for a in cost.column_axes(own, vector, False) or ()}
    blocks = {axis: size if axis in columns else 1 for axis, size in turns.items()}
    room = max(1, length // (1 + cost.instructions_of(nest)) // math.prod(blocks.values()))
    for axis in (axis for axis in reversed(turns) if axis not in columns):
        power_of_two = 1 << (room.bit_length() - 1)
        blocks[axis] = turns[axis] if turns[axis] <= room else math.gcd(turns[axis], power_of_two)
        room = max(1, room // turns[axis])
    return blocks


def _totals(blocks: Blocks, targets: Sequence[set[ir.Axis]]) -> int:
    return sum(math.prod(size for axis, size in blocks.items() if axis in target) for target in targets)


def _copies(blocks: Blocks, turns: Blocks, targets: Sequence[set[ir.Axis]]) -> int:
    if not targets:
        return 1
    terms = min(math.prod(size for axis, size in turns.items() if axis not in target) for target in targets)
    return max(1, min(_CHAINS // _totals(blocks, targets), terms // _FEWEST_TERMS))


class _Access(NamedTuple):
    """`loads` is what one vector of it costs: 2 if it must come from the second cache, and else 1."""

    axes: set[ir.Axis]
    loads: int


class _RegisterTiles:
    """The ways to keep a block of a reduction's totals in registers. `turns` has the axes from the outermost."""

    def __init__(
        self,
        nest: ir.Nest,
        turns: Blocks,
        vector: ir.Axis | None,
        targets: Sequence[set[ir.Axis]],
        registers: int,
        longest: int,
    ) -> None:
        self._turns, self._vector, self._targets, self._longest = turns, vector, targets, longest
        self._instructions = max(cost.instructions_of(nest), len(targets))
        self._registers = registers - _SPARE_REGISTERS * (2 if self._instructions > _FEW_INSTRUCTIONS else 1)

        made = ir.written_by([nest])
        moved = (own for store in nest.stores for own in (*store.loads, *([] if store.combine else [store.target])))
        self._accesses = []
        for access in {(own.buffer, own.indices): own for own in moved}.values():
            axes, size = ir.axes_in(access), access.buffer.size * access.dtype.itemsize
            is_far = vector in axes and size > cost.FIRST_CACHE // 2 and access.buffer not in made
            self._accesses.append(_Access(axes, 2 if is_far else 1))

    def best(self) -> Blocks:
        """The blocks, on the vector axis and one other, that need the fewest cycles for a point."""
        turns, vector, single = self._turns, self._vector, dict.fromkeys(self._turns, 1)
        widths = [{vector: size} for size in range(1, min(turns[vector], _WIDEST_TILE) + 1)] if vector else [{}]
        others = (axis for axis in turns if axis is not vector)
        heights = [{axis: size} for axis in others for size in range(2, min(turns[axis], _TALLEST_TILE) + 1)]
        tiles = (single | width | height for width, height in itertools.product(widths, [{}, *heights]))
        return min(filter(self._fits, tiles), key=self._cycles_per_point, default=single)

    def _innermost_loop(self, blocks: Blocks) -> ir.Axis | None:
        return next((axis for axis in reversed(self._turns) if blocks[axis] < self._turns[axis]), None)

    def _running(self, blocks: Blocks) -> list[set[ir.Axis]]:
        """The targets whose totals stay in registers all through the innermost loop."""
        loop = self._innermost_loop(blocks)
        return [target for target in self._targets if loop not in target]

    def _running_totals(self, blocks: Blocks) -> int:
        return _totals(blocks, self._running(blocks)) * _copies(blocks, self._turns, self._targets)

    def _mean_sizes(self, blocks: Blocks) -> dict[ir.Axis, float]:
        """The last block along an axis may be shorter."""
        return {axis: self._turns[axis] / math.ceil(self._turns[axis] / size) for axis, size in blocks.items()}

    def _fits(self, blocks: Blocks) -> bool:
        """The totals need registers, and so does the operand of which the tile has the fewest vectors."""
        held = min((_totals(blocks, [access.axes]) for access in self._accesses), default=0)
        length = math.prod(self._mean_sizes(blocks).values()) * self._instructions
        return self._running_totals(blocks) + held <= self._registers and length <= self._longest

    def _cycles_per_point(self, blocks: Blocks) -> float:
        sizes, loop = self._mean_sizes(blocks), self._innermost_loop(blocks)
        points = math.prod(sizes.values())

        changing = (access for access in self._accesses if loop in access.axes)
        loads = sum(own.loads * math.prod(sizes[axis] for axis in sizes if axis in own.axes) for own in changing)
        loads += 2 * _totals(blocks, [target for target in self._targets if loop in target])  # a load and a store
        terms_per_total = points * len(self._running(blocks)) / max(self._running_totals(blocks), 1)

        # A turn of the loop waits for the slowest of the arithmetic, the loads, and the chain of one total's sums.
        arithmetic, chain = points * self._instructions / cost.PER_CYCLE, cost.LATENCY * max(terms_per_total, 1)
        cycles = max(arithmetic, loads / cost.PER_CYCLE, chain) + loads * _CYCLES_BESIDE_LOAD + _LOOP_CYCLES
        remainders = sum(self._turns[axis] % size > 0 for axis, size in blocks.items())
        return cycles / points * (1 + _COST_OF_REMAINDER * remainders) + _COST_OF_POINT * points
