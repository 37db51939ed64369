import jax
import jax.numpy as jnp
import numpy as np
import pytest

import funcrnn as fr
from funcrnn.testing import check_gradients
from tests.support import assert_close, normal, random_params

A, B, C = (np.random.default_rng(seed).normal(size=(2, 3, 4)).astype("float32") for seed in range(3))
NARROW, CLASSES, ROWS = C[..., :2], np.array([[0, 3, 1], [2, 2, 0]]), np.array([[1, 0, 1], [1, 1, 0]], bool)


def softmax(a):
    return np.exp(a) / np.exp(a).sum(-1, keepdims=True)


def standardized(a):
    return (a - a.mean(-1, keepdims=True)) / np.sqrt(a.var(-1, keepdims=True) + 1e-5)


CASES = [
    (fr.affine(5), A, lambda p: A @ p["w"] + p["b"]),
    (fr.affine(5, bias=False), (A, NARROW, B), lambda p: A @ p["w_0"] + NARROW @ p["w_1"] + B @ p["w_2"]),
    (fr.gate(5), {"x": A, "h": NARROW}, lambda p: 1 / (1 + np.exp(-A @ p["w_x"] - NARROW @ p["w_h"] - p["b"]))),
    (fr.affine_recurrent(), (A, NARROW), lambda p: A + NARROW @ p["u"] + p["b"]),
    (fr.affine_recurrent(clamp=0.2, bias=False), (A, NARROW), lambda p: A + NARROW @ p["u"]),
    (fr.combiner([1, -2, 0.5]), (A, B, C), lambda p: A - 2 * B + C / 2),
    (fr.elem_mul(), (A, B * (B > 0), C), lambda p: A * B * (B > 0) * C),
    (fr.bias(), A, lambda p: A + p["b"]),
    (fr.window(), A, lambda p: A * p["w"]),
    (fr.sigmoid(), A, lambda p: 1 / (1 + np.exp(-A))),
    (fr.tanh(), A, lambda p: np.tanh(A)),
    (fr.softmax(), A, lambda p: softmax(A)),
    (fr.activation(jnp.sin, clip=0.5), A, lambda p: np.sin(A.clip(-0.5, 0.5))),
    (fr.dropout(0.5), A, lambda p: A),
    (fr.layer_norm(), A, lambda p: standardized(A) * p["w"] + p["b"]),
    (fr.softmax_ce(), (A, CLASSES), lambda p: -np.log(np.sum(softmax(A) * np.eye(4)[CLASSES], -1))),
    (fr.softmax_ce(), (A, abs(B), ROWS), lambda p: -np.sum(abs(B) * np.log(softmax(A)), -1) * ROWS),
    (fr.mse(), (A, B, ROWS), lambda p: np.mean((A - B) ** 2, -1) * ROWS),
]
each_case = pytest.mark.parametrize(("layer", "xs", "formula"), CASES, ids=[repr(case[0]) for case in CASES])


@each_case
def test_values_follow_the_formula(layer, xs, formula):
    params = jax.tree.map(np.asarray, random_params(layer, xs))
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        assert_close(jax.jit(layer.step)(params, xs), (formula(params), None))


@pytest.mark.long
@each_case
def test_the_handwritten_pass_is_the_derivative(layer, xs, formula):
    assert layer.has_backward
    noise = {"key": jax.random.key(0)} if isinstance(layer, fr.dropout) else {}
    check_gradients(layer, random_params(layer, xs), xs, **noise)


@each_case
def test_16_bit_inputs_keep_their_type_but_losses_are_float32(layer, xs, formula):
    arguments = random_params(layer, xs), xs
    params, xs = jax.tree.map(lambda a: a.astype(jnp.bfloat16) if a.dtype == "float32" else a, arguments)
    y, _ = jax.eval_shape(layer.step, params, xs)
    assert y.dtype == ("float32" if isinstance(layer, fr.mse | fr.softmax_ce) else "bfloat16")


@pytest.mark.parametrize(
    ("name", "settings", "values"),
    [
        ("hard_sigmoid", (), [0, 2 / 3, 1]),
        ("hard_sigmoid", (0.2,), [0, 0.7, 1]),
        ("leaky_relu", (0.1,), [-0.4, 1, 4]),
        ("thresholded_relu", (), [0, 0, 4]),
        ("elu", (2,), [2 * np.expm1(-4), 1, 4]),
        ("affine", (2, 1), [-7, 3, 9]),
        ("scaled_tanh", (2, 0.5), 2 * np.tanh([-2, 0.5, 2])),
    ],
)
def test_activations_take_alpha_and_beta(name, settings, values):
    assert_close(jax.jit(fr.activation(name, *settings))(np.array([-4.0, 1, 4])), np.array(values))


def test_known_functions_are_recognised_by_name():
    cell = fr.lstm(2, gate_activation=jax.nn.hard_sigmoid, activation=jax.nn.relu, output_activation=jnp.sin)
    assert [(a.name, a.alpha) for a in cell.activations] == [("hard_sigmoid", 1 / 6), ("relu", None), (None, None)]


@pytest.mark.parametrize("backward", ["auto", "autodiff"])
def test_the_clamp_bounds_only_the_gradient_sent_to_h(backward):
    params, layer = {"u": np.array([[5.0], [0.5], [-5]]), "b": np.zeros(1)}, fr.affine_recurrent(clamp=1)
    xs = jnp.ones((1, 1)), jnp.ones((1, 3))
    da, dh = jax.grad(lambda xs: 1.5 * fr.unroll(layer, params, xs, backward=backward)[0].sum())(xs)
    assert da.tolist() == [[1.5]] and dh.tolist() == [[1, 0.75, -1]]


@pytest.mark.parametrize("backward", ["auto", "autodiff"])
def test_cross_entropy_is_exact_for_huge_and_forbidden_logits(backward):
    logits, classes = jnp.array([[1e30, 0, -jnp.inf], [1e4, 0, -jnp.inf]]), np.array([0, 1])
    loss = jax.value_and_grad(lambda a: fr.unroll(fr.softmax_ce(), {}, (a, classes), backward=backward)[0].sum())
    assert_close(loss(logits), (1e4, np.array([[0, 0, 0], [1, -1, 0]])))


@pytest.mark.parametrize(
    ("loss", "target"),
    [(fr.mse(), np.where(ROWS[..., None], B, np.inf)), (fr.softmax_ce(), np.where(ROWS, CLASSES, -100))],
)
def test_nothing_in_a_masked_row_reaches_a_loss_or_its_gradient(loss, target):
    prediction = np.where(ROWS[..., None], A, np.nan)

    def both_ways(a):
        return jnp.stack([loss(a, target, ROWS), fr.unroll(loss, {}, (a, target), mask=ROWS)[0]])

    values, gradient = jax.jit(lambda a: (both_ways(a), jax.grad(lambda a: both_ways(a).sum())(a)))(prediction)
    assert_close(values[0], values[1])
    assert np.isfinite(gradient).all() and ((values != 0) == ROWS).all() and (gradient.any(-1) == ROWS).all()


def test_an_embedding_looks_up_rows_and_sums_16_bit_gradients_in_float32():
    layer, params = fr.embedding(3, 2), {"w": normal(0, 3, 2, dtype=jnp.bfloat16)}
    tokens = np.array([[2] * 1024 + [0]])
    assert (fr.unroll(layer, params, tokens)[0] == params["w"][tokens]).all()
    gradient = jax.grad(lambda p: fr.unroll(layer, p, tokens)[0].astype("float32").sum())(params)
    assert gradient["w"][:, 0].tolist() == [1, 0, 1024]


@pytest.mark.parametrize("wrong", [-1, 5])
def test_ids_out_of_range_are_an_error_unless_masked_and_nan_under_jit(wrong):
    model, tokens = fr.stack(fr.bidirectional(fr.embedding(5, 2)), fr.affine(2)), np.array([[1, 2, 0], [4, 0, wrong]])
    params = random_params(model, tokens)
    with pytest.raises(ValueError, match=rf"from 0 to 4; received {wrong} at index \(1, 2\)"):
        fr.unroll(model, params, tokens)
    assert np.isfinite(fr.unroll(model, params, tokens, lengths=np.array([3, 2]))[0]).all()
    ys, _ = jax.jit(lambda tokens: fr.unroll(model, params, tokens))(tokens)
    assert (np.isnan(ys).all(-1) == (tokens == wrong)).all()
    with pytest.raises(ValueError, match=f"classes from 0 to 3; received {wrong}"):
        fr.softmax_ce()(A[0], tokens[1] % 4 * [1, 1, 0] + [0, 0, wrong])
    assert np.isnan(jax.jit(fr.softmax_ce())(A[0], np.array([0, 1, wrong]))).tolist() == [False, False, True]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: fr.affine(0), "`size` must be an integer of 1 or more; received 0"),
        (lambda: fr.embedding(-1, 4), "`vocabulary`"),
        (lambda: fr.dropout(1), r"in \[0, 1\); received 1"),
        (lambda: fr.dropout(-0.1), r"in \[0, 1\)"),
        (lambda: fr.dropout(float("nan")), r"in \[0, 1\)"),
        (lambda: fr.combiner(2), "a number for each input"),
        (lambda: fr.activation("tanh", alpha=2), "takes no `alpha`"),
        (lambda: fr.affine(2).step({"w": A[0, :, :2], "b": A[0, 0, :2]}, A), "for 3 input features; received 4"),
        (lambda: fr.window().step({"w": np.ones(1)}, A), "for 1 input features; received 4"),
        (lambda: fr.embedding(3, 4).step({"w": A[0]}, A), "integer token ids"),
        (lambda: fr.elem_mul().step({}, (A, A[..., :1])), r"input 1 is float32\[2, 3, 1\]"),
        (lambda: fr.combiner([1, 1]).step({}, A), "a tuple of 2 arrays"),
        (lambda: fr.mse()(A[..., :1], A[..., 0]), "one shape"),
        (lambda: fr.mse()(A, B, ROWS[0]), "one boolean a row"),
        (lambda: fr.softmax_ce()(A, CLASSES.astype(float)), "integer classes of"),
    ],
)
def test_bad_input_is_explained(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: fr.lstm(2, return_sequences=False), r"no setting 'return_sequences'; it has size, .*`fr.last\(\)`"),
        (lambda: fr.affine(units=2), "no setting 'units'"),
        (lambda: fr.gru(2, w_init="he_normal").init(jax.random.key(0), jnp.ones((1, 3))), "received 'he_normal'"),
        (lambda: fr.affine(2, w_init=jax.nn.initializers.he_normal).init(jax.random.key(0), jnp.ones(3)), "Call it"),
    ],
)
def test_habits_from_other_libraries_get_advice(mistake, message):
    with pytest.raises(TypeError, match=message):
        mistake()
