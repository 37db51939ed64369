"""Collects the instructions that compute tensors."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np

from funcrnn.engine.lower.tensor import Indices, Tensor, Value, filled, flat, whole
from funcrnn.engine.program import tensors as ir


class Builder:
    """Attributes:
    constants: operands whose values are known already.
    """

    def __init__(self) -> None:
        self.body: list[ir.Instruction] = []
        self.constants: dict[ir.Buffer, np.ndarray] = {}

    @contextlib.contextmanager
    def block(self, make: Callable[[tuple[ir.Instruction, ...]], ir.Instruction]) -> Iterator[None]:
        """Gathers instructions into the body of another."""
        outer, self.body = self.body, []
        yield
        self.body = [*outer, make(tuple(self.body))]

    def nest(self, shape: Sequence[int], store: Callable[[Indices], ir.Store]) -> None:
        if math.prod(shape):
            axes = [None if size == 1 else ir.Axis(size) for size in shape]
            indices = [ir.Index.of(axis) if axis else ir.Index() for axis in axes]
            self.body.append(ir.Nest(tuple(filter(None, axes)), (store(indices),)))

    def write(self, tensor: Tensor, target: Tensor) -> None:
        """`target` is a view of a buffer."""
        for piece in tensor.pieces:
            self.write(piece.tensor, target.view(piece.tensor.shape, piece.place))
        if not tensor.pieces:
            self.nest(tensor.shape, lambda at: ir.Store(place_in(target, at), tensor.at(at)))

    def write_all(self, values: Iterable[Value], targets: Iterable[Value]) -> None:
        for tensor, target in zip(flat(values), flat(targets), strict=True):
            self.write(tensor, target)

    def copy(self, tensor: Tensor) -> Tensor:
        target = whole(ir.Buffer(tensor.shape, tensor.dtype))
        self.write(tensor, target)
        return target

    def assign(self, targets: Sequence[Tensor], values: Sequence[Tensor]) -> None:
        """All at once, so a value may read any target. The generator drops the copies that it does not need."""
        copies = [
            (target, self.copy(value)) for target, value in zip(targets, values, strict=True) if value is not target
        ]
        for target, value in copies:
            self.write(value, target)

    def stored(self, tensor: Tensor) -> Tensor:
        """The tensor, in a form that costs nothing to read again."""
        return self.copy(tensor) if tensor.depth or tensor.pieces else tensor

    def readable(self, tensor: Tensor) -> Tensor:
        return self.copy(tensor) if tensor.pieces else tensor

    def spread(self, tensor: Tensor, shape: Sequence[int], axes: Sequence[int]) -> Tensor:
        """As `lax.broadcast_in_dim`, without computing an element twice."""
        return (self.stored(tensor) if math.prod(shape) > tensor.size else tensor).spread(shape, axes)

    def reduce(
        self,
        combine: str,
        dtype: np.dtype,
        shape: Sequence[int],
        over: Sequence[int],
        term: Callable[[Indices, Indices], ir.Expression],
        depth: int = 0,
    ) -> Tensor:
        """For each index in `shape`, `term(index, other)` combined over every `other` in `over`."""
        if not math.prod(over):
            return filled(shape, ir.identity_of(combine, dtype), dtype)
        if math.prod(over) == 1:
            return Tensor(tuple(shape), dtype, lambda at: term(at, [ir.Index()] * len(over)), depth + 1)
        target, rank = whole(ir.Buffer(tuple(shape), dtype)), len(shape)
        self.nest(
            [*shape, *over], lambda at: ir.Store(place_in(target, at[:rank]), term(at[:rank], at[rank:]), combine)
        )
        return target

    def known(self, array: np.ndarray, name: str = "constant") -> Tensor:
        if array.tobytes() == array.reshape(-1)[:1].tobytes() * array.size:
            return filled(array.shape, array.flat[0] if array.size else 0, array.dtype)
        buffer = ir.Buffer(array.shape, array.dtype, name)
        self.constants[buffer] = array
        return whole(buffer)


def place_in(target: Tensor, indices: Indices) -> ir.Load:
    place = target.at(indices)
    assert isinstance(place, ir.Load)
    return place
