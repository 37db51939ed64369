"""Factorisations. Small ones are decomposed, so they vectorise across rows and need no library; LAPACK has the rest."""

from __future__ import annotations

from typing import Any

from jax import lax

from funcrnn.decompositions import table
from funcrnn.engine.graph.nodes import GraphNode
from funcrnn.engine.graph.operations import FACTORISATIONS
from funcrnn.engine.lower.rewrites import lapack

_MOST_COLUMNS = 32
_ALSO_COMPLEX = ("lu", "cholesky", "triangular_solve")


def is_decomposed(node: GraphNode) -> bool:
    (matrix, *_), params = node.inputs, node.params
    if node.name not in table.DECOMPOSITIONS or params.get("pivoting") or params.get("perturb_singular"):
        return False
    if matrix.dtype.kind == "c" and node.name not in _ALSO_COMPLEX:
        return False
    return node.name == "tridiagonal_solve" or matrix.shape[-1] <= _MOST_COLUMNS


def _factorise(node: GraphNode, *operands: Any) -> Any:
    arrays = [lax.complex(*operand) if isinstance(operand, list) else operand for operand in operands]
    params = {name: value for name, value in node.params.items() if value is not None and name != "use_magma"}
    if is_decomposed(node):
        return table.decomposed(node.name, params, *arrays)
    return lapack.ROUTINES[node.name](*arrays, **params)


REWRITES = dict.fromkeys(FACTORISATIONS, _factorise)
