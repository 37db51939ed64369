"""Collects layers and wires, and makes a stack of them if they form a chain, or else a graph."""

from __future__ import annotations

import itertools
import re
from typing import Any, NamedTuple

from funcrnn.cell import Layer, Params
from funcrnn.compose.graph import graph
from funcrnn.compose.members import present
from funcrnn.interop.errors import Refusal
from funcrnn.interop.network.parts import Part, stacked
from funcrnn.interop.network.tensors import Shape

MAX_NODES = 2000


class KerasTensor(NamedTuple):
    """A Keras tensor: the wire that carries it, its shape without the batch axis, and the wire of its mask."""

    wire: str
    shape: Shape
    mask: str | None = None
    tokens: bool = False

    @property
    def has_time(self) -> bool:
        return self.tokens or len(self.shape) > 1

    @property
    def width(self) -> int:
        if self.shape[-1] is None:
            raise Refusal("the width of its input is not recorded; give the model an `Input`, and save it again")
        return self.shape[-1]


class BuiltNode(NamedTuple):
    layer: Layer
    params: Params
    sources: tuple[str, ...]
    ports: int


class ModelBuilder:
    def __init__(self) -> None:
        self.nodes: dict[str, BuiltNode] = {}
        self.inputs: list[str] = []
        self._owners: dict[str, Any] = {}

    def add_input(self, name: str) -> str:
        self.inputs.append(self._fresh(name))
        return self.inputs[-1]

    def add(self, name: str, part: Part, *sources: str, owner: Any = None, ports: int = 1) -> str:
        """The new node's name. Nodes with one `owner` share their parameters."""
        if len(self.nodes) >= MAX_NODES:
            raise Refusal(f"it unfolds to more than the limit of {MAX_NODES:,} layers")
        name = self._fresh(name)
        self.nodes[name] = BuiltNode(*part, sources, ports)
        if owner is not None and part[1]:
            self._owners[name] = owner
        return name

    def bypass(self, skipped: str) -> None:
        """Gives the readers of a node its input."""
        (source,) = self.nodes[skipped].sources
        for name, node in self.nodes.items():
            self.nodes[name] = node._replace(sources=tuple(source if w == skipped else w for w in node.sources))

    def finish(self, outputs: list[str]) -> Part:
        read = set(outputs)
        for name in reversed(self.nodes):
            if name in read or any(f"{name}.{port}" in read for port in range(self.nodes[name].ports)):
                read |= set(self.nodes[name].sources)
        used = {wire.partition(".")[0] for wire in read}
        nodes = {name: node for name, node in self.nodes.items() if name in used}
        if not nodes:
            raise Refusal("it has no layers")
        first: dict[Any, str] = {}
        owners = {name: first.setdefault(self._owners[name], name) for name in nodes if name in self._owners}
        tied = {name: owner for name, owner in owners.items() if owner != name}
        chain = [(name,) for name in (*self.inputs, *nodes)]
        if not tied and chain == [*(node.sources for node in nodes.values()), tuple(outputs)]:
            return stacked({name: node[:2] for name, node in nodes.items()})

        wires = [f"{', '.join(node.sources)} -> {name}" for name, node in nodes.items()]
        ports = [f"{name}.{port}" for name, node in nodes.items() if node.ports > 1 for port in range(node.ports)]
        wires += [f"{wire} -> _" for wire in (*self.inputs, *ports) if wire not in read]
        layers = {name: node.layer for name, node in nodes.items()}
        ends = {"inputs": _one_or_all(self.inputs), "outputs": _one_or_all(outputs)}
        params = present({name: node.params for name, node in nodes.items() if name not in tied})
        return graph(layers, wires, **ends, tied=tied), params

    def _fresh(self, name: str) -> str:
        stem = "".join(c if f"_{c}".isidentifier() and re.match(r"\w", c) else "_" for c in name)
        stem = stem if stem.isidentifier() and stem != "_" else f"layer_{stem}"
        names = itertools.chain([stem], (f"{stem}_{count}" for count in itertools.count(2)))
        return next(name for name in names if name not in self.nodes and name not in self.inputs)


def _one_or_all(names: list[str]) -> Any:
    return names[0] if len(names) == 1 else names
