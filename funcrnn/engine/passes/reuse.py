"""Removes copies between temporaries, so that a state is updated in place.

The lowering makes each new state apart, and copies it over the old one at the end of the step:

    new[j] = tanh(h[j] + x[t, j])
    h[j] = new[j]

If nothing needs the old `h` once `new` is begun, the two can be one buffer, and the copy goes.
"""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Container, Sequence
from typing import NamedTuple

from funcrnn.engine.program import tensors as ir


def without_copies(program: ir.TensorProgram) -> ir.TensorProgram:
    """Where a temporary is made and then copied to another, makes it in that other one, if nothing is lost."""
    uses = collections.Counter(access.buffer for nest in ir.nests_of(program.body) for access in nest.accesses)
    flags = {part.flag for part in ir.walk(program.body) if isinstance(part, ir.While | ir.Branch)}
    passed = {buffer for call in ir.calls_of(program.body) for buffer in call.buffers}
    merger = _Merger({*program.operands, *program.results, *flags, *passed}, uses)
    body = merger.visit(program.body)
    return dataclasses.replace(program, body=ir.renamed(body, {old: merger.find(old) for old in merger.merged}))


class _Places(NamedTuple):
    """For each buffer, the places in a body of the instructions that read it and write it, once for each access."""

    reads: dict[ir.Buffer, list[int]]
    writes: dict[ir.Buffer, list[int]]


class _Merger:
    """`fixed` buffers keep their own memory. `uses` counts each buffer's accesses in the whole program."""

    def __init__(self, fixed: Container[ir.Buffer], uses: collections.Counter[ir.Buffer]) -> None:
        self._fixed, self._uses = fixed, uses
        self.merged: dict[ir.Buffer, ir.Buffer] = {}

    def find(self, buffer: ir.Buffer) -> ir.Buffer:
        """The buffer that now stands for this one."""
        while buffer in self.merged:
            buffer = self.merged[buffer]
        return buffer

    def visit(self, body: Sequence[ir.Instruction]) -> tuple[ir.Instruction, ...]:
        """The body without the copies that merging has made needless. Inner bodies go first."""
        body = [dataclasses.replace(p, body=self.visit(p.body)) if isinstance(p, ir.Block) else p for p in body]
        places, kept = self._places_in(body), []
        for place, part in enumerate(body):
            pair = self._copied(part)
            if pair and (pair[0] is pair[1] or self._can_merge(*pair, place, body, places)):
                self._drop_copy(*pair, place, places)
            else:
                kept.append(part)
        # A later merge may have turned an earlier copy into one of a buffer to itself.
        idle = {part: pair for part in kept if (pair := self._copied(part)) and pair[0] is pair[1]}
        self._uses.subtract(buffer for pair in idle.values() for buffer in pair)
        return tuple(part for part in kept if part not in idle)

    def _places_in(self, body: Sequence[ir.Instruction]) -> _Places:
        places = _Places(collections.defaultdict(list), collections.defaultdict(list))
        for place, part in enumerate(body):
            for store in (store for nest in ir.nests_of([part]) for store in nest.stores):
                places.writes[self.find(store.target.buffer)].append(place)
                for load in store.loads:
                    places.reads[self.find(load.buffer)].append(place)
        return places

    def _drop_copy(self, source: ir.Buffer, target: ir.Buffer, place: int, places: _Places) -> None:
        places.reads[source].remove(place)
        places.writes[target].remove(place)
        self._uses.subtract((source, target))
        if source is not target:
            self.merged[source] = target
            self._uses[target] += self._uses[source]
            places.reads[target] += places.reads[source]
            places.writes[target] += places.writes[source]

    def _copied(self, part: ir.Instruction) -> tuple[ir.Buffer, ir.Buffer] | None:
        """The source and the target, if this copies one whole temporary to another."""
        if not isinstance(part, ir.Nest) or not isinstance(value := part.stores[0].value, ir.Load):
            return None
        target = part.stores[0].target
        pair = self.find(value.buffer), self.find(target.buffer)
        extents = tuple(1 if i == ir.Index() else i.axis and i.axis.extent for i in target.indices)
        is_whole = value.indices == target.indices and extents == value.buffer.shape == target.buffer.shape
        is_once = part.stores[0].combine is None and len(part.axes) == sum(size != 1 for size in extents)
        return pair if is_whole and is_once and not any(buffer in self._fixed for buffer in pair) else None

    def _can_merge(
        self, source: ir.Buffer, target: ir.Buffer, place: int, body: Sequence[ir.Instruction], places: _Places
    ) -> bool:
        """Whether the copy at `place` can go, with the source made in the target's memory."""
        reads, writes = places
        own = [*reads[source], *writes[source]]
        if len(own) != self._uses[source] or max(writes[source]) > place:
            return False  # The source outlives this body, or changes after the copy.
        born, last = min(own), max(own)
        if any(born <= other <= last and other != place for other in writes[target]):
            return False  # Something else would overwrite it.
        if any(born < other < place for other in reads[target]):
            return False  # The old target is still needed.
        if born not in reads[target]:
            return True
        # The nest that makes the source may read the old target, but only at the point that it is writing.
        first = body[born]
        if not isinstance(first, ir.Nest) or (store := first.stores[0]).combine or store.scatters:
            return False
        return all(load.indices == store.target.indices for load in store.loads if self.find(load.buffer) is target)
