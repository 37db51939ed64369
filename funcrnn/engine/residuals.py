"""Chooses what the forward loop stores for the backward loop, and what that recomputes: a minimum cut."""

from __future__ import annotations

import collections
import math
from collections.abc import Collection, Container, Hashable

from funcrnn.engine import elementwise, rearranging
from funcrnn.engine.graph import Graph, Node, Var
from funcrnn.engine.rows import REDUCTIONS

# In the time of one simple operation on one element. A stored byte is written, paged in and read back.
_STORED_BYTE = 3
_TRANSCENDENTAL = 7
_DIVISION = 3


def choose_residuals(graph: Graph, needed: Collection[Var], carry: Container[Var], free: Container[Var]) -> list[Var]:
    """The cheapest values to store so that `needed` can be had from them and from those that are `free`."""
    capacity: dict[Hashable, dict[Hashable, float]] = collections.defaultdict(lambda: collections.defaultdict(float))
    nodes = graph.upstream(needed, free)
    candidates = [var for var in (*graph.inputs, *(v for node in nodes for v in node.outputs)) if var not in free]
    for var in candidates:
        node = graph.producer.get(var)
        if node is None and var not in carry:
            continue
        capacity["forward"][var, "made"] = math.inf if node is None else _cost(node, var)
        capacity[var, "made"][var, "read"] = _STORED_BYTE * var.aval.size * var.dtype.itemsize + 1
        for source in node.inputs if node else ():
            capacity[source, "read"][var, "made"] = math.inf
    for var in needed:
        capacity[var, "read"]["backward"] = math.inf
    forward_side = _saturate(capacity)
    return [var for var in candidates if (var, "made") in forward_side and (var, "read") not in forward_side]


def _cost(node: Node, var: Var) -> float:
    if node.name in ("eq", "ne") and all(v.is_inexact and v.constant is None for v in node.inputs):
        return math.inf  # the gradient of a maximum asks which operand equals it; one rounded anew might not
    if node.name in rearranging.RULES or node.name in elementwise.IDENTITIES:
        return 0
    if node.name in elementwise.TRANSCENDENTAL or (node.name == "custom_jvp_call" and _is_elementwise(node)):
        return _TRANSCENDENTAL * var.aval.size
    if node.name in elementwise.RULES:
        return (_DIVISION if node.name in ("div", "sqrt", "rsqrt") else 1) * var.aval.size
    return node.inputs[0].aval.size if node.name in REDUCTIONS else math.inf


def _is_elementwise(call: Node) -> bool:
    nodes = Graph(call.inputs, (call,), call.outputs).opened().nodes
    return all(node.name in elementwise.RULES or node.name in rearranging.RULES for node in nodes)


def _saturate(capacity: dict[Hashable, dict[Hashable, float]]) -> Container[Hashable]:
    """Pushes the greatest flow from "forward" to "backward", and returns what "forward" still reaches."""
    while True:
        parent: dict[Hashable, Hashable] = {"forward": None}
        queue: collections.deque[Hashable] = collections.deque(["forward"])
        while queue and "backward" not in parent:
            here = queue.popleft()
            for there, room in capacity[here].items():
                if room > 0 and there not in parent:
                    parent[there] = here
                    queue.append(there)
        if "backward" not in parent:
            return parent
        edges, there = [], "backward"
        while parent[there] is not None:
            edges.append((parent[there], there))
            there = parent[there]
        flow = min(capacity[here][there] for here, there in edges)
        for here, there in edges:
            capacity[here][there] -= flow
            capacity[there][here] += flow
