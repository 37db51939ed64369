"""Recognises a matrix from `fr.quantize` in a graph, so that a backend can read its 8-bit values."""

from __future__ import annotations

from typing import NamedTuple

import jax.numpy as jnp

from funcrnn.engine.graph.nodes import GraphNode, StepGraph, Var
from funcrnn.engine.graph.operations import IDENTITIES
from funcrnn.quantized import MARK


class QuantizedBlock(NamedTuple):
    """`(values * scales)[rows, columns]`, or its transpose, for int8 `values` (D, N) and floating `scales` (N,)."""

    values: Var
    scales: Var
    rows: range
    columns: range
    transposed: bool = False


def quantized_block(graph: StepGraph, var: Var) -> QuantizedBlock | None:
    """What `var` is, if it is a quantised matrix, perhaps sliced, transposed or widened. The graph must be opened."""
    node = graph.producer.get(var)
    if node is None or len(var.shape) != 2:
        return None
    if node.name == "name" and node.params["name"] == MARK:
        return whole_quantized(graph, node.inputs[0])
    if node.name not in (*IDENTITIES, "convert_element_type", "transpose", "slice", "split"):
        return None
    block = quantized_block(graph, node.inputs[0])
    if block is None or node.name in IDENTITIES:
        return block
    if node.name == "convert_element_type":
        widens = jnp.issubdtype(var.dtype, jnp.floating) and var.dtype.itemsize > node.inputs[0].dtype.itemsize
        return block if widens or var.dtype == node.inputs[0].dtype else None
    if node.name == "transpose":
        return block._replace(transposed=block.transposed != (tuple(node.params["permutation"]) == (1, 0)))
    rows, columns = _slices(node, var)[:: -1 if block.transposed else 1]
    return block._replace(rows=block.rows[rows], columns=block.columns[columns])


def whole_quantized(graph: StepGraph, var: Var) -> QuantizedBlock | None:
    """What `var` is, if it is the product of a matrix's 8-bit values and its scales."""
    product = graph.producer.get(var)
    factors = [graph.producer.get(factor) for factor in product.inputs] if product and product.name == "mul" else []
    if [factor and factor.name for factor in factors] != ["convert_element_type", "broadcast_in_dim"]:
        return None
    widening, spreading = filter(None, factors)
    values, scales = widening.inputs[0], spreading.inputs[0]
    by_column = tuple(spreading.params["broadcast_dimensions"]) == (1,) and scales.shape == var.shape[1:]
    fits = values.dtype == jnp.int8 and values.shape == var.shape and by_column
    return QuantizedBlock(values, scales, range(var.shape[0]), range(var.shape[1])) if fits else None


def _slices(node: GraphNode, var: Var) -> list[slice]:
    if node.name == "slice":
        strides = node.params["strides"] or (1, 1)
        return list(map(slice, node.params["start_indices"], node.params["limit_indices"], strides))
    axis = node.params["axis"]
    start = sum(map(int, node.params["sizes"][: node.outputs.index(var)]))
    return [slice(start, start + var.shape[i]) if i == axis else slice(None) for i in range(2)]
