import jax
import jax.numpy as jnp
import numpy as np
import pytest

import funcrnn as fr
from funcrnn.testing import check_gradients
from tests.cells.torch_oracle import cell_tree, leaf, pull_back, torch
from tests.support import assert_close, normal, random_params, randomized

KEY = jax.random.key(0)
XS = np.random.default_rng(0).normal(size=(3, 5, 2)).astype("float32")
LENGTHS = np.array([3, 5, 1])
VALID = np.arange(5) < LENGTHS[:, None]
POWERS = np.array([[[1.0], [2], [4], [8]]], "float32")


class Adder(fr.Cell):
    def initial_state(self, params, x):
        return jnp.zeros_like(x)

    def step(self, params, x, h):
        return h + x, h + x


def outputs(layer, **options):
    return np.asarray(jax.jit(lambda xs: fr.unroll(layer, {}, xs, **options)[0])(POWERS))[0].T.tolist()


def test_a_stacked_bidirectional_lstm_equals_pytorchs_packed_sequences(backend):
    torch.manual_seed(0)
    module = torch.nn.LSTM(2, 4, num_layers=2, bidirectional=True, batch_first=True)
    model = fr.stack(fr.bidirectional(fr.lstm(4)), fr.bidirectional(fr.lstm(4)))

    def by_member(part):
        return {f"bidirectional_{k}": {"forward": part(k, 0), "backward": part(k, 1)} for k in range(2)}

    def weights(**options):
        return by_member(lambda k, back: cell_tree(module, f"_l{k}" + "_reverse" * back, **options))

    def states(h, c):
        return by_member(lambda k, back: fr.LSTMState(h[2 * k + back], c[2 * k + back]))

    h, c, dh, dc = np.asarray(normal(1, 4, 4, 3, 4))
    dys, inputs, first = normal(2, 3, 5, 8), leaf(XS), (leaf(h), leaf(c))
    packed = torch.nn.utils.rnn.pack_padded_sequence(inputs, LENGTHS, batch_first=True, enforce_sorted=False)
    ys, last = module(packed, first)
    ys = torch.nn.utils.rnn.pad_packed_sequence(ys, batch_first=True)[0]
    pull_back((ys, *last), (dys, dh, dc))

    @jax.jit
    def ours(*arguments):
        result, pullback = jax.vjp(lambda *a: fr.unroll(model, *a, lengths=LENGTHS, backend=backend), *arguments)
        return result, pullback((dys, states(dh, dc)))

    result, gradients = ours(weights(), np.where(VALID[..., None], XS, np.nan), states(h, c))
    assert_close(result, (ys.detach().numpy(), states(*(s.detach().numpy() for s in last))))
    assert_close(gradients, (weights(gradients=True), inputs.grad.numpy(), states(*(s.grad.numpy() for s in first))))


def test_nested_composites_give_each_row_of_a_ragged_batch_its_result_alone():
    inner = fr.stack(fr.gru(2), fr.residual(fr.reverse(fr.elman(2), running_order=True)))
    model = fr.stack(
        fr.residual(fr.bidirectional(inner, fr.bidirectional(fr.min_gru(1)), merge=lambda a, b: a / jnp.abs(b) + 1)),
        jnp.cos,
    )
    params = random_params(model, XS)
    padded = np.where(VALID[..., None], XS, np.nan)

    @jax.jit
    def run(params, xs, lengths):
        def loss(params):
            ys, state = fr.unroll(model, params, xs, lengths=lengths, time_major=True)
            return ys.sum(), (ys, state)

        return jax.grad(loss, has_aux=True)(params)

    gradients, (ys, state) = jax.device_get(run(params, padded.swapaxes(0, 1), LENGTHS))
    assert not ys[~VALID.T].any() and all(np.isfinite(g).all() for g in jax.tree.leaves(gradients))
    assert_close(
        (ys[:3, 0], jax.tree.map(lambda s: s[0], state)), jax.jit(lambda: fr.unroll(model, params, XS[0, :3]))()
    )


@pytest.mark.parametrize(
    ("merge", "expected"),
    [
        ("concat", [[1, 3, 7, 0], [7, 6, 4, 0]]),
        ("sum", [[8, 9, 11, 0]]),
        ("mean", [[4, 4.5, 5.5, 0]]),
        ("product", [[7, 18, 28, 0]]),
        (lambda a, b: a - b + 1, [[-5, -2, 4, 0]]),
    ],
)
def test_merges(merge, expected):
    assert outputs(fr.bidirectional(Adder(), merge=merge), lengths=np.array([3])) == expected


def test_directions():
    assert outputs(fr.bidirectional(Adder()), reverse=True) == [[15, 14, 12, 8], [1, 3, 7, 15]]
    assert outputs(fr.reverse(Adder())) == [[15, 14, 12, 8]]
    assert outputs(fr.reverse(fr.reverse(Adder()))) == [[1, 3, 7, 15]]
    assert outputs(fr.reverse(Adder(), running_order=True)) == [[8, 12, 14, 15]]
    assert outputs(fr.reverse(Adder(), running_order=True), mask=np.array([[1, 0, 1, 1]], bool)) == [[8, 0, 12, 13]]
    assert outputs(fr.residual(Adder()), lengths=np.array([3])) == [[2, 5, 11, 0]]


def test_names_do_not_move_when_layers_without_parameters_or_wrappers_are_added():
    plain = fr.stack(fr.min_gru(2), fr.min_gru(2), z=fr.affine(2), a=fr.affine(1))
    dressed = fr.stack(
        fr.dropout(0.1),
        fr.zoneout(fr.min_gru(2), 0.1),
        jnp.tanh,
        fr.residual(fr.min_gru(2)),
        z=fr.affine(2),
        a=fr.affine(1),
    )
    params, same = jax.jit(lambda: (plain.init(KEY, XS), dressed.init(KEY, XS[0, 0])))()
    assert_close(params, same, 0)
    assert sorted(params) == ["a", "min_gru_0", "min_gru_1", "z"] and params["a"]["w"].shape == (2, 1)
    assert not np.allclose(params["min_gru_0"]["w"], params["min_gru_1"]["w"])
    assert sorted(dressed.initial_state(params, XS[:, 0])) == ["min_gru_0", "min_gru_1"]
    assert fr.stack(fr.tanh()).initial_state({}, XS[:, 0]) is None


def test_the_two_directions_are_initialised_on_their_own():
    params = jax.jit(fr.bidirectional(fr.affine(2)).init)(KEY, XS)
    assert not np.allclose(params["forward"]["w"], params["backward"]["w"])


def test_a_stack_of_cells_is_a_cell():
    model = fr.stack(fr.embedding(5, 2), fr.lstm(3), fr.residual(fr.gru(3)), fr.affine(2))
    tokens = np.arange(15).reshape(3, 5) % 4
    params = random_params(model, tokens)

    def run(layer):
        def loss(params):
            ys, state = fr.unroll(layer, params, tokens, lengths=LENGTHS, backend="fused")
            ys = ys[0] if isinstance(ys, tuple) else ys
            return ys.sum(), (ys, state)

        return jax.jit(jax.grad(loss, has_aux=True))(params)

    assert_close(run(fr.with_states(model)), run(model))


def test_a_stack_used_as_a_cell_runs_its_members_handwritten_passes():
    class Wrong(fr.tanh().__class__):
        def backward(self, params, residuals, cotangents):
            return {}, cotangents[0], None

    model = fr.with_states(fr.stack(fr.elman(2), fr.residual(Wrong("tanh"))))
    with pytest.raises(AssertionError, match=r"params\['elman_0'\]"):
        check_gradients(model, random_params(model, XS), XS)


def test_a_bare_cell_takes_its_parameters_and_state_by_name():
    def scaled_sum(params, x, h):
        return h + params * x, h + params * x

    model = fr.stack(scaled_sum, lambda y: (y, 2 * y), lambda a, b: a - b)
    arguments = {"scaled_sum_0": jnp.float32(3)}, POWERS, {"scaled_sum_0": jnp.ones((1, 1))}
    (ys, _), _ = fr.unroll(fr.with_states(model), *arguments, resets=np.arange(4)[None] == 2)
    assert ys.ravel().tolist() == [-4, -10, -12, -36]
    with pytest.raises(TypeError, match="cannot size the layers after 'scaled_sum_0'"):
        model.init(KEY, POWERS)
    ys, state = fr.unroll(model, *arguments)
    assert ys.ravel().tolist() == [-4, -10, -22, -46] and state["scaled_sum_0"].item() == 46


def test_a_learned_state_starts_each_sequence_and_each_episode():
    cell, model = fr.lstm(3), fr.learned_state(fr.stack(fr.tanh(), fr.lstm(3)))
    params = random_params(model, XS)
    resets = np.tile(np.arange(5) == 2, (3, 1))

    def by_hand(params):
        own = dict(params["lstm_0"])
        first = jax.tree.map(lambda s: jnp.tile(s, (3, 1)), fr.LSTMState(**own.pop("initial_state")))
        parts = np.split(np.tanh(XS), [2], 1)
        return sum(fr.unroll(cell, own, xs, first, backend="scan", backward="autodiff")[0].sum() for xs in parts)

    def wrapped(params):
        return fr.unroll(model, params, XS, resets=resets, backend="fused")[0].sum()

    assert_close(*jax.jit(lambda p: [jax.value_and_grad(f)(p) for f in (wrapped, by_hand)])(params))


def test_a_learned_state_begins_as_the_cells_own_and_gives_way_to_a_state_passed():
    cell = fr.learned_state(fr.min_gru(2))
    params = jax.jit(cell.init)(KEY, XS)
    assert params["initial_state"].tolist() == [0, 0]
    state = normal(0, 3, 2)
    own = {name: params[name] for name in "wb"}
    assert_close(cell.step(randomized(params) | own, XS[:, 0], state), fr.min_gru(2).step(own, XS[:, 0], state))


GRU = fr.stack(fr.gru(2))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: fr.stack(), "at least one layer"),
        (lambda: fr.stack([fr.gru(2)]), r"unpack them"),
        (lambda: fr.stack(fr.tanh), "constructor tanh. Call it"),
        (lambda: fr.stack(fr.gru(2), gru_0=fr.gru(2)), "'gru_0' is a keyword and a default name"),
        (lambda: fr.stack(GRU, both=fr.bidirectional(GRU)).step({}, XS[:, 0]), "no step: its member 'both'"),
        (lambda: fr.bidirectional(GRU, merge="max"), "'concat', 'sum'"),
        (lambda: fr.unroll(GRU, random_params(GRU, XS), XS, {"gru": XS[:, 0]}), r"from \['gru_0'\]"),
        (lambda: fr.unroll(GRU, {}, XS), "has the parameters(.|\n)*member 'gru_0'"),
        (lambda: outputs(fr.bidirectional(Adder(), lambda x: jnp.tile(x, 2), merge="sum")), "outputs that match"),
        (lambda: outputs(fr.residual(lambda x: jnp.tile(x, 2))), "must match"),
        (lambda: fr.learned_state(lambda params, x, h: (h, h)), "bare function"),
    ],
)
def test_bad_input_is_explained(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


def test_calling_a_model_says_how_to_run_it():
    with pytest.raises(TypeError, match=r"cannot be called as `model\(x\)`.*fr\.predict"):
        fr.stack(fr.gru(2))(np.ones((5, 3)))
    with pytest.raises(ValueError, match="`merge` must be one of"):
        fr.bidirectional(fr.gru(2), merge=fr.elem_mul())


def test_init_reads_an_input_without_time_beside_a_sequence():
    model = fr.stack(lambda x: jnp.concatenate([x["steps"], x["row"], x["one"][:, None]], -1), fr.affine(2))
    xs = {"steps": np.ones((2, 5, 3), "f"), "row": np.ones((2, 4), "f"), "one": np.ones(2, "f")}
    assert jax.eval_shape(model.init, jax.random.key(0), xs)["affine_0"]["w"].shape == (8, 2)
