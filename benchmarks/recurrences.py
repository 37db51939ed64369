"""Recurrences from outside deep learning and from its edges, each written as it would be for `jax.lax.scan`.

A step is `(params, carry, x) -> (carry, y)`. `scan.py` times them.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, nn


class Recurrence(NamedTuple):
    """With `is_ensemble`, the whole scan is mapped over the first axis of `params`."""

    step: Callable[[Any, Any, Any], tuple[Any, Any]]
    params: Any
    init: Any
    xs: Any
    is_ensemble: bool = False
    has_gradient: bool = True


def noise(*shape: int) -> Array:
    return jnp.asarray(np.random.default_rng([7, *shape]).standard_normal(shape))


def matrices(**shapes: tuple[int, ...]) -> dict[str, Array]:
    rng = np.random.default_rng(7)
    return {name: jnp.asarray(rng.standard_normal(shape) / np.sqrt(shape[-2:][0])) for name, shape in shapes.items()}


def gumbel(*shape: int) -> Array:
    return jnp.asarray(np.random.default_rng(shape).gumbel(size=shape))


def gru_step(params: Any, h: Array, x: Array) -> Array:
    size = h.shape[-1]
    from_x, from_h = x @ params["input"], h @ params["hidden"]
    reset, update = jnp.split(nn.sigmoid(from_x[..., : 2 * size] + from_h[..., : 2 * size]), 2, axis=-1)
    candidate = jnp.tanh(from_x[..., 2 * size :] + reset * from_h[..., 2 * size :])
    return candidate + update * (h - candidate)


def volatility() -> Recurrence:
    def step(params: Any, variance: Array, change: Array) -> Any:
        omega, alpha, beta = params
        return omega + alpha * change * change + beta * variance, jnp.log(variance) + change * change / variance

    return Recurrence(step, jnp.array([0.05, 0.1, 0.85]), jnp.ones(()), noise(5000))


def hidden_markov() -> Recurrence:
    def step(params: Any, log_belief: Array, seen: Array) -> Any:
        moved = nn.logsumexp(nn.log_softmax(params["transition"]).T + log_belief, axis=1)
        joint = moved - jnp.square(seen - params["centres"]) / 2
        evidence = nn.logsumexp(joint)
        return joint - evidence, evidence

    return Recurrence(step, matrices(transition=(3, 3), centres=(3,)), jnp.zeros(3), noise(3000))


def runoff() -> Recurrence:
    def step(params: Any, stores: Any, weather: Array) -> Any:
        (melt_rate, capacity, shape, drain), (snow, soil, ground) = params, stores
        rain, temperature = abs(weather[0]), 4 * weather[1]
        snowfall = jnp.where(temperature < 0, rain, 0)
        melt = jnp.minimum(snow + snowfall, melt_rate * nn.relu(temperature))
        inflow = rain - snowfall + melt
        recharge = inflow * jnp.power(jnp.clip(soil / capacity, 1e-3, 1), shape)
        outflow = drain * (ground + recharge)
        return (snow + snowfall - melt, 0.98 * (soil + inflow - recharge), ground + recharge - outflow), outflow

    return Recurrence(step, jnp.array([0.5, 40, 2, 0.1]), tuple(jnp.ones(3)), noise(3650, 2))


def kalman(rows: int) -> Recurrence:
    @functools.partial(jax.vmap, in_axes=(None, 0, 0))
    def step(params: Any, state: Any, seen: Array) -> Any:
        F, H = 0.9 * jnp.eye(4) + 0.05 * params["dynamics"], params["sensor"]
        m, P = F @ state[0], F @ state[1] @ F.T + jnp.diag(nn.softplus(params["drift"]))
        surprise, S = seen - H @ m, H @ P @ H.T + jnp.eye(2)
        K = jnp.linalg.solve(S, H @ P).T
        P -= K @ S @ K.T
        cost = jnp.linalg.slogdet(S).logabsdet + surprise @ jnp.linalg.solve(S, surprise)
        return (m + K @ surprise, 0.5 * (P + P.T)), cost

    first = jnp.zeros((rows, 4)), jnp.broadcast_to(jnp.eye(4), (rows, 4, 4))
    return Recurrence(step, matrices(dynamics=(4, 4), sensor=(2, 4), drift=(4,)), first, noise(500, rows, 2))


def lorenz(rows: int, dt: float = 0.002) -> Recurrence:
    def step(params: Any, point: Array, push: Array) -> Any:
        def velocity(point: Array) -> Array:
            (sigma, rho, beta), (x, y, z) = params, point.T
            return jnp.stack([sigma * (y - x), x * (rho - z) - y + push, x * y - beta * z], axis=1)

        k1 = velocity(point)
        k2 = velocity(point + dt / 2 * k1)
        k3 = velocity(point + dt / 2 * k2)
        k4 = velocity(point + dt * k3)
        point += dt / 6 * (k1 + 2 * k2 + 2 * k3 + k4)
        return point, point

    return Recurrence(step, jnp.array([10, 14, 8 / 3]), noise(rows, 3), noise(1000, rows))


def ensemble() -> Recurrence:
    def step(params: Any, h: Array, x: Array) -> Any:
        h = gru_step(params, h, x)
        return h, h[:, 0]

    params = matrices(input=(2000, 2, 24), hidden=(2000, 8, 24))
    return Recurrence(step, params, jnp.zeros((1, 8)), noise(100, 1, 2), is_ensemble=True)


@jax.custom_jvp
def spike(excess: Array) -> Array:
    return jnp.where(excess > 0, jnp.ones_like(excess), 0)


spike.defjvps(lambda tangent, _, excess: 0.3 * tangent / jnp.square(1 + 5 * abs(excess)))


def spiking() -> Recurrence:
    def step(params: Any, state: Any, x: Array) -> Any:
        voltage, fatigue, fired = state
        voltage = 0.9 * voltage - fired + x @ params["input"] + 0.3 * (fired @ params["hidden"])
        fatigue = 0.98 * fatigue + fired
        return (voltage, fatigue, spike(voltage - (1 + 0.2 * fatigue))), voltage[:, :10]

    params = matrices(input=(40, 128), hidden=(128, 128))
    return Recurrence(step, params, tuple(jnp.zeros((3, 32, 128))), noise(250, 32, 40))


def selective_state_space() -> Recurrence:
    def step(params: Any, memory: Array, x: Array) -> Any:
        delta = nn.softplus(x + params["delta"] - 3)
        written = jnp.einsum("bd,bn->bdn", delta * x, x @ params["write"])
        memory = jnp.exp(delta[:, :, None] * -jnp.exp(params["decay"])) * memory + written
        return memory, (memory * (x @ params["read"])[:, None]).sum(-1)

    params = matrices(delta=(256,), decay=(256, 16), write=(256, 16), read=(256, 16))
    return Recurrence(step, params, jnp.zeros((4, 256, 16)), noise(256, 4, 256))


def gated_delta() -> Recurrence:
    def step(params: Any, memory: Array, x: Array) -> Any:
        query, key, value = (part.reshape(-1, 4, 64) for part in jnp.split(x @ params["project"], 3, axis=1))
        query, key = (a / jnp.sqrt(jnp.square(a).sum(-1, keepdims=True) + 1e-6) for a in (query, key))
        gates = nn.sigmoid(x @ params["gates"] + 2)
        memory *= gates[:, :4, None, None]
        correction = gates[:, 4:, None] * (value - jnp.einsum("bhk,bhkv->bhv", key, memory))
        memory += key[..., None] * correction[:, :, None]
        return memory, jnp.einsum("bhk,bhkv->bhv", query, memory)

    return Recurrence(step, matrices(project=(64, 768), gates=(64, 8)), jnp.zeros((4, 4, 64, 64)), noise(256, 4, 64))


def attention() -> Recurrence:
    def step(params: Any, h: Array, x: Array) -> Any:
        encoded = params["encoded"]
        weights = nn.softmax((encoded @ (h @ params["query"])[:, :, None])[:, :, 0])
        h = gru_step(params, h, jnp.hstack([x, jnp.einsum("bs,bsd->bd", weights, encoded)]))
        return h, h

    params = matrices(input=(192, 384), hidden=(128, 384), query=(128, 128), encoded=(16, 50, 128))
    return Recurrence(step, params, jnp.zeros((16, 128)), noise(50, 16, 64))


def world_model() -> Recurrence:
    def step(params: Any, state: Any, x: Any) -> Any:
        (h, latent), (observed, draws) = state, x
        h = gru_step(params, h, nn.silu(nn.standardize(latent @ params["embed"])))
        logits = (jnp.hstack([h, observed]) @ params["posterior"]).reshape(draws.shape)
        soft = nn.softmax(logits)
        hard = nn.one_hot(jnp.argmax(logits + draws, -1), 16, dtype=soft.dtype)
        return (h, (hard + soft - jax.lax.stop_gradient(soft)).reshape(latent.shape)), h

    params = matrices(embed=(256, 128), input=(128, 768), hidden=(256, 768), posterior=(320, 256))
    return Recurrence(step, params, tuple(jnp.zeros((2, 16, 256))), (noise(64, 16, 64), gumbel(64, 16, 16, 16)))


def sampling() -> Recurrence:
    def step(params: Any, state: Any, draws: Array) -> Any:
        h, last = state
        h = gru_step(params, h, params["letters"][last])
        letter = jnp.argmax(h @ params["output"] + draws, axis=1)
        return (h, letter), letter

    params = matrices(letters=(96, 32), input=(32, 384), hidden=(128, 384), output=(128, 96))
    return Recurrence(step, params, (jnp.zeros((4, 128)), jnp.zeros(4, int)), gumbel(500, 4, 96), has_gradient=False)


RECURRENCES: dict[str, Callable[[], Recurrence]] = {
    "GARCH, one series": volatility,
    "Hidden Markov model, 3 states": hidden_markov,
    "Rainfall and runoff": runoff,
    "Kalman filter, 1 row": functools.partial(kalman, 1),
    "Kalman filter, 64 rows": functools.partial(kalman, 64),
    "Lorenz by Runge-Kutta, 1 row": functools.partial(lorenz, 1),
    "Lorenz by Runge-Kutta, 128 rows": functools.partial(lorenz, 128),
    "Ensemble of 2,000 GRUs": ensemble,
    "Spiking neurons": spiking,
    "Selective state space": selective_state_space,
    "Gated delta rule": gated_delta,
    "Decoder with attention": attention,
    "World model": world_model,
    "Sampling text": sampling,
}
