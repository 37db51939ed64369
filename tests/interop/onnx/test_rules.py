"""Each of JAX's primitives in a step, against JAX itself, with a free batch size."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.scipy.linalg import solve_triangular

import funcrnn as fr
from tests.interop.helpers import assert_onnx_agrees, by_name, in_onnxruntime
from tests.support import normal

XS = np.asarray(normal(0, 3, 2, 12))
TABLE = np.asarray(normal(1, 5, 4, 3))


def places(x, count=4):
    """Some of them are out of range, on either side."""
    return (6 * x[:, :count]).astype(jnp.int32)


def elementwise(x):
    unit, tiny, halves = jnp.tanh(x), 1e-6 * x, jnp.floor(4 * x) / 2
    functions = [jnp.abs, jnp.sin, jnp.cos, jnp.arctan, jnp.sinh, jnp.cosh, jnp.arcsinh, jnp.sign, jnp.ceil, jnp.cbrt]
    functions += [jnp.exp2, jnp.expm1, jnp.square, lax.erf, lax.erfc, jax.nn.softplus, jax.nn.elu, jax.nn.log_sigmoid]
    return [
        *(function(x) for function in functions),
        *(function(0.9 * unit) for function in (jnp.arcsin, jnp.arccos, jnp.arctanh, jnp.tan, jnp.log1p)),
        *(function(1.5 + abs(x)) for function in (jnp.arccosh, jnp.log2, lax.rsqrt, lambda a: a**x, lambda a: a**-3)),
        *(jnp.log1p(tiny), jnp.expm1(tiny), jnp.round(halves), lax.round(halves), x % 0.7, lax.clamp(-0.5, x, 0.3)),
        *(jnp.arctan2(x, x[:, ::-1]), jnp.arctan2(halves, halves[:, ::-1]), x.astype(jnp.bfloat16).astype(x.dtype)),
    ]


def integers_and_flags(x):
    n, flags = places(x, 12), x > 0
    logic = [flags ^ (n >= 1), ~flags | (n != 2), jnp.where(n < 0, flags, n == 0), flags > (n > 3)]
    return [
        n // 4,
        n % 5,
        n**2,
        jnp.isfinite(x / n),
        jnp.isfinite(n.astype("float16") * 2e4),
        lax.select_n(abs(n) % 3, x, 2 * x, -x),
        n @ n.T[:, :1],
        *logic,
    ]


def rearranging(x):
    cube = x.reshape(-1, 2, 3, 2)
    padded = lax.pad(cube, 7.0, [(0, 0, 0), (1, 0, 2), (-1, 2, 0), (0, -1, 1)])
    return [
        *(padded, cube.transpose(0, 3, 1, 2)[..., ::2], jnp.tile(cube, (1, 2, 1, 1)), jnp.pad(x > 0, ((0, 0), (1, 1)))),
        *(jnp.stack(jnp.unstack(cube, axis=2), -1), *jnp.split(x, [2, 7], 1), jnp.roll(x, 5, 1), jnp.tril(cube)),
        x / x.shape[0] + jnp.arange(x.shape[0])[:, None],
    ]


def reductions(x):
    cube, ties = x.reshape(-1, 3, 4), jnp.floor(x)
    return [
        *(function(cube, (1, 2)) for function in (jnp.sum, jnp.max, jnp.min, jnp.prod, jnp.var, jax.nn.logsumexp)),
        *(
            (cube > 0).all(1),
            (cube > 1).any(2),
            ties.argmax(1),
            (x > 0).argmin(1),
            jnp.argsort(ties),
            jnp.sort(cube, 1),
        ),
        *(function(x, 1, reverse=True) for function in (lax.cumsum, lax.cummax, lax.cummin, lax.cumlogsumexp)),
        *(lax.cumprod(cube, 2), *lax.top_k(ties, 3), x - x.mean(0)),
        lax.reduce_window(cube, 0.0, lax.add, (1, 2, 3), (1, 1, 2), "SAME"),
        lax.reduce_window(cube, jnp.inf, lax.min, (1, 2, 1), (1, 2, 1), [(0, 0), (1, 0), (0, 0)]),
    ]


def reading(x):
    table, n = jnp.asarray(TABLE), places(x)
    window = jax.vmap(lambda row, k: lax.dynamic_slice(row.reshape(3, 4), (k[0], k[1]), (2, 2)))
    return [
        *(
            table[n],
            table[n[:, 0], :, n[:, 1]],
            table[1:3, n].swapaxes(0, 1),
            table.at[n].get(mode="fill", fill_value=9),
        ),
        *(jnp.take_along_axis(x, n, 1, mode="clip"), window(x, n), lax.dynamic_slice_in_dim(x, n[0, 0], 5, 1)),
    ]


def writing(x):
    rows, n, cube = jnp.arange(x.shape[0])[:, None], places(x), x.reshape(-1, 4, 3)
    each = jax.vmap(lambda row, k: lax.dynamic_update_slice(row, row[:2, :2] * 3, (k[0], k[1])))
    return [
        *(x.at[rows, 2 * n].add(x[:, :4]), x.at[rows, n].multiply(2.0), x.at[rows, n].subtract(1.0, mode="clip")),
        *(cube.at[rows[:, 0], n[:, 0]].set(x[:, :3]), cube.at[:, 1:3, 0].set(5.0), each(cube, n)),
        lax.dynamic_update_slice_in_dim(x, -x[:, :3], n[0, 0], 1),
    ]


def products(x):
    cube, kernel = x.reshape(-1, 4, 3), TABLE[:2, :1].repeat(2, 2)
    return [
        *(jnp.einsum("bij,kij->bk", cube, TABLE), jnp.einsum("bij,bkj->bki", cube, cube), x @ XS[0, 0]),
        *(jnp.einsum("kij,bi->bjk", TABLE, x[:, :4]), jnp.einsum("bi,bj->bij", x, x), jnp.einsum("bi,bi->b", x, x)),
        lax.conv_general_dilated(cube, kernel, [2], [(2, -1)], [2], [2], ("NWC", "WIO", "NCW"), 3),
    ]


def matrices(x):
    a, b = x[:, :9].reshape(-1, 3, 3) + 2 * jnp.eye(3)[::-1], x[:, 6:].reshape(-1, 3, 2)
    steep = a + 5 * jnp.eye(3)
    return [
        *(jnp.linalg.inv(a), jnp.linalg.slogdet(a)[1], jnp.linalg.cholesky(a @ a.mT + jnp.eye(3))),
        *(solve_triangular(steep, b, trans=1), solve_triangular(a, b, lower=True, unit_diagonal=True)),
        lax.linalg.triangular_solve(steep, b.mT, lower=True),
        x[:, :3] @ jnp.linalg.pinv(jnp.asarray(TABLE[0])) + lax.digamma(jnp.float32(2)),  # of constants: any operation
    ]


def wider_matrices(x):
    """From four columns on, a factorisation is a loop."""
    a = jnp.tile(x, 3)[:, :25].reshape(-1, 5, 5) + 6 * jnp.eye(5)[::-1]
    return [
        jnp.linalg.inv(a),
        jnp.linalg.cholesky(a @ a.mT),
        lax.linalg.tridiagonal_solve(x[:, :5].at[:, 0].set(0), 5 + x[:, 1:6], x[:, 2:7].at[:, -1].set(0), a),
        lax.linalg.lu_pivots_to_permutation(lax.linalg.lu(a)[1], 5),
    ]


def complex_numbers(x):
    z = lax.complex(x[:, :6], x[:, 6:])
    functions = [jnp.conj, jnp.abs, jnp.angle, jnp.exp, jnp.expm1, jnp.log, jnp.sqrt, jnp.square, jnp.sign, jnp.sin]
    functions += [jnp.cos, jnp.tanh, jnp.fft.fft, jnp.fft.ifft, jnp.fft.irfft]
    return [
        *(function(z) for function in functions),
        *(z / (z[:, ::-1] + 3), z**-2, jnp.fft.rfft(x), jnp.where(x[:, :6] > 0, z, 1j).sum(1), z == z[:, :1]),
        *(z.at[:, 2].add(z[:, 0]), jnp.take_along_axis(z, abs(places(x)) % 6, 1), jnp.pad(z, ((0, 0), (1, 0)))),
        lax.scan(lambda total, item: (total * item, total), z[:, 0], z.T)[1].T,
    ]


def control(x):
    def halved(row):
        return lax.while_loop(lambda pair: abs(pair[1]).max() > 0.2, lambda pair: (pair[0] + 1, pair[1] / 2), (0, row))

    jax.debug.print("")
    return [
        lax.switch(places(x)[0, 0], [jnp.sin, jnp.cos, lambda a: a], x),
        lax.cond(x.sum() > 0, lambda: x + 1, lambda: x * TABLE[0, 0, 0]),
        lax.fori_loop(0, 3, lambda k, a: a * x + k, x),
        lax.scan(lambda total, item: (total + item, total), x[:, 0], x.T, reverse=True)[1].T,
        *jax.vmap(halved)(x),
        halved(x)[1],
        jax.grad(lambda a: jax.checkpoint(jax.nn.silu)(a).sum())(x),
    ]


@pytest.mark.long
@pytest.mark.parametrize(
    "family",
    [
        elementwise,
        integers_and_flags,
        rearranging,
        reductions,
        reading,
        writing,
        products,
        matrices,
        wider_matrices,
        complex_numbers,
        control,
    ],
)
def test_onnxruntime_computes_what_jax_does(family):
    def step(params, x, state):
        return family(x), state + 1

    state = np.zeros(3, np.float32)
    assert_onnx_agrees(fr.interop.to_onnx(step, None, state=state, xs=XS), step, None, XS, state)


@pytest.mark.long
@pytest.mark.parametrize("dtype", ["bool", "int8", "uint8", "int16", "uint16", "int32", "uint32"])
def test_every_type_of_integer_loads_and_wraps_around(dtype):
    def step(params, x, state):
        n = x > 0 if dtype == "bool" else ((x * 2**28).astype(jnp.int32) * 12345 + 1).astype(dtype)
        other = n[:, ::-1]
        ys = [n.min(1), n.max(1), n.argmax(1), jnp.sort(n), *lax.top_k(n, 2), jnp.pad(n, ((0, 0), (1, 0))), n @ n[0]]
        ys += [jnp.maximum(n, other), jnp.where(n * other > n, n, other), n == other]
        if dtype != "bool":
            ys += [lax.reduce_sum(n, [1]), lax.cumsum(n, 1), lax.cummax(n, 1), -n]
            ys += [lax.reduce_prod(n, [1]), lax.reduce_prod(n, [0, 1]) + n, lax.reduce_prod(n[:, :0], [1])]
        return ys, state + 1

    state = np.zeros(3, np.float32)
    found = in_onnxruntime(fr.interop.to_onnx(step, None, state=state, xs=XS), x=XS, state=state)
    for name, expected in by_name(fr.unroll(step, None, XS, state, batched=True, backend="scan")[0], "y").items():
        np.testing.assert_array_equal(found[name], expected, name, strict=True)
