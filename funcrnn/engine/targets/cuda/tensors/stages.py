"""Says where a block's threads must wait for each other. A *stage* is what they run between two barriers."""

from __future__ import annotations

import collections
from collections.abc import Container, Hashable, Mapping, Sequence

from funcrnn.engine.program import tensors as ir
from funcrnn.engine.targets.cuda.tensors.points import Deal


class Stages:
    """A barrier also stands before every loop and branch, and at the end of its body.

    Attributes:
        waiting: the nests that a barrier must precede.
        lives: the first and the last stage in which each temporary holds something.
    """

    def __init__(
        self, body: Sequence[ir.Instruction], deals: Mapping[ir.Nest, Deal], temporaries: Container[ir.Buffer]
    ) -> None:
        self.waiting: set[ir.Nest] = set()
        self.lives: dict[ir.Buffer, tuple[int, int]] = {}
        self._deals, self._temporaries, self._stage = deals, temporaries, 0
        self._readers: dict[ir.Buffer, set[Hashable]] = collections.defaultdict(set)
        self._writers: dict[ir.Buffer, set[Hashable]] = collections.defaultdict(set)
        blocks = self._visit(body)
        for buffer, (first, last) in self.lives.items():
            # What is used both inside a loop and outside it must outlast every turn.
            crossed = [(start, end) for start, end in blocks if first < start <= last or first <= end < last]
            self.lives[buffer] = min([first, *(s for s, _ in crossed)]), max([last, *(e for _, e in crossed)])

    def _visit(self, body: Sequence[ir.Instruction]) -> list[tuple[int, int]]:
        """Returns the first and the last stage of each loop and branch."""
        blocks = []
        for part in body:
            if isinstance(part, ir.Nest):
                self._visit_nest(part)
                continue
            assert isinstance(part, ir.Block)
            start = self._next_stage(part)
            blocks += self._visit(part.body)
            blocks.append((start, self._next_stage(part) - 1))
        return blocks

    def _next_stage(self, around: ir.Instruction | None = None) -> int:
        """Every thread reads a flag after the barriers at both ends of the body that it guards."""
        self._stage += 1
        self._readers.clear()
        self._writers.clear()
        if isinstance(around, ir.While | ir.Branch):
            self._note(self._readers, around.flag, None)
        return self._stage

    def _visit_nest(self, nest: ir.Nest) -> None:
        (store,), owner = nest.stores, self._deals[nest].owner
        target, loads = store.target, store.loads
        early_read = any(_differs(owner(load), self._writers[load.buffer]) for load in loads)
        if early_read or _differs(owner(target), self._readers[target.buffer] | self._writers[target.buffer]):
            self.waiting.add(nest)
            self._next_stage()
        for load in loads:
            self._note(self._readers, load.buffer, owner(load))
        self._note(self._writers, target.buffer, owner(target))

    def _note(self, users: dict[ir.Buffer, set[Hashable]], buffer: ir.Buffer, owner: Hashable | None) -> None:
        users[buffer].add(owner)
        if buffer in self._temporaries:
            self.lives[buffer] = self.lives.get(buffer, (self._stage,))[0], self._stage


def _differs(owner: Hashable | None, earlier: set[Hashable]) -> bool:
    return any(other is None or other != owner for other in earlier)
