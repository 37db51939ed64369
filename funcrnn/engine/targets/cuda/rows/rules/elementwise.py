"""JAX's elementwise primitives in terms of the row program's operations."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np

from funcrnn.engine.graph.nodes import GraphNode
from funcrnn.engine.graph.operations import IDENTITIES
from funcrnn.engine.program.unfit import Unfit
from funcrnn.engine.targets.cuda.rows import program as ir
from funcrnn.engine.targets.cuda.rows.columns import Columns

Rule = Callable[..., np.ndarray]
"""`(columns, node, *operands) -> result`, on arrays of column numbers."""


def _same(operation: str) -> Rule:
    return lambda columns, node, *operands: columns.map(operation, *operands)


def _convert(columns: Columns, node: GraphNode, a: np.ndarray) -> np.ndarray:
    source, target = node.inputs[0].dtype, node.outputs[0].dtype
    if source == target or source == jnp.bool_:
        return a
    if target == jnp.bool_:
        return columns.map("ne", a, columns.literal(0))
    return a if target.itemsize > source.itemsize else columns.map(f"round_{target.name}", a)


def _multiply(columns: Columns, node: GraphNode, a: np.ndarray, b: np.ndarray) -> np.ndarray:
    result = node.outputs[0].dtype
    if any(jnp.promote_types(var.dtype, result) != result for var in node.inputs):
        raise Unfit("narrows its operands")
    return columns.map("mul", a, b)


def _integer_pow(columns: Columns, node: GraphNode, a: np.ndarray) -> np.ndarray:
    exponent = node.params["y"]
    result = np.broadcast_to(columns.literal(1), a.shape)
    for bit in f"{abs(exponent):b}":
        result = columns.map("mul", result, result)
        result = columns.map("mul", result, a) if bit == "1" else result
    if exponent >= 0:
        return result
    divisor = columns.map("round_float16", result) if node.outputs[0].dtype == jnp.float16 else result
    return columns.map("div", columns.literal(1), divisor)


def _polynomial(columns: Columns, node: GraphNode, a: np.ndarray, *coefficients: np.ndarray) -> np.ndarray:
    return functools.reduce(lambda total, c: columns.map("add", columns.map("mul", total, a), c), coefficients[::-1])


def _one_minus_square(columns: Columns, node: GraphNode, a: np.ndarray) -> np.ndarray:
    one = columns.literal(1)
    return columns.map("mul", columns.map("sub", one, a), columns.map("add", one, a))


def _select(columns: Columns, node: GraphNode, which: np.ndarray, *cases: np.ndarray) -> np.ndarray:
    if len(cases) != 2:
        raise Unfit("does not choose between two cases")
    return columns.map("select", which, *cases)


RULES: dict[str, Rule] = {
    **{name: _same(name) for name in (*ir.UNARY, *ir.BINARY) if not name.startswith("round_")},
    **{name: lambda c, node, a: a for name in IDENTITIES},
    "add_any": _same("add"),
    "xor": _same("ne"),
    "gt": lambda c, node, a, b: c.map("lt", b, a),
    "ge": lambda c, node, a, b: c.map("le", b, a),
    "square": lambda c, node, a: c.map("mul", a, a),
    "clamp": lambda c, node, low, a, high: c.map("min", c.map("max", a, low), high),
    "exp2": lambda c, node, a: c.map("pow", c.literal(2), a),
    "log2": lambda c, node, a: c.map("mul", c.map("log", a), c.literal(1 / math.log(2))),
    "tan": lambda c, node, a: c.map("div", c.map("sin", a), c.map("cos", a)),
    "is_finite": lambda c, node, a: c.map("lt", c.map("abs", a), c.literal(math.inf)),
    "fmuladd": lambda c, node, a, b, addend: c.map("add", c.map("mul", a, b), addend),
    "convert_element_type": _convert,
    "mul": _multiply,
    "integer_pow": _integer_pow,
    "one_minus_square": _one_minus_square,
    "polynomial": _polynomial,
    "select_n": _select,
}
