"""Integer arithmetic that knows the range of each value, and drops the checks that cannot fail.

JAX wraps each index if it is negative and then clamps it, and its `%` corrects a sign. In a step that does little
but index, such as a ring buffer's, those would take most of the time. A check that may fail but hardly ever does
becomes a branch, so that the load does not wait for it.
"""

from __future__ import annotations

import itertools
import operator
from typing import NamedTuple

import numpy as np

from funcrnn.engine.targets.c.arithmetic import Arithmetic
from funcrnn.engine.targets.c.code import Code, Value
from funcrnn.engine.targets.c.vectors import VectorTypes, integer_like, is_from_scalar

_MONOTONIC = {"add": operator.add, "sub": operator.sub, "mul": operator.mul, "min": min, "max": max}
"""The extremes of these are at the corners of their operands' ranges."""
_SHORTEST_AXIS = 2  # A clamp to 0 and 1 is more often a flag's, which no processor can foresee.


class Range(NamedTuple):
    low: int
    high: int


class Clamp(NamedTuple):
    """What was clamped, and a flag that is true only if that changed nothing."""

    unclamped: Value
    fits: Value


class RangedArithmetic(Arithmetic):
    def __init__(self, code: Code, types: VectorTypes) -> None:
        super().__init__(code, types)
        self._ranges: dict[Value, Range] = {}
        self._origins: dict[Value, tuple[str, tuple[Value, ...]]] = {}
        self._clamps: dict[Value, Clamp] = {}
        self._usual: set[Value] = set()  # flags that say that an index is in range

    def apply(self, operation: str, dtype: np.dtype, *arguments: Value) -> Value:
        if operation == "select" and arguments[0] in self._usual:
            return self.usually(*arguments)
        if dtype.kind == "f" or any(argument.dtype.kind == "f" for argument in arguments):
            return super().apply(operation, dtype, *arguments)
        if (simpler := self._by_ranges(operation, dtype, *arguments)) is not None:
            return simpler
        result = self._foreseen(operation, super().apply(operation, dtype, *arguments), *arguments)
        if result not in arguments and result not in self._origins:
            self._origins[result] = operation, arguments
            found = None if dtype.kind == "b" else self._range_after(operation, *arguments)
            if found and np.iinfo(dtype).min <= found.low and found.high <= np.iinfo(dtype).max:  # else it may wrap
                self._ranges[result] = found
        return result

    def _foreseen(self, operation: str, result: Value, *arguments: Value) -> Value:
        """The same value. If it clamps one index, or asks whether that moved, it first tests whether it needs to."""
        a, b = arguments[0], arguments[-1]
        if operation == "and" and self._usual.issuperset(arguments) and result.number is None:
            self._usual.add(result)
        if operation == "eq" and (clamp := self._clamps.get(a)) and clamp.unclamped is b:
            result = self.usually(clamp.fits, result, self.number(True, result.dtype))
            self._usual.add(result)
        raised = self._made_by(a, "max") if operation == "min" else ()
        if raised and raised[1].number == 0 and b.number is not None and b.number >= _SHORTEST_AXIS:
            return self._clamped(raised[0], b.number, result)
        return result

    def _clamped(self, index: Value, last: int, plainly: Value) -> Value:
        """An index that is in range before JAX wraps it needs neither the wrapping nor the clamp."""
        if not (index.uniform and is_from_scalar(index) and self.types.lanes > 1) or index.number is not None:
            return plainly
        wrapping = self._made_by(index, "select")
        given = wrapping[1] if wrapping and self._wrapping(*wrapping) is not None else index
        unsigned = self.bits(given, integer_like(given.dtype, "u"))
        fits = self.compare("<=", unsigned, self.like(unsigned, last))
        result = self.usually(fits, plainly, given)
        self._clamps[result] = Clamp(index, fits)
        return result

    def _range(self, a: Value) -> Range:
        if a.number is not None:
            return Range(int(a.number), int(a.number))
        if a.dtype.kind == "b":
            return Range(0, 1)
        return self._ranges.get(a) or Range(int(np.iinfo(a.dtype).min), int(np.iinfo(a.dtype).max))

    def _made_by(self, a: Value, operation: str) -> tuple[Value, ...]:
        """The operands, if this operation made it."""
        own, arguments = self._origins.get(a, ("", ()))
        return arguments if own == operation else ()

    def _tested_for_sign(self, flag: Value) -> Value | None:
        """`a`, if the flag is `a < 0`."""
        arguments = self._made_by(flag, "lt")
        return arguments[0] if arguments and arguments[1].number == 0 else None

    def _wrapping(self, which: Value, if_false: Value, if_true: Value) -> int | None:
        """`n`, if this selection is `a + n if a < 0 else a`."""
        addition = self._made_by(if_true, "add")
        if self._tested_for_sign(which) is if_false and addition and addition[0] is if_false:
            return addition[1].number
        return None

    def _by_ranges(self, operation: str, dtype: np.dtype, *arguments: Value) -> Value | None:
        a, b = arguments[0], arguments[-1]
        if operation == "select":
            remainder, period = self._made_by(arguments[1], "rem"), self._wrapping(*arguments)
            if remainder and period == remainder[1].number and _is_power_of_two(period):
                return self.apply("and", dtype, remainder[0], self.like(b, period - 1))  # pyright: ignore
            return None
        if a.dtype.kind == "b":
            return self._on_flags(operation, a, b)
        first, second = self._range(a), self._range(b)
        if operation in ("lt", "le"):
            holds = getattr(operator, operation)
            is_known = holds(first.high, second.low) or not holds(first.low, second.high)
            return self.number(holds(first.high, second.low), dtype) if is_known else None
        if operation in ("eq", "ne") and a is b:
            return self.number(operation == "eq", dtype)
        if operation in ("min", "max") and (first.high <= second.low or second.high <= first.low):
            return a if (first.high <= second.low) == (operation == "min") else b
        if operation == "rem" and first.low >= 0 and _is_power_of_two(b.number):
            return self.apply("and", dtype, a, self.like(b, b.number - 1))
        return None

    def _on_flags(self, operation: str, a: Value, b: Value) -> Value | None:
        if operation == "ne" and 0 in (a.number, b.number):
            return b if a.number == 0 else a
        differing = self._made_by(b, "ne") if operation == "and" else ()
        if differing and differing[0] is self._tested_for_sign(a) and differing[1].number == 0:
            return a  # What is negative is not zero.
        return None

    def _range_after(self, operation: str, *arguments: Value) -> Range | None:
        first, second = self._range(arguments[0]), self._range(arguments[-1])
        if operation in _MONOTONIC:
            corners = list(itertools.starmap(_MONOTONIC[operation], itertools.product(first, second)))
            return Range(min(corners), max(corners))
        if operation == "convert":
            return first
        if operation == "and" and second.low >= 0:
            return Range(0, second.high)
        if operation == "rem" and second.low > 0:
            return Range(0 if first.low >= 0 else 1 - second.high, second.high - 1)
        if operation == "select":
            first, period = self._range(arguments[1]), self._wrapping(*arguments)
            if period is not None and period > 0:
                return Range(min(0, first.low + period), max(first.high, period - 1))
            return Range(min(first.low, second.low), max(first.high, second.high))
        return None


def _is_power_of_two(number: int | None) -> bool:
    return number is not None and number > 0 and number & (number - 1) == 0
