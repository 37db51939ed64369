"""The cells that ONNX has a node for, and that node's weights."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from funcrnn.cell import Params
from funcrnn.compose.learned_state import NAME, LearnedState
from funcrnn.interop.errors import Refusal
from funcrnn.interop.network.layers import CELLS, NOISE_WRAPPERS, to_network
from funcrnn.interop.network.recurrence import Recurrence
from funcrnn.interop.onnx import layout
from funcrnn.quantized import Quantized, is_quantized

_MATRICES = {"W": "w", "R": "u"}


class StockCell(NamedTuple):
    cell: Any
    params: Params
    network: Recurrence


def stock_cell(cell: Any, params: Params) -> StockCell | None:
    """The cell as ONNX's own, if it is one. Without a key, these wrappers change no step."""
    while type(cell) in (LearnedState, *NOISE_WRAPPERS):
        cell = cell.layer
    if type(cell) not in CELLS.values():
        return None
    params = {name: params[name] for name in params if name != NAME}
    try:
        network = _network(cell, params, lambda matrix: np.asarray(matrix.values) * np.asarray(matrix.scales))
    except (Refusal, jax.errors.TracerArrayConversionError):
        return None
    return StockCell(cell, params, network) if layout.has_node(network) else None


def node_weights(node: layout.RecurrentNode, cells: Sequence[StockCell]) -> dict[str, Any]:
    """The node's weights by role. A quantised matrix is stored in 8 bits, and the graph multiplies it by its scales."""
    weights: dict[str, Any] = {role: np.asarray(array, np.float32) for role, array in node.weights.items()}
    for role, name in _MATRICES.items():
        if any(is_quantized(cell.params[name]) for cell in cells):
            directions = [
                _from_eight_bits(cell, role) if is_quantized(cell.params[name]) else plain
                for cell, plain in zip(cells, weights[role], strict=True)
            ]
            weights[role] = jnp.stack(directions)
    return weights


def _from_eight_bits(stock: StockCell, role: str) -> jax.Array:
    """The node's layout only moves numbers, so the values and the scales go through it one after the other."""

    def laid_out(part: Callable[[Quantized], np.ndarray]) -> np.ndarray:
        return layout.to_node([_network(stock.cell, stock.params, part)], backwards=False).weights[role][0]

    values = laid_out(lambda matrix: np.asarray(matrix.values, np.float32)).astype(np.int8)
    scales = laid_out(lambda matrix: np.broadcast_to(matrix.scales, matrix.shape))[:, :1]
    return jax.lax.convert_element_type(jnp.asarray(values), jnp.float32) * scales


def _network(cell: Any, params: Params, as_array: Callable[[Quantized], np.ndarray]) -> Any:
    arrays = {name: as_array(leaf) if is_quantized(leaf) else leaf for name, leaf in params.items()}
    return to_network(cell, arrays, "ONNX")
