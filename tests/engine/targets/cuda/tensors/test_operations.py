"""Every operation of a tensor program, on every pair of awkward values, against the oracle."""

import jax
import numpy as np
import pytest

from funcrnn.engine.program import tensors as ir
from funcrnn.engine.targets.cuda import tensors
from tests.engine import tensors_oracle
from tests.engine.targets.cuda.tensors.harness import general_kernels

pytestmark = pytest.mark.usefixtures("machine", "compiler", "float64")
SHIFTS = ("shift_left", "shift_right_logical", "shift_right_arithmetic")
ON_BITS = ("not", "and", "or", "xor", *SHIFTS, "population_count", "clz")
ON_FLOATS = ("sqrt", "floor", "ceil", "round")
OF_TWO = (*ir.COMPARISONS, *SHIFTS, "add", "sub", "mul", "div", "max", "min", "and", "or", "xor", "rem")
OF_TWO += ("pow", "atan2", "nextafter")


def awkward(dtype):
    if dtype.kind == "b":
        return np.array([False, True])
    if dtype.kind == "f":
        sizes = [0.0, 0.3, 0.5, 0.999, 1.0, 1.5, 2.5, 7.25, 128.0, 65520.0, 2.0**31, 2.0**64, np.inf]
        return np.array([*sizes, *(-size for size in sizes), np.nan], dtype)
    info = np.iinfo(dtype)
    values = [0, 1, 2, 7, info.bits - 1, info.bits, info.max - 1, info.max, info.min, -1, -3]
    return np.array([value for value in values if value >= info.min], dtype)


def operations_on(dtype):
    if dtype.kind == "b":
        return ["not", "and", "or", "xor", "add", "mul", "max", "min"]
    if dtype.kind == "f":
        roundings = ["round_bfloat16", "round_float16"] * (dtype == ir.FLOAT32)
        return [*(name for name in ir.ARITHMETIC if name not in ON_BITS), *ir.FUNCTIONS, *roundings]
    return [*(name for name in ir.ARITHMETIC if name not in ON_FLOATS and (name, dtype.kind) != ("abs", "u")), "rem"]


def program_for(dtype, size):
    operands, axis = tuple(ir.Buffer((size,), dtype) for _ in range(2)), ir.Axis(size)
    at = (ir.Index.of(axis),)
    loads = tuple(ir.Load(buffer, at) for buffer in operands)
    values = {name: ir.Apply(name, loads[: 1 + (name in OF_TWO)], dtype) for name in operations_on(dtype)}
    values |= {name: ir.Apply(name, loads, ir.BOOL) for name in ir.COMPARISONS}
    others = map(np.dtype, ("bool", "int8", "uint32", "int64", "uint64", "float32"))
    values |= {other.name: ir.Apply("convert", loads[:1], other) for other in others}
    values |= {f"number{i}": ir.Number(number, dtype) for i, number in enumerate(awkward(dtype)[-4:])}
    stores = [
        ir.Store(ir.Load(ir.Buffer((size,), value.dtype, f"{name}_"), at), value) for name, value in values.items()
    ]
    body = tuple(ir.Nest((axis,), (store,)) for store in stores)
    return ir.TensorProgram(operands, tuple(store.target.buffer for store in stores), body)


@pytest.mark.long
@pytest.mark.parametrize("type_name", ["bool", "int8", "uint32", "int64", "float32", "float64"])
def test_operations(type_name):
    dtype = np.dtype(type_name)
    a, b = operands = [grid.ravel() for grid in np.meshgrid(awkward(dtype), awkward(dtype))]
    program = program_for(dtype, a.size)
    expected = dict(zip(program.operands, operands, strict=True))
    tensors_oracle.run(program.body, expected, {})
    with general_kernels(blocks_only=True):
        results = jax.device_get(tensors.built(program)(operands, 1, [1] * len(program.results)))
    wrong = {}
    for buffer, actual in zip(program.results, results, strict=True):
        right = actual == expected[buffer]
        if buffer.dtype.kind == "f":
            tolerance = 200 * np.finfo(buffer.dtype).eps * (buffer.name[:-1] in (*ir.FUNCTIONS, "div"))
            right = np.isclose(actual, expected[buffer], tolerance, tolerance, equal_nan=True)
        if buffer.name == "digamma_":  # At this pole JAX gives NaN or an infinity, depending on its version.
            right = np.where(a == 0, np.isnan(actual), right)
        wrong[buffer.name] = [(a[i], b[i], actual[i], expected[buffer][i]) for i in np.flatnonzero(~right)[:2]]
    assert not {name: found for name, found in wrong.items() if found}
