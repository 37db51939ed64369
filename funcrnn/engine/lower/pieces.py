"""Applies an operation to tensors that are in pieces, without first putting them together."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence

from funcrnn.engine.lower.builder import Builder
from funcrnn.engine.lower.tensor import Tensor, apply, joined, mapped
from funcrnn.engine.program import tensors as ir

_MOST_PIECES = 25  # A grid that is shifted two places each way along both axes. More would only lengthen the code.
_SMALLEST_GRID = 512  # Copying 32 vectors takes about as long as computing a border by itself does.
_LEAST_MIDDLE = 0.75  # Of a grid's elements. A border along its rows is computed without vectors.
_MOST_NUMBERS = 4  # The processor overlaps so many. A vector costs some 40 cycles to build and to reduce.


def piece_by_piece(b: Builder, function: Callable[..., Tensor], tensors: Sequence[Tensor]) -> Tensor:
    """`function` of each element of tensors of one shape. The result is cut wherever one of them is."""
    distinct = {tensor: _only_joined(b, tensor) for tensor in dict.fromkeys(tensors)}

    def of(parts: Sequence[Tensor]) -> Tensor:
        axis = next((part.joined_on for part in parts if part.joined_on is not None), None)
        if axis is None:
            own = dict(zip(distinct, parts, strict=True))
            return function(*(own[tensor] for tensor in tensors))
        edges = sorted({edge for part in parts if part.joined_on == axis for edge in _edges(part)})
        return joined([of([_cut(part, axis, *span) for part in parts]) for span in itertools.pairwise(edges)], axis)

    parts = list(distinct.values())
    return of(parts if sum(map(_count, parts)) <= _MOST_PIECES else [b.readable(part) for part in parts])


def is_few_numbers(tensor: Tensor) -> bool:
    """Whether it is a short stack of single numbers. Those are quicker to use one by one than to make a vector of."""
    return tensor.joined_on is not None and len(tensor.pieces) == tensor.size <= _MOST_NUMBERS


def is_bordered(tensor: Tensor) -> bool:
    """Whether it is a large array with thin pieces around it, as a padded grid is."""
    return tensor.size >= _SMALLEST_GRID and bool(tensor.pieces) and _middle(tensor) >= _LEAST_MIDDLE * tensor.size


def _middle(tensor: Tensor) -> int:
    """The size of the largest piece, or 0 if the pieces do not simply follow each other."""
    if tensor.joined_on is None:
        return 0 if tensor.pieces else tensor.size
    return max(_middle(piece.tensor) for piece in tensor.pieces)


def is_cheaper_made_again(tensor: Tensor) -> bool:
    """Whether it is a multiple of one large array. Reading that instead spares the cache another."""
    if tensor.size < _SMALLEST_GRID or tensor.pieces or tensor.depth != 1:
        return False
    element = tensor.any_element()
    if not isinstance(element, ir.Apply) or element.operation not in ("mul", "neg"):
        return False
    return sum(not isinstance(argument, ir.Number) for argument in element.arguments) == 1


def made_again(tensor: Tensor) -> Tensor:
    """The tensor, for several readers. Each gets it rounded, so none fuses it with an addition and sees other bits."""
    return mapped(lambda element: ir.Apply("convert", (element,), tensor.dtype), tensor.dtype, tensor)


def stored_in_pieces(b: Builder, tensor: Tensor) -> Tensor:
    """As `Builder.stored`, piece by piece. A piece that is a number, or is stored already, is then not copied."""
    if tensor.joined_on is None:
        return b.stored(tensor)
    return joined([stored_in_pieces(b, piece.tensor) for piece in tensor.pieces], tensor.joined_on)


def window_of(b: Builder, tensor: Tensor, starts: Sequence[int], shape: Sequence[int]) -> Tensor:
    """As `Tensor.window`, of the pieces that it meets."""
    tensor = _only_joined(b, tensor)
    for axis, (start, size) in enumerate(zip(starts, shape, strict=True)):
        tensor = _cut(tensor, axis, start, start + size)
    return tensor


def stored_apart(b: Builder, tensor: Tensor) -> Tensor:
    """As `Builder.stored`, but a few numbers stay apart."""
    return stored_in_pieces(b, tensor) if is_few_numbers(tensor) else b.stored(tensor)


def combined(b: Builder, operation: str, tensor: Tensor, shape: Sequence[int]) -> Tensor:
    """A few numbers reduced to one, which has this shape."""

    def combine(*numbers: ir.Expression) -> ir.Expression:
        return functools.reduce(functools.partial(apply, operation), numbers)

    total = mapped(combine, tensor.dtype, *(b.readable(piece.tensor) for piece in tensor.pieces))
    return total.view(shape, lambda _: [ir.Index()] * len(tensor.shape))


def _only_joined(b: Builder, tensor: Tensor) -> Tensor:
    if tensor.joined_on is None:
        return b.readable(tensor)
    return joined([_only_joined(b, piece.tensor) for piece in tensor.pieces], tensor.joined_on)


def _count(tensor: Tensor) -> int:
    return sum(_count(piece.tensor) for piece in tensor.pieces) or 1


def _edges(tensor: Tensor) -> list[int]:
    return list(itertools.accumulate((piece.tensor.shape[tensor.joined_on or 0] for piece in tensor.pieces), initial=0))


def _cut(tensor: Tensor, axis: int, start: int, stop: int) -> Tensor:
    if stop - start == tensor.shape[axis]:
        return tensor
    if tensor.joined_on is None:
        return tensor.part(axis, start, stop - start)
    if tensor.joined_on != axis:
        return joined([_cut(piece.tensor, axis, start, stop) for piece in tensor.pieces], tensor.joined_on)
    spans = zip(tensor.pieces, itertools.pairwise(_edges(tensor)), strict=True)
    met = [(piece.tensor, low, high) for piece, (low, high) in spans if low < stop and start < high]
    return joined([_cut(part, axis, max(start, low) - low, min(stop, high) - low) for part, low, high in met], axis)
