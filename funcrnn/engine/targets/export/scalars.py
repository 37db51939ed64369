"""The generator's operations in plain C99: one lane, no extension, and the functions of `<math.h>`."""

from __future__ import annotations

import dataclasses
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from funcrnn.engine.program import tensors as ir
from funcrnn.engine.targets.c.code import Value
from funcrnn.engine.targets.c.functions import Operations, defined, in_library
from funcrnn.engine.targets.c.vectors import VectorTypes

_IN_LIBRARY = {
    **{name: name for name in ir.FUNCTIONS if name not in ("logistic", "erf_inv", "digamma")},
    **{"rem": "fmod", "abs": "fabs", "round": "rint", "floor": "floor", "ceil": "ceil", "sqrt": "sqrt"},
}
_ON_BOOLEANS = {"&": "&&", "|": "||", "^": "!="}
_ORDERS = {
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
    "==": operator.eq,
    "!=": operator.ne,
}


class ScalarTypes(VectorTypes):
    """A boolean is 0 or 1."""

    def __init__(self) -> None:
        super().__init__(1, ir.INT32)

    def vector(self, dtype: np.dtype) -> str:
        return self.scalar(dtype)

    def lane(self, vector: str, lane: int) -> str:
        return vector

    def splat(self, dtype: np.dtype) -> str:
        return f"({self.scalar(dtype)})"

    def literal(self, number: Any, dtype: np.dtype) -> str:
        return str(int(number)) if dtype.kind != "f" and dtype.itemsize < 4 else super().literal(number, dtype)

    def function(
        self, name: str, dtype: np.dtype, parameters: Sequence[np.dtype], body: str, inline: bool = True
    ) -> str:
        listed = ", ".join(f"{self.scalar(own)} {letter}" for own, letter in zip(parameters, "abc", strict=False))
        self.definitions.setdefault(name, f"static {self.scalar(dtype)} {name}({listed}) {{\n{body}\n}}")
        return name


class ScalarOperations(Operations):
    def apply(self, operation: str, dtype: np.dtype, *arguments: Value) -> Value:
        if dtype.kind != "f":
            return super().apply(operation, dtype, *arguments)
        # Our tanh is several times quicker than a microcontroller's library, and is safe under -ffast-math.
        if operation in _IN_LIBRARY and (operation, dtype) != ("tanh", ir.FLOAT32):
            return self.call(in_library(_IN_LIBRARY[operation], dtype), *arguments)
        if operation == "logistic":
            return self._helper("logistic", f"return 1 / (1 + {in_library('exp', dtype)}(-a));", *arguments)
        if operation in ir.FUNCTIONS or operation.startswith("round_"):
            wide = ir.FLOAT64 if operation == "digamma" else dtype
            name = defined(self.types, operation, wide, 1, ScalarOperations)
            return self.convert(self.call(name, self.convert(arguments[0], wide)), dtype)
        return super().apply(operation, dtype, *arguments)

    def _helper(self, stem: str, body: str, *arguments: Value) -> Value:
        dtype = arguments[0].dtype
        name = f"{stem}_{self.types.scalar(dtype)}"
        return self.call(self.types.function(name, dtype, [dtype] * len(arguments), f"  {body}"), *arguments)

    def number(self, number: Any, dtype: np.dtype) -> Value:
        number = super().number(number, dtype)
        text = self.types.literal(number.number, dtype)
        return self._numbers.setdefault((text, dtype), dataclasses.replace(number, template=text))

    def infix(self, operator: str, a: Value, b: Value) -> Value:
        if a.dtype.kind in "fb":
            operator = _ON_BOOLEANS.get(operator, operator)
            return self.code.value(f"{{0}} {operator} {{1}}", a.dtype, a, b)
        own = self.types.scalar(a.dtype)
        # Signed overflow is undefined, and C widens a narrow type to a signed one.
        wide = f"uint{max(32, 8 * a.dtype.itemsize)}_t" if operator in ("+", "-", "*", "<<") else own
        return self.code.value(f"({own})(({wide}){{0}} {operator} ({wide}){{1}})", a.dtype, a, b)

    def compare(self, operator: str, a: Value, b: Value) -> Value:
        if a.dtype.kind == "b":
            a, b = b, a  # the caller takes true to be -1
        if a.dtype.kind != "f" and (always := _foregone(operator, a, b)) is not None:
            return self.number(always, ir.BOOL)
        return self.code.value(f"{{0}} {operator} {{1}}", ir.BOOL, a, b)

    def cast(self, a: Value, dtype: np.dtype) -> Value:
        return self.code.value(self.types.splat(dtype) + "{0}", dtype, a)

    def bits(self, a: Value, dtype: np.dtype) -> Value:
        if a.dtype == dtype or "f" not in (a.dtype.kind, dtype.kind):
            return a if a.dtype == dtype else self.cast(a, dtype)
        source, target = self.types.scalar(a.dtype), self.types.scalar(dtype)
        body = f"  union {{ {source} from; {target} to; }} bits;\n  bits.from = a;\n  return bits.to;"
        return self.code.value(self.types.function(f"{source}_as_{target}", dtype, [a.dtype], body) + "({0})", dtype, a)

    def select(self, which: Value, if_false: Value, if_true: Value) -> Value:
        if which.number is not None or if_false is if_true:
            return if_true if which.number else if_false
        return self.code.value("{0} ? {2} : {1}", if_true.dtype, which, if_false, if_true)

    def gather_lanes(self, lanes: Sequence[tuple[Value, int]]) -> Value:
        return lanes[0][0]

    def each_lane(self, template: str, *arguments: Value) -> Value:
        return self.code.value(template, arguments[0].dtype, *arguments)

    def fma(self, a: Value, b: Value, c: Value) -> Value:
        return self.code.value("{2} + {0} * {1}", a.dtype, a, b, c)

    def with_sign(self, magnitude: Value, of: Value) -> Value:
        return self.call(in_library("copysign", of.dtype), magnitude, of)

    def larger(self, a: Value, b: Value, operator: str = ">") -> Value:
        return self.select(self.compare(operator, a, b), b, a)

    def _float_min(self, a: Value, b: Value) -> Value:
        if a.is_plain_bound or b.is_plain_bound:
            return super()._float_min(a, b)
        return self._helper("min", "return a < b || a != a || (a == b && signbit(a)) ? a : b;", a, b)

    def _float_max(self, a: Value, b: Value) -> Value:
        if a.is_plain_bound or b.is_plain_bound:
            return super()._float_max(a, b)
        return self._helper("max", "return a > b || a != a || (a == b && signbit(b)) ? a : b;", a, b)

    def _integer_not(self, a: Value) -> Value:
        return self.code.value("!{0}" if a.dtype.kind == "b" else self.types.splat(a.dtype) + "~{0}", a.dtype, a)

    def _integer_population_count(self, a: Value) -> Value:
        body = (
            f"int count = 0;\n  for (uint64_t rest = (uint{8 * a.dtype.itemsize}_t)a; rest; rest &= rest - 1) ++count;"
        )
        return self._helper("count_ones", f"{body}\n  return {self.types.splat(a.dtype)}count;", a)


def _foregone(operator: str, a: Value, b: Value) -> bool | None:
    """The result of a comparison of integers, if their type alone decides it: compilers warn of those."""
    if a is b:
        return _ORDERS[operator](0, 0)
    ends = (0, 1) if a.dtype.kind == "b" else (np.iinfo(a.dtype).min, np.iinfo(a.dtype).max)
    left, right = (ends if value.number is None else (value.number,) for value in (a, b))
    results = {_ORDERS[operator](x, y) for x in left for y in right}
    ordered = operator not in ("==", "!=") or len(left) == len(right) == 1
    return results.pop() if ordered and len(results) == 1 else None
