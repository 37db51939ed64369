"""Makes a C function of each piece of `maths` that a program uses."""

from __future__ import annotations

import numpy as np

from funcrnn.engine.program import tensors as ir
from funcrnn.engine.targets.c import maths
from funcrnn.engine.targets.c.arithmetic import Arithmetic
from funcrnn.engine.targets.c.code import Code, Value
from funcrnn.engine.targets.c.ranges import RangedArithmetic
from funcrnn.engine.targets.c.render import Renderer
from funcrnn.engine.targets.c.vectors import VectorTypes

_FROM_LIBRARY = {"rem": "fmod", "nextafter": "nextafter", "cbrt": "cbrt", "pow": "pow"}
_IN_FLOAT64 = ("pow", "lgamma", "digamma")  # Their formulas cancel, and would lose digits in float32.
_PERIODIC = ("sin", "cos", "tan")
_LONGEST_INLINED = 80  # Lines. A call costs about ten instructions, which beyond this is worth the shorter compilation.


class Operations(RangedArithmetic):
    """Every operation of a tensor program. `is_repeatable` is as in `TensorProgram`."""

    def __init__(self, code: Code, types: VectorTypes, *, is_repeatable: bool = False) -> None:
        super().__init__(code, types)
        self._is_repeatable = is_repeatable

    def apply(self, operation: str, dtype: np.dtype, *arguments: Value) -> Value:
        if dtype.kind != "f" or (operation not in ir.FUNCTIONS and not operation.startswith("round_")):
            return super().apply(operation, dtype, *arguments)
        is_lone = all(a.uniform for a in arguments) and not self._is_repeatable
        # The library is quicker on one number, unless there are wide registers to save around the call.
        lone_angle = operation in _PERIODIC and is_lone and dtype.itemsize * self.types.lanes <= 16
        if lone_angle or (operation in _FROM_LIBRARY and (operation != "pow" or dtype != ir.FLOAT32 or is_lone)):
            listed = ", ".join(f"{{{i}}}" for i in range(len(arguments)))
            return self.each_lane(f"{in_library(_FROM_LIBRARY.get(operation, operation), dtype)}({listed})", *arguments)
        return self.call(defined(self.types, operation, dtype, len(arguments)), *arguments)


def in_library(name: str, dtype: np.dtype) -> str:
    return name + "f" * (dtype == ir.FLOAT32)


def defined(
    types: VectorTypes, operation: str, dtype: np.dtype, count: int, kind: type[Arithmetic] = Arithmetic
) -> str:
    name = f"{operation}_{types.vector(dtype)}"
    if name in types.definitions:
        return name
    if operation in _IN_FLOAT64 and dtype == ir.FLOAT32:
        return types.function(name, dtype, [dtype] * count, _in_halves(types, operation, count), inline=False)
    ops = kind(Code(), types)
    parameters = [Value(letter, (), dtype, False, ops.code.root) for letter in "ab"[:count]]
    result = getattr(maths, operation)(*(maths.Real(ops, parameter) for parameter in parameters)).value
    renderer = Renderer(types, ops.code, [result], {}, ())
    lines = renderer.lines()
    if operation in _PERIODIC:
        lines += _for_large_angles(ops, operation, dtype, renderer.text(result))
    body = "\n".join([*lines, f"  return {renderer.text(result)};"])
    return types.function(name, dtype, [dtype] * count, body, inline=len(lines) <= _LONGEST_INLINED)


def _in_halves(types: VectorTypes, operation: str, count: int) -> str:
    half = VectorTypes(max(types.lanes // 2, 1), np.dtype("int64"), types.definitions)
    wide = defined(half, operation, ir.FLOAT64, count)
    single, double = half.vector(ir.FLOAT32), half.vector(ir.FLOAT64)
    listed = ", ".join(f"__builtin_convertvector(parts[{i}].halves[i], {double})" for i in range(count))
    given = ", ".join("{" + letter + "}" for letter in "ab"[:count])
    return (
        f"  union {{ {types.vector(ir.FLOAT32)} whole; {single} halves[2]; }} parts[] = {{{given}}};\n"
        f"  for (int i = 0; i < 2; ++i) parts[0].halves[i] = __builtin_convertvector({wide}({listed}), {single});\n"
        "  return parts[0].whole;"
    )


def _for_large_angles(ops: Arithmetic, operation: str, dtype: np.dtype, result: str) -> list[str]:
    types, limit = ops.types, ops.types.literal(maths.largest_angle(dtype), dtype)
    mask = types.vector(np.dtype(f"i{dtype.itemsize}"))
    each = f"if (a[i] > {limit} || a[i] < -{limit}) b[i] = {in_library(operation, dtype)}(a[i]);"
    body = f"  for (int i = 0; i < {types.lanes}; ++i) {each}\n  return b;"
    mend = types.function(f"far_{operation}_{types.vector(dtype)}", dtype, [dtype] * 2, body, inline=False)
    bytes_ = types.vector(np.dtype("int8"))
    return [
        f"  {bytes_} far = __builtin_convertvector(({mask})(a * a > {limit} * {limit}), {bytes_});",
        "  uint64_t any[2] = {0, 0};",
        "  __builtin_memcpy(any, &far, sizeof far);",
        f"  if (__builtin_expect((any[0] | any[1]) != 0, 0)) return {mend}(a, {result});",
    ]
