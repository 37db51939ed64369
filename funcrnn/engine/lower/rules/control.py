"""Loops and branches inside a step. These rules take whole values, since they only hand them on."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any

from funcrnn.engine.graph.jaxprs import graph_of, opened, scan_counts, trace
from funcrnn.engine.graph.loop import Loop, split
from funcrnn.engine.graph.nodes import GraphNode, StepGraph, Var
from funcrnn.engine.lower.tensor import Tensor, Value, apply, flat, mapped, whole
from funcrnn.engine.lower.types import parts_of
from funcrnn.engine.program import tensors as ir

if TYPE_CHECKING:
    from funcrnn.engine.lower.lowering import GraphLowering


def bodies_of(node: GraphNode) -> list[StepGraph]:
    """The graphs that a rule here lowers."""
    p = node.params
    if node.name == "optimization_barrier":
        return []
    if node.name == "funcrnn_loop":
        return [_own_loop(node.primitive, p["loop"], tuple(var.aval for var in node.inputs))]
    if node.name == "cond":
        platforms = p.get("branches_platforms")
        jaxprs = [p["branches"][_branch_for("cpu", platforms)]] if platforms else p["branches"]
    elif node.name == "while":
        jaxprs = [p["cond_jaxpr"], p["body_jaxpr"]]
    else:
        jaxprs = [p["jaxpr"] if node.name == "scan" else p["jaxprs"].solve]
    return [opened(graph_of(jaxpr)) for jaxpr in jaxprs]


@functools.lru_cache(maxsize=16)
def _own_loop(primitive: Any, loop: Loop, avals: tuple[Any, ...]) -> StepGraph:
    return opened(trace(primitive.in_plain_jax(loop), avals))


def differs_from_cpu(graph: StepGraph, platform: str) -> GraphNode | None:
    """A `lax.platform_dependent` that takes another branch there than the CPU's, which is the one that is lowered."""
    for node in graph.nodes:
        platforms = node.params.get("branches_platforms")
        if platforms and _branch_for(platform, platforms) != _branch_for("cpu", platforms):
            return node
        for body in bodies_of(node) if node.name in RULES else ():
            if found := differs_from_cpu(body, platform):
                return found
    return None


def _branch_for(platform: str, platforms: Sequence[Any]) -> int:
    return next((i for i, names in enumerate(platforms) if names is None or platform in names), -1)


def _temporary(var: Var) -> Value:
    return [whole(ir.Buffer(var.shape, dtype)) for dtype in parts_of(var.dtype)]


def _each(change: Callable[[Tensor], Tensor], values: Iterable[Value]) -> list[Value]:
    return [[change(tensor) for tensor in value] for value in values]


def _scan(b: GraphLowering, node: GraphNode, *operands: Value) -> list[Value]:
    (body,), length = bodies_of(node), node.params["length"]
    constants, carry, xs = split(operands, *scan_counts(node))
    constants, carry, xs = _each(b.stored, constants), _each(b.copy, carry), _each(b.stored, xs)
    ys, counter = [_temporary(var) for var in node.outputs[len(carry) :]], ir.Axis(length)

    def now(values: Iterable[Value]) -> list[Value]:
        return _each(lambda tensor: tensor.row(ir.Index.of(counter)), values)

    if length:
        with b.block(lambda inner: ir.Repeat(counter, ir.Index(length), inner, node.params["reverse"])):
            following, outputs = split(b.run(body, [*constants, *carry, *now(xs)]), len(carry))
            b.write_all(outputs, now(ys))
            b.assign(flat(carry), flat(following))
    return [*carry, *ys]


def _while(b: GraphLowering, node: GraphNode, *operands: Value) -> list[Value]:
    (condition, body), flag = bodies_of(node), ir.Buffer((), ir.BOOL)
    for_condition, for_body, carry = split(operands, node.params["cond_nconsts"], node.params["body_nconsts"])
    for_condition, for_body, carry = _each(b.stored, for_condition), _each(b.stored, for_body), _each(b.copy, carry)
    going = _temporary(condition.outputs[0])[0]  # Under `vmap`, one for each copy.

    def test() -> None:
        b.write_all(b.run(condition, [*for_condition, *carry]), [[going]])
        b.write(b.reduce("or", ir.BOOL, (), going.shape, lambda _, at: going.at(at)), whole(flag))

    def held(old: Tensor, new: Tensor) -> Tensor:
        which = going.spread(old.shape, range(len(going.shape)))
        return mapped(functools.partial(apply, "select"), old.dtype, which, old, b.readable(new))

    test()
    with b.block(lambda inner: ir.While(flag, inner)):
        following = flat(b.run(body, [*for_body, *carry]))
        b.assign(flat(carry), list(map(held, flat(carry), following)) if going.shape else following)
        test()
    return carry


def _cond(b: GraphLowering, node: GraphNode, which: Value, *operands: Value) -> list[Value]:
    branches, index, arguments = bodies_of(node), b.stored(which[0]), _each(b.stored, operands)
    if len(branches) == 1:
        return b.run(branches[0], arguments)
    results = [_temporary(var) for var in node.outputs]
    for i, branch in enumerate(branches):
        flag, value = ir.Buffer((), ir.BOOL), index.at([])
        chosen = apply("eq", value, i)
        if i == len(branches) - 1:  # XLA takes the last for an index out of range
            chosen = apply("or", apply("le", i, value), apply("lt", value, 0))
        b.nest((), lambda _: ir.Store(ir.Load(flag, ()), chosen))  # noqa: B023
        with b.block(functools.partial(ir.Branch, flag)):
            b.write_all(b.run(branch, arguments), results)
    return results


def _linear_solve(b: GraphLowering, node: GraphNode, *operands: Value) -> list[Value]:
    _, _, for_solve, _, right_side = split(operands, *node.params["const_lengths"])
    return b.run(bodies_of(node)[0], [*for_solve, *right_side])


RULES: dict[str, Callable[..., list[Value]]] = {
    "scan": _scan,
    "funcrnn_loop": lambda b, node, *operands: b.run(bodies_of(node)[0], operands),
    "while": _while,
    "cond": _cond,
    "custom_linear_solve": _linear_solve,
    "optimization_barrier": lambda b, _, *operands: _each(b.stored, operands),  # so a product is rounded by itself
}
