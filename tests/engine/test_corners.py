"""Steps and transformations at which a shortcut of the engine would not hold. Each case is run against the oracle."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import funcrnn as fr
from tests.engine.styles import weights
from tests.support import ORACLE, assert_close, jit, normal, weighted_sum

CASES = {}


def case(function):
    CASES[function.__name__] = function
    return function


def operands():
    return weights(w=(5, 5), u=(5, 5)), normal(3, 4, 3, 5), normal(2, 4, 5)


def recur(p, x, h):
    return jnp.tanh(x @ p["w"] + h @ p["u"])


def twice(value):
    return value, value


@case
def an_unused_output_with_an_infinite_slope(p, xs, h, wrap=lambda step: step, **options):
    def step(p, x, h):
        new = recur(p, x, h)
        return (new, jnp.linalg.norm(h, axis=-1)), new

    return jax.grad(lambda p, h: fr.unroll(wrap(step), p, xs, h, lengths=[3, 1, 2, 3], **options)[0][0].sum(), (0, 1))(
        p, 0 * h
    )


@case
def an_unused_output_of_a_checkpointed_step(*arguments, **options):
    return an_unused_output_with_an_infinite_slope(*arguments, wrap=jax.checkpoint, **options)


@case
def a_clock_has_no_tangent(p, xs, h, **options):
    def step(p, x, state):
        h = recur(p, x, state[0]) * jnp.sqrt(state[1])
        return h, (h, state[1] + 1)

    return jax.jvp(lambda p: fr.unroll(step, p, xs, (h, 0 * h), **options), (p,), (p,))


@case
def an_environment_that_has_no_reverse_derivative(p, xs, h, **options):
    def step(p, x, state):
        world = 0.5 * state[1] + jax.lax.stop_gradient(state[0]) ** 2
        world = jax.lax.while_loop(lambda w: w.sum() < 30, lambda w: 1.5 * w + 1, world)
        h = recur(p, x + 0.1 * world, state[0])
        return h, (h, world)

    return jax.grad(lambda p: weighted_sum(fr.unroll(step, p, xs, (h, h * h), **options)))(p)


@case
def a_gradient_that_reaches_a_state_after_two_steps_or_never(p, xs, h, **options):
    def step(p, x, state):
        return state[2] @ p["u"] * state[3], (x @ p["w"], state[0], state[1], state[3] + x)

    def loss(w, u):
        return weighted_sum(fr.unroll(step, {"w": w, "u": u}, xs, (h,) * 4, lengths=[3, 1, 2, 3], **options))

    return jax.grad(loss, 0)(p["w"], p["u"]), jax.grad(loss, 1)(p["w"], p["u"])


@case
def mapped_context_times_shared_weights(p, xs, h, **options):
    def step(p, x, h):
        return twice(jnp.tanh(x + h @ p["u"] + p["task"] @ p["w"]))

    def loss(p):
        return weighted_sum(jax.vmap(lambda c: fr.unroll(step, {**p, "task": c}, xs, h, **options))(normal(5, 2, 5)))

    return jax.grad(loss)(p)


@case
def parameters_centred_over_masked_rows(p, xs, h, **options):
    def step(p, x, h):
        h = recur(p, x, h)
        return h + p["c"] - p["c"].mean(0), h

    def loss(*arguments):
        results = fr.unroll(step, *arguments, lengths=np.array([3, 1, 2, 0]), **options)
        return weighted_sum(results), results

    return jax.grad(loss, (0, 1, 2), has_aux=True)({**p, "c": h}, xs, h)


@case
def a_callback_on_the_input(p, xs, h, **options):
    def step(p, x, h):
        return twice(recur(p, jax.pure_callback(np.sin, jax.ShapeDtypeStruct(x.shape, x.dtype), x), h))

    return fr.unroll(step, p, xs, h, **options)


@case
def keys_that_draw_otherwise_under_vmap(p, xs, h, **options):
    def step(p, x, h, key):
        return twice(recur(p, x + jax.random.normal(key, x.shape), h))

    return fr.unroll(step, p, xs, h, key=jax.random.key(0, impl="rbg"), **options)


@case
def setting_one_element(p, xs, h, **options):
    return fr.unroll(lambda p, x, h: twice(recur(p, x, h).at[0, 0].set(1.0)), p, xs, h, **options)


@case
def a_lone_row_with_padding_outside_the_step_s_domain(p, xs, h, **options):
    def step(p, x, state):
        new = (jnp.log(x / (1 - x)) + state[0] * p["w"][0]).at[:, np.array([-1, 1])]
        new = new.multiply(state[1][:, :2], unique_indices=True)
        return new, (jnp.tanh(new), 0.6 * state[1] + jnp.sin(new))

    def loss(p, xs):
        return weighted_sum(fr.unroll(step, p, xs, (h[:1], h[1:2]), lengths=[1], checkpoint=2, **options)[1])

    return jax.grad(loss, (0, 1))(p, jax.nn.sigmoid(xs[:1]).at[:, 1:].set(-1e30))


@case
def transposing_the_backward_pass(p, xs, h, **options):
    _, pull_back = jax.vjp(lambda xs: fr.unroll(lambda *a: twice(recur(*a)), p, xs, h, **options)[0], xs)
    return jax.linear_transpose(pull_back, xs)((xs,))


@case
def weakly_typed_inputs(p, xs, h, **options):
    def step(_, x, h):
        return twice(h + x * jnp.bfloat16(2))

    return fr.unroll(step, None, jnp.full((3,), 0.3), 0.0, **options)


@case
def a_derivative_rule_that_closes_over_a_tracer(p, xs, h, **options):
    sharpness = 1 + h[0, 0] ** 2

    @jax.custom_jvp
    def spike(v):
        return (v > 0).astype(v.dtype)

    spike.defjvps(lambda dv, _, v: dv / (1 + sharpness * v * v))
    return jax.grad(lambda p: fr.unroll(lambda p, x, h: twice(recur(p, x, spike(h))), p, xs, h, **options)[0].sum())(p)


@pytest.mark.long
@pytest.mark.parametrize("name", CASES)
def test_it_equals_the_bare_scan(name):
    def run(**options):
        return jit(lambda *arguments: CASES[name](*arguments, **options), options)(*operands())

    if name == "a_derivative_rule_that_closes_over_a_tracer" and jax.__version_info__ >= (0, 12, 2):
        pytest.skip("later versions of `lax.scan` refuse it too")
    expected = run(**ORACLE)
    for backend in ("auto", "hoisted"):
        assert_close(run(backend=backend), expected)


@pytest.mark.skipif(jax.device_count() < 2, reason="needs two devices")
def test_bptt_inside_shard_map_keeps_each_device_s_rows():
    p, xs, h = operands()

    def gradients(xs, h):
        return fr.bptt(lambda *a: twice(recur(*a)), p, xs, xs, h)[1:]

    mesh = jax.make_mesh((2,), ("rows",), (jax.sharding.AxisType.Auto,))
    sharded = jax.shard_map(gradients, mesh=mesh, in_specs=jax.P("rows"), out_specs=jax.P("rows"))
    assert_close(jax.jit(sharded)(xs, h), jax.jit(gradients)(xs, h))


def test_a_maximum_in_bfloat16_still_finds_its_place():
    def step(p, x, h):
        a = h @ p
        return (1.1 * a + x).max(-1), jnp.tanh(a) * a

    operands = [normal(i, *shape, dtype=jnp.bfloat16) / 4 for i, shape in enumerate([(40, 40), (3, 2, 40), (3, 40)])]
    gradient = jax.jit(jax.grad(lambda *a: fr.unroll(step, *a, backend="fused")[0].sum(), (0, 1, 2)))(*operands)[1]
    np.testing.assert_allclose(np.asarray(gradient, np.float32).sum(-1), 1, atol=0.02)
