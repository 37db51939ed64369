"""The long series of `long_series.py`: each as a step for a scan, and as the loop that one would write by hand."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numba
import numpy as np
import scipy.signal

by_hand = numba.njit(error_model="numpy")


class Series(NamedTuple):
    """`step` is `(params, state, x) -> (state, y)`, and each of `by_hand` is `(params, start, xs) -> ys`."""

    step: Callable[..., Any]
    params: Any
    start: Any
    xs: Any
    by_hand: Mapping[str, Callable[..., Any]] = {}
    unrolls: tuple[int, ...] = (1, 8)


def normal(dtype: type, *shape: int, seed: int = 0) -> np.ndarray:
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(dtype)


def garch(steps: int, dtype: type) -> Series:
    """The terms of a GARCH(1, 1) likelihood."""

    def step(params: Any, variance: Any, change: Any) -> Any:
        floor, news, memory = params
        return floor + news * change**2 + memory * variance, jnp.log(variance) + change**2 / variance

    @by_hand
    def variances(params: Any, variance: Any, squares: Any) -> Any:
        result = np.empty_like(squares)
        for t, square in enumerate(squares):
            result[t] = variance
            variance = params[0] + params[1] * square + params[2] * variance
        return result

    def in_numba(params: Any, start: Any, changes: Any) -> Any:
        squares = changes * changes
        result = variances(params, start, squares)
        return np.log(result) + squares / result  # NumPy's logarithm is the faster

    return Series(step, np.array([0.04, 0.08, 0.88], dtype), dtype(1), normal(dtype, steps), {"Numba": in_numba})


def biquad(steps: int, dtype: type) -> Series:
    """A Butterworth low-pass filter of the second order."""
    zeros, poles = scipy.signal.butter(2, 0.12)

    def step(params: Any, delays: Any, x: Any) -> Any:
        b0, b1, b2, a1, a2 = params
        y = b0 * x + delays[0]
        return (b1 * x - a1 * y + delays[1], b2 * x - a2 * y), y

    @by_hand
    def in_numba(params: Any, delays: Any, xs: Any) -> Any:
        b0, b1, b2, a1, a2 = params
        first, second = delays
        ys = np.empty_like(xs)
        for t, x in enumerate(xs):
            y = b0 * x + first
            first, second = (b1 * x + second) - a1 * y, b2 * x - a2 * y
            ys[t] = y
        return ys

    def in_scipy(params: Any, _: Any, xs: Any) -> Any:
        return scipy.signal.lfilter(params[:3], np.insert(params[3:], 0, 1), xs)

    params = np.concatenate([zeros, poles[1:]]).astype(dtype)
    return Series(step, params, (dtype(0), dtype(0)), normal(dtype, steps), {"Numba": in_numba, "SciPy": in_scipy})


def discounted(steps: int, dtype: type) -> Series:
    """Discounted returns, with episodes of 200 steps on average."""

    def step(discount: Any, total: Any, x: Any) -> Any:
        reward, goes_on = x
        total = reward + discount * goes_on * total
        return total, total

    @by_hand
    def in_numba(discount: Any, total: Any, xs: Any) -> Any:
        rewards, goes_on = xs
        totals = np.empty_like(rewards)
        for t, reward in enumerate(rewards):
            total = reward + discount * goes_on[t] * total
            totals[t] = total
        return totals

    goes_on = (np.random.default_rng(0).random(steps) > 1 / 200).astype(dtype)
    return Series(step, dtype(0.99), dtype(0), (normal(dtype, steps), goes_on), {"Numba": in_numba})


def hidden_markov(steps: int, dtype: type) -> Series:
    """The forward algorithm, for four states with normal emissions. It gives each step's log-likelihood."""

    def step(params: Any, belief: Any, x: Any) -> Any:
        logits, means = params
        joint = belief @ jax.nn.softmax(logits) * jnp.exp(-0.5 * (x - means) ** 2)
        return joint / joint.sum(), jnp.log(joint.sum())

    @by_hand
    def likelihoods(moves: Any, start: Any, emissions: Any) -> Any:
        a, b, c, d = start
        result = np.empty_like(emissions[0])
        for t in range(len(result)):
            p = (a * moves[0, 0] + b * moves[1, 0] + (c * moves[2, 0] + d * moves[3, 0])) * emissions[0, t]
            q = (a * moves[0, 1] + b * moves[1, 1] + (c * moves[2, 1] + d * moves[3, 1])) * emissions[1, t]
            r = (a * moves[0, 2] + b * moves[1, 2] + (c * moves[2, 2] + d * moves[3, 2])) * emissions[2, t]
            s = (a * moves[0, 3] + b * moves[1, 3] + (c * moves[2, 3] + d * moves[3, 3])) * emissions[3, t]
            result[t] = total = (p + q) + (r + s)
            a, b, c, d = p / total, q / total, r / total, s / total
        return result

    def in_numba(params: Any, start: Any, xs: Any) -> Any:
        logits, means = params
        moves = np.exp(logits) / np.exp(logits).sum(1, keepdims=True)
        return np.log(likelihoods(moves, start, np.exp(-0.5 * (xs - means[:, None]) ** 2)))

    params = 0.3 * normal(dtype, 4, 4) + 2 * np.eye(4, dtype=dtype), np.linspace(-1.5, 1.5, 4, dtype=dtype)
    return Series(step, params, np.full(4, 0.25, dtype), normal(dtype, steps), {"Numba": in_numba})


def kalman(steps: int, dtype: type) -> Series:
    """A Kalman filter with four states and one measurement. It gives the terms of the likelihood."""
    size = 4  # Numba takes it as a constant, and unrolls the loops over it.

    def step(params: Any, belief: Any, measured: Any) -> Any:
        move, see, drift = params
        mean, covariance = move @ belief[0], move @ belief[1] @ move.T + jnp.diag(drift)
        across = covariance @ see
        variance, surprise = see @ across + 1, measured - see @ mean
        belief = mean + across * (surprise / variance), covariance - jnp.outer(across, across) / variance
        return belief, jnp.log(variance) + surprise**2 / variance

    @numba.njit(inline="always")
    def dot(a: Any, i: int, b: Any, j: int) -> Any:
        return a[i, 0] * b[j, 0] + a[i, 1] * b[j, 1] + (a[i, 2] * b[j, 2] + a[i, 3] * b[j, 3])

    @by_hand
    def surprises(move: Any, see: Any, drift: Any, mean: Any, covariance: Any, xs: Any) -> Any:
        moved, half, across = np.empty_like(mean), np.empty_like(covariance), np.empty_like(mean)
        variances, errors = np.empty_like(xs), np.empty_like(xs)
        for t, measured in enumerate(xs):
            for i in range(size):
                moved[0, i] = dot(move, i, mean, 0)
                for j in range(size):
                    half[i, j] = dot(move, i, covariance, j)
            for i in range(size):
                for j in range(i + 1):
                    covariance[i, j] = covariance[j, i] = dot(half, i, move, j)
                covariance[i, i] += drift[i]
            for i in range(size):
                across[0, i] = dot(covariance, i, see, 0)
            variances[t] = variance = dot(across, 0, see, 0) + dtype(1)
            errors[t] = surprise = measured - dot(moved, 0, see, 0)
            for i in range(size):
                gain = across[0, i] / variance
                mean[0, i] = moved[0, i] + gain * surprise
                for j in range(size):
                    covariance[i, j] -= gain * across[0, j]
        return variances, errors

    def in_numba(params: Any, start: Any, xs: Any) -> Any:
        move, see, drift = params
        variances, errors = surprises(move, see[None], drift, start[0][None].copy(), start[1].copy(), xs)
        return np.log(variances) + errors**2 / variances

    move = 0.8 * np.eye(size, dtype=dtype) + 0.05 * normal(dtype, size, size)
    params, start = (
        (move, normal(dtype, size), np.full(size, 0.5, dtype)),
        (np.zeros(size, dtype), np.eye(size, dtype=dtype)),
    )
    return Series(step, params, start, normal(dtype, steps), {"Numba": in_numba}, unrolls=(1,))


def chaos(steps: int, dtype: type) -> Series:
    def step(growth: Any, level: Any, nudge: Any) -> Any:
        level = (growth + nudge) * level * (1 - level)
        return level, level

    return Series(step, dtype(3.9), dtype(0.3), 0.01 * np.tanh(normal(dtype, steps)))


def pendulum(steps: int, dtype: type) -> Series:
    """With no friction."""

    def step(gravity: Any, state: Any, force: Any) -> Any:
        speed = state[1] + 0.01 * (force - gravity * jnp.sin(state[0]))
        return (state[0] + 0.01 * speed, speed), state[0]

    return Series(step, dtype(9.8), (dtype(1), dtype(0)), normal(dtype, steps))


def with_one_nan(steps: int, dtype: type) -> Series:
    series = discounted(steps, dtype)
    series.xs[0][steps // 10] = np.nan
    return series


def forgetting_at_first(steps: int, dtype: type) -> Series:
    """Undiscounted returns, whose episodes stop ending after a tenth of the steps."""
    series = discounted(steps, dtype)
    series.xs[1][steps // 10 :] = 1
    return series._replace(params=dtype(1))


def _named(*rows: tuple[str, Callable[..., Series], int]) -> dict[str, Callable[[type], Series]]:
    return {f"{name}, {steps:,}": functools.partial(make, steps) for name, make, steps in rows}


FILTERS = _named(
    ("GARCH", garch, 5_000),
    ("Biquad", biquad, 480_000),
    ("Discounted returns", discounted, 480_000),
    ("Hidden Markov", hidden_markov, 48_000),
    ("Kalman", kalman, 20_000),
)
STUBBORN = _named(
    ("Logistic map", chaos, 3_000),
    ("Logistic map", chaos, 480_000),
    ("Pendulum", pendulum, 48_000),
    ("One NaN", with_one_nan, 480_000),
    ("Stops forgetting", forgetting_at_first, 480_000),
)
