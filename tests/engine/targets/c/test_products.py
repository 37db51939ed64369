"""The product kernels against NumPy, and the loops that call them against `lax.scan`."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import funcrnn as fr
from funcrnn.engine.lower import outside
from funcrnn.engine.program import tensors as ir
from funcrnn.engine.stages import stages_of
from funcrnn.quantized import dequantized
from tests.support import ORACLE, assert_close, normal, random_params, randomized, value_and_gradients, weighted_sum

KINDS = ("float32", "float64", "bfloat16", "float16", "int8")


def multiplied(left, matrix, transposed=False, scales=None, needed=None, to_next_step=1, precision=None):
    def multiply(left, values, scales, needed):
        weights = outside._Weights(values, transposed, scales)
        return outside._multiply(left, weights, needed, to_next_step, precision)

    return np.asarray(jax.jit(multiply)(left, matrix.T.copy() if transposed else matrix, scales, needed))


@pytest.mark.parametrize("kind", KINDS)
def test_random_products(instruction_set, kind, float64, monkeypatch):
    monkeypatch.setattr(outside, "_threads", lambda _: 3)
    rng, real = np.random.default_rng(KINDS.index(kind)), "float64" if kind == "float64" else "float32"
    for i, (rows, depth) in enumerate(
        [(1, 1), (1, 1030), (3, 70), (5, 2101), (13, 131), (40, 5), (500, 259), (35, 300)]
    ):
        width, transposed = int(rng.choice([1, 7, 16, 45, 64, 150])), i % 3 == 1
        left = rng.normal(size=(rows, depth)) * rng.lognormal(size=(rows, 1))
        left = left.astype(jnp.bfloat16 if kind == "bfloat16" else real).astype(real)
        matrix = rng.integers(-128, 128, (depth, width)) if kind == "int8" else rng.normal(size=(depth, width))
        matrix = matrix.astype(jnp.dtype(kind))
        scales = np.float32(rng.normal(size=depth if transposed else width)) if kind == "int8" else None
        weights = np.float64(matrix) * (1 if scales is None else scales[:, None] if transposed else scales)
        actual = multiplied(left, matrix, transposed, scales, precision=ir.BFLOAT16 if kind == "bfloat16" else None)
        assert_close(actual, left @ weights, {"float64": 1e-13, "int8": 1e-4}.get(kind, 5e-6))


def test_eight_bit_rows_that_are_huge_tiny_or_not_finite(instruction_set):
    left = np.ones((6, 4099), np.float32) * np.float32([1, -3e30, 1e-30, 0, 1, 1])[:, None]
    left[4, 4098], left[5, 7] = np.nan, -np.inf
    matrix = np.tile(np.int8([127, -128]), (4099, 1))
    actual = multiplied(left, matrix, scales=np.full(2, 2**-12, np.float32))
    np.testing.assert_allclose(actual[:4], left[:4] @ np.float64(matrix) / 4096, rtol=1e-4)
    assert not np.isfinite(actual[4:]).any()


@pytest.mark.parametrize("outlier", [1, 100, 1e4])
def test_a_large_feature_costs_the_others_no_digits_in_eight_bits(instruction_set, outlier):
    rng = np.random.default_rng(0)
    left, matrix = np.float32(rng.normal(size=(9, 200))), np.int8(rng.integers(-127, 128, (200, 40)))
    left[:, 3], matrix[3] = outlier, 0
    assert_close(multiplied(left, matrix, scales=np.ones(40, np.float32)), left @ np.float64(matrix), 1e-3)


@pytest.mark.parametrize("to_next_step", [2, -2])
def test_a_row_that_is_not_needed_repeats_the_step_before(to_next_step):
    left, matrix = np.asarray(normal(0, 8, 9)), np.asarray(normal(1, 9, 20))
    needed = np.array([1, 1, 0, 1, 0, 0, 1, 1], bool)
    sources = [0, 1, 0, 3, 0, 3, 6, 7] if to_next_step > 0 else [0, 1, 6, 3, 6, 7, 6, 7]
    assert_close(multiplied(left, matrix, needed=needed, to_next_step=to_next_step), (left @ matrix)[sources])


@pytest.mark.parametrize("kind", ["float32", "float64", "bfloat16"])
def test_sums_of_outer_products(instruction_set, kind, float64, monkeypatch):
    monkeypatch.setattr(outside, "_threads", lambda _: 3)
    rng, real = np.random.default_rng(0), "float64" if kind == "float64" else "float32"
    for rows, blocks, height, width, share in [
        (700, 1, 100, 33, 0.9),
        (301, 1, 9, 400, 1),
        (50, 5, 17, 20, 0.5),
        (9, 1, 8, 8, 0),
    ]:
        left, right = (rng.normal(size=(rows, blocks, n)).astype(jnp.dtype(kind)).astype(real) for n in (height, width))
        active = rng.random(rows) < share
        expected = np.einsum("rbh,rbw->bhw", left[active], right[active], dtype="float64")
        left[~active] = np.nan
        total = functools.partial(outside._outer_sums, blocks=blocks, precision=kind if kind == "bfloat16" else None)
        actual = jax.jit(total)(left.reshape(rows, -1), right.reshape(rows, -1), active=active)
        assert_close(actual, expected, 1e-13 if kind == "float64" else 5e-6)


def scaled_params(layer, xs):
    return jax.tree.map(lambda leaf: leaf * 2 / len(leaf) ** 0.5, random_params(layer, xs))


def calls_in(layer, params, xs, state=None, **options):
    """The programs of the forward and the backward loop, once they have their calls."""
    gradient = jax.grad(lambda given: weighted_sum(fr.unroll(layer, *given, state, backend="fused", **options)))
    return [stages["padding"] for stages in stages_of(gradient, (params, xs))]


def odd_ways(p, x, h):
    """Weights on the left, sliced, and one for each head; and rows of two dimensions."""
    heads = jnp.einsum("bghk,hkn->bghn", h.reshape(len(h), 2, 2, 40), p["heads"]).reshape(h.shape)
    h = jnp.tanh(jnp.einsum("nk,bgk->bgn", p["u"][5:85, 20:], h) + heads + (x @ p["w"])[:, None])
    return h, h


@pytest.mark.parametrize(
    ("layer", "rows", "cores"),
    [
        (fr.lstm(70), 17, 2),
        (fr.gru(90, reset="before"), 1, 2),
        pytest.param(fr.lstm(64, layer_norm=True, projection=40), 101, 1, marks=pytest.mark.long),
        pytest.param(fr.slstm(128), 14, 3, marks=pytest.mark.long),
        pytest.param(fr.gru(300), 3, 4, marks=pytest.mark.long),
    ],
    ids=str,
)
def test_a_large_cell_calls_the_kernels_and_equals_the_scan(layer, rows, cores, on_cores):
    on_cores(cores)
    xs = normal(0, rows, 37, 50)
    params = scaled_params(layer, xs)
    assert all("call multiply" in program for program in calls_in(layer, params, xs))
    assert_close(
        value_and_gradients(layer, params, xs, backend="fused"), value_and_gradients(layer, params, xs, **ORACLE)
    )


def test_weights_are_found_however_they_are_written(on_cores):
    on_cores(2)
    shapes = {"heads": (2, 40, 40), "u": (90, 100), "w": (130, 80)}
    params = randomized({name: jnp.zeros(shape) for name, shape in shapes.items()}, scale=0.1)
    arguments = odd_ways, params, normal(0, 9, 60, 130), normal(1, 9, 2, 80)
    forward, backward = calls_in(*arguments)
    assert forward.count("call multiply") == 4 and "add_outer_products" in backward
    assert_close(value_and_gradients(*arguments, backend="fused"), value_and_gradients(*arguments, **ORACLE))


@pytest.mark.parametrize("rows", [(24,), (3, 17)], ids=["other rows", "the rows second"])
def test_the_gradient_of_heads_that_do_not_begin_with_the_rows_of_a_task(rows, on_cores):
    def step(p, state, x):
        h, g = state
        state = jnp.tanh(h @ p["u"] + x), jnp.tanh(jnp.einsum("...hk,hkn->...hn", g, p["heads"]) + 0.1)
        return state, state

    def gradient(scan):
        first, xs = (normal(0, 17, 128), normal(1, *rows, 2, 32)), normal(2, 40, 17, 128)
        return jax.jit(jax.grad(lambda p: weighted_sum(scan(functools.partial(step, p), first, xs))))(params)

    on_cores(2)
    params = {"u": normal(3, 128, 128) / 12, "heads": normal(4, 2, 32, 32) / 6}
    assert_close(gradient(functools.partial(fr.scan, backend="fused")), gradient(jax.lax.scan), 1e-4)


@pytest.mark.parametrize("rows_are_summed", [False, True])
def test_a_gradient_whose_term_is_a_product_with_weights(rows_are_summed, on_cores):
    """Written as a sum of products, the term of the shift's gradient looks like both kinds of kernel."""

    def step(shift, h, x):
        x = (shift + x)[None] * w[:, :, None] if rows_are_summed else (shift + x)[:, :, None] * w
        h = jnp.tanh(h @ u + x.sum(1))
        return h, h

    def gradient(scan):
        return jax.jit(jax.grad(lambda own: weighted_sum(scan(functools.partial(step, own), first, xs))))(shift)

    on_cores(2)
    shape, w = ((64, 128), normal(0, 32, 64) / 8) if rows_are_summed else ((32, 64), normal(0, 64, 128) / 8)
    u, shift, first, xs = normal(1, 128, 128) / 12, normal(2, *shape), normal(3, 32, 128), normal(4, 20, *shape)
    assert_close(gradient(functools.partial(fr.scan, backend="fused")), gradient(jax.lax.scan), 1e-4)


@pytest.mark.parametrize("size", [40, 160])
def test_a_quantised_model_gives_the_same_whole_in_chunks_and_a_frame_at_a_time(size):
    cell, xs = fr.gru(size), normal(0, 3, 12, 130).at[..., 0].set(100)
    params = scaled_params(cell, xs)
    small = fr.quantize(params | {"w": params["w"].at[0].set(0)})
    with jax.default_matmul_precision("default"):
        whole = fr.unroll(cell, small, xs)[0]
        first, state = fr.unroll(cell, small, xs[:, :1])
        rest = fr.unroll(cell, small, xs[:, 1:], state)[0]
    assert_close(whole, jnp.concatenate([first, rest], 1), 1e-3)
    assert_close(whole[:, 1], fr.compile_step(cell, small, xs[:, 0])(xs[:, 1], state)[0], 1e-3)
    assert_close(fr.unroll(cell, small, xs)[0], fr.unroll(cell, dequantized(small), xs, **ORACLE)[0])


def test_generation_reads_the_eight_bits_of_a_tied_table():
    def step(p, token, h):
        h = jnp.tanh(p["table"][token] + h @ p["u"])
        return h @ p["table"].T, h

    def run(params):
        return fr.generate(step, params, [[1], [2]], 20, jnp.zeros((2, 128)), temperature=0)

    small = fr.quantize({"table": normal(0, 50, 128), "u": normal(1, 128, 128) / 16})
    assert stages_of(run, small)[0]["kernels"].count("prepare_product(narrow") == 2
    assert_close(run(small), run(dequantized(small)))


def test_a_float32_factor_of_a_bfloat16_matrix_keeps_its_digits():
    def step(u, x, h):
        h = jnp.tanh(x + h @ u.astype(jnp.float32))
        return h, h

    arguments = step, (normal(0, 130, 130) / 16).astype(jnp.bfloat16), normal(1, 3, 20, 130), normal(2, 3, 130)
    assert "prepare_product(narrow" in stages_of(lambda: fr.unroll(*arguments))[0]["kernels"]
    assert_close(fr.unroll(*arguments), fr.unroll(*arguments, **ORACLE))


LIKE_NARROW = {
    "through integers": lambda q, scales: (q / 30).astype(jnp.bfloat16).astype(jnp.int8).astype(jnp.float32),
    "through flags": lambda q, scales: (q / 30).astype(jnp.bfloat16).astype(bool).astype(jnp.float32),
    "a scale for each row": lambda q, scales: q.astype(jnp.float32) * scales[0, :, None],
    "a scale for each of many": lambda q, scales: (jnp.stack([q, q]).astype(jnp.float32) * scales[None])[1],
}


@pytest.mark.parametrize("name", LIKE_NARROW)
def test_a_matrix_that_only_looks_narrow_is_read_as_it_is_computed(name):
    def step(h, x):
        h = jnp.tanh(x + h @ LIKE_NARROW[name](values, scales) / 16)
        return h, h

    values, scales = (30 * normal(0, 130, 130)).astype(jnp.int8), normal(1, 130, 130) / 30
    first, xs = normal(2, 3, 130), normal(3, 20, 3, 130)
    assert_close(fr.scan(step, first, xs, backend="fused"), jax.lax.scan(step, first, xs), 1e-4)


def test_bfloat16_training_is_as_near_to_float32_as_the_scan_is(on_cores):
    on_cores(2)
    cell, xs = fr.lstm(64), normal(0, 9, 60, 33)
    wide = scaled_params(cell, xs), xs
    narrow = jax.tree.map(lambda leaf: leaf.astype(jnp.bfloat16), wide)
    exact = jax.tree.leaves(value_and_gradients(cell, *wide, **ORACLE))

    def errors(**options):
        pairs = zip(jax.tree.leaves(value_and_gradients(cell, *narrow, **options)), exact, strict=True)
        return np.array([np.linalg.norm(np.float32(a) - b) / np.linalg.norm(b) for a, b in pairs])

    assert (errors(backend="fused") < 1.5 * errors(**ORACLE)).all()


@pytest.mark.long
def test_an_ensemble_and_a_vmap_over_sequences():
    cell, xs = fr.gru(80), normal(0, 3, 2, 9, 20)
    members = jax.tree.map(lambda *leaves: jnp.stack(leaves), *[scaled_params(cell, xs[0])] * 3)
    members = fr.quantize(jax.tree.map(lambda leaf: leaf[0], members)), randomized(members, scale=0.1)
    for params, axis in zip(members, (None, 0), strict=True):
        actual, expected = (
            jax.vmap(functools.partial(fr.unroll, cell, **options), (axis, 0))(params, xs)
            for options in ({"backend": "fused"}, ORACLE)
        )
        assert_close(actual, expected)


@pytest.mark.parametrize("steps", [50, 20_000])
def test_bfloat16_inputs_and_outputs_are_passed_as_they_are(steps):
    def step(h, x):
        h = jnp.maximum(h / 2, jnp.nan_to_num(x, posinf=1, neginf=1))
        return h, (jnp.concatenate([h[:5], x[5:]]), h[:3])

    xs = jnp.asarray(normal(0, steps, 37), jnp.bfloat16).at[3, 7:10].set(jnp.array([np.nan, np.inf, -0.0], "bfloat16"))
    ours = functools.partial(fr.scan, step, xs[0], backend="fused")
    assert stages_of(ours, xs)[0]["program"].count("uint16[") >= 2
    for actual, expected in zip(*map(jax.tree.leaves, (ours(xs), jax.lax.scan(step, xs[0], xs))), strict=True):
        assert actual.dtype == jnp.bfloat16
        np.testing.assert_array_equal(np.float32(actual), np.float32(expected))
