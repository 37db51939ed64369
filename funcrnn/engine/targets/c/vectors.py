"""The operations that C and the processor offer on vectors. This is the only file that names an instruction."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from funcrnn.engine.program import tensors as ir
from funcrnn.engine.targets.c.code import Code, Place, Value

_SHUFFLE = """#if defined(__clang__) || __GNUC__ >= 12
#define SHUFFLE(type, a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define SHUFFLE(type, a, b, ...) __builtin_shuffle(a, b, (type){__VA_ARGS__})
#endif"""


class VectorTypes:
    """The C types and helper functions of one source file, for vectors of `lanes` lanes.

    A boolean is an integer as wide as `mask`, with all bits clear or all set.
    """

    def __init__(self, lanes: int, mask: np.dtype, definitions: dict[str, str] | None = None) -> None:
        self.lanes, self.mask = lanes, mask
        self.definitions = {} if definitions is None else definitions

    def held_as(self, dtype: np.dtype) -> np.dtype:
        return self.mask if dtype.kind == "b" else dtype

    def scalar(self, dtype: np.dtype) -> str:
        return {"float32": "float", "float64": "double"}.get(name := self.held_as(dtype).name, f"{name}_t")

    def vector(self, dtype: np.dtype) -> str:
        dtype = self.held_as(dtype)
        name = f"{dtype.kind}{8 * dtype.itemsize}x{self.lanes}"
        if name not in self.definitions:
            scalar, size = self.scalar(dtype), f"vector_size({dtype.itemsize * self.lanes})"
            self.definitions[name] = (
                f"typedef {scalar} {name} __attribute__(({size}));\n"
                f"typedef {scalar} {name}_in_memory __attribute__(({size}, aligned({dtype.itemsize}), may_alias));"
            )
        return name

    def lane(self, vector: str, lane: int) -> str:
        return f"{vector}[{lane}]"

    def splat(self, dtype: np.dtype) -> str:
        scalar, vector = self.scalar(dtype), self.vector(dtype)
        name = f"splat_{vector}"
        text = f"#define {name}(x) (({scalar})(x) - ({vector}){{0}})"
        if self.held_as(dtype).itemsize < 4:  # G++ forgets a cast to a narrow type here
            text = (
                f"static inline {vector} {name}_of({scalar} x) {{ return x - ({vector}){{0}}; }}\n"
                f"#define {name}(x) {name}_of(({scalar})(x))"
            )
        self.definitions.setdefault(name, text)
        return name

    def function(
        self, name: str, dtype: np.dtype, parameters: Sequence[np.dtype], body: str, inline: bool = True
    ) -> str:
        """Defines a function of `a`, `b` and `c`."""
        listed = ", ".join(f"{self.vector(own)} {letter}" for own, letter in zip(parameters, "abc", strict=False))
        kind = "inline __attribute__((always_inline))" if inline else "__attribute__((noinline))"
        self.definitions.setdefault(name, f"static {kind} {self.vector(dtype)} {name}({listed}) {{\n{body}\n}}")
        return name

    def strided(self, dtype: np.dtype, way: str) -> str:
        """Defines a function that does a "load" or a "store" of some lanes."""
        vector, scalar, each = self.vector(dtype), self.scalar(dtype), "for (int i = 0; i < lanes; ++i)"
        rest = f"{scalar} *first, ptrdiff_t stride, int lanes"
        text = {
            "load": f"{vector} load_{vector}(const {rest}) {{\n  {vector} a = {{0}};\n"
            f"  {each} (({scalar} *)&a)[i] = first[i * stride];\n  return a;\n}}",
            "store": f"void store_{vector}({rest}, {vector} a) {{\n  {each} first[i * stride] = a[i];\n}}",
        }
        self.definitions.setdefault(f"{way}_{vector}", f"static __attribute__((noinline)) {text[way]}")
        return f"{way}_{vector}"

    def literal(self, number: Any, dtype: np.dtype) -> str:
        if dtype.kind == "b":
            return "-1" if number else "0"
        if dtype.kind != "f":
            lowest = dtype.kind == "i" and number == np.iinfo(dtype).min
            return f"({number + 1} - 1)" if lowest else f"{number}{'u' * (dtype.kind == 'u')}"
        if not math.isfinite(number):
            return "NAN" if math.isnan(number) else "-" * (number < 0) + "INFINITY"
        # NumPy's `str` follows its print options, some of which drop digits.
        return repr(float(np.format_float_scientific(dtype.type(number)))) + "f" * (dtype.itemsize == 4)


def integer_like(dtype: np.dtype, kind: str = "i") -> np.dtype:
    return np.dtype(f"{kind}{dtype.itemsize}")


class Vectors:
    """Adds plain vector operations to `code`."""

    def __init__(self, code: Code, types: VectorTypes) -> None:
        self.code, self.types = code, types
        self._numbers: dict[tuple[str, np.dtype], Value] = {}

    def number(self, number: Any, dtype: np.dtype) -> Value:
        with np.errstate(all="ignore"):
            number = np.asarray(number).astype(dtype).item()
        text = f"{self.types.splat(dtype)}({self.types.literal(number, dtype)})"
        return self._numbers.setdefault((text, dtype), Value(text, (), dtype, True, self.code.root, number))

    def lane_numbers(self, dtype: np.dtype) -> Value:
        return self.code.value(self._listed(dtype, map(str, range(self.types.lanes))), dtype, uniform=False)

    def _listed(self, dtype: np.dtype, lanes: Any) -> str:
        return f"({self.types.vector(dtype)})" + "{{" + ", ".join(lanes) + "}}"

    def _on_integers(self, template: str, dtype: np.dtype, *arguments: Value) -> Value | None:
        """Counters and indices are computed in the processor's integer registers, where addresses need them."""
        if not all(a.dtype.kind != "f" and a.uniform and is_from_scalar(a) for a in arguments):
            return None
        scalar = template.format(*(self.types.lane(f"{{{i}}}", 0) for i in range(len(arguments))))
        return self.code.value(f"{self.types.splat(dtype)}({scalar})", dtype, *arguments)

    def infix(self, operator: str, a: Value, b: Value) -> Value:
        widened = "(uint64_t)" * (operator in ("+", "-", "*", "<<"))
        if scalar := self._on_integers(f"{widened}{{0}} {operator} {{1}}", a.dtype, a, b):
            return scalar
        if a.dtype.kind == "i" and operator in ("+", "-", "*", "<<"):  # signed overflow is undefined in C
            signed, unsigned = self.types.vector(a.dtype), self.types.vector(integer_like(a.dtype, "u"))
            return self.code.value(f"({signed})(({unsigned}){{0}} {operator} ({unsigned}){{1}})", a.dtype, a, b)
        return self.code.value(f"{{0}} {operator} {{1}}", a.dtype, a, b)

    def compare(self, operator: str, a: Value, b: Value) -> Value:
        if scalar := self._on_integers(f"-({{0}} {operator} {{1}})", ir.BOOL, a, b):
            return scalar
        own, mask = integer_like(self.types.held_as(a.dtype)), self.types.vector(ir.BOOL)
        template = f"({self.types.vector(own)})({{0}} {operator} {{1}})"
        return self.code.value(template if own == self.types.mask else _converted(template, mask), ir.BOOL, a, b)

    def cast(self, a: Value, dtype: np.dtype) -> Value:
        """As C converts. A boolean counts as the integer that holds it."""
        if a.dtype == np.int8 and dtype.kind == "f" and not a.uniform:
            a = self._widened(a)
        vector = _converted("{0}", self.types.vector(dtype))
        return self._on_integers("{0}", dtype, a) or self.code.value(vector, dtype, a)

    def _widened(self, a: Value) -> Value:
        """From 8 bits to 32. GCC would take the lanes one by one."""
        wide, lanes = self.types.vector(ir.INT32), self.types.lanes
        body = f"  return {_converted(_converted('a', self.types.vector(np.dtype('int16'))), wide)};"
        if needs := {8: "__AVX2__", 16: "__AVX512F__"}.get(lanes):
            x86 = f'  {wide} b;\n  __asm__("vpmovsxbd %1, %0" : "=v"(b) : "vm"(a));\n  return b;'
            body = f"#if defined({needs}) && !defined(__clang__)\n{x86}\n#else\n{body}\n#endif"
        return self.code.value(self.types.function(f"widen_{wide}", ir.INT32, [a.dtype], body) + "({0})", ir.INT32, a)

    def bits(self, a: Value, dtype: np.dtype) -> Value:
        if a.dtype == dtype:
            return a
        if a.template == f"({self.types.vector(a.dtype)}){{0}}" and a.arguments[0].dtype == dtype:
            return a.arguments[0]
        scalar = self._on_integers("{0}", dtype, a) if dtype.kind != "f" else None
        return scalar or self.code.value(f"({self.types.vector(dtype)}){{0}}", dtype, a)

    def select(self, which: Value, if_false: Value, if_true: Value) -> Value:
        if which.number is not None or if_false is if_true:
            return if_true if which.number else if_false
        dtype = if_true.dtype
        if scalar := self._on_integers("{0} ? {2} : {1}", dtype, which, if_false, if_true):
            return scalar
        own, vector = integer_like(self.types.held_as(dtype)), self.types.vector(dtype)
        mask = self.types.vector(own)
        body = f"  return ({vector})((a & ({mask})c) | (~a & ({mask})b));"
        name = self.types.function(f"select_{vector}", dtype, (own, dtype, dtype), body)
        which = which if own == self.types.mask else self.cast(which, own)
        return self.code.value(name + "({0}, {1}, {2})", dtype, which, if_false, if_true)

    def usually(self, flag: Value, if_false: Value, if_true: Value) -> Value:
        """`select` on a uniform flag that is nearly always true, as a branch that the processor will foresee."""
        dtype, test = if_true.dtype, "__builtin_expect({0} != 0, 1)"
        scalar = self._on_integers(test + " ? {2} : {1}", dtype, flag, if_false, if_true)
        return scalar or self.code.value(test.format("{0}[0]") + " ? {2} : {1}", dtype, flag, if_false, if_true)

    def gather_lanes(self, lanes: Sequence[tuple[Value, int]]) -> Value:
        """A vector that starts with these lanes of others."""
        sources = list(dict.fromkeys(value for value, _ in lanes))
        first, count, dtype = sources[0], self.types.lanes, sources[0].dtype
        in_order = len(lanes) > 1 and all(lane == i for i, (_, lane) in enumerate(lanes))
        if len(sources) == 1 and (first.uniform or in_order):
            return first
        if len(sources) > 2:
            listed = (f"{{{sources.index(value)}}}[{lane}]" for value, lane in lanes)
            return self.code.value(self._listed(dtype, listed), dtype, *sources, uniform=False)
        picks = [sources.index(value) * count + (i if value.uniform else lane) for i, (value, lane) in enumerate(lanes)]
        picks += (
            picks * count if len(picks) == 1 else [i + picks[-1] // count * count for i in range(len(picks), count)]
        )
        return self.shuffle(first, sources[-1], picks[:count], uniform=len(lanes) == 1)

    def shuffle(self, a: Value, b: Value, picks: Sequence[int], uniform: bool = False) -> Value:
        self.types.definitions.setdefault("SHUFFLE", _SHUFFLE)
        mask = self.types.vector(integer_like(self.types.held_as(a.dtype)))
        operands, cast = "{0}, {1}", ""
        if a.dtype == np.float64 and self.types.lanes == 8:
            # As integers, since GCC 12 takes some moves of 8 doubles, such as 0 1 7 7 4 5 6 7, for a `vpermilpd`.
            operands, cast = f"({mask}){{0}}, ({mask}){{1}}", f"({self.types.vector(a.dtype)})"
        shuffled = f"{cast}SHUFFLE({mask}, {operands}, {', '.join(map(str, picks))})"
        return self.code.value(shuffled, a.dtype, a, b, uniform=uniform)

    def each_lane(self, template: str, *arguments: Value) -> Value:
        """A scalar C expression, such as a call into the maths library."""
        dtype, letters = arguments[0].dtype, "abc"[: len(arguments)]
        if all(argument.uniform for argument in arguments):
            scalar = template.format(*(f"{{{i}}}[0]" for i in range(len(arguments))))
            return self.code.value(f"{self.types.splat(dtype)}({scalar})", dtype, *arguments)
        vector, scalar = self.types.vector(dtype), template.format(*(f"{letter}[i]" for letter in letters))
        body = f"  for (int i = 0; i < {self.types.lanes}; ++i) a[i] = {scalar};\n  return a;"
        stem = template.partition("(")[0]  # Only a call ever meets a whole vector.
        return self.call(self.types.function(f"each_{stem}_{vector}", dtype, [dtype] * len(letters), body), *arguments)

    def call(self, name: str, *arguments: Value) -> Value:
        listed = ", ".join(f"{{{i}}}" for i in range(len(arguments)))
        return self.code.value(f"{name}({listed})", arguments[0].dtype, *arguments)

    def fma(self, a: Value, b: Value, c: Value) -> Value:
        letter, size = self._kind(a.dtype)
        builtin = {64: "512_mask(a, b, c, -1, 4)", 32: "256(a, b, c)", 16: "(a, b, c)"}.get(size)
        x86 = f"defined({'__AVX512F__' if size == 64 else '__FMA__'})"
        lanes = f"{self.types.lanes}{letter}"
        neon = f'__asm__("fmla %0.{lanes}, %1.{lanes}, %2.{lanes}" : "+w"(c) : "w"(a), "w"(b));\n  return c;'
        return self._instruction(
            "fma",
            (a, b, c),
            ("defined(__clang__)", '_Pragma("clang fp contract(on)") return a * b + c;'),
            (builtin and x86, f"return __builtin_ia32_vfmaddp{letter}{builtin};"),
            (size == 16 and "defined(__aarch64__)", neon),
            otherwise="return a * b + c;",
        )

    def sqrt(self, a: Value) -> Value:
        each = f"for (int i = 0; i < {self.types.lanes}; ++i) a[i] = sqrt{'f' * (a.dtype.itemsize == 4)}(a[i]);"
        return self._instruction("sqrt", (a,), self._x86("sqrt", a.dtype, 1), otherwise=f"{each}\n  return a;")

    def larger(self, a: Value, b: Value, operator: str = ">") -> Value:
        """`a > b ? a : b`, so `b` if either is NaN; or the same with `<`."""
        name = "max" if operator == ">" else "min"
        vector, mask = self.types.vector(a.dtype), self.types.vector(integer_like(a.dtype))
        plain = f"{mask} m = ({mask})(a {operator} b);\n  return ({vector})((m & ({mask})a) | (~m & ({mask})b));"
        return self._instruction(name, (a, b), self._x86(name, a.dtype, 2), otherwise=plain)

    def larger_integer(self, a: Value, b: Value, operator: str = ">") -> Value:
        """As `larger`, for int32."""
        name, vector = "max" if operator == ">" else "min", self.types.vector(a.dtype)
        plain = f"{vector} m = a {operator} b;\n  return (m & a) | (~m & b);"
        needs = {16: "__AVX__", 32: "__AVX2__", 64: "__AVX512F__"}.get(self._kind(a.dtype)[1])
        x86 = f'__asm__("vp{name}sd %2, %1, %0" : "=v"(a) : "v"(a), "v"(b));\n  return a;'
        return self._instruction(name, (a, b), (needs and f"defined({needs})", x86), otherwise=plain)

    def or_but_where(self, a: Value, b: Value, mask: Value) -> Value:
        """The bits of `a | b`, and under the mask those of `a & b`. GCC does not see that this is one instruction."""
        vector, bits = self.types.vector(a.dtype), self.types.vector(integer_like(a.dtype))
        plain = f"{bits} x = ({bits})a, y = ({bits})b;\n  return ({vector})((x | y) ^ ((x ^ y) & ({bits})c));"
        x86 = '__asm__("vpternlogd $0xd4, %2, %1, %0" : "+v"(a) : "v"(b), "v"(c));\n  return a;'
        condition = self._kind(a.dtype)[1] in (16, 32, 64) and "defined(__AVX512VL__)"
        return self._instruction("or_but_where", (a, b, mask), (condition, x86), otherwise=plain)

    def scaled(self, a: Value, n: Value) -> Value:
        """`a` times 2 to the whole number `n`, which may be up to twice the largest exponent."""
        info = np.finfo(a.dtype)
        vector, unsigned = self.types.vector(a.dtype), self.types.vector(integer_like(a.dtype, "u"))
        rounder, half = (self.types.literal(x, a.dtype) for x in (1.5 * 2**info.nmant + info.maxexp - 1, 0.5))
        plain = (
            f"{vector} half = b * {half} + {rounder}, rest = b - (half - {rounder}) + {rounder};\n"
            f"  return a * ({vector})(({unsigned})half << {info.nmant}) * ({vector})(({unsigned})rest << {info.nmant});"
        )
        return self._instruction("scalef", (a, n), self._x86("scalef", a.dtype, 2, "__AVX512VL__"), otherwise=plain)

    def _kind(self, dtype: np.dtype) -> tuple[str, int]:
        return "s" if dtype.itemsize == 4 else "d", dtype.itemsize * self.types.lanes

    def _x86(self, name: str, dtype: np.dtype, count: int, needs: str | None = None) -> tuple[Any, str]:
        letter, size = self._kind(dtype)
        operands, inputs = ("%2, %1", '"v"(a), "v"(b)') if count == 2 else ("%1", '"v"(a)')
        return (
            size in (16, 32, 64) and f"defined({needs or ('__AVX512F__' if size == 64 else '__AVX__')})",
            f'__asm__("v{name}p{letter} {operands}, %0" : "=v"(a) : {inputs});\n  return a;',
        )

    def _instruction(self, name: str, arguments: Sequence[Value], *ways: tuple[Any, str], otherwise: str) -> Value:
        dtype = arguments[0].dtype
        name = f"{name}_{self.types.vector(dtype)}"
        if name not in self.types.definitions:
            cases = "#elif".join(f" {condition}\n  {body}\n" for condition, body in ways if condition)
            body = f"#if{cases}#else\n  {otherwise}\n#endif" if cases else f"  {otherwise}"
            self.types.function(name, dtype, [dtype] * len(arguments), body)
        return self.call(name, *arguments)


def is_from_scalar(a: Value) -> bool:
    """Whether an integer is at hand in an integer register, if it is the same in every lane."""
    is_load = a.dtype.kind != "b" and any(isinstance(argument, Place) for argument in a.arguments)
    return is_load or a.template.startswith("splat_")


def _converted(template: str, vector: str) -> str:
    return f"__builtin_convertvector({template}, {vector})"
