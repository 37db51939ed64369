"""Removes copies between temporaries, so that a state is updated in place."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Container, Sequence

from funcrnn.engine.program import tensors as ir


def without_copies(program: ir.TensorProgram) -> ir.TensorProgram:
    """Where a temporary is made and then copied to another, makes it in that other one, if nothing is lost."""
    uses = collections.Counter(access.buffer for nest in ir.nests_of(program.body) for access in nest.accesses)
    flags = {part.flag for part in ir.walk(program.body) if isinstance(part, ir.While | ir.Branch)}
    passed = {buffer for call in ir.calls_of(program.body) for buffer in call.buffers}
    merger = _Merger({*program.operands, *program.results, *flags, *passed}, uses)
    body = merger.visit(program.body)
    return dataclasses.replace(program, body=ir.renamed(body, {old: merger.find(old) for old in merger.merged}))


class _Merger:
    def __init__(self, fixed: Container[ir.Buffer], uses: collections.Counter[ir.Buffer]) -> None:
        self._fixed, self._uses = fixed, uses
        self.merged: dict[ir.Buffer, ir.Buffer] = {}

    def find(self, buffer: ir.Buffer) -> ir.Buffer:
        while buffer in self.merged:
            buffer = self.merged[buffer]
        return buffer

    def visit(self, body: Sequence[ir.Instruction]) -> tuple[ir.Instruction, ...]:
        visited = [dataclasses.replace(p, body=self.visit(p.body)) if isinstance(p, ir.Block) else p for p in body]
        reads: dict[ir.Buffer, list[int]] = collections.defaultdict(list)
        writes: dict[ir.Buffer, list[int]] = collections.defaultdict(list)
        for place, part in enumerate(visited):
            for store in (store for nest in ir.nests_of([part]) for store in nest.stores):
                writes[self.find(store.target.buffer)].append(place)
                for load in store.loads:
                    reads[self.find(load.buffer)].append(place)
        kept = []
        for place, part in enumerate(visited):
            pair = self._copied(part)
            if pair and pair[0] is not pair[1] and not self._can_merge(*pair, place, visited, reads, writes):
                pair = None
            if pair is None:
                kept.append(part)
                continue
            source, target = pair
            reads[source].remove(place)
            writes[target].remove(place)
            self._uses.subtract(pair)
            if source is not target:
                self.merged[source] = target
                self._uses[target] += self._uses[source]
                reads[target] += reads[source]
                writes[target] += writes[source]
        idle = {part: pair for part in kept if (pair := self._copied(part)) and pair[0] is pair[1]}
        self._uses.subtract(buffer for pair in idle.values() for buffer in pair)
        return tuple(part for part in kept if part not in idle)

    def _copied(self, part: ir.Instruction) -> tuple[ir.Buffer, ir.Buffer] | None:
        """The source and the target, if this copies one whole temporary to another."""
        if not isinstance(part, ir.Nest) or not isinstance(value := part.stores[0].value, ir.Load):
            return None
        target = part.stores[0].target
        pair = self.find(value.buffer), self.find(target.buffer)
        extents = tuple(1 if i == ir.Index() else i.axis and i.axis.extent for i in target.indices)
        whole = value.indices == target.indices and extents == value.buffer.shape == target.buffer.shape
        plain = whole and part.stores[0].combine is None and len(part.axes) == sum(size != 1 for size in extents)
        return pair if plain and not any(buffer in self._fixed for buffer in pair) else None

    def _can_merge(
        self,
        source: ir.Buffer,
        target: ir.Buffer,
        place: int,
        body: Sequence[ir.Instruction],
        reads: dict[ir.Buffer, list[int]],
        writes: dict[ir.Buffer, list[int]],
    ) -> bool:
        own = [*reads[source], *writes[source]]
        if len(own) != self._uses[source] or max(writes[source]) > place:
            return False
        born, last = min(own), max(own)
        if any(born < other <= last and other != place for other in writes[target]) or born in writes[target]:
            return False
        if any(born < other < place for other in reads[target]):
            return False
        if born not in reads[target]:
            return True
        first = body[born]
        if not isinstance(first, ir.Nest) or (store := first.stores[0]).combine or store.scatters:
            return False
        return all(load.indices == store.target.indices for load in store.loads if self.find(load.buffer) is target)
