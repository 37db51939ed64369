"""Loads and stores, with a load replaced by the value that was stored wherever that is known."""

from __future__ import annotations

import collections
from collections.abc import Container, Iterable
from typing import Any

from funcrnn.engine.program import tensors as ir
from funcrnn.engine.targets.c.code import Place, Value
from funcrnn.engine.targets.c.interleaved import Interleaved
from funcrnn.engine.targets.c.vectors import Vectors

# From a larger buffer, one lane is spread over a vector more cheaply by the load unit than by a shuffle.
MOST_SHUFFLED = 8


class Memory:
    """Attributes:
    changing: the buffers that the current nest writes. A load from any other may leave its loops.
    """

    def __init__(self, vectors: Vectors, outside: Container[ir.Buffer]) -> None:
        self._vectors, self._outside = vectors, outside
        self._versions: collections.Counter[ir.Buffer] = collections.Counter()
        self._known: dict[ir.Buffer, tuple[Any, dict[int, tuple[Value, int]]]] = {}
        self._interleaved = Interleaved(vectors)
        self.changing: set[ir.Buffer] = set()

    def forget(self, buffers: Iterable[ir.Buffer]) -> None:
        """For the two ends of a loop that writes them."""
        for buffer in buffers:
            self._known.pop(buffer, None)
            self._interleaved.forget(buffer)
            self._versions[buffer] += 1

    def load(self, place: Place) -> Value:
        buffer, code = place.buffer, self._vectors.code
        self._interleaved.forget(buffer)
        if buffer in self._outside and self._interleaved.suits(place):
            return self._interleaved.column(place, [self.load(part) for part in self._interleaved.vectors_of(place)])
        terms, contents = self._known.get(buffer, (None, {}))
        if terms == place.address.terms and not place.stride.terms and not place.is_gathered:
            lanes = [contents.get(place.address.offset + i * place.stride.offset) for i in range(place.lanes)]
            known = [lane for lane in lanes if lane is not None and lane[0].scope.is_open]
            if len(known) == len(lanes) and (place.lanes > 1 or known[0][0].uniform or buffer.size <= MOST_SHUFFLED):
                return self._vectors.gather_lanes(known)
        as_bytes = buffer.dtype.kind == "b" and buffer in self._outside
        value = code.value(
            "{0}",
            ir.UINT8 if as_bytes else buffer.dtype,
            place,
            uniform=place.lanes == 1,
            version=self._versions[buffer],
            floor=code.scope if buffer in self.changing else None,
        )
        if as_bytes:
            return self._vectors.compare("!=", self._vectors.cast(value, ir.INT32), self._vectors.number(0, ir.INT32))
        return value

    def store(self, place: Place, value: Value) -> None:
        buffer, vectors = place.buffer, self._vectors
        self._versions[buffer] += 1
        if buffer in self._outside:
            if self._interleaved.suits(place):
                return self._interleaved.write(place, value)
            self._interleaved.forget(buffer)
            if value.dtype.kind == "b":
                value = vectors.infix("&", vectors.cast(value, ir.UINT8), vectors.number(1, ir.UINT8))
        elif place.stride.terms or place.is_gathered:
            self._known.pop(buffer, None)
        else:
            if self._known.get(buffer, (None,))[0] != place.address.terms:
                self._known[buffer] = place.address.terms, {}
            start, stride = place.address.offset, place.stride.offset
            self._known[buffer][1].update((start + i * stride, (value, i)) for i in range(place.lanes))
        vectors.code.write(place, value)
