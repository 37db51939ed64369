"""Lowers a step whose weights are known to a `StreamProgram`. What depends on the weights alone is computed once."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from funcrnn.engine.graph.loop import split
from funcrnn.engine.graph.nodes import GraphNode, StepGraph, Var
from funcrnn.engine.lower import coverage
from funcrnn.engine.lower.fixed_work import cut, is_quantized, with_fixed_work_outside_branches
from funcrnn.engine.lower.lowering import GraphLowering
from funcrnn.engine.lower.reasons import at_line
from funcrnn.engine.lower.tensor import Tensor, Value, flat, whole
from funcrnn.engine.lower.types import is_key, parts_of, taken_apart
from funcrnn.engine.program import tensors as ir
from funcrnn.engine.program.stream import StreamProgram
from funcrnn.engine.program.unfit import Unfit


def lower_stream(
    graph: StepGraph,
    weights: Sequence[Any],
    states: int,
    names: Sequence[str],
    output_names: Sequence[str],
    skips_outputs: bool,
) -> StreamProgram:
    """The opened graph maps (weights, state, x), which have `names`, to (state, y). Raises `Unfit`."""
    graph = with_fixed_work_outside_branches(graph, graph.inputs[len(weights) :])
    fixed, carry, xs = split(graph.inputs, len(weights), states)
    name_of = dict(zip(graph.inputs, names, strict=True))
    known, step = cut(graph, [*carry, *xs])
    for node in step.nodes:
        _check(node)

    b = _Lowering()
    constants = [
        [b.known(np.asarray(part), _name(graph, var, name_of)) for part in taken_apart(_checked(array))]
        for var, array in zip(known, _folded(graph, dict(zip(fixed, weights, strict=True)), known), strict=True)
    ]
    kept = [_buffer(var, name_of[var]) for var in carry]
    inputs = [_buffer(var, name_of[var], None) for var in xs]
    outputs = [_buffer(var, name, None) for var, name in zip(graph.outputs[states:], output_names, strict=True)]
    held = [_parts(whole(buffer), var) for buffer, var in zip(kept, carry, strict=True)]
    state = [
        [b.temporary(var.shape, part.dtype, name_of[var]) for part in parts]
        for parts, var in zip(held, carry, strict=True)
    ]
    time = ir.Axis()

    def now(buffers: Sequence[ir.Buffer], variables: Sequence[Var]) -> list[Value]:
        return [_parts(whole(own).row(ir.Index.of(time)), var) for own, var in zip(buffers, variables, strict=True)]

    b.write_all(held, state)
    with b.block(lambda body: ir.Repeat(time, ir.Index.of(ir.STEPS), body)):
        x = [list(map(b.copy, value)) for value in now(inputs, xs)]  # so that an output may overwrite it
        new, ys = split(b.run(step, [*constants, *state, *x], owned=flat(state)), states)
        targets = now(outputs, graph.outputs[states:])
        if skips_outputs:
            b.write_all(ys[-1:], targets[-1:])
            with b.block(functools.partial(ir.Branch, b.flag(ys[-1][0].at([ir.Index(0)])))):
                b.write_all(ys[:-1], targets[:-1])
        else:
            b.write_all(ys, targets)
        b.assign(flat(state), flat(new))
    b.write_all(state, held)
    return StreamProgram(tuple(kept), tuple(inputs), tuple(outputs), b.constants, tuple(b.body), skips_outputs)


def in_memory(array: Any) -> np.ndarray:
    """An array as a stream's buffer holds it."""
    parts = [np.asarray(part) for part in taken_apart(array if is_key(array.dtype) else np.asarray(array))]
    return np.stack(parts, -1) if len(parts) > 1 else parts[0]


class _Lowering(GraphLowering):
    def _lower(self, node: GraphNode, operands: list[Value]) -> Sequence[Value]:
        if is_quantized(node):  # counts as stored, so that each reader takes the 8-bit values
            return [[dataclasses.replace(operands[0][0], depth=0)]]
        return super()._lower(node, operands)


def _check(node: GraphNode) -> None:
    advice = "write it with simpler operations, or apply it outside the model"
    if found := coverage.obstacle(node):
        problem = found.problem if found.node.name in coverage.OPERATIONS else "has no form in C"
        raise Unfit(at_line(found.node, f"`{found.node.name}` {problem}", node, advice=advice))
    if call := coverage.needing_a_routine(node):  # exported code links nothing of ours
        raise Unfit(at_line(call, f"`{call.name}` has no form in C", node, advice=advice))


def _folded(graph: StepGraph, weights: Mapping[Var, Any], known: Sequence[Var]) -> list[Any]:
    values = dict(weights)
    if computed := [var for var in known if var not in weights]:
        sources = graph.frontier(computed, weights)
        folding = graph.between(sources, computed)
        values.update(zip(computed, jax.jit(lambda a: folding(*a))([weights[var] for var in sources]), strict=True))
    return [values[var] if is_key(var.dtype) else np.asarray(values[var], var.dtype) for var in known]


def _name(graph: StepGraph, var: Var, name_of: Mapping[Var, str]) -> str:
    sources = [name_of[source] for source in graph.frontier([var], name_of)]
    return name_of.get(var) or (f"{sources[0]} derived" if sources else "constant")


def _checked(array: Any) -> Any:
    if not parts_of(array.dtype):
        raise Unfit(f"C has no type for {jnp.dtype(array.dtype).name}; use a wider one")
    return array


def _buffer(var: Var, name: str, *leading: None) -> ir.Buffer:
    parts = parts_of(_checked(var).dtype)
    return ir.Buffer((*leading, *var.shape, *[2] * (len(parts) > 1)), parts[0], name)


def _parts(tensor: Tensor, var: Var) -> Value:
    rank = len(var.shape)
    return [tensor] if len(tensor.shape) == rank else [tensor.row(ir.Index(i), rank) for i in range(2)]
