"""How Mamba draws its time steps and decay rates. Mamba-2 and Gated DeltaNet follow it."""

from __future__ import annotations

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array


def time_step_bias(key: Array, shape: tuple[int, ...], dtype: Any) -> Array:
    """softplus of it is log-uniform from 0.001 to 0.1."""
    return inverse_softplus(jnp.exp(jax.random.uniform(key, shape, dtype, math.log(1e-3), math.log(0.1))))


def log_rate(key: Array, shape: tuple[int, ...], dtype: Any) -> Array:
    """exp of it is uniform from 1 to 16."""
    return jnp.log(jax.random.uniform(key, shape, dtype, 1, 16))


def inverse_softplus(y: Array) -> Array:
    return jnp.log(jnp.expm1(y))
