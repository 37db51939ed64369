"""What every built-in cell promises."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import funcrnn as fr
from funcrnn.testing import check_gradients
from tests.cells.catalog import FAMILY, VARIANTS, each, example
from tests.support import ORACLE, assert_close, normal, random_params, value_and_gradients, weighted_sum

CELLS = FAMILY + VARIANTS
KEY = jax.random.key(0)


@each(CELLS)
def test_its_repr_is_a_call_that_makes_an_equal_cell(cell):
    again = eval(repr(cell), vars(fr).copy())
    assert again == cell and hash(again) == hash(cell)
    assert dataclasses.replace(cell, bias=not cell.bias) != cell


@pytest.mark.long
@each([cell for cell in CELLS if cell.has_backward])
def test_the_handwritten_pass_is_the_derivative(cell):
    check_gradients(cell, *example(cell))


@pytest.mark.long
@each([cell for cell in CELLS if not isinstance(cell, fr.conv_lstm)])
def test_the_fused_loop_equals_plain_autodiff(cell):
    arguments = example(cell)

    def results(**options):
        def loss(*arguments):
            result = fr.unroll(cell, *arguments, **options)
            return weighted_sum(result), result

        return jax.grad(loss, (0, 1, 2), has_aux=True)(*arguments)

    assert_close(*jax.jit(lambda: (results(backend="fused"), results(backend="scan", backward="autodiff")))())


def test_a_conv_lstm_runs_as_native_code_with_the_scans_gradients():
    cell = fr.conv_lstm(2, (3, 3))
    params, xs, _ = example(cell)

    def gradients(backend):
        return jax.jit(jax.grad(lambda params: (fr.unroll(cell, params, xs, backend=backend)[0] ** 2).sum()))(params)

    assert fr.explain(cell, params, xs).backward == "fused"
    assert_close(gradients("auto"), gradients("scan"))


@each(CELLS)
@pytest.mark.parametrize(
    ("inputs", "weights", "output", "state"),
    [
        ("bfloat16", "float32", "float32", "float32"),
        ("bfloat16", "bfloat16", "bfloat16", "float32"),
        ("float16", "bfloat16", "float32", "float32"),
        ("float64", "float32", "float64", "float64"),
    ],
)
def test_types_need_no_implicit_promotion(cell, inputs, weights, output, state, float64):
    cell = dataclasses.replace(cell, dtype=weights)
    x = jax.ShapeDtypeStruct((2, *[3] * len(getattr(cell, "kernel", ())), 3), inputs)
    params = jax.eval_shape(cell.init, KEY, x)
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        y, new = jax.eval_shape(cell.step, params, x)
        if cell.has_backward:
            jax.eval_shape(lambda p, x, s: cell.backward(p, *cell.forward(p, x, s)[::-1]), params, x, new)
    assert {leaf.dtype.name for leaf in jax.tree.leaves(params)} == {weights}
    assert y.dtype == output and {leaf.dtype.name for leaf in jax.tree.leaves(new)} == {state}
    assert new == jax.eval_shape(cell.initial_state, params, x)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_16_bit_weights_give_the_float32_result_to_their_own_precision(dtype):
    cell = fr.lstm(4, peephole="full", projection=2)
    narrow = jax.tree.map(lambda leaf: leaf.astype(dtype), example(cell)[:2])
    run = jax.jit(jax.value_and_grad(lambda a: fr.unroll(cell, *a)[0].astype("float32").sum()))
    assert_close(run(narrow), run(jax.tree.map(lambda leaf: leaf.astype("float32"), narrow)), 4 * jnp.finfo(dtype).eps)


@each(FAMILY)
def test_bad_steps_are_explained(cell):
    params, xs, state = jax.tree.map(np.asarray, example(cell))
    x = xs[:, 0]
    for arguments, error, message in [
        ((params, x[..., :2]), ValueError, "parameters for 3 input features; received 2"),
        ((params, x.astype(int)), TypeError, "fr.embedding"),
        ((params, (x, x)), TypeError, "takes one array"),
        ((params, xs), ValueError, "takes steps"),
        (({"lstm_0": params}, x), ValueError, r"has the parameters .* received \['lstm_0'\]"),
        ((params | {"w": params["w"][..., :2]}, x), ValueError, "needs `w` of shape"),
        ((params, x[:1], state), ValueError, "needs a state of"),
    ]:
        with pytest.raises(error, match=message):
            cell.step(*arguments)
    for size, error in [(0, ValueError), (-3, ValueError), (2.5, TypeError), (True, TypeError)]:
        with pytest.raises(error, match="`size` must be an integer of 1 or more"):
            dataclasses.replace(cell, size=size)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: fr.lstm(4, peephole=True), "None, 'diagonal', 'full'; received True"),
        (lambda: fr.lstm(4, projection=0), "`projection` must be an integer"),
        (lambda: fr.lstm(4, cell_clip=-1), "`cell_clip` must be a number above 0"),
        (lambda: fr.lstm(4, chrono=1), "`chrono`"),
        (lambda: fr.lstm(4, dtype=int), "floating-point"),
        (lambda: fr.gru(4, reset="later"), "'after', 'before'"),
        (lambda: fr.elman(4, activation="than"), "'tanh'.*received 'than'"),
        (lambda: fr.slstm(4, heads=3), "must divide"),
        (lambda: fr.lru(4, r_max=1.1), "r_max ≤ 1"),
        (lambda: fr.conv_lstm(4, 3), r"as \(3, 3\)"),
        (lambda: fr.conv_lstm(4, (3, 0)), "`kernel` must be an integer"),
    ],
)
def test_bad_settings_are_refused(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make()


def initial(cell):
    return jax.tree.map(lambda leaf: np.asarray(leaf, float), jax.jit(cell.init)(KEY, np.ones((2, 3), "float32")))


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-5), ("bfloat16", 1e-2)])
def test_an_lstm_starts_with_an_orthogonal_block_for_each_gate_and_a_forget_bias_of_one(dtype, tolerance):
    params = initial(fr.lstm(6, dtype=dtype))
    blocks = np.split(params["u"], 4, 1)
    assert_close([u.T @ u for u in blocks], [np.eye(6)] * 4, tolerance)
    assert not np.allclose(blocks[0], blocks[1])
    assert params["b"].tolist() == np.repeat([0, 1, 0, 0], 6).tolist()


def test_initialisers_can_be_replaced_and_a_coupled_cell_starts_by_remembering():
    constant = jax.nn.initializers.constant
    params = initial(
        fr.lstm(1, coupled=True, forget_bias=2, w_init=constant(3), u_init=constant(4), b_init=constant(5))
    )
    assert (params["w"] == 3).all() and (params["u"] == 4).all() and params["b"].tolist() == [3, 5, 5]


def test_chrono_spreads_the_memory_spans_up_to_the_longest():
    b_i, b_f, b_g, b_o = np.split(initial(fr.lstm(500, chrono=101, u_init=jax.nn.initializers.zeros))["b"], 4)
    assert (b_i == -b_f).all() and not b_g.any() and not b_o.any()
    assert_close(np.quantile(np.exp(b_f), [0, 0.5, 1]), np.array([1, 50.5, 100]), 0.06)
    assert np.exp(b_f).min() >= 1 and np.exp(b_f).max() <= 100


def test_an_lru_starts_on_its_ring_and_normalised():
    params = initial(fr.lru(200, r_min=0.4, r_max=0.9, max_phase=0.3))
    radius, phase = np.exp(-np.exp(params["nu"])), np.exp(params["theta"])
    assert 0.4 <= radius.min() < 0.45 and 0.85 < radius.max() <= 0.9 and 0.25 < phase.max() <= 0.3
    assert_close(np.exp(params["gamma"]), np.sqrt(1 - radius**2))


@pytest.mark.optimised
def test_a_sample_keeps_its_values_and_gradients_under_the_optimisations_that_users_have():
    cells = [
        fr.lstm(4, layer_norm=True),
        fr.slstm(4),
        fr.lru(4, parallel=True),
        fr.mamba(4, state_size=2, parallel=True),
    ]
    mask, resets = np.arange(6) < np.array([[6], [3]]), np.arange(6) == np.array([[4], [1]])
    xs = np.where(mask[..., None], normal(0, 2, 6, 3), np.nan)
    for cell in cells:
        params, looped = (
            random_params(cell, xs),
            dataclasses.replace(cell, parallel=False) if "parallel" in vars(cell) else cell,
        )
        expected = value_and_gradients(looped, params, xs, mask=mask, resets=resets, **ORACLE)
        assert_close(value_and_gradients(cell, params, xs, mask=mask, resets=resets), expected, 5e-5)
