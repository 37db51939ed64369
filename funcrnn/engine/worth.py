"""When generated code is worth having. The rules read only a loop's shape; `benchmarks/auto.py` checks them."""

from __future__ import annotations

import math
from collections.abc import Iterable

from funcrnn.engine.graph.jaxprs import with_inner_nodes
from funcrnn.engine.graph.loop import SNAPSHOT_INTERVAL, Loop
from funcrnn.engine.graph.nodes import GraphNode
from funcrnn.engine.lower.placement import large_states

_FEWEST_STEPS, _LEAST_WORK = 48, 200_000
_LARGE_ARRAY = 12_000
_MANY_WEIGHTS = 16_384
_TIMES_LARGER, _LARGE_ROW = 4, 256


def why_not_compile(loop: Loop) -> str | None:
    """Why `lax.scan` is as good, or None."""
    if any(node.name in ("while", "scan") for node in with_inner_nodes(loop.body.nodes)):
        return None
    work = loop.steps * math.prod(level.size for level in loop.maps) * sum(var.aval.size for var in loop.varying)
    if loop.steps == 1 or (loop.steps < _FEWEST_STEPS and work < _LEAST_WORK):
        return "the loop is too short to gain from being compiled"
    return None


def compiling_beats_interpreter(loop: Loop) -> bool:
    return not why_not_compile(loop) and not suits_interpreter(loop)


def suits_interpreter(loop: Loop) -> bool:
    """Whether the step is mostly large products with weights that all rows share."""
    weights = sum(
        var.aval.size for node in _products(loop, loop.body.nodes) for var in node.inputs if var not in loop.varying
    )
    return weights >= _MANY_WEIGHTS and not _has_matrix_for_each_row(loop)


def _has_matrix_for_each_row(loop: Loop) -> bool:
    """Whether the recurrence makes far larger arrays than meet its weights, or has no weights but a large state."""
    recurrent = [node for node in loop.body.upstream(loop.next_carry) if node.outputs[0] in loop.carried]
    met = [var for node in _products(loop, recurrent) for var in (*node.inputs, *node.outputs) if var in loop.varying]
    if not met:
        return bool(large_states(loop))
    largest = max(var.aval.size for node in recurrent for var in node.outputs)
    return largest >= max(_TIMES_LARGER * max(var.aval.size for var in met), _LARGE_ROW * loop.rows)


def may_need_threads(loop: Loop) -> bool:
    """Whether a step can be so long that it matters if it has rows to share among threads."""
    products = (node for node in loop.body.nodes if node.name in ("dot_general", "conv_general_dilated"))
    return any(var.aval.size >= _LARGE_ARRAY for var in (*loop.varying, *(v for n in products for v in n.inputs)))


def replays(loop: Loop) -> bool:
    """Whether the backward pass should make large states again from snapshots."""
    return loop.steps > SNAPSHOT_INTERVAL or loop.backend == "compiled"


def _products(loop: Loop, nodes: Iterable[GraphNode]) -> list[GraphNode]:
    """Those of something that changes with a matrix that does not."""
    return [
        node for node in nodes if node.name == "dot_general" and sum(var in loop.varying for var in node.inputs) == 1
    ]
