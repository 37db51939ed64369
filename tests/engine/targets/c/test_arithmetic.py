"""The exact operations of generated code give XLA's bits, on every pair of awkward values."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from tests.engine.targets.c.steps import (
    assert_none_wrong,
    in_generated_code,
    in_xla,
    on_each_element,
    pairs_of,
    wrong_ones,
)

FLOATS = ("float32", "float64", "bfloat16", "float16")
INTEGERS = ("int8", "uint8", "int16", "int32", "uint32", "int64", "uint64")
ON_ANY = ("max", "min", "eq", "ne", "lt", "le", "gt", "ge")
ON_NUMBERS = (*ON_ANY, "add", "sub", "mul", "div")
ON_BITS = ("bitwise_and", "bitwise_or", "bitwise_xor")
SHIFTS = ("shift_left", "shift_right_logical", "shift_right_arithmetic")


def awkward(dtype):
    if dtype == "bool":
        return np.array([False, True])
    if dtype in INTEGERS:
        info = np.iinfo(dtype)
        values = [0, 1, 2, 7, info.bits - 1, info.bits, info.max - 1, info.max, info.min, -1, -3, info.max // 3]
        return np.array([value for value in values if value >= info.min], dtype)
    sizes = [0, 0.3, 0.5, 0.49999997, 1, 1.5, 2.5, 127.9, 128, 256, 65519, 65520, 2**23 + 1, 2**31, 2**32, 2**63, 2**64]
    with np.errstate(all="ignore"):
        return np.array([*sizes, *(-size for size in map(float, sizes)), np.inf, -np.inf, np.nan]).astype(
            jnp.dtype(dtype)
        )


def operations(a, b):
    dtype = a.dtype.name
    if dtype == "bool":
        of_two, of_one = (*ON_ANY, *ON_BITS), ("bitwise_not",)
    elif dtype in INTEGERS:
        of_two = (*ON_NUMBERS, *ON_BITS, *SHIFTS, "rem")
        of_one = ("bitwise_not", "neg", "sign", "population_count", "clz", *["abs"] * dtype.startswith("i"))
    else:
        of_two, of_one = ON_NUMBERS, ("neg", "abs", "sign", "floor", "ceil", "round", "is_finite")
    results = {name: getattr(lax, name)(a, b) for name in of_two} | {name: getattr(lax, name)(a) for name in of_one}
    if dtype in FLOATS:
        results |= {"rint": jnp.rint(a), "clamp": lax.clamp(-b, a, b), "relu": jnp.maximum(a, 0)}
        results |= {f"{bits} bits": lax.reduce_precision(a, *bits) for bits in ((5, 3), (8, 7))}
        results |= {"at most one": jnp.minimum(a, 1), "through float32": a.astype("float32").astype(dtype)}
    return results


def assert_as_in_xla(function, arguments):
    """`arguments` has a list of vectors for each type."""
    length = max(len(a) for a in jax.tree.leaves(arguments))
    arguments = jax.tree.map(lambda a: np.resize(a, length), arguments)
    flat, structure = jax.tree.flatten(arguments)

    def on_each(*flat):
        return {dtype: function(*arrays) for dtype, arrays in structure.unflatten(flat).items()}

    actual, expected = on_each_element(on_each, *flat), in_xla(on_each, *flat)
    assert_none_wrong(
        {
            (dtype, name): wrong_ones(actual[dtype][name], array, *arguments[dtype])
            for dtype, arrays in expected.items()
            for name, array in arrays.items()
        }
    )


@pytest.mark.long
def test_floats(each_compiler, float64):
    assert_as_in_xla(operations, {dtype: pairs_of(awkward(dtype)) for dtype in FLOATS[:2]})


def test_floats_of_16_bits():
    assert_as_in_xla(operations, {dtype: pairs_of(awkward(dtype)) for dtype in FLOATS[2:]})


@pytest.mark.parametrize("dtypes", [("bool", "int8", "uint8", "int32", "uint32"), ("int16", "int64", "uint64")])
def test_integers(float64, dtypes):
    assert_as_in_xla(operations, {dtype: pairs_of(awkward(dtype)) for dtype in dtypes})


def test_conversions(float64):
    dtypes = ("bool", *INTEGERS, *FLOATS)
    arguments = {dtype: [awkward(dtype)] for dtype in dtypes}
    assert_as_in_xla(lambda a: {dtype: a.astype(dtype) for dtype in dtypes}, arguments)


def test_operations_on_numbers_that_the_generator_knows():
    """It folds them, or picks a cheaper form."""
    knowns = {"int32": (0, 1, -1, -(2**31)), "uint8": (0, 1, 255), "float32": (0.0, -0.0, 1.0, -2.0, np.inf, np.nan)}
    knowns["bool"] = False, True

    def with_knowns(a):
        names = ON_ANY if a.dtype == bool else ("max", "min", "mul", "div", "lt", *["rem"] * (a.dtype.kind != "f"))
        cases = itertools.product(names, map(a.dtype.type, knowns[a.dtype.name]), (1, -1))
        return {f"{name} {known} {order}": getattr(lax, name)(*(a, known)[::order]) for name, known, order in cases}

    assert_as_in_xla(with_knowns, {dtype: [awkward(dtype)] for dtype in knowns})


def test_a_product_is_rounded_once_for_all_who_read_it():
    def differences(a, b):
        return a * b - a * b, lax.optimization_barrier(b * a) - lax.optimization_barrier((a + 0) * b)

    for difference in in_generated_code(differences, *np.random.default_rng(0).normal(size=(2, 9)).astype("float32")):
        np.testing.assert_array_equal(difference, 0)


def test_numbers_keep_their_digits_whatever_numpy_prints(float64):
    with np.printoptions(legacy="1.13"):
        assert in_generated_code(lambda a: a * (1 / 3), np.float64(1)) == 1 / 3
