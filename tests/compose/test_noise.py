"""Dropout, recurrent dropout, zoneout and DropConnect. Each test reads the masks back from a cell's outputs."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import funcrnn as fr
from tests.cells.catalog import FAMILY, each, example
from tests.support import assert_close, normal, random_params, weighted_sum

KEY, RATE, WIDTH = jax.random.key(0), 0.25, 32
ONES = np.ones((24, 20, WIDTH), "float32")


def assert_rate(dropped, rate=RATE):
    assert abs(dropped.mean() - rate) < 4 * np.sqrt(rate * (1 - rate) / dropped.size)


def assert_independent(*masks):
    for a, b in itertools.combinations(masks, 2):
        assert_rate(a & b, RATE**2)


def assert_independent_along(dropped, *axes):
    for axis in axes:
        along = np.moveaxis(dropped, axis, 0)
        assert_independent(along[0::2], along[1::2])


class Probe(fr.Cell):
    """Outputs `1 @ u`, and counts its steps."""

    def init(self, key, xs):
        return {"u": jnp.eye(WIDTH)}

    def initial_state(self, params, x):
        return jnp.ones_like(x)

    def step(self, params, x, state):
        return jnp.ones_like(x) @ params["u"], state + 1


def run(layer, **options):
    results = jax.jit(lambda xs: fr.unroll(layer, layer.init(KEY, xs), xs, key=KEY, **options))(ONES)
    return jax.tree.map(np.asarray, results)


def side_by_side(layer):
    """Four copies of a layer: two members of a graph, each in two directions."""
    both = fr.bidirectional(layer, merge=lambda a, b: (a, b))
    return fr.graph({"a": both, "b": both}, ["x -> a, b"], outputs=["a", "b"])


def test_dropout_is_independent_across_layers_directions_rows_steps_and_features():
    ys = jax.tree.leaves(run(side_by_side(fr.dropout(RATE)))[0])
    assert np.unique(ys).tolist() == [0, pytest.approx(1 / (1 - RATE))]
    assert_rate(ys[0] == 0)
    assert_independent(*(y == 0 for y in ys), ys[1][:, ::-1] == 0)
    assert_independent_along(ys[0] == 0, 0, 1, 2)
    assert_rate(run(fr.stack(fr.dropout(RATE), fr.dropout(RATE)))[0] != 0, (1 - RATE) ** 2)


@pytest.mark.parametrize(
    "layer",
    [fr.dropout(RATE, variational=True), fr.recurrent_dropout(Probe(), RATE)],
    ids=lambda layer: type(layer).__name__,
)
def test_variational_masks_hold_for_a_sequence_and_are_otherwise_independent(layer):
    ys = np.stack(jax.tree.leaves(run(side_by_side(layer), checkpoint=7)[0]))
    assert np.unique(ys).tolist() == [0, pytest.approx(1 / (1 - RATE))] and (ys == ys[:, :, :1]).all()
    dropped = ys[:, :, 0] == 0
    assert_rate(dropped)
    assert_independent(*dropped)
    assert_independent_along(dropped, 1, 2)


def test_drop_connect_has_one_mask_for_a_call():
    class Weights(Probe):
        def step(self, params, x, state):
            return jnp.tile(params["u"].ravel(), (len(x), 1)), state

    layer = fr.drop_connect(fr.bidirectional(Weights(), merge=lambda a, b: (a, b)), RATE)
    params = {name: {"u": jnp.ones((WIDTH, WIDTH))} for name in ("forward", "backward")}
    ys = np.stack(fr.unroll(layer, params, ONES[:2, :3], key=KEY)[0])
    assert np.unique(ys).tolist() == [0, pytest.approx(1 / (1 - RATE))] and (ys == ys[:, :1, :1]).all()
    assert_rate(ys[:, 0, 0] == 0)
    assert_independent(*ys[:, 0, 0] == 0)


def test_zoneout_holds_elements_independently_and_scales_nothing():
    counts = [y[1] for y in run(fr.bidirectional(fr.with_states(fr.zoneout(Probe(), RATE)), merge=lambda *ys: ys))[0]]
    steps = np.diff([counts[0], counts[1][:, ::-1]], axis=2, prepend=1)
    assert np.unique(steps).tolist() == [0, 1]
    assert_rate(steps == 0)
    assert_independent(*steps == 0, steps[1, :, ::-1] == 0)
    assert_independent_along(steps[0] == 0, 0, 1, 2)


def test_zoneout_takes_a_rate_for_each_leaf_and_outputs_the_zoned_state():
    cell = fr.zoneout(fr.lstm(WIDTH), (RATE, 0.6))
    params, xs, old = example(cell, rows=64)
    y, new, old = jax.device_get((*jax.jit(cell.step)(params, xs[:, 0], old, key=KEY), old))
    assert (y == new.h).all()
    assert_rate(new.h == old.h)
    assert_rate(new.c == old.c, 0.6)
    assert_rate((new.h == old.h) & (new.c == old.c), RATE * 0.6)


def test_a_saturated_gru_keeps_its_state_exactly_under_recurrent_dropout(backend):
    cell = fr.recurrent_dropout(fr.gru(4), 0.5)
    params, xs, state = example(cell)
    params["b"] = params["b"].at[4:8].set(100)
    assert (fr.unroll(cell, params, xs, state, key=KEY, backend=backend)[1] == state).all()


@each(FAMILY)
def test_recurrent_dropout_acts_on_every_cell_and_never_on_the_carried_state(cell):
    """With the weights that it acts through at zero, the state must go on exactly as without it."""
    params, xs, state = jax.device_get(example(cell))
    through = ["u"] if cell.kind not in ("ind_rnn", "sru", "min_gru", "min_lstm", "lru") else ["w", "b"]
    cut = params | {name: 0 * params[name] for name in through if name in params}
    step = jax.jit(lambda p: [fr.recurrent_dropout(cell, 0.5).step(p, xs[:, 0], state, key=k) for k in (KEY, None)])
    (y, _), (plain_y, _) = step(params)
    assert not np.allclose(y, plain_y)
    assert_close(*step(cut), 1e-6)


@each([fr.lstm(4, projection=2), fr.gru(4), fr.gru(4, reset="before")])
def test_recurrent_dropout_is_dropping_rows_of_u_for_each_sequence(cell):
    params, xs, state = example(cell, rows=3)
    noisy = fr.recurrent_dropout(cell, 0.5)
    probe = fr.recurrent_dropout(KeepsMask(jax.tree.leaves(state)[0].shape[-1]), 0.5)
    keep = fr.unroll(probe, {}, xs, key=KEY)[0][:, 0]

    def by_rows(params):
        def row(keep, xs, state):
            own = params | {"u": keep[:, None] * params["u"]}
            return fr.unroll(cell, own, xs, state, backend="scan", backward="autodiff")

        return weighted_sum(jax.vmap(row)(keep, xs, state))

    def ours(params):
        return weighted_sum(fr.unroll(noisy, params, xs, state, key=KEY, backend="fused"))

    assert_close(*jax.jit(lambda p: [jax.value_and_grad(f)(p) for f in (ours, by_rows)])(params))


class KeepsMask(fr.Cell):
    def __init__(self, size):
        self.size = size

    def initial_state(self, params, x):
        return jnp.zeros((len(x), self.size))

    def with_dropout(self, params, keep):
        return {"keep": keep}

    def step(self, params, x, state):
        return params.get("keep", state), state


def test_all_the_noise_together_is_the_same_on_the_fused_loop_and_off_without_a_key():
    plain = fr.learned_state(fr.stack(fr.lstm(4), fr.ind_rnn(3)))
    noisy = fr.drop_connect(fr.zoneout(fr.recurrent_dropout(plain, 0.3), 0.2), 0.3)
    params, xs = random_params(plain, ONES[..., :3]), normal(0, 2, 5, 3)
    resets = np.arange(10).reshape(2, 5) % 4 == 2

    def results(layer, **options):
        loss = jax.value_and_grad(lambda p: weighted_sum(fr.unroll(layer, p, xs, resets=resets, **options)))
        return jax.jit(loss)(params)

    expected = results(noisy, key=KEY, backend="scan", backward="autodiff")
    assert_close(results(noisy, key=KEY, backend="fused", checkpoint=2), expected)
    off, never_on = jax.jit(lambda p: [fr.unroll(layer, p, xs, resets=resets) for layer in (noisy, plain)])(params)
    assert_close(off, never_on)
    assert not np.isclose(jax.jit(weighted_sum)(off), expected[0])


def test_members_of_a_stack_used_as_a_cell_draw_their_own_masks():
    layer = fr.with_states(fr.stack(*[fr.dropout(RATE, variational=True)] * 2))
    (ys, _), _ = run(layer)
    assert (ys == ys[:, :1]).all()
    assert_rate(ys[:, 0] != 0, (1 - RATE) ** 2)


def test_a_users_backward_pass_is_set_aside_since_it_knows_no_mask():
    class Linear(Probe):
        def forward(self, params, x, h):
            return (h @ params["u"] + x,) * 2, h

        def backward(self, params, h, cotangents):
            return {"u": h.T @ sum(cotangents)}, sum(cotangents), sum(cotangents) @ params["u"].T

        step = fr.Cell.step

    layer, params = fr.recurrent_dropout(Linear(), 0.5), {"u": normal(0, 3, 3)}
    fr.testing.check_gradients(layer, params, normal(1, 2, 4, 3), key=KEY)


def through_dot(params, x, h):
    return (jnp.dot(h, params["u"]),) * 2


@pytest.mark.parametrize(
    ("layer", "message"),
    [
        (lambda: fr.zoneout(fr.gru(2), 1.0), r"in \[0, 1\)"),
        (lambda: fr.drop_connect(fr.gru(2), -1), r"in \[0, 1\)"),
        (lambda: fr.recurrent_dropout(fr.gru(2), 20), "For 10%, pass 0.1"),
        (lambda: fr.zoneout(fr.stack(fr.tanh()), 0.1), "found none"),
        (lambda: fr.zoneout(through_dot, (0.1, 0.2)), "one for each leaf"),
        (lambda: fr.drop_connect(through_dot, 0.1, weights="v"), r"no parameter 'v'.*\['u'\]"),
        (lambda: fr.recurrent_dropout(through_dot, 0.1), "only as `h @ u`"),
    ],
)
def test_bad_input_is_explained(layer, message):
    with pytest.raises((TypeError, ValueError), match=message):
        fr.unroll(layer(), {"u": jnp.eye(WIDTH)}, ONES, ONES[:, 0], key=KEY)


def test_zoneout_around_with_states_shows_the_states_that_are_carried():
    assert fr.zoneout(fr.with_states(fr.gru(4)), 0.5) == fr.with_states(fr.zoneout(fr.gru(4), 0.5))
