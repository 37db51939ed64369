"""Runs a model as `unroll` does, and records what each of its cells holds at every step."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from funcrnn.cell import Cell, Layer, Params, PyTree, State
from funcrnn.compose.residual import Residual
from funcrnn.compose.stack import Stack
from funcrnn.sequence.arguments import as_layer
from funcrnn.sequence.bptt import paired_with_cotangents, paired_with_d_state
from funcrnn.sequence.inside import giving_gates, taking_nudges
from funcrnn.sequence.masking.wrappers import with_states
from funcrnn.sequence.timeline import Unrolling
from funcrnn.sequence.unroll import unroll

RunCell = Callable[[Unrolling, Cell, Params, PyTree, State], tuple[PyTree, State]]


class Record(NamedTuple):
    """Values of one cell, with leaves (B, T, ...). T and the mask are the cell's own, which a stride shortens."""

    cell: Cell
    values: PyTree
    mask: Any


Records = dict[tuple[str, ...], Record]
"""By the names that lead from the model to each cell, in running order."""


def recorded_states(layer: Any, params: Params, xs: PyTree, state: State, options: dict[str, Any]) -> Records:
    """The state that leaves each step."""
    records: Records = {}

    def run_cell(timeline: Unrolling, cell: Cell, params: Params, xs: PyTree, state: State) -> tuple[PyTree, State]:
        (ys, states), state = timeline.run(with_states(cell), params, xs, state)
        _record(records, timeline, cell, states)
        return ys, state

    _run_watched(layer, run_cell, params, xs, state, options)
    return records


def recorded_gates(layer: Any, params: Params, xs: PyTree, state: State, options: dict[str, Any]) -> Records:
    """The result of each sigmoid, in the order in which the step computes them."""
    records: Records = {}

    def run_cell(timeline: Unrolling, cell: Cell, params: Params, xs: PyTree, state: State) -> tuple[PyTree, State]:
        _record(records, timeline, cell, timeline.run(giving_gates(cell), params, xs, state)[0])
        return timeline.run(cell, params, xs, state)

    _run_watched(layer, run_cell, params, xs, state, options)
    return records


def recorded_gradients(
    layer: Any, params: Params, xs: PyTree, d_outputs: PyTree, state: State, d_state: State, options: dict[str, Any]
) -> Records:
    """The gradient at each new state: that of a nudge of zeros, which is added where the step computes the state."""
    records = recorded_states(layer, params, xs, state, options)

    def run_nudged(nudges: dict[tuple[str, ...], State]) -> Any:
        def run_cell(timeline: Unrolling, cell: Cell, params: Params, xs: PyTree, state: State) -> tuple[PyTree, State]:
            if timeline.names not in nudges:
                return timeline.run(cell, params, xs, state)
            own = _with_axes_exchanged(timeline, nudges[timeline.names])
            return timeline.run(taking_nudges(cell), params, (xs, own), state)

        ys, last = _run_watched(layer, run_cell, params, xs, state, options)
        pairs = paired_with_cotangents("d_outputs", ys, d_outputs)
        pairs += paired_with_d_state(last, d_state)
        return [result for result, _ in pairs], [cotangent for _, cotangent in pairs]

    def unless_integer(gradient: Any) -> Any:
        return None if gradient.dtype == jax.dtypes.float0 else gradient

    zeros = {names: jax.tree.map(jnp.zeros_like, record.values) for names, record in records.items()}
    _, pull_back, cotangents = jax.vjp(run_nudged, zeros, has_aux=True)
    gradients = jax.tree.map(unless_integer, pull_back(cotangents)[0])
    return {names: record._replace(values=gradients[names]) for names, record in records.items()}


def _record(records: Records, timeline: Unrolling, cell: Cell, values: PyTree) -> None:
    # For `last`, a cell with no state may run a second time, on one step.
    if timeline.has_time and jax.tree.leaves(values) and timeline.names not in records:
        records[timeline.names] = Record(cell, *_with_axes_exchanged(timeline, (values, timeline.mask)))


def _with_axes_exchanged(timeline: Unrolling, sequences: PyTree) -> PyTree:
    """From the call's layout to (B, T, ...), or back."""
    return jax.tree.map(lambda leaf: jnp.swapaxes(leaf, timeline.time_axis, 1), sequences)


def _run_watched(
    layer: Any, run_cell: RunCell, params: Params, xs: PyTree, state: State, options: dict[str, Any]
) -> tuple[PyTree, State]:
    # A plot runs once, so native code is not worth building. No value could be recorded from inside a checkpoint.
    options = options | {"backend": "scan", "checkpoint": None}
    return unroll(_WatchedLayer(as_layer(layer), run_cell), params, xs, state, **options)


class _WatchedLayer(Layer):
    """The layer, with `run_cell` in charge of each of its cells. It is no dataclass, so `unroll` does not `jit` it."""

    def __init__(self, layer: Layer, run_cell: RunCell) -> None:
        self.layer, self.run_cell = layer, run_cell

    def check_values(self, xs: PyTree, mask: Any) -> None:
        self.layer.check_values(xs, mask)

    def over_time(self, timeline: Any, params: Params, xs: PyTree, state: State) -> tuple[PyTree, State]:
        return _Watching(**vars(timeline), run_cell=self.run_cell).run(self.layer, params, xs, state)


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Watching(Unrolling):
    run_cell: RunCell

    def run(self, layer: Layer, params: Params, xs: PyTree, state: State) -> tuple[PyTree, State]:
        if not isinstance(layer, Cell) or isinstance(layer, Stack | Residual):
            return super().run(layer, params, xs, state)
        plain = Unrolling(**{field.name: getattr(self, field.name) for field in dataclasses.fields(Unrolling)})
        return self.run_cell(plain, layer, params, xs, state)
