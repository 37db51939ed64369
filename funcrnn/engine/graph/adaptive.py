"""Finds the loops that must round alike in whichever program they stand. See `TensorProgram.is_repeatable`.

An adaptive solver accepts or rejects each step by a measure of its error. That is what is left when large terms cancel,
so the last bit of a term can decide. If a gradient runs the steps again from a checkpoint, and rounds otherwise, it
follows another path than the forward pass took, and is wrong by far more than a rounding error.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence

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
    """Whether it holds a checkpoint, or a loop whose steps are run again from one."""
    return any(map(_is_run_again, with_inner_nodes(step.nodes)))


def gradient_runs_steps_again(loop: Loop) -> bool:
    """A `while` has no gradient of JAX's own, so any that it has comes from checkpoints."""
    return any(node.name == "while" or _is_run_again(node) for node in with_inner_nodes(loop.body.nodes))


def is_adaptive_with_checkpoints(node: GraphNode) -> bool:
    """For one of JAX's own loops."""
    return _is_run_again(node) and _compares_a_measure([node])


def _is_run_again(node: GraphNode) -> bool:
    if node.name == "funcrnn_loop":
        return node.params["loop"].is_run_again
    if node.name == "while":
        names = str(getattr(node.source_info, "name_stack", ""))
        return any(name in names for name in _NAMES_OF_CHECKPOINTED_LOOPS)
    return node.primitive.name in REMAT_CALLS


def _compares_a_measure(nodes: Iterable[GraphNode]) -> bool:
    """Whether they compare a norm, the size of a number, or what follows from one."""
    measured: set[Var] = set()
    for node in nodes:
        bodies = _bodies_of(node)
        if any(map(_compares_a_measure, bodies)):
            return True
        parts = [node, *(part for body in bodies for part in with_inner_nodes(body))]
        names = {part.name for part in parts if any(var.is_inexact for var in part.inputs)}
        reads_a_measure = not measured.isdisjoint(node.inputs)
        if reads_a_measure and names & _COMPARISONS:
            return True
        if reads_a_measure or names & _MEASURES:
            measured.update(var for var in node.outputs if var.is_inexact)
    return False


def _bodies_of(node: GraphNode) -> list[Sequence[GraphNode]]:
    """Not the condition of a `while`: a gradient takes as many steps as the forward pass counted."""
    if node.name == "funcrnn_loop":
        return [opened(node.params["loop"].body).nodes]
    jaxprs = [node.params["body_jaxpr"]] if node.name == "while" else bodies_in(node.params)
    return [opened(graph_of(jaxpr)).nodes for jaxpr in jaxprs]
