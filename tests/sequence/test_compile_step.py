import concurrent.futures

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import funcrnn as fr
from tests.support import ORACLE, assert_close, normal, random_params

MODEL, XS = fr.stack(fr.lstm(70), fr.dropout(0.5), fr.gru(7), fr.affine(2)), np.asarray(normal(0, 3, 6, 5))
PARAMS = jax.tree.map(np.array, random_params(MODEL, XS))


@pytest.fixture(scope="module")
def step():
    return fr.compile_step(MODEL, PARAMS, XS[:, 0])


def frame_by_frame(step, xs, axis=1):
    state, ys = None, []
    for x in np.moveaxis(xs, axis, 0):
        y, state = step(x, state)
        ys.append(y)
    assert {type(leaf) for leaf in jax.tree.leaves((ys, state))} == {np.ndarray}
    return np.stack(ys, axis), state


def test_it_equals_unroll_with_no_jax_in_the_call(step):
    expected = fr.unroll(MODEL, PARAMS, XS, **ORACLE)
    with jax.transfer_guard("disallow_explicit"), concurrent.futures.ThreadPoolExecutor(4) as pool:
        results = [frame_by_frame(step, XS), *pool.map(lambda _: frame_by_frame(step, XS), range(20))]
    for result in results:
        assert_close(result, expected)


def test_it_takes_what_can_be_converted_and_changes_no_argument(step):
    _, state = step(XS[:, 0])
    before, expected = jax.tree.map(np.copy, state), step(XS[:, 1], state)
    plain = {"lstm_0": [np.asfortranarray(leaf) for leaf in state["lstm_0"]], "gru_0": jnp.asarray(state["gru_0"])}
    for x in (XS[:, 1].astype(np.float64), XS[:, 1].astype(">f4"), XS[:, 1].tolist(), jnp.asarray(XS[:, 1])):
        assert_close(step(x, plain), expected, 0)
    assert_close(state, before, 0)


def test_bad_frames_are_explained(step):
    _, state = step(XS[:, 0])
    with pytest.raises(ValueError, match=r"compiled for x of float32\[3, 5\]; received float32\[5, 3\]"):
        step(XS[:, 0].T, state)
    with pytest.raises(ValueError, match="received complex64"):
        step(XS[:, 0] * np.complex64(1j), state)
    with pytest.raises(ValueError, match=r"state\['gru_0'\] of float32\[3, 7\]"):
        step(XS[:, 0], {**state, "gru_0": state["gru_0"][:1]})
    with pytest.raises(TypeError, match="Pass None to start"):
        step(state, XS[:, 0])
    with pytest.raises(TypeError, match="later inputs"):
        fr.compile_step(fr.bidirectional(fr.gru(2)), {}, XS[:, 0])


def test_single_tokens_into_a_model_in_eight_bits():
    model, tokens = fr.stack(fr.embedding(90, 50), fr.mamba(50, state_size=4), fr.affine(90)), np.array([3, 89, 0, 3])
    params = fr.quantize(jax.tree.map(lambda leaf: leaf / 4, random_params(model, tokens)))
    step = fr.compile_step(model, params, 0)
    assert_close(frame_by_frame(step, tokens, 0), fr.unroll(model, params, tokens, **ORACLE))
    with pytest.raises(ValueError, match="token ids from 0 to 89; received 90"):
        step(90, None)
    with pytest.raises(ValueError, match="do not fit"):
        step(2**32 + 3, None)


def test_a_bare_function_with_a_key_a_narrow_and_a_complex_state_and_large_scratch():
    def function(params, x, state):
        key, half, z = state
        z = z * params + jnp.tanh(x[:, None] * x[..., None]).cumsum(1).sum(2) * (1 + 1j)
        noise = jax.vmap(jax.random.uniform)(key)[:, None]
        return z.real + noise, (jax.vmap(jax.random.fold_in, (0, None))(key, 1), (half + 0.25).astype(half.dtype), z)

    xs = np.asarray(normal(0, 2, 3, 100))
    state = jax.random.split(jax.random.key(0)), jnp.ones(2, jnp.bfloat16), jnp.zeros((2, 100), jnp.complex64)
    ys, (key, half, z) = frame_by_frame(fr.compile_step(function, 0.5j, xs[:, 0], state), xs)
    expected, last = fr.unroll(function, 0.5j, xs, state, **ORACLE)
    assert_close((ys, half, z.imag), (expected, last[1], last[2].imag))
    np.testing.assert_array_equal(key, jax.random.key_data(last[0]))


def test_a_numpy_table_may_be_indexed_by_the_input():
    step = fr.compile_step(lambda table, x, total: (table[x], total + table[x]), np.float32([3, 5]), 0, 1.0)
    assert step(1, None) == (5, 6)


def test_with_no_compiler_it_warns_and_runs_under_jit(no_compiler):
    params = jax.tree.map(np.copy, PARAMS)
    with pytest.warns(UserWarning, match="under `jit`.*no-such-compiler"):
        step = fr.compile_step(MODEL, params, XS[:, 0])
    params["affine_0"]["w"] += 1
    assert_close(frame_by_frame(step, XS), fr.unroll(MODEL, PARAMS, XS, **ORACLE))


def test_so_it_does_for_an_operation_with_no_form_in_c():
    layer = fr.stack(lambda x: jnp.linalg.eigvalsh(x[:, None] * x[..., None]))
    with pytest.warns(UserWarning, match="`eigh` has no form in C"):
        step = fr.compile_step(layer, {}, XS[0, 0])
    assert_close(step(XS[0, 0], None)[0][-1], XS[0, 0] @ XS[0, 0])


WINDOWS = {
    "strides": fr.stack(fr.conv1d(4, 3, stride=2, padding="valid"), fr.gru(3), fr.pool(2, kind="max"), fr.lstm(2)),
    "gaps between windows": fr.stack(fr.gru(3), fr.conv1d(3, 2, stride=3), fr.residual(fr.conv1d(3, 2)), jnp.tanh),
    "two branches": fr.graph(
        {"a": fr.conv1d(2, 2, dilation=2, padding="valid"), "b": fr.pool(3, stride=1), "rnn": fr.affine(2)},
        ["x -> a", "x -> b", "a, b -> rnn"],
        outputs="rnn",
    ),
}


def outputs_of(step, xs):
    """The numbers of the frames that gave an output, and those outputs."""
    state, found = None, {}
    for t in range(xs.shape[1]):
        y, state = step(xs[:, t], state)
        found |= {} if y is None else {t: y}
    return list(found), np.stack(list(found.values()), 1)


@pytest.mark.parametrize("name", WINDOWS)
def test_a_frame_that_completes_no_window_gives_none(name):
    layer, xs = WINDOWS[name], np.asarray(normal(0, 2, 14, 3))
    params = random_params(layer, xs)
    times, ys = outputs_of(fr.compile_step(layer, params, xs[:, 0]), xs)
    assert_close(ys, fr.unroll(layer, params, xs, **ORACLE)[0])
    assert times == [t for t in range(14) if fr.output_lengths(layer, t + 1) > fr.output_lengths(layer, t)]


def test_it_carries_on_from_unroll_and_ends_on_the_last_step():
    layer, xs = fr.stack(WINDOWS["strides"], fr.last(), fr.affine(2)), np.asarray(normal(0, 2, 14, 3))
    params = random_params(layer, xs)
    _, state = fr.unroll(layer, params, xs[:, :6], **ORACLE)
    _, ys = outputs_of(fr.compile_step(layer, params, xs[:, 0], state), xs[:, 6:])
    assert_close(ys[:, -1], fr.unroll(layer, params, xs, **ORACLE)[0])

    _, uneven = fr.unroll(layer, params, xs[:, :6], lengths=np.array([6, 5]), **ORACLE)
    with pytest.raises(ValueError, match="different places in their windows"):
        outputs_of(fr.compile_step(layer, params, xs[:, 0], uneven), xs)


def test_a_call_takes_the_state_that_unroll_gave_a_classifier():
    layer, xs = fr.stack(fr.elman(2), fr.last()), np.asarray(normal(0, 4, 3))
    params = random_params(layer, xs)
    _, state = fr.unroll(layer, params, xs[:3], **ORACLE)
    assert_close(fr.compile_step(layer, params, xs[0])(xs[3], state)[0], fr.unroll(layer, params, xs, **ORACLE)[0])


def test_branches_must_give_their_outputs_together():
    layer = fr.graph({"a": fr.pool(2), "b": fr.conv1d(5, 2, stride=2)}, ["x -> a", "x -> b"], outputs=["a", "b"])
    with pytest.raises(TypeError, match="every 2 frames from number 1 and every 2 frames from number 2"):
        fr.compile_step(layer, random_params(layer, XS), XS[:, 0])
