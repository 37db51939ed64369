"""Moves a large state along without copying it.

A step that keeps two time levels ends with `old = now; now = new`. `reuse.py` cannot drop those copies, since all three
are alive at once. But a copy whose source is not read again can be a swap of two pointers. And if `new` reads `old`
only at its own point, as in the wave equation, it can be written over `old`: the step ends with one swap.
"""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Sequence

from funcrnn.engine.passes import boxes, cost
from funcrnn.engine.passes.plan import Tiling, last_dimension
from funcrnn.engine.program import tensors as ir


def with_swaps(tiling: Tiling) -> Tiling:
    return tiling.with_body(_Swapper(tiling).body(tiling.program.body, is_repeated=False))


class _Swapper:
    def __init__(self, tiling: Tiling) -> None:
        program = tiling.program
        self._innermost = tiling.innermost
        self._uses = collections.Counter(buffer for part in ir.walk(program.body) for buffer in ir.buffers_of(part))
        passed = (buffer for call in ir.calls_of(program.body) for buffer in call.buffers)
        self._fixed = {*program.operands, *program.results, *passed}

    def body(self, body: Sequence[ir.Instruction], is_repeated: bool) -> tuple[ir.Instruction, ...]:
        done: list[ir.Instruction] = [
            dataclasses.replace(part, body=self.body(part.body, True)) if isinstance(part, ir.Block) else part
            for part in body
        ]
        if not is_repeated:
            return tuple(done)
        swaps = {}
        for place, part in enumerate(body):
            if (pair := self._copied(part)) and self._is_dead_after(pair.other, body, place):
                swaps[place] = done[place] = pair
        for place in swaps:
            first, second = swaps[place], swaps.get(place + 1)
            # `old = now` and `now = new`
            if not second or second.one is not first.other:
                continue
            old, new = first.one, second.other
            if self._is_local(new, body, place + 1) and self._can_overwrite(old, new, done[:place]):
                return (*ir.renamed(done[:place], {new: old}), first, *done[place + 2 :])
        return tuple(done)

    def _copied(self, part: ir.Instruction) -> ir.Swap | None:
        """The swap of the target and the source, if this copies one whole large temporary to another like it."""
        if not isinstance(part, ir.Nest) or not isinstance(source := part.stores[0].value, ir.Load):
            return None
        target = part.stores[0].target
        one, other = target.buffer, source.buffer
        if one in self._fixed or other in self._fixed or one is other or one.size < cost.SMALLEST_SWAPPED:
            return None
        layouts = {(own.shape, own.dtype, self._innermost.get(own, last_dimension(own))) for own in (one, other)}
        is_copy = source.indices == target.indices and not part.stores[0].combine
        return ir.Swap(one, other) if is_copy and len(layouts) == 1 and _fills(part) else None

    def _is_local(self, buffer: ir.Buffer, body: Sequence[ir.Instruction], place: int) -> bool:
        """Whether all its uses are in this body, up to that place. It is then made anew at each turn."""
        uses = sum(ir.buffers_of(part).count(buffer) for part in ir.walk(body[: place + 1]))
        return uses == self._uses[buffer]

    def _is_dead_after(self, buffer: ir.Buffer, body: Sequence[ir.Instruction], place: int) -> bool:
        following = next((part for part in body[place + 1 :] if buffer in ir.used_by([part])), None)
        if following is None:
            return self._is_local(buffer, body, place)
        if not isinstance(following, ir.Nest) or any(load.buffer is buffer for load in following.stores[0].loads):
            return False
        return _fills(following)

    def _can_overwrite(self, old: ir.Buffer, new: ir.Buffer, body: Sequence[ir.Instruction]) -> bool:
        """Whether each element of `old` is read for the last time before, or as, that element of `new` is written."""
        written: list[boxes.Box] = []
        for part in body:
            used = ir.used_by([part])
            if not isinstance(part, ir.Nest):
                if new in used or (written and old in used):
                    return False
                continue
            store, ranges = part.stores[0], boxes.ranges_of(part)
            reads = [load for load in store.loads if load.buffer is old]
            if written and store.target.buffer is old:
                return False
            if any(boxes.may_meet(boxes.box_of(load, ranges), box) for load in reads for box in written):
                return False
            if store.target.buffer is new:
                is_plain = not store.combine and not store.scatters
                if reads and not (is_plain and all(load.indices == store.target.indices for load in reads)):
                    return False
                written.append(boxes.box_of(store.target, ranges))
        return True


def _fills(nest: ir.Nest) -> bool:
    """Whether it writes every element of its target."""
    target = nest.stores[0].target
    own = [index.axis for index, size in zip(target.indices, target.buffer.shape, strict=True) if size != 1]
    sizes = [size for size in target.buffer.shape if size != 1]
    in_nest = all(axis in nest.axes for axis in own) and len(set(own)) == len(own)
    return in_nest and [axis and axis.extent for axis in own] == sizes
