"""Gives a step to a model that ends on its last step: each output is then that for the sequence so far."""

from __future__ import annotations

from funcrnn.cell import Cell, Layer, members
from funcrnn.compose.graph import CellGraph, LayerGraph
from funcrnn.compose.stack import CellStack, Stack
from funcrnn.layers.function import Function
from funcrnn.layers.pool import Last


def without_last(layer: Layer) -> Layer:
    if isinstance(layer, Last):
        return Function(lambda x: x)
    if type(layer) is not Stack and (type(layer) is not LayerGraph or _reads_the_end_early(layer)):
        return layer
    changed = layer.map_members(without_last)
    if not all(isinstance(member, Cell) for member in members(changed)):
        return changed
    return (CellStack if isinstance(layer, Stack) else CellGraph)(**vars(changed))


def _reads_the_end_early(graph: LayerGraph) -> bool:
    """Whether some node joins a last step to a sequence, whose every step would then depend on it."""
    layers, timeless = dict(graph.members), set[str]()
    for name, sources in graph.wiring.feeds:
        kinds = {source.node in timeless for source in sources}
        if len(kinds) > 1 or (isinstance(layers[name], LayerGraph) and _has_mixed_outputs(layers[name])):
            return True
        timeless.update([name] * (True in kinds or _holds_last(layers[name])))
    return False


def _has_mixed_outputs(graph: LayerGraph) -> bool:
    return len(graph.wiring.outputs) > 1 and _holds_last(graph)


def _holds_last(layer: Layer) -> bool:
    return isinstance(layer, Last) or any(map(_holds_last, members(layer)))
