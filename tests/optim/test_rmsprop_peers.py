"""Every dialect against the framework that it is named after."""

import itertools
import json

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import funcrnn as fr

RNG = np.random.default_rng(0)
START = RNG.normal(size=6).astype(np.float32)
# Columns of very different sizes, so that the place of epsilon shows.
GRADS = (RNG.normal(size=(200, 6)) * np.logspace(-5, 1, 6)).astype(np.float32)
MIXES = pytest.mark.parametrize(
    ("momentum", "centered", "decay"), list(itertools.product([0.0, 0.8], [False, True], [None, 0.6]))
)


def trajectory(config, start=START, grads=GRADS):
    def step(carry, grad):
        params, state = fr.rmsprop_step(config, carry[0], grad, carry[1])
        return (params, state), params

    return jax.lax.scan(step, (start, fr.rmsprop_init(config, start)), grads)[1]


def optax_trajectory(optimizer, start=START, grads=GRADS):
    def step(carry, grad):
        updates, state = optimizer.update(grad, carry[1], carry[0])
        params = optax.apply_updates(carry[0], updates)
        return (params, state), params

    return jax.lax.scan(step, (start, optimizer.init(start)), grads)[1]


def torch_trajectory(start=START, grads=GRADS, rates=None, **settings):
    torch = pytest.importorskip("torch")
    param = torch.nn.Parameter(torch.tensor(start))
    optimizer, path = torch.optim.RMSprop([param], lr=0.01, **settings), []
    for step, grad in enumerate(grads):
        optimizer.param_groups[0]["lr"] = 0.01 if rates is None else rates(step)
        param.grad = torch.tensor(grad)
        optimizer.step()
        path.append(param.detach().numpy().copy())
    return np.stack(path)


def same_path(ours, theirs):
    np.testing.assert_allclose(ours, theirs, rtol=1e-5, atol=1e-5, equal_nan=False)


def falling(step):
    return 0.02 / (1 + step / 20)


def given(**settings):
    return {name: value for name, value in settings.items() if value is not None}


@pytest.mark.parametrize(
    ("centered", "expected"),
    [
        (False, [[0.5527865, 1.5527864], [0.2874418, 1.2294267]]),
        (True, [[0.5411684, 1.5411685], [0.2677834, 1.2035918]]),
    ],
)
def test_published_values(centered, expected):
    config, x = fr.RMSPropConfig(0.1, decay=0.95, momentum=0.1, centered=centered), jnp.array([1.0, 2.0])
    state = fr.rmsprop_init(config, x)
    for want in expected:
        x, state = fr.rmsprop_step(config, x, 2 * x, state)
        # The centered values were made with epsilon subtracted, which moves them by 3e-7.
        np.testing.assert_allclose(x, want, atol=5e-7 if centered else 2e-7, rtol=0)


def test_tensorflow_js(shared_data):
    record = json.loads((shared_data / "tfjs_rmsprop.json").read_text())
    assert len(record["runs"]) == 8
    for run in record["runs"]:
        config = fr.RMSPropConfig.from_dict(run)
        assert config.to_tfjs() == {"className": run["className"], "config": run["config"]}
        path = trajectory(config, np.float32(record["start"]), np.float32(record["gradients"]))
        same_path(np.asarray(path)[[int(step) - 1 for step in run["after"]]], list(run["after"].values()))


@MIXES
@pytest.mark.parametrize("weight_decay", [0.0, 0.1])
def test_pytorch(momentum, centered, decay, weight_decay):
    shared = {"momentum": momentum, "centered": centered, "weight_decay": weight_decay}
    # Where weight decay outweighs the gradient, the parameter bounces about zero and rounding errors double.
    grads = GRADS / np.float32(np.logspace(-5, 1, 6)) if weight_decay else GRADS
    ours = trajectory(fr.RMSPropConfig(falling, decay=decay, dialect="torch", **shared), grads=grads)
    same_path(ours, torch_trajectory(grads=grads, rates=falling, **given(alpha=decay), **shared))


@MIXES
@pytest.mark.parametrize("weight_decay", [None, 0.1])
def test_keras(momentum, centered, decay, weight_decay):
    keras = pytest.importorskip("keras")
    shared = {"momentum": momentum, "centered": centered, "weight_decay": weight_decay}
    optimizer = keras.optimizers.RMSprop(0.01, **given(rho=decay), **shared)
    optimizer.build([keras.Variable(START)])

    def step(carry, grad):
        params, slots = optimizer.stateless_apply(carry[1], [grad], carry[0])
        return (params, slots), params[0]

    theirs = jax.lax.scan(step, ([START], [slot.value for slot in optimizer.variables]), GRADS)[1]
    same_path(trajectory(fr.RMSPropConfig(0.01, decay=decay, dialect="keras", **shared)), theirs)


@MIXES
@pytest.mark.parametrize(("nesterov", "inside"), [(False, True), (True, False)])
def test_optax(momentum, centered, decay, nesterov, inside):
    shared = {"momentum": momentum, "centered": centered, "nesterov": nesterov, **given(decay=decay)}
    ours = trajectory(fr.RMSPropConfig(falling, dialect="optax", epsilon_in_root=inside, **shared))
    same_path(ours, optax_trajectory(optax.rmsprop(falling, eps_in_sqrt=inside, **shared)))


def test_tensorflow_1_starts_the_mean_square_at_one():
    theirs = optax.rmsprop(0.01, eps=1e-10, initial_scale=1.0, momentum=0.5)
    same_path(trajectory(fr.RMSPropConfig(0.01, momentum=0.5, dialect="tf1")), optax_trajectory(theirs))


@pytest.mark.parametrize("centered", [False, True])
def test_complex_parameters(centered):
    start, grads = START + 1j * START[::-1], GRADS + 1j * GRADS[::-1]
    shared = {"momentum": 0.5, "centered": centered}
    ours = trajectory(fr.RMSPropConfig(0.01, dialect="optax", **shared), start, grads)
    same_path(ours, optax_trajectory(optax.rmsprop(0.01, **shared), start, grads))
    ours = trajectory(fr.RMSPropConfig(0.01, dialect="torch", **shared), start, grads)
    same_path(ours, torch_trajectory(start, grads, **shared))


@pytest.mark.parametrize("dialect", ["tfjs", "torch"])
@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_the_wrapper_is_the_pure_step_exactly(dialect, dtype):
    settings = {"momentum": 0.7, "centered": True, "weight_decay": 0.01, "nesterov": True, "dialect": dialect}
    data = START.astype(dtype), GRADS.astype(dtype)
    ours = jax.jit(trajectory)(fr.RMSPropConfig(falling, **settings), *data)
    np.testing.assert_array_equal(ours, optax_trajectory(fr.rmsprop(falling, **settings), *data))
