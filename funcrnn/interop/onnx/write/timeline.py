"""`unroll` as it is traced for ONNX: a stock cell is one operator, and any other cell a plain scan."""

from __future__ import annotations

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.lax import index_in_dim

from funcrnn.built_in import members
from funcrnn.cell import Cell, Layer, Params, PyTree, State, call_step
from funcrnn.compose.direction import Bidirectional
from funcrnn.compose.members import entries, masked
from funcrnn.interop.onnx import layout
from funcrnn.interop.onnx.write.primitive import operator
from funcrnn.interop.onnx.write.stock import StockCell, node_weights, stock_cell
from funcrnn.layers.base import Stateless
from funcrnn.layers.conv import Conv
from funcrnn.quantized import dequantized
from funcrnn.sequence.masking.padding import Mixing
from funcrnn.sequence.states import first_state
from funcrnn.sequence.timeline import Unrolling
from funcrnn.sequence.traced import TracedFunction
from funcrnn.values import by_row

Results = tuple[PyTree, State]


@dataclasses.dataclass(frozen=True)
class OnnxTimeline(Unrolling):
    """Sequences are (T, B, ...), the only layout that onnxruntime runs.

    Attributes:
        has_gaps: whether a mask may be other than one of `lengths`, which is all that a recurrent node takes.
        only_scans: whether a stock cell is a scan too.
        finished: the results of the members, by their `names`, that a bidirectional node has already computed.
    """

    has_gaps: bool = False
    only_scans: bool = False
    finished: dict[tuple[str, ...], Results] = dataclasses.field(default_factory=dict)

    def run(self, layer: Layer, params: Params, xs: PyTree, state: State) -> Results:
        if self.names in self.finished:
            return self.finished[self.names]
        if type(layer) is Bidirectional:
            return layer.over_time(self._with_both_directions(layer, params, xs, state), params, xs, state)
        # A cell's own way over time is there for speed, and may not take a free length. A convolution's is one node.
        if isinstance(layer, Cell) and not members(layer) and not isinstance(layer, Conv | Stateless):
            return self.loop(layer, params, xs, state)
        return layer.over_time(self, params, xs, state)

    def loop(self, cell: Cell, params: Params, xs: PyTree, state: State, chunked: Any = None) -> Results:
        state = self._first_state(cell, params, xs, state)
        if stock := self._stock(cell, params):
            return self._node([stock], xs, [state])[0]
        params = dequantized(params)  # once, and not at each step
        if self.mask is not None and self._mixes_rows(cell, params, xs, state):
            return super().loop(cell, params, xs, state)  # which fills the padded rows exactly as `unroll` does

        def step(state: State, inputs: tuple[PyTree, Any]) -> tuple[State, PyTree]:
            y, new = call_step(cell, params, inputs[0], state, None)
            return new if self.mask is None else by_row(inputs[1], new, state), y

        if jax.tree.leaves(state):
            state, ys = jax.lax.scan(step, state, (xs, self.mask), reverse=self.reverse)
        else:
            ys = jax.vmap(lambda x: call_step(cell, params, x, state, None)[0])(xs)
        return masked(self, ys), state

    def _first_state(self, cell: Cell, params: Params, xs: PyTree, state: State) -> State:
        return first_state(cell, params, _like_a_step(xs), state, self.rows, None)

    def _mixes_rows(self, cell: Cell, params: Params, xs: PyTree, state: State) -> bool:
        step = TracedFunction(lambda x, state: call_step(cell, params, x, state, None), _like_a_step(xs), state)
        return Mixing.of(step, self.rows).anywhere

    def _stock(self, cell: Any, params: Params) -> StockCell | None:
        if self.only_scans or (self.has_gaps and self.mask is not None):
            return None
        return stock_cell(cell, params)

    def _with_both_directions(self, layer: Bidirectional, params: Params, xs: PyTree, state: State) -> OnnxTimeline:
        cells: dict[str, Any] = {"forward": layer.forward_layer, "backward": layer.backward_layer}
        own = entries(layer, cells, params, state)
        stock: list[Any] = [self._stock(cell, own[name][0]) for name, cell in cells.items()]
        if self.reverse or not all(stock) or not layout.fit_one_node(*(cell.network for cell in stock)):
            return self
        states = [self._first_state(cell, own[name][0], xs, own[name][1]) for name, cell in cells.items()]
        results = zip(cells, self._node(stock, xs, states), strict=True)
        return dataclasses.replace(self, finished={(*self.names, name): result for name, result in results})

    def _node(self, cells: list[StockCell], xs: jax.Array, states: list[State]) -> list[Results]:
        """One RNN, GRU or LSTM node, and the results of each of its directions."""
        node, size = layout.to_node([cell.network for cell in cells], backwards=self.reverse), cells[0].network.size
        weights = node_weights(node, cells)
        firsts = [jnp.stack(parts) for parts in zip(*map(jax.tree.leaves, states), strict=True)]
        lengths = "" if self.mask is None else self.mask.sum(0, jnp.int32)
        inputs = [xs, weights["W"], weights["R"], weights.get("B", ""), lengths, *firsts]
        shapes = [(self.steps, len(cells), self.rows, size), *(first.shape for first in firsts)]
        # OpenVINO ignores the lengths of a node that has no `clip`.
        attributes = node.attributes if self.mask is None else {"clip": layout.NO_CLIP} | node.attributes
        ys, *lasts = operator(
            node.operator,
            inputs,
            [(shape, firsts[0].dtype) for shape in shapes],
            name=".".join(self.names) or cells[0].network.kind,
            **attributes,
        )
        results = []
        for direction, state in enumerate(states):
            last = jax.tree.structure(state).unflatten(index_in_dim(part, direction, 0, False) for part in lasts)
            own = index_in_dim(ys, direction, 1, False)
            own, last = self._with_nan_kept(xs, state, own, last, backwards=self.reverse or direction == 1)
            # onnxruntime zeroes the state of a row with no steps.
            last = last if self.mask is None else by_row(self.mask.any(0), last, state)
            results.append((own, last))
        return results

    def _with_nan_kept(self, xs: jax.Array, first: State, ys: jax.Array, last: State, *, backwards: bool) -> Results:
        """onnxruntime's nodes turn a NaN into a number. So it is added back, to all that follows it in its row."""
        at_steps, at_start = masked(self, _nan_or_zero(xs)), _nan_or_zero(jax.tree.leaves(first)[0])
        so_far = at_start + jax.lax.cumsum(at_steps, 0, reverse=backwards)
        at_end = at_start + at_steps.sum(0)
        return ys + masked(self, so_far), jax.tree.map(lambda part: part + at_end, last)


def _nan_or_zero(x: jax.Array) -> jax.Array:
    """(..., 1): NaN where the last axis has one. An infinite input only saturates a gate, and gives 0."""
    shape = (*x.shape[:-1], 1)
    (size,) = operator("ReduceL1", [x], [(shape, x.dtype)], axes=[-1])
    (has_nan,) = operator("IsNaN", [size], [(shape, np.dtype(bool))])
    return jnp.where(has_nan, size, np.zeros((), x.dtype))


def _like_a_step(xs: PyTree) -> PyTree:
    return jax.tree.map(lambda leaf: jnp.zeros(leaf.shape[1:], leaf.dtype), xs)
