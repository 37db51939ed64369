"""What flows along a graph's wires, and the errors that name where it went wrong."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from funcrnn.cell import PyTree
from funcrnn.compose.wiring import WireEnd, Wiring, unused
from funcrnn.display import describe


def named_inputs(names: tuple[str, ...], x: PyTree) -> dict[str, PyTree]:
    if isinstance(x, Mapping) and x.keys() == set(names):
        return dict(x)
    if isinstance(x, tuple | list) and len(x) == len(names):
        return dict(zip(names, x, strict=True))
    if len(names) == 1 or (not names and x is None):
        return dict.fromkeys(names, x)
    raise ValueError(f"The graph takes the inputs {list(names)}, as a tuple or a dict; received {describe(x)}.")


def packed(inputs: tuple[PyTree, ...]) -> PyTree:
    """A node's input: what its one wire carries, or a tuple."""
    return inputs[0] if len(inputs) == 1 else inputs


def picked(values: Mapping[str, PyTree], source: WireEnd) -> PyTree:
    """A node's whole output, or the item that a port names: by position, key or field."""
    value = values[source.node]
    if source.port is None:
        return value
    ports = _ports(value)
    if source.port not in ports:
        raise ValueError(
            f"{source.node!r} has no output {source.port!r}: it gives {describe(value)}, with the ports {list(ports)}."
        )
    return ports[source.port]


def stored(source: WireEnd, value: PyTree, old: PyTree) -> PyTree:
    """What a delayed wire holds next, in the type of what it held."""
    if jax.tree.map(jnp.shape, value) != jax.tree.map(jnp.shape, old):
        raise ValueError(
            f"The widths differ on the wire {source}: it holds {describe(old)}, and the node {source.node!r} gives "
            f'{describe(value)}. Pass a state of that shape, or say which is meant: `widths={{"{source.at(0)}": ...}}`.'
        )
    return jax.tree.map(lambda new, like: jnp.asarray(new).astype(jnp.result_type(like)), value, old)


def check_every_port_used(wiring: Wiring, values: Mapping[str, PyTree]) -> None:
    reads = [*wiring.reads, *wiring.discarded]
    for name, _ in wiring.feeds:
        used, value = {source.port for source in reads if source.node == name}, values[name]
        if None in used or not isinstance(value, Mapping | tuple | list):
            continue
        for position, port in enumerate(value if isinstance(value, Mapping) else getattr(value, "_fields", value)):
            aliases = [str(port)] if isinstance(value, Mapping) else [str(position)]
            aliases += [port] if hasattr(value, "_fields") else []
            if used.isdisjoint(aliases):
                raise unused(WireEnd(name, aliases[-1]))


@contextlib.contextmanager
def at_node(name: str, sources: tuple[WireEnd, ...], inputs: tuple[PyTree, ...]) -> Iterator[None]:
    """Puts the node's name, and what each of its ports received, into an error that it raises."""
    try:
        yield
    except Exception as error:
        ports = (f"input {k} is {s}, {describe(x)}" for k, (s, x) in enumerate(zip(sources, inputs, strict=True)))
        where = f"At the node {name!r} ({'; '.join(ports)})"
        if type(error) in (ValueError, TypeError):
            raise type(error)(f"{where}: {error}") from error
        error.add_note(f"{where}.")
        raise


def _ports(value: Any) -> dict[str, PyTree]:
    if isinstance(value, Mapping):
        return {str(key): item for key, item in value.items()}
    if not isinstance(value, tuple | list):
        return {"0": value}
    fields = dict(zip(getattr(value, "_fields", ()), value, strict=False))
    return {str(position): item for position, item in enumerate(value)} | fields
