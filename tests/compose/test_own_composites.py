"""A composite written by a user, under every wrapper. Its oracle is the built-in stack of the same members."""

import dataclasses
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import funcrnn as fr
from tests.support import ORACLE, assert_close, normal, random_params, value_and_gradients

KEY, XS = jax.random.key(0), normal(0, 2, 5, 3)
WRAPPERS = {
    "zoneout": lambda layer: fr.zoneout(layer, 0.5),
    "drop_connect": lambda layer: fr.drop_connect(layer, 0.5),
    "recurrent_dropout": lambda layer: fr.recurrent_dropout(layer, 0.5),
    "learned_state": fr.learned_state,
}


@dataclasses.dataclass(frozen=True)
class Holder(fr.Layer):
    inner: fr.Layer

    def init(self, key, xs):
        return {"inner": self.inner.init(key, xs)}

    def initial_state(self, params, x):
        return {"inner": self.inner.initial_state(params["inner"], x)}


class Declared(Holder):
    def map_members(self, change):
        return dataclasses.replace(self, inner=change(self.inner))


class OverTime(Declared):
    def over_time(self, timeline: fr.Timeline, params, xs, state):
        ys, state = timeline.member("inner", self.inner, params["inner"], xs, state and state["inner"])
        return ys, {"inner": state}


class Undeclared(Holder, fr.Cell):
    def step(self, params, x, state, *, key=None):
        y, state = self.inner.step(params["inner"], x, state["inner"], key=key)
        return y, {"inner": state}


class Whole(Declared, Undeclared):
    pass


class Entered(Whole):
    wrap_members = True


class Inward(Undeclared):
    """Runs its member along the features, and so has no state."""

    def init(self, key, xs):
        return self.inner.init(key, xs[..., :1])

    def initial_state(self, params, x):
        return None

    def step(self, params, x, state, *, key=None):
        return fr.unroll(self.inner, params, x[..., None], key=key, backend="scan")[1], None


class EnteredInward(Declared, Inward):
    wrap_members = True


def outputs(layer, params, xs=XS, **options):
    return fr.unroll(layer, params, xs, backend="scan", **options)[0]


@pytest.mark.parametrize("name", WRAPPERS)
def test_a_layer_that_runs_its_member_over_time_is_wrapped_as_a_stack_is(name):
    own, built_in = (WRAPPERS[name](layer) for layer in (OverTime(fr.gru(3)), fr.stack(inner=fr.gru(3))))
    params = random_params(own, XS)
    assert_close(*jax.jit(lambda: [outputs(layer, params, key=KEY) for layer in (own, built_in)])())


@pytest.mark.long
@pytest.mark.parametrize("name", WRAPPERS)
@pytest.mark.parametrize("kind", [Undeclared, Entered, EnteredInward])
def test_every_wrapper_acts_on_a_cell_of_ones_own(kind, name):
    plain = kind(fr.elman(3))
    wrapped = WRAPPERS[name](plain)
    params = random_params(wrapped, XS)
    learned = [path for path in fr.find_params(params) if "initial_state" in path]
    off = fr.replace_params(params, dict.fromkeys(learned, np.zeros(3)))
    assert not np.allclose(*jax.jit(lambda: (outputs(wrapped, params, key=KEY), outputs(wrapped, off)))(), atol=1e-3)


def test_wrappers_go_around_a_cell_unless_it_asks_for_them_inside():
    gru = fr.gru(3)
    assert fr.zoneout(Whole(gru), 0.5).layer == Whole(gru)
    assert fr.zoneout(Entered(gru), 0.5) == Entered(fr.zoneout(gru, 0.5))
    assert fr.zoneout(fr.reverse(fr.residual(OverTime(gru))), 0.5).layer.layer == OverTime(fr.zoneout(gru, 0.5))


def test_a_members_mask_for_the_sequence_holds_at_every_step():
    model = Whole(fr.dropout(0.5, variational=True))
    ys = fr.unroll(model, {"inner": {}}, jnp.ones((4, 6, 8)), key=KEY, checkpoint=4)[0]
    assert np.unique(ys).tolist() == [0, 2] and (ys == ys[:, :1]).all()


@pytest.mark.parametrize(("name", "handwritten"), [("zoneout", True), ("recurrent_dropout", False)])
def test_wrapped_members_have_one_gradient_on_the_fused_loop_and_on_the_scan(name, handwritten):
    passes = []

    class Counted(fr.elman):
        def backward(self, *arguments):
            passes.append(self)
            return super().backward(*arguments)

    model = fr.with_states(fr.residual(WRAPPERS[name](Entered(fr.stack(Counted(3))))))
    arguments, options = (model, random_params(model, XS), XS), {"key": KEY, "resets": np.eye(2, 5, 2, bool)}
    expected = value_and_gradients(*arguments, **options, **ORACLE)
    assert not passes
    assert_close(value_and_gradients(*arguments, **options, backend="fused"), expected)
    assert bool(passes) == handwritten


def trace(model):
    jax.eval_shape(lambda: outputs(model, model.init(KEY, XS), key=KEY))


@pytest.mark.parametrize("name", ["zoneout", "learned_state"])
@pytest.mark.parametrize("layer", [Inward(fr.gru(3)), fr.stack(Inward(fr.gru(3)), fr.gru(3)), fr.tanh()], ids=repr)
def test_a_wrapper_that_finds_no_state_says_so(layer, name):
    with pytest.warns(UserWarning, match=f"{name} does nothing.*map_members"):
        trace(WRAPPERS[name](layer))


def test_a_stateless_member_of_ones_own_beside_a_recurrent_one_gets_no_warning():
    class Double(fr.Cell):
        def step(self, params, x, state):
            return 2 * x, None

    with warnings.catch_warnings(action="error"):
        trace(fr.learned_state(fr.zoneout(fr.stack(Double(), fr.gru(3)), 0.5)))
    with pytest.warns(UserWarning, match="zoneout does nothing"):
        trace(fr.zoneout(fr.stack(Double(), Double()), 0.5))


def test_recurrent_dropout_says_when_it_misses_a_hidden_cell():
    with pytest.warns(UserWarning, match=r"recurrent_dropout finds fewer.*min_gru\(3\)"):
        trace(fr.recurrent_dropout(Undeclared(fr.stack(fr.gru(3), fr.min_gru(3))), 0.5))


def test_a_cell_that_keeps_the_key_from_its_wrapped_members_is_told():
    class Keyless(Entered):
        def step(self, params, x, state):
            return super().step(params, x, state)

    with pytest.warns(UserWarning, match="keyless does not pass its `key` on, so zoneout"):
        trace(fr.zoneout(Keyless(fr.gru(3)), 0.5))


@pytest.mark.parametrize("kind", [Undeclared, Whole])
def test_a_cell_that_holds_dropout_and_takes_no_key_is_told(kind):
    class Keyless(kind):
        def step(self, params, x, state):
            return super().step(params, x, state)

    with pytest.warns(UserWarning, match="keyless holds dropout of 0.5, but its step takes no `key`"):
        trace(fr.with_states(Keyless(fr.stack(fr.gru(3), fr.dropout(0.5)))))
    trace(Keyless(fr.gru(3)))


def test_a_layer_with_no_step_and_no_declared_members_is_refused():
    with pytest.raises(TypeError, match=r"zoneout needs a layer that runs one step.*map_members"):
        fr.zoneout(Holder(fr.gru(3)), 0.5)
