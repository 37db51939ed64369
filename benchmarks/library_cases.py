"""Work that people do with other JAX libraries, where every loop is the library's own.

Each function imports its library and returns a `Work`. The data are random, with fixed seeds, in float32.
"""

from __future__ import annotations

import functools
import itertools
import pathlib
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np


class Work(NamedTuple):
    """`run(*arguments)`. With `has_gradient` it gives a loss, which is also differentiated in the first argument.

    `chaos` is set where rounding grows: to "steps" for a simulation, to "draws" for a sampler, and to "adapted draws"
    for one whose first draw follows a warm-up. Time is then the first axis of the result.
    """

    run: Callable[..., Any]
    arguments: tuple[Any, ...]
    has_gradient: bool = False
    chaos: str | None = None


def normal(seed: int, *shape: int) -> jax.Array:
    return jnp.asarray(np.random.default_rng(seed).standard_normal(shape, np.float32))


def dense_layers(*widths: int) -> list[dict[str, jax.Array]]:
    sizes = enumerate(itertools.pairwise(widths))
    return [{"w": normal(i, rows, columns) / rows**0.5, "b": jnp.zeros(columns)} for i, (rows, columns) in sizes]


def perceptron(layers: list[dict[str, jax.Array]], x: jax.Array) -> jax.Array:
    for i, layer in enumerate(layers):
        x = (jnp.tanh(x) if i else x) @ layer["w"] + layer["b"]
    return x


def labelled_points(count: int, features: int) -> tuple[jax.Array, jax.Array]:
    points = normal(0, count, features)
    return points, jnp.float32(points @ normal(1, features) / 2 > normal(2, count))


def logistic_loss(weights: jax.Array, points: jax.Array, labels: jax.Array) -> jax.Array:
    scores = points @ weights
    return (jax.nn.softplus(scores) - labels * scores).sum() + weights @ weights / 2


def _moving_target(noises: jax.Array) -> Any:
    from dynamax.linear_gaussian_ssm.inference import make_lgssm_params

    motion = jnp.kron(jnp.array([[1, 0.1], [0, 1]]), jnp.eye(2))
    return make_lgssm_params(
        jnp.zeros(4), jnp.eye(4), motion, noises[0] * jnp.eye(4), jnp.eye(2, 4), noises[1] * jnp.eye(2)
    )


def kalman_filter() -> Work:
    from dynamax.linear_gaussian_ssm import lgssm_filter

    def likelihood(noises: jax.Array, track: jax.Array) -> jax.Array:
        return lgssm_filter(_moving_target(noises), track).marginal_loglik

    return Work(likelihood, (jnp.array([0.1, 1]), normal(0, 1000, 2).cumsum(0)), has_gradient=True)


def kalman_smoother() -> Work:
    from dynamax.linear_gaussian_ssm import lgssm_smoother

    def means(noises: jax.Array, track: jax.Array) -> jax.Array:
        return lgssm_smoother(_moving_target(noises), track).smoothed_means

    return Work(jax.vmap(means, (None, 0)), (jnp.array([0.1, 1]), normal(0, 16, 200, 2).cumsum(1)))


def hidden_markov() -> Work:
    from dynamax.hidden_markov_model import hmm_filter

    def likelihood(params: tuple[jax.Array, jax.Array], points: jax.Array) -> jax.Array:
        centres, scores = params
        distances = jnp.square(points[:, None] - centres).sum(-1)
        return hmm_filter(jnp.ones(10) / 10, jax.nn.softmax(scores), -distances / 2).marginal_loglik

    return Work(likelihood, ((normal(1, 10, 2), normal(2, 10, 10)), normal(0, 5000, 2)), has_gradient=True)


def hamiltonian_sampler() -> Work:
    import blackjax

    def draws(key: jax.Array, *data: jax.Array) -> jax.Array:
        sampler = blackjax.hmc(lambda weights: -logistic_loss(weights, *data), 0.03, jnp.ones(5), 20)
        run = functools.partial(blackjax.util.run_inference_algorithm, transform=lambda state, _: state.position)
        return run(key, sampler, 500, initial_position=jnp.zeros(5))[1]

    return Work(draws, (jax.random.key(0), *labelled_points(200, 5)), chaos="draws")


def _chain(kernel: Any, warmup: int, site: str) -> Callable[..., jax.Array]:
    from numpyro.infer import MCMC

    def draws(key: jax.Array, *data: jax.Array) -> jax.Array:
        chain = MCMC(kernel(), num_warmup=warmup, num_samples=1000, progress_bar=False)
        chain.run(key, *data)
        return chain.get_samples()[site]

    return draws


def no_u_turn_sampler() -> Work:
    from numpyro import distributions, infer, sample

    def groups(effects: jax.Array, errors: jax.Array) -> None:
        mean, spread = sample("mean", distributions.Normal(0, 5)), sample("spread", distributions.HalfCauchy(5))
        shifts = sample("shifts", distributions.Normal(jnp.zeros(8)))
        sample("effects", distributions.Normal(mean + spread * shifts, errors), obs=effects)

    data = 8 + 10 * normal(0, 8), 12 + 3 * normal(1, 8)
    return Work(_chain(lambda: infer.NUTS(groups), 500, "mean"), (jax.random.key(0), *data), chaos="adapted draws")


def wide_sampler() -> Work:
    from numpyro import distributions, infer, sample

    def levels(readings: jax.Array) -> None:
        sample("readings", distributions.Normal(sample("levels", distributions.Normal(0 * readings))), obs=readings)

    fixed = {"trajectory_length": None, "adapt_step_size": False, "adapt_mass_matrix": False}
    kernel = functools.partial(infer.HMC, levels, step_size=0.2, num_steps=5, **fixed)
    return Work(_chain(kernel, 0, "levels"), (jax.random.key(0), normal(0, 100)), chaos="draws")


def smoothing_density() -> Work:
    from numpyro import distributions, sample
    from numpyro.contrib.control_flow import scan
    from numpyro.infer.util import log_density

    def holt(series: jax.Array) -> None:
        rates, noise = (
            sample("rates", distributions.Beta(2, jnp.full(2, 2))),
            sample("noise", distributions.HalfNormal()),
        )

        def step(state: Any, value: jax.Array) -> Any:
            expected = sum(state)
            error = sample("value", distributions.Normal(expected, noise), obs=value) - expected
            return (expected + rates[0] * error, state[1] + rates.prod() * error), None

        scan(step, (series[0], 0.0), series)

    values = {"rates": jnp.array([0.5, 0.1]), "noise": jnp.float32(1)}
    return Work(lambda v, s: log_density(holt, (s,), {}, v)[0], (values, normal(0, 500).cumsum()), has_gradient=True)


RATES, TIMES = np.float32([1.5, 1, 1, 3]), np.linspace(0, 30, 200, dtype=np.float32)


def lotka_volterra(_: Any, animals: jax.Array, rates: jax.Array) -> jax.Array:
    prey, hunters = animals
    return jnp.stack([prey * (rates[0] - rates[1] * hunters), hunters * (rates[2] * prey - rates[3])])


def adaptive_solver() -> Work:
    import diffrax

    def loss(rates: jax.Array) -> jax.Array:
        options = {"saveat": diffrax.SaveAt(ts=TIMES), "stepsize_controller": diffrax.PIDController(1e-5, 1e-5)}
        term = diffrax.ODETerm(lotka_volterra)
        return jnp.mean(diffrax.diffeqsolve(term, diffrax.Tsit5(), 0, 30, 0.1, jnp.ones(2), rates, **options).ys ** 2)

    return Work(loss, (RATES,), has_gradient=True)


def odeint() -> Work:
    from jax.experimental import ode

    def loss(rates: jax.Array) -> jax.Array:
        path = ode.odeint(lambda y, t, r: lotka_volterra(t, y, r), jnp.ones(2), TIMES, rates, rtol=1e-5, atol=1e-5)
        return jnp.mean(path**2)

    return Work(loss, (RATES,), has_gradient=True)


_CART_AND_POLE = """
<mujoco>
  <option timestep="0.01"><flag contact="disable"/></option>
  <worldbody><body>
    <joint name="track" type="slide" axis="1 0 0" damping="0.05"/><geom type="box" size="0.3 0.1 0.1"/>
    <body><joint axis="0 1 0"/><geom type="capsule" size="0.03" fromto="0 0 0 0 0 0.8"/></body>
  </body></worldbody>
  <actuator><motor joint="track" gear="20"/></actuator>
</mujoco>"""


def _simulation(description: Any, copies: int, steps: int) -> Work:
    from mujoco import mjx

    model = mjx.put_model(description)
    first = mjx.make_data(model)

    def step(data: Any, control: jax.Array) -> Any:
        data = mjx.step(model, data.replace(ctrl=control))
        return data, data.qpos

    positions = jax.vmap(lambda controls: jax.lax.scan(step, first, controls)[1], out_axes=1)
    return Work(positions, (normal(0, copies, steps, description.nu) / 4,), chaos="steps")


def cart_and_pole() -> Work:
    import mujoco

    return _simulation(mujoco.MjModel.from_xml_string(_CART_AND_POLE), 32, 100)


def humanoid() -> Work:
    import mujoco
    from mujoco import mjx

    path = pathlib.Path(mjx.__file__).parent / "test_data/humanoid/humanoid.xml"
    return _simulation(mujoco.MjModel.from_xml_path(str(path)), 8, 50)


def _play(policy: Any, world: Any, key: jax.Array, steps: int) -> Any:
    """CartPole in each of the `world`'s copies: the last world, and each step's observation, action, reward and end."""
    import gymnax

    game, rules = gymnax.make("CartPole-v1")

    def step(world: Any, key: jax.Array) -> Any:
        observation, state = world
        keys = jax.random.split(key, 1 + len(observation))
        action = jax.random.categorical(keys[0], perceptron(policy, observation))
        *world, reward, lost, timed_out, _ = jax.vmap(game.step, (0, 0, 0, None))(keys[1:], state, action, rules)
        return tuple(world), (observation, action, reward, lost | timed_out)

    return jax.lax.scan(step, world, jax.random.split(key, steps))


def _new_games(copies: int) -> Any:
    import gymnax

    game, rules = gymnax.make("CartPole-v1")
    return jax.vmap(game.reset, (0, None))(jax.random.split(jax.random.key(1), copies), rules)


def rollouts() -> Work:
    arguments = dense_layers(4, 64, 64, 2), _new_games(64), jax.random.key(0)
    return Work(lambda *arguments: _play(*arguments, steps=500)[1][0], arguments, chaos="steps")


def policy_optimisation() -> Work:
    """Five rounds of PPO: 128 steps in 4 games, and then 16 updates on 128 of those steps each."""
    import optax
    import rlax

    optimiser = optax.chain(optax.clip_by_global_norm(0.5), optax.adam(2.5e-4))

    def log_chance(policy: Any, observations: jax.Array, actions: jax.Array) -> jax.Array:
        return -optax.softmax_cross_entropy_with_integer_labels(perceptron(policy, observations), actions)

    def loss(networks: Any, observations: Any, actions: Any, before: Any, advantages: Any, returns: Any) -> Any:
        ratios = jnp.exp(log_chance(networks[0], observations, actions) - before)
        errors = perceptron(networks[1], observations)[:, 0] - returns
        return rlax.clipped_surrogate_pg_loss(ratios, jax.nn.standardize(advantages), 0.2) + jnp.mean(errors**2) / 4

    def update(learner: Any, batch: Any) -> Any:
        value, gradients = jax.value_and_grad(loss)(learner[0], *batch)
        changes, moments = optimiser.update(gradients, learner[1])
        return (optax.apply_updates(learner[0], changes), moments), value

    def one_round(carry: Any, key: jax.Array) -> Any:
        learner, world = carry
        (policy, critic), keys = learner[0], jax.random.split(key, 5)
        world, (observations, actions, rewards, ends) = _play(policy, world, keys[0], 128)
        values = perceptron(critic, jnp.concatenate([observations, world[0][None]]))[..., 0]
        advantages_of = jax.vmap(rlax.truncated_generalized_advantage_estimation, (1, 1, None, 1), 1)
        advantages = advantages_of(rewards, 0.99 * ~ends, 0.95, values)
        steps = observations, actions, log_chance(policy, observations, actions), advantages, advantages + values[:-1]
        order = jax.vmap(lambda key: jax.random.permutation(key, 512))(keys[1:]).reshape(16, 128)
        learner, losses = jax.lax.scan(update, learner, [jax.lax.collapse(part, 0, 2)[order] for part in steps])
        return (learner, world), losses

    def train(networks: Any, world: Any, key: jax.Array) -> jax.Array:
        return jax.lax.scan(one_round, ((networks, optimiser.init(networks)), world), jax.random.split(key, 5))[1]

    networks = dense_layers(4, 64, 64, 2), dense_layers(4, 64, 64, 1)
    return Work(train, (networks, _new_games(4), jax.random.key(0)), chaos="steps")


def v_trace() -> Work:
    import rlax

    def errors(values: jax.Array, rewards: jax.Array, ratios: jax.Array) -> Any:
        return rlax.vtrace_td_error_and_advantage(values[:-1], values[1:], rewards, 0.99 + 0 * rewards, ratios)

    return Work(jax.vmap(errors, 1, 1), (normal(0, 101, 256), normal(1, 100, 256), jnp.exp(normal(2, 100, 256) / 3)))


def ctc_loss() -> Work:
    import optax

    def loss(logits: jax.Array, labels: jax.Array) -> jax.Array:
        return optax.ctc_loss(logits, jnp.zeros((16, 200)), labels, jnp.zeros((16, 40))).mean()

    labels = np.random.default_rng(0).integers(1, 32, (16, 40), np.int32)
    return Work(loss, (normal(0, 16, 200, 32), labels), has_gradient=True)


def adam(widths: tuple[int, ...], batch: int, steps: int) -> Work:
    import optax

    optimiser = optax.adam(1e-3)

    def loss(layers: Any, points: jax.Array) -> jax.Array:
        labels = points[:, : widths[-1]].argmax(1)
        return optax.softmax_cross_entropy_with_integer_labels(perceptron(layers, points), labels).mean()

    def update(learner: Any, points: jax.Array) -> Any:
        value, gradients = jax.value_and_grad(loss)(learner[0], points)
        changes, moments = optimiser.update(gradients, learner[1])
        return (optax.apply_updates(learner[0], changes), moments), value

    def train(layers: Any, batches: jax.Array) -> jax.Array:
        return jax.lax.scan(update, (layers, optimiser.init(layers)), batches)[1]

    return Work(train, (dense_layers(*widths), normal(9, steps, batch, widths[0])))


def lbfgs() -> Work:
    import optax

    def minimum(*data: jax.Array) -> jax.Array:
        optimiser, loss = optax.lbfgs(), lambda weights: logistic_loss(weights, *data)

        def update(learner: Any) -> Any:
            weights, state, _ = learner
            value, gradient = optax.value_and_grad_from_state(loss)(weights, state=state)
            change, state = optimiser.update(gradient, state, weights, value=value, grad=gradient, value_fn=loss)
            return weights + change, state, jnp.linalg.norm(gradient)

        first = jnp.zeros(10), optimiser.init(jnp.zeros(10)), jnp.float32(np.inf)
        return jax.lax.while_loop(lambda a: (a[2] > 1e-2) & (a[1][0].count < 100), update, first)[0]

    return Work(minimum, labelled_points(500, 10))


def curve_fit() -> Work:
    import optimistix

    times = np.linspace(0, 5, 200, dtype=np.float32)

    def ringing(params: Any) -> jax.Array:
        return params[0] * jnp.exp(-params[1] * times) * jnp.cos(params[2] * times)

    def fit(guess: jax.Array, readings: jax.Array) -> jax.Array:
        solver = optimistix.LevenbergMarquardt(1e-5, 1e-5)
        return optimistix.least_squares(lambda params, _: ringing(params) - readings, solver, guess).value

    return Work(fit, (jnp.array([1.0, 1, 2]), ringing((2, 0.5, 3)) + normal(0, 200) / 20))


def _network(apply: Callable[[Any, jax.Array], jax.Array], shapes: Any, xs: jax.Array) -> Work:
    params = jax.tree.map(lambda leaf: normal(leaf.size, *leaf.shape) / 10, shapes)
    return Work(lambda params, xs: jnp.mean(apply(params, xs) ** 2), (params, xs), has_gradient=True)


def linen_lstm() -> Work:
    from flax import linen

    model, xs = linen.RNN(linen.OptimizedLSTMCell(128)), normal(0, 32, 100, 32)
    return _network(model.apply, jax.eval_shape(model.init, jax.random.key(0), xs), xs)


def nnx_gru() -> Work:
    from flax import nnx

    structure, params, rest = nnx.split(nnx.RNN(nnx.GRUCell(32, 128, rngs=nnx.Rngs(0)), rngs=False), nnx.Param, ...)

    def apply(params: Any, xs: jax.Array) -> jax.Array:
        return nnx.merge(structure, params, rest, copy=True)(xs, initial_carry=jnp.zeros((len(xs), 128)))

    return _network(apply, params, normal(0, 32, 100, 32))


def stacked_blocks() -> Work:
    """A transformer whose six layers are the steps of a scan."""
    from flax import linen

    class Layer(linen.Module):
        @linen.compact
        def __call__(self, xs: jax.Array, _: None) -> tuple[jax.Array, None]:
            xs = xs + linen.MultiHeadDotProductAttention(num_heads=4)(linen.LayerNorm()(xs))
            hidden = linen.gelu(linen.Dense(256)(linen.LayerNorm()(xs)))
            return xs + linen.Dense(64)(hidden), None

    model, xs = linen.scan(Layer, {"params": 0}, split_rngs={"params": True}, length=6)(), normal(0, 8, 64, 64)
    shapes = jax.eval_shape(model.init, jax.random.key(0), xs, None)
    return _network(lambda params, xs: model.apply(params, xs, None)[0], shapes, xs)


def equinox_gru() -> Work:
    import equinox

    def last_state(cell: Any, xs: jax.Array) -> jax.Array:
        return jax.lax.scan(lambda state, x: (cell(x, state), None), jnp.zeros(128), xs)[0]

    cell = equinox.nn.GRUCell(32, 128, key=jax.random.key(0))
    return _network(jax.vmap(last_state, (None, 0)), cell, normal(0, 32, 100, 32))


WORK: dict[str, Callable[[], Work]] = {
    "dynamax: Kalman filter": kalman_filter,
    "dynamax: 16 smoothers": kalman_smoother,
    "dynamax: hidden Markov": hidden_markov,
    "BlackJAX: HMC": hamiltonian_sampler,
    "NumPyro: NUTS": no_u_turn_sampler,
    "NumPyro: HMC, 100 parameters": wide_sampler,
    "NumPyro: scan": smoothing_density,
    "Diffrax: Tsit5": adaptive_solver,
    "JAX: odeint": odeint,
    "MJX: 32 carts": cart_and_pole,
    "MJX: 8 humanoids": humanoid,
    "gymnax: 64 rollouts": rollouts,
    "gymnax: PPO": policy_optimisation,
    "rlax: V-trace": v_trace,
    "optax: CTC": ctc_loss,
    "optax: Adam, 1,400 weights": functools.partial(adam, (8, 32, 32, 3), 32, 500),
    "optax: Adam, 100,000 weights": functools.partial(adam, (784, 128, 10), 64, 50),
    "optax: L-BFGS": lbfgs,
    "Optimistix: Levenberg-Marquardt": curve_fit,
    "Flax: LSTM": linen_lstm,
    "Flax: NNX GRU": nnx_gru,
    "Flax: scanned layers": stacked_blocks,
    "Equinox: GRU": equinox_gru,
}
