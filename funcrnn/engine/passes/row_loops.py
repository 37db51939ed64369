"""Takes the rows of a tile one at a time, in a loop whose count is known only when it runs.

Rows never meet, so neighbouring nests can share one such loop. A row then goes through all of them while it is in the
first cache, and what they hand to each other needs room for only one row.
"""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Sequence

from funcrnn.engine.passes.plan import Cut
from funcrnn.engine.program import tensors as ir


def with_row_count(body: Sequence[ir.Instruction], rows: Cut, count: ir.Index) -> tuple[ir.Instruction, ...]:
    """Gives the calls of kernels their number of rows, for which `rows.first` has stood."""

    def counted(setting: int | ir.Index) -> int | ir.Index:
        factor = 0 if isinstance(setting, int) else dict(setting.terms).get(rows.first, 0)
        return count.times(factor) if factor else setting

    def changed(part: ir.Instruction) -> ir.Instruction:
        if isinstance(part, ir.Block):
            return dataclasses.replace(part, body=with_row_count(part.body, rows, count))
        return (
            dataclasses.replace(part, settings=tuple(map(counted, part.settings)))
            if isinstance(part, ir.Call)
            else part
        )

    return tuple(map(changed, body))


class RowLoops:
    """`row_axes` has the axes that count the rows of the tile. It learns the counters of the new loops."""

    def __init__(self, program: ir.TensorProgram, rows: Cut, row_axes: set[ir.Axis]) -> None:
        self._rows, self._row_axes = rows, row_axes
        self._uses = collections.Counter(buffer for part in ir.walk(program.body) for buffer in ir.buffers_of(part))
        self._outside = {*program.operands, *program.results}

    def over(
        self, body: Sequence[ir.Instruction], count: ir.Index, start: ir.Index | None = None
    ) -> tuple[ir.Instruction, ...]:
        """The body for the rows from `start` to before `count`. Nests in such a loop already stay as they are."""
        done: list[ir.Instruction] = []
        group: list[ir.Nest] = []
        after: list[ir.Instruction] = []  # What has no rows waits for the group, if it must, rather than ending it.
        for part in body:
            if isinstance(part, ir.Nest) and not self._row_axes.isdisjoint(part.axes):
                if _conflict([part], after):
                    done += [*self._loop(group, count, start or ir.Index()), *after]
                    group, after = [], []
                group.append(part)
                continue
            if isinstance(part, ir.Block):
                part = dataclasses.replace(part, body=self.over(part.body, count, start))
            (after if after or _conflict([part], group) else done).append(part)
        done += [*self._loop(group, count, start or ir.Index()), *after]
        return with_row_count(done, self._rows, count)

    def _loop(self, nests: Sequence[ir.Nest], count: ir.Index, start: ir.Index) -> list[ir.Instruction]:
        if not nests:
            return []
        row = ir.Axis(self._rows.size)
        uses = collections.Counter(access.buffer for nest in nests for access in nest.accesses)
        passing = {buffer for buffer in uses if uses[buffer] == self._uses[buffer]} - self._outside

        def first_row(_: ir.Load, access: ir.Load) -> ir.Load:
            if access.buffer not in passing:
                return access
            return ir.Load(access.buffer, tuple(ir.Index() if i.axis is row else i for i in access.indices))

        before: list[ir.Instruction] = []
        inside: list[ir.Instruction] = []
        for nest in nests:
            (own,) = self._row_axes.intersection(nest.axes)
            axes = tuple(axis for axis in nest.axes if axis is not own)
            store = ir.rewritten(nest.stores[0], {own: ir.Index.of(row)}, first_row)
            if store.combine and own not in ir.axes_in(nest.stores[0].target):
                clearing, adding = _summed_in_turn(axes, store)
                before.append(clearing)
                inside += adding
            else:
                inside.append(ir.Nest(axes, (store,)))
        self._row_axes.add(row)
        return [*before, ir.Repeat(row, count, tuple(inside), most=self._rows.size, start=start)]


def _summed_in_turn(axes: Sequence[ir.Axis], store: ir.Store) -> tuple[ir.Nest, list[ir.Nest]]:
    """For a sum over the rows: the nest that clears it, and those that add one row's term."""
    target, term = store.target, store.value
    kept = [axis for axis in axes if axis in ir.axes_in(target)]

    def over_kept(value: ir.Expression) -> ir.Nest:
        own = {axis: ir.Axis(axis.extent) for axis in kept}
        changed = ir.rewritten(ir.Store(target, value), {old: ir.Index.of(new) for old, new in own.items()})
        return ir.Nest(tuple(own.values()), (changed,))

    reducing = []
    if len(kept) < len(axes):
        term = ir.Load(ir.Buffer(tuple(axis.extent for axis in kept), target.dtype), tuple(map(ir.Index.of, kept)))
        reducing = [ir.Nest(tuple(axes), (ir.Store(term, store.value, "add"),))]
    if isinstance(term, ir.Apply) and term.operation == "mul" and term.dtype.kind == "f":
        added = ir.Apply("fma", (*term.arguments, target), target.dtype)
    else:
        added = ir.Apply("add", (target, term), target.dtype)
    return over_kept(ir.Number(target.dtype.type(0), target.dtype)), [*reducing, over_kept(added)]


def _conflict(one: Sequence[ir.Instruction], other: Sequence[ir.Instruction]) -> bool:
    """Whether their order matters."""
    if not one or not other:
        return False
    return not (ir.written_by(one).isdisjoint(ir.used_by(other)) and ir.written_by(other).isdisjoint(ir.used_by(one)))
