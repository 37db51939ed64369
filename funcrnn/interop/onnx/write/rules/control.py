"""Loops and branches. Their bodies read what they close over from the graph around them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from funcrnn.interop.onnx.write.graph import OnnxValue
from funcrnn.interop.onnx.write.inlining import InliningGraph
from funcrnn.interop.onnx.write.rules.complex import Pair
from funcrnn.values import by_row

_FLAG, _COUNT = OnnxValue("", (), np.bool_), OnnxValue("", (), np.int64)


def _results(graph: InliningGraph, outputs: list[Any], kind: str, *inputs: Any, **attributes: Any) -> list[Any]:
    """A node's outputs as values like these, with two of them for each complex one."""

    def blank(like: Any) -> Any:
        if not jnp.issubdtype(like.dtype, jnp.complexfloating):
            return like
        return Pair(*[jax.ShapeDtypeStruct(like.shape, jnp.finfo(like.dtype).dtype)] * 2)

    leaves, structure = jax.tree.flatten(list(map(blank, outputs)))
    names = graph.node_of(len(leaves), kind, *jax.tree.leaves(inputs), **attributes)
    return structure.unflatten(OnnxValue(name, x.shape, x.dtype) for name, x in zip(names, leaves, strict=True))


def _body(graph: InliningGraph, inputs: list[Any], function: Callable[..., Any]) -> Any:
    leaves, structure = jax.tree.flatten(inputs)
    return graph.subgraph(leaves, lambda *values: jax.tree.leaves(function(*structure.unflatten(values))))


def _scan(graph: InliningGraph, arguments: list[Any], outputs: list[Any], params: Any) -> list[Any]:
    jaxpr = params["jaxpr"]
    # What is scanned over, or stacked, has one axis more outside the body than inside it.
    scanned = sum(
        len(jax.tree.leaves(x)[0].shape) > like.ndim for x, like in zip(arguments, jaxpr.in_avals, strict=True)
    )
    carried = sum(y.ndim == like.ndim for y, like in zip(outputs, jaxpr.out_avals, strict=True))
    fixed = len(arguments) - scanned - carried
    carry, xs = arguments[fixed : fixed + carried], arguments[fixed + carried :]
    clock = [] if xs else [graph.inline(lambda: jnp.arange(params["length"]))]  # Scan needs something to scan over
    steps = jax.tree.map(lambda x: OnnxValue("", x.shape[1:], x.dtype), xs + clock)
    body = _body(graph, carry + steps, lambda *own: graph.run(jaxpr, [*arguments[:fixed], *own[: carried + scanned]]))
    counts = {"input": len(jax.tree.leaves(steps)), "output": len(body.output) - len(jax.tree.leaves(carry))}
    backwards = {f"scan_{end}_directions": [1] * count for end, count in counts.items() if count and params["reverse"]}
    return _results(graph, outputs, "Scan", carry, xs, clock, body=body, num_scan_inputs=counts["input"], **backwards)


def _while(graph: InliningGraph, arguments: list[Any], outputs: list[Any], params: Any) -> list[Any]:
    first, second = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]

    def goes_on(carry: list[Any]) -> list[Any]:
        return graph.run(params["cond_jaxpr"], [*arguments[:first], *carry])

    def any_of(flags: list[Any]) -> Any:
        return graph.inline(jnp.any, *flags)

    def step(count: Any, flag: Any, *carry: Any) -> list[Any]:
        new = graph.run(params["body_jaxpr"], [*arguments[first:second], *carry])
        if params["cond_jaxpr"].out_avals[0].ndim:  # under `vmap`, the rows that have finished are held
            new = graph.inline(by_row, *goes_on(list(carry)), new, list(carry))
        return [any_of(goes_on(new)), *new]

    carry = arguments[second:]
    return _results(
        graph, outputs, "Loop", "", any_of(goes_on(carry)), carry, body=_body(graph, [_COUNT, _FLAG, *carry], step)
    )


def _cond(graph: InliningGraph, arguments: list[Any], outputs: list[Any], params: Any) -> list[Any]:
    index, *operands = arguments

    def from_branch(number: int) -> list[Any]:
        if number == len(params["branches"]) - 1:
            return graph.run(params["branches"][number], operands)
        then = _body(graph, [], lambda: graph.run(params["branches"][number], operands))
        otherwise, holds = _body(graph, [], lambda: from_branch(number + 1)), graph.inline(lambda k: k == number, index)
        return _results(graph, outputs, "If", holds, then_branch=then, else_branch=otherwise)

    return from_branch(0)


def _linear_solve(graph: InliningGraph, arguments: list[Any], outputs: list[Any], params: Any) -> list[Any]:
    """Of its four functions, only `solve` gives the value. Their constants come first, in turn."""
    counts = params["const_lengths"]
    first = counts.matvec + counts.vecmat
    return graph.run(params["jaxprs"].solve, arguments[first : first + counts.solve] + arguments[sum(counts) :])


CONTROL: dict[str, Callable[..., list[Any]]] = {
    "scan": _scan,
    "while": _while,
    "cond": _cond,
    "custom_linear_solve": _linear_solve,
}
