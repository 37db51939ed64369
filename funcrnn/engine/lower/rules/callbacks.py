"""Python's callbacks, which the loop calls in their turn through the handler that JAX has for that."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.core
import numpy as np
from jax.interpreters import mlir

from funcrnn.engine.graph.loop import FlatFunction, Loop
from funcrnn.engine.graph.nodes import GraphNode
from funcrnn.engine.graph.operations import CALLBACKS
from funcrnn.engine.lower.builder import Builder
from funcrnn.engine.lower.python_call import PythonCall
from funcrnn.engine.lower.rules.routines import passed
from funcrnn.engine.lower.tensor import Value, converted, flat, grouped_like, whole
from funcrnn.engine.lower.types import parts_of
from funcrnn.engine.program import tensors as ir
from funcrnn.engine.runtime import handlers

_HANDLER = "xla_buffer_python_cpu_callback"
_INDEX = jax.core.ShapedArray((), ir.INT32)


def _callback(b: Builder, node: GraphNode, *operands: Value) -> list[Value]:
    """Even a pure one has an effect, since it may raise: that is how Equinox reports errors."""
    index = b.operand((), ir.INT32, functools.partial(_index_of, PythonCall(node)))
    arguments = [passed(b, converted(b.readable(tensor), _passed_as(tensor.dtype))) for tensor in flat(operands)]
    types = [(var.shape, dtype) for var in node.outputs for dtype in parts_of(var.dtype)]
    results = [ir.Buffer(shape, _passed_as(dtype)) for shape, dtype in types]

    # An empty buffer has no place in memory, so Python makes its own.
    given, taken = (tuple(buffer for buffer in buffers if buffer.size) for buffers in (arguments, results))
    settings = handlers.settings_of(_HANDLER, given, taken, {"index": np.uint64(0)})
    b.body.append(ir.Call("callback", (passed(b, index), *given), taken, settings, has_effect=True))
    tensors = (converted(whole(buffer), dtype) for buffer, (_, dtype) in zip(results, types, strict=True))
    return grouped_like([parts_of(var.dtype) for var in node.outputs], tensors)


def _passed_as(dtype: np.dtype) -> np.dtype:
    return ir.UINT8 if dtype == ir.BOOL else dtype


def _index_of(callback: PythonCall) -> jax.Array:
    """Gives the callback to the program that XLA is building, which keeps it alive, and says where it is there."""
    index, effects = _index_primitive().bind(callback=callback), callback.node.effects
    return index + _fence_primitive().bind(declared=effects) if effects else index


def in_order(loop: Loop, run: FlatFunction) -> FlatFunction:
    """Makes ordered callbacks that follow the loop wait for its last state. `_index_of` waits for those before it."""

    def fenced(*operands: Any) -> Sequence[Any]:
        results = run(*operands)
        _fence_primitive().bind(*results[: loop.carries], declared=loop.body.effects)
        return results

    return fenced if loop.body.effects else run


@functools.cache
def _index_primitive() -> Any:
    from jax.extend.core import Primitive  # on first use: `jax.extend` is slow to import

    def lower(context: Any, *, callback: PythonCall) -> list[Any]:
        context.module_context.add_host_callback(callback)
        return [mlir.ir_constant(np.int32(len(context.module_context.host_callbacks) - 1))]

    primitive = Primitive("funcrnn_callback_index")
    primitive.def_abstract_eval(lambda **_: _INDEX)
    mlir.register_lowering(primitive, lower, cacheable=False)
    return primitive


@functools.cache
def _fence_primitive() -> Any:
    """Gives 0, once its operands are ready and the ordered effects before it have happened. Later ones wait for it."""
    from jax.extend.core import Primitive

    def lower(context: Any, *operands: Any, declared: Any) -> list[Any]:
        tokens = dict(context.tokens_in.items())
        if not tokens:
            return [mlir.ir_constant(np.int32(0))]
        types = jax.make_jaxpr(jax.lax.create_token)().out_avals * len(tokens)
        with_tokens = context.replace(avals_in=[*types, *context.avals_in], avals_out=[_INDEX, *types])
        call = jax.ffi.ffi_lowering(handlers.fence(), has_side_effect=True)
        zero, *later = call(with_tokens, *tokens.values(), *operands)
        context.set_tokens_out(mlir.TokenSet(dict(zip(tokens, later, strict=True))))
        return [zero]

    primitive = Primitive("funcrnn_fence")
    primitive.def_effectful_abstract_eval(lambda *_, declared: (_INDEX, declared))
    mlir.register_lowering(primitive, lower, cacheable=False)
    return primitive


RULES: dict[str, Callable[..., list[Value]]] = dict.fromkeys(CALLBACKS, _callback)
