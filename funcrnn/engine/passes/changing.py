"""Runs a product on the prebuilt kernels although both of its factors change from step to step.

Such are the products of a training loop, whose weights are in the carry, and those of a filter's covariances. A kernel
must pack the right factor at every call, so only a product with many rows repays it.

It takes two passes. The first puts the factors where a kernel can read them, and leaves the product a nest. Threads can
then share it with its neighbours, each taking a band of the rows. The second turns each band into a call.
"""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Callable, Container, Mapping, Sequence
from typing import NamedTuple

from funcrnn.engine.passes import cost, tiles
from funcrnn.engine.passes.factors import OperandMaker, Point, offset_at, points_in, with_spaced_rows
from funcrnn.engine.passes.plan import Tiling, fixed_operands, last_dimension
from funcrnn.engine.passes.products import axes_of, factors_of, points_of, strides_of
from funcrnn.engine.passes.rows import directions_of
from funcrnn.engine.program import tensors as ir
from funcrnn.engine.program.products import Format, InstructionSet, StoredMatrix
from funcrnn.values import round_up


class _Product(NamedTuple):
    """`target[rows, blocks, column] = add over depth of left[rows, blocks, depth] * right[blocks, depth, column]`."""

    target: ir.Load
    left: ir.Expression
    right: ir.Expression
    rows: tuple[ir.Axis, ...]
    blocks: tuple[ir.Axis, ...]
    depth: ir.Axis
    column: ir.Axis


def has_large_products(program: ir.TensorProgram) -> bool:
    return bool(_products(program))


def _products(program: ir.TensorProgram) -> dict[ir.Nest, _Product]:
    fixed = fixed_operands(program)
    found = {nest: _product(nest, fixed) for nest in ir.nests_of(program.body)}
    return {nest: product for nest, product in found.items() if product and _repays(product)}


def _product(nest: ir.Nest, fixed: Container[ir.Buffer]) -> _Product | None:
    """Its columns are those of the target, whichever factor has them."""
    store, orders = nest.stores[0], factors_of(nest)
    target = store.target
    if len(nest.stores) > 1 or any(isinstance(right, ir.Load) and right.buffer in fixed for _, right in orders):
        return None  # Generated code packs a fixed factor only once.
    kept = [term for index in target.indices for term, _ in index.terms if term in nest.axes]
    summed = [axis for axis in nest.axes if axis not in kept]
    if store.scatters or len(summed) != 1 or len(kept) < 2 or len(set(kept)) < len(kept):
        return None
    (*others, column), (depth,) = kept, summed
    for left, right in orders:
        of_left, of_right = axes_of(left), axes_of(right)
        if column in of_right - of_left and depth in of_left & of_right:
            rows = tuple(axis for axis in others if axis not in of_right)
            if not _are_evenly_spaced(target, rows) and (rows[-1].extent or 1) >= cost.SHORTEST_SIDE_TO_PACK:
                rows = rows[-1:]  # The others get a call each.
            blocks = tuple(axis for axis in others if axis not in rows)
            return _Product(target, left, right, rows, blocks, depth, column)
    return None


def _repays(product: _Product) -> bool:
    sides = points_of(product.rows), product.depth.extent or 1, product.column.extent or 1
    is_large = min(sides) >= cost.SHORTEST_SIDE_TO_PACK and math.prod(sides) >= cost.LEAST_WORK_TO_PACK
    return is_large and points_of(product.blocks) <= cost.MOST_BLOCKS


def _replaced(
    body: Sequence[ir.Instruction],
    change: Callable[[ir.Nest, ir.Index], list[ir.Instruction]],
    piece: ir.Index = ir.Index(),  # noqa: B008
) -> tuple[ir.Instruction, ...]:
    """`change` is given each nest, and the number of the thread's piece if it is in a `Part`."""
    done: list[ir.Instruction] = []
    for part in body:
        if isinstance(part, ir.Block):
            inner_piece = ir.Index.of(part.piece) if isinstance(part, ir.Part) else piece
            done.append(dataclasses.replace(part, body=_replaced(part.body, change, inner_piece)))
        else:
            done += change(part, piece) if isinstance(part, ir.Nest) else [part]
    return tuple(done)


# The first pass


def with_factors_stored(tiling: Tiling, lanes: int) -> Tiling:
    """Where the number of a task's rows varies, its products are left to generated code."""
    found = _products(tiling.program)
    if not found or tiling.rows:
        return tiling
    operands = OperandMaker(tiling)
    multiplying: dict[ir.Nest, tuple[ir.Load, ir.Load, ir.Load]] = {}

    def stored(nest: ir.Nest, _: ir.Index) -> list[ir.Instruction]:
        if (product := found.get(nest)) is None:
            return [nest]
        rows, blocks, depth, column = product.rows, product.blocks, product.depth, product.column
        left, storing_left = operands.factor(product.left, rows, blocks, depth, may_be_transposed=True)
        right, storing_right = operands.factor(product.right, (depth,), blocks, column, may_be_transposed=True)
        target, after = operands.target(product.target, rows, blocks, column)
        term = ir.Apply("mul", (left.place, right.place), target.place.dtype)
        new = ir.Nest((*blocks, *rows, column, depth), (ir.Store(target.place, term, "add"),))
        multiplying[new] = left.place, right.place, target.place
        return [*storing_left, *storing_right, new, *after]

    tiling = _laid_out_around(tiling.with_body(_replaced(tiling.program.body, stored)), multiplying, lanes)
    # The right factor is packed, so the distance between its rows does not matter.
    return with_spaced_rows(tiling, [place for left, _, target in multiplying.values() for place in (left, target)])


def _laid_out_around(tiling: Tiling, multiplying: Mapping[ir.Nest, Sequence[ir.Load]], lanes: int) -> Tiling:
    """A call takes its buffers in row-major order, so the other temporaries are laid out anew to suit those."""

    def as_call(nest: ir.Nest, _: ir.Index) -> list[ir.Instruction]:
        buffers = tuple(place.buffer for place in multiplying.get(nest, ()))
        return [ir.Call("multiply_once", buffers, ()) if buffers else nest]

    program = tiling.with_body(_replaced(tiling.program.body, as_call)).program
    innermost, _ = tiles.best_layout(program, directions_of(tiling.program), None, lanes)
    outside = {*program.operands, *program.results}
    innermost |= {buffer: inner for buffer, inner in tiling.innermost.items() if buffer in outside}
    return dataclasses.replace(tiling, innermost=innermost)


# The second pass


def with_calls(tiling: Tiling, kernels: InstructionSet) -> Tiling:
    found = {nest: own for nest, own in _products(tiling.program).items() if _is_ready(own, tiling)}
    if not found or tiling.rows:
        return tiling
    # One buffer serves every call, with a row for each thread.
    room = max(_slab_bytes(product) for product in found.values())
    panels = ir.Buffer((tiling.members, room), ir.UINT8)

    def called(nest: ir.Nest, piece: ir.Index) -> list[ir.Instruction]:
        if (product := found.get(nest)) is None:
            return [nest]
        return [_call(product, block, kernels, panels, piece.times(room)) for block in points_in(product.blocks)]

    return tiling.with_body(_replaced(tiling.program.body, called))


def _is_ready(product: _Product, tiling: Tiling) -> bool:
    """Whether a kernel can take all three arrays where they are."""
    target, left, right, rows, _, depth, column = product
    if not isinstance(left, ir.Load) or not isinstance(right, ir.Load) or target.buffer in (left.buffer, right.buffer):
        return False
    for access in (target, left, right):
        buffer = access.buffer
        is_temporary = buffer not in (*tiling.program.operands, *tiling.program.results)
        is_row_major = tiling.innermost.get(buffer, last_dimension(buffer)) == last_dimension(buffer)
        if not is_temporary or not is_row_major or any(index.computed for index in access.indices):
            return False
    has_lines = _stride(target, column) == 1 and 1 in (_stride(right, depth), _stride(right, column))
    return has_lines and _are_evenly_spaced(left, rows) and _are_evenly_spaced(target, rows)


def _stride(access: ir.Load, axis: ir.Axis) -> int:
    """In elements. An array over the steps is never taken where it is, so it has none."""
    return 0 if None in access.buffer.shape else dict(strides_of(access).terms).get(axis, 0)


def _are_evenly_spaced(access: ir.Load, rows: Sequence[ir.Axis]) -> bool:
    pairs = itertools.pairwise(rows)
    return all(_stride(access, outer) == _stride(access, inner) * (inner.extent or 1) for outer, inner in pairs)


def _slab_width(product: _Product) -> int:
    """The columns that are packed at a time: whole strips of the kernels' tiles."""
    itemsize = product.target.dtype.itemsize
    strip = cost.STRIP_BYTES // itemsize
    fitting = cost.SLAB_BYTES // (itemsize * (product.depth.extent or 1))
    return min(max(strip, fitting // strip * strip), round_up(product.column.extent or 1, strip))


def _slab_bytes(product: _Product) -> int:
    return _slab_width(product) * (product.depth.extent or 1) * product.target.dtype.itemsize


def _call(product: _Product, block: Point, kernels: InstructionSet, panels: ir.Buffer, own_panels: ir.Index) -> ir.Call:
    target, left, right, rows, _, depth, column = product
    assert isinstance(left, ir.Load) and isinstance(right, ir.Load)
    itemsize, point = target.dtype.itemsize, dict.fromkeys((*rows, depth, column), 0) | block

    def start_of(access: ir.Load) -> ir.Index:
        """In elements. The terms that are left belong to the loops around the nest, such as a thread's band."""
        place = strides_of(access)
        return ir.Index(offset_at(place, point), tuple((term, by) for term, by in place.terms if term not in point))

    is_transposed = _stride(right, column) != 1
    stride = _stride(right, column if is_transposed else depth)
    matrix = StoredMatrix(target.dtype, start_of(right), stride, is_transposed, depth.extent or 1, column.extent or 1)
    settings = (
        points_of(rows),
        start_of(left).times(itemsize),
        _stride(left, rows[-1]) * itemsize,
        start_of(target).times(itemsize),
        _stride(target, rows[-1]) * itemsize,
        _stride(left, depth) * itemsize,
        _slab_width(product),
        own_panels,
        *matrix.settings_as(Format.of(target.dtype), kernels, points_of(rows), packs=True),
    )
    return ir.Call("multiply_once", (left.buffer, right.buffer), (target.buffer, panels), settings)
