"""Factorisations, Fourier transforms, long sorts and special functions in generated code, against XLA's own."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import funcrnn as fr
from funcrnn.engine.stages import stages_of
from tests.engine.targets.c.steps import assert_none_wrong, in_generated_code, in_xla, wrong_ones
from tests.support import assert_close, normal


def assert_agrees(function, *arguments, tolerance=2e-5):
    assert_close(in_generated_code(function, *arguments), in_xla(function, *arguments), tolerance)


def assert_same(function, *arguments, ulps=0):
    actual, expected = (jax.tree.leaves_with_path(run(function, *arguments)) for run in (in_generated_code, in_xla))
    pairs = zip(actual, expected, strict=True)
    assert_none_wrong({jax.tree_util.keystr(path): wrong_ones(a, b, ulps=ulps) for (path, a), (_, b) in pairs})


def matrices(seed, *shape, dtype="float32"):
    imaginary = 1j * normal(seed + 100, *shape) if "complex" in dtype else 0
    return (normal(seed, *shape) + imaginary).astype(dtype)


@pytest.mark.long
@pytest.mark.parametrize("dtype", ["float32", "complex64"])
def test_eigenvectors_and_singular_vectors_have_jaxs_own_signs(dtype):
    def factorisations(a, wide):
        linalg = lax.linalg
        return {
            "eigh": [linalg.eigh(a, lower=lower, symmetrize_input=False) for lower in (True, False)],
            "svd": [jnp.linalg.svd(m, full) for m, full in ((wide, True), (wide.mT, False))],
            "singular values": linalg.svd(wide, compute_uv=False, algorithm=linalg.SvdAlgorithm.QR),
            "eig": linalg.eig(a),
            "schur": linalg.schur(a),
            "hessenberg": linalg.hessenberg(a),
            "tridiagonal": linalg.tridiagonal(a),
            "pivoted": linalg.qr(wide, pivoting=True),
            "reflected": linalg.ormqr(a, a[..., 0] / 4, wide, transpose=True),
        }

    assert_agrees(factorisations, matrices(0, 2, 4, 4, dtype=dtype), matrices(1, 2, 4, 6, dtype=dtype))


@pytest.mark.long
@pytest.mark.parametrize(("size", "dtype"), [(5, "complex64"), (17, "float32"), (70, "float32"), (70, "complex64")])
def test_solves_and_factorisations(size, dtype):
    def factorisations(a, b):
        definite = a @ a.conj().mT / size + jnp.eye(size)
        regular = a / size + jnp.eye(size)[::-1]
        root = jnp.linalg.cholesky(definite)
        return {
            "solve": jnp.linalg.solve(regular, b),
            "inverse": jnp.linalg.inv(regular),
            "order": lax.linalg.lu(regular)[1:],
            "cholesky": root,
            "triangular": lax.linalg.triangular_solve(root, b.mT, lower=True, transpose_a=True, conjugate_a=True),
            "qr": [jnp.linalg.qr(m, mode) for m, mode in ((b, "reduced"), (b, "complete"), (b.mT, "reduced"))],
            "tridiagonal": lax.linalg.tridiagonal_solve(a[..., 0], 0.3 * a[..., 1] + 1, a[..., 2] / 2, b),
        }

    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        a, b = matrices(0, 2, size, size, dtype=dtype), matrices(1, 2, size, 3, dtype=dtype)
        assert_agrees(factorisations, a, b, tolerance=1e-4)


def test_failures_and_extreme_scales():
    def factorisations(a, large):
        singular = jnp.zeros(3).at[0].set(a[0, 0, 0])
        return {
            "qr": [(q, r / jnp.abs(r).max()) for q, r in map(jnp.linalg.qr, a)],
            "tridiagonal": jnp.isnan(lax.linalg.tridiagonal_solve(0 * singular, singular, 0 * singular, a[0])),
            "cholesky": jnp.isnan(jnp.linalg.cholesky(large)),
            "svd": jnp.isnan(jnp.linalg.svd(a[0].at[0, 0].set(np.nan), compute_uv=False)),
        }

    a = normal(0, 3, 3)
    scaled = jnp.stack([a, 1e30 * a, 1e-30 * a, jnp.triu(a), a.at[:, 0].set(0)])
    assert_agrees(factorisations, scaled, normal(1, 70, 70))


@pytest.mark.parametrize("name", ["svd", "eigh", "eig"])
def test_a_factorisation_that_may_never_end_stays_in_the_while_loop_that_guards_it(name):
    def guarded(first, xs):
        def step(a, x):
            def body(total):
                return total + abs(getattr(jnp.linalg, name)(a)[0]).sum()

            return x + lax.while_loop(lambda total: jnp.isfinite(a).all() & (total < 9), body, 0.0), None

        return fr.scan(step, first, xs, backend="fused")

    program = stages_of(guarded, normal(0, 3, 3), normal(1, 4, 3, 3))[0]["program"]
    assert program.index("while") < program.index("handler")


def test_float64(float64):
    def functions(a, x):
        definite = a @ a.T
        return jnp.linalg.eigh(definite), jnp.linalg.qr(a), jnp.fft.rfft(x), jnp.sort(x), lax.bessel_i1e(9 * x)

    assert_agrees(functions, normal(0, 4, 4), normal(1, 262), tolerance=1e-12)


@pytest.mark.long
@pytest.mark.parametrize("lengths", [(512,), (2 * 37,), (131,), (35, 1, 6)])
def test_fourier_transforms(lengths):
    axes = tuple(range(-len(lengths), 0))

    def transforms(z):
        half = z[..., : lengths[-1] // 2 + 1]
        fft = jnp.fft
        return (
            fft.fftn(z, axes=axes),
            fft.ifftn(z, axes=axes),
            fft.rfftn(z.real, axes=axes),
            fft.irfftn(half, lengths, axes),
        )

    assert_agrees(transforms, matrices(0, 2, *lengths, dtype="complex64"), tolerance=2e-6)


@pytest.mark.parametrize(("side", "is_native"), [(32, True), (512, False)])
def test_transforms_that_outgrow_the_cache_are_left_to_xla(side, is_native):
    def step(waves, _):
        return jnp.fft.fft2(waves) / side, None

    report = fr.explain_scan(step, jnp.zeros((side, side), "complex64"), length=100)
    assert report.forward == ("fused" if is_native else "scan")


def test_long_sorts_keep_ties_nans_and_zeros_in_xlas_order():
    def orderings(a):
        whole = (40 * jnp.nan_to_num(a, posinf=0, neginf=0)).astype("int8")
        return {
            "sort": (jnp.sort(a), jnp.argsort(a, descending=True), jnp.argsort(a.T, 0)),
            "integers": (jnp.argsort(whole), jnp.sort(whole.astype("uint32"))),
            "two keys": lax.sort((a > 0, whole, a), num_keys=2),
            "top_k": (lax.top_k(jnp.tile(a, 2), 600), lax.top_k(jnp.tile(jnp.clip(whole, -128, -100), 2)[0], 599)),
        }

    a = np.round(np.array(normal(0, 2, 300)), 1)
    a[:, ::50] = [np.nan, -np.inf, -0.0, np.inf, 0, np.nan]
    assert_same(orderings, a)


def test_keys_that_are_made_in_the_step():
    def draws(seeds):
        keys = jax.vmap(jax.random.key)(seeds)
        return jax.random.key_data(keys), jax.random.bits(jax.random.PRNGKey(seeds[1]), (3,))

    assert_same(draws, np.int32([0, -7, 2**31 - 1]))


def test_rejection_samplers_draw_what_jax_draws():
    def draws(words, shapes):
        key = jax.random.wrap_key_data(words)
        gamma, slope = jax.jvp(lambda a: jax.random.gamma(key, a), (shapes,), (shapes,))
        return gamma, slope, jax.random.loggamma(key, shapes), jax.random.poisson(key, 3 * shapes)

    assert_agrees(draws, np.uint32([1, 2]), np.float32([0.3, 1, 2.5, 9]))


def test_incomplete_gamma_and_beta_functions():
    def functions(a, x):
        return lax.igamma(a, x), lax.igammac(a, x), lax.igamma_grad_a(a, x), lax.betainc(a, x, a / (a + x + 1))

    assert_agrees(functions, np.float32([0.3, 1, 2.5, 9]), np.float32([2, 0.1, 2.5, 12]))


def test_a_fixed_tridiagonal_matrix_that_needs_pivoting():
    def solved(scan, diagonals, xs):
        def step(u, x):
            u = lax.linalg.tridiagonal_solve(*diagonals, u + x)
            return u / abs(u).max(), u

        return scan(step, xs[0], xs)

    arguments = normal(0, 3, 9).at[1, 0].set(0), normal(1, 5, 9, 2)
    compiled = functools.partial(fr.scan, backend="compiled")
    assert_close(*(in_xla(functools.partial(solved, scan), *arguments) for scan in (compiled, lax.scan)))


def test_complex_functions():
    def functions(z):
        names = ("log1p", "log2", "exp2", "tan", "sinh", "cosh", "prod", "cumprod", "sinc")
        powers = z**0.7, z ** z[::-1], (0 * z) ** jnp.arange(3.0), jnp.log1p(1e-6 * z)
        return {name: getattr(jnp, name)(z) for name in names}, powers, jnp.polyval(z[0], z), jnp.linalg.slogdet(z)

    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        assert_agrees(functions, matrices(0, 3, 3, dtype="complex64"))


def test_bits_of_narrow_floats_and_of_other_widths():
    def casts(bits):
        floats = [lax.bitcast_convert_type(bits, dtype) for dtype in ("float16", "bfloat16")]
        kept = [jnp.where(a == a, lax.bitcast_convert_type(a, "uint16"), 0) for a in floats]
        draws = [jax.random.uniform(jax.random.key(bits[1]), (4,), dtype) for dtype in ("float16", "bfloat16")]
        return floats, kept, draws, bits.view("uint8"), bits.view("int32")

    assert_same(
        casts, np.uint16([0, 0x8000, 0x1FF, 0x83FF, 0x400, 0x3C01, 0xFBFF, 0x7C00, 0xFC00, 0x7E00, 0x7F80, 0x7FC0])
    )


def test_what_jaxs_statistics_are_made_of():
    def functions(x):
        special = jax.scipy.special
        return special.ndtr(x), special.betaln(abs(x) + 0.1, x + 0.3), special.rel_entr(abs(x), 2.0), jnp.sinc(x)

    assert_agrees(functions, np.float32([0, 1e-3, -0.4, 1, 2.5, -7.9]))


def test_special_functions():
    def functions(x):
        positive = abs(x) + 0.01
        return {
            "bessel": (lax.bessel_i0e(x), lax.bessel_i1e(x)),
            "zeta": lax.zeta(1.5 + x % 3, positive),
            "polygamma": [lax.polygamma(jnp.full_like(x, order), positive) for order in (1.0, 4.0)],
        }

    assert_same(functions, np.float32([0, 1e-6, -0.3, 1, 2.5, -7.9, 8, 8.1, -30, 1e4]), ulps=32)
