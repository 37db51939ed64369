"""The names that the source of a random step may use."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.extend.random import threefry_prng_impl

import funcrnn as fr


@jax.custom_jvp
def spike(v):
    return (v > 0.13).astype(v.dtype)


spike.defjvp(lambda v, dv: (spike(v[0]), dv[0] / (1 + v[0] ** 2)))


@jax.custom_vjp
def clip_gradient(v):
    return v


clip_gradient.defvjp(lambda v: (v, None), lambda _, g: (jnp.clip(g, -0.5, 0.5),))


@jax.custom_vjp
def penalised(v):
    """Sends a gradient back even where it receives none, as at a padded step."""
    return v


penalised.defvjp(lambda v: (v, v), lambda v, g: (g + 0.1 * v,))


def tables(table, place, flag, value):
    """Guarded writes to an array that is large enough to be updated in place, with reads of its older versions."""
    first = jnp.where(flag, table.at[place].set(value), table)
    second = lax.fori_loop(0, 3, lambda k, a: a.at[place + k].add(jnp.sin(a[k]) / 2), first)
    third = lax.cond(value > 0.13, lambda: second.at[2].set(table[place]), lambda: first)
    return third.at[0].add(second[place] / 2)


def noise(shape, dtype):
    """A constant that stands for a value while a step is shrunk."""
    return jnp.asarray(np.abs(np.random.default_rng(0).normal(size=shape)).astype(dtype))


fmuladd = getattr(lax, "fmuladd", lambda a, b, c: a * b + c)  # JAX 0.10 has none
IN_HALF_TURNS = {  # nor these
    "sinpi": getattr(lax, "sinpi", lambda x: jnp.sin(np.pi * x)),
    "cospi": getattr(lax, "cospi", lambda x: jnp.cos(np.pi * x)),
    "atanpi": getattr(lax, "atanpi", lambda x: jnp.arctan(x) / np.pi),
}

NAMES = {
    **IN_HALF_TURNS,
    "scan": functools.partial(fr.scan, backend="compiled"),
    **{"jax": jax, "jnp": jnp, "np": np, "lax": lax, "fmuladd": fmuladd, "threefry": threefry_prng_impl},
    **{function.__name__: function for function in (checkpoint_name, spike, clip_gradient, penalised, noise, tables)},
}
