"""Integer arithmetic that knows the range of each value, and drops the checks that cannot fail.

JAX wraps each index if it is negative and then clamps it, and its `%` corrects a sign. In a step that does little
but index, such as a ring buffer's, those would take most of the time.
"""

from __future__ import annotations

import functools
import itertools
import operator
from typing import NamedTuple

import numpy as np

from funcrnn.engine.targets.c.arithmetic import Arithmetic
from funcrnn.engine.targets.c.code import Value

_MONOTONIC = {"add": operator.add, "sub": operator.sub, "mul": operator.mul, "min": min, "max": max}
"""The extremes of these are at the corners of their operands' ranges."""


class Range(NamedTuple):
    low: int
    high: int


class RangedArithmetic(Arithmetic):
    @functools.cached_property
    def _ranges(self) -> dict[Value, Range]:
        return {}

    @functools.cached_property
    def _origins(self) -> dict[Value, tuple[str, tuple[Value, ...]]]:
        return {}

    def apply(self, operation: str, dtype: np.dtype, *arguments: Value) -> Value:
        if dtype.kind == "f" or any(argument.dtype.kind == "f" for argument in arguments):
            return super().apply(operation, dtype, *arguments)
        if (simpler := self._by_ranges(operation, dtype, *arguments)) is not None:
            return simpler
        result = super().apply(operation, dtype, *arguments)
        if result not in arguments and result not in self._origins:
            self._origins[result] = operation, arguments
            found = None if dtype.kind == "b" else self._range_after(operation, *arguments)
            if found and np.iinfo(dtype).min <= found.low and found.high <= np.iinfo(dtype).max:  # else it may wrap
                self._ranges[result] = found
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
