"""Lets rows end early, so that no time is spent on padding.

The rows are sorted by length, which puts those that end together in one tile. There are then two ways to stop:

- A small tile lives in registers. It runs a step for all of its rows if any needs it, and otherwise for none.
- A large group, whose products run on the kernels, keeps a count of the rows that are left. They are the first few. The
  kernels are given that count, and all other work is done in a loop over so many rows.

For the lengths 3, 1, 4, 2 in one group, the order is 2, 0, 3, 1, and the four steps take 4, 3, 2 and 1 rows.
"""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Iterator, Sequence

from funcrnn.engine.passes import row_loops
from funcrnn.engine.passes.plan import Cut, RowOrder, Tiling
from funcrnn.engine.passes.rows import Direction
from funcrnn.engine.program import tensors as ir


def padded_rows(
    program: ir.TensorProgram, directions: Sequence[Direction]
) -> tuple[ir.TensorProgram, Direction | None]:
    """The direction of the rows that may end early, if there are several; and the program, stripped if none can."""
    if program.padding is None or program.padding.dimension is None:
        return program, None
    state, dimension = program.padding.state, program.padding.dimension
    accesses = (access for nest in ir.nests_of(program.body) for access in nest.accesses)
    axes = {access.indices[dimension].axis for access in accesses if access.buffer is state}
    rows = next(
        (direction for direction in directions if direction.apart and not axes.isdisjoint(direction.axes)), None
    )
    skipped = (part for part in ir.walk(program.body) if isinstance(part, ir.Padded))
    if rows and all(_leaves_only_rows(part, program, rows) for part in skipped):
        return program, rows
    return dataclasses.replace(program, body=ir.without_padded(program.body), padding=None), None


def _leaves_only_rows(padded: ir.Padded, program: ir.TensorProgram, rows: Direction) -> bool:
    """An output, a state or a total that lacks these rows is made whole by every task, so none may leave it out."""
    if any(rows.axes.isdisjoint(ir.axes_in(nest.stores[0].target)) for nest in _outputs(padded, program)):
        return False
    inside, everywhere = (
        collections.Counter(buffer for part in ir.walk(body) for buffer in ir.buffers_of(part))
        for body in (padded.body, program.body)
    )
    lasting = (buffer for buffer in ir.written_by(padded.body) if inside[buffer] < everywhere[buffer])
    return all(buffer in rows.dimensions or buffer in rows.summed for buffer in lasting)


def _outputs(padded: ir.Padded, program: ir.TensorProgram) -> list[ir.Nest]:
    return [nest for nest in ir.nests_of(padded.body) if nest.stores[0].target.buffer in program.results]


def ending_early(tiling: Tiling) -> Tiling:
    """Replaces the `Padded` instructions, and gives each call of a kernel its number of rows."""
    rows, body = tiling.rows, tiling.program.body
    is_padded = any(isinstance(part, ir.Padded) for part in ir.walk(body))
    if rows and not rows.overlaps and rows.size > 1:
        if not is_padded and rows.extent % rows.size == 0:
            return tiling.with_body(row_loops.with_row_count(body, rows, ir.Index(rows.size)))
        tiling = _RowCounts(tiling, rows).tiling()
    elif is_padded:
        tiling = _WholeTiles(tiling).tiling()
    return _sorted(tiling, rows) if is_padded and rows and _can_sort(tiling, rows) else tiling


class _Rewriter:
    """Replaces each `Padded` by `_padded(...)`."""

    def __init__(self, tiling: Tiling) -> None:
        self._tiling, self._row_axes = tiling, set(tiling.row_axes)

    def _padded(self, padded: ir.Padded, steps: ir.Repeat) -> list[ir.Instruction]:
        raise NotImplementedError

    def _body(self, body: Sequence[ir.Instruction], steps: ir.Repeat | None = None) -> Iterator[ir.Instruction]:
        for part in body:
            if isinstance(part, ir.Padded):
                assert steps is not None
                yield from self._padded(dataclasses.replace(part, body=tuple(self._body(part.body, steps))), steps)
            elif isinstance(part, ir.Block):
                inner = part if isinstance(part, ir.Repeat) and part.follows_steps else steps
                yield dataclasses.replace(part, body=tuple(self._body(part.body, inner)))
            else:
                yield part

    def _flag(self, padded: ir.Padded) -> tuple[tuple[ir.Axis, ...], ir.Load]:
        """Whether a row of the tile is needed, and the axis for that row if the tile has several."""
        rows = self._tiling.rows
        axes = (ir.Axis(rows.size),) if rows and rows.size > 1 else ()
        self._row_axes.update(axes)
        row = ir.Index(0, tuple((axis, 1) for axis in ((rows.first, *axes) if rows else ())))
        return axes, ir.Load(padded.flags, (padded.turn, row))

    def _fillers(self, padded: ir.Padded, steps: ir.Repeat) -> tuple[ir.Nest, ...]:
        """What a row that is left out of a step writes to the outputs."""
        program, fillers = self._tiling.program, []
        step_before = {steps.counter: ir.Index.of(steps.counter).plus(1 if steps.reverse else -1)}
        for nest in _outputs(padded, program):
            target = nest.stores[0].target
            value: ir.Expression = ir.Number(target.dtype.type(0), target.dtype)
            if program.padding and program.padding.repeats:
                value = ir.rewritten(ir.Store(target, value), step_before).target
            own = {axis: ir.Axis(axis.extent) for axis in nest.axes}
            self._row_axes.update(new for old, new in own.items() if old in self._row_axes)
            store = ir.rewritten(ir.Store(target, value), {old: ir.Index.of(new) for old, new in own.items()})
            fillers.append(ir.Nest(tuple(own.values()), (store,)))
        return tuple(fillers)


class _WholeTiles(_Rewriter):
    def tiling(self) -> Tiling:
        tiling = self._tiling.with_body(tuple(self._body(self._tiling.program.body)))
        return dataclasses.replace(tiling, row_axes=frozenset(self._row_axes))

    def _padded(self, padded: ir.Padded, steps: ir.Repeat) -> list[ir.Instruction]:
        (axes, flag), (any_row, no_row) = self._flag(padded), (ir.Buffer((), ir.BOOL) for _ in range(2))
        done: list[ir.Instruction] = [ir.Nest(axes, (ir.Store(ir.Load(any_row, ()), flag, "or" if axes else None),))]
        done.append(ir.Branch(any_row, padded.body))
        if fillers := self._fillers(padded, steps):
            done.append(
                ir.Nest((), (ir.Store(ir.Load(no_row, ()), ir.Apply("not", (ir.Load(any_row, ()),), ir.BOOL)),))
            )
            done.append(ir.Branch(no_row, fillers))
        return done


class _RowCounts(_Rewriter):
    def __init__(self, tiling: Tiling, rows: Cut) -> None:
        super().__init__(tiling)
        self._rows, self._present = rows, ir.Load(ir.Buffer((), ir.INT32), ())
        self._loops = row_loops.RowLoops(tiling.program, rows, self._row_axes)

    def tiling(self) -> Tiling:
        rows, present = self._rows, self._present
        left = ir.Position(ir.Index(rows.extent, ((rows.number, -rows.size),)))
        counting = ir.Nest((), (ir.Store(present, ir.Apply("min", (left, ir.Number(rows.size, ir.INT32)), ir.INT32)),))
        body = self._loops.over(tuple(self._body(self._tiling.program.body)), ir.Index.of(present))
        return dataclasses.replace(self._tiling.with_body((counting, *body)), row_axes=frozenset(self._row_axes))

    def _padded(self, padded: ir.Padded, steps: ir.Repeat) -> list[ir.Instruction]:
        (axes, flag), left = self._flag(padded), ir.Load(ir.Buffer((), ir.INT32), ())
        this_row = ir.Position(ir.Index.of(axes[0]).plus(1))
        clearing = ir.Nest((), (ir.Store(left, ir.Number(0, ir.INT32)),))
        counting = ir.Nest(axes, (ir.Store(left, ir.Apply("select", (flag, left, this_row), ir.INT32)),))
        present = ir.Index.of(self._present)
        return [
            clearing,
            *self._loops.over([counting], present),
            *self._loops.over(padded.body, ir.Index.of(left)),
            *self._loops.over(self._fillers(padded, steps), present, start=ir.Index.of(left)),
        ]


def _can_sort(tiling: Tiling, rows: Cut) -> bool:
    """Not if rows lie side by side in the arrays of the call: each would have to be fetched by itself."""
    outside = {*tiling.program.operands, *tiling.program.results}
    for nest in ir.nests_of(tiling.program.body):
        for access in (access for access in nest.accesses if access.buffer in outside):
            inner = tiling.innermost.get(access.buffer)
            is_wide = access.buffer.size > rows.extent
            if inner is not None and is_wide and rows.first in dict(access.indices[inner].terms):
                return False
    return rows.size < rows.extent or not rows.overlaps


def _sorted(tiling: Tiling, rows: Cut) -> Tiling:
    """Tiles take the rows from the longest on. Groups, which should end together, are dealt them in turn."""
    ranks, count = list(range(rows.extent)), rows.number.extent or 1
    if not rows.overlaps:

        def when_dealt(place: int) -> tuple[int, int]:
            group, round_ = divmod(place, rows.size)
            return round_, count - group if round_ % 2 else group  # back and forth, so that no group is always first

        for rank, place in enumerate(sorted(range(rows.extent), key=when_dealt)):
            ranks[place] = rank
    order = RowOrder(ir.Buffer((rows.extent,), ir.INT32, "order"), tuple(ranks))
    program = dataclasses.replace(tiling.program, operands=(*tiling.program.operands, order.operand))
    return dataclasses.replace(tiling, program=program, order=order)


def in_order(nest: ir.Nest, counters: Sequence[ir.Axis], tiling: Tiling) -> ir.Nest:
    """The nest, inside loops with these counters, with each row of the call's arrays looked up in the order."""
    rows, order = tiling.rows, tiling.order
    assert rows and order
    if not any(rows.first in _axes_in(store) for store in nest.stores):
        return nest
    own = ir.Index(0, tuple((axis, 1) for axis in (*nest.axes, *counters) if axis in tiling.row_axes))
    row = ir.Index.of(ir.Load(order.operand, (own.plus(ir.Index.of(rows.first)),)))
    return ir.Nest(
        nest.axes, tuple(ir.rewritten(store, {rows.first: row.plus(own.times(-1))}) for store in nest.stores)
    )


def _axes_in(store: ir.Store) -> set[ir.Axis]:
    places = [part.index for part in store.parts if isinstance(part, ir.Position)]
    places += [index for access in (*store.loads, store.target) for index in access.indices]
    return {term for place in places for term, _ in place.terms if isinstance(term, ir.Axis)}
