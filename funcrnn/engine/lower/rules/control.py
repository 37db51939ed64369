"""Loops and branches inside a step. These rules take whole values, since they only hand them on."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from funcrnn.engine.graph.jaxprs import graph_of, opened, scan_counts, trace
from funcrnn.engine.graph.loop import Loop, split
from funcrnn.engine.graph.nodes import GraphNode, StepGraph, Var
from funcrnn.engine.graph.operations import CALLBACKS
from funcrnn.engine.lower.builder import Builder, GraphBuilder
from funcrnn.engine.lower.rules import selection
from funcrnn.engine.lower.tensor import Tensor, Value, apply, flat, grouped_like, mapped, whole
from funcrnn.engine.lower.types import parts_of
from funcrnn.engine.program import tensors as ir

# LAPACK repeats these until they converge, which on an infinite number they may never do.
_ITERATIVE = frozenset({"svd", "eig", "eigh", "schur"})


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


def _temporary(b: Builder, var: Var) -> Value:
    return [b.temporary(var.shape, dtype) for dtype in parts_of(var.dtype)]


def _each(change: Callable[[Tensor], Tensor], values: Iterable[Value]) -> list[Value]:
    return [[change(tensor) for tensor in value] for value in values]


def _with_carry(b: Builder, operands: Sequence[Value], before: int, carries: int) -> list[list[Value]]:
    """What comes before a loop's carry; the carry, in buffers that the loop may overwrite; and what comes after."""
    first, carry, last = split(operands, before, carries)
    start = len(flat(first))
    tensors = flat([*_each(b.stored, first), *carry, *_each(lambda tensor: b.stored(b.readable(tensor)), last)])
    return split(grouped_like(operands, b.taken(tensors, range(start, start + len(flat(carry))))), before, carries)


def _hoisted(
    b: GraphBuilder, body: StepGraph, constants: Sequence[Value], surely_runs: bool
) -> tuple[StepGraph, list[Value]]:
    """Does, before a loop, the work that is the same at each turn. Gives the rest of the body, and its constants.

    The body may never run, so whatever might fail or never end stays. So does work on literals alone, which the
    generator folds.
    """
    risky = {*RULES, *CALLBACKS, *(() if surely_runs else _ITERATIVE)}
    given, changing = split(body.inputs, len(constants))
    staying = (node for node in body.nodes if node.effects or node.name in risky)
    varying = body.downstream([*changing, *(var for node in staying for var in node.outputs)])
    fixed = body.downstream(given) - varying
    rest = StepGraph((), tuple(body.upstream(body.outputs, fixed, effects=True)), body.outputs)
    read = [var for var in dict.fromkeys((*rest.readers, *body.outputs)) if var in fixed]
    values = b.run_with_edits(body.between(given, read), constants)
    return dataclasses.replace(rest, inputs=(*read, *changing)), _each(b.stored, values)


def _scan(b: GraphBuilder, node: GraphNode, *operands: Value) -> list[Value]:
    (body,), length = bodies_of(node), node.params["length"]
    constants, carry, xs = split(operands, *scan_counts(node))
    body, constants = _hoisted(b, body, constants, surely_runs=length > 0)
    constants, carry, xs = _with_carry(b, [*constants, *carry, *xs], len(constants), len(carry))
    ys, counter = [_temporary(b, var) for var in node.outputs[len(carry) :]], ir.Axis(length)

    def now(values: Iterable[Value]) -> list[Value]:
        return _each(lambda tensor: tensor.row(ir.Index.of(counter)), values)

    if length:
        with b.block(lambda inner: ir.Repeat(counter, ir.Index(length), inner, node.params["reverse"])):
            results = b.run_with_edits(body, [*constants, *carry, *now(xs)], owned=flat(carry))
            following, outputs = split(results, len(carry))
            b.write_all(outputs, now(ys))
            b.assign(flat(carry), flat(following))
    return [*carry, *ys]


def _while(b: GraphBuilder, node: GraphNode, *operands: Value) -> list[Value]:
    (condition, body), flag = bodies_of(node), ir.Buffer((), ir.BOOL)
    for_condition, for_body, carry = split(operands, node.params["cond_nconsts"], node.params["body_nconsts"])
    body, for_body = _hoisted(b, body, for_body, surely_runs=False)
    operands = (*for_condition, *for_body, *carry)
    constants, carry, _ = _with_carry(b, operands, len(operands) - len(carry), len(carry))
    for_condition, for_body = split(constants, len(for_condition))
    (going,) = _temporary(b, condition.outputs[0])  # Under `vmap`, one for each copy.

    def test() -> None:
        b.write_all(b.run_with_edits(condition, [*for_condition, *carry]), [[going]])
        b.write(b.reduce("or", ir.BOOL, (), going.shape, lambda _, at: going.at(at)), whole(flag))

    def held(old: Tensor, new: Tensor) -> Tensor:
        which = going.spread(old.shape, range(len(going.shape)))
        in_place = selection.of_one_table(b, which, [old, new])
        return in_place or mapped(selection.select, old.dtype, which, old, b.readable(new))

    test()
    with b.block(lambda inner: ir.While(flag, inner)):
        # A copy that has ended keeps its old carry, so the body must leave that as it is.
        following = flat(b.run_with_edits(body, [*for_body, *carry], owned=() if going.shape else flat(carry)))
        b.assign(flat(carry), list(map(held, flat(carry), following)) if going.shape else following)
        test()
    return carry


def _cond(b: GraphBuilder, node: GraphNode, which: Value, *operands: Value) -> list[Value]:
    branches, arguments = bodies_of(node), _each(b.stored, operands)
    if len(branches) == 1:
        return _call(b, branches[0], arguments)
    index = b.stored(which[0]).at([])
    last = len(branches) - 1
    index = apply("select", apply("lt", index, 0), index, last)  # XLA takes the last for any index out of range
    flags = [b.flag(selection.is_chosen(index, i, last)) for i in range(len(branches))]

    lowered = []
    for branch in branches:
        with b.captured() as work:
            outputs = _call(b, branch, arguments)
        lowered.append((work, flat(outputs)))

    # A result stays in a table that some branch hands on. Then that branch has nothing to copy.
    free, results = {b.table_of(tensor) for tensor in flat(arguments)} - {None}, []
    for choices in zip(*(outputs for _, outputs in lowered), strict=True):
        table = next((tensor.buffer for tensor in choices if tensor.buffer in free), None)
        free.discard(table)
        results.append(whole(table) if table else b.temporary(choices[0].shape, choices[0].dtype))

    for flag, (work, outputs) in zip(flags, lowered, strict=True):
        with b.block(functools.partial(ir.Branch, flag)):
            b.body.extend(work)
            b.assign(results, outputs)
    return grouped_like([parts_of(var.dtype) for var in node.outputs], results)


def _call(b: GraphBuilder, graph: StepGraph, arguments: Sequence[Value]) -> list[Value]:
    """A graph that runs at most once, and so may overwrite the tables that it is given."""
    return b.run_with_edits(graph, arguments, owned=filter(b.table_of, flat(arguments)))


def _linear_solve(b: GraphBuilder, node: GraphNode, *operands: Value) -> list[Value]:
    _, _, for_solve, _, right_side = split(operands, *node.params["const_lengths"])
    return _call(b, bodies_of(node)[0], [*for_solve, *right_side])


RULES: dict[str, Callable[..., list[Value]]] = {
    "scan": _scan,
    "funcrnn_loop": lambda b, node, *operands: _call(b, bodies_of(node)[0], operands),
    "while": _while,
    "cond": _cond,
    "custom_linear_solve": _linear_solve,
    "optimization_barrier": lambda b, _, *operands: _each(b.stored, operands),  # so a product is rounded by itself
}
