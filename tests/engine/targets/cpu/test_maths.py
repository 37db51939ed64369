"""Each operation on its own: accuracy in units of the last place, special values, and rounding."""

import ast
import dataclasses
import itertools
import math

import jax
import numpy as np
import pytest

from funcrnn.engine.program import rows as ir
from funcrnn.engine.targets import cpu
from funcrnn.engine.targets.cpu import library
from funcrnn.engine.targets.cpu.translate import Translation
from tests.engine import rows_oracle
from tests.engine.targets.cpu.programs import BOOL, FLOAT32, FLOAT64, NARROW, compiled

pytestmark = pytest.mark.parametrize("dtype", [FLOAT32, FLOAT64], ids=str)

SPECIAL = [0, -0.0, 1, -1, 0.5, -2.5, 3, 1e-6, -1e-20, 20, -40, 200, -1e4, 1e30, np.inf, -np.inf, np.nan]
EXACT = {
    **{name: getattr(np, name) for name in ("exp", "expm1", "log", "log1p", "tanh", "sqrt")},
    "logistic": lambda x: 1 / (1 + np.exp(-x)),
    "rsqrt": lambda x: 1 / np.sqrt(x),
}


def one_step(dtype, arrays, values, stored=None):
    """The program that reads one row of each array, and writes each of the values after them."""
    inputs = [ir.Input(index, array.size) for index, array in enumerate(arrays)]
    streams = tuple(ir.Stream(array.size, array.dtype, False) for array in arrays)
    everything = [*inputs, *values]
    written = list(enumerate(everything))[len(inputs) if values else 0 :]
    outputs = tuple((ir.Stream(v.width, stored or dtype, False), ir.Span(i, 0, v.width)) for i, v in written)
    program = ir.Program(dtype, tuple(everything), streams, (), outputs, (), False, None)
    return program, ir.Operands(1, 1, [array.reshape(1, 1, -1) for array in arrays], [], [], [], [])


def maps(names, arity, width):
    return [ir.Map(name, tuple(ir.Span(i, 0, width) for i in range(arity)), width) for name in names]


def outputs_of(program, operands):
    with jax.enable_x64(program.dtype == FLOAT64):
        return [output.ravel() for output in compiled(program, operands)().outputs]


def assert_same_as_reference(program, operands, rtol=0.0):
    expected, tiny = rows_oracle.run(program, operands).outputs, np.finfo(np.float32).tiny
    for (_, span), got, want in zip(program.outputs, outputs_of(program, operands), expected, strict=True):
        with np.errstate(invalid="ignore"):
            got, want = got.astype(float), want.ravel().astype(float)
        np.testing.assert_allclose(got, want, rtol=rtol, atol=tiny, err_msg=str(program.values[span.value]))


@np.errstate(all="ignore")
def test_elementary_functions_are_within_three_ulp_everywhere(instruction_set, dtype):
    if dtype == FLOAT64 and np.finfo(np.longdouble).eps == np.finfo(float).eps:
        pytest.skip("this platform has no wider type to judge float64 by")
    rng, info = np.random.default_rng(0), np.finfo(dtype)
    everywhere = np.exp2(rng.uniform(info.minexp, info.maxexp, 40_000)) * rng.choice([-1, 1], 40_000)
    edge = np.log(info.max) + rng.uniform(-3, 1, 5_000)
    x = np.concatenate([everywhere, edge, -edge, *(rng.uniform(-s, s, 30_000) for s in (1, 4, 20, edge[0]))]).astype(
        dtype
    )
    results = outputs_of(*one_step(dtype, [x], maps(EXACT, 1, x.size)))
    for (name, function), got in zip(EXACT.items(), results, strict=True):
        exact = function(x.astype(np.longdouble if dtype == FLOAT64 else float))
        rounded = exact.astype(dtype)
        finite, subnormal = np.isfinite(rounded), np.abs(rounded) <= info.tiny
        np.testing.assert_array_equal(got[~finite], rounded[~finite], name)
        assert np.all(np.abs(got[subnormal]) <= info.tiny), name
        ulps = (np.abs(got - exact) / np.spacing(np.abs(rounded)))[finite & ~subnormal]
        assert ulps.max() <= 3, name


def test_the_error_functions_are_within_six_ulp(instruction_set, dtype):
    rng = np.random.default_rng(0)
    x = np.concatenate([rng.uniform(-5, 9, 30_000), rng.normal(size=5_000) * 10 ** rng.uniform(-30, 0, 5_000)]).astype(
        dtype
    )
    results = outputs_of(*one_step(dtype, [x], maps(("erf", "erfc"), 1, x.size)))
    for function, got in zip((math.erf, math.erfc), results, strict=True):
        exact = np.array([function(number) for number in x.tolist()])
        assert (np.abs(got - exact) / np.spacing(np.abs(exact.astype(dtype)))).max() <= 6, function


def test_every_operation_on_special_values(instruction_set, dtype):
    pair = [grid.astype(dtype) for grid in np.meshgrid(SPECIAL, SPECIAL)]
    width, logical = pair[0].size, ("and", "or")
    values = maps(ir.UNARY, 1, width) + maps([name for name in ir.BINARY if name not in logical], 2, width)
    select = ir.Map("select", (ir.Span(0, 0, width), ir.Span(1, 0, width), ir.Span(0, 0, width)), width)
    assert_same_as_reference(*one_step(dtype, pair, [*values, select]), rtol=4 * np.finfo(dtype).eps)
    truths = [np.array([0, 0, 1, 1], bool), np.array([0, 1, 0, 1], bool)]
    assert_same_as_reference(*one_step(dtype, truths, maps(logical, 2, 4), stored=BOOL))


def test_every_fused_expression_equals_its_parts(instruction_set, dtype):
    rng, width = np.random.default_rng(0), 83
    arrays = [(rng.integers(-3, 4, width) / 4).astype(dtype) for _ in range(4)]  # Sums are exact, and some are equal.
    values = []

    def build(node, sources):
        if isinstance(node, ast.Name):
            return ir.Span(next(sources), 0, width)
        name, operands = node.func.id, tuple(build(argument, sources) for argument in node.args)
        reduction = name.removeprefix("reduce_")
        values.append(ir.Map(name, operands, width) if reduction == name else ir.Reduce(reduction, *operands))
        return ir.Span(len(arrays) + len(values) - 1, 0, values[-1].width)

    for expression in (name for name in library.loaded().operations if name.count("(") > 1):
        values.clear()
        build(ast.parse(expression, mode="eval").body, itertools.count())
        program, operands = one_step(dtype, arrays, values)
        program = dataclasses.replace(program, outputs=program.outputs[-1:])
        cpu.plan(translation := Translation(program, operands))
        assert [each.operation for each in translation.code.instructions] == [expression]
        assert_same_as_reference(program, operands, rtol=4 * np.finfo(dtype).eps)


def test_reductions_see_every_column_and_no_other(instruction_set, dtype):
    x = np.concatenate([[np.nan], np.arange(1, 70), [np.nan], -np.arange(1, 70), [np.inf, -np.inf]]).astype(dtype)
    spans = [(start, width) for start in (0, 1, 40, 71) for width in (1, 3, 8, 16, 31, 33, 69, 70, 71)]
    values = [ir.Reduce(name, ir.Span(0, *span)) for name in ir.REDUCTIONS for span in spans]
    assert_same_as_reference(*one_step(dtype, [x], values))


@pytest.mark.parametrize("narrow", NARROW, ids=str)
@np.errstate(all="ignore")
def test_every_16_bit_number_is_read_and_every_tie_is_rounded(instruction_set, dtype, narrow):
    numbers = np.arange(1 << 16, dtype=np.uint16).view(narrow)
    assert_same_as_reference(*one_step(dtype, [numbers], []))
    wide = numbers.astype(np.float32)
    ties = np.append(wide[:-1] + (wide[1:] - wide[:-1]) / 2, np.float32([65520, np.finfo(np.float32).max]))
    x = np.concatenate([wide, ties, np.nextafter(ties, np.inf), np.nextafter(ties, -np.inf)]).astype(dtype)
    x = x[~(np.abs(x) < np.finfo(np.float32).tiny)]
    assert_same_as_reference(*one_step(dtype, [x], [], stored=narrow))
