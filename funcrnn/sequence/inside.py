"""Looks inside a step, for plots: the values of its gates, and the total gradient at the state that it makes."""

from __future__ import annotations

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from funcrnn.cell import Cell, Params, PyTree, State, call_step
from funcrnn.engine.trace.graph import Var
from funcrnn.sequence.arguments import as_layer, check_arguments
from funcrnn.sequence.bptt import bptt
from funcrnn.sequence.traced import TracedFunction
from funcrnn.sequence.unroll import unroll
from funcrnn.sequence.wrappers import with_states


def total_gradients(
    layer: Any, params: Params, xs: PyTree, d_outputs: PyTree, state: State, d_state: State, **options: Any
) -> State:
    """Like `bptt(...).states`, with what the rest of each step makes of the new state added: its output, above all."""
    cell = stepping_cell(layer)
    (_, states), _ = jax.eval_shape(lambda: unroll(with_states(cell), params, xs, state, **options))
    nudges = jax.tree.map(lambda leaf: jnp.zeros(leaf.shape, leaf.dtype), states)
    options |= {"batched": check_arguments(cell, xs, state, **options)[0].batched, "steps": None, "backend": "scan"}
    return bptt(_Nudged(cell), params, (xs, nudges), d_outputs, state, d_state=d_state, **options).inputs[1]


def gate_values(layer: Any, params: Params, xs: PyTree, state: State, **options: Any) -> list[jax.Array]:
    """The result of each sigmoid at every step, in the order in which the step computes them."""
    options["backend"] = "scan"
    return unroll(_Gates(stepping_cell(layer)), params, xs, state, **options)[0]


def stepping_cell(layer: Any) -> Cell:
    cell = as_layer(layer)
    if not isinstance(cell, Cell):
        raise TypeError(
            f"This plot needs a layer that has a step; received {layer!r}. "
            "Draw one direction at a time, with its own parameters and `reverse=True` for the backward one."
        )
    return cell


@dataclasses.dataclass(frozen=True)
class _Gates(Cell):
    """The cell with its gates for an output."""

    cell: Cell

    def initial_state(self, params: Params, x: PyTree) -> State:
        return self.cell.initial_state(params, x)

    def draw_noise(self, key: jax.Array, params: Params, x: PyTree, state: State) -> tuple[Cell, Params]:
        cell, params = self.cell.draw_noise(key, params, x, state)
        return _Gates(cell), params

    def step(self, params: Params, x: PyTree, state: State = None, *, key: jax.Array | None = None) -> tuple[Any, Any]:
        step = _traced(self.cell, params, x, state, key)
        graph, rows = step.graph, step.graph.outputs[0].shape[:1]
        varying = graph.downstream(step.arguments)
        sigmoids = [node.outputs[0] for node in graph.nodes if node.name == "logistic"]
        gates = [var for var in sigmoids if var in varying and var.shape[:1] == rows]
        values = dataclasses.replace(graph, outputs=(*gates, *graph.outputs))(*step.operands)
        return values[: len(gates)], step.structure.unflatten(values[len(gates) :])[1]


@dataclasses.dataclass(frozen=True)
class _Nudged(Cell):
    """Takes `(x, nudge)`, and adds the nudge to each leaf of the new state at the very place where it is computed."""

    cell: Cell

    def initial_state(self, params: Params, x: PyTree) -> State:
        return self.cell.initial_state(params, x[0])

    def draw_noise(self, key: jax.Array, params: Params, x: PyTree, state: State) -> tuple[Cell, Params]:
        cell, params = self.cell.draw_noise(key, params, x[0], state)
        return _Nudged(cell), params

    def step(self, params: Params, x: PyTree, state: State = None, *, key: jax.Array | None = None) -> tuple[Any, Any]:
        x, nudges = x[0], jax.tree.leaves(x[1])
        step = _traced(self.cell, params, x, state, key)
        places = jax.tree.leaves(step.structure.unflatten(step.graph.outputs)[1])
        pending = {k: nudge for k, nudge in enumerate(nudges) if jnp.issubdtype(nudge.dtype, jnp.inexact)}

        def add(var: Var, value: jax.Array) -> jax.Array:
            return sum((pending.pop(k) for k in list(pending) if places[k] is var), value)

        results = step.graph(*step.operands, apply=lambda node, *a: map(add, node.outputs, node.apply(*a)))
        y, new = step.structure.unflatten(results)
        # A leaf that the step only passes along, as a delay line does, is computed nowhere.
        leaves = [leaf + pending[k] if k in pending else leaf for k, leaf in enumerate(jax.tree.leaves(new))]
        return y, jax.tree.structure(new).unflatten(leaves)


def _traced(cell: Cell, params: Params, x: PyTree, state: State, key: jax.Array | None) -> TracedFunction:
    with jax.disable_jit():  # so that what an inner loop computes is in sight
        return TracedFunction(lambda x, state: call_step(cell, params, x, state, key), x, state)
