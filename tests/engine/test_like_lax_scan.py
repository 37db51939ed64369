"""Where JAX's own rules look inside a loop, `fr.scan` gives what `lax.scan` gives."""

import functools
import re

import jax
import jax.extend.core as jex
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import checkify
from jax.interpreters import mlir

import funcrnn as fr
from tests.support import assert_close, normal

XS = normal(0, 60, 4)


@pytest.mark.parametrize("backend", ["auto", "hoisted"])
def test_a_branch_that_is_not_taken_does_not_run_even_outside_the_recurrence(backend):
    seen, w = [], normal(1, 64, 64) / 8

    def root(a):
        seen.append(float(a))
        return np.sqrt(a)

    def guarded(a):
        return jax.pure_callback(root, jax.ShapeDtypeStruct((), a.dtype), a, vmap_method="sequential")

    def step(h, x):
        return jnp.tanh(h + jnp.full(64, jax.lax.cond(x > 0, guarded, jnp.negative, x)) @ w), None

    actual = jax.block_until_ready(fr.scan(step, jnp.zeros(64), XS[:, 0], backend=backend)[0])
    assert seen == [x for x in XS[:, 0].tolist() if x > 0]
    assert_close(actual, jax.lax.scan(step, jnp.zeros(64), XS[:, 0])[0])


def filtering(belief, reading):
    mean, variance = belief
    gain = (variance + 0.1) / (variance + 1.1)
    return jax.lax.cond(gain < 1, lambda: (mean + gain * (reading - mean), gain), lambda: belief), belief


def by_scan(scan, readings):
    return scan(filtering, (jnp.zeros(1), jnp.float32(1)), readings[:, None])[1]


def by_unroll(readings):
    def cell(_, x, state):
        state, belief = filtering((state[0][0], state[1][0]), x[0])
        return jax.tree.map(lambda a: a[None], (belief, state))

    ys, _ = fr.unroll(cell, None, readings[None, :, None], (jnp.zeros((1, 1)), jnp.ones(1)))
    return jax.tree.map(lambda a: a[0], ys)


@pytest.mark.parametrize("run", [functools.partial(by_scan, fr.scan), by_unroll], ids=["scan", "unroll"])
def test_vmap_leaves_unmapped_what_all_members_share(run):
    expected = jax.vmap(functools.partial(by_scan, jax.lax.scan), 1, (1, None))(XS)
    assert_close(jax.jit(jax.vmap(run, 1, (1, None)))(XS), expected)


def test_vmap_leaves_a_shared_tangent_unmapped():
    def tangents(scan, readings):
        return jax.jvp(lambda v: scan(filtering, (jnp.zeros(1), v), readings[:, None])[1], (1.0,), (1.0,))[1]

    assert_close(*(jax.vmap(functools.partial(tangents, s), 1, (0, None))(XS) for s in (fr.scan, jax.lax.scan)))


@pytest.mark.parametrize("axis", [0, 1])
def test_vmap_over_either_axis_transposes_nothing(axis):
    def returns(scan, rewards):
        return scan(lambda later, reward: (reward + 0.9 * later,) * 2, 0.0, rewards, reverse=True)[1]

    rewards = normal(1, 64, 64)
    ours, theirs = (jax.jit(jax.vmap(functools.partial(returns, s), axis, axis)) for s in (fr.scan, jax.lax.scan))
    text = ours.lower(rewards).as_text()
    assert "funcrnn" in text and not re.search(r"transpose.*dims = \[1, 0\]", text)
    assert_close(ours(rewards), theirs(rewards))


@pytest.mark.parametrize("transform", [lambda f: f, jax.jit, jax.grad])
def test_debug_nans_names_the_nan(transform):
    total = transform(lambda start: fr.scan(lambda total, x: (jnp.log(total + x), None), start, XS[:, 0])[0])
    with jax.debug_nans(True), pytest.raises(FloatingPointError):
        total(1.0)


@pytest.mark.parametrize("transform", [lambda f: f, jax.grad, jax.jacfwd])
@pytest.mark.parametrize("last", [4, 5])
def test_checkify_looks_inside_the_step(transform, last):
    def total(gain):
        places = jnp.arange(60).clip(0, last)
        return fr.scan(lambda total, i: (gain * total + jnp.arange(5.0)[i], None), 0.0, places)[0]

    error, value = checkify.checkify(transform(total), checkify.index_checks)(0.5)
    assert ("out-of-bounds" in error.get()) if last == 5 else (error.get() is None)
    assert_close(value, transform(total)(0.5))


@pytest.mark.parametrize("wrap", [lambda f: f, jax.checkpoint])
def test_a_scan_in_a_custom_jvp_rule_can_be_transposed(wrap):
    def of(scan):
        @jax.custom_jvp
        def last(gain):
            return scan(lambda h, x: (jnp.sin(gain * h + x), None), 0.0, XS[:, 0])[0]

        @last.defjvp
        def with_tangent(primals, tangents):
            def step(pair, x):
                return jax.jvp(lambda gain, h: jnp.sin(gain * h + x), (*primals, pair[0]), (*tangents, pair[1])), None

            return scan(step, (jnp.float32(0), jnp.float32(0)), XS[:, 0])[0]

        return jax.grad(wrap(lambda gain: last(gain) ** 2))(jnp.float32(0.8))

    assert_close(of(fr.scan), of(jax.lax.scan))


def test_a_backward_rule_may_work_across_a_named_axis():
    averaged = jax.custom_vjp(lambda h: h)
    averaged.defvjp(lambda h: (h, None), lambda _, d: (jax.lax.pmean(d, "all"),))

    def loss(scan, gain):
        return scan(lambda h, x: (jnp.sin(gain * averaged(h) + x), None), gain, XS[:, 0])[0]

    gradients = (jax.vmap(jax.grad(functools.partial(loss, s)), axis_name="all") for s in (fr.scan, jax.lax.scan))
    assert_close(*(gradient(jnp.array([0.5, 0.9])) for gradient in gradients))


def test_a_librarys_primitive_that_holds_an_open_jaxpr_is_compiled():
    gains = normal(1, 4)
    operator = jax.make_jaxpr(lambda x: jnp.sin(gains * x))(gains).jaxpr
    primitive = jex.Primitive("apply")
    primitive.def_abstract_eval(lambda _, x, operator: x)
    rule = mlir.lower_fun(lambda gains, x, operator: jax.core.eval_jaxpr(operator, [gains], x)[0], False)
    mlir.register_lowering(primitive, rule)

    def step(h, x):
        return primitive.bind(gains, h / 2 + x, operator=operator), h

    assert_close(fr.scan(step, gains, XS, backend="compiled"), jax.lax.scan(step, gains, XS))
    mlir.register_lowering(primitive, lambda *a, **k: rule(*a, **k))  # now it cannot be opened
    assert_close(fr.scan(lambda h, x: step(h, x), gains, XS), jax.lax.scan(step, gains, XS))


@pytest.mark.parametrize("backend", ["auto", "hoisted", "scan"])
def test_it_can_stand_in_for_lax_scan(backend, monkeypatch):
    def loss(gain):
        return jax.lax.scan(lambda h, x: (jnp.sin(gain * h + x),) * 2, XS[0], XS, _split_transpose=False)[1].sum()

    expected = jax.grad(loss)(0.5)
    monkeypatch.setattr(jax.lax, "scan", functools.partial(fr.scan, backend=backend))
    assert_close(jax.grad(loss)(0.5), expected)


def test_what_nobody_uses_is_not_computed():
    def step(carry, x):
        return (jnp.sin(carry[0] + x), carry[1] @ carry[1]), carry[1]

    lowered = jax.jit(lambda xs: fr.scan(step, (xs[0], jnp.eye(7)), xs)[0][0]).lower(XS).as_text()
    assert "funcrnn" in lowered and "7x7" not in lowered
