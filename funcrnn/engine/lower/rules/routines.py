"""Calls of native routines. A rewrite, which is written in JAX, makes one with `call`."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.core

from funcrnn.engine.graph.nodes import GraphNode
from funcrnn.engine.lower.builder import Builder
from funcrnn.engine.lower.tensor import Tensor, Value, flat, whole
from funcrnn.engine.program import tensors as ir

_NAME = "funcrnn_routine"


def call(
    routine: str,
    arguments: Sequence[jax.Array],
    results: Sequence[jax.ShapeDtypeStruct],
    settings: Sequence[int],
    is_divisible: bool = False,
) -> list[jax.Array]:
    """The results of an `ir.Call` on real arrays. This can only be traced."""
    types = tuple(jax.core.ShapedArray(result.shape, result.dtype) for result in results)
    return _primitive().bind(
        *arguments, routine=routine, settings=tuple(settings), types=types, is_divisible=is_divisible
    )


@functools.cache
def _primitive() -> Any:
    from jax.extend.core import Primitive  # on first use: `jax.extend` is slow to import

    primitive = Primitive(_NAME)
    primitive.multiple_results = True
    primitive.def_abstract_eval(lambda *_, types, **__: types)
    return primitive


def passed(b: Builder, tensor: Tensor) -> ir.Buffer:
    """A copy for a routine to read. A buffer that one touches is never updated in place or laid out anew."""
    buffer = ir.Buffer(tensor.shape, tensor.dtype)
    b.write(tensor, whole(buffer))
    return buffer


def _routine(b: Builder, node: GraphNode, *operands: Value) -> list[Value]:
    arguments = tuple(passed(b, tensor) for tensor in flat(operands))
    results = tuple(ir.Buffer(var.shape, var.dtype) for var in node.outputs)
    p = node.params
    b.body.append(ir.Call(p["routine"], arguments, results, p["settings"], is_divisible=p["is_divisible"]))
    return [[whole(buffer)] for buffer in results]


RULES: dict[str, Callable[..., list[Value]]] = {_NAME: _routine}
