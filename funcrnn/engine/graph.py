"""A jaxpr as a flat graph that can be cut into pieces, each of which can be evaluated on its own."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Container, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import jax
import jax.core
import jax.numpy as jnp
import numpy as np

if TYPE_CHECKING:
    import jax.extend.core as jex

PLAIN_CALLS = frozenset({"jit", "closed_call", "core_call", "eval_jaxpr"})
REMAT_CALLS = frozenset({"remat2", "checkpoint", "remat"})
# These carry derivative rules, so they are opened only once no more derivatives can be taken.
ALL_CALLS = PLAIN_CALLS | REMAT_CALLS | {"custom_jvp_call", "custom_vjp_call"}
# Their only effect is to name an axis of `shard_map`.
_MESH_CASTS = frozenset({"pvary", "psum_invariant"})
_LARGEST_EMBEDDED_INDEX = 1 << 14


class ClosesOverTracer(Exception):
    """A function that was traced on its own reads a traced value from outside."""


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
    def is_inexact(self) -> bool:
        return jnp.issubdtype(self.dtype, jnp.inexact)


@dataclass(frozen=True, eq=False)
class Node:
    primitive: jex.Primitive
    params: Mapping[str, Any]
    inputs: tuple[Var, ...]
    outputs: tuple[Var, ...]
    effects: frozenset[Any] = frozenset()

    @property
    def name(self) -> str:
        return self.primitive.name

    def apply(self, *arguments: Any, **changes: Any) -> list[Any]:
        results = self.primitive.bind(*arguments, **self.primitive.get_bind_params({**self.params, **changes}))
        return list(results) if self.primitive.multiple_results else [results]


@dataclass(frozen=True, eq=False)
class Graph:
    inputs: tuple[Var, ...]
    nodes: tuple[Node, ...]
    outputs: tuple[Var, ...]

    @functools.cached_property
    def producer(self) -> dict[Var, Node]:
        return {var: node for node in self.nodes for var in node.outputs}

    @functools.cached_property
    def effects(self) -> frozenset[Any]:
        return frozenset().union(*(node.effects for node in self.nodes))

    def downstream(self, sources: Iterable[Var]) -> set[Var]:
        """The sources, and everything computed from any of them."""
        reached = set(sources)
        for node in self.nodes:
            if not reached.isdisjoint(node.inputs):
                reached.update(node.outputs)
        return reached

    def upstream(self, targets: Iterable[Var], given: Container[Var] = (), *, effects: bool = False) -> list[Node]:
        """The nodes, in order, that compute the targets from what is given; with `effects`, those that have one too."""
        wanted = {var for var in targets if var not in given}
        nodes = []
        for node in reversed(self.nodes):
            if not wanted.isdisjoint(node.outputs) or (effects and node.effects):
                nodes.append(node)
                wanted.update(var for var in node.inputs if var not in given)
        return nodes[::-1]

    def between(self, inputs: Sequence[Var], outputs: Sequence[Var], *, effects: bool = False) -> Graph:
        return Graph(tuple(inputs), tuple(self.upstream(outputs, set(inputs), effects=effects)), tuple(outputs))

    def __call__(self, *arguments: Any, change: Callable[[Var, Any], Any] = lambda _, value: value) -> list[Any]:
        """The outputs. `change` sees each value as it is made, and may replace it."""
        given = dict(zip(self.inputs, arguments, strict=True))
        values = dict(given)
        for node in self.nodes:
            results = node.apply(*(values.get(var, var.constant) for var in node.inputs))
            made = zip(node.outputs, results, strict=True)
            values.update((var, change(var, result)) for var, result in made if var not in given)
        return [values.get(var, var.constant) for var in self.outputs]

    def opened(self, calls: Container[str] = ALL_CALLS) -> Graph:
        """The same function with these calls inlined (so without their derivative rules) and nothing done twice."""
        nodes: list[Node] = []
        renamed: dict[Var, Var] = {}
        for node in self.nodes:
            inputs = tuple(renamed.get(var, var) for var in node.inputs)
            outputs = _append(nodes, node.primitive, node.params, inputs, node.outputs, node.effects, calls)
            renamed.update(zip(node.outputs, outputs, strict=True))
        nodes, outputs = _without_repeats(nodes, [renamed.get(var, var) for var in self.outputs])
        return Graph(self.inputs, tuple(nodes), ()).between(self.inputs, outputs, effects=True)

    def fingerprint(self) -> Hashable:
        """Equal for two graphs only if they compute the same values. It ignores custom derivative rules."""
        graph = self.opened()
        number = {var: i for i, var in enumerate((*graph.inputs, *graph.producer))}

        def names(variables: Iterable[Var]) -> Hashable:
            return tuple(number[v] if v in number else (v.aval, _frozen(v.constant)) for v in variables)

        nodes = tuple((node.primitive, _frozen(dict(node.params)), names(node.inputs)) for node in graph.nodes)
        return tuple(var.aval for var in graph.inputs), nodes, names(graph.outputs)


def trace(function: Callable[..., Sequence[Any]], like: Sequence[Any]) -> Graph:
    """The graph of a flat function that closes over no tracer, at arguments shaped like `like` (avals or arrays)."""
    closed = jax.make_jaxpr(function)(*map(shaped_like, like))
    if any(isinstance(value, jax.core.Tracer) for value in closed.consts):
        raise ClosesOverTracer("a derivative rule in the step closes over a traced value")
    return _from_jaxpr(closed.jaxpr, [_constant(value) for value in closed.consts], ())


def trace_open(function: Callable[..., Sequence[Any]], like: Sequence[Any]) -> tuple[Graph, list[Any]]:
    """The graph of any flat function, and the arrays that it closes over, which become the graph's first inputs."""
    closed = jax.make_jaxpr(function)(*map(shaped_like, like))
    variables = [_constant(value) if _is_index(value) else Var(jax.typeof(value)) for value in closed.consts]
    captured = {var: value for var, value in zip(variables, closed.consts, strict=True) if var.constant is None}
    return _from_jaxpr(closed.jaxpr, variables, tuple(captured)), list(captured.values())


def shaped_like(value: Any) -> jax.ShapeDtypeStruct:
    aval = value if isinstance(value, jax.core.ShapedArray | jax.ShapeDtypeStruct) else jax.typeof(value)
    if isinstance(aval, jax.ShapeDtypeStruct):
        return aval
    if not aval.sharding.mesh.manual_axes:
        return jax.ShapeDtypeStruct(aval.shape, aval.dtype, weak_type=aval.weak_type)
    sharding = jax.NamedSharding(aval.sharding.mesh, jax.P())
    return jax.ShapeDtypeStruct(
        aval.shape, aval.dtype, weak_type=aval.weak_type, sharding=sharding, manual_axis_type=aval.manual_axis_type
    )


def reshaped(aval: Any, shape: Sequence[int]) -> Any:
    """`aval` with another shape and a strong type."""
    sharding = aval.sharding.update(spec=jax.P(*[None] * len(shape)))
    return aval.update(shape=tuple(shape), weak_type=False, sharding=sharding)


def varying_axes(aval: Any) -> frozenset[Any]:
    """The mesh axes along which a value differs, inside `shard_map`."""
    return aval.manual_axis_type.varying


def vary(array: Any, axes: Collection[Any]) -> Any:
    """Marks an array as differing along these mesh axes."""
    missing = tuple(axis for axis in axes if axis not in varying_axes(jax.typeof(array)))
    return jax.lax.pcast(array, missing, to="varying") if missing else array


def zeros(aval: Any) -> jax.Array:
    return vary(jnp.zeros(aval.shape, aval.dtype), varying_axes(aval))


def _is_literal(atom: Any) -> bool:
    return hasattr(atom, "val")


def _is_index(value: Any) -> bool:
    """Small discrete constants stay in the graph, where the lowering can see which columns they pick."""
    if isinstance(value, jax.core.Tracer):
        return False
    aval = jax.typeof(value)
    return (aval.dtype == jnp.bool_ or jnp.issubdtype(aval.dtype, jnp.integer)) and aval.size <= _LARGEST_EMBEDDED_INDEX


def _constant(value: Any) -> Var:
    return Var(jax.typeof(value), value)


def _from_jaxpr(jaxpr: Any, constants: Sequence[Var], captured: tuple[Var, ...]) -> Graph:
    inputs = tuple(Var(var.aval) for var in jaxpr.invars)
    nodes: list[Node] = []
    outputs = _inline(nodes, jaxpr, [*constants, *inputs], PLAIN_CALLS)
    return Graph((), tuple(nodes), ()).between((*captured, *inputs), outputs, effects=True)


def _inline(nodes: list[Node], jaxpr: Any, arguments: Sequence[Var], calls: Container[str]) -> Sequence[Var]:
    known = dict(zip((*jaxpr.constvars, *jaxpr.invars), arguments, strict=True))

    def read(atom: Any) -> Var:
        return Var(atom.aval, atom.val) if _is_literal(atom) else known[atom]

    for eqn in jaxpr.eqns:
        inputs, outputs = tuple(map(read, eqn.invars)), tuple(Var(var.aval) for var in eqn.outvars)
        effects = frozenset(() if eqn.primitive.name in _MESH_CASTS else eqn.effects)
        results = _append(nodes, eqn.primitive, eqn.params, inputs, outputs, effects, calls)
        known.update(zip(eqn.outvars, results, strict=True))
    return [read(atom) for atom in jaxpr.outvars]


def _append(
    nodes: list[Node],
    primitive: jex.Primitive,
    params: Mapping[str, Any],
    inputs: tuple[Var, ...],
    outputs: tuple[Var, ...],
    effects: frozenset[Any],
    calls: Container[str],
) -> Sequence[Var]:
    body = params.get("jaxpr", params.get("call_jaxpr")) if primitive.name in calls else None
    if body is None:
        nodes.append(Node(primitive, params, inputs, outputs, effects))
        return outputs
    return _inline(nodes, getattr(body, "jaxpr", body), [*_constants_of(body), *inputs], calls)


def _without_repeats(nodes: Sequence[Node], outputs: Sequence[Var]) -> tuple[list[Node], list[Var]]:
    first: dict[Hashable, Node] = {}
    same: dict[Var, Var] = {}
    for node in nodes:
        inputs = tuple(same.get(var, var) for var in node.inputs)
        names = tuple(var if var.constant is None else (var.aval, _frozen(var.constant)) for var in inputs)
        key = node if node.effects else (node.primitive, _frozen(dict(node.params)), names)
        kept = first.setdefault(key, Node(node.primitive, node.params, inputs, node.outputs, node.effects))
        same.update(zip(node.outputs, kept.outputs, strict=True))
    return list(first.values()), [same.get(var, var) for var in outputs]


def _constants_of(jaxpr: Any) -> list[Var]:
    return [_constant(value) for value in getattr(jaxpr, "consts", ())]


def _frozen(value: Any) -> Hashable:
    if hasattr(value, "eqns"):
        return _from_jaxpr(getattr(value, "jaxpr", value), _constants_of(value), ()).fingerprint()
    if isinstance(value, dict):
        return tuple((name, _frozen(item)) for name, item in sorted(value.items()))
    if isinstance(value, tuple | list):
        return tuple(map(_frozen, value))
    if isinstance(value, jax.Array) and jnp.issubdtype(value.dtype, jax.dtypes.prng_key):
        return _frozen(jax.random.key_data(value))
    if isinstance(value, float) or (hasattr(value, "shape") and hasattr(value, "__array__") and not callable(value)):
        return np.shape(value), np.asarray(value).tobytes()
    return object() if type(value).__hash__ is None else value
