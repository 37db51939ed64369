"""Gives a step to a model that ends on its last step: each output is then that for the sequence so far."""

from __future__ import annotations

import dataclasses

from funcrnn.built_in import members
from funcrnn.cell import Cell, Layer
from funcrnn.compose.graph import CellGraph, LayerGraph
from funcrnn.compose.stack import CellStack, Stack
from funcrnn.layers.conv import CausalConv, WholeConv
from funcrnn.layers.function import Function
from funcrnn.layers.pool import Last


def without_last(layer: Layer) -> Layer:
    """A model that joins a last step to a sequence is left as it is, since every step would depend on the end."""
    return layer if "joined" in _output_kinds(layer, {"sequence"}) else _with_step(layer)


def _with_step(layer: Layer) -> Layer:
    if isinstance(layer, Last):
        return Function(lambda x: x)
    if isinstance(layer, WholeConv) and layer.span == layer.stride == 1:  # it reads no other step
        return dataclasses.replace(CausalConv(**vars(layer)), padding="causal")
    if type(layer) not in (Stack, LayerGraph):
        return layer
    changed = layer.map_members(_with_step)
    if not all(isinstance(member, Cell) for member in members(changed)):
        return changed
    return (CellStack if isinstance(layer, Stack) else CellGraph)(**vars(changed))


def _output_kinds(layer: Layer, kinds: set[str]) -> set[str]:
    """From the `kinds` among its inputs. A value is a "sequence", its "end", or comes from the two "joined"."""
    if len(kinds) > 1 or "joined" in kinds:
        return {"joined"}
    if type(layer) is LayerGraph:
        layers, found = dict(layer.members), dict.fromkeys(layer.wiring.inputs, kinds)
        for name, sources in layer.wiring.feeds:
            found[name] = _output_kinds(layers[name], {kind for source in sources for kind in found[source.node]})
        return {kind for source in layer.wiring.outputs for kind in found[source.node]}
    if type(layer) is Stack:
        for member in members(layer):
            kinds = _output_kinds(member, kinds)
    return {"end"} if isinstance(layer, Last) else kinds
