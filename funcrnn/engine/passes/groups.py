"""Cuts a program that is mostly matrix products into tasks: a few large groups of rows, one for each thread.

`tiles.py` gives a task few rows, so that they stay in registers. Here the weights are what is large. Every task reads
all of them at each step, so it should have as many rows as it can. Where there are too few rows for that, the threads
of one task share the columns of each product instead.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Sequence

from funcrnn.engine.passes import cost, tiles
from funcrnn.engine.passes.plan import Machine, Tiling, fixed_operands, lanes_for
from funcrnn.engine.passes.products import OuterSum, WeightProduct, outer_sums, points_of, weight_products
from funcrnn.engine.passes.rows import Direction
from funcrnn.engine.program import tensors as ir
from funcrnn.engine.program.products import MANY_WEIGHTS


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
    groups = _groups(program, rows, products.values(), sums.values(), machine._replace(threads=threads))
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


def _groups(
    program: ir.TensorProgram,
    rows: Direction | None,
    products: Iterable[WeightProduct],
    sums: Iterable[OuterSum],
    machine: Machine,
) -> int:
    """As many as have rows enough to pay for reading all the weights, and for keeping sums of their own."""
    if rows is None:
        return 1
    products, fixed = list(products), fixed_operands(program)
    stored = {own: program.compact[own].values if own in program.compact else own for own in fixed}
    weight_bytes = sum(own.size * stored[own.weights.buffer].dtype.itemsize for own in products)
    sum_bytes = sum(own.size * own.left.dtype.itemsize for own in sums)
    fewest = 1 if weight_bytes <= machine.cache_bytes else cost.rows_to_hide_reading(machine.vector_bytes)
    all_rows = points_of(products[0].rows)
    most = max(1, min(machine.threads, rows.extent, all_rows // fewest, cost.MOST_SHARE_BYTES // max(sum_bytes, 1)))
    if fewest == 1:
        return most
    # A few groups less may leave no thread without one to join.
    return max(range((most + 1) // 2, most + 1), key=lambda groups: (machine.threads // groups * groups, groups))


def _rows_of_task(rows: Direction, groups: int, sums: Iterable[OuterSum], steps: int) -> int:
    """A group with very many rows takes them in several tasks, unless their shares of the sums would cost more."""
    turns = -(-rows.extent // (groups * cost.MOST_ROWS_AT_ONCE))
    if sum_bytes := sum(own.size * own.left.dtype.itemsize for own in sums):
        affordable = cost.MOST_SHARE_BYTES // sum_bytes, rows.extent * steps // cost.ROWS_TO_PAY_FOR_SHARE
        turns = max(1, min(turns, min(affordable) // groups))
    return -(-rows.extent // (groups * turns))
