"""Says what the generated loop computes. XLA does the rest, for all steps at once, before the loop or after it."""

from __future__ import annotations

import math

from funcrnn.engine.graph.loop import Loop
from funcrnn.engine.graph.nodes import GraphNode, Var, dot_sizes
from funcrnn.engine.graph.operations import EXACT
from funcrnn.engine.graph.split import LoopSplit
from funcrnn.engine.graph.sums import SumPlan, term_inputs
from funcrnn.engine.lower import coverage
from funcrnn.engine.lower.reasons import at_line
from funcrnn.engine.lower.rules.rearranging import is_view
from funcrnn.engine.program.unfit import Unfit

_LARGE_MATRIX, _SHORTEST_SIDE = 1024, 8
_LARGE_TERM, _LARGE_TABLE, _LARGEST_LITERAL = 4096, 64, 64
_MANY_ROWS, _CACHED_MATRIX = 8, 1 << 16
_TIMES_LARGER, _LARGE_ROW, _SHORT_ROW = 4, 256, 32
_CUTS = frozenset({"slice", "split", "unstack", "reshape"})
_JOINS = frozenset({"concatenate", "stack", "pad", "reshape"})


class Placement:
    """Raises `Unfit` if the recurrence itself cannot be lowered.

    Attributes:
        totalled: the terms of `sums` that the loop adds up.
        written: the values that it writes at each step, without the snapshots.
    """

    def __init__(self, loop: Loop, threads: float) -> None:
        self._loop, graph = loop, loop.body
        self._feeding = set(graph.upstream(loop.next_carry, effects=True))
        self.sums = SumPlan(loop, self._is_term)
        self._terms, self._states = set(self.sums.terms), large_states(loop)
        outside = {node for node in self._varying_nodes() if coverage.obstacle(node)}
        if any(map(self._is_recurrent, outside)):
            raise Unfit(first_obstacle(loop))
        outside |= self._better_outside(threads)
        late = graph.downstream(var for node in outside for var in node.outputs if var in loop.carried)
        able = {*loop.carry, *self._cheap_constants()}
        able |= {var for node in graph.nodes if node not in outside for var in node.outputs} & loop.varying - late

        self.totalled = [term for term in self.sums.terms if term in able and term in loop.varying]
        left = [term for term in self.sums.terms if term not in self.totalled]
        ys = loop.ys[: len(loop.ys) - loop.snapshots]
        inner = [*loop.next_carry, *self.totalled, *(y for y in ys if y in able and y in loop.varying)]
        inner += [var for node in graph.nodes if node.effects for var in node.inputs]
        outer = [*ys, *(var for term in left for var in term_inputs(graph, term))]
        self.split = LoopSplit(loop, able, inner, outer, apart=not self.sums.meeting.isdisjoint(left))

    def _is_term(self, var: Var) -> bool:
        node = self._loop.body.producer.get(var)
        return (
            node is not None
            and node.name == "reduce_sum"
            and node.inputs[0].aval.size > max(_LARGE_TERM, var.aval.size)
        )

    def _is_recurrent(self, node: GraphNode) -> bool:
        return bool(node.effects) or (node in self._feeding and node.outputs[0] in self._loop.carried)

    def _varying_nodes(self) -> list[GraphNode]:
        return [node for node in self._loop.body.nodes if node.effects or node.outputs[0] in self._loop.varying]

    def _cheap_constants(self) -> set[Var]:
        """Views of what XLA computes, and small masks and indices, whose values the generator can then make use of."""
        loop, cheap = self._loop, set[Var]()
        literal = set(loop.body.producer) - loop.body.downstream(loop.body.inputs)
        for node in loop.body.nodes:
            if node.outputs and node.outputs[0] not in loop.varying and not coverage.obstacle(node):
                exact = node.name in EXACT or not node.outputs[0].is_inexact
                small = all(var in literal and var.aval.size <= _LARGEST_LITERAL for var in node.outputs)
                known = all(var in cheap or var.constant is not None for var in node.inputs)
                cheap.update(
                    node.outputs if is_view(node) or node.name == "iota" or (exact and small and known) else ()
                )
        return cheap

    def _better_outside(self, threads: float) -> set[GraphNode]:
        free = [node for node in self._varying_nodes() if not self._is_recurrent(node)]
        nodes = {node for node in free if self._gains_from_all_steps(node)}
        if self._states:
            loop, small = self._loop, max(var.aval.size for var in self._states) / _TIMES_LARGER
            # A replay gains little from a task for each head, unless that feeds more threads or costs next to nothing.
            if (loop.snapshots or loop.replayed) and loop.rows >= threads:
                small = min(small, _SHORT_ROW * loop.rows)
            nodes |= {other for node in free for other in self._tied(node) if other.outputs[0].aval.size <= small}
        return {node for node in nodes if not self._drags_state(node)}

    def _tied(self, node: GraphNode) -> list[GraphNode]:
        """The work before a slice, or after a join. Either may run across heads, and each wants a task of its own."""
        graph, (result, *_) = self._loop.body, node.outputs
        if node.name in _CUTS and result not in self._loop.carried and not _only_adds_ones(node):
            maker = graph.producer.get(node.inputs[0])
            while maker and is_view(maker):
                maker = graph.producer.get(maker.inputs[0])
            return [maker] if maker else []
        if node.name in _JOINS and node not in self._feeding and not is_view(node):
            return [reader for reader in graph.readers.get(result, ()) if reader.name not in _JOINS]
        return []

    def _gains_from_all_steps(self, node: GraphNode) -> bool:
        (result, *_), loop = node.outputs, self._loop
        if node.name == "dot_general":
            (_, rows, inner), (_, columns, _) = dot_sizes(node, 0), dot_sizes(node, 1)
            fixed = [(inner, n) for var, n in zip(node.inputs, (rows, columns), strict=True) if var not in loop.varying]
            # Many rows make as good use of a matrix that stays in the cache, and spare the trip through memory.
            if rows * columns * inner >= _MANY_ROWS * max(map(math.prod, fixed), default=0) and not self._states:
                fixed = [sides for sides in fixed if math.prod(sides) > _CACHED_MATRIX]
            matrices = [(rows, columns)] if result in self._terms else fixed
            return any(math.prod(sides) >= _LARGE_MATRIX and min(sides) >= _SHORTEST_SIDE for sides in matrices)
        return node.name == "scatter-add" and result in self._terms and result.aval.size > _LARGE_TABLE

    def _drags_state(self, node: GraphNode) -> bool:
        """Whether work that follows it is on far larger arrays, which would have to be kept for every step."""
        loop, own = self._loop, sum(var.aval.size for var in (*node.inputs, *node.outputs) if var in self._loop.varying)
        if node.outputs[0] not in loop.carried or node.outputs[0] in self._terms:
            return False
        if any(var in loop.carried and var.aval.size > 8 * node.outputs[0].aval.size for var in node.inputs):
            return node.name != "dot_general"
        readers = {reader for var in loop.body.downstream(node.outputs) for reader in loop.body.readers.get(var, ())}
        return any(var in loop.carried and var.aval.size > 8 * own for reader in readers for var in reader.inputs)


def first_obstacle(loop: Loop) -> str | None:
    """What keeps the recurrence of an opened loop from being lowered, where the user wrote it, and what to do."""
    for node in loop.body.upstream(loop.next_carry, effects=True):
        if (node.effects or node.outputs[0] in loop.carried) and (found := coverage.obstacle(node)):
            return at_line(found.node, f"`{found.node.name}` {found.problem}", node, advice=found.advice)
    return None


def _only_adds_ones(node: GraphNode) -> bool:
    return len({tuple(size for size in var.shape if size != 1) for var in (*node.inputs, *node.outputs)}) == 1


def large_states(loop: Loop) -> list[Var]:
    """The parts of the carry that are like a matrix for each row: far larger than what goes in and out at a step."""
    streams = max((var.aval.size for var in (*loop.xs, *loop.ys) if var not in loop.carry), default=1)
    least = max(_TIMES_LARGER * streams, min(_LARGE_ROW * loop.rows, _LARGE_TERM))
    return [var for var in loop.carry if var.is_inexact and var.aval.size >= least]
