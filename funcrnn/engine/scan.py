"""The engine's entrance for a user's own scan. JAX traces it, so its types, its errors and its caching are JAX's."""

from __future__ import annotations

import dataclasses
import os
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import jax.core
import jax.numpy as jnp

from funcrnn.engine import choose
from funcrnn.engine.graph.jaxprs import graph_of, scan_counts, trace_program
from funcrnn.engine.graph.loop import Loop
from funcrnn.engine.graph.nodes import GraphNode
from funcrnn.engine.run import EMPTY

# For each body, for as long as JAX keeps it in its cache of traces.
_LOOPS: weakref.WeakKeyDictionary[Any, dict[Hashable, Loop | str]] = weakref.WeakKeyDictionary()


class UserScan:
    """A call of `lax.scan`, traced once."""

    _structure: Any
    _concrete: list[Any]

    def __init__(self, call: Callable[[], Any], backend: str) -> None:
        def traced_results() -> list[Any]:
            leaves, self._structure = jax.tree.flatten(call())
            # `lax.scan` hands back a carry that never changes as it was given, so that it stays concrete.
            self._concrete = [None if isinstance(leaf, jax.core.Tracer) else leaf for leaf in leaves]
            return [leaf for leaf in leaves if isinstance(leaf, jax.core.Tracer)]

        self._backend = backend
        self._graph, self._captured = trace_program(traced_results)
        self._node = next((node for node in self._graph.nodes if node.name == "scan"), None)

    def __call__(self, around: Callable[[Loop, Callable[..., Any], Sequence[Any]], Sequence[Any]] | None = None) -> Any:
        """`around(loop, run, operands)` may run the steps in parts, each as `run(steps, *operands)`."""
        from funcrnn.engine.primitive.loop import loop_p  # on first use: `jax.extend` is slow to import

        node, loop = self._node, self._loop(jax.default_backend())
        if isinstance(loop, str) and self._backend in choose.NATIVE and loop != EMPTY:
            raise choose.refusal(self._backend, loop)

        def run(steps: int, *operands: Any) -> Sequence[Any]:
            assert node is not None
            if isinstance(loop, str):
                return node.apply(*operands, length=steps)
            results = loop_p.bind(
                *operands, loop=loop if steps == loop.steps else dataclasses.replace(loop, steps=steps)
            )
            return [_weak(a) if var.aval.weak_type else a for a, var in zip(results, node.outputs, strict=True)]

        def apply(own: GraphNode, *operands: Any) -> Sequence[Any]:
            if own is not node:
                return own.apply(*operands)
            if around:
                return around(_as_loop(own, self._backend), run, operands)
            return run(own.params["length"], *operands)

        results = zip(self._graph(*self._captured, apply=apply), self._graph.outputs, strict=True)
        made = (result if var.constant is None else jnp.asarray(result) for result, var in results)
        return self._structure.unflatten(next(made) if leaf is None else leaf for leaf in self._concrete)

    def describe(self, name: str, platform: str, devices: int) -> choose.LoopReport:
        return choose.describe(name, self._loop(platform), platform, devices)

    def _loop(self, platform: str) -> Loop | str:
        """The loop, or the reason why `lax.scan` itself runs."""
        if (node := self._node) is None:
            return EMPTY
        known, avals = _LOOPS.setdefault(node.params["jaxpr"], {}), tuple(var.aval for var in node.inputs)
        key = avals, node.params["length"], node.params["reverse"], self._backend, platform, os.environ.get("CC")
        if key not in known:
            known[key] = _loop_of(node, self._backend, platform)
        return known[key]


def _loop_of(node: GraphNode, backend: str, platform: str) -> Loop | str:
    if backend == "scan":
        return 'backend="scan" was asked for'
    body = graph_of(node.params["jaxpr"])
    if body.effects:
        return choose.side_effects(body)
    avals = [var.aval for var in (*node.inputs, *node.outputs)]
    if not all(isinstance(aval, jax.core.ShapedArray) for aval in avals):
        return "it works on something other than arrays"
    if not all(isinstance(size, int) for size in (node.params["length"], *(n for aval in avals for n in aval.shape))):
        return "the shapes are symbolic"
    if any(any(aval.sharding.spec) for aval in avals):
        return choose.PARTITIONED
    if not node.params["length"]:
        return EMPTY
    loop = _as_loop(node, backend)
    with loop.keeping_types():
        return (backend == "auto" and platform == "cpu" and choose.why_plain_scan(loop)) or loop


def _as_loop(node: GraphNode, backend: str) -> Loop:
    body, (constants, carries) = graph_of(node.params["jaxpr"]), scan_counts(node)
    leading = {var.shape[0] if var.shape else 1 for var in body.inputs[constants : constants + carries]}
    matrices = any(len(var.shape) > 1 for var in body.inputs[constants : constants + carries])
    return Loop(
        body=body,
        constants=constants,
        carries=carries,
        x_axes=(0,) * (len(body.inputs) - constants - carries),
        y_axes=(0,) * (len(body.outputs) - carries),
        rows=max(leading.pop(), 1) if len(leading) == 1 and matrices else 1,
        steps=node.params["length"],
        reverse=node.params["reverse"],
        backend=backend,
        reverse_mode=body,
    )


def _weak(array: Any) -> Any:
    return jax.lax.convert_element_type_p.bind(array, new_dtype=array.dtype, weak_type=True, sharding=None)
