"""Lowers a loop to a row program, and says where its operands come from and where its results go."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np

from funcrnn.engine.graph.loop import Loop
from funcrnn.engine.graph.nodes import GraphNode, Var
from funcrnn.engine.graph.split import LoopSplit, movable_products
from funcrnn.engine.graph.sums import SumPlan, term_inputs
from funcrnn.engine.program.unfit import Unfit
from funcrnn.engine.targets.cuda.rows import program as ir
from funcrnn.engine.targets.cuda.rows.analysis import RowAnalysis, RowSource
from funcrnn.engine.targets.cuda.rows.columns import one_row

_MOST_VALUES = 4096


class RowLowering:
    """A loop as a row program. Raises `Unfit` if its recurrence cannot be one.

    JAX is left every product that the recurrence does not wait for, and all sums over rows.

    Attributes:
        streams, contexts, vectors, matrices: where the program's operands come from.
        split: what JAX computes before the program and after it.
        exported: the values that the program writes for each step, with their time axes.
        accumulated: the terms that it totals for each row, in states of their own after the carry's.
    """

    def __init__(self, loop: Loop) -> None:
        self.loop = loop = loop.opened()
        graph, outside = loop.body, movable_products(loop)
        while ceded := self._analyse(outside).ceded:
            outside.update(graph.producer[var] for var in ceded)
        if self.split.remakes_weights:
            raise Unfit("the step makes an array as large as its weights anew at every step")

        rows, y_axes = self.rows, dict(zip(loop.ys, loop.y_axes, strict=True))
        self.exported = {v: y_axes.get(v, 0) if rows.of[v].axis == rows.first_axis else 0 for v in self.split.stacked}
        self.dtype = np.dtype("float64" if any(var.dtype == jnp.float64 for var in rows.of) else "float32")
        self.program = self._assemble()

    def _analyse(self, outside: set[GraphNode]) -> LoopSplit:
        loop = self.loop
        self.rows = rows = RowAnalysis(loop, outside=outside)
        for var in (*loop.carry, *loop.next_carry):
            if var in rows.late:
                raise Unfit(rows.late[var])
        # A bias gradient is totalled for each row in a state, and over rows afterwards.
        self.sums = SumPlan(loop, lambda var: var in rows.of)
        self.accumulated = [term for term in self.sums.terms if term in rows.of]
        left = [term for term in self.sums.terms if term not in rows.of]
        inner = [*loop.next_carry, *(y for y in loop.ys if y in rows.of), *self.accumulated]
        outer = [*loop.ys, *(var for term in left for var in term_inputs(loop.body, term))]
        self.split = LoopSplit(loop, rows.of, inner, outer, apart=bool(self.sums.meeting))
        return self.split

    def _next_state(self, var: Var) -> ir.Span:
        try:
            columns = self.rows.read(var, self.rows.first_axis).columns
            if var.dtype != jnp.bool_ and var.dtype.itemsize < self.dtype.itemsize:
                columns = self.rows.columns.map(f"round_{var.dtype.name}", columns)
            return self.rows.columns.span(columns)
        except Unfit as unfit:
            raise Unfit(f"the new state {unfit}") from None

    def _accumulate(self, term: Var, state: int) -> ir.Span:
        columns, added = self.rows.columns, self._span(term)
        total = columns.span(columns.emit(ir.Carried(state, added.width)))
        return columns.span(columns.emit(ir.Map("add", (total, added), added.width)))

    def _span(self, var: Var) -> ir.Span:
        try:
            return self.rows.columns.span(self.rows.of[var].columns)
        except Unfit as unfit:
            raise Unfit(f"a result {unfit}") from None

    def _output(self, var: Var, time_axis: int) -> tuple[ir.Stream, ir.Span]:
        span = self._span(var)
        return ir.Stream(span.width, np.dtype(var.dtype), time_axis == 0), span

    def _assemble(self) -> ir.Program:
        """Keeps what the results need, and numbers the values and the operands afresh."""
        rows, loop = self.rows, self.loop
        next_states = [self._next_state(var) for var in loop.next_carry]
        next_states += [self._accumulate(term, loop.carries + i) for i, term in enumerate(self.accumulated)]
        outputs = [self._output(var, axis) for var, axis in self.exported.items()]
        live = ir.needed_by([*next_states, *(span for _, span in outputs)], rows.columns.values)
        if len(live) > _MOST_VALUES:
            raise Unfit(f"the step needs more than {_MOST_VALUES} operations")
        number = {old: new for new, old in enumerate(sorted(live))}

        def moved(span: ir.Span) -> ir.Span:
            return span._replace(value=number[span.value])

        operands: dict[type, dict[int, int]] = {ir.Input: {}, ir.Context: {}, ir.Vector: {}, ir.Product: {}}
        values = tuple(_renumbered(rows.columns.values[index], moved, operands) for index in number)
        sources, matrices = list(rows.sources), list(rows.matrices)
        self.streams, self.contexts, self.vectors = (
            [sources[index] for index in operands[kind]] for kind in (ir.Input, ir.Context, ir.Vector)
        )
        self.matrices = [matrices[index] for index in operands[ir.Product]]
        return ir.Program(
            dtype=self.dtype,
            values=values,
            streams=tuple(map(self._stream, self.streams)),
            next_states=tuple(map(moved, next_states)),
            outputs=tuple((stream, moved(span)) for stream, span in outputs),
            reverse=self.loop.reverse,
            active=None,
        )

    def _stream(self, source: RowSource) -> ir.Stream:
        time_axes = dict(zip(self.loop.xs, self.loop.x_axes, strict=True))
        dtype = np.dtype(source.var.dtype)
        width = math.prod(one_row(source.shape, source.axis))
        return ir.Stream(
            width, dtype if dtype.itemsize <= self.dtype.itemsize else self.dtype, not time_axes.get(source.var)
        )


def _renumbered(value: ir.Value, moved: Callable[[ir.Span], ir.Span], operands: dict[type, dict[int, int]]) -> ir.Value:
    used = operands.get(type(value), {})
    match value:
        case ir.Input() | ir.Context() | ir.Vector():
            return dataclasses.replace(value, index=used.setdefault(value.index, len(used)))
        case ir.Product():
            return dataclasses.replace(
                value, operand=moved(value.operand), matrix=used.setdefault(value.matrix, len(used))
            )
        case ir.Reduce():
            return dataclasses.replace(value, operand=moved(value.operand))
        case ir.Map():
            return dataclasses.replace(value, operands=tuple(map(moved, value.operands)))
        case ir.Concat():
            return dataclasses.replace(value, pieces=tuple(map(moved, value.pieces)))
        case _:
            return value
