"""Factorisations. Small ones are decomposed, so they vectorise across rows and need no library; LAPACK has the rest."""

from __future__ import annotations

import dataclasses
from typing import Any

import jax
from jax import lax

from funcrnn.decompositions import table, tridiagonal
from funcrnn.engine.graph.avals import shaped_like
from funcrnn.engine.graph.jaxprs import inlined
from funcrnn.engine.graph.loop import Loop
from funcrnn.engine.graph.nodes import GraphNode, StepGraph, Var
from funcrnn.engine.graph.operations import FACTORISATIONS
from funcrnn.engine.lower.rewrites import lapack
from funcrnn.engine.lower.types import NARROW_FLOATS

# On a Zen 5, LU and Cholesky are 1.4 and 1.8 times as fast as LAPACK's at 48 columns, and half as fast at 96.
_MOST_COLUMNS = 64
_ALSO_COMPLEX = ("lu", "cholesky", "triangular_solve")


def is_decomposed(node: GraphNode) -> bool:
    (matrix, *_), params = node.inputs, node.params
    if node.name not in table.DECOMPOSITIONS or params.get("pivoting") or params.get("perturb_singular"):
        return False
    if matrix.dtype.kind == "c" and node.name not in _ALSO_COMPLEX:
        return False
    return node.name == "tridiagonal_solve" or matrix.shape[-1] <= _MOST_COLUMNS


def with_fixed_matrices_apart(loop: Loop) -> Loop:
    """The opened loop with each tridiagonal solve decomposed whose matrix never changes, so it is factorised once."""
    nodes: list[GraphNode] = []
    renamed: dict[Var, Var] = {}
    for node in loop.body.nodes:
        is_split = node.name == "tridiagonal_solve" and is_decomposed(node) and loop.varying.isdisjoint(node.inputs[:3])
        node = dataclasses.replace(node, inputs=tuple(renamed.get(var, var) for var in node.inputs))
        if is_split and node.inputs[0].aval.size and node.outputs[0].dtype not in NARROW_FLOATS:
            traced = jax.make_jaxpr(tridiagonal.solve)(*(shaped_like(var.aval) for var in node.inputs))
            own, (renamed[node.outputs[0]],) = inlined(traced.jaxpr, node.inputs)
            nodes += own
        else:
            nodes.append(node)
    if not renamed:
        return loop
    outputs = tuple(renamed.get(var, var) for var in loop.body.outputs)
    return dataclasses.replace(loop, body=StepGraph(loop.body.inputs, tuple(nodes), outputs)).opened()


def _factorise(node: GraphNode, *operands: Any) -> Any:
    arrays = [lax.complex(*operand) if isinstance(operand, list) else operand for operand in operands]
    params = {name: value for name, value in node.params.items() if value is not None and name != "use_magma"}
    if is_decomposed(node):
        return table.decomposed(node.name, params, *arrays)
    return lapack.ROUTINES[node.name](*arrays, **params)


REWRITES = dict.fromkeys(FACTORISATIONS, _factorise)
