"""Collects the instructions that compute tensors."""

from __future__ import annotations

import abc
import contextlib
import functools
import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from funcrnn.engine.graph.nodes import StepGraph, Var
from funcrnn.engine.lower.edits import SPARSE, repeated
from funcrnn.engine.lower.tensor import Indices, Tensor, Value, apply, edited, filled, flat, mapped, whole
from funcrnn.engine.program import tensors as ir

Term = Callable[[Indices, Indices], ir.Expression]

SMALLEST_TABLE = 128
"""Copying fewer elements takes at most 16 vector moves, which is no more than the notes for undoing one write."""
# A sum in order waits for each term. A long one is dealt out to a vector of partial sums, unless there are enough sums
# side by side to fill eight vectors.
_PARTIAL_SUMS, _ENOUGH_SUMS = 16, 128


class Builder:
    """Attributes:
    constants: operands whose values are known already, or are given by a function when the loop is called.
    is_repeatable: as in `TensorProgram`. No product is then joined to an addition, since that depends on its readers.
    """

    def __init__(self, *, is_repeatable: bool = False) -> None:
        self.is_repeatable = is_repeatable
        self.body: list[ir.Instruction] = []
        self.constants: dict[ir.Buffer, Any] = {}
        self.wanted_orders: dict[Var, Sequence[int]] = {}  # Of the axes of the values that are only transposed.
        self._known: dict[Hashable, Tensor] = {}
        self._temporaries: set[ir.Buffer] = set()

    @contextlib.contextmanager
    def captured(self) -> Iterator[list[ir.Instruction]]:
        """Gathers instructions into a list of their own, and leaves them out of the body."""
        outer, self.body = self.body, []
        yield self.body
        self.body = outer

    @contextlib.contextmanager
    def block(self, make: Callable[[tuple[ir.Instruction, ...]], ir.Instruction]) -> Iterator[None]:
        """Gathers instructions into the body of another."""
        with self.captured() as inner:
            yield
        self.body.append(make(tuple(inner)))

    def nest(self, shape: Sequence[int], store: Callable[[Indices], ir.Store]) -> None:
        """Adds the nest that does `store` at each index in `shape`."""
        if math.prod(shape):
            axes = [None if size == 1 else ir.Axis(size) for size in shape]
            indices = [ir.Index.of(axis) if axis else ir.Index() for axis in axes]
            self.body.append(ir.Nest(tuple(filter(None, axes)), (store(indices),)))

    def repeat(self, edits: Sequence[ir.Instruction]) -> None:
        """Adds instructions that may be added elsewhere too."""
        self.body.extend(repeated(edits))

    def flag(self, condition: ir.Expression) -> ir.Buffer:
        """The condition as it is now, for a `Branch`."""
        flag = ir.Buffer((), ir.BOOL)
        self.nest((), lambda _: ir.Store(ir.Load(flag, ()), condition))
        return flag

    def temporary(self, shape: Sequence[int], dtype: np.dtype, name: str = "") -> Tensor:
        buffer = ir.Buffer(tuple(shape), dtype, name)
        self._temporaries.add(buffer)
        return whole(buffer)

    def write(self, tensor: Tensor, target: Tensor) -> None:
        """`target` is a view of a buffer."""
        if tensor.edits:
            tensor = self.copy(tensor)
        for piece in tensor.pieces:
            self.write(piece.tensor, target.view(piece.tensor.shape, piece.place))
        if not tensor.pieces:
            self.nest(tensor.shape, lambda at: ir.Store(place_in(target, at), tensor.at(at)))

    def write_all(self, values: Iterable[Value], targets: Iterable[Value]) -> None:
        for tensor, target in zip(flat(values), flat(targets), strict=True):
            self.write(tensor, target)

    def copy(self, tensor: Tensor) -> Tensor:
        target = self.temporary(tensor.shape, tensor.dtype)
        if tensor.buffer and target.buffer and tensor.edits:
            self.write(whole(tensor.buffer), target)
            self.repeat(ir.renamed(tensor.edits, {tensor.buffer: target.buffer}))
        else:
            self.write(tensor, target)
        return target

    def assign(self, targets: Sequence[Tensor], values: Sequence[Tensor]) -> None:
        """All at once, so a value may read any target. The generator drops the copies that it does not need."""
        copies, edits = [], []
        for target, value in zip(targets, values, strict=True):
            if value is target or (value.buffer and value.buffer is target.buffer):
                edits += value.edits
            else:
                copies.append((self.copy(value), target))
        self.repeat(edits)
        for value, target in copies:
            self.write(value, target)

    def stored(self, tensor: Tensor) -> Tensor:
        """The tensor, in a form that costs nothing to read again."""
        return self.copy(tensor) if tensor.depth or tensor.pieces else tensor

    def readable(self, tensor: Tensor) -> Tensor:
        """The tensor, in a form that has one expression for every element."""
        return self.copy(tensor) if tensor.pieces or tensor.edits else tensor

    def detached(self, tensor: Tensor) -> Tensor:
        """The tensor, stored where no later write can change it."""
        return self.stored(tensor) if self._temporaries.isdisjoint(tensor.reads) else self.copy(tensor)

    def spread(self, tensor: Tensor, shape: Sequence[int], axes: Sequence[int]) -> Tensor:
        """As `lax.broadcast_in_dim`, without computing an element twice."""
        return (self.stored(tensor) if math.prod(shape) > tensor.size else tensor).spread(shape, axes)

    def table_of(self, tensor: Tensor) -> ir.Buffer | None:
        """The tensor's buffer if that is a *table*: a temporary that is too large to copy for a small change."""
        return tensor.buffer if tensor.buffer in self._temporaries and tensor.size >= SMALLEST_TABLE else None

    def updated(self, tensor: Tensor, points: int, update: Callable[[Tensor], None]) -> Tensor:
        """The tensor after `update`, which writes so many points to its argument and reads only what is detached.

        A small change to a table is put off, so the old tensor can still be read and nothing need be copied.
        """
        table = self.table_of(tensor)
        if table is None or SPARSE * points > tensor.size:
            result = self.copy(tensor)
            update(result)
            return result
        with self.captured() as edits:
            update(whole(table))
        return edited(table, [*tensor.edits, *edits])

    def taken(self, tensors: Sequence[Tensor], places: Sequence[int]) -> list[Tensor]:
        """The tensors, with each of those in `places` now a whole buffer that none of the others reads.

        A table stays where it is, and has its edits carried out. `GraphLowering` undoes that if it is needed later.
        """
        result = list(tensors)
        for i in places:
            table = self.table_of(result[i])
            rivals = [j for j, other in enumerate(result) if table and j != i and table in other.reads]
            stays = table and all(is_far_smaller(result[j], table) for j in rivals)
            for j in rivals if stays else [i]:
                result[j] = self.copy(result[j])
        for i in places:
            self.repeat(result[i].edits)
            result[i] = whole(result[i].buffer)  # pyright: ignore[reportArgumentType]
        return result

    def reduce(
        self, combine: str, dtype: np.dtype, shape: Sequence[int], over: Sequence[int], term: Term, depth: int = 0
    ) -> Tensor:
        """For each index in `shape`, `term(index, other)` combined over every `other` in `over`."""
        is_long_sum = (
            combine == "add" and dtype.kind == "f" and math.prod(over) and over and over[-1] >= 2 * _PARTIAL_SUMS
        )
        if self.is_repeatable and is_long_sum and math.prod(shape) < _ENOUGH_SUMS:
            return self._sum_in_parts(dtype, shape, over, term, depth)
        return self._reduce(combine, dtype, shape, over, term, depth)

    def _sum_in_parts(
        self, dtype: np.dtype, shape: Sequence[int], over: Sequence[int], term: Term, depth: int
    ) -> Tensor:
        turns, left_over = divmod(over[-1], _PARTIAL_SUMS)

        def dealt_out(at: Indices, other: Indices) -> ir.Expression:
            return term(at[:-1], [*other[:-1], other[-1].times(_PARTIAL_SUMS).plus(at[-1])])

        def at_the_end(at: Indices, other: Indices) -> ir.Expression:
            return term(at, [*other[:-1], other[-1].plus(turns * _PARTIAL_SUMS)])

        parts = self._reduce("add", dtype, [*shape, _PARTIAL_SUMS], [*over[:-1], turns], dealt_out)
        total = self._reduce("add", dtype, shape, [_PARTIAL_SUMS], lambda at, other: parts.at([*at, *other]))
        if not left_over:
            return total
        rest = self._reduce("add", dtype, shape, [*over[:-1], left_over], at_the_end, depth)
        return mapped(functools.partial(apply, "add"), dtype, total, rest)

    def _reduce(
        self, combine: str, dtype: np.dtype, shape: Sequence[int], over: Sequence[int], term: Term, depth: int = 0
    ) -> Tensor:
        if not math.prod(over):
            return filled(shape, ir.identity_of(combine, dtype), dtype)
        if math.prod(over) == 1:
            return Tensor(tuple(shape), dtype, lambda at: term(at, [ir.Index()] * len(over)), depth + 1)
        target, rank = self.temporary(shape, dtype), len(shape)
        self.nest(
            [*shape, *over], lambda at: ir.Store(place_in(target, at[:rank]), term(at[:rank], at[rank:]), combine)
        )
        return target

    def known(self, array: np.ndarray, name: str = "constant") -> Tensor:
        """A tensor with these values. One that is all alike needs no memory, and equal ones share theirs."""
        content = array.tobytes()
        if content == array.reshape(-1)[:1].tobytes() * array.size:
            return filled(array.shape, array.flat[0] if array.size else 0, array.dtype)
        key = name, array.shape, array.dtype, content
        if key not in self._known:
            self._known[key] = self.operand(array.shape, array.dtype, array, name)
        return self._known[key]

    def operand(self, shape: Sequence[int], dtype: np.dtype, value: Any, name: str = "constant") -> Tensor:
        buffer = ir.Buffer(tuple(shape), dtype, name)
        self.constants[buffer] = value
        return whole(buffer)

    def constant_arrays(self) -> list[Any]:
        return [value() if callable(value) else value for value in self.constants.values()]


class GraphBuilder(Builder, abc.ABC):
    """A builder as the rules for loops and branches need it: one that can lower their bodies."""

    @abc.abstractmethod
    def run_with_edits(self, graph: StepGraph, arguments: Sequence[Value], owned: Iterable[Tensor] = ()) -> list[Value]:
        """The graph's outputs, which may have edits. It may overwrite the `owned` arguments, and no others."""


def is_far_smaller(tensor: Tensor, table: ir.Buffer) -> bool:
    return tensor.buffer is not table and SPARSE * tensor.size <= table.size


def place_in(target: Tensor, indices: Indices) -> ir.Load:
    place = target.at(indices)
    assert isinstance(place, ir.Load)
    return place
