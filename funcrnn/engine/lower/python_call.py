"""The Python side of a callback: from the loop's buffers to the user's function, and from its results back."""

from __future__ import annotations

import logging
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np

from funcrnn.engine.graph.nodes import GraphNode, Var
from funcrnn.engine.lower.types import is_key, parts_of

_log = logging.getLogger(__name__)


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


class PythonCall:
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
