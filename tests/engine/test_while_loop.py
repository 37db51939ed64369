import functools
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import checkify

import funcrnn as fr
from funcrnn.engine.while_loop import reversal
from tests.support import assert_close, normal

W, TABLE = normal(0, 3, 3) / 2, normal(1, 300, 3)


def by_scan(cond, body, init, *, max_steps):
    """The oracle takes every step, and keeps those that count."""
    return jax.lax.scan(lambda s, _: (jax.lax.cond(cond(s), body, lambda s: s, s), None), init, length=max_steps)[0]


def rollout(loop, w, table, h, steps, max_steps=250):
    """It reads a table, writes a log, and sums up something whose slope is undefined."""

    def body(state):
        i, h, log, ignored = state
        h = 0.95 * h + 0.1 * jnp.sin(h @ w + table[i])
        return i + 1, h, log.at[i].set(h), ignored + jnp.linalg.norm(h - jax.lax.stop_gradient(h))

    _, h, log, _ = loop(lambda s: s[0] < steps, body, (0, h, jnp.zeros((300, 3)), 0.0), max_steps=max_steps)
    return h.sum() + (log * TABLE).sum()


def both(transform, *arguments):
    return [jax.jit(transform(functools.partial(rollout, loop)))(*arguments) for loop in (fr.while_loop, by_scan)]


@pytest.mark.parametrize("room", [64, 1 << 16])
def test_values_and_gradients_for_any_number_of_steps(room, monkeypatch):
    monkeypatch.setattr(reversal, "_ROOM", room)
    ours, theirs = (
        jax.jit(jax.value_and_grad(functools.partial(rollout, loop), (0, 1, 2))) for loop in (fr.while_loop, by_scan)
    )
    for steps in (0, 1, 2, 4, 5, 10, 11, 37, 249, 250, 290):
        assert_close(ours(W, TABLE, TABLE[0], steps), theirs(W, TABLE, TABLE[0], steps))
    assert "while" not in ours.lower(W, TABLE, TABLE[0], 0).as_text().replace("while_loop", "")


@pytest.mark.parametrize(
    "transform",
    [
        pytest.param(lambda f: jax.vmap(jax.grad(f), (None, None, 0, 0)), id="gradient of each"),
        pytest.param(lambda f: jax.grad(lambda *a: jax.vmap(f, (None, None, 0, 0))(*a).sum(), (0, 2)), id="of all"),
    ],
)
def test_members_of_a_vmap_stop_at_their_own_steps(transform):
    assert_close(*both(transform, W, TABLE, TABLE[:4], jnp.array([0, 3, 70, 400])))


def root(loop, a):
    return loop(lambda x: abs(x * x - a) > 1e-2, lambda x: 0.9 * x + 0.1 * a / x, a, max_steps=100)


@pytest.mark.parametrize(
    "derivative",
    [
        pytest.param(jax.jacfwd, id="forward"),
        pytest.param(jax.hessian, id="hessian"),
        pytest.param(lambda f: jax.grad(jax.grad(f)), id="reverse twice", marks=pytest.mark.long),
        pytest.param(lambda f: jax.grad(jax.jacfwd(f)), id="reverse of forward"),
        pytest.param(lambda f: jax.grad(lambda a: checkify.checkify(f)(a)[1]), id="checkify"),
        pytest.param(lambda f: jax.grad(jax.checkpoint(f)), id="checkpoint"),
    ],
)
def test_other_derivatives(derivative):
    assert_close(*(derivative(functools.partial(root, loop))(jnp.float32(7)) for loop in (fr.while_loop, by_scan)))


def test_inside_a_scan():
    def loss(scan, loop, gain):
        return scan(lambda h, x: (root(loop, 1 + gain * h + x * x), None), 1.0, TABLE[:50, 0])[0]

    pairs = (fr.scan, fr.while_loop), (jax.lax.scan, by_scan)
    assert_close(*(jax.jit(jax.grad(functools.partial(loss, *pair)))(0.5) for pair in pairs))


def spent(gain, a):
    """The step is undefined where the loop ends."""

    def step(state):
        left, total = state
        return left - 1, total + jnp.sqrt(gain * left)

    return fr.while_loop(lambda state: state[0] > 0, step, (a, 0.0), max_steps=9)[1]


def test_a_member_that_has_stopped_where_the_step_is_undefined_sends_no_nan():
    gradients = jax.grad(lambda a: jax.vmap(spent, (None, 0))(1.0, a).sum())(jnp.array([1.0, 4.0]))
    assert_close(gradients, np.array([0.5, 0.5 * sum(np.arange(1, 5) ** -0.5)]))


@pytest.mark.long
def test_a_member_that_has_stopped_sends_no_nan_to_a_second_gradient():
    starts = jnp.array([-1.0, 1.0, 1.5, 4.0])
    visited = [np.arange(start, 0, -1) for start in starts]

    of_each = jax.vmap(jax.grad(jax.grad(spent, 1), 1), (None, 0))
    assert_close(jax.jit(of_each)(1.0, starts), np.array([-0.25 * sum(own**-1.5) for own in visited]))

    of_shared = jax.grad(jax.grad(lambda gain: jax.vmap(spent, (None, 0))(gain, starts).sum()))
    assert_close(jax.jit(of_shared)(1.0), -0.25 * sum(sum(own**0.5) for own in visited))


def test_a_large_bound_costs_little_memory():
    def loss(h):
        return fr.while_loop(lambda h: h.max() > 1, lambda h: jnp.sqrt(h) * 0.9, h, max_steps=10**6).sum()

    compiled = jax.jit(jax.grad(loss)).lower(jnp.ones(1000)).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 100 * 4000


def test_a_ring_buffer_is_not_kept_for_each_step():
    def echo(loop, line, max_steps):
        def body(state):
            i, line, total = state
            y = jnp.sin(line[i % len(line)] + line[(i + 7) % len(line)])
            return i + 1, line.at[i % len(line)].set(y), total + y

        return loop(lambda state: state[0] < 200, body, (0, line, 0.0), max_steps=max_steps)[2]

    ours, theirs = (jax.jit(jax.grad(echo, 1), static_argnums=(0, 2)) for _ in range(2))
    assert_close(ours(fr.while_loop, normal(0, 90), 10**6), theirs(by_scan, normal(0, 90), 200))
    blocks = reversal.Reversal.__init__
    with mock.patch.object(reversal.Reversal, "__init__", autospec=True, side_effect=blocks) as made:
        jax.eval_shape(lambda line: ours(fr.while_loop, line, 10**6), jnp.zeros(100_000))
    assert made.call_args.args[0]._block > 10_000


def test_members_may_work_together_across_a_named_axis():
    def loss(loop, gain):
        def member(x):
            return loop(
                lambda x: jax.lax.psum(x, "all") < 9, lambda x: x + gain * jax.lax.pmean(x, "all"), x, max_steps=40
            )

        return jax.vmap(member, axis_name="all")(jnp.array([1.0, 2.0])).sum()

    assert_close(*(jax.value_and_grad(functools.partial(loss, loop))(0.3) for loop in (fr.while_loop, by_scan)))


def test_devices_may_stop_at_their_own_steps_and_share_a_parameter():
    def grown(loop, rate, x):
        return loop(lambda x: x.sum() < 9, lambda x: x * rate + 0.1, x, max_steps=99)

    def on_devices(rate, xs):
        mesh, specs = jax.sharding.Mesh(jax.devices()[:2], ("each",)), (jax.P(), jax.P("each"))
        return jax.shard_map(functools.partial(grown, fr.while_loop), mesh=mesh, in_specs=specs, out_specs=specs[1])(
            rate, xs
        ).sum()

    xs = jnp.array([1.0, 6.0])
    expected = jax.grad(lambda rate: sum(grown(by_scan, rate, x) for x in xs))(1.1)
    assert_close(jax.jit(jax.grad(on_devices))(1.1, xs), expected)


def test_a_draw_that_has_no_key_is_not_made_again():
    def product(x):
        return fr.while_loop(lambda _: True, lambda x: x * jax.lax.rng_uniform(0.5, 1.5, ()), x, max_steps=20)

    assert_close(*jax.jit(jax.value_and_grad(product))(1.0))


def test_a_body_may_write_to_a_reference():
    total = jax.new_ref(jnp.float32(0))
    fr.while_loop(lambda i: True, lambda i: jax.ref.addupdate(total, ..., 1.0 * i) or i + 1, 0, max_steps=20)
    assert total[...] == 190


def test_a_print_happens_once_for_each_step():
    seen = []

    def body(x):
        jax.debug.callback(lambda x: seen.append(float(x)), x, ordered=True)
        return x * x

    def last(x):
        return fr.while_loop(lambda x: x < 100, body, x, max_steps=50)

    for derivative in (jax.grad, jax.jacfwd):
        seen.clear()
        assert derivative(last)(2.0) == 8 * 2**7
        jax.effects_barrier()
        assert seen == [2, 4, 16]


def test_without_jit_the_bound_holds_too():
    with jax.disable_jit():
        assert fr.while_loop(lambda i: True, lambda i: i + 2, 0, max_steps=3) == 6


@pytest.mark.parametrize("bound, error", [(-1, ValueError), (2**31, ValueError), (2.0, TypeError), (None, TypeError)])
def test_a_bad_bound(bound, error):
    with pytest.raises(error, match="max_steps must"):
        fr.while_loop(lambda x: x > 0, jnp.sin, 1.0, max_steps=bound)


def test_the_errors_are_those_of_lax_while_loop():
    with pytest.raises(TypeError, match="boolean scalar"):
        fr.while_loop(lambda x: x, jnp.sin, 1.0, max_steps=3)
