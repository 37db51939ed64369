"""Moves whole vectors to and from an array whose rows are a few numbers each, such as an ensemble's (x, y, z).

With a row in each lane, the x of 16 rows are every third number of 48. Moved one by one, they cost more than the step
itself. Here the 48 are moved as three vectors, and sorted by shuffles.
"""

from __future__ import annotations

from collections.abc import Sequence

from funcrnn.engine.passes.cost import WIDEST_INTERLEAVED
from funcrnn.engine.program import tensors as ir
from funcrnn.engine.targets.c.code import Place, Scope, Value, Write
from funcrnn.engine.targets.c.vectors import Vectors


class Interleaved:
    """For the operands and results of a program."""

    def __init__(self, vectors: Vectors) -> None:
        self._vectors, self._lanes = vectors, vectors.types.lanes
        # For each buffer, the writes so far to blocks of rows that are not yet complete: by block, and then by column.
        self._waiting: dict[ir.Buffer, dict[tuple[Scope, ir.Index, int], dict[int, Write]]] = {}

    def suits(self, place: Place) -> bool:
        """Whether it is one column of a block of whole rows, which then lies within the buffer too."""
        width, buffer = place.stride.offset, place.buffer
        if place.stride.terms or place.is_gathered or place.lanes != self._lanes or buffer.dtype.itemsize < 4:
            return False
        whole_rows = 1 < width <= min(WIDEST_INTERLEAVED, self._lanes - 1) and buffer.size % width == 0
        return whole_rows and None in buffer.shape and all(factor % width == 0 for _, factor in place.address.terms)

    def vectors_of(self, place: Place) -> list[Place]:
        """The block that holds this column."""
        width = place.stride.offset
        start = place.address.plus(-(place.address.offset % width))
        return [Place(place.buffer, start.plus(i * self._lanes), ir.Index(1), self._lanes) for i in range(width)]

    def column(self, place: Place, block: Sequence[Value]) -> Value:
        width = place.stride.offset
        elements = (place.address.offset % width + lane * width for lane in range(self._lanes))
        return self._picked(block, [divmod(element, self._lanes) for element in elements])

    def forget(self, buffer: ir.Buffer) -> None:
        """Leaves the writes so far as they are, since what comes next may depend on them."""
        self._waiting.pop(buffer, None)

    def write(self, place: Place, value: Value) -> None:
        """Writes a column. If that completes its block, the columns' writes give way to those of whole vectors."""
        code, width, block = self._vectors.code, place.stride.offset, self.vectors_of(place)
        key, span = (code.scope, block[0].address, width), width * self._lanes

        def may_overlap(scope: Scope, start: ir.Index, other_width: int) -> bool:
            comparable = (scope, start.terms, other_width) == (code.scope, key[1].terms, width)
            return not comparable or 0 < abs(start.offset - key[1].offset) < span

        waiting = {own: writes for own, writes in self._waiting.get(place.buffer, {}).items() if not may_overlap(*own)}
        self._waiting[place.buffer] = waiting
        writes = waiting.setdefault(key, {})
        writes[place.address.offset % width] = Write(place, value)
        code.scope.statements.append(writes[place.address.offset % width])
        if len(writes) < width:
            return
        for write in waiting.pop(key).values():
            code.scope.statements.remove(write)
        columns = [writes[column].value for column in range(width)]
        for i, vector in enumerate(block):
            elements = range(i * self._lanes, (i + 1) * self._lanes)
            code.write(vector, self._picked(columns, [(element % width, element // width) for element in elements]))

    def _picked(self, sources: Sequence[Value], picks: Sequence[tuple[int, int]]) -> Value:
        """A vector of these (source, lane). Each shuffle takes in one more source."""
        result, order = sources[0], [lane if source == 0 else i for i, (source, lane) in enumerate(picks)]
        for number, other in enumerate(sources[1:], 1):
            order = [self._lanes + lane if source == number else order[i] for i, (source, lane) in enumerate(picks)]
            result, order = self._vectors.shuffle(result, other, order), list(range(self._lanes))
        return result
