"""Lowers a graph, node by node. A value is stored if it is read twice, and otherwise becomes part of its reader."""

from __future__ import annotations

import collections
import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import numpy as np

from funcrnn.engine.graph.jaxprs import opened, operation_of, trace
from funcrnn.engine.graph.loop import split
from funcrnn.engine.graph.nodes import GraphNode, StepGraph, Var
from funcrnn.engine.graph.operations import EXACT
from funcrnn.engine.lower import coverage
from funcrnn.engine.lower.builder import Builder
from funcrnn.engine.lower.pieces import piece_by_piece
from funcrnn.engine.lower.rules import control
from funcrnn.engine.lower.tensor import Tensor, Value, apply, filled, flat, mapped
from funcrnn.engine.lower.types import NARROW_FLOATS, parts_of, taken_apart

_DEEPEST = 16  # Keeps Python's stack short, and a nest's registers few.


class GraphLowering(Builder):
    def __init__(self) -> None:
        super().__init__()
        self._rewritten: dict[Hashable, StepGraph] = {}

    def run(self, graph: StepGraph, arguments: Sequence[Value]) -> list[Value]:
        """The outputs of an opened graph in which no node has an obstacle."""
        uses = collections.Counter([*graph.outputs, *(var for node in graph.nodes for var in set(node.inputs))])
        values: dict[Var, Value] = {}

        def keep(variables: Sequence[Var], made: Sequence[Value]) -> None:
            for var, value in zip(variables, made, strict=True):
                if uses[var] and var not in values:
                    values[var] = [self.stored(t) if uses[var] > 1 or t.depth > _DEEPEST else t for t in value]

        def read(var: Var) -> Value:
            if var not in values:
                with jax.ensure_compile_time_eval():
                    in_jax = len(parts_of(var.dtype)) > 1 and isinstance(var.constant, jax.Array)
                    array = var.constant if in_jax else np.asarray(var.constant, var.dtype)
                    values[var] = [self.known(np.asarray(part)) for part in taken_apart(array)]
            return values[var]

        keep(graph.inputs, arguments)
        for node in graph.nodes:
            made = self._lower(node, [read(var) for var in node.inputs])
            keep(node.outputs, [_rounded(self, node, *pair) for pair in zip(node.outputs, made, strict=True)])
        return [read(var) for var in graph.outputs]

    def _lower(self, node: GraphNode, operands: list[Value]) -> Sequence[Value]:
        if node.name == "platform_index" or not any(var.aval.size for var in node.outputs):
            return [[filled(var.shape, 0, dtype) for dtype in parts_of(var.dtype)] for var in node.outputs]
        if node.name in control.RULES:
            return control.RULES[node.name](self, node, *operands)
        if rewrite := coverage.rewrite_of_pairs(node):
            return self._inline(rewrite, node, operands)
        count = len(parts_of(node.outputs[0].dtype))
        if count > 1:  # indices and conditions are read for each part
            operands = [value if len(value) > 1 else [self.stored(value[0])] * count for value in operands]
        parts = [self._on_one_part(node, [value[i] for value in operands]) for i in range(count)]
        return list(zip(*parts, strict=True))

    def _on_one_part(self, node: GraphNode, tensors: list[Tensor]) -> list[Tensor]:
        if node.name in coverage.REWRITES:
            return flat(self._inline(coverage.REWRITES[node.name], node, [[t] for t in tensors], parts=1))
        ready = {t: t if node.name in coverage.TAKE_PIECES else self.readable(t) for t in dict.fromkeys(tensors)}
        made = coverage.RULES[node.name](self, node, *(ready[tensor] for tensor in tensors))
        return [made] if isinstance(made, Tensor) else made

    def _inline(
        self, rewrite: Callable[..., Any], node: GraphNode, operands: Sequence[Value], parts: int = 0
    ) -> list[Value]:
        tensors = flat(operands)
        types = tuple(jax.ShapeDtypeStruct(tensor.shape, tensor.dtype) for tensor in tensors)
        key = rewrite, operation_of(node), types, tuple(map(len, operands)), node.outputs[0].dtype
        if key not in self._rewritten:

            def function(*arrays: jax.Array) -> list[jax.Array]:
                groups = split(arrays, *map(len, operands))[:-1]
                return jax.tree.leaves(rewrite(node, *(group if len(group) > 1 else group[0] for group in groups)))

            with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
                self._rewritten[key] = opened(trace(function, types))
        made = flat(self.run(self._rewritten[key], [[tensor] for tensor in tensors]))
        return list(split(made, *(parts or len(parts_of(var.dtype)) for var in node.outputs))[:-1])


def _rounded(b: Builder, node: GraphNode, var: Var, value: Value) -> Value:
    """A 16-bit result is computed in float32, and then rounded."""
    exact = node.name in EXACT and node.name != "convert_element_type"
    if var.dtype not in NARROW_FLOATS or exact:
        return value
    rounding = functools.partial(mapped, functools.partial(apply, f"round_{var.dtype.name}"), value[0].dtype)
    return [piece_by_piece(b, rounding, value)]
