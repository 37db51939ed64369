"""Lowers a loop to a row program, and decides what JAX does before and after it."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from funcrnn.engine import program as ir
from funcrnn.engine.all_steps import SumPlan, term_inputs, too_wide_to_stack
from funcrnn.engine.columns import Unfit, limit
from funcrnn.engine.graph import Node, Var
from funcrnn.engine.hoisted import movable_products
from funcrnn.engine.loop import Loop
from funcrnn.engine.rearranging import one_row
from funcrnn.engine.rows import Rows, Source, dot_axes, grouped

_MOST_VALUES = 4096


class ProgramTotal(NamedTuple):
    """How to get a term's total from `parts` consecutive sums of the program."""

    parts: int
    assemble: Callable[[Sequence[jax.Array]], jax.Array]


class Lowering:
    """A loop as a row program. Raises `Unfit` if its recurrence cannot be one.

    Args:
        recurrence_only: leave every other product, and sums over rows, to JAX.
        skip: make use of `loop.active`.

    Attributes:
        streams, contexts, vectors, matrices: where the program's operands come from.
        exported: the values that the program writes for each step, with their time axes.
        accumulated: the terms that it totals for each row, in states of their own after the carry's.
        totals: the terms that it totals over rows too.
        needs_every_row: whether JAX computes on values that hold rows, and so may carry a skipped row's into others.
        touches_only_active_rows: whether nothing, in the program or around it, computes on a skipped row.
    """

    def __init__(self, loop: Loop, *, recurrence_only: bool, skip: bool) -> None:
        self.loop, self.graph = loop, (graph := loop.body.opened())
        _, carry, xs = loop.split_operands(graph.inputs)
        next_carry, self.ys, sums = loop.split_results(graph.outputs)
        active = xs[loop.active] if skip and loop.active is not None else None
        outside = movable_products(graph, loop) if recurrence_only else ()
        self.rows = rows = Rows(
            graph, carry, xs, loop.rows, outside=outside, always_true=active, join=not recurrence_only
        )
        for var in (*carry, *next_carry):
            if var in rows.late:
                raise Unfit(rows.late[var])
        self.dtype = np.dtype("float64" if any(var.dtype == jnp.float64 for var in rows.of) else "float32")
        next_states = [self._next_state(var) for var in next_carry]

        def is_term(var: Var) -> bool:
            # With no sums in the program, a bias gradient is totalled for each row in a state, and over rows
            # afterwards.
            return var in rows.of or (self._reduces_rows(var) and not recurrence_only)

        self.sums = SumPlan(graph, sums, rows.varying, is_term)
        self.accumulated = [term for term in self.sums.terms if term in rows.of]
        next_states += [self._accumulate(term, loop.carries + i) for i, term in enumerate(self.accumulated)]
        self.totals: dict[Var, ProgramTotal] = {}
        program_sums = [] if recurrence_only else self._lower_totals()

        left = [term for term in self.sums.terms if term not in rows.of and term not in self.totals]
        self.exported = self._exports([var for term in left for var in term_inputs(graph, term)])
        outputs = [self._output(var, axis) for var, axis in self.exported.items()]
        self.program = self._assemble(next_states, outputs, program_sums, active)
        from_rows = graph.downstream(rows.of) - set(xs)
        self.needs_every_row = any(var in rows.late for var in (*self.ys, *left)) or any(
            source.var in from_rows for source in self.streams
        )
        in_program = (
            all(source.var in xs for source in self.streams) and all(y in rows.of for y in self.ys) and not left
        )
        self.touches_only_active_rows = active is not None and in_program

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

    def _reduces_rows(self, var: Var) -> bool:
        node = self.graph.producer.get(var)
        return (
            node is not None
            and node.name in ("reduce_sum", "dot_general")
            and any(v in self.rows.of for v in node.inputs)
        )

    def _lower_totals(self) -> list[ir.Sum]:
        sums: list[ir.Sum] = []
        for term in self.sums.terms:
            if term not in self.rows.of and self._reduces_rows(term):
                node = self.graph.producer[term]
                try:
                    own, assemble = self._column_sum(node) if node.name == "reduce_sum" else self._outer_sums(node)
                except Unfit:
                    continue
                sums += own
                self.totals[term] = ProgramTotal(len(own), assemble)
        return sums

    def _column_sum(self, node: Node) -> tuple[list[ir.Sum], Callable[..., jax.Array]]:
        row, axes = self.rows.of[node.inputs[0]], tuple(node.params["axes"])
        if row.axis is not None and row.axis not in axes:
            raise Unfit("keeps the rows")
        sums = [ir.Sum(None, self.rows.columns.contiguous(row.columns))]
        return sums, lambda totals: totals[0].reshape(row.columns.shape).sum(axes)

    def _outer_sums(self, node: Node) -> tuple[list[ir.Sum], Callable[..., jax.Array]]:
        rows, axes = self.rows, [dot_axes(node, 0), dot_axes(node, 1)]
        side = 0 if node.inputs[0] in rows.of else 1
        axis = rows.of[node.inputs[side]].axis
        if axis is not None and axis not in axes[side].summed:
            raise Unfit("keeps the rows")
        left, right = (
            grouped(
                rows.read(var, None if axis is None else own.summed[axes[side].summed.index(axis)]).columns,
                *(own.batch, own.summed, own.free),
            )
            for var, own in zip(node.inputs, axes, strict=True)
        )
        blocks = left.shape[:2]
        limit(math.prod(blocks))
        span = rows.columns.contiguous
        sums = [ir.Sum(span(left[place]), span(right[place])) for place in np.ndindex(*blocks)]
        return sums, lambda totals: jnp.stack(totals).reshape(*blocks, -1).sum(1).reshape(node.outputs[0].shape)

    def _exports(self, for_sums: Sequence[Var]) -> dict[Var, int]:
        rows = self.rows
        exported = {
            var: axis if rows.of[var].axis == rows.first_axis else 0
            for var, axis in zip(self.ys, self.loop.y_axes, strict=True)
            if var in rows.of
        }
        # A transposed operand of a late product is written as it was before the transpose, which others may need too.
        transposed = {node.outputs[0] for node in self.graph.nodes if node.name == "transpose"}
        inside = {var for var in rows.of if var in rows.carried and var not in transposed} | set(exported)
        wanted = [*self.ys, *for_sums]
        for var in (*wanted, *(var for node in self.graph.upstream(wanted, inside) for var in node.inputs)):
            if var in inside:
                exported.setdefault(var, 0)
        streamed = [source.var for source in rows.sources]
        if too_wide_to_stack(self.graph, self.loop, (*wanted, *streamed), inside):
            raise Unfit("the step makes an array as large as its weights anew at every step")
        return exported

    def _output(self, var: Var, time_axis: int) -> tuple[ir.Stream, ir.Span]:
        span = self._span(var)
        return ir.Stream(span.width, np.dtype(var.dtype), time_axis == 0), span

    def _assemble(
        self,
        next_states: list[ir.Span],
        outputs: list[tuple[ir.Stream, ir.Span]],
        sums: list[ir.Sum],
        active: Var | None,
    ) -> ir.Program:
        """Keeps what the results need, and numbers the values and the operands afresh."""
        rows = self.rows
        roots = [
            *next_states,
            *(span for _, span in outputs),
            *(s for total in sums for s in (total.left, total.right) if s),
        ]
        live = ir.needed_by(roots, rows.columns.values)
        if len(live) > _MOST_VALUES:
            raise Unfit(f"the step needs more than {_MOST_VALUES} operations")
        number = {old: new for new, old in enumerate(sorted(live))}

        def moved(span: ir.Span) -> ir.Span:
            return span._replace(value=number[span.value])

        operands: dict[type, dict[int, int]] = {ir.Input: {}, ir.Context: {}, ir.Vector: {}, ir.Product: {}}
        values = tuple(_renumbered(rows.columns.values[index], moved, operands) for index in number)
        self.streams, self.contexts, self.vectors = (
            [rows.sources[index] for index in operands[kind]] for kind in (ir.Input, ir.Context, ir.Vector)
        )
        self.matrices = [rows.matrices[index] for index in operands[ir.Product]]
        if active is not None:
            self.streams.append(Source(active, active.shape, rows.first_axis))
        return ir.Program(
            dtype=self.dtype,
            values=values,
            streams=tuple(map(self._stream, self.streams)),
            next_states=tuple(map(moved, next_states)),
            outputs=tuple((stream, moved(span)) for stream, span in outputs),
            sums=tuple(ir.Sum(total.left and moved(total.left), moved(total.right)) for total in sums),
            reverse=self.loop.reverse,
            active=None if active is None else len(self.streams) - 1,
        )

    def _stream(self, source: Source) -> ir.Stream:
        time_axes = dict(zip(self.loop.split_operands(self.graph.inputs)[2], self.loop.x_axes, strict=True))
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
