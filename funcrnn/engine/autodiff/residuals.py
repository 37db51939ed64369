"""Chooses what the forward loop stores for the backward loop, and what that recomputes: a minimum cut."""

from __future__ import annotations

import collections
import itertools
import math
from collections.abc import Collection, Container, Hashable, Sequence

from funcrnn.engine.graph import operations
from funcrnn.engine.graph.jaxprs import opened
from funcrnn.engine.graph.nodes import GraphNode, StepGraph, Var, dot_sizes

# In the time of one simple operation on one element. A stored byte is written, paged in and read back.
_STORED_BYTE, _STORED_BYTE_PAST_CACHE = 3, 12
_TRANSCENDENTAL = 7
_DIVISION = 3
_LANES = 4


def choose_residuals(
    graph: StepGraph,
    needed: Collection[Var],
    carry: Container[Var],
    free: Container[Var],
    *,
    compiled: bool = False,
    replayed: Collection[Var] = (),
    dear: bool = False,
) -> list[Var]:
    """The cheapest values to store so that `needed` can be had from them and from those that are `free`.

    A `compiled` loop can repeat a short product cheaply. `replayed` values are free, but have been rounded anew.
    Storing is `dear` if the residuals would not stay in the cache.
    """
    capacity: dict[Hashable, dict[Hashable, float]] = collections.defaultdict(lambda: collections.defaultdict(float))
    nodes = graph.upstream(needed, free)
    candidates = [var for var in (*graph.inputs, *(v for node in nodes for v in node.outputs)) if var not in free]
    costs = _costs(nodes, compiled, replayed)
    fewest = _LANES if compiled and not dear else 1  # One number takes as long as a short vector.
    for var in candidates:
        node = graph.producer.get(var)
        if node is None and var not in carry:
            continue
        capacity["forward"][var, "made"] = math.inf if node is None else costs[node] * max(var.aval.size, fewest)
        capacity[var, "made"][var, "read"] = (_STORED_BYTE_PAST_CACHE if dear else _STORED_BYTE) * var.nbytes + 1
        for source in node.inputs if node else ():
            capacity[source, "read"][var, "made"] = math.inf
    for var in needed:
        capacity[var, "read"]["backward"] = math.inf
    forward_side = _saturate(capacity)
    return [var for var in candidates if (var, "made") in forward_side and (var, "read") not in forward_side]


def _costs(nodes: Sequence[GraphNode], compiled: bool, replayed: Collection[Var]) -> dict[GraphNode, float]:
    """The cost of recomputing an element of each node's result.

    A comparison is never made again on a value that may have been rounded anew: the backward pass would then take
    another branch than the forward pass took.
    """
    costs: dict[GraphNode, float] = {}
    rounded_anew = set(replayed)
    for node in nodes:
        parts = (
            opened(StepGraph(node.inputs, (node,), node.outputs)).nodes if node.name == "custom_jvp_call" else [node]
        )
        costs[node] = dot_sizes(node, 0)[-1] if compiled and node.name == "dot_general" else _cost(node, parts)
        for part in parts:
            if _jumps(part) and not rounded_anew.isdisjoint(part.inputs):
                costs[node] = math.inf
            elif part.name not in operations.EXACT or not rounded_anew.isdisjoint(part.inputs):
                rounded_anew.update(var for var in (*part.outputs, *node.outputs) if var.is_inexact)
        if costs[node] == math.inf:
            rounded_anew.difference_update(node.outputs)
    return costs


def _cost(node: GraphNode, parts: Sequence[GraphNode]) -> float:
    if node.name in operations.REARRANGING or node.name in operations.IDENTITIES:
        return 0
    if node.name in operations.REDUCTIONS:
        return node.inputs[0].aval.size // max(node.outputs[0].aval.size, 1)
    if any(part.name not in operations.ELEMENTWISE and part.name not in operations.REARRANGING for part in parts):
        return math.inf
    if node.name in operations.TRANSCENDENTAL or node.name == "custom_jvp_call":
        return _TRANSCENDENTAL
    return _DIVISION if node.name in ("div", "sqrt", "rsqrt") else 1


def _jumps(node: GraphNode) -> bool:
    if node.name == "convert_element_type":
        return not node.outputs[0].is_inexact
    return node.name in operations.DISCONTINUOUS and node.inputs != node.inputs[:1] * 2  # `x != x` only finds NaN


def _saturate(capacity: dict[Hashable, dict[Hashable, float]]) -> Container[Hashable]:
    """Pushes the greatest flow from "forward" to "backward", and returns what "forward" still reaches."""
    while True:
        parent: dict[Hashable, Hashable] = {"forward": None}
        reached: list[Hashable] = ["forward"]
        for here in reached:
            for there, room in capacity[here].items():
                if room > 0 and there not in parent and there != "backward":
                    parent[there] = here
                    reached.append(there)
        ends = [here for here in reached if capacity[here].get("backward")]
        if not ends:
            return parent
        blocked: set[Hashable] = set()
        for end in ends:  # every path of this search's tree, so that a deep step needs few searches
            path = ["backward", end]
            while (here := parent[path[-1]]) is not None and path[-1] not in blocked and capacity[here][path[-1]]:
                path.append(here)
            if here is not None:
                blocked.update(path)
                continue
            flow = min(capacity[here][there] for there, here in itertools.pairwise(path))
            for there, here in itertools.pairwise(path):
                capacity[here][there] -= flow
                capacity[there][here] += flow
