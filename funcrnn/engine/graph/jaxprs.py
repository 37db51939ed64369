"""From functions and jaxprs to graphs: tracing, inlining, and telling whether two graphs are the same."""

from __future__ import annotations

import dataclasses
import functools
import os
import weakref
from collections.abc import Callable, Container, Hashable, Iterable, Sequence
from typing import Any, TypeVar

import jax
import jax.core
import jax.numpy as jnp
import numpy as np

from funcrnn.engine.graph.avals import shaped_like
from funcrnn.engine.graph.bodies import bodies_in, is_jaxpr
from funcrnn.engine.graph.internals import defining_function
from funcrnn.engine.graph.nodes import GraphNode, StepGraph, Var
from funcrnn.engine.graph.operations import ALL_CALLS, PLAIN_CALLS, REMAT_CALLS

# Their only effect is to name an axis of `shard_map`.
_MESH_CASTS = frozenset({"pvary", "psum_invariant"})
_UNDECLARED_EFFECTS = frozenset({"rng_uniform"})  # It draws anew at each call, with no key.
_CALLBACKS = frozenset({"DebugEffect", "OrderedDebugEffect", "IOEffect", "OrderedIOEffect"})
_JAX_FOLDER = os.path.dirname(jax.__file__) + os.sep
_LARGEST_EMBEDDED_INDEX = 1 << 14

Result = TypeVar("Result")


class ClosesOverTracer(Exception):
    """A function that was traced on its own reads a traced value from outside."""


def _remembered(function: Callable[[Any], Result]) -> Callable[[Any], Result]:
    """For as long as the argument lives. Each analysis asks again for the bodies inside a step, at every depth."""
    known: weakref.WeakKeyDictionary[Any, Result] = weakref.WeakKeyDictionary()

    @functools.wraps(function)
    def remembering(argument: Any) -> Result:
        if argument not in known:
            known[argument] = function(argument)
        return known[argument]

    return remembering


def trace(function: Callable[..., Sequence[Any]], like: Sequence[Any]) -> StepGraph:
    """The graph of a flat function that closes over no tracer, at arguments shaped like `like` (avals or arrays)."""
    closed = jax.make_jaxpr(function)(*map(shaped_like, like))
    if any(isinstance(value, jax.core.Tracer) for value in closed.consts):
        raise ClosesOverTracer("a derivative rule in the step closes over a traced value")
    return _from_jaxpr(closed.jaxpr, [_constant(value) for value in closed.consts], ())


def trace_open(function: Callable[..., Sequence[Any]], like: Sequence[Any]) -> tuple[StepGraph, list[Any]]:
    """The graph of any flat function, and the arrays that it closes over, which become the graph's first inputs."""
    closed = jax.make_jaxpr(function)(*map(shaped_like, like))
    # A copy: as long as JAX's own conversion of a NumPy array lives, JAX uses it again, even if the array has changed.
    variables = [Var(jax.typeof(value), np.array(value) if _is_index(value) else None) for value in closed.consts]
    captured = {var: value for var, value in zip(variables, closed.consts, strict=True) if var.constant is None}
    return _from_jaxpr(closed.jaxpr, variables, tuple(captured)), list(captured.values())


def opened(graph: StepGraph, calls: Container[str] = ALL_CALLS) -> StepGraph:
    """The same function with these calls inlined (so without their derivative rules) and nothing done twice."""
    return _wholly_opened(graph) if calls is ALL_CALLS else _opened(graph, calls)


def _opened(graph: StepGraph, calls: Container[str] = ALL_CALLS) -> StepGraph:
    nodes: list[GraphNode] = []
    renamed: dict[Var, Var] = {}
    for node in graph.nodes:
        outputs = _append(nodes, _reading(node, renamed), calls)
        renamed.update(zip(node.outputs, outputs, strict=True))
    outputs = [renamed.get(var, var) for var in graph.outputs]
    if "custom_vjp_call" in calls:  # Until then, two equal branches may differ in their derivative rules.
        nodes, outputs = _without_repeats(nodes, outputs)
    return StepGraph(graph.inputs, tuple(nodes), ()).between(graph.inputs, outputs, effects=True)


_wholly_opened = _remembered(_opened)


def with_rules_in_sight(graph: StepGraph) -> StepGraph:
    """The same function and derivative, in which only branches and JAX's own loops still hide a `custom_vjp`."""
    hiding = {*REMAT_CALLS, "funcrnn_loop"}
    return opened(graph, PLAIN_CALLS | hiding) if has_custom_vjp(n for n in graph.nodes if n.name in hiding) else graph


@_remembered
def fingerprint(graph: StepGraph) -> Hashable:
    """Equal for two graphs only if they compute the same values. It ignores custom derivative rules."""
    graph = opened(graph)
    number = {var: i for i, var in enumerate((*graph.inputs, *graph.producer))}

    def names(variables: Iterable[Var]) -> Hashable:
        return tuple(number[v] if v in number else (v.aval, frozen(v.constant)) for v in variables)

    nodes = tuple((operation_of(node), names(node.inputs)) for node in graph.nodes)
    # A set of one, since that keeps its hash, and a tuple would work it out again at every level of nesting.
    return frozenset([(tuple(var.aval for var in graph.inputs), nodes, names(graph.outputs))])


@_remembered
def graph_of(jaxpr: Any) -> StepGraph:
    """The graph of a jaxpr, closed or not, that is a parameter of a node."""
    inner, constants = getattr(jaxpr, "jaxpr", jaxpr), _constants_of(jaxpr)
    if len(constants) == len(inner.constvars):
        return _from_jaxpr(inner, constants, ())
    unbound = tuple(Var(var.aval) for var in inner.constvars)  # The node passes them among its operands.
    return _from_jaxpr(inner, unbound, unbound)


def inlined(jaxpr: Any, arguments: Sequence[Var]) -> tuple[list[GraphNode], Sequence[Var]]:
    """The nodes of a jaxpr with no constants that reads these values, and its results."""
    nodes: list[GraphNode] = []
    return nodes, _inline(nodes, jaxpr, arguments, PLAIN_CALLS)


def inner_nodes(node: GraphNode) -> list[GraphNode]:
    """All the nodes in a node's bodies and branches."""
    loop = node.params.get("loop") if node.name == "funcrnn_loop" else None
    bodies = [loop.body] if loop else map(graph_of, bodies_in(node.params))
    return [inner for body in bodies for inner in _all_nodes(body)]


@_remembered
def _all_nodes(graph: StepGraph) -> list[GraphNode]:
    return with_inner_nodes(graph.nodes)


def with_inner_nodes(nodes: Iterable[GraphNode]) -> list[GraphNode]:
    return [deep for node in nodes for deep in (node, *inner_nodes(node))]


def has_only_callbacks(graph: StepGraph) -> bool:
    """Whether it has no other effects. Those on references and named axes need rules of JAX's own."""
    return all(type(effect).__name__ in _CALLBACKS for node in _all_nodes(graph) for effect in node.effects)


def has_custom_vjp(nodes: Iterable[GraphNode]) -> bool:
    return any(node.name == "custom_vjp_call" for node in with_inner_nodes(nodes))


def scan_counts(node: GraphNode) -> tuple[int, int]:
    """The constants and the carries of a `scan`. The ranks tell, since JAX's parameters for them change."""
    body = node.params["jaxpr"]

    def unstacked(outer: Sequence[Var], inner: Sequence[Any]) -> int:
        return sum(len(a.shape) == len(b.aval.shape) for a, b in zip(outer, inner, strict=True))

    body = getattr(body, "jaxpr", body)
    carries = unstacked(node.outputs, body.outvars)
    return unstacked(node.inputs, body.invars) - carries, carries


def _is_index(value: Any) -> bool:
    """Small discrete constants stay in the graph, where the lowering can see which columns they pick."""
    if isinstance(value, jax.core.Tracer):
        return False
    aval = jax.typeof(value)
    return (aval.dtype == jnp.bool_ or jnp.issubdtype(aval.dtype, jnp.integer)) and aval.size <= _LARGEST_EMBEDDED_INDEX


def _constant(value: Any) -> Var:
    return Var(jax.typeof(value), value)


def _constants_of(jaxpr: Any) -> list[Var]:
    return [_constant(value) for value in getattr(jaxpr, "consts", ())]


def _from_jaxpr(jaxpr: Any, constants: Sequence[Var], captured: tuple[Var, ...]) -> StepGraph:
    inputs = tuple(Var(var.aval) for var in jaxpr.invars)
    nodes: list[GraphNode] = []
    outputs = _inline(nodes, jaxpr, [*constants, *inputs], PLAIN_CALLS)
    return StepGraph((), tuple(nodes), ()).between((*captured, *inputs), outputs, effects=True)


def _inline(
    nodes: list[GraphNode], jaxpr: Any, arguments: Sequence[Var], calls: Container[str], call: GraphNode | None = None
) -> Sequence[Var]:
    known = dict(zip((*jaxpr.constvars, *jaxpr.invars), arguments, strict=True))

    def read(atom: Any) -> Var:
        return Var(atom.aval, atom.val) if hasattr(atom, "val") else known[atom]

    for eqn in jaxpr.eqns:
        inputs, outputs = tuple(map(read, eqn.invars)), tuple(Var(var.aval) for var in eqn.outvars)
        effects = frozenset(() if eqn.primitive.name in _MESH_CASTS else eqn.effects)
        effects |= _UNDECLARED_EFFECTS & {eqn.primitive.name}
        partitionable = _is_partitionable(eqn) if eqn.primitive.name.startswith("random_") else None
        node = GraphNode(eqn.primitive, eqn.params, inputs, outputs, effects, (call or eqn).source_info, partitionable)
        known.update(zip(eqn.outvars, _append(nodes, node, calls), strict=True))
    return [read(atom) for atom in jaxpr.outvars]


def _is_partitionable(eqn: Any) -> bool:
    with eqn.ctx.manager:  # How the context holds its settings differs among versions of JAX.
        return jax.config.jax_threefry_partitionable  # pyright: ignore[reportAttributeAccessIssue]


def _append(nodes: list[GraphNode], node: GraphNode, calls: Container[str]) -> Sequence[Var]:
    if node.name == "device_put" and all(device is None for device in node.params["devices"]):
        return node.inputs  # Solvers such as `cg` pass their arguments through it, to nowhere.
    if node.primitive.name in calls:
        body = _body_of(node)
    else:
        body = _definition_of(node) if "custom_vjp_call" in calls else None
    if body is None:
        nodes.append(node)
        return node.outputs
    inner = getattr(body, "jaxpr", body)
    # JAX caches the bodies of calls, so in one of its own functions the tracebacks lead to whoever called it first.
    is_jaxs_own = _JAX_FOLDER in (inner.debug_info.func_src_info or "")
    return _inline(nodes, inner, [*_constants_of(body), *node.inputs], calls, node if is_jaxs_own else None)


def _body_of(call: GraphNode) -> Any:
    if call.name == "funcrnn_loop":
        loop = call.params["loop"]
        plain = jax.make_jaxpr(call.primitive.in_plain_jax(loop))  # pyright: ignore[reportAttributeAccessIssue]
        return plain(*(shaped_like(var.aval) for var in call.inputs)) if loop.reverse_mode is loop.body else None
    if call.name != "call_hi_primitive":
        return call.params.get("jaxpr", call.params.get("call_jaxpr"))
    # Later versions of JAX write `searchsorted` and others as such primitives, which expand into ordinary ones.
    if not all(isinstance(var.aval, jax.core.ShapedArray) for var in (*call.inputs, *call.outputs)):
        return None
    expand = functools.partial(call.primitive.to_lojax, **call.params)
    return jax.make_jaxpr(expand)(*(shaped_like(var.aval) for var in call.inputs))


def _definition_of(node: GraphNode) -> Any:
    """What another library's primitive is compiled as, if it is written in JAX. This too drops its other rules."""
    if node.name == "custom_vmap_call":
        return node.params["call"]
    if is_in_lax(node.primitive) or node.name.startswith("funcrnn_"):
        return None
    avals = tuple(var.aval for var in node.inputs)
    if node.effects or not all(isinstance(var.aval, jax.core.ShapedArray) for var in (*node.inputs, *node.outputs)):
        return None
    function = defining_function(node.primitive)
    home = getattr(getattr(function, "func", function), "__module__", None) or ""
    if function is None or home.startswith("jax."):
        return None
    return _traced_definition(function, node.primitive.multiple_results, tuple(node.params.items()), avals)


@functools.lru_cache(maxsize=256)  # A step of Diffrax has thousands of uses of a few dozen.
def _traced_definition(function: Any, gives_several: bool, params: Any, avals: Sequence[Any]) -> Any:
    def compiled(*operands: Any) -> list[Any]:
        results = function(*operands, **dict(params))
        return list(results) if gives_several else [results]

    traced = jax.make_jaxpr(compiled)(*map(shaped_like, avals))
    return None if traced.effects else traced


def is_in_lax(primitive: Any) -> bool:
    """Whether `jax.lax` offers it, or it is one of JAX's own that draw random numbers or add gradients."""
    return primitive in _lax_primitives() or primitive.name.startswith("random_") or primitive.name == "add_any"


@functools.cache
def _lax_primitives() -> frozenset[Any]:
    modules = jax.lax, jax.lax.linalg
    return frozenset(value for module in modules for name, value in vars(module).items() if name.endswith("_p"))


def _reading(node: GraphNode, renamed: dict[Var, Var]) -> GraphNode:
    return dataclasses.replace(node, inputs=tuple(renamed.get(var, var) for var in node.inputs))


def _without_repeats(nodes: Sequence[GraphNode], outputs: Sequence[Var]) -> tuple[list[GraphNode], list[Var]]:
    first: dict[Hashable, GraphNode] = {}
    same: dict[Var, Var] = {}
    for node in (_reading(node, same) for node in nodes):
        names = tuple(var if var.constant is None else (var.aval, frozen(var.constant)) for var in node.inputs)
        key = node if node.effects else (operation_of(node), names)
        same.update(zip(node.outputs, first.setdefault(key, node).outputs, strict=True))
    return list(first.values()), [same.get(var, var) for var in outputs]


def operation_of(node: GraphNode) -> Hashable:
    """What a node does to its operands, in a form that compares by value."""
    return node.primitive, frozen(dict(node.params)), node.partitionable


def frozen(value: Any) -> Hashable:
    """A parameter or a constant, in a form that compares by value."""
    if is_jaxpr(value):
        return fingerprint(graph_of(value))
    if isinstance(value, dict):
        return tuple((name, frozen(item)) for name, item in sorted(value.items()))
    if isinstance(value, tuple | list):
        return tuple(map(frozen, value))
    if isinstance(value, jax.Array) and jnp.issubdtype(value.dtype, jax.dtypes.prng_key):
        return frozen(jax.random.key_data(value))
    if isinstance(value, float) or (hasattr(value, "shape") and hasattr(value, "__array__") and not callable(value)):
        return np.shape(value), np.asarray(value).tobytes()
    return object() if type(value).__hash__ is None else value
