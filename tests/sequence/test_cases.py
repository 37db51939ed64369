"""Small cases with known answers, each a kind of fault seen in other libraries."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import funcrnn as fr
from tests.support import ORACLE, assert_close, normal, random_params, value_and_gradients

X = np.array([1, 2, 4, 8], np.float32)


def add(_, x, h):
    return h + x, h + x


@pytest.mark.parametrize(
    ("state", "options", "outputs", "last"),
    [
        (0, {}, [1, 3, 7, 15], 15),
        (0, {"reverse": True}, [15, 14, 12, 8], 15),
        (0, {"lengths": 2}, [1, 3, 0, 0], 3),
        (0, {"lengths": 2, "reverse": True}, [3, 2, 0, 0], 3),
        (5, {"lengths": 0}, [0, 0, 0, 0], 5),
        (0, {"mask": [0, 1, 0, 1]}, [0, 2, 0, 10], 10),
        (0, {"mask": [0, 1, 0, 1], "lengths": 3}, [0, 2, 0, 0], 2),
        (100, {"resets": [0, 0, 1, 0]}, [101, 103, 4, 12], 12),
        (100, {"resets": [1, 0, 0, 0]}, [1, 3, 7, 15], 15),
        (100, {"resets": [0, 0, 1, 0], "reverse": True}, [3, 2, 112, 108], 3),
        (0, {"mask": [1, 1, 0, 1], "resets": [0, 0, 1, 0]}, [1, 3, 0, 8], 8),
    ],
    ids=str,
)
def test_the_adding_cell(backend, state, options, outputs, last):
    ys, h = fr.unroll(add, None, X, float(state), backend=backend, **options)
    assert (ys.tolist(), h.tolist()) == (outputs, last)


def test_nan_in_padding_reaches_nothing(backend):
    xs = jnp.array([1, 2, np.nan, np.inf])
    gradient = jax.grad(lambda xs: fr.unroll(add, None, xs, 0.0, lengths=2, backend=backend)[0].sum())(xs)
    assert gradient.tolist() == [2, 1, 0, 0]


@pytest.mark.long
@pytest.mark.parametrize("padding", [np.nan, 0.0])
@pytest.mark.parametrize("options", [{}, {"checkpoint": 2, "reverse": True}], ids=str)
def test_a_cell_that_cannot_take_zeros_has_finite_gradients(backend, padding, options):
    def step(w, x, h):
        h = jnp.tanh(h + jnp.log(x) * w + (w * x) / jnp.linalg.norm(w * x, axis=-1, keepdims=True))
        return h, h

    w, xs, h = normal(0, 3), jnp.exp(normal(1, 2, 5, 3)), normal(2, 2, 3)
    padded = xs.at[0].set(padding).at[1, 2:].set(padding)
    (_, last), (dw, dxs, _) = value_and_gradients(step, w, padded, h, lengths=[0, 2], backend=backend, **options)
    assert_close(last[1], fr.unroll(step, w, xs[1, :2], h[1], reverse="reverse" in options)[1])
    assert np.isfinite(dw).all()
    assert ((dxs != 0) == (padded == xs)).all()


def test_bptt_of_the_adding_cell(backend):
    gradients = fr.bptt(add, None, X, np.ones(4), 0.0, backend=backend)
    assert gradients.inputs.tolist() == [4, 3, 2, 1]
    assert gradients.states.tolist() == [3, 2, 1, 0]
    assert gradients.initial_state == 4


@pytest.mark.parametrize("time_major", [False, True])
def test_equal_sizes_hide_no_swapped_axis(backend, time_major):
    cell, xs, mask = fr.gru(3), normal(0, 3, 3, 3), np.array([[1, 1, 0], [0, 1, 1], [0, 0, 1]], bool)
    params = random_params(cell, xs)
    swap = (lambda a: a.swapaxes(0, 1)) if time_major else (lambda a: a)
    ys, last = fr.unroll(cell, params, swap(xs), mask=swap(mask), time_major=time_major, backend=backend)
    for row in range(3):
        assert_close((swap(ys)[row], last[row]), fr.unroll(cell, params, xs[row], mask=mask[row], **ORACLE))


@pytest.mark.long
@pytest.mark.parametrize("weights", ["same", "float32"])
@pytest.mark.parametrize(("dtype", "tolerance"), [("bfloat16", 3e-2), ("float16", 4e-3)])
def test_16_bit_types_keep_state_and_sums_in_float32(backend, dtype, tolerance, weights):
    cell, xs = fr.lstm(5), normal(0, 2, 6, 3, dtype=dtype)
    params = jax.tree.map(lambda a: a.astype(dtype if weights == "same" else weights), random_params(cell, xs))
    (_, state), gradients = actual = value_and_gradients(cell, params, xs, lengths=[6, 3], backend=backend)
    assert state.c.dtype == jnp.float32
    assert jax.tree.map(jnp.result_type, gradients[:2]) == jax.tree.map(jnp.result_type, (params, xs))
    wide = jax.tree.map(jnp.float32, (params, xs))
    assert_close(actual, value_and_gradients(cell, *wide, lengths=[6, 3], **ORACLE), tolerance)


def test_a_bfloat16_gradient_is_summed_over_time_in_float32(backend):
    def step(w, x, h):
        return w * x, h

    def loss(w):
        return fr.unroll(step, w, ones, ones[:, 0], backend=backend)[0].astype("float32").sum()

    ones = jnp.ones((2, 1024, 1), "bfloat16")
    assert jax.grad(loss)(ones[0, 0]) == 2048  # a running bfloat16 sum stops growing at 512


def test_float64_keeps_its_digits(backend, float64):
    cell, xs = fr.lstm(5), normal(0, 2, 6, 3)
    params = random_params(cell, xs)
    actual = value_and_gradients(cell, params, xs, backend=backend)
    assert actual[0][1].c.dtype == jnp.float64
    assert_close(actual, value_and_gradients(cell, params, xs, **ORACLE), 1e-13)


@pytest.mark.parametrize("shape", [(2, 0, 3), (0, 4, 3), (0, 3)], ids=str)
def test_no_steps_and_no_rows_are_legal(backend, shape):
    model, xs = fr.stack(fr.bidirectional(fr.gru(2)), fr.affine(5)), jnp.zeros(shape)
    options = {"lengths": np.zeros(shape[:-2], int), "checkpoint": True, "backend": backend}
    (ys, state), (gradients, *_) = value_and_gradients(model, random_params(model, xs), xs, **options)
    assert ys.shape == (*shape[:-1], 5)
    assert state["bidirectional_0"]["forward"].shape == (*shape[:-2], 2)
    assert not any(leaf.any() for leaf in jax.tree.leaves(gradients))


def test_free_running(backend):
    def rotate(w, x, h):
        assert x is None
        return h, h @ w

    w, h = jnp.array([[0.0, 1.0], [-1.0, 0.0]]), jnp.array([[1.0, 0.0], [0.0, 2.0], [0.0, 0.0]])
    ys, last = fr.unroll(rotate, w, None, h, steps=3, backend=backend)
    assert ys[0].tolist() == [[1, 0], [0, 1], [-1, 0]]
    assert last.tolist() == [[0, -1], [2, 0], [0, 0]]
    assert_close(fr.unroll(rotate, w, None, h[0], steps=3, backend=backend), (ys[0], last[0]))
    expected = value_and_gradients(rotate, w, None, h, steps=5, **ORACLE)
    assert_close(value_and_gradients(rotate, w, None, h, steps=5, checkpoint=2, backend=backend), expected)


def test_sampling_gets_a_fresh_key_at_each_step():
    def sample(_, x, token, key):
        token = jax.random.randint(key, token.shape, 0, 1 << 30)
        return token, token

    def run(seed, **options):
        return fr.unroll(sample, None, None, jnp.zeros(2, int), steps=7, key=jax.random.key(seed), **options)[0]

    assert len(np.unique([run(0), run(1)])) == 28
    assert (run(0) == run(0, checkpoint=3)).all()
    assert (run(0) == run(0, time_major=True).T).all()


def test_pytrees_go_in_and_come_out(backend):
    def step(p, x, state):
        total = state["total"] + p["table"][x["token"]] * x["gain"]
        return {"total": total, "large": total > 2, "token": x["token"]}, {
            "total": total,
            "seen": state["seen"] | x["flag"],
        }

    xs = {"token": jnp.array([[0, 1, -7]]), "gain": jnp.ones((1, 3, 1)), "flag": jnp.array([[False, True, False]])}
    state = {"total": jnp.zeros((1, 1)), "seen": jnp.zeros(1, bool)}
    params = {"table": jnp.array([[1.0], [2.0]]), "name": "not an array"}
    ys, last = fr.unroll(step, params, xs, state, lengths=[2], backend=backend)
    assert jax.tree.map(lambda a: a.ravel().tolist(), (ys, last)) == (
        {"total": [1, 3, 0], "large": [False, True, False], "token": [0, 1, 0]},
        {"total": [3], "seen": [True]},
    )


@dataclasses.dataclass(frozen=True)
class StartsFromParameter(fr.Cell):
    def initial_state(self, params, x):
        return jnp.broadcast_to(params, x.shape)

    def step(self, params, x, state):
        return add(params, x, state)


def test_resets_go_to_the_initial_state_and_send_it_gradient(backend):
    def run(start):
        return fr.unroll(StartsFromParameter(), start, X, 100.0, resets=[0, 0, 1, 0], backend=backend)[0]

    assert run(10.0).tolist() == [101, 103, 14, 22]
    assert jax.grad(lambda start: run(start).sum())(10.0) == 2


def test_acting_step_by_step_equals_the_replay(backend):
    model, xs = fr.stack(fr.lstm(3), fr.gru(2)), normal(0, 3, 6, 2)
    params, mask, resets = random_params(model, xs), normal(1, 3, 6) > -0.5, normal(2, 3, 6) > 0.5
    whole = fr.unroll(model, params, xs, mask=mask, resets=resets, backend=backend)
    state, outputs = model.initial_state(params, xs[:, 0]), []
    for now in (slice(t, t + 1) for t in range(6)):
        y, state = fr.unroll(
            model, params, xs[:, now], state, mask=mask[:, now], resets=resets[:, now], backend=backend
        )
        outputs.append(y)
    assert_close((jnp.concatenate(outputs, 1), state), whole)


def test_checkpointing_a_long_sequence_needs_little_memory():
    cell, xs = fr.lstm(128), jax.ShapeDtypeStruct((8, 100_000, 16), "float32")
    params = random_params(cell, jnp.zeros((1, 16)))

    def megabytes(**options):
        gradient = jax.jit(jax.grad(lambda p, xs: fr.unroll(cell, p, xs, **options)[1].h.sum(), (0, 1)))
        return gradient.lower(params, xs).compile().memory_analysis().temp_size_in_bytes / 1e6

    assert megabytes(checkpoint=True) < 200
    assert megabytes() > 1000
