"""The program's operations in terms of `Vectors`, with the meaning that JAX gives them in every corner."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from funcrnn.engine.program import tensors as ir
from funcrnn.engine.targets.c.code import Value
from funcrnn.engine.targets.c.vectors import Vectors, integer_like

_INFIX = {"add": "+", "accumulate": "+", "sub": "-", "mul": "*", "and": "&", "or": "|", "xor": "^"}
_COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<="}
_ON_BOOLEANS = {"add": "or", "accumulate": "or", "max": "or", "mul": "and", "min": "and"}
_FOLDS: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "eq", "ne", "lt", "le", "xor", "neg")},
    **{"accumulate": operator.add, "and": operator.and_, "or": operator.or_, "not": operator.invert},
    **{"max": np.maximum, "min": np.minimum},
}


class Arithmetic(Vectors):
    """`apply` finds an operation by its name and its operands' kind, as `_float_max` or `_integer_max`."""

    def apply(self, operation: str, dtype: np.dtype, *arguments: Value) -> Value:
        a, b = arguments[0], arguments[-1]
        if a.dtype.kind == "b":
            operation = _ON_BOOLEANS.get(operation, operation)
        if (simpler := self._simplified(operation, dtype, *arguments)) is not None:
            return simpler
        if operation in _COMPARISONS:  # true is held as -1
            return self.compare(_COMPARISONS[operation], *(arguments[::-1] if a.dtype.kind == "b" else arguments))
        if operation in _INFIX:
            return self.infix(_INFIX[operation], a, b)
        if operation in ("convert", "bitcast"):
            return self.convert(a, dtype) if operation == "convert" else self.bits(a, dtype)
        if operation in ("select", "fma", "sqrt"):
            return getattr(self, operation)(*arguments)
        return getattr(self, f"_{'float' if a.dtype.kind == 'f' else 'integer'}_{operation}")(*arguments)

    def _simplified(self, operation: str, dtype: np.dtype, *arguments: Value) -> Value | None:
        """Only what is exact. Indices and masks must become known here, for what they select to need no memory."""
        numbers = [argument.number for argument in arguments]
        if numbers.count(None) == len(numbers):
            return None
        if None not in numbers and operation in _FOLDS:
            with np.errstate(all="ignore"):
                return self.number(_FOLDS[operation](*(a.dtype.type(a.number) for a in arguments)), dtype)
        if operation == "fma" and (1 in numbers[:2] or None not in numbers[:2]):
            return self.apply("add", dtype, self.apply("mul", dtype, *arguments[:2]), arguments[2])
        for known, other in (arguments, arguments[::-1]) if len(arguments) == 2 else ():
            zero_is_neutral = operation == "accumulate" or (operation in ("add", "or", "xor") and dtype.kind != "f")
            if (known.number == 1 and operation == "mul") or (known.number == 0 and zero_is_neutral):
                return other
            if dtype.kind == "b" and known.number is not None and operation in ("and", "or"):
                return other if known.number == (operation == "and") else known
        return None

    def like(self, a: Value, number: Any) -> Value:
        return self.number(number, a.dtype)

    def convert(self, a: Value, dtype: np.dtype) -> Value:
        """As in XLA, a float that no integer of the type can hold becomes the nearest one, and NaN becomes 0."""
        if a.dtype == dtype:
            return a
        if a.number is not None and (a.dtype.kind != "f" or dtype.kind == "f"):
            return self.number(a.dtype.type(a.number), dtype)
        if dtype.kind == "b":
            return self.compare("!=", a, self.like(a, 0))
        if a.dtype.kind == "b":
            return self.select(a, self.number(0, dtype), self.number(1, dtype))
        if a.dtype.kind != "f" or dtype.kind == "f":
            return self.cast(a, dtype)
        low, high = int(np.iinfo(dtype).min), int(np.iinfo(dtype).max)
        under = self.compare("<", a, self.like(a, float(low)))
        over = self.compare(">=", a, self.like(a, float(high + 1)))
        outside = self.infix("|", self.infix("|", under, over), self.compare("!=", a, a))
        inside = self.cast(self.select(outside, a, self.like(a, 0)), dtype)
        return self.select(over, self.select(under, inside, self.number(low, dtype)), self.number(high, dtype))

    def bitwise(self, operator: str, a: Value, b: Value) -> Value:
        own = integer_like(a.dtype)
        return self.bits(self.infix(operator, self.bits(a, own), self.bits(b, own)), a.dtype)

    def with_sign(self, magnitude: Value, of: Value) -> Value:
        return self.bitwise("|", magnitude, self.bitwise("&", of, self.like(of, -0.0)))

    def _float_neg(self, a: Value) -> Value:
        return self.code.value("-{0}", a.dtype, a)

    def _float_div(self, a: Value, b: Value) -> Value:
        if b.number is not None and 1e-30 < abs(b.number) < 1e30:  # as XLA does, where the inverse is a normal number
            return self.apply("mul", a.dtype, a, self.like(a, 1 / a.dtype.type(b.number)))
        return self.infix("/", a, b)

    def _float_abs(self, a: Value) -> Value:
        own = integer_like(a.dtype)
        return self.bits(self.infix("&", self.bits(a, own), self.number(np.iinfo(own).max, own)), a.dtype)

    def _float_sign(self, a: Value) -> Value:
        return self.select(
            self.compare(">", self._float_abs(a), self.like(a, 0)), a, self.with_sign(self.like(a, 1), a)
        )

    def _float_min(self, a: Value, b: Value) -> Value:
        """One of the two orders gives the NaN, or the negative zero, and `or` keeps it."""
        for known, other in ((a, b), (b, a)):
            if known.is_plain_bound:
                return self.larger(known, other, "<")
        return self.bitwise("|", self.larger(a, b, "<"), self.larger(b, a, "<"))

    def _float_max(self, a: Value, b: Value) -> Value:
        for known, other in ((a, b), (b, a)):
            if known.is_plain_bound:
                return self.larger(known, other)
        # The two orders differ only in a NaN, which `or` keeps, or in the sign of a zero, which `and` clears.
        return self.or_but_where(self.larger(a, b), self.larger(b, a), self.like(a, -0.0))

    def _float_round(self, a: Value) -> Value:
        """Adding the least float that has no fraction rounds the sum to even."""
        whole_from, size = self.like(a, 2.0 ** np.finfo(a.dtype).nmant), self._float_abs(a)
        nearest = self.with_sign(self.infix("-", self.infix("+", size, whole_from), whole_from), a)
        return self.select(self.compare("<", size, whole_from), a, nearest)

    def _float_floor(self, a: Value) -> Value:
        nearest = self._float_round(a)
        return self.select(self.compare("<", a, nearest), nearest, self.infix("-", nearest, self.like(a, 1)))

    def _float_ceil(self, a: Value) -> Value:
        return self._float_neg(self._float_floor(self._float_neg(a)))

    def _integer_not(self, a: Value) -> Value:
        return self.code.value("~{0}", a.dtype, a)

    def _integer_neg(self, a: Value) -> Value:
        return self.infix("-", self.like(a, 0), a)

    def _integer_max(self, a: Value, b: Value) -> Value:
        return self._integer_extreme(a, b, ">")

    def _integer_min(self, a: Value, b: Value) -> Value:
        return self._integer_extreme(a, b, "<")

    def _integer_extreme(self, a: Value, b: Value, operator: str) -> Value:
        """Vectors of int32, which `argmax` and every gathered index end in, have an instruction for it."""
        if a.dtype == ir.INT32 and self.types.lanes > 1 and not (a.uniform and b.uniform):
            return self.larger_integer(a, b, operator)
        is_less = self.compare("<", a, b)
        return self.select(is_less, a, b) if operator == ">" else self.select(is_less, b, a)

    def _integer_abs(self, a: Value) -> Value:
        return a if a.dtype.kind == "u" else self._integer_max(a, self._integer_neg(a))

    def _integer_sign(self, a: Value) -> Value:
        at_most_one = self._integer_min(a, self.like(a, 1))
        return at_most_one if a.dtype.kind == "u" else self._integer_max(at_most_one, self.like(a, -1))

    def _integer_div(self, a: Value, b: Value) -> Value:
        return self._divided("/", a, b, self.like(a, -1), self._integer_neg(a))

    def _integer_rem(self, a: Value, b: Value) -> Value:
        return self._divided("%", a, b, a, self.like(a, 0))

    def _divided(self, operator: str, a: Value, b: Value, by_zero: Value, by_minus_one: Value) -> Value:
        """C traps on both of those."""
        is_zero = self.apply("eq", ir.BOOL, b, self.like(b, 0))
        signed = self.number(a.dtype.kind == "i", ir.BOOL)
        is_minus_one = self.apply("and", ir.BOOL, signed, self.apply("eq", ir.BOOL, b, self.like(b, -1)))
        safe = self.select(self.apply("or", ir.BOOL, is_zero, is_minus_one), b, self.like(b, 1))
        if a.number is not None and safe.number is not None:
            quotient = abs(a.number) // abs(safe.number) * (1 if (a.number < 0) == (safe.number < 0) else -1)
            result = self.like(a, quotient if operator == "/" else a.number - quotient * safe.number)
        elif a.uniform and safe.uniform:
            result = self.each_lane(f"{{0}} {operator} {{1}}", a, safe)
        else:
            result = self.infix(operator, a, safe)
        return self.select(is_zero, self.select(is_minus_one, result, by_minus_one), by_zero)

    def _shifted(self, operator: str, a: Value, b: Value, kind: str) -> Value:
        """A shift by the whole width or more leaves only the sign, where C's is undefined."""
        unsigned, own, width = integer_like(a.dtype, "u"), integer_like(a.dtype, kind), 8 * a.dtype.itemsize
        count = self.convert(b, unsigned)
        within = self.apply("lt", ir.BOOL, count, self.like(count, width))
        count = self.convert(self.select(within, self.like(count, width - 1), count), own)
        result = self.bits(self.infix(operator, self.bits(a, own), count), a.dtype)
        return result if kind == "i" else self.select(within, self.like(a, 0), result)

    def _integer_shift_left(self, a: Value, b: Value) -> Value:
        return self._shifted("<<", a, b, "u")

    def _integer_shift_right_logical(self, a: Value, b: Value) -> Value:
        return self._shifted(">>", a, b, "u")

    def _integer_shift_right_arithmetic(self, a: Value, b: Value) -> Value:
        return self._shifted(">>", a, b, "i")

    def _integer_population_count(self, a: Value) -> Value:
        unsigned = self.bits(a, integer_like(a.dtype, "u"))
        return self.bits(self.each_lane("__builtin_popcountll({0})", unsigned), a.dtype)

    def _integer_clz(self, a: Value) -> Value:
        for power in range((8 * a.dtype.itemsize).bit_length() - 1):
            a = self.infix("|", a, self._integer_shift_right_logical(a, self.like(a, 1 << power)))
        return self._integer_population_count(self._integer_not(a))
