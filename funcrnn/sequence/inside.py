"""Looks inside a step, for plots: the values of its gates, and the total gradient at the state that it makes."""

from __future__ import annotations

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from funcrnn.cell import Cell, Params, PyTree, State, call_step
from funcrnn.engine.graph.nodes import Var
from funcrnn.sequence.arguments import as_layer, check_arguments
from funcrnn.sequence.bptt import bptt
from funcrnn.sequence.masking.wrappers import with_states
from funcrnn.sequence.traced import TracedFunction
from funcrnn.sequence.unroll import unroll


def total_gradients(
    layer: Any, params: Params, xs: PyTree, d_outputs: PyTree, state: State, d_state: State, **options: Any
) -> State:
    """Like `bptt(...).states`, with what the rest of each step makes of the new state added: its output, above all."""
    cell = stepping_cell(layer)
    (_, states), _ = jax.eval_shape(lambda: unroll(with_states(cell), params, xs, state, **options))
    nudges = jax.tree.map(lambda leaf: jnp.zeros(leaf.shape, leaf.dtype), states)
    options |= {"batched": check_arguments(xs, state, **options)[0].batched, "steps": None, "backend": "scan"}
    return bptt(_Opened(cell, True), params, (xs, nudges), d_outputs, state, d_state=d_state, **options).inputs[1]


def gate_values(layer: Any, params: Params, xs: PyTree, state: State, **options: Any) -> list[jax.Array]:
    """The result of each sigmoid at every step, in the order in which the step computes them."""
    options["backend"] = "scan"
    return unroll(_Opened(stepping_cell(layer), False), params, xs, state, **options)[0]


def stepping_cell(layer: Any) -> Cell:
    cell = as_layer(layer)
    if not isinstance(cell, Cell):
        raise TypeError(
            f"This plot needs a layer that has a step; received {layer!r}. "
            "Draw one direction at a time, with its own parameters and `reverse=True` for the backward one."
        )
    return cell


@dataclasses.dataclass(frozen=True)
class _Opened(Cell):
    """The cell with its gates for an output; or, if `nudged`, one that takes `(x, nudges)`."""

    cell: Cell
    nudged: bool

    def initial_state(self, params: Params, x: PyTree) -> State:
        return self.cell.initial_state(params, x[0] if self.nudged else x)

    def draw_noise(self, key: jax.Array, params: Params, x: PyTree, state: State) -> tuple[Cell, Params]:
        cell, params = self.cell.draw_noise(key, params, x[0] if self.nudged else x, state)
        return _Opened(cell, self.nudged), params

    def step(self, params: Params, x: PyTree, state: State = None, *, key: jax.Array | None = None) -> tuple[Any, Any]:
        x, nudges = x if self.nudged else (x, None)
        with jax.disable_jit():  # so that what an inner loop computes is in sight
            step = TracedFunction(lambda x, state: call_step(self.cell, params, x, state, key), x, state)
        return _nudged(step, nudges) if self.nudged else _gates(step)


def _gates(step: TracedFunction) -> tuple[Any, Any]:
    graph, rows = step.graph, step.graph.outputs[0].shape[:1]
    varying = graph.downstream(step.arguments)
    sigmoids = [node.outputs[0] for node in graph.nodes if node.name == "logistic"]
    gates = [var for var in sigmoids if var in varying and var.shape[:1] == rows]
    values = dataclasses.replace(graph, outputs=(*gates, *graph.outputs))(*step.operands)
    return values[: len(gates)], step.structure.unflatten(values[len(gates) :])[1]


def _nudged(step: TracedFunction, nudges: State) -> tuple[Any, Any]:
    """Adds a nudge to each leaf of the new state, at the very place where it is computed."""
    places = jax.tree.leaves(step.structure.unflatten(step.graph.outputs)[1])
    pending = {k: nudge for k, nudge in enumerate(jax.tree.leaves(nudges)) if jnp.issubdtype(nudge.dtype, jnp.inexact)}

    def add(var: Var, value: jax.Array) -> jax.Array:
        return sum((pending.pop(k) for k in list(pending) if places[k] is var), value)

    results = step.graph(*step.operands, apply=lambda node, *a: map(add, node.outputs, node.apply(*a)))
    y, new = step.structure.unflatten(results)
    # A leaf that the step only passes along, as a delay line does, is computed nowhere.
    leaves = [leaf + pending[k] if k in pending else leaf for k, leaf in enumerate(jax.tree.leaves(new))]
    return y, jax.tree.structure(new).unflatten(leaves)
