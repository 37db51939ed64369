"""Named layers joined by wires."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from funcrnn.cell import Cell, Layer, Params, PyTree, State, Timeline, member_key
from funcrnn.compose import graph_display
from funcrnn.compose.graph_values import at_node, check_every_port_used, named_inputs, packed, picked, stored
from funcrnn.compose.graph_widths import delayed_types
from funcrnn.compose.members import NamedMembers, check_one_pace, entries, masked, member_noise, present
from funcrnn.compose.shapes import as_sequence, one_step, output_like
from funcrnn.compose.wiring import WireEnd, Wiring, check_known, parse_source, wired
from funcrnn.layers.base import settings
from funcrnn.layers.checks import check_sizes
from funcrnn.layers.function import LayerLike, as_layer
from funcrnn.layers.products import sum_type
from funcrnn.layers.windowed import carries_windows
from funcrnn.retiming import EVERY_STEP, joined_paces


def graph(
    layers: Mapping[str, LayerLike],
    wires: str | Iterable[str],
    *,
    inputs: str | Sequence[str] = "x",
    outputs: str | Sequence[str],
    tied: Mapping[str, str] | None = None,
    widths: Mapping[str, int] | None = None,
) -> LayerGraph:
    """A layer made of named layers, and wires from their outputs to their inputs.

    Parameters and states are dicts by node. A delayed wire makes the graph a recurrent cell: its state then also has an
    entry such as "h[t-1]" for each value held, which starts at zero. Printing a graph gives a table of its nodes.

    Args:
        layers: The nodes by name. A plain function is a stateless layer, with an argument for each input.
        wires: Lines such as "x, h[t-1] -> gate", which feeds x and the last step's h to inputs 0 and 1 of `gate`.
            "a -> b -> c" is a chain, "a -> b, c" a fan-out, and "a.1 -> b.2" joins one output to one input.
        inputs: The name of the graph's input. For several names, it takes a tuple in that order or a dict.
        outputs: What the graph gives out. Several make a tuple.
        tied: `{node: owner}`, for a node that uses another's parameters.
        widths: `{node: width}`, for a delayed output whose width cannot be inferred.

    >>> import funcrnn as fr, jax, jax.numpy as jnp
    >>> rnn = fr.graph({"sum": fr.affine(8), "h": fr.tanh()}, ["x, h[t-1] -> sum -> h"], outputs="h")
    >>> xs = jnp.ones((2, 5, 3))
    >>> ys, state = fr.unroll(rnn, rnn.init(jax.random.key(0), xs), xs)
    >>> state["h[t-1]"].shape
    (2, 8)
    """
    if not isinstance(layers, Mapping):
        raise TypeError(f"graph takes a dict of layers by name; received {type(layers).__name__}.")
    nodes = {name: as_layer(layer, f"The node {name!r}", bare_cells=False) for name, layer in layers.items()}
    lines = [line for line in wires.splitlines() if line.strip()] if isinstance(wires, str) else wires
    wiring = wired(nodes, lines, _names(inputs), _names(outputs))
    given = {parse_source(text, [*nodes, *wiring.inputs], "`widths` names"): n for text, n in (widths or {}).items()}
    return (CellGraph if all(isinstance(layer, Cell) for layer in nodes.values()) else LayerGraph)(
        members=tuple((name, nodes[name]) for name, _ in wiring.feeds),
        wiring=wiring,
        one_input=isinstance(inputs, str),
        one_output=isinstance(outputs, str),
        tied=tuple((tied or {}).items()),
        widths=tuple((source.at(0), width) for source, width in given.items()),
    )


def _names(names: str | Sequence[str]) -> tuple[str, ...]:
    return (names,) if isinstance(names, str) else tuple(names)


@settings
class LayerGraph(NamedMembers):
    wiring: Wiring
    one_input: bool
    one_output: bool
    tied: tuple[tuple[str, str], ...]
    widths: tuple[tuple[WireEnd, int], ...]

    member_noun = "node"
    made_by = "graph"

    def __post_init__(self) -> None:
        layers, tied = dict(self.members), dict(self.tied)
        for name, owner in tied.items():
            for node in (name, owner):
                check_known(node, layers, "`tied` names", "a node")
            if owner in tied:
                raise ValueError(f"The node {name!r} is tied to {owner!r}, which has no parameters of its own.")
        check_sizes(self, **{f"widths[{str(source)!r}]": width for source, width in self.widths})
        if any(read.delay for read in self.wiring.reads) and not isinstance(self, Cell):
            raise TypeError(f"A graph with a delayed wire runs one step at a time, but {self.why_no_step}.")

    @property
    def arity(self) -> tuple[int, int | None]:
        return len(self.wiring.inputs), len(self.wiring.inputs)

    @property
    def input_names(self) -> tuple[str, ...]:  # pyright: ignore[reportIncompatibleVariableOverride]
        return self.wiring.inputs

    @property
    def wrap_members(self) -> bool:
        return not self.wiring.held

    def __repr__(self) -> str:
        return f"graph({', '.join(name for name, _ in self.members)})"

    def __str__(self) -> str:
        return graph_display.as_table(dict(self.members), self.wiring, dict(self.tied))

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(str(self))

    def _repr_svg_(self) -> str:
        return graph_display.as_svg(dict(self.members), self.wiring)

    def init(self, key: Array, xs: PyTree) -> Params:
        x, tied = one_step(xs), dict(self.tied)
        params: dict[str, Params] = {}

        def init_node(name: str, layer: Layer, x: PyTree) -> PyTree:
            owner = tied.get(name, name)
            if owner not in params:
                params[owner] = dict(self.members)[owner].init(member_key(key, owner), as_sequence(x))
            return output_like(layer, params[owner], x)

        self._evaluate(x, self._zeros_held(x), init_node)
        return present(params)

    def initial_state(self, params: Params, x: PyTree) -> State:
        states, own = {}, self._entries(params, None)
        held = self._zeros_held(x, jax.tree.leaves(params))

        def visit(name: str, layer: Layer, x: PyTree) -> PyTree:
            states[name] = layer.initial_state(own[name][0], x)
            return output_like(layer, own[name][0], x)

        self._evaluate(x, held, visit)
        return present(states | held) or None

    def over_time(self, timeline: Timeline, params: Params, xs: PyTree, state: State) -> tuple[PyTree, State]:
        if isinstance(self, Cell) and self.wiring.held:
            return timeline.loop(self, params, xs, state)
        if carries_windows(state):
            self._paces(EVERY_STEP, must_agree=True)
        ys, state = self.run(functools.partial(timeline.member, marks=True), params, xs, state)
        passes_input_on = any(source.node in self.wiring.inputs for source in self.wiring.outputs)
        return masked(timeline, ys) if passes_input_on else ys, state

    def paces(self, incoming: PyTree) -> PyTree:
        return self._paces(incoming, must_agree=False)

    def _paces(self, incoming: PyTree, *, must_agree: bool) -> PyTree:
        layers, everywhere = dict(self.members), joined_paces(incoming)
        is_apart = not self.one_input and not isinstance(incoming, frozenset) and not self.wiring.held
        found = self._inputs(incoming) if is_apart else dict.fromkeys(self.wiring.inputs, everywhere)

        def read(source: WireEnd) -> PyTree:
            """One set stands for all the items of an output. A graph with a delayed wire keeps its steps."""
            own = found.get(source.node, everywhere)
            return own if isinstance(own, frozenset) else picked(found, source)

        for name, sources in self.wiring.feeds:
            inputs = packed(tuple(map(read, sources)))
            if must_agree:
                check_one_pace(f"The node {name!r}", joined_paces(inputs))
            found[name] = layers[name].paces(inputs)
        outputs = tuple(map(read, self.wiring.outputs))
        return outputs[0] if self.one_output else outputs

    def check_values(self, xs: PyTree, mask: Any) -> None:
        values, layers = self._inputs(xs), dict(self.members)
        for name, sources in self.wiring.feeds:
            if all(source.node in values and not source.delay for source in sources):
                inputs = tuple(picked(values, source) for source in sources)
                layers[name].check_values(packed(inputs), mask)

    def run(self, run_member: Callable[..., Any], params: Params, x: PyTree, state: State) -> tuple[PyTree, State]:
        own, states = self._entries(params, state), {}

        def run_node(name: str, layer: Layer, x: PyTree) -> PyTree:
            y, states[name] = run_member(name, layer, own[name][0], x, own[name][1])
            return y

        y, held = self._evaluate(x, self._held(params, x, state), run_node)
        return y, present(states | held) or None

    def _evaluate(self, x: PyTree, held: dict[str, Any], apply: Callable[..., PyTree]) -> tuple[PyTree, dict[str, Any]]:
        """Applies each node in order. Returns the outputs, and what the delayed wires hold next."""
        values, layers = self._inputs(x), dict(self.members)

        def read(source: WireEnd) -> PyTree:
            return held[str(source)] if source.delay else picked(values, source)

        for name, sources in self.wiring.feeds:
            inputs = tuple(map(read, sources))
            with at_node(name, sources, inputs):
                values[name] = apply(name, layers[name], packed(inputs))
        check_every_port_used(self.wiring, values)
        outputs = tuple(map(read, self.wiring.outputs))
        shifted = {str(s): stored(s, read(s.at(s.delay - 1)), held[str(s)]) for s in self.wiring.held}
        return outputs[0] if self.one_output else outputs, shifted

    def _inputs(self, x: PyTree) -> dict[str, PyTree]:
        return {self.wiring.inputs[0]: x} if self.one_input else named_inputs(self.wiring.inputs, x)

    def _entries(self, params: Params, state: State) -> dict[str, tuple[Params, State]]:
        own = entries(self, [*dict(self.members), *map(str, self.wiring.held)], params, state)
        return own | {name: (own[owner][0], own[name][1]) for name, owner in self.tied}

    def _held(self, params: Params, x: PyTree, state: State) -> dict[str, PyTree]:
        names = list(map(str, self.wiring.held))
        given = {name: state[name] for name in names if state is not None and state.get(name) is not None}
        return given if len(given) == len(names) else self._zeros_held(x, jax.tree.leaves(params)) | given

    def _zeros_held(self, x: PyTree, weights: Sequence[Array] = ()) -> dict[str, PyTree]:
        if not self.wiring.held:
            return {}
        if not (leaves := jax.tree.leaves(x)):
            raise ValueError(f"{self!r} takes the batch size from its input; with none, pass its first state.")
        types = delayed_types(dict(self.members), self.wiring, dict(self.widths), self._inputs(x))

        def zeros(like: Any) -> Array:
            dtype = sum_type(*leaves, *weights) if jnp.issubdtype(like.dtype, jnp.floating) else like.dtype
            return jnp.zeros((leaves[0].shape[0], *like.shape[1:]), dtype)

        return {str(source): jax.tree.map(zeros, types[source.at(0)]) for source in self.wiring.held}


class CellGraph(LayerGraph, Cell):
    def draw_noise(self, key: Array, params: Params, x: PyTree, state: State) -> tuple[Cell, Params]:
        cells, noisy = {}, {}

        def draw(name: str, cell: Cell, *arguments: Any) -> tuple[PyTree, None]:
            cells[name], noisy[name] = member_noise(key, name, cell, *arguments)
            return output_like(cell, *arguments), None

        self.run(draw, params, x, state)
        return dataclasses.replace(self, members=tuple(cells.items()), tied=()), present(noisy)
