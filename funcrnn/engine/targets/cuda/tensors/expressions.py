"""Prints a tensor program's expressions as CUDA, with a variable for each value."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from funcrnn.engine.program import tensors as ir

# What CUDA's own library does as JAX does, on floats. What is neither this nor an operator is in operations.cuh.
_IN_LIBRARY = {
    **{name: name for name in (*ir.FUNCTIONS, "sqrt", "floor", "ceil", "fma") if name not in ("logistic", "digamma")},
    **{"abs": "fabs", "round": "rint", "rem": "fmod", "erf_inv": "erfinv"},
}
_INFIX = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "and": "&", "or": "|", "xor": "^"}
_ON_BOOLEANS = {"add": "or", "max": "or", "mul": "and", "min": "and"}
_FLOATS = {ir.FLOAT32: "float", ir.FLOAT64: "double"}


def type_of(dtype: np.dtype) -> str:
    return _FLOATS.get(dtype, dtype.name)


def literal(number: Any, dtype: np.dtype) -> str:
    if dtype.kind != "f":
        return f"{type_of(dtype)}({int(number)})" if abs(int(number)) < 2**31 else _from_bits(number, dtype)
    number = float(dtype.type(number))
    return repr(number) + "f" * (dtype == ir.FLOAT32) if math.isfinite(number) else _from_bits(number, dtype)


def _from_bits(number: Any, dtype: np.dtype) -> str:
    bits = np.asarray(number, dtype).view(f"u{dtype.itemsize}")
    return f"op_bitcast<{type_of(dtype)}>({bits.dtype.name}({int(bits):#x}u))"


def applied(operation: str, dtype: np.dtype, *arguments: str) -> str:
    """`dtype` is that of the result."""
    operation, listed = "add" if operation == "accumulate" else operation, ", ".join(arguments)
    operation = _ON_BOOLEANS.get(operation, operation) if dtype == ir.BOOL else operation
    if operation in _INFIX:
        return f" {_INFIX[operation]} ".join(arguments)
    if operation == "select":
        return "{0} ? {2} : {1}".format(*arguments)
    if operation in ("convert", "bitcast"):
        return f"op_{operation}<{type_of(dtype)}>({listed})"
    if dtype.kind == "f" and operation in _IN_LIBRARY:
        return f"{_IN_LIBRARY[operation]}{'f' * (dtype == ir.FLOAT32)}({listed})"
    return f"op_{operation}({listed})"


class Expressions:
    """Attributes:
    lines: the statements that compute all that has been asked for.
    """

    def __init__(self, names: Mapping[Any, str]) -> None:
        """`names` has the buffers and the axes."""
        self.lines: list[str] = []
        self._names, self._variables = names, dict[ir.Expression, str]()

    def value(self, expression: ir.Expression) -> str:
        if isinstance(expression, ir.Number):
            return literal(expression.value, expression.dtype)
        if expression not in self._variables:
            text = self._text(expression)
            self._variables[expression] = name = f"v{len(self._variables)}"
            self.lines.append(f"const {type_of(expression.dtype)} {name} = {text};")
        return self._variables[expression]

    def _text(self, expression: ir.Position | ir.Load | ir.Apply) -> str:
        if isinstance(expression, ir.Position):
            return f"{type_of(expression.dtype)}({self.index(expression.index)})"
        if isinstance(expression, ir.Load):
            return self.element(expression)
        return applied(expression.operation, expression.dtype, *map(self.value, expression.arguments))

    def element(self, access: ir.Load) -> str:
        """Arrays are row-major. A dimension of no fixed size that is not the first has one element for each step."""
        shape, address = access.buffer.shape, ""
        suffix = "ll" if None in shape or access.buffer.size >= 2**31 else ""
        for size, index in zip(shape, access.indices, strict=True):
            own = self.index(index)
            if address and size != 1:
                address = f"({address}) * {'int64(steps)' if size is None else f'{size}{suffix}'}"
            if own != "0" and size != 1:
                address = f"{address} + {own}" if address else own
        return f"{self._names[access.buffer]}[{address or 0}]"

    def index(self, index: ir.Index) -> str:
        named = ((self._names[t] if isinstance(t, ir.Axis) else self.value(t), by) for t, by in index.terms)
        terms = [name if by == 1 else f"{by} * {name}" for name, by in named]
        return " + ".join([*terms, str(index.offset)] if index.offset or not terms else terms)
