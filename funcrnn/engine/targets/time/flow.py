"""Which buffers of a tensor program are made from which."""

from __future__ import annotations

import collections
import dataclasses
import math
from collections.abc import Collection, Container, Iterable, Sequence

from funcrnn.engine.graph.reach import reachable
from funcrnn.engine.program import tensors as ir


def is_stream(buffer: ir.Buffer) -> bool:
    """Whether it has a value for each step."""
    return None in buffer.shape


def outer_size(stream: ir.Buffer) -> int:
    """The product of the sizes ahead of the steps."""
    return math.prod(stream.shape[: stream.shape.index(None)])


def is_over_steps(part: ir.Instruction) -> bool:
    return isinstance(part, ir.Repeat) and bool(part.count.terms)


def named(buffers: Iterable[ir.Buffer], name: str) -> list[ir.Buffer]:
    return [buffer for buffer in buffers if buffer.name == name]


class Flow:
    """For a program with no branch. It ignores the order of the stores, and so follows values from step to step too."""

    def __init__(self, body: Sequence[ir.Instruction]) -> None:
        self.stores: dict[ir.Buffer, list[ir.Store]] = collections.defaultdict(list)
        self._sources: dict[ir.Buffer, set[ir.Buffer]] = collections.defaultdict(set)
        self._readers: dict[ir.Buffer, set[ir.Buffer]] = collections.defaultdict(set)
        for store in (store for nest in ir.nests_of(body) for store in nest.stores):
            target = store.target.buffer
            self.stores[target].append(store)
            for load in store.loads:
                self._sources[target].add(load.buffer)
                self._readers[load.buffer].add(target)

    def upstream(self, buffers: Iterable[ir.Buffer]) -> set[ir.Buffer]:
        """The buffers, and all that they are made from."""
        return reachable(buffers, self._sources.__getitem__)

    def downstream(self, buffers: Iterable[ir.Buffer]) -> set[ir.Buffer]:
        """The buffers, and all that is made from them."""
        return reachable(buffers, self._readers.__getitem__)


def reads(value: ir.Expression, buffers: Container[ir.Buffer]) -> bool:
    return any(isinstance(part, ir.Load) and part.buffer in buffers for part in ir.subexpressions([value]))


def only_for(
    results: Sequence[ir.Buffer],
    body: Sequence[ir.Instruction],
    operands: Sequence[ir.Buffer],
    firsts: Collection[ir.Buffer],
) -> ir.TensorProgram:
    """The program that makes these results and nothing else. It takes the `firsts`, and the other operands it reads."""
    needed = Flow(body).upstream(results) - set(operands)

    def kept(body: Sequence[ir.Instruction]) -> tuple[ir.Instruction, ...]:
        parts = []
        for part in body:
            if isinstance(part, ir.Nest):
                parts += [part] if part.stores[0].target.buffer in needed else []
            elif isinstance(part, ir.Repeat) and (inner := kept(part.body)):
                parts.append(dataclasses.replace(part, body=inner))
        return tuple(parts)

    body = kept(body)
    read = {load.buffer for nest in ir.nests_of(body) for load in nest.stores[0].loads}
    taken = tuple(buffer for buffer in operands if buffer in read or buffer in firsts)
    return ir.TensorProgram(taken, tuple(results), body)
