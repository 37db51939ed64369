"""Looks inside a step, for plots: the values of its gates, and the total gradient at the state that it makes."""

from __future__ import annotations

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from funcrnn.cell import Cell, Params, PyTree, State, call_step
from funcrnn.engine.graph.nodes import Var
from funcrnn.sequence.traced import TracedFunction


def giving_gates(cell: Cell) -> Cell:
    """A cell whose output is the result of each sigmoid in `cell`'s step."""
    return _Opened(cell, nudged=False)


def taking_nudges(cell: Cell) -> Cell:
    """A cell that takes `(x, nudges)`, and adds the nudges to its new state at the place where that is computed."""
    return _Opened(cell, nudged=True)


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
