"""Every function of generated code, against NumPy and SciPy in float64, over the whole range of each type."""

import functools
import math

import jax
import numpy as np
import pytest
import scipy.special
from jax import lax

from funcrnn.engine.program import tensors as ir
from tests.engine.targets.c.steps import assert_none_wrong, in_generated_code, on_each_element, pairs_of, wrong_ones


def digamma(x):
    """SciPy's own reflection loses digits near the poles."""
    reflected = scipy.special.digamma(1 - x) - np.pi / np.tan(np.pi * (x - x.round()))
    return np.where(x <= 0, np.where(x == x.round(), np.nan, reflected), scipy.special.digamma(x))


OF_ONE = {
    **{name: getattr(np, name) for name in ("exp", "exp2", "expm1", "log", "log2", "log1p", "cbrt", "sqrt")},
    **{name: getattr(np, name) for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh")},
    **{name: getattr(np, name) for name in ("asin", "acos", "atan", "asinh", "acosh", "atanh")},
    **{"logistic": scipy.special.expit, "erf": scipy.special.erf},
    "erf_inv": lambda x: np.copysign(scipy.special.erfinv(x), x),
    "erfc": np.vectorize(math.erfc),
    "lgamma": lambda x: np.where(np.isinf(x), np.inf, scipy.special.gammaln(x)),
    "digamma": digamma,
}
OF_TWO = {"pow": np.power, "atan2": np.arctan2, "rem": np.fmod}
ULPS, MORE_ULPS = 4, {"lgamma": 8, "digamma": 8, "erfc": 16, "erf_inv": 16}
# These two have zeros near which only the absolute error is small.
FLOORS = {"lgamma": 16, "digamma": 4}


def special_values(dtype):
    info = np.finfo(dtype)
    sizes = [0, info.tiny, 1e-30, 0.5, 1 - info.epsneg, 1, 1 + info.eps, 2, 2.5, 3, 1e10, info.max, np.inf]
    return np.array([*sizes, *(-size for size in sizes), np.nan], dtype)


def points(dtype):
    rng, info = np.random.default_rng(0), np.finfo(dtype)
    sizes = [
        rng.uniform(0, 1, 2000),
        rng.uniform(0, 30, 2000),
        2 ** rng.uniform(-20, 24, 2000),
        2 ** rng.uniform(info.minexp, info.maxexp - 1e-3, 2000),
        1 + rng.choice([-1, 1], 1000) * 2 ** rng.uniform(-info.nmant, 0, 1000),
        np.log(info.max) + rng.uniform(-3, 2, 500),
        np.arange(1, 4000) * np.pi / 2,
        np.arange(200) / 2,
    ]
    return np.concatenate([*sizes, *(-part for part in sizes), special_values(dtype)]).astype(dtype)


def test_no_function_is_left_out():
    assert set(ir.FUNCTIONS) - {"nextafter"} <= {*OF_ONE, *OF_TWO}


@pytest.mark.long
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_functions(each_compiler, dtype):
    x, rng = points(dtype), np.random.default_rng(1)
    a, b = (
        np.concatenate([special, rng.uniform(-9, 9, 2000), rng.uniform(0, 9, 500).round()]).astype(dtype)
        for special in pairs_of(special_values(dtype))
    )
    a[-1000:] = rng.uniform(-9, 9, 1000)
    a, b = np.resize(a, len(x)), np.resize(b, len(x))
    named = {name: getattr(lax, name) for name in OF_ONE if hasattr(lax, name)}  # JAX 0.10 has no `log2`

    def everything(x, a, b):
        return {name: function(x) for name, function in named.items()} | {n: getattr(lax, n)(a, b) for n in OF_TWO}

    with jax.enable_x64(dtype == "float64"):
        results = on_each_element(everything, x, a, b)
    found = {}
    for name, actual in results.items():
        arguments = (a, b) if name in OF_TWO else (x,)
        with np.errstate(all="ignore"):
            expected = (OF_ONE | OF_TWO)[name](*(array.astype("float64") for array in arguments)).astype(dtype)
        found[name] = wrong_ones(
            actual, expected, *arguments, ulps=MORE_ULPS.get(name, ULPS), floor=FLOORS.get(name, 0)
        )
    assert_none_wrong(found)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_results_that_are_whole_numbers_are_exact(dtype):
    n = np.arange(20, dtype=dtype)
    with jax.enable_x64(dtype == "float64"):
        results = in_generated_code(lambda n: (lax.exp2(n), 2**n, (-n) ** (0 * n + 3), lax.sqrt(n * n)), n)
    jax.tree.map(functools.partial(np.testing.assert_array_equal, strict=True), results, (2**n, 2**n, -(n**3), n))
