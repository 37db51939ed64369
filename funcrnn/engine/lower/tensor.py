"""Arrays that are not computed yet. Rearranging one, or applying an operation to it, only changes how it is indexed."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from funcrnn.engine.program import tensors as ir

Indices = Sequence[ir.Index]
IndexMap = Callable[[Indices], Indices]


class Piece(NamedTuple):
    """`place` maps the indices of `tensor` to those of the whole."""

    tensor: Tensor
    place: IndexMap


def _unreadable(_: Indices) -> ir.Expression:
    raise AssertionError("a tensor in pieces, or with edits, must be stored before it is read")


@dataclasses.dataclass(frozen=True, eq=False)
class Tensor:
    """Attributes:
    at: the expression for an element.
    depth: the longest chain of operations in that expression, which reading an element twice would repeat.
    pieces: what it is made of, if no one expression gives every element. They never overlap.
    joined_on: the axis along which the pieces follow each other, if they simply do.
    buffer: the buffer of which it is the whole, if there is one.
    edits: writes to that buffer which would make it this tensor, and have been put off. They read no other value.
    """

    shape: tuple[int, ...]
    dtype: np.dtype
    at: Callable[[Indices], ir.Expression] = _unreadable
    depth: int = 0
    pieces: tuple[Piece, ...] = ()
    joined_on: int | None = None
    buffer: ir.Buffer | None = None
    edits: tuple[ir.Instruction, ...] = ()

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def number(self) -> Any:
        """The value of every element, if that is known."""
        element = None if self.pieces or self.depth or self.buffer else self.any_element()
        return element.value if isinstance(element, ir.Number) else None

    @functools.cached_property
    def reads(self) -> frozenset[ir.Buffer]:
        """The buffers that must stay as they are for as long as it is needed."""
        if self.buffer:
            return frozenset([self.buffer])
        if self.pieces:
            return frozenset().union(*(piece.tensor.reads for piece in self.pieces))
        return frozenset(part.buffer for part in ir.subexpressions([self.any_element()]) if isinstance(part, ir.Load))

    def any_element(self) -> ir.Expression:
        return self.at([ir.Index.of(ir.Axis())] * len(self.shape))

    def view(self, shape: Sequence[int], source: IndexMap) -> Tensor:
        return Tensor(tuple(shape), self.dtype, lambda indices: self.at(source(indices)), self.depth)

    def placed(self, shape: Sequence[int], place: IndexMap) -> Tensor:
        """The opposite of `view`: this says where each element goes."""
        return Tensor(tuple(shape), self.dtype, pieces=(Piece(self, place),))

    def window(self, starts: Sequence[ir.Index | int], shape: Sequence[int], strides: Sequence[int] = ()) -> Tensor:
        steps = strides or [1] * len(shape)
        return self.view(shape, lambda at: [i.times(by).plus(s) for i, by, s in zip(at, steps, starts, strict=True)])

    def part(self, axis: int, start: int, size: int) -> Tensor:
        starts = replaced([0] * len(self.shape), axis, start)
        return self.window(starts, replaced(self.shape, axis, size))

    def row(self, index: ir.Index, axis: int = 0) -> Tensor:
        return self.view(self.shape[:axis] + self.shape[axis + 1 :], lambda at: [*at[:axis], index, *at[axis:]])

    def spread(self, shape: Sequence[int], axes: Sequence[int]) -> Tensor:
        """As `lax.broadcast_in_dim`."""
        pairs = list(zip(axes, self.shape, strict=True))
        return self.view(shape, lambda at: [ir.Index() if size == 1 else at[axis] for axis, size in pairs])


Value = Sequence[Tensor]
"""The tensors that hold one value of a graph."""


def flat(values: Iterable[Value]) -> list[Tensor]:
    return [tensor for value in values for tensor in value]


def grouped_like(values: Iterable[Sequence[Any]], tensors: Iterable[Tensor]) -> list[Value]:
    """The opposite of `flat`."""
    rest = iter(tensors)
    return [[next(rest) for _ in value] for value in values]


def replaced(items: Sequence[Any], place: int, item: Any) -> list[Any]:
    return [*items[:place], item, *items[place + 1 :]]


def whole(buffer: ir.Buffer) -> Tensor:
    return Tensor(buffer.shape, buffer.dtype, lambda indices: ir.Load(buffer, tuple(indices)), buffer=buffer)


def edited(buffer: ir.Buffer, edits: Sequence[ir.Instruction]) -> Tensor:
    """What the buffer would hold after these writes."""
    return Tensor(buffer.shape, buffer.dtype, buffer=buffer, edits=tuple(edits)) if edits else whole(buffer)


def filled(shape: Sequence[int], number: Any, dtype: np.dtype) -> Tensor:
    expression = constant(number, dtype)
    return Tensor(tuple(shape), dtype, lambda _: expression)


def joined(tensors: Sequence[Tensor], axis: int) -> Tensor:
    def shifted(start: int) -> IndexMap:
        return lambda at: replaced(at, axis, at[axis].plus(start))

    parts = [tensor for tensor in tensors if tensor.shape[axis]] or [tensors[0]]
    *starts, total = np.cumsum([0, *(part.shape[axis] for part in parts)]).tolist()
    pieces = tuple(Piece(part, shifted(start)) for part, start in zip(parts, starts, strict=True))
    shape, depth = tuple(replaced(parts[0].shape, axis, total)), max(part.depth for part in parts)
    return parts[0] if len(parts) == 1 else Tensor(shape, parts[0].dtype, _unreadable, depth, pieces, axis)


def mapped(function: Callable[..., ir.Expression], dtype: np.dtype, *tensors: Tensor) -> Tensor:
    """`function` of the elements of tensors of one shape."""

    def at(indices: Indices) -> ir.Expression:
        elements = {tensor: tensor.at(indices) for tensor in dict.fromkeys(tensors)}
        return function(*(elements[tensor] for tensor in tensors))

    return Tensor(tensors[0].shape, dtype, at, 1 + max(tensor.depth for tensor in tensors))


def converted(tensor: Tensor, dtype: np.dtype) -> Tensor:
    if tensor.dtype == dtype:
        return tensor
    if (number := tensor.number) is not None and (tensor.dtype.kind != "f" or dtype.kind == "f"):
        return filled(tensor.shape, number, dtype)
    return mapped(lambda a: cast(a, dtype), dtype, tensor)


def constant(number: Any, dtype: np.dtype) -> ir.Number:
    with np.errstate(all="ignore"):
        return ir.Number(np.asarray(number).astype(dtype)[()], dtype)


def cast(value: ir.Expression, dtype: np.dtype) -> ir.Expression:
    return value if value.dtype == dtype else ir.Apply("convert", (value,), dtype)


def apply(operation: str, *arguments: Any) -> ir.Expression:
    """Python's numbers take the type of the last argument that has one."""
    dtype = next(a.dtype for a in reversed(arguments) if isinstance(a, ir.Expression))
    typed = tuple(a if isinstance(a, ir.Expression) else constant(a, dtype) for a in arguments)
    return ir.Apply(operation, typed, ir.BOOL if operation in ir.COMPARISONS else dtype)
