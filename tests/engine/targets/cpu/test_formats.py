"""Products with narrow matrices, and on the matrix units, against NumPy with the same rounding."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import funcrnn as fr
from funcrnn.engine.program import rows as ir
from funcrnn.engine.targets.cpu import library
from funcrnn.engine.targets.cpu.formats import Format
from funcrnn.engine.targets.cpu.translate import Translation
from tests.engine.targets.cpu.programs import FLOAT32, compiled, random_tuning
from tests.support import ORACLE, assert_close, normal, random_params, value_and_gradients

UNITS = {"bfloat16": Format.BFLOAT16_PAIRS, "int8": Format.INT8_QUADS}


def offered():
    return library.loaded().formats[library.chosen_instruction_set()]


def rounded(x, kind):
    if kind == "bfloat16":
        return x.astype(jnp.bfloat16).astype(np.float64)
    largest = np.abs(x).max(-1, keepdims=True)
    return np.rint(x * (np.float32(127) / largest)) * largest.astype(np.float64) / 127


def sum_of_products(xs, matrices, transposed, narrow, scales, bias):
    """bias + Σ (x @ matrix) * scales, as a program and its operands. The first x is used for a sum too."""
    values, width = [ir.Vector(0, len(bias))], len(bias)

    def add(value):
        values.append(value)
        return ir.Span(len(values) - 1, 0, value.width)

    total = ir.Span(0, 0, width)
    for i, x in enumerate(xs):
        term = add(ir.Product(add(ir.Input(i, x.shape[-1])), i, transposed[i], width, narrow=narrow[i]))
        if matrices[i].dtype == np.int8:
            term = add(ir.Map("mul", (term, add(ir.Vector(1, len(scales)))._replace(start=i, width=width)), width))
        total = add(ir.Map("add", (total, term), width))
    streams = tuple(ir.Stream(x.shape[-1], FLOAT32, False) for x in xs)
    sums = (ir.Sum(ir.Span(1, 0, xs[0].shape[-1]), ir.Span(1, 0, min(width, xs[0].shape[-1])), narrow=True),)
    program = ir.Program(
        FLOAT32, tuple(values), streams, (), ((ir.Stream(width, FLOAT32, False), total),), sums, False, None
    )
    stored = [matrix.T.copy() if flip else matrix for matrix, flip in zip(matrices, transposed, strict=True)]
    return program, ir.Operands(*xs[0].shape[:2], xs, [], [], [bias, scales], stored)


@pytest.mark.parametrize("seed", range(12))
def test_random_products(instruction_set, seed):
    rng = np.random.default_rng(seed)
    rows, steps, width = (
        int(rng.choice(sizes)) for sizes in ([1, 2, 3, 4, 5, 13], [1, 3, 21], [1, 7, 16, 45, 64, 150])
    )
    kinds = ["int8", "bfloat16", *rng.choice(["int8", "bfloat16", "float16", "float32"], 2)]
    depths = rng.choice([1, 2, 3, 5, 16, 33, 70, 1030, 2101], len(kinds))
    xs = [np.float32(rng.normal(size=(rows, steps, d)) * rng.lognormal(size=(rows, steps, 1)) / d**0.5) for d in depths]
    matrices = [
        (rng.integers(-128, 128, (d, width)) if kind == "int8" else rng.normal(size=(d, width))).astype(jnp.dtype(kind))
        for kind, d in zip(kinds, depths, strict=True)
    ]
    scales, bias = np.float32(rng.normal(size=width + 4) / 70), np.float32(rng.normal(size=width))
    transposed, narrow, packs = (rng.random(4) < 0.4).tolist(), (rng.random(4) < 0.7).tolist(), seed % 4 > 0
    tuned = dataclasses.replace(random_tuning(rng, rows), packs_in_loop=packs, packs_outside=packs)
    results = compiled(*sum_of_products(xs, matrices, transposed, narrow, scales, bias), tuned)()

    expected = bias.astype(np.float64)
    for i, (x, matrix, kind) in enumerate(zip(xs, matrices, kinds, strict=True)):
        left = rounded(x, kind) if packs and narrow[i] and UNITS.get(kind) in offered() else x
        expected = expected + left @ matrix.astype(np.float64) * (scales[i : i + width] if kind == "int8" else 1)
    assert_close(results.outputs[0], expected)
    x = (rounded(xs[0], "bfloat16") if Format.BFLOAT16_PAIRS in offered() else xs[0]).reshape(rows * steps, -1)
    assert_close(results.sums[0], x.T @ x[:, :width])


def test_rows_that_are_huge_tiny_or_not_finite(instruction_set):
    x = np.ones((7, 1, 4099), np.float32) * np.float32([1, -3e30, 1e-30, 0, 1, 1, 1e-37])[:, None, None]
    x[4, 0, 4098], x[5, 0, 7] = np.nan, -np.inf
    matrix = np.tile(np.int8([127, -128]), (4099, 1))
    case = sum_of_products([x], [matrix], [False], [True], np.full(2, 2**-12, np.float32), np.zeros(2, np.float32))
    tuned = dataclasses.replace(random_tuning(np.random.default_rng(0), 7), packs_in_loop=True, packs_outside=True)
    y = compiled(dataclasses.replace(case[0], sums=()), case[1], tuned)().outputs[0][:, 0]
    rows = [0, 1, 2, 3, 6]
    np.testing.assert_allclose(y[rows], x[rows, 0] @ matrix.astype(np.float64) / 4096, rtol=1e-4, atol=2e-35)
    assert not np.isfinite(y[4:6]).any()


@pytest.fixture
def formats_used(monkeypatch):
    used, original = set(), Translation.__init__

    def watching(self, *arguments):
        original(self, *arguments)
        used.update(self.formats.values())

    monkeypatch.setattr(Translation, "__init__", watching)
    return used


def own_step(params, x, h):
    h = jnp.tanh(x @ params["w"] + (h @ params["u"].T)[:, 8:])
    return h, h


@pytest.mark.parametrize("layer", [fr.lstm(40), fr.gru(40, reset="before"), own_step], ids=["lstm", "gru", "own"])
def test_a_quantised_model_runs_in_eight_bits_and_exactly_if_asked(formats_used, layer):
    xs, state = normal(0, 5, 9, 35), normal(1, 5, 40) if layer is own_step else None
    shapes = {"w": normal(2, 35, 40), "u": normal(3, 48, 40)} if layer is own_step else random_params(layer, xs)
    params = jax.tree.map(lambda leaf: leaf / 8, shapes)
    small, exact = fr.quantize(params), fr.unroll(layer, params, xs, state, **ORACLE)[0]
    rounded_weights = fr.unroll(layer, small, xs, state, **ORACLE)[0]
    assert_close(fr.unroll(layer, small, xs, state, backend="fused")[0], rounded_weights)
    assert formats_used == {Format.INT8}
    formats_used.clear()
    with jax.default_matmul_precision(None):
        ys = fr.unroll(layer, small, xs, state, backend="fused")[0]
    assert formats_used == {Format.INT8_QUADS if Format.INT8_QUADS in offered() else Format.INT8}
    assert np.linalg.norm(ys - exact) < 2 * np.linalg.norm(rounded_weights - exact)


def test_an_ensemble_of_quantised_models():
    cell, xs = fr.elman(32), normal(0, 1, 5, 32)
    members = jax.tree.map(lambda *leaves: jnp.stack(leaves) / 4, *(random_params(cell, xs, seed) for seed in range(2)))
    run = jax.vmap(lambda params: fr.unroll(cell, fr.quantize(params), xs, backend="fused")[0])
    assert_close(run(members), jax.vmap(lambda params: fr.unroll(cell, fr.quantize(params), xs, **ORACLE)[0])(members))


def test_a_float32_operand_of_a_bfloat16_matrix_keeps_its_digits(formats_used):
    params = {"w": normal(2, 35, 40, dtype=jnp.bfloat16) / 8, "u": normal(3, 48, 40, dtype=jnp.bfloat16) / 8}
    arguments = own_step, params, normal(0, 5, 9, 35), normal(1, 5, 40)
    with jax.default_matmul_precision(None):
        assert_close(fr.unroll(*arguments, backend="fused"), fr.unroll(*arguments, **ORACLE))
    assert formats_used <= {Format.REAL, Format.BFLOAT16}


def test_bfloat16_training_is_as_near_to_float32_as_the_scan_is(formats_used):
    cell, xs = fr.lstm(24), normal(0, 5, 9, 19, dtype=jnp.bfloat16)
    params = jax.tree.map(lambda leaf: leaf.astype(jnp.bfloat16), random_params(cell, xs))
    exact = value_and_gradients(cell, *jax.tree.map(lambda a: a.astype(jnp.float32), (params, xs)), **ORACLE)
    fused, scan = (value_and_gradients(cell, params, xs, **options) for options in ({"backend": "fused"}, ORACLE))
    assert formats_used == {Format.BFLOAT16_PAIRS if Format.BFLOAT16_PAIRS in offered() else Format.BFLOAT16}
    for want, ours, theirs in zip(*map(jax.tree.leaves, (exact, fused, scan)), strict=True):
        assert np.linalg.norm(np.float32(ours) - want) < 1.5 * np.linalg.norm(np.float32(theirs) - want)
