"""Tells the work that a step with final weights does each time from what can be done once, on export."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import jax

from funcrnn.engine.graph.jaxprs import opened, trace
from funcrnn.engine.graph.nodes import GraphNode, StepGraph, Var
from funcrnn.engine.lower.rules.control import bodies_of
from funcrnn.engine.lower.rules.rearranging import is_view
from funcrnn.quantized import MARK


def cut(graph: StepGraph, changing: Sequence[Var]) -> tuple[list[Var], StepGraph]:
    """The values that are known once and for all, and the graph from them and the `changing` inputs to the outputs."""
    nodes = _at_each_step(graph, changing)
    made = {*changing, *(var for node in nodes for var in node.outputs)}
    read = dict.fromkeys([*(var for node in nodes for var in node.inputs), *graph.outputs])
    known = [var for var in read if var not in made and var.constant is None]
    return known, StepGraph((*known, *changing), tuple(nodes), graph.outputs)


def with_fixed_work_outside_branches(graph: StepGraph, changing: Sequence[Var]) -> StepGraph:
    """The same function, in which what a branch computes from the weights alone is computed before its `cond`.

    There `cut` finds it. The layers after a stride are in branches, and would otherwise reshape a matrix at each step.
    """
    varying = graph.downstream(changing)

    def is_choice(node: GraphNode) -> bool:
        return node.name == "cond" and not node.params.get("branches_platforms") and not node.effects

    def apply(node: GraphNode, *operands: Any) -> Any:
        if not is_choice(node):
            return node.apply(*operands)
        changes = [var in varying for var in node.inputs[1:]]
        return jax.lax.switch(operands[0], [_prepared(branch, changes, operands[1:]) for branch in bodies_of(node)])

    if not any(map(is_choice, graph.nodes)):
        return graph
    return opened(trace(functools.partial(graph, apply=apply), [var.aval for var in graph.inputs]))


def _prepared(branch: StepGraph, changes: Sequence[bool], operands: Sequence[Any]) -> Any:
    """Does the branch's fixed work, and returns a function of no arguments for the rest."""
    values = dict(zip(branch.inputs, operands, strict=True))
    changing = [var for var, it_changes in zip(branch.inputs, changes, strict=True) if it_changes]
    known, rest = cut(branch, changing)
    sources = branch.frontier(known, values)
    ready = branch.between(sources, known)(*(values[var] for var in sources))
    return lambda: rest(*ready, *(values[var] for var in changing))


def is_quantized(node: GraphNode) -> bool:
    return node.name == "name" and node.params["name"] == MARK


def _at_each_step(graph: StepGraph, changing: Sequence[Var]) -> list[GraphNode]:
    """The nodes that depend on what changes, and those on the way from the weights that would only take up room."""
    nodes = graph.upstream(graph.outputs)
    varying = graph.downstream([*changing, *(var for node in nodes if node.effects for var in node.outputs)])
    small: set[GraphNode] = set()
    for node in nodes:
        if is_quantized(node):
            small.update(
                [node, product := graph.producer[node.inputs[0]], *map(graph.producer.__getitem__, product.inputs)]
            )
        elif (is_view(node) or node.name == "convert_element_type") and graph.producer.get(node.inputs[0]) in small:
            small.add(node)
    wanted, kept = set(graph.outputs), []
    for node in reversed(nodes):
        if not wanted.isdisjoint(node.outputs) and (node.outputs[0] in varying or node in small or is_view(node)):
            wanted.update(node.inputs)
            kept.append(node)
    return kept[::-1]
