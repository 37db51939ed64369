import jax
import jax.numpy as jnp
import numpy as np
import pytest

import funcrnn as fr
from tests.support import ORACLE, assert_close, normal, random_params, randomized

XS = np.random.default_rng(0).normal(size=(2, 4, 3)).astype(np.float32)
RAGGED = {"mask": np.array([[1, 0, 1, 1], [1, 1, 1, 0]], bool), "resets": np.array([[0, 0, 0, 1], [0, 1, 0, 0]], bool)}


def problem(layer):
    params = random_params(layer, XS)
    d_outputs, last = jax.eval_shape(lambda: fr.unroll(layer, params, XS))
    return params, randomized(d_outputs, 1), randomized(last, 2), randomized(last, 3)


@pytest.mark.long
@pytest.mark.parametrize("options", [{}, {"checkpoint": 3, "reverse": True}], ids=str)
def test_it_equals_the_vjp_for_nested_layers(options):
    model = fr.stack(fr.bidirectional(fr.stack(fr.gru(2), fr.affine(2)), fr.lstm(2)), fr.affine(2))
    params, d_outputs, state, d_state = problem(model)

    def pull_back(*arguments):
        return jax.vjp(lambda *a: fr.unroll(model, *a, **RAGGED, **options, **ORACLE), *arguments)[1](
            (d_outputs, d_state)
        )

    expected = jax.jit(pull_back)(params, XS, state)
    for backend in ("scan", "fused", "hoisted"):
        gradients = fr.bptt(model, params, XS, d_outputs, state, d_state=d_state, backend=backend, **RAGGED, **options)
        assert_close(tuple(gradients[:3]), expected)
        assert jax.tree.map(jnp.shape, gradients.states) == jax.tree.map(lambda _: (2, 4, 2), state)


@pytest.mark.long
def test_it_composes_over_chunks_and_states_are_what_the_rest_sends_back(backend):
    model = fr.stack(fr.lstm(2), fr.elman(3))
    params, d_outputs, state, d_state = problem(model)

    def part(times, state, d_state):
        ragged = {name: flags[:, times] for name, flags in RAGGED.items()}
        last = fr.unroll(model, params, XS[:, times], state, backend=backend, **ragged)[1]
        return last, fr.bptt(
            model, params, XS[:, times], d_outputs[:, times], state, d_state=d_state, backend=backend, **ragged
        )

    _, whole = part(slice(0, 4), state, d_state)
    middle, _ = part(slice(0, 2), state, d_state)
    _, second = part(slice(2, 4), middle, d_state)
    _, first = part(slice(0, 2), state, second.initial_state)
    assert_close(jax.tree.map(lambda leaf: leaf[:, 1], whole.states), second.initial_state)
    assert_close(jax.tree.map(lambda leaf: leaf[:, 3], whole.states), d_state)
    assert_close(jax.tree.map(lambda *parts: jnp.concatenate(parts, 1), first.states, second.states), whole.states)
    assert_close(jax.tree.map(jnp.add, first.params, second.params), whole.params)
    assert_close(first.initial_state, whole.initial_state)


def test_each_direction_has_its_own_order(backend):
    def add(_, x, h):
        return h + x, h + x

    layer, state = fr.bidirectional(add, merge="sum"), {"forward": jnp.zeros(1), "backward": jnp.zeros(1)}
    states = fr.bptt(layer, {}, jnp.zeros((4, 1)), jnp.ones((4, 1)), state, resets=[0, 1, 0, 0], backend=backend).states
    assert states["forward"].ravel().tolist() == [0, 2, 1, 0]
    assert states["backward"].ravel().tolist() == [0, 0, 1, 2]


def test_integer_inputs_get_none_and_none_is_zeros():
    model, tokens = fr.stack(fr.embedding(5, 3), fr.lstm(2)), jnp.array([[0, 4, 2], [1, 1, 3]]).T
    params, d_h = random_params(model, tokens), normal(0, 2, 2)
    gradients = fr.bptt(model, params, tokens, None, d_state={"lstm_0": fr.LSTMState(d_h, None)}, time_major=True)
    assert gradients.inputs is None
    assert gradients.states["lstm_0"].c.shape == (3, 2, 2)
    expected = jax.grad(lambda p: jnp.vdot(d_h, fr.unroll(model, p, tokens, time_major=True, **ORACLE)[1]["lstm_0"].h))
    assert_close(gradients.params, expected(params))


def test_a_cotangent_of_the_wrong_shape_is_named():
    cell = fr.gru(2)
    with pytest.raises(ValueError, match=r"d_outputs must be shaped like.*\(2, 4, 2\); received \(2, 2\)"):
        fr.bptt(cell, random_params(cell, XS), XS, jnp.ones((2, 2)))


def test_with_states_gives_the_state_after_each_step(backend):
    cell = fr.lstm(2)
    params = random_params(cell, XS)
    (ys, states), last = fr.unroll(fr.with_states(cell), params, XS, backend=backend)
    assert_close((ys, last), fr.unroll(cell, params, XS, **ORACLE))
    assert_close(jax.tree.map(lambda leaf: leaf[:, 1], states), fr.unroll(cell, params, XS[:, :2], **ORACLE)[1])
