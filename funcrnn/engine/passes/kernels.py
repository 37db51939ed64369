"""Turns products with weights, and the sums for their gradients, into calls of the kernels (`program/products.py`)."""

from __future__ import annotations

import collections
import dataclasses
import itertools
from collections.abc import Sequence

from funcrnn.engine.passes import cost
from funcrnn.engine.passes.factors import OperandMaker, Point, offset_at, points_in, with_spaced_rows
from funcrnn.engine.passes.plan import Machine, Tiling
from funcrnn.engine.passes.products import (
    OuterSum,
    WeightProduct,
    outer_sums,
    points_of,
    strides_of,
    weight_products,
)
from funcrnn.engine.program import products
from funcrnn.engine.program import tensors as ir


def on_kernels(tiling: Tiling, machine: Machine, steps: int) -> Tiling:
    """A call's number of rows is a multiple of the tile's, which stands in its settings as `tiling.rows.first`.

    `padding.py` puts the number of rows that are left in its place.
    """
    values: list[ir.Expression] = []
    for nest, product in weight_products(tiling.program).items():
        values += [product.left, nest.stores[0].target]
    for total in outer_sums(tiling.program).values():
        values += [total.left, total.right]
    return _Calls(with_spaced_rows(tiling, values), machine, steps).tiling()


def _is_by_tile(total: OuterSum, tiling: Tiling) -> bool:
    """Whether a kernel can take it: each task must have a share of its own, and a count must pick the tile's rows."""
    if tiling.rows is None:
        return True
    has_share = tiling.rows.number in ir.axes_in(total.result)
    return has_share and tiling.row_axes.isdisjoint(total.rows[1:])


class _Calls:
    def __init__(self, tiling: Tiling, machine: Machine, steps: int) -> None:
        assert machine.kernels is not None
        self._tiling, self._kernels, self._steps = tiling, machine.kernels, steps
        self._program = program = tiling.program
        self._operands = OperandMaker(tiling)
        self._products = weight_products(program)
        self._sums = {nest: own for nest, own in outer_sums(program).items() if _is_by_tile(own, tiling)}
        self._innermost = dict(tiling.innermost)
        self._numbers = itertools.count()
        self._setup: list[ir.Call] = []
        self._beginnings: list[ir.Call] = []
        self._endings: list[ir.Call] = []
        weight_bytes = sum(own.size * own.weights.dtype.itemsize for own in self._products.values())
        self._is_cached = weight_bytes <= cost.MOST_BYTES_PACKED_FOR_FEW_ROWS

    def tiling(self) -> Tiling:
        body = self._body(self._program.body, ir.Index())
        body = (*self._beginnings, *body, *self._endings)
        results = {total.result.buffer for total in self._sums.values()}
        for buffer in {buffer for call in ir.calls_of(body) for buffer in call.buffers} - results:
            self._innermost.pop(buffer, None)
        return dataclasses.replace(
            self._tiling.with_body(body),
            setup=tuple(self._setup),
            row_axes=frozenset(self._operands.row_axes),
            innermost=self._innermost,
        )

    def _body(self, body: Sequence[ir.Instruction], turn: ir.Index) -> tuple[ir.Instruction, ...]:
        dropped = {nest for total in self._sums.values() for nest in total.others}
        together = self._sharing_a_factor(body)
        done: list[ir.Instruction] = []
        for part in body:
            if isinstance(part, ir.Block):
                own_turn = ir.Index.of(part.counter) if isinstance(part, ir.Repeat) and part.follows_steps else turn
                done.append(dataclasses.replace(part, body=self._body(part.body, own_turn)))
            elif part in self._products and isinstance(part, ir.Nest):
                done += self._multiply(part.stores[0], self._products[part], turn)
            elif part in together and isinstance(part, ir.Nest):
                done += self._add_outer_products(together[part])
            elif part not in dropped and part not in self._sums:
                done.append(part)
        return tuple(done)

    def _row_count(self, rows: Sequence[ir.Axis]) -> ir.Index:
        if self._tiling.rows and rows and rows[0] in self._operands.row_axes:
            return ir.Index.of(self._tiling.rows.first).times(points_of(rows[1:]))
        return ir.Index(points_of(rows))

    # Products with weights

    def _multiply(self, store: ir.Store, product: WeightProduct, turn: ir.Index) -> list[ir.Instruction]:
        rows, blocks, weights = product.rows, product.blocks, product.weights
        values, scales = self._program.compact.get(weights.buffer, (weights.buffer, None))
        by_column = dict(weights.indices[-1].terms)  # The scales run along the last dimension.
        left = product.left
        if scales and product.column not in by_column:
            left = ir.Apply("mul", (left, ir.Load(scales, weights.indices[-1:])), left.dtype)
            scales = None
        elif scales and (by_column[product.column] != 1 or product.depth in by_column):
            values, scales = weights.buffer, None
        factor, before = self._operands.factor(left, rows, blocks, product.depth)
        target, after = self._operands.target(store.target, rows, blocks, product.column)

        calls = []
        for block in points_in(blocks):
            number, first_scale = next(self._numbers), offset_at(weights.indices[-1], block) if scales else None
            matrix = self._matrix(product, block)._replace(dtype=values.dtype, precision=store.precision)
            settings = self._matrix_settings(matrix._replace(first_scale=first_scale), points_of(rows))
            self._setup.append(ir.Call("prepare_product", (values, scales or values), (), (number, *settings)))
            settings = (number, self._row_count(rows), *factor.settings(block), *target.settings(block), turn)
            calls.append(ir.Call("multiply", (factor.place.buffer,), (target.place.buffer,), settings))
        return [*before, *calls, *after]

    def _matrix(self, product: WeightProduct, block: Point) -> products.StoredMatrix:
        place = strides_of(product.weights)
        down, across = (dict(place.terms)[axis] for axis in (product.depth, product.column))
        transposed = across != 1
        sides = product.depth.extent or 1, product.column.extent or 1
        stride = across if transposed else down
        return products.StoredMatrix(product.weights.dtype, offset_at(place, block), stride, transposed, *sides)

    def _matrix_settings(self, matrix: products.StoredMatrix, rows: int) -> products.Settings:
        # Weights that come from main memory at every step gain nothing from a better order, unless many rows use them.
        may_pack = self._is_cached or rows > cost.ROWS_TO_READ_MATRIX
        return matrix.settings(self._kernels, rows, rows * self._tiling.tasks * self._steps, may_pack)

    # Sums of outer products

    def _sharing_a_factor(self, body: Sequence[ir.Instruction]) -> dict[ir.Nest, list[ir.Nest]]:
        """The sums that can be gathered together, under the last of each group: nothing changes a factor till then."""
        groups: dict[object, list[ir.Nest]] = collections.defaultdict(list)
        places = [place for place, part in enumerate(body) if part in self._sums]
        for place in places:
            nest = body[place]
            assert isinstance(nest, ir.Nest)
            total, later = self._sums[nest], ir.written_by(body[place + 1 : places[-1]])
            is_steady = later.isdisjoint(load.buffer for load in nest.stores[0].loads)
            key: object = nest
            if is_steady and not total.blocks and isinstance(total.right, ir.Load):
                numbers = {axis: i for i, axis in enumerate((*total.rows, total.width))}
                extents = tuple(axis.extent for axis in numbers)
                pattern = [(i.offset, *((numbers.get(t, t), by) for t, by in i.terms)) for i in total.right.indices]
                key = total.right.buffer, tuple(pattern), extents, nest.stores[0].precision
            groups[key if len(groups.get(key, ())) < products.MOST_SUMS_TOGETHER else nest].append(nest)
        return {group[-1]: group for group in groups.values()}

    def _add_outer_products(self, nests: Sequence[ir.Nest]) -> list[ir.Instruction]:
        sums: list[OuterSum] = [self._sums[nest] for nest in nests]
        first = sums[0]
        factors = [self._operands.factor(first.right, first.rows, first.blocks, first.width)]
        factors += [self._operands.factor(own.left, own.rows, own.blocks, own.height) for own in sums]
        operands, results = [operand for operand, _ in factors], tuple(own.result.buffer for own in sums)
        for own in sums:
            self._innermost[own.result.buffer] = own.result.indices.index(ir.Index.of(own.width))
        format = products.format_of_sum(first.left.dtype, nests[0].stores[0].precision, self._kernels)
        sizes = first.width.extent or 1, len(sums), *(own.height.extent or 1 for own in sums)
        share = ir.Index.of(self._tiling.rows.number) if self._tiling.rows else ir.Index()

        done: list[ir.Instruction] = [nest for _, storing in factors for nest in storing]
        for i, block in enumerate(points_in(first.blocks)):
            number, which = next(self._numbers), share.times(points_of(first.blocks)).plus(i)
            settings = number, self._kernels.number, format, which, *sizes
            self._beginnings.append(ir.Call("begin_outer_sums", (), results, settings))
            self._endings.append(ir.Call("finish_outer_sums", (), results, (number,)))
            places = [setting for operand in operands for setting in operand.settings(block)]
            buffers = tuple(operand.place.buffer for operand in operands)
            done.append(
                ir.Call("add_outer_products", buffers, (), (number, self._row_count(first.rows), len(sums), *places))
            )
        return done
