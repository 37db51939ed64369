"""Finds the loops that must round alike in whichever program they stand. See `TensorProgram.is_repeatable`.

An adaptive solver accepts or rejects each step by a measure of its error. That is what is left when large terms cancel,
so the last bit of a term can decide. If a gradient runs the steps again from a checkpoint, and rounds otherwise, it
follows another path than the forward pass took, and is wrong by far more than a rounding error.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from funcrnn.engine.graph.bodies import bodies_in
from funcrnn.engine.graph.jaxprs import graph_of, opened, with_inner_nodes
from funcrnn.engine.graph.loop import Loop
from funcrnn.engine.graph.nodes import GraphNode, StepGraph, Var
from funcrnn.engine.graph.operations import REMAT_CALLS

_MEASURES = frozenset({"abs", "reduce_sum", "reduce_max"})
_COMPARISONS = frozenset({"lt", "le", "gt", "ge"})
# Equinox has checkpoints of its own, which Diffrax uses. Nothing but these names tells its two loops from any other.
_NAMES_OF_CHECKPOINTED_LOOPS = ("checkpointed-fwd", "checkpointed-bwd")


def must_be_repeatable(loop: Loop) -> bool:
    if not loop.is_run_again and not runs_steps_again(loop.body):
        return False
    body = opened(loop.body)
    return _compares_a_measure(body.upstream(body.outputs[: loop.carries]))


def runs_steps_again(step: StepGraph) -> bool:
    """Whether it holds adaptive steps that are run again. A decision outside every checkpoint is taken only once."""
    return any(map(is_adaptive_with_checkpoints, with_inner_nodes(step.nodes)))


def gradient_runs_steps_again(loop: Loop) -> bool:
    """A `while` has no gradient of JAX's own, so any that it has comes from checkpoints."""
    whiles = (node for node in with_inner_nodes(loop.body.nodes) if node.name == "while")
    return runs_steps_again(loop.body) or any(_compares_a_measure([node]) for node in whiles)


def is_adaptive_with_checkpoints(node: GraphNode) -> bool:
    return _is_run_again(node) and _compares_a_measure([node])


def _is_run_again(node: GraphNode) -> bool:
    if node.name == "funcrnn_loop":
        return node.params["loop"].is_run_again
    if node.name == "while":
        names = str(getattr(node.source_info, "name_stack", ""))
        return any(name in names for name in _NAMES_OF_CHECKPOINTED_LOOPS)
    return node.primitive.name in REMAT_CALLS


def _compares_a_measure(nodes: Sequence[GraphNode]) -> bool:
    """Whether they compare a norm, the size of a number, or what follows from one."""
    measured: set[Var] = set()
    slopes = set(_slopes_of_extremes(nodes))
    for node in nodes:
        bodies = _bodies_of(node)
        if any(map(_compares_a_measure, bodies)):
            return True
        parts = [node, *(part for body in bodies for part in with_inner_nodes(body))]
        names = {part.name for part in parts if any(var.is_inexact for var in part.inputs)}
        measures = measured.intersection(node.inputs)
        if measures and names & _COMPARISONS and node not in slopes:
            return True
        results = [var for var in node.outputs if var.is_inexact]
        if names & _MEASURES or (measures and node.name == "broadcast_in_dim"):
            measured.update(results)
        elif measures:
            # What a norm only scales, as in a layer norm, is no measure itself.
            size = max(var.aval.size for var in measures)
            measured.update(var for var in results if var.aval.size <= size)
    return False


def _slopes_of_extremes(nodes: Sequence[GraphNode]) -> Iterator[GraphNode]:
    """The comparisons that JAX 0.12 writes for the derivative of `max` and `min`. They decide nothing in the step."""
    for extreme, comparison, tie in zip(nodes, nodes[1:], nodes[2:], strict=False):
        shared = set(extreme.inputs) & set(comparison.inputs) & set(tie.inputs)
        if extreme.name in ("max", "min") and tie.name == "eq" and shared:
            yield comparison


def _bodies_of(node: GraphNode) -> list[Sequence[GraphNode]]:
    """Not the condition of a `while`: a gradient takes as many steps as the forward pass counted."""
    if node.name == "funcrnn_loop":
        return [opened(node.params["loop"].body).nodes]
    jaxprs = [node.params["body_jaxpr"]] if node.name == "while" else bodies_in(node.params)
    return [opened(graph_of(jaxpr)).nodes for jaxpr in jaxprs]
