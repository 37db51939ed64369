"""The values of a graph that are still to be read, which says whether a buffer may be overwritten."""

from __future__ import annotations

import collections
from collections.abc import Collection, Iterable

from funcrnn.engine.graph.nodes import GraphNode, StepGraph, Var
from funcrnn.engine.lower.builder import Builder, is_far_smaller
from funcrnn.engine.lower.tensor import Tensor, Value, flat, whole
from funcrnn.engine.program import tensors as ir


class LiveValues(dict[Var, Value]):
    """`borrowed` are the buffers that whoever runs the graph will read afterwards."""

    def __init__(self, b: Builder, graph: StepGraph, borrowed: Collection[ir.Buffer]) -> None:
        super().__init__()
        self._b, self._borrowed = b, borrowed
        self.uses = collections.Counter([*graph.outputs, *(var for node in graph.nodes for var in set(node.inputs))])

    def drop_inputs_of(self, node: GraphNode) -> None:
        """Forgets the values that no later node reads."""
        for var in set(node.inputs):
            self.uses[var] -= 1
            if not self.uses[var]:
                del self[var]

    def release(self, buffer: ir.Buffer, but: Tensor | None = None) -> bool:
        """Whether the buffer may now be overwritten. Small values that were to be read from it are copied first."""
        readers = [tensor for tensor in self._tensors() if tensor is not but and buffer in tensor.reads]
        if buffer in self._borrowed or not all(is_far_smaller(tensor, buffer) for tensor in readers):
            return False
        for tensor in readers:
            self.replace(tensor, self._b.copy(tensor))
        return True

    def commit(self, variables: Iterable[Var]) -> None:
        """Carries out the edits of these values, wherever no other value needs the buffer as it is."""
        for tensor in dict.fromkeys(flat(self[var] for var in variables)):
            if tensor.edits and tensor.buffer and self.release(tensor.buffer, but=tensor):
                self._b.repeat(tensor.edits)
                self.replace(tensor, whole(tensor.buffer))

    def replace(self, old: Tensor, new: Tensor) -> None:
        for var, value in self.items():
            if old in value:
                self[var] = [new if tensor is old else tensor for tensor in value]

    def _tensors(self) -> Iterable[Tensor]:
        return dict.fromkeys(flat(self.values()))
