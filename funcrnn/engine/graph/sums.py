"""Takes the linear end of a loop's sums, which are its parameter gradients, out of the loop."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Container, Sequence
from typing import Any

import numpy as np

from funcrnn.engine.graph.loop import Loop
from funcrnn.engine.graph.nodes import GraphNode, StepGraph, Var
from funcrnn.engine.graph.operations import REARRANGING
from funcrnn.engine.graph.reach import reachable

_LINEAR = REARRANGING | {"add", "add_any", "sub", "neg", "copy", "pvary", "psum_invariant"}
_LINEAR_OPERANDS = {"div": (0,), "gather": (0,), "dynamic_slice": (0,), "scatter-add": (0, 2), "select_n": (1, 2)}


class SumPlan:
    """Writes a loop's sums as a linear function, applied once after the loop, of the totals of simpler terms.

    Attributes:
        terms: the values to total over time.
        finish: the graph from `fixed` and the totals to the sums. It takes and gives `widened` types.
        fixed: the values that `finish` reads which are the same at every step.
    """

    def __init__(self, loop: Loop, is_term: Callable[[Var], bool]) -> None:
        graph = loop.body
        linear = {node: linear_operands(node, loop.varying) for node in graph.upstream(loop.sums)}
        # A scatter's own addition is typed, so it cannot be widened.
        linear.update({n: None for n in linear if n.name == "scatter-add" and n.outputs[0].dtype == np.float16})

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

        def on_totals(node: GraphNode) -> GraphNode:
            inputs = tuple(totals[v] if i in (linear[node] or ()) else v for i, v in enumerate(node.inputs))
            params = {
                name: widened(value) if isinstance(value, np.dtype) else value for name, value in node.params.items()
            }
            return dataclasses.replace(
                node, params=params, inputs=inputs, outputs=tuple(totals.get(v, Var(v.aval)) for v in node.outputs)
            )

        inputs = (*self.fixed, *(totals[term] for term in self.terms))
        self.finish = StepGraph(inputs, tuple(map(on_totals, nodes)), tuple(totals[var] for var in loop.sums))


def widened(dtype: Any) -> Any:
    """The type of a total. One in float16 could overflow before it is scaled or converted, where no term does."""
    return np.dtype("float32") if dtype == np.float16 else dtype


def linear_operands(node: GraphNode, varying: Container[Var]) -> Sequence[int] | None:
    """The operands in which `node` is linear, if all the others are the same at every step."""
    changing = [i for i, var in enumerate(node.inputs) if var in varying]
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


def term_inputs(graph: StepGraph, term: Var) -> tuple[Var, ...]:
    """What `AllSteps.total` needs stacked over time to total this term."""
    node = graph.producer.get(term)
    return (term,) if node is None else node.inputs
