"""Operations on each element."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from funcrnn.engine.graph.nodes import GraphNode
from funcrnn.engine.lower.builder import Builder
from funcrnn.engine.lower.pieces import is_few_numbers, piece_by_piece
from funcrnn.engine.lower.rules import selection
from funcrnn.engine.lower.tensor import Tensor, apply, cast, constant, converted, filled, mapped
from funcrnn.engine.lower.types import held_as
from funcrnn.engine.program import tensors as ir

Formula = Callable[..., ir.Expression]
# Pieces are worth a nest each if each fills vectors (two of AVX-512) and a copy of the whole would take 32 moves.
_LONG, _LARGE = 32, 512
_LARGEST_POWER = 3  # Up to here the products lose under two units in the last place, as `pow` itself may.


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


def _power(a: ir.Expression, exponent: int, rounded: Formula = lambda a: a) -> ir.Expression:
    """By squaring. Each product is `rounded`, so that a 16-bit one overflows where JAX's does."""
    if exponent < 0:
        return apply("div", 1, _power(a, -exponent, rounded))
    if exponent < 2:
        return a if exponent else constant(1, a.dtype)
    half = _power(rounded(apply("mul", a, a)), exponent // 2, rounded)
    return rounded(apply("mul", half, a)) if exponent % 2 else half


def _integer_pow(b: Builder, node: GraphNode, a: Tensor) -> Tensor:
    is_half = node.outputs[0].dtype == np.float16
    rounded = functools.partial(apply, "round_float16") if is_half else lambda a: a
    return _each(lambda x: _power(x, node.params["y"], rounded), b, node, a)


def _round_half_away(a: ir.Expression) -> ir.Expression:
    half_way = apply("eq", apply("abs", apply("sub", a, apply("round", a))), 0.5)
    return apply("select", half_way, apply("round", a), apply("add", a, apply("mul", apply("sign", a), 0.5)))


_FORMULAS: dict[str, Formula] = {
    **{name: functools.partial(apply, name) for name in (*ir.COMPARISONS, *ir.ARITHMETIC, *ir.FUNCTIONS)},
    # JAX asks for its most accurate `exp` and `log` in some special functions. Ours have only one accuracy: that.
    **{f"{name}[accuracy]": functools.partial(apply, name) for name in ("exp", "expm1", "log", "log1p")},
    "gt": lambda a, b: apply("lt", b, a),
    "ge": lambda a, b: apply("le", b, a),
    "fmuladd": functools.partial(apply, "fma"),
}


def _each(formula: Formula, b: Builder, node: GraphNode, *tensors: Tensor) -> Tensor:
    """Long pieces, as of a shifted array, are read where they are."""
    shape, function = node.outputs[0].shape, functools.partial(mapped, formula, held_as(node.outputs[0].dtype))

    def ready(a: Tensor) -> Tensor:
        if a.shape != shape:
            return b.spread(b.readable(a), shape, range(len(a.shape)))
        is_long = a.joined_on is not None and shape[a.joined_on] >= _LONG and a.size >= _LARGE
        return a if is_long or is_few_numbers(a) else b.readable(a)

    distinct = {tensor: ready(tensor) for tensor in dict.fromkeys(tensors)}
    return piece_by_piece(b, function, [distinct[tensor] for tensor in tensors])


def _pow(b: Builder, node: GraphNode, base: Tensor, exponent: Tensor) -> Tensor:
    """A small whole or half power needs no logarithm."""
    number = exponent.number
    if number is None or base.dtype.kind != "f" or not abs(number) <= _LARGEST_POWER or 2 * number % 1:
        return _each(lambda x, y: apply("pow", x, cast(y, x.dtype)), b, node, base, exponent)

    def power(x: ir.Expression) -> ir.Expression:
        if not number % 1:
            return _power(x, int(number))
        root = apply("select", apply("eq", x, -math.inf), apply("abs", apply("sqrt", x)), math.inf)
        return _power(root, int(2 * number))

    return _each(power, b, node, base)


def _sum(joining: Formula, b: Builder, node: GraphNode, *tensors: Tensor) -> Tensor:
    return _each(_FORMULAS[node.name] if b.is_repeatable else joining, b, node, *tensors)


def _multiply(b: Builder, node: GraphNode, *tensors: Tensor) -> Tensor:
    dtype = held_as(node.outputs[0].dtype)
    return _each(lambda x, y: apply("mul", cast(x, dtype), cast(y, dtype)), b, node, *tensors)


def _select(b: Builder, node: GraphNode, which: Tensor, *cases: Tensor) -> Tensor:
    if in_place := selection.of_one_table(b, which, cases):
        return in_place
    return _each(selection.select, b, node, which, *cases)


def _convert(b: Builder, node: GraphNode, a: Tensor) -> Tensor:
    dtype = held_as(node.outputs[0].dtype)
    return a if a.dtype == dtype else converted(b.readable(a), dtype)


def _round(b: Builder, node: GraphNode, a: Tensor) -> Tensor:
    to_even = node.params["rounding_method"].name == "TO_NEAREST_EVEN"
    return _each(functools.partial(apply, "round") if to_even else _round_half_away, b, node, a)


def _add_any(b: Builder, _: GraphNode, *tensors: Tensor) -> Tensor:
    """Gradients of slices are padded with zeros. Adding them piece by piece never touches those."""
    formula = functools.partial(apply, "accumulate") if b.is_repeatable else accumulate

    def add(left: Tensor, right: Tensor) -> Tensor:
        return right if left.number == 0 else left if right.number == 0 else mapped(formula, left.dtype, left, right)

    return piece_by_piece(b, add, tensors)


def _bitcast(b: Builder, node: GraphNode, a: Tensor) -> Tensor:
    return _each(lambda x: ir.Apply("bitcast", (x,), np.dtype(node.outputs[0].dtype)), b, node, a)


def _iota(_: Builder, node: GraphNode) -> Tensor:
    dtype, axis = held_as(node.outputs[0].dtype), node.params["dimension"]
    return Tensor(node.outputs[0].shape, dtype, lambda at: ir.Position(at[axis], dtype))


RULES: dict[str, Callable[..., Any]] = {
    **{name: functools.partial(_each, formula) for name, formula in _FORMULAS.items()},
    "add": functools.partial(_sum, _add),
    "sub": functools.partial(_sum, _subtract),
    "mul": _multiply,
    "pow": _pow,
    "select_n": _select,
    "round": _round,
    "add_any": _add_any,
    "integer_pow": _integer_pow,
    "convert_element_type": _convert,
    "bitcast_convert_type": _bitcast,
    "iota": _iota,
    **dict.fromkeys(("empty", "empty2"), lambda _, n: filled(n.outputs[0].shape, 0, held_as(n.outputs[0].dtype))),
}
TAKE_PIECES = frozenset(RULES) - {"convert_element_type"}
