"""Takes the linear end of a loop's sums, which are its parameter gradients, out of the loop."""

from __future__ import annotations

import cmath
import dataclasses
import itertools
from collections.abc import Callable, Container, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from funcrnn.engine.graph.avals import allowing_wide_types
from funcrnn.engine.graph.loop import Loop, pick
from funcrnn.engine.graph.nodes import GraphNode, StepGraph, Var
from funcrnn.engine.graph.operations import REARRANGING
from funcrnn.engine.graph.reach import reachable
from funcrnn.values import vary

_LINEAR = REARRANGING | {"add", "add_any", "sub", "neg", "copy", "pvary", "psum_invariant"}
_LINEAR_OPERANDS = {"div": (0,), "gather": (0,), "dynamic_slice": (0,), "scatter-add": (0, 2), "select_n": (1, 2)}

Box = list[range]


class SumPlan:
    """Writes a loop's sums as a linear function, applied once after the loop, of the totals of simpler terms.

    The total of `(a - b) * scale` becomes `(total(a) - total(b)) * scale`. That is only as exact as the two totals are:
    near an optimum `a` and `b` cancel at every step, while each total grows with the steps. So whoever totals a term
    that is `meeting` must keep extra digits, or take only a few steps at once.

    Attributes:
        terms: the values to total over time.
        fixed: the values that the linear function reads which are the same at every step.
        meeting: the terms whose totals are added to others, or whose elements are added to each other.
        meeting_in_tables: those of them that are scattered into a table, which are listed here instead. Each call makes
            the whole table, so extra digits serve them better than many calls.
    """

    def __init__(self, loop: Loop, is_term: Callable[[Var], bool]) -> None:
        graph = loop.body
        linear = {node: linear_operands(node, loop.varying) for node in graph.upstream(loop.sums)}

        def parts(var: Var) -> list[Var]:
            """The values from whose totals that of `var` follows."""
            node = graph.producer.get(var)
            if node is None or var not in loop.varying or is_term(var):
                return []
            return [node.inputs[i] for i in linear[node] or ()]

        totals = {var: Var(var.aval) for var in reachable(loop.sums, parts)}
        nodes = [node for node in linear if any(var in totals and parts(var) for var in node.outputs)]
        operands = [(var, i in (linear[node] or ())) for node in nodes for i, var in enumerate(node.inputs)]
        self.terms = [var for var in dict.fromkeys((*loop.sums, *(v for v, on in operands if on))) if not parts(var)]
        self.fixed = list(dict.fromkeys(var for var, on in operands if not on))

        mixed = reachable((node.outputs[0] for node in _adding_nodes(graph, nodes)), parts)
        meeting = mixed.intersection(self.terms) & loop.varying
        self.meeting_in_tables = {
            var for var in meeting if var in graph.producer and graph.producer[var].name == "scatter-add"
        }
        self.meeting = meeting - self.meeting_in_tables

        def on_totals(node: GraphNode) -> GraphNode:
            inputs = tuple(totals[v] if i in (linear[node] or ()) else v for i, v in enumerate(node.inputs))
            outputs = tuple(totals.get(var, Var(var.aval)) for var in node.outputs)
            return dataclasses.replace(node, inputs=inputs, outputs=outputs)

        inputs = (*self.fixed, *(totals[term] for term in self.terms))
        self._finish = StepGraph(inputs, tuple(map(on_totals, nodes)), tuple(totals[var] for var in loop.sums))

    def finish(self, fixed: Sequence[Any], totals: Sequence[Any]) -> list[Any]:
        """The sums. A total may be wider than its term, and nothing that follows from it is then rounded."""
        pairs = zip((*fixed, *totals), self._finish.inputs, strict=True)
        values = [vary(value, var.aval.manual_axis_type.varying) for value, var in pairs]
        with allowing_wide_types(any(jnp.finfo(total.dtype).bits == 64 for total in totals)):
            return self._finish(*values, apply=_without_narrowing)


def _without_narrowing(node: GraphNode, *operands: Any) -> list[Any]:
    """A linear node, in float64 if any of its operands is, and otherwise in float32."""
    real = [var.is_inexact for var in node.inputs]
    widths = [jnp.finfo(jax.typeof(a).dtype).dtype for a in pick(operands, real)]
    precision = np.dtype("float64" if any(width == np.float64 for width in widths) else "float32")

    def wide(dtype: Any) -> Any:
        is_complex = jnp.issubdtype(dtype, jnp.complexfloating)
        return np.promote_types(precision, np.complex64) if is_complex else precision

    pairs = zip(operands, node.inputs, strict=True)
    values = [jax.lax.convert_element_type(a, wide(var.dtype)) if var.is_inexact else a for a, var in pairs]
    params = node.params
    if node.name == "scatter-add":  # Its own addition has a type.
        return [jax.lax.scatter_add(values[0], values[1], values[2], params["dimension_numbers"], mode=params["mode"])]
    types = {name: wide(value) for name, value in params.items() if isinstance(value, np.dtype)}
    if node.name == "dot_general":  # An algorithm that was asked for may name a narrower type.
        return node.apply(*values, **types, precision=(jax.lax.Precision.HIGHEST,) * 2)
    return node.apply(*values, **types)


def _adding_nodes(graph: StepGraph, nodes: Sequence[GraphNode]) -> Iterator[GraphNode]:
    """Those that add one element to another. The gradients of different slices, padded with zeros, never meet."""
    boxes: dict[Var, list[Box]] = {}  # Outside these, a value is zero.
    for node in nodes:
        result = node.outputs[0]
        if node.name == "pad" and is_blank(graph, node.inputs[1]):
            margins = zip(node.params["padding_config"], result.shape, strict=True)
            boxes[result] = [[range(low, size - high) for (low, high, _), size in margins]]
        elif node.name in ("add", "add_any", "sub"):
            left, right = (boxes.get(var) for var in node.inputs)
            if left and right and not any(itertools.starmap(_overlap, itertools.product(left, right))):
                boxes[result] = left + right
            else:
                yield node
        elif node.name in ("reduce_sum", "dot_general", "scatter-add", "psum_invariant"):
            yield node


def _overlap(one: Box, other: Box) -> bool:
    return all(max(a.start, b.start) < min(a.stop, b.stop) for a, b in zip(one, other, strict=True))


def is_blank(graph: StepGraph, var: Var) -> bool:
    """Whether it is written as zeros."""
    while (node := graph.producer.get(var)) and node.name in ("broadcast_in_dim", "convert_element_type", "pvary"):
        var = node.inputs[0]
    return var.constant is not None and not var.shape and bool(var.constant == 0)


def widened(dtype: Any) -> Any:
    """The type of a total. One in float16 could overflow before it is scaled or converted, where no term does."""
    return np.dtype("float32") if dtype == np.float16 else dtype


def linear_operands(node: GraphNode, varying: Container[Var]) -> Sequence[int] | None:
    """The operands in which `node` is linear, if all the others are the same at every step."""
    changing = [i for i, var in enumerate(node.inputs) if var in varying]
    if _only_looks_linear(node):
        return None
    if node.name in _LINEAR or node.name in ("convert_element_type", "reduce_sum"):
        linear: Sequence[int] = range(len(node.inputs))
    elif node.name in ("mul", "dot_general"):
        linear = changing[:1]
    elif node.name != "select_n" or len(node.inputs) == 3:
        linear = _LINEAR_OPERANDS.get(node.name, ())
    else:
        return None
    inexact = all(node.inputs[i].is_inexact for i in linear) and all(var.is_inexact for var in node.outputs)
    return linear if inexact and set(changing) <= set(linear) else None


def _only_looks_linear(node: GraphNode) -> bool:
    """A custom rule may fill a read that is out of range with a number, or round a gradient to 8 bits on purpose."""
    if node.name == "gather":
        fill = node.params["fill_value"]
        return node.outputs[0].is_inexact and bool(fill) and not cmath.isnan(fill)
    return node.name == "convert_element_type" and node.outputs[0].dtype.itemsize < 2


def term_inputs(graph: StepGraph, term: Var) -> tuple[Var, ...]:
    """What `AllSteps.total` needs stacked over time to total this term."""
    node = graph.producer.get(term)
    return (term,) if node is None else node.inputs
