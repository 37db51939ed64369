"""More kinds of loop: grids, samplers, optimisers, tables and factorisations. `scan.py --set wide` times them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax, nn
from recurrences import Recurrence, matrices, noise


def whole_numbers(below: int, *shape: int) -> Array:
    return jnp.asarray(np.random.default_rng([below, *shape]).integers(below, size=shape))


def membrane() -> Recurrence:
    """The wave equation on a periodic grid, struck at one point and heard along one line."""

    def step(stiffness: Array, heights: Any, strike: Array) -> Any:
        before, now = heights
        around = jnp.roll(now, 1, 0) + jnp.roll(now, -1, 0) + jnp.roll(now, 1, 1) + jnp.roll(now, -1, 1)
        after = 2 * now - before + 0.2 * nn.sigmoid(stiffness) * (around - 4 * now)
        after = after.at[20, 30].add(strike)
        return (now, after), after[100, ::4]

    return Recurrence(step, 0.1 * noise(192, 192), tuple(jnp.zeros((2, 192, 192))), noise(300))


def flame_front(points: int = 256, dt: float = 0.02) -> Recurrence:
    """Kuramoto and Sivashinsky's equation, kept as its spectrum."""
    waves = jnp.arange(points // 2 + 1) / 16

    def step(damping: Array, spectrum: Array, _: Any) -> Any:
        front = jnp.fft.irfft(spectrum)
        advection = 0.5j * waves * jnp.fft.rfft(jnp.square(front))
        return jnp.exp(dt * waves**2 * (1 - damping * waves**2)) * (spectrum - dt * advection), front[::32]

    first = jnp.fft.rfft(jnp.cos(jnp.linspace(0, 2 * jnp.pi, points, endpoint=False)) + 0.1 * noise(points))
    return Recurrence(step, jnp.ones(()), first, jnp.zeros(500))


def heated_rod() -> Recurrence:
    """An implicit step of the heat equation."""

    def step(log_conductance: Array, temperature: Array, heat: Array) -> Any:
        rate = nn.softplus(log_conductance)
        below, above = (-rate).at[0].set(0), (-rate).at[-1].set(0)
        heated = temperature.at[0, 0].add(heat)
        temperature = lax.linalg.tridiagonal_solve(below, 2 * rate + 1, above, heated)
        return temperature, temperature[5, 0]

    return Recurrence(step, noise(100), jnp.zeros((100, 1)), noise(1000))


def random_walk_sampler() -> Recurrence:
    """Metropolis's sampler on a logistic regression."""
    features, labels = noise(200, 8), noise(200) > 0

    def log_posterior(weights: Array) -> Array:
        scores = features @ weights
        return jnp.sum(jnp.where(labels, scores, 0) - nn.softplus(scores)) - jnp.dot(weights, weights) / 2

    def step(width: Array, current: Any, key: Array) -> Any:
        for_move, for_test = jax.random.split(key)
        moved = current[0] + width * jax.random.normal(for_move, (8,))
        proposal = moved, log_posterior(moved)
        is_accepted = proposal[1] - current[1] > jnp.log(jax.random.uniform(for_test))
        current = jax.tree.map(lambda new, old: jnp.where(is_accepted, new, old), proposal, current)
        return current, current[0]

    first, keys = (jnp.zeros(8), log_posterior(jnp.zeros(8))), jax.random.split(jax.random.key(7), 5000)
    return Recurrence(step, jnp.array(0.1), first, keys, has_gradient=False)


def soft_alignment(far: float = 1e4) -> Recurrence:
    """Soft dynamic time warping: a scan along each row, inside the scan down the rows."""

    def step(scale: Array, previous: Array, distances: Array) -> Any:
        def next_cell(left: Array, given: Any) -> Any:
            distance, *others = given
            cost = scale * distance - nn.logsumexp(-jnp.array([left, *others]))
            return cost, cost

        diagonal = jnp.pad(previous[:-1], (1, 0), constant_values=far)
        _, row = lax.scan(next_cell, jnp.array(far), (distances, previous, diagonal))
        return row, row[-1]

    return Recurrence(step, jnp.ones(()), jnp.zeros(200), jnp.square(noise(200, 200)))


def gradient_descent() -> Recurrence:
    inputs, wanted = noise(5000, 64), noise(5000, 10)

    def error(layers: Any, batch: Array) -> Array:
        hidden = nn.relu(nn.relu(inputs[batch] @ layers["first"]) @ layers["second"])
        return jnp.mean(jnp.square(hidden @ layers["last"] - wanted[batch]))

    def step(rate: Array, layers: Any, batch: Array) -> Any:
        loss, slopes = jax.value_and_grad(error)(layers, batch)
        return {name: layers[name] - rate * slopes[name] for name in layers}, loss

    layers = matrices(first=(64, 128), second=(128, 128), last=(128, 10))
    return Recurrence(step, jnp.array(0.01), layers, whole_numbers(5000, 200, 64), has_gradient=False)


def delay_line(length: int = 4096) -> Recurrence:
    """Karplus and Strong's string."""

    def step(decay: Array, state: Any, pluck: Array) -> Any:
        samples, head = state
        following = (head + 1) % length
        sound = pluck + decay / 2 * (samples[head] + samples[following])
        return (samples.at[head].set(sound), following), sound

    return Recurrence(step, jnp.array(0.99), (jnp.zeros(length), jnp.zeros((), int)), noise(20_000))


def tabular_agent(states: int = 20_000) -> Recurrence:
    """Q-learning, which explores at one step in ten."""

    def step(rate: Array, agent: Any, draws: Array) -> Any:
        values, state = agent
        action = jnp.where(draws[0] < 0.1, jnp.astype(4 * draws[1], int), jnp.argmax(values[state]))
        reached = (7 * state + 13 * action + 1) % states
        surprise = jnp.sin(jnp.astype(reached, float)) + 0.9 * jnp.max(values[reached]) - values[state, action]
        values = values.at[state, action].add(rate * surprise)
        return (values, reached), values[state, action]

    first = jnp.zeros((states, 4)), jnp.zeros((), int)
    return Recurrence(step, jnp.array(0.1), first, nn.sigmoid(noise(20_000, 2)), has_gradient=False)


def stars() -> Recurrence:
    def step(masses: Array, motion: Any, _: Any) -> Any:
        places, speeds = motion
        gaps = places[None] - places[:, None]
        pulls = masses * (jnp.square(gaps).sum(-1) + 0.1) ** -1.5
        speeds += 0.001 * (pulls[..., None] * gaps).sum(1)
        return (places + 0.01 * speeds, speeds), places[0]

    return Recurrence(step, 1 + noise(200) / 10, (noise(200, 3), jnp.zeros((200, 3))), jnp.zeros(100))


def square_root_filter() -> Recurrence:
    def step(coupling: Array, state: Any, seen: Array) -> Any:
        F = 0.9 * jnp.eye(4) + 0.02 * coupling
        m, R = F @ state[0], jnp.linalg.qr(jnp.vstack([state[1] @ F.T, 0.3 * jnp.eye(4)]), "r")
        covariances = R[:, 0] @ R
        surprise = seen - m[0]
        return (m + surprise * covariances / (covariances[0] + 1), R), surprise

    return Recurrence(step, noise(4, 4), (jnp.zeros(4), jnp.eye(4)), noise(1000))


def large_kalman(states: int = 48, sensors: int = 40) -> Recurrence:
    def step(params: Any, state: Any, seen: Array) -> Any:
        F, H = 0.8 * jnp.eye(states) + 0.1 * params["dynamics"], params["sensor"]
        m, P = F @ state[0], F @ state[1] @ F.T + 0.1 * jnp.eye(states)
        surprise, S = seen - H @ m, H @ P @ H.T + jnp.eye(sensors)
        K = jnp.linalg.solve(S, H @ P).T
        return (m + K @ surprise, P - K @ S @ K.T), surprise

    params = matrices(dynamics=(states, states), sensor=(sensors, states))
    return Recurrence(step, params, (jnp.zeros(states), jnp.eye(states)), noise(200, sensors))


def rumour(nodes: int = 2000) -> Recurrence:
    """Messages along the edges of a random graph."""
    senders, receivers = whole_numbers(nodes, 2, 16_000)

    def step(strengths: Array, beliefs: Array, news: Array) -> Any:
        heard = jnp.zeros(nodes).at[receivers].add(strengths * beliefs[senders])
        beliefs = jnp.tanh(heard + beliefs / 2 + news / 10)
        return beliefs, beliefs[:4]

    return Recurrence(step, noise(16_000) / 10, noise(nodes), noise(300))


def echo_state() -> Recurrence:
    def step(params: Any, h: Array, x: Array) -> Any:
        h += 0.3 * (jnp.tanh(0.9 * params["hidden"] @ h + params["input"] @ x) - h)
        return h, h[:3]

    return Recurrence(step, matrices(hidden=(1000, 1000), input=(1000, 3)), jnp.zeros(1000), noise(200, 3))


WIDE: dict[str, Callable[[], Recurrence]] = {
    "Waves on a 192 × 192 grid": membrane,
    "Spectral equation, 256 points": flame_front,
    "Implicit heat equation": heated_rod,
    "Metropolis sampler": random_walk_sampler,
    "Soft time warping": soft_alignment,
    "Gradient descent on batches": gradient_descent,
    "Plucked string": delay_line,
    "Q-learning in a table": tabular_agent,
    "200 bodies": stars,
    "Square-root Kalman filter": square_root_filter,
    "Kalman filter, 48 states": large_kalman,
    "Messages on a graph": rumour,
    "Reservoir of 1,000": echo_state,
}
