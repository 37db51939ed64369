"""What a rule may ask of the graph beyond single nodes: to write a whole jaxpr, or a function in JAX."""

from __future__ import annotations

import abc
from collections.abc import Callable, Sequence
from typing import Any

import jax

from funcrnn.interop.onnx.write.graph import OnnxGraph


class InliningGraph(OnnxGraph, abc.ABC):
    @abc.abstractmethod
    def run(self, jaxpr: Any, arguments: Sequence[Any]) -> list[Any]:
        """Writes a jaxpr, and returns the values of its outputs."""

    def inline(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Writes a JAX function of pytrees of values."""
        like = jax.tree.map(lambda value: jax.ShapeDtypeStruct(value.shape, value.dtype), arguments)
        jaxpr, results = jax.make_jaxpr(function, return_shape=True)(*like)
        return jax.tree.structure(results).unflatten(self.run(jaxpr, jax.tree.leaves(arguments)))
