"""Every way of writing an argument means the same, and a call always runs the code as it now stands."""

import dataclasses
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import funcrnn as fr
from tests.support import ORACLE, assert_close, normal, random_params, value_and_gradients

XS = normal(0, 2, 3, 2)


@pytest.mark.parametrize("dtype", ["int8", "uint32", "int64", "uint64"])
def test_lengths_masks_and_resets_may_have_any_integer_type(dtype):
    def count(lengths, mask, resets):
        ones = jnp.ones((3, 200, 1), "float32")
        return fr.unroll(lambda _, x, h: (h, h + x), None, ones, ones[:, 0], lengths=lengths, mask=mask, resets=resets)[
            1
        ]

    limits, times = np.iinfo(dtype), np.tile(np.arange(200), (3, 1))
    flags = (times != 1).astype(dtype), (times == 0).astype(dtype)
    with jax.enable_x64(limits.bits == 64):
        traced = jax.jit(count)(np.array([limits.max, limits.min, 5], dtype), *flags)
        assert traced.ravel().tolist() == [min(limits.max, 200) - 1, 0, 4]
        assert count(np.array([127, 0, 5], dtype), *flags).ravel().tolist() == [126, 0, 4]


@pytest.mark.long
@pytest.mark.parametrize(("kind", "raw"), [("threefry2x32", True), ("rbg", True), ("unsafe_rbg", False)])
def test_every_kind_of_key_draws_the_same_on_every_path(kind, raw):
    def step(w, x, h, key):
        first, second = jax.random.split(key)
        h = jnp.tanh(x[0] + h * w + jax.random.normal(first, h.shape) + jax.vmap(jax.random.uniform)(x[1])[:, None])
        return h * jax.random.bernoulli(second, 0.7, h.shape), h

    def run(**options):
        def loss(w):
            ys, _ = fr.unroll(step, w, (XS, keys), XS[:, 0], key=key, lengths=[3, 2], **options)
            return ys.sum(), ys

        return jax.jit(jax.grad(loss, has_aux=True))(0.5)

    with jax.default_prng_impl(kind if raw else "threefry2x32"):
        key = jax.random.PRNGKey(3) if raw else jax.random.key(3, impl=kind)
        keys = jax.random.split(key, (2, 3))
        expected = run(**ORACLE)
        for options in ({"backend": "fused"}, {"backend": "hoisted", "checkpoint": 2}):
            assert_close(run(**options), expected)


def test_plain_tuples_and_lists_stand_for_named_states():
    model = fr.stack(first=fr.bidirectional(fr.lstm(2)), second=fr.with_states(fr.lstm(2)))
    params, h, c = random_params(model, XS), XS[:, 0], XS[:, 1]

    def states(pair):
        return {"first": {"forward": pair, "backward": pair}, "second": pair}

    expected = value_and_gradients(model, params, XS, states(fr.LSTMState(h, c)), backend="scan")
    results, gradients = value_and_gradients(model, params, XS, states([h, c]), backend="scan")
    assert_close(results, expected[0])
    assert_close(jax.tree.leaves(gradients), jax.tree.leaves(expected[1]))
    plain, named = (
        fr.bptt(fr.lstm(2), params["first"]["forward"], XS, None, pair, d_state=pair, backend="scan")
        for pair in ((h, c), fr.LSTMState(h, c))
    )
    assert_close(plain, named)


GAIN = 1.0


@dataclasses.dataclass(frozen=True)
class Total(fr.Cell):
    def initial_state(self, params, x):
        return jnp.zeros_like(x)

    def added(self, x):
        return GAIN * x

    def step(self, params, x, state):
        return (state + self.added(x),) * 2


class ScaledGRU(type(fr.gru(2))):
    def step(self, params, x, state=None, *, key=None):
        y, state = super().step(params, x, state)
        return GAIN * y, state


@pytest.mark.parametrize(
    ("layer", "change"),
    [
        (Total(), (Total, "added", lambda self, x: 3 * x)),
        (fr.stack(fr.reverse(Total())), (sys.modules[__name__], "GAIN", 3.0)),
        (fr.stack(jax.vmap(lambda x: GAIN * x)), (sys.modules[__name__], "GAIN", 3.0)),
        (fr.stack(jax.tree_util.Partial(lambda x: GAIN * x)), (sys.modules[__name__], "GAIN", 3.0)),
        (ScaledGRU(2), (sys.modules[__name__], "GAIN", 3.0)),
    ],
    ids=["method", "global in a member", "global under vmap", "global in a Partial", "subclass"],
)
def test_changed_code_is_not_stale(layer, change, monkeypatch):
    params = random_params(layer, XS)
    before, _ = fr.unroll(layer, params, XS, backend="scan")
    monkeypatch.setattr(*change)
    assert_close(fr.unroll(layer, params, XS, backend="scan")[0], 3 * before)


@pytest.mark.parametrize("dtype", ["int32", "int64"])
def test_indices_that_are_changed_in_place_are_not_stale(dtype):
    order = np.array([0, 1], dtype)
    for _ in range(2):
        order[:] = order[::-1].copy()
        ys, _ = fr.unroll(lambda _, x, h: (x[:, order], h + x), None, XS, XS[:, 0])
        assert_close(ys, np.asarray(XS)[..., order], 0)


def test_explain_takes_the_type_of_any_array_in_its_place():
    def like(*shape, dtype="uint8"):
        return jax.ShapeDtypeStruct(shape, dtype)

    options = {"lengths": like(2), "mask": like(2, 3), "resets": like(2, 3), "key": like(2, dtype="uint32")}
    assert fr.explain(Total(), {}, like(2, 3, 4, dtype="float32"), backend="fused", **options).backward == "fused"


def test_built_in_layers_are_not_traced_again(monkeypatch):
    def model():
        return fr.stack(fr.embedding(3, 2), jnp.tanh, jax.nn.relu, fr.bidirectional(fr.zoneout(fr.gru(2), 0.1)))

    tokens = np.array([[0, 2]])
    params = random_params(model(), tokens)
    first = fr.unroll(model(), params, tokens)
    monkeypatch.setattr(type(fr.embedding(3, 2)), "step", None)
    assert_close(fr.unroll(model(), params, tokens), first)


TABLE = fr.embedding(5, 2)


def looks_up(params, x, state):
    return TABLE.step(params, x + 1)[0], state


@pytest.mark.parametrize(
    ("layer", "options"),
    [
        (fr.stack(lambda x: x + 1, TABLE), {"checkpoint": 2}),
        (fr.stack(jax.nn.relu, lambda x: x + 1, fr.bidirectional(fr.stack(TABLE))), {}),
        (
            fr.stack(lambda x: x + 1.0, lambda x: x.astype(int), fr.drop_connect(TABLE, 0.1, weights="w")),
            {"key": jax.random.key(0)},
        ),
        (looks_up, {}),
    ],
    ids=["after a function", "nested", "from floats", "in a bare function"],
)
def test_a_token_out_of_range_is_named_wherever_it_is_looked_up(layer, options):
    tokens = np.array([[0, 1, 2], [3, 1, 41]])
    params = random_params(TABLE if layer is looks_up else layer, tokens)
    assert np.isfinite(fr.unroll(layer, params, tokens, lengths=[3, 2], **options)[0]).all()
    for call in (fr.unroll, lambda *arguments, **options: fr.bptt(*arguments, None, **options)):
        with pytest.raises(ValueError, match=r"from 0 to 4; received 42 at index \(1, 2\)"):
            call(layer, params, tokens, lengths=[3, 3], **options)
