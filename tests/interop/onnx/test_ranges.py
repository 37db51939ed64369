"""Each rule at the ends of its range, against JAX: zeros, infinities, NaN, far tails, and the limits of each type."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.scipy import special

import funcrnn as fr
from tests.interop.helpers import in_onnxruntime
from tests.support import random_params

LARGEST = np.finfo(np.float32).max
NEGLIGIBLE = 1e-36  # XLA flushes subnormal numbers to zero, also on the way to a result
SIZES = [0, 1e-37, 1e-20, 1e-7, 1e-3, 0.3, 0.49999997, 0.5, 0.999999, 1, 1.000001, 1.5, 2.5, 3, 4, 6, 9, 12, 17, 20]
SIZES += [40, 80, 88.5, 89.2, 120, 127.5, 300, 4e4, 7e4, 2**23 + 1, 2**31, 5e9, 1e19, 1e30, LARGEST, np.inf]
FLOATS = np.float32([np.nan, *SIZES, *np.negative(np.float32(SIZES))])
FEW = np.float32([np.nan, -np.inf, -LARGEST, -7, -1, -0.5, -1e-30, -0.0, 0, 1e-30, 0.5, 1, 2, 1e10, LARGEST, np.inf])
INTEGERS = ["int8", "uint8", "int16", "uint16", "int32", "uint32"]

pytestmark = pytest.mark.filterwarnings("ignore:the ONNX model takes exactly 1 rows")


def disagreements(functions, *arguments, tolerance=2e-5):
    """For each function, the arguments at which the export gives another value than JAX, relative to that value."""

    def step(params, x, state):
        return {name: function(*(leaf[0] for leaf in x))[None] for name, function in functions.items()}, state

    xs, state = tuple(argument[None, None] for argument in arguments), np.zeros((1, 1), np.float32)
    model = fr.interop.to_onnx(step, None, state=state, xs=xs)
    inputs = {f"x.{k}": x.astype(np.int64) if x.dtype.kind in "iu" else x for k, x in enumerate(xs)}
    exported = in_onnxruntime(model, **inputs, state=state)
    found = {}
    for name, expected in jax.jit(step)(None, [x[0] for x in xs], None)[0].items():
        got, expected = exported[f"y.{name}"][0, 0], np.asarray(expected[0])
        assert (got.shape, got.dtype) == (expected.shape, expected.dtype), name
        if expected.dtype.kind == "f":
            agree = np.isclose(got, expected, rtol=tolerance, atol=NEGLIGIBLE, equal_nan=True)
        else:
            agree = got == expected
        if wrong := np.flatnonzero(~agree.reshape(len(agree), -1).all(1)).tolist():
            found[name] = [(*(a[k].tolist() for a in arguments), got[k].tolist(), expected[k].tolist()) for k in wrong]
    return found


def combinations(values, count):
    return np.array(list(itertools.product(values, repeat=count)), values.dtype)


def limits(dtype):
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    return np.array(sorted({low, low + 1, max(low, -7), max(low, -1), 0, 1, 2, 7, high // 2, high - 1, high}), dtype)


def by_name(module, names):
    return {name: getattr(module, name) for name in names.split()}


HALF = by_name(lax, "logistic erfc expm1")
ONE_FLOAT = {
    **by_name(lax, "abs neg sign floor ceil round is_finite square sqrt rsqrt cbrt exp exp2 expm1 log log1p"),
    **by_name(lax, "sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh logistic erf erfc"),
    **by_name(jnp, "log2 log10 rint trunc isnan isinf nan_to_num reciprocal"),
    **by_name(jax.nn, "relu relu6 softplus log_sigmoid silu elu selu celu mish soft_sign hard_tanh hard_sigmoid"),
    **by_name(special, "ndtr log_ndtr logit i0e i1e"),
    **{f"power {y}": lambda x, y=y: x**y for y in (-3, -1, 0, 3)},
    **{f"to {dtype}": lambda x, dtype=dtype: x.astype(dtype) for dtype in ("bool", *INTEGERS)},
    **{f"to {dtype}": lambda x, dtype=dtype: x.astype(dtype).astype("float32") for dtype in ("float16", "bfloat16")},
    "gelu": lambda x: jax.nn.gelu(x, approximate=False),
    **{f"{name} in float16": lambda x, f=f: jnp.isfinite(f(x.astype("float16"))) for name, f in HALF.items()},
    "log of a sigmoid": lambda x: jnp.log(jax.nn.sigmoid(jnp.clip(x, -80, 0))),
}
TWO_FLOATS = {
    **by_name(lax, "add sub mul div rem pow max min atan2 eq ne lt le gt ge"),
    **by_name(jnp, "logaddexp hypot fmax mod"),
    "clamp": lambda a, b: lax.clamp(-1.0, a, b),
    "clamp from below": lambda a, b: lax.clamp(a, b, 1.0),
}
ROWS = {
    **{name: lambda x, f=f: f(x, 1) for name, f in by_name(jnp, "max min argmax argmin sum prod sort argsort").items()},
    **{name: lambda x, f=f: f(x, 1) for name, f in by_name(lax, "cummax cummin cumsum cumprod").items()},
    "top_k": lambda x: lax.top_k(x, 2)[0],
    "top_k places": lambda x: lax.top_k(x, 2)[1],
}
ROWS_OF_FLOATS = ROWS | {
    **{name: lambda x, f=f: f(x, 1) for name, f in by_name(jax.nn, "softmax log_softmax logsumexp").items()},
    "cumlogsumexp": lambda x: lax.cumlogsumexp(x, 1),
    "max pool": lambda x: lax.reduce_window(x, -jnp.inf, lax.max, (1, 2), (1, 1), "SAME"),
    "min pool": lambda x: lax.reduce_window(x, jnp.inf, lax.min, (1, 2), (1, 1), "SAME"),
    "sum pool": lambda x: lax.reduce_window(x, 0.0, lax.add, (1, 2), (1, 1), "SAME"),
    "wide sort": lambda x: jnp.argsort(jnp.tile(x, (1, 30))),
    "wide top_k": lambda x: lax.top_k(jnp.tile(x, (1, 30)), 4)[1],
    "wide argmin": lambda x: jnp.tile(x, (1, 30)).argmin(1),
    "max of nothing": lambda x: x[:, :0].max(1, initial=-jnp.inf),
    "max down columns": lambda x: x.T.max(0),
    "product": lambda x: x @ np.float32([0, 1, 2]),
    "convolution": lambda x: lax.conv(x[:, None], np.float32([[[0, 2]]]), [1], "SAME"),
    "add at": lambda x: x.at[:, np.array([0, 0])].add(x[:, 1:]),
    "multiply at": lambda x: x.at[:, 0].multiply(x[:, 1]),
}
TWO_INTEGERS = {
    **by_name(lax, "add sub mul div rem max min eq ne lt le gt ge"),
    **by_name(jnp, "floor_divide mod"),
    **{f"to {dtype}": lambda a, _, dtype=dtype: a.astype(dtype) for dtype in ("bool", "float32", *INTEGERS)},
    "neg": lambda a, _: -a,
    "abs": lambda a, _: abs(a),
    "sign": lambda a, _: lax.sign(a),
    "cube": lambda a, _: a**3,
    "power of a float": lambda a, b: lax.pow(a.astype("float32"), b),
    "read": lambda a, _: jnp.arange(5.0).at[a].get(mode="clip"),
    "read or fill": lambda a, _: jnp.arange(5.0).at[a].get(mode="fill"),
    "slice": lambda a, _: jax.vmap(lambda k: lax.dynamic_slice(jnp.arange(5.0), [k], [2]))(a),
    "one slice": lambda a, _: lax.map(lambda k: lax.dynamic_slice(jnp.arange(5.0), [k], [2]), a),
    "write": lambda a, _: jax.vmap(lambda k: jnp.arange(5.0).at[k].set(9))(a),
    "write a slice": lambda a, _: lax.map(lambda k: lax.dynamic_update_slice(jnp.arange(5.0), jnp.ones(2), [k]), a),
    "switch": lambda a, _: lax.map(lambda k: lax.switch(k, [lambda: 1.0, lambda: 2.0, lambda: 3.0]), a),
}


COMPLEX = {
    **by_name(jnp, "abs angle sign sqrt log exp tanh"),
    "quotient": lambda z: (1 + 2j) / z,
}


def test_functions_of_one_float():
    assert disagreements(ONE_FLOAT, FLOATS) == {}


def test_the_bits_of_a_float_are_exact():
    def bits(x):
        return lax.bitcast_convert_type(x, jnp.int32)

    functions = {
        "bits": bits,
        "and back": lambda x: lax.bitcast_convert_type(bits(x), jnp.float32),
        "masked": lambda x: lax.bitcast_convert_type(bits(x) & -4096, jnp.float32),
    }
    powers = np.float32(2.0 ** np.arange(-125, 128))
    beside = [np.nextafter(powers, np.float32(way)) for way in (0, np.inf)]
    assert disagreements(functions, np.concatenate([FLOATS, powers, *beside, -beside[0]]), tolerance=0) == {}


def test_functions_of_two_floats():
    assert disagreements(TWO_FLOATS, *combinations(FEW, 2).T) == {}


def test_rows_of_floats():
    assert disagreements(ROWS_OF_FLOATS, combinations(np.float32([np.nan, -np.inf, -90, 0, 1, 1e30, np.inf]), 3)) == {}


@pytest.mark.long
@pytest.mark.parametrize("dtype", INTEGERS)
def test_integers(dtype):
    assert disagreements(TWO_INTEGERS, *combinations(limits(dtype), 2).T) == {}
    assert disagreements(ROWS, combinations(limits(dtype)[[0, 2, -2, -1]], 3)) == {}


def test_complex_numbers_whose_squares_do_not_fit():
    def on_parts(function):
        return lambda re, im: jnp.stack([(y := function(lax.complex(re, im))).real, jnp.imag(y)], 1)

    parts = combinations(np.float32([-1e30, -3, -1e-30, 1e-30, 0.5, 80, 1e30]), 2).T
    assert disagreements({name: on_parts(function) for name, function in COMPLEX.items()}, *parts) == {}


def test_matrices_that_have_no_factors_give_no_numbers():
    functions = {
        "cholesky": lambda x: jnp.isfinite(jnp.linalg.cholesky(x.reshape(-1, 2, 2))).all((1, 2)),
        "inverse": lambda x: jnp.isfinite(jnp.linalg.inv(x.reshape(-1, 2, 2))).all((1, 2)),
    }
    assert disagreements(functions, combinations(np.float32([np.nan, -1, 0, 4]), 4)) == {}


ACTIVATIONS = "tanh sigmoid relu softsign softplus elu leaky_relu thresholded_relu affine hard_sigmoid scaled_tanh"


@pytest.mark.long
@pytest.mark.parametrize("kind", [fr.elman, fr.gru, fr.lstm])
def test_recurrent_nodes_on_huge_inputs(kind):
    xs = np.float32([-1e15, -200, -30, 0, 30, 200, 1e15]).reshape(-1, 1, 1)
    for name in ACTIVATIONS.split():
        cell = kind(1, activation=name)
        params = jax.tree.map(lambda leaf: np.full(leaf.shape, 0.5, np.float32), random_params(cell, xs))
        got = in_onnxruntime(fr.interop.to_onnx(cell, params, state=False), x=xs)["y"]
        np.testing.assert_allclose(got[:, 0], cell.step(params, xs[:, 0])[0], rtol=1e-5, atol=1e-6, err_msg=name)
