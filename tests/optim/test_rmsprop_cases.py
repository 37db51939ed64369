"""Where other implementations fail, and what a wrong call is told."""

import dataclasses
import json
import pickle

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import funcrnn as fr
from tests.optim.test_rmsprop_peers import GRADS, START, trajectory

DIALECTS = pytest.mark.parametrize("dialect", ["tfjs", "tf1", "keras", "optax", "torch"])


def path_from_zero(grads, rate=1.0, dtype=np.float32, **settings):
    return np.asarray(trajectory(fr.RMSPropConfig(rate, **settings), np.zeros((), dtype), np.asarray(grads, dtype)))


@DIALECTS
@pytest.mark.parametrize("settings", [{"centered": True}, {"dtype": np.float16}, {"epsilon": 0.0}])
def test_a_zero_gradient_moves_nothing(dialect, settings):
    assert path_from_zero([0, 0], dialect=dialect, **settings).tolist() == [0, 0]


@DIALECTS
@pytest.mark.parametrize("epsilon", [None, 0.0])
def test_a_constant_gradient_stays_finite_when_centered(dialect, epsilon):
    assert np.isfinite(path_from_zero([10] * 1000, decay=0.5, centered=True, epsilon=epsilon, dialect=dialect)).all()


@pytest.mark.parametrize("spike", [1e20, 3e38, np.inf])
@pytest.mark.parametrize("centered", [False, True])
def test_learning_goes_on_after_a_huge_gradient(spike, centered):
    path = path_from_zero([spike] + [1, -1] * 600, centered=centered)
    assert path[0] == pytest.approx(-(0.09**-0.5 if centered else 0.1**-0.5), rel=1e-5)
    assert path[-1] - path[-2] == pytest.approx(1, rel=0.01)


def test_nan_is_not_hidden():
    assert np.isnan(path_from_zero([np.nan], centered=True, dialect="torch")).all()


@pytest.mark.parametrize(("dialect", "step"), [("tfjs", 0.3147), ("torch", 3.152)])
def test_the_place_of_epsilon(dialect, step):
    assert -path_from_zero([1e-4], decay=0.9, epsilon=1e-7, dialect=dialect)[0] == pytest.approx(step, rel=2e-4)


@pytest.mark.parametrize(("dialect", "step"), [("tfjs", 0.5), ("torch", 0)])
def test_the_place_of_the_rate(dialect, step):
    path = path_from_zero([1, 1], lambda count: 1 - count, decay=0, epsilon=0, momentum=0.5, dialect=dialect)
    assert path.tolist() == [-1, -1 - step]


def test_only_needed_slots_exist_and_hold_32_bits():
    params = {"w": jnp.ones(3, jnp.float16), "n": jnp.arange(2)}
    for settings, slots in [({}, 1), ({"momentum": 0.9}, 2), ({"momentum": 0.9, "centered": True}, 3)]:
        state = fr.rmsprop_init(fr.RMSPropConfig(0.1, **settings), params)
        assert [leaf.dtype for leaf in jax.tree.leaves(state)] == [jnp.int32] + [jnp.float32] * slots


def test_a_none_gradient_skips_parameters_and_slots():
    config = fr.RMSPropConfig(0.1, momentum=0.9, centered=True, weight_decay=0.1)
    params = {"a": jnp.ones(2), "b": {"w": jnp.ones(2), "u": jnp.ones(1)}, "n": jnp.arange(2)}
    step = jax.jit(fr.rmsprop_step)
    grads = jax.grad(lambda p: p["a"].sum() + p["b"]["w"].sum(), allow_int=True)(params)
    params, state = step(config, params, grads, fr.rmsprop_init(config, params))
    after, next_state = step(config, params, {"a": jnp.ones(2), "b": None, "n": None}, state)
    for old, new in zip((params, *state[1:]), (after, *next_state[1:]), strict=True):
        chex.assert_trees_all_equal(old["b"], new["b"])
        assert (old["a"] != new["a"]).all()


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16, jnp.complex64])
def test_the_returned_state_compiles_nothing_new(dtype, float64):
    config, params = fr.RMSPropConfig(0.1, momentum=0.5, centered=True, weight_decay=0.1), jnp.ones(2, dtype)
    chex.clear_trace_counter()
    step = jax.jit(chex.assert_max_traces(fr.rmsprop_step, n=1), donate_argnums=3)
    state = fr.rmsprop_init(config, params)
    for _ in range(3):
        params, state = step(config, params, jnp.ones(2, dtype), state)
    assert params.dtype == dtype


def test_a_sweep_is_a_vmap():
    configs = [fr.RMSPropConfig(0.01, decay=0.5), fr.RMSPropConfig(0.03, momentum=0.5, weight_decay=0.1)]
    swept = jax.vmap(trajectory)(jax.tree.map(lambda *values: jnp.array(values), *configs))
    np.testing.assert_allclose(swept, [trajectory(config) for config in configs], atol=1e-5)


@pytest.mark.parametrize("dialect", ["tfjs", "torch"])
def test_settings_have_derivatives_even_where_a_gradient_is_zero(dialect, float64):
    grads = np.float64(GRADS[:5, 3:]) * [0, 1, 1]
    config = fr.RMSPropConfig(0.01, decay=0.8, momentum=0.5, epsilon=1e-3, centered=True, dialect=dialect)
    end = jax.jit(lambda config: trajectory(config, np.float64(START[3:]) * [0, 1, 1], grads)[-1].sum())
    numbers, structure = jax.tree.flatten(config)
    for nudge, slope in zip(1e-7 * np.eye(5), jax.tree.leaves(jax.grad(end)(config)), strict=True):
        ahead, behind = (end(structure.unflatten(numbers + sign * nudge)) for sign in (1, -1))
        np.testing.assert_allclose(slope, (ahead - behind) / 2e-7, rtol=1e-5)


def test_json_in_both_forms():
    config = fr.RMSPropConfig(np.float32(0.5), momentum=0.25, nesterov=True, weight_decay=0.1, dialect="torch")
    assert fr.RMSPropConfig.from_dict(json.loads(json.dumps(config.to_dict()))) == config
    theirs = {"learningRate": 0.1, "decay": 0.5, "momentum": 0.1, "epsilon": None, "centered": True}
    config = fr.RMSPropConfig(0.1, decay=0.5, momentum=0.1, centered=True)
    assert fr.RMSPropConfig.from_dict(theirs) == config
    for name in ("RMSProp", "RMSPropOptimizer"):
        assert config.to_tfjs(name) == {"className": name, "config": {**theirs, "epsilon": 1e-7}}
        assert fr.RMSPropConfig.from_dict(config.to_tfjs(name)) == config


def step_with(grads, config=None):
    params = {"a": jnp.ones(2), "b": {"w": jnp.ones(3)}}
    plain = fr.RMSPropConfig(0.1)
    return fr.rmsprop_step(config or plain, params, grads, fr.rmsprop_init(plain, params))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: fr.rmsprop(-0.1), "learning_rate must be finite and not negative; got -0.1"),
        (lambda: fr.rmsprop(float("nan")), "learning_rate"),
        (lambda: fr.rmsprop("0.1"), "learning_rate must be a number"),
        (lambda: fr.rmsprop(0.1, decay=1.0), r"decay must be in \[0, 1\); got 1.0"),
        (lambda: fr.rmsprop(0.1, decay=jnp.array([0.5, -0.5])), "decay must be in"),
        (lambda: fr.rmsprop(0.1, epsilon=-1e-8), "epsilon"),
        (lambda: fr.rmsprop(0.1, momentum=-0.5), "momentum"),
        (lambda: fr.rmsprop(0.1, centered="no"), "True or False"),
        (lambda: fr.rmsprop(0.1, dialect="pytorch"), "'torch'; got 'pytorch'"),
        (lambda: fr.rmsprop_init({"w": 1.0}, fr.RMSPropConfig(0.1)), "first argument"),
        (lambda: step_with({"a": jnp.ones(2)}), r"no gradient for params\['b'\]\['w'\]"),
        (lambda: step_with({"a": None, "b": None, "c": 1.0}), r"grads\['c'\] matches no parameter"),
        (lambda: step_with({"a": None, "b": jnp.ones(3)}), r"no gradient for params\['b'\]\['w'\]"),
        (lambda: step_with({"a": jnp.ones(1), "b": None}), r"params\['a'\] is \(2,\); got \(1,\)"),
        (lambda: step_with(None, fr.RMSPropConfig(0.1, momentum=0.9)), "no slot"),
        (lambda: step_with(None, fr.RMSPropConfig(0.1, centered=True)), "centered=True"),
        (lambda: fr.RMSPropConfig(lambda count: 0.1).to_dict(), "schedule"),
        (lambda: fr.RMSPropConfig(0.1, dialect="torch").to_tfjs(), "cannot express dialect='torch'"),
        (lambda: fr.RMSPropConfig.from_dict({"learning_rate": 0.1, "rho": 0.9}), "no setting 'rho'"),
        (lambda: fr.RMSPropConfig.from_dict({"className": "Adam", "config": {}}), "got 'Adam'"),
        (lambda: fr.RMSPropConfig.from_dict({"decay": 0.9}), "need a 'learning_rate'"),
    ],
)
def test_errors(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()


def test_replace_lets_the_new_dialect_fill_in_only_what_was_never_set():
    def replaced(config, **changes):
        return dataclasses.replace(pickle.loads(pickle.dumps(config)), **changes)

    plain = fr.RMSPropConfig(0.1)
    assert replaced(replaced(plain, momentum=0.5), dialect="tf1") == fr.RMSPropConfig(0.1, momentum=0.5, dialect="tf1")
    assert replaced(fr.RMSPropConfig(0.1, epsilon=1e-7), dialect="tf1").epsilon == 1e-7
    assert replaced(plain, dialect="tf1", epsilon=1e-7).epsilon == 1e-7
    assert replaced(replaced(plain, epsilon=0.5), dialect="tf1").epsilon == 0.5
    assert replaced(plain, dialect="torch", epsilon_in_root=None) == fr.RMSPropConfig(0.1, dialect="torch")
    with pytest.warns(UserWarning, match="epsilon_in_root becomes False"):
        torch = replaced(plain, dialect="torch")
    assert torch == fr.RMSPropConfig(0.1, dialect="torch") and replaced(torch, epsilon_in_root=True).epsilon_in_root
    assert dataclasses.asdict(torch) == torch.to_dict()
    assert jax.tree.structure(plain) == jax.tree.structure(fr.RMSPropConfig(0.1, decay=0.5))
