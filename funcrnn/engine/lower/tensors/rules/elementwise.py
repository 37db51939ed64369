"""Operations on each element."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from funcrnn.engine.lower.tensors.builder import Builder
from funcrnn.engine.lower.tensors.tensor import Tensor, apply, cast, constant, converted, filled, joined, mapped
from funcrnn.engine.lower.tensors.types import held_as
from funcrnn.engine.program import tensors as ir
from funcrnn.engine.trace.graph import GraphNode

Formula = Callable[..., ir.Expression]


def _is_product(value: ir.Expression) -> bool:
    return isinstance(value, ir.Apply) and value.operation == "mul" and value.dtype.kind == "f"


def _add(a: Any, b: Any, operation: str = "add") -> ir.Expression:
    """A product is in an expression only if nothing else reads it, so no other sees it rounded otherwise."""
    for product, other in ((b, a), (a, b)):
        if _is_product(product):
            return apply("fma", *product.arguments, other)
    return apply(operation, a, b)


def _subtract(a: Any, b: Any) -> ir.Expression:
    if a is b:
        return apply("sub", a, b)
    if _is_product(b):
        return apply("fma", apply("neg", b.arguments[0]), b.arguments[1], a)
    return apply("fma", *a.arguments, apply("neg", b)) if _is_product(a) else apply("sub", a, b)


def accumulate(a: ir.Expression, b: ir.Expression) -> ir.Expression:
    return _add(a, b, "accumulate")


def _power(a: ir.Expression, exponent: int) -> ir.Expression:
    if exponent < 2:
        return a if exponent == 1 else apply("div", 1, _power(a, -exponent)) if exponent else constant(1, a.dtype)
    half = _power(apply("mul", a, a), exponent // 2)
    return apply("mul", half, a) if exponent % 2 else half


def _select(which: ir.Expression, *cases: ir.Expression) -> ir.Expression:
    result = cases[0]
    for i, case in enumerate(cases[1:], 1):
        result = apply("select", which if which.dtype == ir.BOOL else apply("le", i, which), result, case)
    return result


def _round_half_away(a: ir.Expression) -> ir.Expression:
    half_way = apply("eq", apply("abs", apply("sub", a, apply("round", a))), 0.5)
    return apply("select", half_way, apply("round", a), apply("add", a, apply("mul", apply("sign", a), 0.5)))


_FORMULAS: dict[str, Formula] = {
    **{name: functools.partial(apply, name) for name in (*ir.COMPARISONS, *ir.ARITHMETIC, *ir.FUNCTIONS)},
    "add": _add,
    "sub": _subtract,
    "gt": lambda a, b: apply("lt", b, a),
    "ge": lambda a, b: apply("le", b, a),
    "square": lambda a: apply("mul", a, a),
    "rsqrt": lambda a: apply("div", 1, apply("sqrt", a)),
    "pow": lambda a, b: apply("pow", a, cast(b, a.dtype)),
    "is_finite": lambda a: apply("lt", apply("abs", a), math.inf),
    "clamp": lambda low, a, high: apply("min", apply("max", low, a), high),
    "select_n": _select,
    "fmuladd": functools.partial(apply, "fma"),
    "polynomial": lambda x, *factors: functools.reduce(lambda a, c: _add(c, apply("mul", a, x)), reversed(factors)),
    "one_minus_square": lambda a: apply("mul", apply("add", a, 1), apply("sub", 1, a)),
}


def _each(formula: Formula, b: Builder, node: GraphNode, *tensors: Tensor) -> Tensor:
    shape = node.outputs[0].shape
    spread = {t: t if t.shape == shape else b.spread(t, shape, range(len(t.shape))) for t in dict.fromkeys(tensors)}
    return mapped(formula, held_as(node.outputs[0].dtype), *(spread[tensor] for tensor in tensors))


def _multiply(b: Builder, node: GraphNode, *tensors: Tensor) -> Tensor:
    dtype = held_as(node.outputs[0].dtype)
    return _each(lambda x, y: apply("mul", cast(x, dtype), cast(y, dtype)), b, node, *tensors)


def _round(b: Builder, node: GraphNode, a: Tensor) -> Tensor:
    to_even = node.params["rounding_method"].name == "TO_NEAREST_EVEN"
    return _each(functools.partial(apply, "round") if to_even else _round_half_away, b, node, a)


def _add_any(b: Builder, _: GraphNode | None, left: Tensor, right: Tensor) -> Tensor:
    """Gradients of slices are padded with zeros. Adding them piece by piece never touches those."""
    if left.number == 0 or right.number == 0:
        return right if left.number == 0 else left
    axis = left.joined_on if left.pieces else right.joined_on
    if axis is None or any(tensor.pieces and tensor.joined_on != axis for tensor in (left, right)):
        return mapped(accumulate, left.dtype, b.readable(left), b.readable(right))
    sides = [[piece.tensor for piece in tensor.pieces] or [tensor] for tensor in (left, right)]
    edges = sorted({edge for side in sides for edge in itertools.accumulate(part.shape[axis] for part in side)})

    def cut(side: list[Tensor]) -> list[Tensor]:
        parts, start = [], 0
        for part in side:
            own = [0, *(edge - start for edge in edges if 0 < edge - start <= part.shape[axis])]
            start += part.shape[axis]
            part = part if len(own) == 2 else b.readable(part)
            parts += [part] if len(own) == 2 else [part.part(axis, i, j - i) for i, j in itertools.pairwise(own)]
        return parts

    return joined([_add_any(b, None, *pair) for pair in zip(*map(cut, sides), strict=True)], axis)


def _bitcast(b: Builder, node: GraphNode, a: Tensor) -> Tensor:
    return _each(lambda x: ir.Apply("bitcast", (x,), np.dtype(node.outputs[0].dtype)), b, node, a)


def _iota(_: Builder, node: GraphNode) -> Tensor:
    dtype, axis = held_as(node.outputs[0].dtype), node.params["dimension"]
    return Tensor(node.outputs[0].shape, dtype, lambda at: ir.Position(at[axis], dtype))


RULES: dict[str, Callable[..., Any]] = {
    **{name: functools.partial(_each, formula) for name, formula in _FORMULAS.items()},
    "mul": _multiply,
    "round": _round,
    "add_any": _add_any,
    "integer_pow": lambda b, node, a: _each(lambda x: _power(x, node.params["y"]), b, node, a),
    "convert_element_type": lambda _, node, a: converted(a, held_as(node.outputs[0].dtype)),
    "bitcast_convert_type": _bitcast,
    "iota": _iota,
    "empty": lambda _, node: filled(node.outputs[0].shape, 0, held_as(node.outputs[0].dtype)),
}
