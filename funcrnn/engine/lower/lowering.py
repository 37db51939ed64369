"""Lowers a graph, node by node. A value is stored if it is read twice, and otherwise becomes part of its reader."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import jax
import numpy as np

from funcrnn.engine.graph.jaxprs import opened, operation_of, trace
from funcrnn.engine.graph.loop import merge, pick, split
from funcrnn.engine.graph.nodes import GraphNode, StepGraph, Var
from funcrnn.engine.graph.operations import EXACT
from funcrnn.engine.lower import coverage
from funcrnn.engine.lower.builder import Builder, GraphBuilder
from funcrnn.engine.lower.edits import always_overwrites, journal_of
from funcrnn.engine.lower.live import LiveValues
from funcrnn.engine.lower.pieces import (
    combined,
    is_bordered,
    is_cheaper_made_again,
    is_few_numbers,
    made_again,
    piece_by_piece,
    stored_apart,
    stored_in_pieces,
)
from funcrnn.engine.lower.reasons import at_line
from funcrnn.engine.lower.rules import indexing
from funcrnn.engine.lower.tensor import Tensor, Value, apply, edited, filled, flat, grouped_like, mapped, whole
from funcrnn.engine.lower.types import NARROW_FLOATS, parts_of, taken_apart
from funcrnn.engine.program import tensors as ir
from funcrnn.engine.program.unfit import Unfit

_DEEPEST = 16  # Keeps Python's stack short, and a nest's registers few.
_MOST_EDITS = 256  # Each read of a table writes its edits out again, so past this a copy keeps the code short.
_COMBINING = {"reduce_sum": "add", "reduce_max": "max", "reduce_min": "min"}


class GraphLowering(GraphBuilder):
    def __init__(self, *, is_repeatable: bool = False) -> None:
        super().__init__(is_repeatable=is_repeatable)
        self._rewritten: dict[Hashable, StepGraph] = {}
        self._unused: set[Var] = set()

    def run(self, graph: StepGraph, arguments: Sequence[Value], owned: Iterable[Tensor] = ()) -> list[Value]:
        """The outputs of an opened graph in which no node has an obstacle. It may overwrite the `owned` arguments."""
        outputs = self.run_with_edits(graph, arguments, owned)
        return [[self.copy(tensor) if tensor.edits else tensor for tensor in value] for value in outputs]

    def run_with_edits(self, graph: StepGraph, arguments: Sequence[Value], owned: Iterable[Tensor] = ()) -> list[Value]:
        borrowed = {buffer for tensor in flat(arguments) for buffer in tensor.reads} - {t.buffer for t in owned}
        live = LiveValues(self, graph, borrowed)
        for node in graph.nodes:
            if node.name == "transpose" and live.uses[node.inputs[0]] == 1:
                self.wanted_orders[node.inputs[0]] = node.params["permutation"]
        self._keep(live, graph, graph.inputs, arguments)
        for node in graph.nodes:
            self._add_constants(live, node.inputs)
            self._keep(live, graph, node.outputs, self._results_of(node, live))
        self._add_constants(live, graph.outputs)
        live.commit(graph.outputs)
        return [live[var] for var in graph.outputs]

    def _keep(self, live: LiveValues, graph: StepGraph, variables: Sequence[Var], values: Sequence[Value]) -> None:
        for var, value in zip(variables, values, strict=True):
            if live.uses[var] and var not in live:
                is_shared = live.uses[var] > 1
                live[var] = [self._stored(t, var, graph) if is_shared or t.depth > _DEEPEST else t for t in value]

    def _stored(self, tensor: Tensor, var: Var, graph: StepGraph) -> Tensor:
        """A stencil reads shifted slices of a padded grid, which therefore need never be put together."""
        if is_bordered(tensor) and var not in graph.outputs and _are_shifts(graph.readers[var]):
            return stored_in_pieces(self, tensor)
        return made_again(tensor) if is_cheaper_made_again(tensor) else stored_apart(self, tensor)

    def _add_constants(self, live: LiveValues, variables: Sequence[Var]) -> None:
        for var in (var for var in variables if var not in live):
            with jax.ensure_compile_time_eval():
                in_jax = len(parts_of(var.dtype)) > 1 and isinstance(var.constant, jax.Array)
                array = var.constant if in_jax else np.asarray(var.constant, var.dtype)
                live[var] = [self.known(np.asarray(part)) for part in taken_apart(array)]

    def _results_of(self, node: GraphNode, live: LiveValues) -> list[Value]:
        """A node is free to write to the tables that it is given. Those that are still needed are then restored."""
        if node.name not in coverage.TAKE_EDITS:
            live.commit(node.inputs)
            for tensor in dict.fromkeys(flat(live[var] for var in node.inputs)):
                if len(ir.nests_of(tensor.edits)) > _MOST_EDITS:
                    live.replace(tensor, self.copy(tensor))
        operands = [live[var] for var in node.inputs]
        self._unused = {var for var in node.outputs if not live.uses[var]}
        with self.captured() as work:
            made = self._lower(node, operands)
        live.drop_inputs_of(node)

        results, tables = flat(made), dict.fromkeys(filter(None, map(self.table_of, flat(operands))))
        for table in tables:
            if table in ir.written_by(work) and not live.release(table):
                work, results = self._restoring(table, work, results)
        self.body.extend(work)
        return [_rounded(self, node, *pair) for pair in zip(node.outputs, grouped_like(made, results), strict=True)]

    def _restoring(
        self, table: ir.Buffer, work: list[ir.Instruction], results: list[Tensor]
    ) -> tuple[list[ir.Instruction], list[Tensor]]:
        """Work that has the same results, and leaves the table as it found it."""
        heir = next((tensor for tensor in results if tensor.buffer is table), None)
        with self.captured() as ending:
            results = [self.copy(t) if table in t.reads and t is not heir else t for t in results]
            self.repeat(heir.edits if heir else ())
        work = [*work, *ending]

        if always_overwrites(work, table):
            with self.captured() as copying:
                new = self.copy(whole(table))
            work = [*copying, *ir.renamed(work, {table: new.buffer})]  # pyright: ignore[reportArgumentType]
        else:
            journal = journal_of(work, table)
            work, new = [*journal.recorded, *journal.undo], edited(table, journal.redo)
        return work, [new if tensor is heir else tensor for tensor in results]

    def _lower(self, node: GraphNode, operands: list[Value]) -> Sequence[Value]:
        if node.name == "platform_index" or not (node.effects or any(var.aval.size for var in node.outputs)):
            return [[filled(var.shape, 0, dtype) for dtype in parts_of(var.dtype)] for var in node.outputs]
        if node.name in coverage.WHOLE_RULES:
            return coverage.WHOLE_RULES[node.name](self, node, *operands)
        if rewrite := coverage.rewrite_for_types(node):
            return self._inline(rewrite, node, operands)
        if node.name not in coverage.TAKE_EDITS:
            operands = self._without_edits(operands)
        count = len(parts_of(node.outputs[0].dtype))
        if count > 1:  # indices and conditions are read for each part
            operands = [value if len(value) > 1 else [self.stored(value[0])] * count for value in operands]
        parts = [self._on_one_part(node, [value[i] for value in operands]) for i in range(count)]
        return list(zip(*parts, strict=True))

    def _without_edits(self, operands: list[Value]) -> list[Value]:
        distinct = list(dict.fromkeys(flat(operands)))
        taken = self.taken(distinct, [i for i, tensor in enumerate(distinct) if tensor.edits])
        return [[taken[distinct.index(tensor)] for tensor in value] for value in operands]

    def _on_one_part(self, node: GraphNode, tensors: list[Tensor]) -> list[Tensor]:
        if node.name in coverage.REWRITES:
            return flat(self._inline(coverage.REWRITES[node.name], node, [[t] for t in tensors], parts=1))
        if node.name in _COMBINING and is_few_numbers(tensors[0]) and node.outputs[0].aval.size == 1:
            return [combined(self, _COMBINING[node.name], tensors[0], node.outputs[0].shape)]
        takes_pieces = node.name in coverage.TAKE_PIECES
        ready = {t: self.copy(t) if t.pieces and not takes_pieces else t for t in dict.fromkeys(tensors)}
        made = coverage.RULES[node.name](self, node, *(ready[tensor] for tensor in tensors))
        return [made] if isinstance(made, Tensor) else made

    def _inline(
        self, rewrite: Callable[..., Any], node: GraphNode, operands: Sequence[Value], parts: int = 0
    ) -> list[Value]:
        """Lowers a function that is written in JAX, which gives so many `parts` of each output, or else all."""
        graph, counts = self._graph_of(rewrite, node, operands), [parts or len(parts_of(v.dtype)) for v in node.outputs]
        used = [var not in self._unused for var, count in zip(node.outputs, counts, strict=True) for _ in range(count)]
        graph_of_used = graph.between(graph.inputs, pick(graph.outputs, used))
        made = flat(self.run(graph_of_used, [[tensor] for tensor in flat(operands)]))
        blanks = [filled(var.shape, 0, parts_of(var.dtype)[0]) for var in graph.outputs]
        return [*split(merge(used, made, blanks), *counts)[:-1]]

    def _graph_of(self, rewrite: Callable[..., Any], node: GraphNode, operands: Sequence[Value]) -> StepGraph:
        """The rewrite is given a list for an operand that has two parts."""
        types = tuple(jax.ShapeDtypeStruct(tensor.shape, tensor.dtype) for tensor in flat(operands))
        key = rewrite, operation_of(node), types, tuple(var.dtype for var in (*node.inputs, *node.outputs))

        def function(*arrays: jax.Array) -> list[jax.Array]:
            groups = split(arrays, *map(len, operands))[:-1]
            results = rewrite(node, *(group if len(group) > 1 else group[0] for group in groups))
            return [part for result in jax.tree.leaves(results) for part in taken_apart(result)]

        if key not in self._rewritten:
            with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"), node.as_traced():
                graph = opened(trace(function, types))
            if found := next(filter(None, map(coverage.obstacle, graph.nodes)), None):
                raise Unfit(at_line(node, f"`{node.name}` needs `{found.node.name}`, which {found.problem}"))
            self._rewritten[key] = graph
        return self._rewritten[key]


def _are_shifts(nodes: Iterable[GraphNode]) -> bool:
    """`jnp.pad` makes most kinds of border by joining slices to an array, one side after the other."""
    slices = (node for node in nodes if node.name != "concatenate")
    return all(node.name == "slice" and set(node.params["strides"] or ()) <= {1} for node in slices)


def _rounded(b: Builder, node: GraphNode, var: Var, value: Value) -> Value:
    """A 16-bit result is computed in float32, and then rounded."""
    exact = node.name in EXACT and node.name != "convert_element_type"
    rounds_itself = node.name in coverage.WHOLE_RULES or node.name in indexing.RULES
    if var.dtype not in NARROW_FLOATS or exact or rounds_itself:
        return value
    rounding = functools.partial(mapped, functools.partial(apply, f"round_{var.dtype.name}"), value[0].dtype)
    return [piece_by_piece(b, rounding, value)]
