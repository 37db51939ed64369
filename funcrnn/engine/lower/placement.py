"""Says what the generated loop computes. XLA does the rest, for all steps at once, before the loop or after it."""

from __future__ import annotations

import math
from collections.abc import Iterable

from funcrnn.engine.graph.loop import Loop
from funcrnn.engine.graph.nodes import GraphNode, Var, dot_sizes
from funcrnn.engine.graph.operations import EXACT
from funcrnn.engine.graph.split import LoopSplit
from funcrnn.engine.graph.sums import SumPlan, term_inputs
from funcrnn.engine.lower import coverage
from funcrnn.engine.lower.reasons import at_line
from funcrnn.engine.lower.rules.rearranging import is_view
from funcrnn.engine.program.products import MANY_WEIGHTS, is_large_matrix
from funcrnn.engine.program.unfit import Unfit

# These were set on the cases of `benchmarks/recurrences.py`, `cpu.py` and `mixers.py`. Sizes are in elements.
_LARGE_TERM = 4096  # A sum of more, 16 KB, is taken at each step rather than after the loop.
_LARGE_TABLE = 64  # The gradient of a larger table is scattered once, after the loop.
_LARGEST_LITERAL = 64  # A mask or an index of up to four vectors is written into the code.
_MANY_ROWS = 8  # So many rows of a tile in registers use a matrix as well as all steps at once would,
_CACHED_MATRIX = 1 << 16  # if it takes no more than half of the smallest second cache.
_TIMES_LARGER = 4  # A state so many times larger than what goes in and out is most of the step's work,
_LARGE_ROW = 256  # if each row has so much of it. Less stays in registers.
_SHORT_ROW = 32  # Work on two vectors a row costs next to nothing.
_DRAGGING = 8  # Storing a value so many times larger than its own costs a node more than leaving the loop gains.

# For a cell whose products run on the kernels.
_CACHED_WEIGHTS = 160_000  # They stay in the second cache, beside what passes through it.
_ROWS_FOR_CACHED, _ROWS_FOR_UNCACHED = 4, 12  # For each thread. Its multiplying then hides the reading of the weights.
_FEWEST_ROWS_TOTALLED = 512  # In all steps. With fewer, the threads' shares of a gradient cost more than they save.

_CUTS = frozenset({"slice", "split", "unstack", "reshape"})
_JOINS = frozenset({"concatenate", "stack", "pad", "reshape"})


class Placement:
    """Raises `Unfit` if the recurrence itself cannot be lowered. `threads` are the CPU's, or None for a GPU.

    Attributes:
        totalled: the terms of `sums` that the loop adds up.
        on_kernels: those of them that are large products.
    """

    def __init__(self, loop: Loop, threads: int | None) -> None:
        self._loop, graph = loop, loop.body
        self._feeding = set(graph.upstream(loop.next_carry, effects=True))
        self._products = weight_products(loop, graph.nodes)
        shared = (node for node in self._products if dot_sizes(node, 0)[0] == 1)
        self._is_large_cell = threads is not None and _weights_in(loop, shared) >= MANY_WEIGHTS
        self.sums = SumPlan(loop, self._is_term)
        self._terms, self._states = set(self.sums.terms), large_states(loop)
        outside = {node for node in self._varying_nodes() if coverage.obstacle(node)}
        if any(map(self._is_recurrent, outside)):
            raise Unfit(first_obstacle(loop))
        kept = self._kept_for_kernels(threads) if threads else set()
        outside |= self._better_outside(threads or math.inf) - kept
        late = graph.downstream(var for node in outside for var in node.outputs if var in loop.carried)
        able = {*loop.carry, *self._cheap_constants()}
        able |= {var for node in graph.nodes if node not in outside for var in node.outputs} & loop.varying - late

        self.totalled = [term for term in self.sums.terms if term in able and term in loop.varying]
        self.on_kernels = {node.outputs[0] for node in kept}.intersection(self.totalled)
        left = [term for term in self.sums.terms if term not in self.totalled]
        ys = loop.ys[: len(loop.ys) - loop.snapshots]
        inner = [*loop.next_carry, *self.totalled, *(y for y in ys if y in able and y in loop.varying)]
        inner += [var for node in graph.nodes if node.effects for var in node.inputs]
        outer = [*ys, *(var for term in left for var in term_inputs(graph, term))]
        self.split = LoopSplit(loop, able, inner, outer, apart=not self.sums.meeting.isdisjoint(left))

    def _is_term(self, var: Var) -> bool:
        node = self._loop.body.producer.get(var)
        if node is None or node.name != "reduce_sum" or node.inputs[0].aval.size <= var.aval.size:
            return False
        return self._is_large_cell or node.inputs[0].aval.size > _LARGE_TERM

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

    def _kept_for_kernels(self, threads: int) -> set[GraphNode]:
        """The products of a large cell that could leave the loop, if it has rows enough for them to stay.

        They then meet their operands in the cache, and nothing is stored for them at each step.
        """
        loop, nodes, products = self._loop, self._varying_nodes(), self._products
        if self._states or not self._is_large_cell:
            return set()
        sizes = {node: dot_sizes(node, int(node.inputs[1] in loop.varying)) for node in products}
        # One matrix for each row, such as what it attends to, is divided among the threads as the rows are.
        shared = {node: rows for node, (blocks, rows, _) in sizes.items() if blocks == 1 or rows > 1}
        rows = min(shared.values())
        fewest = _ROWS_FOR_CACHED if _weights_in(loop, shared) <= _CACHED_WEIGHTS else _ROWS_FOR_UNCACHED
        if rows < fewest * threads or rows * loop.steps < _FEWEST_ROWS_TOTALLED:
            return set()

        def is_plain_term(node: GraphNode) -> bool:
            term = node.outputs[0]
            is_read_once = len(loop.body.readers.get(term, ())) <= 1 and term.dtype.name in ("float32", "float64")
            return term in self._terms and term not in self.sums.meeting and is_read_once

        outer = [node for node in nodes if node.name == "dot_general" and node not in products]
        return {*products, *filter(is_plain_term, outer)}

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
        result = node.outputs[0]
        if node.name == "scatter-add":
            return result in self._terms and result.aval.size > _LARGE_TABLE
        if node.name != "dot_general":
            return False
        (_, height, depth), (_, width, _) = dot_sizes(node, 0), dot_sizes(node, 1)
        if result in self._terms:  # the gradient of a matrix
            return is_large_matrix(height, width)
        left, right = (var in self._loop.varying for var in node.inputs)
        if left and right:
            return False
        rows, columns = (height, width) if left else (width, height)
        # Many rows make as good use of a matrix that stays in the cache, and spare the trip through memory.
        if rows >= _MANY_ROWS and depth * columns <= _CACHED_MATRIX and not self._states:
            return False
        return is_large_matrix(depth, columns)

    def _drags_state(self, node: GraphNode) -> bool:
        """Whether work that follows it is on far larger arrays, which would have to be kept for every step."""
        loop, own = self._loop, sum(var.aval.size for var in (*node.inputs, *node.outputs) if var in self._loop.varying)
        if node.outputs[0] not in loop.carried or node.outputs[0] in self._terms:
            return False
        if any(var in loop.carried and var.aval.size > _DRAGGING * node.outputs[0].aval.size for var in node.inputs):
            return node.name != "dot_general"
        readers = {reader for var in loop.body.downstream(node.outputs) for reader in loop.body.readers.get(var, ())}
        return any(
            var in loop.carried and var.aval.size > _DRAGGING * own for reader in readers for var in reader.inputs
        )


def first_obstacle(loop: Loop) -> str | None:
    """What keeps the recurrence of an opened loop from being lowered, where the user wrote it, and what to do."""
    for node in loop.body.upstream(loop.next_carry, effects=True):
        if (node.effects or node.outputs[0] in loop.carried) and (found := coverage.obstacle(node)):
            return at_line(found.node, f"`{found.node.name}` {found.problem}", node, advice=found.advice)
    return None


def weight_products(loop: Loop, nodes: Iterable[GraphNode]) -> list[GraphNode]:
    """The products of something that changes with a matrix that does not."""
    products = (node for node in nodes if node.name == "dot_general")
    return [node for node in products if sum(var in loop.varying for var in node.inputs) == 1]


def _weights_in(loop: Loop, products: Iterable[GraphNode]) -> int:
    return sum(var.aval.size for node in products for var in node.inputs if var not in loop.varying)


def _only_adds_ones(node: GraphNode) -> bool:
    return len({tuple(size for size in var.shape if size != 1) for var in (*node.inputs, *node.outputs)}) == 1


def large_states(loop: Loop) -> list[Var]:
    """The parts of the carry that are like a matrix for each row: far larger than what goes in and out at a step."""
    streams = max((var.aval.size for var in (*loop.xs, *loop.ys) if var not in loop.carry), default=1)
    least = max(_TIMES_LARGER * streams, min(_LARGE_ROW * loop.rows, _LARGE_TERM))
    return [var for var in loop.carry if var.is_inexact and var.aval.size >= least]
