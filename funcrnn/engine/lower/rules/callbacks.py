"""Python's callbacks, which the loop calls in their turn through the handler that JAX has for that."""

from __future__ import annotations

import functools
import logging
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.core
import numpy as np
from jax.interpreters import mlir

from funcrnn.engine.graph.loop import FlatFunction, Loop
from funcrnn.engine.graph.nodes import GraphNode, Var
from funcrnn.engine.graph.operations import CALLBACKS
from funcrnn.engine.lower.builder import Builder
from funcrnn.engine.lower.rules.routines import passed
from funcrnn.engine.lower.tensor import Value, converted, flat, grouped_like, whole
from funcrnn.engine.lower.types import is_key, parts_of
from funcrnn.engine.program import tensors as ir
from funcrnn.engine.runtime import handlers

_HANDLER = "xla_buffer_python_cpu_callback"
_INDEX = jax.core.ShapedArray((), ir.INT32)
_log = logging.getLogger(__name__)


def _callback(b: Builder, node: GraphNode, *operands: Value) -> list[Value]:
    """Even a pure one has an effect, since it may raise: that is how Equinox reports errors."""
    index = b.operand((), ir.INT32, functools.partial(_index_of, _OnBuffers(node)))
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


class _Passed:
    """How a value of the graph is passed: as a buffer for each of its parts, or as none if it is empty."""

    def __init__(self, var: Var) -> None:
        self.shape, self.dtype, self._is_key = var.shape, var.dtype, is_key(var.dtype)
        self._types, self._is_empty = parts_of(var.dtype), not var.aval.size

    def _parts(self, buffers: Iterator[Any]) -> list[np.ndarray]:
        return [np.empty(self.shape, own) if self._is_empty else np.asarray(next(buffers)) for own in self._types]

    def read(self, buffers: Iterator[Any]) -> np.ndarray:
        """Always a copy: the callback may keep it, and the loop will use the memory again. A key comes as its words."""
        parts = self._parts(buffers)
        if self._is_key:
            return np.stack(parts, -1)
        array = parts[0].astype(self.dtype)
        if len(parts) == 2:
            array.imag = parts[1]
        return array

    def write(self, buffers: Iterator[Any], result: np.ndarray, place: int) -> None:
        """A wrong result is refused in JAX's words."""
        dtype = result.dtype if result.dtype == self.dtype else jax.dtypes.canonicalize_dtype(result.dtype)
        for what, expected, actual in (("shape", self.shape, result.shape), ("dtype", self.dtype, dtype)):
            if actual != expected:
                values = f"Expected: {expected}, Actual: {actual}"
                raise RuntimeError(f"Incorrect output {what} for return value #{place}: {values}")
        parts = self._parts(buffers)
        for part, value in zip(parts, (np.real(result), np.imag(result)) if len(parts) == 2 else [result], strict=True):
            part[...] = value


class _OnBuffers:
    """The node's callback, as the handler calls it: with the buffers of its operands and then those of its results."""

    def __init__(self, node: GraphNode) -> None:
        self.node, self._device = node, jax.local_devices(backend="cpu")[0]
        self._inputs, self._outputs = ([*map(_Passed, variables)] for variables in (node.inputs, node.outputs))

    def __call__(self, _: Any, *buffers: Any) -> None:
        rest = iter(buffers)
        results = self._results([operand.read(rest) for operand in self._inputs])
        if len(results) != len(self._outputs):
            counts = f"Expected: {len(self._outputs)}, Actual: {len(results)}"
            raise RuntimeError(f"Mismatched number of outputs from callback. {counts}")
        for place, (output, result) in enumerate(zip(self._outputs, results, strict=True)):
            output.write(rest, result, place)

    def _results(self, arguments: Sequence[np.ndarray]) -> list[np.ndarray]:
        node = self.node
        if node.name.startswith("debug_"):
            return node.primitive.impl(*arguments, **node.params)
        with jax.default_device(self._device):
            try:
                return list(map(np.asarray, node.params["callback"](*jax.device_put(arguments, self._device))))
            except BaseException:
                _log.exception("jax.%s failed", node.name)
                raise


def _index_of(callback: _OnBuffers) -> jax.Array:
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

    def lower(context: Any, *, callback: _OnBuffers) -> list[Any]:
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
