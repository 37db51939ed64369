"""What JAX keeps as a symbolic zero never meets an infinite slope here either."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import funcrnn as fr
from tests.support import assert_close, normal

XS = normal(0, 60, 3)
SCANS = [functools.partial(fr.scan, backend=name) for name in ("compiled", "hoisted")]


def length(h):
    """Zero, where its slope is undefined."""
    return jnp.linalg.norm(h - jax.lax.stop_gradient(h))


def advanced(gain, h, x):
    return jnp.tanh(gain * h + x)


def plainly(gain, carry, x):
    h = advanced(gain, carry[0], x)
    return (h, carry[1] + length(h)), (h, length(h))


def in_a_branch(gain, carry, x):
    return jax.lax.cond(x[0] > -1, plainly, lambda _, carry, __: (carry, carry), gain, carry, x)


def in_a_loop(gain, carry, x):
    carry = jax.lax.fori_loop(0, 2, lambda _, carry: plainly(gain, carry, x)[0], carry)
    return carry, carry


def in_a_loop_of_ours(gain, carry, x):
    carry, _ = fr.scan(functools.partial(plainly, gain), carry, jnp.stack([x, -x]), backend="compiled")
    return carry, carry


def in_a_checkpoint(gain, carry, x):
    return jax.checkpoint(plainly)(gain, carry, x)


@pytest.mark.parametrize("scan", SCANS, ids=["compiled", "hoisted"])
@pytest.mark.parametrize("step", [plainly, in_a_branch, in_a_loop, in_a_loop_of_ours, in_a_checkpoint])
def test_a_carry_and_an_output_that_the_loss_ignores_send_nothing_back(step, scan):
    def loss(scan, gain):
        first = jnp.full(3, gain), length(jnp.full(3, gain))
        (last, total), (hs, lengths) = scan(functools.partial(step, gain), first, XS)
        return last.sum() + (hs**2).sum(), (total, lengths)  # Returned, or JAX would drop them from the loop.

    def gradient(scan):
        return jax.jit(jax.grad(functools.partial(loss, scan), has_aux=True))(0.7)

    assert_close(gradient(scan), gradient(jax.lax.scan))


def test_the_same_without_jit_and_for_a_cell():
    def loss(gain):
        def cell(gain, x, state):
            return plainly(gain, (state[0], state[1][0]), x)[1][0], jax.vmap(plainly, (None, 0, 0))(gain, state, x)[0]

        return fr.unroll(cell, gain, XS[None], (jnp.zeros((1, 3)), jnp.zeros(1)))[0].sum()

    expected = jax.grad(
        lambda gain: jax.lax.scan(functools.partial(plainly, gain), (jnp.zeros(3), 0.0), XS)[1][0].sum()
    )
    assert_close(jax.grad(loss)(0.7), expected(0.7))


@pytest.mark.parametrize("derivative", [jax.jacfwd, jax.grad, jax.hessian])
@pytest.mark.parametrize("way", [lambda h: 0.0, lambda h: jnp.floor(h[0] / 9 + 0.5)], ids=["none", "floor"])
def test_a_result_that_no_tangent_reaches_has_none(derivative, way):
    def loss(scan, gain):
        def step(carry, x):
            return jax.lax.cond(x[0] > -9, lambda h, z: (advanced(gain, h, x), z + way(h)), lambda *a: a, *carry), carry

        hs, zeros = scan(step, (jnp.zeros(3), 0.0), XS)[1]
        return hs.sum() + jnp.sqrt(zeros).sum()

    expected = jax.jit(derivative(functools.partial(loss, jax.lax.scan)))(0.7)
    assert np.isfinite(expected)
    assert_close(jax.jit(derivative(functools.partial(loss, fr.scan)))(0.7), expected)


def test_a_while_loop_that_feeds_only_an_ignored_output_needs_no_gradient():
    def loss(scan, gain):
        def step(h, x):
            return advanced(gain, h, x), jax.lax.while_loop(lambda a: a > 0.1, lambda a: a / 2, h[0])

        return scan(step, jnp.zeros(3), XS)[0].sum()

    assert_close(*(jax.jit(jax.grad(functools.partial(loss, scan)))(0.7) for scan in (fr.scan, jax.lax.scan)))


TERMS = {
    "a write": lambda a, d: d.at[0].set(a[0]),
    "a window": lambda a, d: jax.lax.dynamic_update_slice(d, a[:2], (1,)),
    "a branch": lambda a, d: jax.lax.cond(a[0] > 0, lambda: d + a, lambda: d),
    "a function with a rule": lambda a, d: jax.nn.softplus(d),
    "a running total": lambda a, d: jax.lax.cumlogsumexp(d),
}


@pytest.mark.parametrize("name", TERMS)
def test_a_custom_rule_may_make_a_term_of_the_cotangent_of_an_ignored_output(name):
    twice = jax.custom_vjp(lambda a: (a, a))
    twice.defvjp(lambda a: ((a, a), a), lambda a, d: (d[0] + TERMS[name](a, d[1]),))

    def loss(scan, gain):
        return scan(lambda h, x: twice(advanced(gain, h, x)), jnp.zeros(3), XS[:5])[0].sum()

    assert_close(*(jax.jit(jax.grad(functools.partial(loss, scan)))(0.7) for scan in (SCANS[0], jax.lax.scan)))


def everywhere():
    return jax.NamedSharding(jax.sharding.Mesh(jax.devices(), "devices"), jax.sharding.PartitionSpec())


KEEPING_ZEROS = {
    "8 bits": lambda a: a.astype(jnp.float8_e4m3fn).astype(a.dtype),
    "fewer digits": lambda a: jax.lax.reduce_precision(a, 5, 10),
    "a placement": lambda a: jax.lax.with_sharding_constraint(a, everywhere()),
    "a scaled part": lambda a: a.at[np.array([0, 2])].multiply(2.0),
    "a ragged product": lambda a: jax.lax.ragged_dot(a[:, None], jnp.ones((2, 1, 2)), jnp.array([1, 2])),
}


@pytest.mark.parametrize("name", KEEPING_ZEROS)
def test_an_ignored_output_sends_nothing_back_beside_a_custom_rule(name):
    clipped = jax.custom_vjp(lambda a: a)
    clipped.defvjp(lambda a: (a, None), lambda _, d: (jnp.clip(d, -1, 1),))

    def loss(scan, gain):
        def step(h, x):
            h = clipped(advanced(gain, h, x))
            return h, KEEPING_ZEROS[name](h * length(h))

        last, ys = scan(step, jnp.zeros(3), XS[:5])
        return last.sum(), ys

    def gradient(scan):
        return jax.jit(jax.grad(functools.partial(loss, scan), has_aux=True))(0.7)[0]

    expected = gradient(jax.lax.scan)
    assert np.isfinite(expected)
    assert_close(gradient(SCANS[1]), expected)
