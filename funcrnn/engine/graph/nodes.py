"""A step as a flat graph that can be cut into pieces, each of which can be evaluated on its own."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp

from funcrnn.engine.graph.operations import full_name
from funcrnn.engine.graph.reach import reachable

if TYPE_CHECKING:
    import jax.extend.core as jex


@dataclass(frozen=True, eq=False)
class Var:
    """A value in a graph. `constant` is set if it is known while tracing."""

    aval: Any
    constant: Any = None

    @property
    def shape(self) -> tuple[int, ...]:
        return self.aval.shape

    @property
    def dtype(self) -> Any:
        return self.aval.dtype

    @property
    def nbytes(self) -> int:
        return self.aval.size * self.dtype.itemsize

    @property
    def is_inexact(self) -> bool:
        return jnp.issubdtype(self.dtype, jnp.inexact)


@dataclass(frozen=True, eq=False)
class GraphNode:
    """One equation. `source_info` is JAX's: its `traceback` leads to the user's line.

    `partitionable` is the `jax.threefry_partitionable` under which a random operation was traced. It changes the draws.
    """

    primitive: jex.Primitive
    params: Mapping[str, Any]
    inputs: tuple[Var, ...]
    outputs: tuple[Var, ...]
    effects: frozenset[Any] = frozenset()
    source_info: Any = None
    partitionable: bool | None = None

    @functools.cached_property
    def name(self) -> str:
        return full_name(self.primitive.name, self.params)

    def as_traced(self) -> contextlib.AbstractContextManager[Any]:
        unset = self.partitionable is None
        return contextlib.nullcontext() if unset else jax.threefry_partitionable(self.partitionable)

    def apply(self, *arguments: Any, **changes: Any) -> list[Any]:
        from jax.extend.source_info_util import user_context  # on first use: `jax.extend` is slow to import

        with user_context(getattr(self.source_info, "traceback", None)), self.as_traced():
            results = self.primitive.bind(*arguments, **self.primitive.get_bind_params({**self.params, **changes}))
        return list(results) if self.primitive.multiple_results else [results]


class DotAxes(NamedTuple):
    """Those of one operand of a `dot_general`."""

    batch: tuple[int, ...]
    free: tuple[int, ...]
    summed: tuple[int, ...]


def dot_axes(node: GraphNode, side: int) -> DotAxes:
    summed, batch = (tuple(map(int, pair[side])) for pair in node.params["dimension_numbers"])
    return DotAxes(batch, tuple(i for i in range(len(node.inputs[side].shape)) if i not in batch + summed), summed)


def dot_sizes(node: GraphNode, side: int) -> list[int]:
    return [math.prod(node.inputs[side].shape[i] for i in group) for group in dot_axes(node, side)]


@dataclass(frozen=True, eq=False)
class StepGraph:
    inputs: tuple[Var, ...]
    nodes: tuple[GraphNode, ...]
    outputs: tuple[Var, ...]

    @functools.cached_property
    def producer(self) -> dict[Var, GraphNode]:
        return {var: node for node in self.nodes for var in node.outputs}

    @functools.cached_property
    def effects(self) -> frozenset[Any]:
        return frozenset().union(*(node.effects for node in self.nodes))

    @functools.cached_property
    def readers(self) -> dict[Var, list[GraphNode]]:
        readers: dict[Var, list[GraphNode]] = {}
        for node in self.nodes:
            for var in node.inputs:
                readers.setdefault(var, []).append(node)
        return readers

    @functools.cached_property
    def _position(self) -> dict[GraphNode, int]:
        return {node: i for i, node in enumerate(self.nodes)}

    def downstream(self, sources: Iterable[Var]) -> set[Var]:
        """The sources, and everything computed from any of them."""
        return reachable(sources, lambda var: (made for node in self.readers.get(var, ()) for made in node.outputs))

    def upstream(self, targets: Iterable[Var], given: Container[Var] = (), *, effects: bool = False) -> list[GraphNode]:
        """The nodes, in order, that compute the targets from what is given; with `effects`, those that have one too."""

        def producers(variables: Iterable[Var]) -> list[GraphNode]:
            return [self.producer[var] for var in variables if var in self.producer and var not in given]

        starts = producers(targets) + ([node for node in self.nodes if node.effects] if effects else [])
        return sorted(reachable(starts, lambda node: producers(node.inputs)), key=self._position.__getitem__)

    def frontier(self, targets: Sequence[Var], given: Container[Var]) -> list[Var]:
        """Those of the given values that are read on the way to the targets."""
        read = (var for node in self.upstream(targets, given) for var in node.inputs)
        return [var for var in dict.fromkeys((*targets, *read)) if var in given]

    def between(self, inputs: Sequence[Var], outputs: Sequence[Var], *, effects: bool = False) -> StepGraph:
        return StepGraph(tuple(inputs), tuple(self.upstream(outputs, set(inputs), effects=effects)), tuple(outputs))

    def __call__(self, *arguments: Any, apply: Callable[..., Iterable[Any]] = GraphNode.apply) -> list[Any]:
        """The outputs, with each node carried out by `apply(node, *operands)`."""
        given = dict(zip(self.inputs, arguments, strict=True))
        values = dict(given)
        for node in self.nodes:
            results = apply(node, *(values.get(var, var.constant) for var in node.inputs))
            made = zip(node.outputs, results, strict=True)
            values.update((var, result) for var, result in made if var not in given)
        return [values.get(var, var.constant) for var in self.outputs]
