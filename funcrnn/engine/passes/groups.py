"""Cuts a program that is mostly matrix products into tasks: a few large groups of rows, one for each thread.

`tiles.py` gives a task few rows, so that they stay in registers. Here the weights are what is large. Every task reads
all of them at each step, so it should have as many rows as it can. Where there are too few rows for that, the threads
of one task share the columns of each product instead.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from funcrnn.engine.passes import cost, tiles
from funcrnn.engine.passes.plan import Machine, Tiling, lanes_for
from funcrnn.engine.passes.products import OuterSum, WeightProduct, outer_sums, points_of, weight_products
from funcrnn.engine.passes.rows import Direction
from funcrnn.engine.program import tensors as ir
from funcrnn.engine.program.products import MANY_WEIGHTS
from funcrnn.values import ceil_div


def in_groups(
    program: ir.TensorProgram, directions: Sequence[Direction], padded: Direction | None, machine: Machine, steps: int
) -> Tiling | None:
    """None if the kernels would not repay it. `padded` holds the rows that may end early."""
    # Rows that have a matrix each, as in an ensemble or in attention, are better off as tasks, and with no kernel.
    apart = {axis for direction in directions if direction.apart for axis in direction.axes}
    products = {nest: own for nest, own in weight_products(program).items() if apart.isdisjoint(own.blocks)}
    has_few_rows = all(points_of(own.rows) <= cost.FEW_ROWS for own in products.values())
    fewest = cost.MANY_WEIGHTS_FOR_FEW_ROWS if has_few_rows else MANY_WEIGHTS
    if not machine.kernels or sum(own.size for own in products.values()) < fewest:
        return None
    sums = {nest: own for nest, own in outer_sums(program).items() if apart.isdisjoint(own.blocks)}
    lanes = lanes_for(program, machine)
    on_kernels = {*products, *sums, *(nest for own in sums.values() for nest in own.others)}
    work = sum(own.size * points_of(own.rows) for own in (*products.values(), *sums.values()))
    weights = sum(own.size for own in products.values())
    product_cycles = (work + cost.ROWS_TO_READ_MATRIX * weights) / (cost.PER_CYCLE * lanes)

    rows = _rows_of([*products.values(), *sums.values()], directions)
    rest = dataclasses.replace(program, body=_without(program.body, on_kernels))
    innermost, other_cycles = tiles.best_layout(rest, directions, rows, lanes)
    if product_cycles < cost.LEAST_SHARE_OF_PRODUCTS * other_cycles:
        return None
    cycles = product_cycles + other_cycles
    threads = min(machine.threads, 1 + int(cycles * steps / cost.CYCLES_PER_THREAD))
    step = _Step(program, list(products.values()), list(sums.values()), other_cycles, lanes)
    groups = _groups(step, rows, machine._replace(threads=threads)) if rows else 1
    sizes = {rows: _rows_of_task(rows, groups, sums.values(), steps)} if rows else {}
    tiling = tiles.cut_into_tasks(program, sizes, contiguous=innermost, rows=rows, overlaps=False)
    if padded is not rows:
        tiling = tiling.with_body(ir.without_padded(tiling.program.body))
    largest = max((points_of(own.rows) / groups + cost.ROWS_TO_READ_MATRIX) * own.size for own in products.values())
    members = threads // groups if largest >= cost.PRODUCT_WORTH_SHARING else 1
    return dataclasses.replace(tiling, cycles=cycles, members=members)


def _without(body: Sequence[ir.Instruction], nests: set[ir.Nest]) -> tuple[ir.Instruction, ...]:
    kept = (part for part in body if part not in nests)
    return tuple(dataclasses.replace(p, body=_without(p.body, nests)) if isinstance(p, ir.Block) else p for p in kept)


def _rows_of(products: Sequence[WeightProduct | OuterSum], directions: Sequence[Direction]) -> Direction | None:
    """The direction that never mixes, and is the first of every product's rows."""
    firsts = {product.rows[0] if product.rows else None for product in products}
    return next((direction for direction in directions if direction.apart and firsts <= direction.axes), None)


class _Step(NamedTuple):
    """What a step has to do for all rows. `other_cycles` is for the work that is not on the kernels."""

    program: ir.TensorProgram
    products: Sequence[WeightProduct]
    sums: Sequence[OuterSum]
    other_cycles: float
    lanes: int

    @property
    def weight_bytes(self) -> int:
        compact = self.program.compact
        buffers = [own.weights.buffer for own in self.products]
        stored = [compact[buffer].values if buffer in compact else buffer for buffer in buffers]
        return sum(own.size * buffer.dtype.itemsize for own, buffer in zip(self.products, stored, strict=True))

    @property
    def factor_bytes(self) -> int:
        """Of all that the kernels read but the weights."""
        sides = [(own, (own.depth,)) for own in self.products]
        sides += [(own, (side,)) for own in self.sums for side in (own.height, own.width)]
        return sum(points_of((*own.rows, *own.blocks, *side)) * own.left.dtype.itemsize for own, side in sides)

    def cycles_on_kernels(self, parts: Iterable[WeightProduct | OuterSum]) -> float:
        return sum(own.size * points_of(own.rows) for own in parts) / (cost.PER_CYCLE * self.lanes)

    def cycles(self, share: float, members: int, cache_bytes: int) -> float:
        """For a group that has this `share` of the rows, and so many threads.

        The threads divide the columns of each product, so each reads only its own part of the weights. But the first
        does all other work alone, and the rest must fetch the factors from its cache.
        """
        own_bytes = self.weight_bytes / members
        reading = own_bytes / cost.THIRD_CACHE_BYTES_PER_CYCLE if own_bytes > cache_bytes else 0
        multiplying = share * self.cycles_on_kernels(self.products) / members
        total = math.hypot(multiplying, reading)  # The two overlap, but not fully.
        total += share * (self.cycles_on_kernels(self.sums) / members + self.other_cycles)
        if members > 1:
            total += len(self.products) * cost.CYCLES_TO_HAND_OVER
            total += share * self.factor_bytes / cost.LINE * cost.CYCLES_PER_LINE_OF_FACTOR
        return total


def _groups(step: _Step, rows: Direction, machine: Machine) -> int:
    """One for each thread if the weights stay in a core's cache. Otherwise as many as are estimated to be quickest."""
    sum_bytes = sum(own.size * own.left.dtype.itemsize for own in step.sums)  # Each group keeps sums of its own.
    most = max(1, min(machine.threads, rows.extent, cost.MOST_SHARE_BYTES // max(sum_bytes, 1)))
    if step.weight_bytes <= machine.cache_bytes:
        return most

    def cycles(groups: int) -> float:
        share = ceil_div(rows.extent, groups) / rows.extent
        return step.cycles(share, machine.threads // groups, machine.cache_bytes)

    return min(range(1, most + 1), key=cycles)


def _rows_of_task(rows: Direction, groups: int, sums: Iterable[OuterSum], steps: int) -> int:
    """A group with very many rows takes them in several tasks, unless their shares of the sums would cost more."""
    turns = ceil_div(rows.extent, groups * cost.MOST_ROWS_AT_ONCE)
    if sum_bytes := sum(own.size * own.left.dtype.itemsize for own in sums):
        affordable = cost.MOST_SHARE_BYTES // sum_bytes, rows.extent * steps // cost.ROWS_TO_PAY_FOR_SHARE
        turns = max(1, min(turns, min(affordable) // groups))
    return ceil_div(rows.extent, groups * turns)
