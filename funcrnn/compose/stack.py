"""Layers one after another."""

from __future__ import annotations

import collections
import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import jax.numpy as jnp
from jax import Array

from funcrnn.cell import Cell, FunctionCell, Params, PyTree, State, Timeline, member_key
from funcrnn.compose.folding import with_embeddings_folded
from funcrnn.compose.members import NamedMembers, blaming, entries, member_noise, present
from funcrnn.compose.shapes import as_sequence, one_step, output_like
from funcrnn.display import Table, shortened
from funcrnn.layers.base import Builtin, Stateless
from funcrnn.layers.function import Function, LayerLike, as_layer


def stack(*layers: LayerLike, **named: LayerLike) -> Stack:
    """Layers in order, each taking the outputs of the one before: first `layers`, then `named`.

    Parameters and states are dicts by name, with no entry for a member that has none. A name is the keyword given, or
    the layer's kind and count, as in `lstm_0`. A function of one argument is a stateless layer, which sees one step,
    (B, D). A function of `(params, x, state)` is a cell. A stack of cells is a cell.

    >>> import funcrnn as fr, jax, jax.numpy as jnp
    >>> model = fr.stack(fr.embedding(65, 8), fr.lstm(16), jnp.tanh, fr.lstm(16), head=fr.affine(65))
    >>> list(model.init(jax.random.key(0), jnp.zeros((2, 5), int)))
    ['embedding_0', 'lstm_0', 'lstm_1', 'head']
    """
    if not layers and not named:
        raise ValueError("stack needs at least one layer; received none.")
    members, counts = {}, collections.Counter()
    for layer in (as_layer(layer, "stack") for layer in layers):
        members[f"{layer.kind}_{counts[layer.kind]}"] = layer
        counts[layer.kind] += 1
    if taken := sorted(members.keys() & named.keys()):
        raise ValueError(f"The names in a stack must differ; {taken[0]!r} is a keyword and a default name. Rename it.")
    members |= {name: as_layer(layer, "stack") for name, layer in named.items()}
    has_step = all(isinstance(layer, Cell) for layer in members.values())
    return (CellStack if has_step else Stack)(tuple(members.items()))


class Stack(NamedMembers):
    made_by = "stack"

    def __repr__(self) -> str:
        return f"stack({', '.join(f'{name}={layer!r}' for name, layer in self.members)})"

    def table(self) -> Table:
        return Table.of([("member", "layer"), *((name, shortened(repr(layer))) for name, layer in self.members)])

    def _repr_html_(self) -> str:
        return self.table()._repr_html_()

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(self.table())

    def init(self, key: Array, xs: PyTree) -> Params:
        params, x = {}, one_step(xs)
        for position, (name, layer) in enumerate(self.members):
            with blaming(f"the stack's member {name!r}"):
                params[name] = layer.init(member_key(key, name), as_sequence(x))
            x = self._next_input(position, params[name], x, None)
        return present(params)

    def initial_state(self, params: Params, x: PyTree) -> State:
        stateful = [
            k for k, (_, layer) in enumerate(self.members, 1) if not isinstance(layer, Stateless | FunctionCell)
        ]
        inputs = itertools.islice(self._with_inputs(params, x, None), max(stateful, default=0))
        return present({name: layer.initial_state(own, x) for name, layer, own, x, _ in inputs}) or None

    def over_time(self, timeline: Timeline, params: Params, xs: PyTree, state: State) -> tuple[PyTree, State]:
        members, params = with_embeddings_folded(self.members, params, xs)
        folded = dataclasses.replace(self, members=members)
        return folded.run(functools.partial(timeline.member, marks=True), params, xs, state)

    def paces(self, incoming: PyTree) -> PyTree:
        for _, layer in self.members:
            incoming = layer.paces(incoming)
        return incoming

    def check_values(self, xs: PyTree, mask: Any) -> None:
        self.members[0][1].check_values(xs, mask)

    def run(self, run_member: Callable[..., Any], params: Params, x: PyTree, state: State) -> tuple[PyTree, State]:
        layers, states = dict(self.members), {}
        for name, (own, own_state) in entries(self, layers, params, state).items():
            with blaming(f"the stack's member {name!r}"):
                x, states[name] = run_member(name, layers[name], own, x, own_state)
        return x, present(states) or None

    def _with_inputs(self, params: Params, x: PyTree, state: State) -> Iterator[tuple[str, Any, Params, PyTree, State]]:
        """Each member with its parameters, a stand-in for its input, and its state."""
        layers = dict(self.members)
        for position, (name, (own, own_state)) in enumerate(entries(self, layers, params, state).items()):
            yield name, layers[name], own, x, own_state
            x = self._next_input(position, own, x, own_state)

    def _next_input(self, position: int, params: Params, x: PyTree, state: State) -> PyTree:
        name, layer = self.members[position]
        if position == len(self.members) - 1:
            return None
        try:
            with blaming(f"the stack's member {name!r}"):
                y = output_like(layer, params, x, state)
        except (LookupError, TypeError, ValueError, AttributeError) as error:
            if not isinstance(layer, FunctionCell) or state is not None:
                raise
            raise TypeError(
                f"The stack cannot size the layers after {name!r}: a bare function has no `init` or `initial_state`. "
                "Make it a subclass of `fr.Cell`, or pass parameters and states of your own."
            ) from error
        following = self.members[position + 1][1]
        has_weights = isinstance(following, Builtin) and "dtype" in vars(following)
        if isinstance(layer, Function) and has_weights and _lacks_features(y):
            raise ValueError(
                f"{following!r} needs features, and the function {name!r} before it gives one number for each row. "
                "A function in a stack sees one step, (B, D), and never the time axis. To pool over time or take the "
                "last step, use `fr.pool()` or `fr.last()`."
            )
        return y


def _lacks_features(y: PyTree) -> bool:
    return hasattr(y, "ndim") and y.ndim == 1 and jnp.issubdtype(y.dtype, jnp.floating)


class CellStack(Stack, Cell):
    def draw_noise(self, key: Array, params: Params, x: PyTree, state: State) -> tuple[Cell, Params]:
        cells, noisy = {}, {}
        for name, cell, own, own_x, own_state in self._with_inputs(params, x, state):
            cells[name], noisy[name] = member_noise(key, name, cell, own, own_x, own_state)
        return dataclasses.replace(self, members=tuple(cells.items())), present(noisy)
