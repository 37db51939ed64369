"""Ways to call `function(argument)` from inside each of JAX's higher-order primitives. None changes a derivative."""

import jax
import jax.numpy as jnp
from jax import lax


def _like(function, argument):
    return jax.tree.map(lambda leaf: jnp.zeros(leaf.shape, leaf.dtype), jax.eval_shape(function, argument))


def in_cond(function, argument):
    return lax.cond(lax.optimization_barrier(True), function, lambda a: _like(function, a), argument)


def in_while(function, argument):
    def body(state):
        count, argument, _ = state
        return count + 1, lax.optimization_barrier(argument), function(argument)

    return lax.while_loop(lambda state: state[0] < 1, body, (0, argument, _like(function, argument)))[2]


def in_scan(function, argument):
    twice = jax.tree.map(lambda leaf: jnp.stack([leaf, leaf]), argument)
    return lax.scan(lambda _, now: (function(now), None), _like(function, argument), twice)[0]


def in_custom_jvp(function, argument):
    wrapped = jax.custom_jvp(function)
    wrapped.defjvp(lambda primals, tangents: jax.jvp(function, primals, tangents))
    return wrapped(argument)


def in_custom_vjp(function, argument):
    wrapped = jax.custom_vjp(function)
    wrapped.defvjp(lambda a: (function(a), a), lambda a, cotangent: jax.vjp(function, a)[1](cotangent))
    return wrapped(argument)


def in_shard_map(function, argument):
    mesh = jax.sharding.Mesh(jax.devices()[:1], ("only",))
    return jax.shard_map(function, mesh=mesh, in_specs=jax.P(), out_specs=jax.P(), check_vma=False)(argument)


def in_linear_solve(function, argument):
    """As the auxiliary result of a solve, which has no derivative; so it runs outside too."""
    fixed = lax.stop_gradient(argument)
    _, found = lax.custom_linear_solve(lambda x: x, 1.0, lambda _, b: (b, function(fixed)), has_aux=True)

    def with_derivative(inner, outer):
        return lax.stop_gradient(inner) + (outer - lax.stop_gradient(outer)) if inner.dtype.kind in "fc" else inner

    return jax.tree.map(with_derivative, found, function(argument))


NESTINGS = {
    "jit": lambda function, argument: jax.jit(function)(argument),
    "checkpoint": lambda function, argument: jax.checkpoint(function)(argument),
    "cond": in_cond,
    "while": in_while,
    "scan": in_scan,
    "custom_jvp": in_custom_jvp,
    "custom_vjp": in_custom_vjp,
    "shard_map": in_shard_map,
    "linear_solve": in_linear_solve,
}
