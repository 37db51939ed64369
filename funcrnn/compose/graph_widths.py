"""Infers the shapes that a graph's delayed wires hold, which its nodes need before any of them has run.

Shapes spread from the inputs. In a cycle that stops, and a node is tried with made-up widths for its unknown inputs.
Best is a node whose output is the same whatever they are, such as an affine layer; next, one that accepts the width of
its other inputs or a size that it mentions. Running the graph then checks the result.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from funcrnn.built_in import members
from funcrnn.cell import Layer, PyTree
from funcrnn.compose.graph_values import at_node, packed, picked
from funcrnn.compose.shapes import as_sequence, output_like
from funcrnn.compose.wiring import WireEnd, Wiring


def delayed_types(
    layers: Mapping[str, Layer], wiring: Wiring, widths: Mapping[WireEnd, int], inputs: Mapping[str, PyTree]
) -> dict[WireEnd, PyTree]:
    """The shape and type of each delayed source, for a batch of one."""
    known = jax.tree.map(lambda x: jax.ShapeDtypeStruct((1, *x.shape[1:]), jnp.result_type(x)), dict(inputs))

    def type_of(source: WireEnd) -> PyTree:
        if source.at(0) in widths:
            return jax.ShapeDtypeStruct((1, widths[source.at(0)]), jnp.float32)
        return picked(known, source) if source.node in known else None

    wanted = dict.fromkeys(source.at(0) for source in wiring.held)
    while missing := [source for source in wanted if type_of(source) is None]:
        pending = [(name, sources, tuple(map(type_of, sources))) for name, sources in wiring.feeds if name not in known]
        name, output = next(_deductions(layers, pending), (None, None))
        if name is None:
            raise ValueError(
                f"The width of {missing[0].at(1)} cannot be inferred: no layer in its cycle sets it. "
                f'Pass `widths={{"{missing[0]}": ...}}`.'
            )
        known[name] = output
    return {source: type_of(source) for source in wanted}


def _deductions(layers: Mapping[str, Layer], pending: list[Any]) -> Iterator[tuple[str, PyTree]]:
    """Nodes with their output types, the surest first."""
    for name, sources, inputs in pending:
        if all(x is not None for x in inputs):
            with at_node(name, sources, inputs):
                output = _output(layers[name], inputs)
            yield name, output
    for name, _, inputs in pending:
        output = _tried(layers[name], inputs, 2)
        if output is not None and output == _tried(layers[name], inputs, 3):
            yield name, output
    for name, _, inputs in pending:
        widths = [leaf.shape[-1] for leaf in _floating(inputs)] + _sizes(layers[name])
        for width in dict.fromkeys(widths):
            if (output := _tried(layers[name], inputs, width)) is not None:
                yield name, output


def _tried(layer: Layer, inputs: tuple[PyTree, ...], width: int) -> PyTree:
    """The layer's output if its unknown inputs had this width, or None if it would refuse them."""
    leading = next((leaf.shape[:-1] for leaf in _floating(inputs)), (1,))
    guess = jax.ShapeDtypeStruct((*leading, width), jnp.float32)
    try:
        return _output(layer, tuple(guess if x is None else x for x in inputs))
    except (TypeError, ValueError):
        return None


def _output(layer: Layer, inputs: tuple[PyTree, ...]) -> PyTree:
    def run(x: PyTree) -> PyTree:
        return output_like(layer, layer.init(jax.random.key(0), as_sequence(x)), x)

    return jax.tree.map(lambda y: jax.ShapeDtypeStruct(y.shape, y.dtype), jax.eval_shape(run, packed(inputs)))


def _floating(inputs: PyTree) -> list[Any]:
    return [leaf for leaf in jax.tree.leaves(inputs) if jnp.issubdtype(leaf.dtype, jnp.floating) and leaf.ndim > 1]


def _sizes(layer: Any) -> list[int]:
    own = [layer.size] if isinstance(getattr(layer, "size", None), int) else []
    return own + [size for member in members(layer) for size in _sizes(member)]
