"""Lowers a whole loop to a tensor program, and runs that between what XLA computes before it and after it."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np

from funcrnn.engine.graph.all_steps import AllSteps
from funcrnn.engine.graph.avals import typed_like, zeros
from funcrnn.engine.graph.loop import SNAPSHOT_INTERVAL, Loop, split
from funcrnn.engine.graph.nodes import Var
from funcrnn.engine.lower import narrow
from funcrnn.engine.lower.lowering import GraphLowering
from funcrnn.engine.lower.outside import OutsideProducts
from funcrnn.engine.lower.padding import Flags, RowMask
from funcrnn.engine.lower.placement import Placement
from funcrnn.engine.lower.rewrites.linalg import with_fixed_matrices_apart
from funcrnn.engine.lower.tensor import Value, flat, whole
from funcrnn.engine.lower.totals import RunningTotal, joined_total
from funcrnn.engine.lower.types import parts_of, put_together, taken_apart
from funcrnn.engine.program import tensors as ir
from funcrnn.engine.program.unfit import Unfit
from funcrnn.values import ceil_div

Backend = Callable[[Sequence[jax.Array], int, Sequence[int]], Sequence[jax.Array]]
"""From a program's operands, the steps, and the size that each result leaves open, to the results."""


class TensorLowering:
    """A loop with no maps as a tensor program. Raises `Unfit` if its recurrence cannot be one.

    Args:
        threads: the CPU's, whose product kernels can then be counted on. None is for a GPU.
        mask: where the rows are, if those that do not count at a step are to be skipped.
        is_repeatable: as in `TensorProgram`.

    Attributes:
        private: the operands and results that are residuals, and so can be laid out in any order.
    """

    def __init__(
        self, loop: Loop, threads: int | None = None, mask: RowMask | None = None, *, is_repeatable: bool = False
    ) -> None:
        self.loop = loop = with_fixed_matrices_apart(loop.opened())
        self._has_kernels, self._mask = threads is not None, mask
        self._placement = placement = Placement(loop, threads)
        self.split = placement.split
        self._b = GraphLowering(is_repeatable=is_repeatable)
        self._carry, self._replayed = split(loop.carry, loop.carries - loop.replayed)
        self._ys, self._snapshots = split(loop.ys, len(loop.ys) - loop.snapshots)
        self._y_axes, self._snapshot_axes = split(loop.y_axes, len(self._ys))
        axes = dict(zip((*loop.xs, *self._ys), (*loop.x_axes, *self._y_axes), strict=True))
        self._axes = {v: axes.get(v, loop.time_axis_for(v)) for v in (*self.split.streamed, *self.split.stacked)}
        self._operands: list[ir.Buffer] = []
        self._results: list[ir.Buffer] = []
        self._buffers: dict[Var, list[ir.Buffer]] = {}
        self._fixed: dict[Var, Value] = {}
        self._firsts: list[Value] = []
        rows = mask.rows if mask else 1
        self._step_flags, self._chunk_flags = (ir.Buffer((None, rows), ir.BOOL, "needed") for _ in range(2))
        self._assemble()
        self._narrow = narrow.compact_forms(loop.body, self._fixed) if self._has_kernels else []
        self.program = self._program()
        shown, residuals = split(loop.ys, len(loop.ys) - loop.residuals)
        # Snapshots are seldom touched, and XLA would have to transpose them wherever the two loops disagreed.
        private = {*residuals, *(loop.xs[i] for i in loop.stored)} - {*shown, *self._snapshots}
        self.private = {buffer for var in private for buffer in self._buffers.get(var, ())}

    @property
    def steps_at_once(self) -> int:
        """The most that one call should take. Snapshots are counted from the loop's first step."""
        return self.loop.steps if self.loop.snapshots or self.loop.replayed else self.split.steps_at_once

    def _program(self) -> ir.TensorProgram:
        in_fewer_bits = [buffer for form in self._narrow for buffer in form.compact if buffer]
        operands, padding = [*self._operands, *self._b.constants, *in_fewer_bits], None
        if self._mask:
            operands += [self._step_flags, self._chunk_flags] if self._replayed else [self._step_flags]
            state = self._firsts[self._mask.carry][0].buffer
            assert state is not None
            # An output is zero at a step that does not count. Any other value must be one that the step could give.
            repeats = self.loop.residuals > 0 or not set(self._ys).issuperset(self.split.stacked)
            padding = ir.Padding(self._step_flags, state, self._mask.axis_of_carry(self.loop), repeats)
        compact = {form.operand: form.compact for form in self._narrow}
        results, body = tuple(self._results), tuple(self._b.body)
        return ir.TensorProgram(tuple(operands), results, body, compact, padding, self._b.is_repeatable)

    def _skipping(self, flags: ir.Buffer, turn: ir.Index) -> contextlib.AbstractContextManager[None]:
        return self._b.block(functools.partial(ir.Padded, flags, turn)) if self._mask else contextlib.nullcontext()

    def _is_in_bits(self, stream: Var) -> bool:
        return self._has_kernels and narrow.is_passed_as_bits(stream)

    def _array(self, group: list[ir.Buffer], var: Var, name: str, time_axis: int | None = None) -> Value:
        if not parts_of(var.dtype):
            raise Unfit(f"generated code cannot hold {var.dtype.name}")
        shape = var.shape if time_axis is None else (*var.shape[:time_axis], None, *var.shape[time_axis:])
        dtypes = [narrow.BITS] if name in ("xs", "ys") and self._is_in_bits(var) else parts_of(var.dtype)
        buffers = [ir.Buffer(shape, dtype, name) for dtype in dtypes]
        self._buffers.setdefault(var, []).extend(buffers if time_axis is not None else ())
        group += buffers
        return list(map(whole, buffers))

    def _total(self, term: Var, dtype: np.dtype) -> RunningTotal:
        # A kernel adds up many steps' terms before it touches the total, so that needs no settling.
        additions = 1 if term in self._placement.on_kernels else self.loop.steps
        return RunningTotal(self._b, term.shape, dtype, additions, may_cancel=term in self._placement.sums.meeting)

    def _assemble(self) -> None:
        b, loop, cut, totalled = self._b, self.loop, self.split, self._placement.totalled
        fixed = [self._array(self._operands, var, "fixed") for var in cut.fixed]
        self._fixed = dict(zip(cut.fixed, fixed, strict=True))
        self._firsts = [self._array(self._operands, var, "first") for var in self._carry]
        state = [list(map(b.copy, first)) for first in self._firsts]
        starts = [self._array(self._operands, var, "snapshots", 0) for var in self._replayed]
        streams = [self._array(self._operands, var, "xs", self._axes[var]) for var in cut.streamed]
        outputs = [self._array(self._results, var, "ys", self._axes[var]) for var in cut.stacked]
        snapshots = [self._array(self._results, var, "snapshots", 0) for var in self._snapshots]
        self._totals = totals = [self._total(var, dtype) for var in totalled for dtype in parts_of(var.dtype)]
        following, following_replayed = split(loop.next_carry, len(state))

        def now(values: Sequence[Value], variables: Sequence[Var], time: ir.Index) -> list[Value]:
            return [[t.row(time, self._axes[var]) for t in value] for value, var in zip(values, variables, strict=True)]

        def inputs_at(time: ir.Index) -> list[Value]:
            pairs = zip(cut.streamed, now(streams, cut.streamed, time), strict=True)
            return [[narrow.from_bits(value[0])] if self._is_in_bits(var) else value for var, value in pairs]

        def step(time: ir.Index, given: Sequence[Var] = (), known: Sequence[Value] = ()) -> None:
            graph = loop.body.between(
                [*cut.fixed, *self._carry, *cut.streamed, *given], [*following, *cut.stacked, *totalled], effects=True
            )
            with self._skipping(self._step_flags, time):
                results = b.run(graph, [*fixed, *state, *inputs_at(time), *known], owned=flat(state))
                new, ys, terms = split(results, len(state), len(outputs))
                pairs = zip(cut.stacked, ys, strict=True)
                ys = [[narrow.to_bits(b, y[0])] if self._is_in_bits(var) else y for var, y in pairs]
                b.write_all(ys, now(outputs, cut.stacked, time))
                for total, term in zip(totals, flat(terms), strict=True):
                    total.add(term)
                b.assign(flat(state), flat(new))

        if starts:
            history = [
                [whole(ir.Buffer((SNAPSHOT_INTERVAL + 1, *t.shape[1:]), t.dtype)) for t in value] for value in starts
            ]
            advance = loop.body.between([*cut.fixed, *self._replayed, *cut.streamed], following_replayed)
            with self._chunks(reverse=True) as chunk:
                with self._skipping(self._chunk_flags, chunk):
                    b.write_all(_rows(starts, chunk), _rows(history, ir.Index()))
                    with self._steps_of(chunk, reverse=False) as (i, number):
                        inputs = inputs_at(_time(number, not loop.reverse))
                        replayed = b.run(advance, [*fixed, *_rows(history, i), *inputs])
                        b.write_all(replayed, _rows(history, i.plus(1)))
                with self._steps_of(chunk, reverse=True) as (i, number):
                    known = [*_rows(history, i), *_rows(history, i.plus(1))]
                    step(_time(number, not loop.reverse), [*self._replayed, *following_replayed], known)
        elif snapshots:
            with self._chunks(reverse=False) as chunk:
                # Under `vmap` a snapshot has a copy for each member, even of a state that they share.
                b.write_all(b.run(loop.body.between(self._carry, self._snapshots), state), _rows(snapshots, chunk))
                with self._steps_of(chunk, reverse=False) as (_, number):
                    step(_time(number, loop.reverse))
        elif any(total.settles for total in totals):
            with self._chunks(reverse=False) as chunk, self._steps_of(chunk, reverse=False) as (_, number):
                step(_time(number, loop.reverse))
        else:
            time = ir.Axis()
            with b.block(lambda body: ir.Repeat(time, ir.Index.of(ir.STEPS), body, loop.reverse)):
                step(ir.Index.of(time))
        b.write_all(state, [self._array(self._results, var, "last") for var in self._carry])
        for total in totals:
            for part in total.parts:
                self._results.append(ir.Buffer(part.shape, part.dtype, ir.SETTLED if total.settles else "total"))
                b.write(part, whole(self._results[-1]))

    @contextlib.contextmanager
    def _chunks(self, reverse: bool) -> Iterator[ir.Index]:
        chunk = ir.Axis()
        with self._b.block(lambda body: ir.Repeat(chunk, ir.Index.of(ir.STEPS), body, reverse, per=SNAPSHOT_INTERVAL)):
            yield ir.Index.of(chunk)
            for total in self._totals:
                total.settle()

    @contextlib.contextmanager
    def _steps_of(self, chunk: ir.Index, reverse: bool) -> Iterator[tuple[ir.Index, ir.Index]]:
        """Yields a step's number in its chunk, and among all steps, in the order in which the forward loop ran."""
        i, start = ir.Axis(), chunk.times(SNAPSHOT_INTERVAL)
        left = ir.Index.of(ir.STEPS).plus(start.times(-1))
        with self._b.block(lambda body: ir.Repeat(i, left, body, reverse, most=SNAPSHOT_INTERVAL)):
            yield ir.Index.of(i), start.plus(ir.Index.of(i))

    def run(self, backend: Backend, loop: Loop, *operands: Any) -> list[Any]:
        """Runs `self.loop`, or the same with fewer steps."""
        values = AllSteps(loop, operands, axis_for=loop.time_axis_for)
        cut, totalled = self.split, self._placement.totalled
        flags = Flags(loop, self._mask, operands) if self._mask else None
        products = OutsideProducts(loop, values, flags) if self._has_kernels else None
        late = loop.body.downstream(cut.stacked)
        if products:
            products.provide(var for var in cut.outside if var not in late)

        def stream(var: Var) -> jax.Array:
            array = values.stacked(var, self._axes[var])
            return jax.lax.bitcast_convert_type(array, narrow.BITS) if self._is_in_bits(var) else array

        arrays = [
            *map(values.once, cut.fixed),
            *loop.split_operands(operands)[1],
            *map(stream, cut.streamed),
        ]
        parts = [
            *(part for array in arrays for part in taken_apart(jax.numpy.asarray(array))),
            *self._b.constant_arrays(),
            *(values.once(var) for form in self._narrow for var in form.sources),
        ]
        if flags and self.program.padding:
            needed = flags.needed if self.program.padding.repeats else flags.active
            parts += [needed, flags.by_chunk(needed)] if self._replayed else [needed]
        chunks = ceil_div(loop.steps, SNAPSHOT_INTERVAL)
        lengths = [chunks if buffer.name == "snapshots" else loop.steps for buffer in self.program.results]
        results = iter(backend(parts, loop.steps, lengths))

        def take(var: Var) -> jax.Array:
            return put_together([next(results) for _ in parts_of(var.dtype)], var.dtype)

        for var in cut.stacked:
            array = jax.lax.bitcast_convert_type(next(results), var.dtype) if self._is_in_bits(var) else take(var)
            values.provide(var, array, self._axes[var])
        if products:
            products.provide(var for var in cut.outside if var in late)
        pairs = zip(self._snapshots, self._snapshot_axes, strict=True)
        snapshots = [jax.numpy.moveaxis(typed_like(take(var), var.aval), 0, axis) for var, axis in pairs]
        carry = [
            *(typed_like(take(var), var.aval) for var in self._carry),
            *(zeros(var.aval) for var in self._replayed),
        ]
        parts = iter([joined_total([next(results) for _ in total.parts]) for total in self._totals])
        with jax.enable_x64(True):
            totals = {
                t: jax.lax.complex(next(parts), next(parts)) if t.dtype.kind == "c" else next(parts) for t in totalled
            }
        if products:
            totals |= products.totals(term for term in self._placement.sums.terms if term not in totals)
        ys = list(map(values.stacked, self._ys, self._y_axes))
        return [*carry, *ys, *snapshots, *values.sums(self._placement.sums, totals)]


def _rows(values: Sequence[Value], index: ir.Index) -> list[Value]:
    return [[tensor.row(index) for tensor in value] for value in values]


def _time(number: ir.Index, reverse: bool) -> ir.Index:
    return ir.Index.of(ir.STEPS).plus(number.times(-1)).plus(-1) if reverse else number
