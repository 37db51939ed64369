"""A graph's wires: read from text, checked, and put in the order of running."""

from __future__ import annotations

import dataclasses
import difflib
import graphlib
import itertools
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from funcrnn.layers.base import Builtin

DISCARD = "_"
_END = re.compile(r"(?P<node>\w+)(?:\.(?P<port>\w+))?(?:\[t-(?P<delay>[0-9]+)\])?")


class WireEnd(NamedTuple):
    """A node's output or a graph's input; one item of it if there is a `port`; as it was `delay` steps ago."""

    node: str
    port: str | None = None
    delay: int = 0

    def __str__(self) -> str:
        return self.node + (f".{self.port}" if self.port else "") + (f"[t-{self.delay}]" if self.delay else "")

    def at(self, delay: int) -> WireEnd:
        return self._replace(delay=delay)


@dataclasses.dataclass(frozen=True)
class Wiring:
    """`feeds` has each node, in the order of running, with the sources of its inputs in the order of its ports."""

    inputs: tuple[str, ...]
    feeds: tuple[tuple[str, tuple[WireEnd, ...]], ...]
    outputs: tuple[WireEnd, ...]
    discarded: tuple[WireEnd, ...]

    @property
    def reads(self) -> list[WireEnd]:
        return [source for _, sources in self.feeds for source in sources] + [*self.outputs]

    @property
    def held(self) -> list[WireEnd]:
        """What the state holds: each delayed source, at every delay up to its longest."""
        return list(dict.fromkeys(read.at(delay) for read in self.reads for delay in range(1, read.delay + 1)))


def wired(layers: Mapping[str, Any], wires: Iterable[str], inputs: tuple[str, ...], outputs: Iterable[str]) -> Wiring:
    _check_names([*inputs, *layers])
    known = [*inputs, *layers]
    ports: dict[str, dict[int, WireEnd]] = {name: {} for name in layers}
    discarded = []
    for source, target, offset in _connections(wires, known):
        if target.node == DISCARD:
            discarded.append(source)
            continue
        check_known(target.node, layers, f"The wire from {source} ends at", "a node")
        port = _port_number(target, layers[target.node]) + offset
        if port in ports[target.node]:
            raise ValueError(
                f"Input {port} of the node {target.node!r} is wired twice, from {ports[target.node][port]} and from "
                f'{source}. Give a node its inputs together, "a, b -> {target.node}", or sum them with `fr.combiner`.'
            )
        ports[target.node][port] = source
    feeds = {name: _filled(name, layers[name], ports[name]) for name in layers}
    results = tuple(parse_source(text, known, "The graph's outputs name") for text in outputs)
    wiring = Wiring(inputs, tuple((name, feeds[name]) for name in _in_order(feeds)), results, tuple(discarded))
    _check_all_used(wiring)
    return wiring


def parse_source(text: str, known: Collection[str], subject: str) -> WireEnd:
    source = _parse_end(text)
    check_known(source.node, known, subject, "a node or an input")
    return source


def check_known(name: str, known: Collection[str], subject: str, expected: str) -> None:
    if name not in known:
        nearest = difflib.get_close_matches(str(name), known, 1)
        fix = f"Did you mean {nearest[0]!r}?" if nearest else f"There are {list(known)}."
        raise ValueError(f"{subject} {name!r}, which is not {expected} of the graph. {fix}")


def _parse_end(text: str) -> WireEnd:
    match = _END.fullmatch("".join(text.split())) if isinstance(text, str) else None
    if not match or len(re.findall(r"\w\s+\w", text)) or int(match["delay"] or 1) == 0:
        raise ValueError(f'The end of a wire is "name", "name.port" or "name[t-k]" with k ≥ 1; received {text!r}.')
    return WireEnd(match["node"], match["port"], int(match["delay"] or 0))


def _connections(wires: Iterable[str], known: Collection[str]) -> Iterator[tuple[WireEnd, WireEnd, int]]:
    """Each source with its target, and its place among the sources of that wire."""
    for wire in wires:
        if not isinstance(wire, str) or "->" not in wire:
            raise ValueError(f'A wire is text such as "x, h[t-1] -> gate"; received {wire!r}.')
        groups = [group.split(",") for group in wire.split("->")]
        for sources, targets in itertools.pairwise(groups):
            for target in map(_parse_end, targets):
                if target.delay:
                    raise ValueError(f"A delay goes on the source of a wire; {wire!r} has one on the target {target}.")
                for offset, text in enumerate(sources):
                    yield parse_source(text, known, f"The wire {wire.strip()!r} starts at"), target, offset


def _check_names(names: list[str]) -> None:
    for name in names:
        if not isinstance(name, str) or not name.isidentifier() or name == DISCARD or names.count(name) > 1:
            raise ValueError(
                f"A graph's nodes and inputs need names that differ and are identifiers; received {name!r}."
            )


def _port_number(target: WireEnd, layer: Any) -> int:
    """A port is a position, or the name of an inner graph's input."""
    names = layer.input_names if isinstance(layer, Builtin) else ()
    if target.port is None or target.port.isdecimal():
        return int(target.port or 0)
    if target.port not in names:
        choices = f"{list(names)}, or numbers" if names else "numbers"
        raise ValueError(f"The node {target.node!r} has no input {target.port!r}. Its inputs are {choices} from 0.")
    return names.index(target.port)


def _filled(name: str, layer: Any, ports: dict[int, WireEnd]) -> tuple[WireEnd, ...]:
    least, most = layer.arity if isinstance(layer, Builtin) else (1, None)
    count = max(least, max(ports, default=0) + 1)
    if most is not None and count > most:
        raise ValueError(
            f"The node {name!r} has no input {count - 1}, to which {ports[count - 1]} is wired: {layer!r} takes {most}."
            " Join the inputs in a node before it, such as `lambda a, b: jnp.concatenate([a, b], -1)`."
        )
    for port in range(count):
        if port not in ports:
            raise ValueError(f'Input {port} of the node {name!r}, {layer!r}, is left open. Add "... -> {name}.{port}".')
    return tuple(ports[port] for port in range(count))


def _in_order(feeds: Mapping[str, tuple[WireEnd, ...]]) -> list[str]:
    """Each node after those that it reads with no delay, and otherwise in the order given."""
    needs = {name: [s.node for s in sources if not s.delay and s.node in feeds] for name, sources in feeds.items()}
    sorter, order, ready = graphlib.TopologicalSorter(needs), [], []
    try:
        sorter.prepare()
    except graphlib.CycleError as error:
        cycle = error.args[1]
        port = [source.node if not source.delay else None for source in feeds[cycle[1]]].index(cycle[0])
        raise ValueError(
            f"The graph has a cycle with no delay: {' -> '.join(cycle)}. "
            f'Delay one of its wires, as in "{cycle[0]}[t-1] -> {cycle[1]}.{port}".'
        ) from None
    while sorter.is_active():
        ready = sorted([*ready, *sorter.get_ready()], key=list(feeds).index)
        order.append(ready.pop(0))
        sorter.done(order[-1])
    return order


def _check_all_used(wiring: Wiring) -> None:
    feeds, used = dict(wiring.feeds), set()
    pending = [source.node for source in wiring.outputs + wiring.discarded]
    while pending:
        if (name := pending.pop()) not in used:
            used.add(name)
            pending += [source.node for source in feeds.get(name, ())]
    for name in [*reversed(feeds), *wiring.inputs]:
        if name not in used:
            raise unused(WireEnd(name), is_input=name in wiring.inputs)


def unused(source: WireEnd, *, is_input: bool = False) -> ValueError:
    what = f"the input {str(source)!r}" if is_input else f"output {source.port or 0} of the node {source.node!r}"
    return ValueError(
        f'Nothing in the graph uses {what}. Wire it on, list it in `outputs`, or discard it: "{source} -> {DISCARD}".'
    )
