import dataclasses

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import checkify

import funcrnn as fr
from tests.engine.styles import weights
from tests.support import ORACLE, assert_close, jit, normal, random_params, weighted_sum

CELL = fr.lstm(3)
XS = np.random.default_rng(0).normal(size=(4, 5, 2)).astype(np.float32)
LENGTHS = np.array([5, 2, 0, 4], np.int32)
two_devices = pytest.mark.skipif(jax.device_count() < 2, reason="needs two devices")


@pytest.fixture
def params():
    return random_params(CELL, XS)


def make_loss(**options):
    return lambda params, xs, lengths: weighted_sum(fr.unroll(CELL, params, xs, lengths=lengths, **options))


def squared_norm(tree):
    return sum(jnp.sum(leaf**2) for leaf in jax.tree.leaves(tree))


def ensemble(params):
    return jax.tree.map(lambda leaf: jnp.stack([leaf, -0.7 * leaf]), params)


def over_examples(f):
    return jax.vmap(f, (None, 0, 0))


def over_members(f):
    return jax.vmap(f, (0, None, None))


TRANSFORMATIONS = {
    "grad": lambda f, p, *a: jax.grad(f, (0, 1))(p, *a),
    "grad of the parameters only": lambda f, p, *a: jax.grad(lambda u: f({**p, "u": u}, *a))(p["u"]),
    "grad of the inputs only": lambda f, p, *a: jax.grad(f, 1)(p, *a),
    "jvp": lambda f, p, xs, n: jax.jvp(lambda p, xs: f(p, xs, n), (p, xs), (p, jnp.cos(xs))),
    "linearize": lambda f, p, *a: jax.linearize(lambda p: f(p, *a), p)[1](p),
    "jacfwd": lambda f, p, *a: jax.jacfwd(lambda b: f({**p, "b": b}, *a))(p["b"]),
    "jacrev": lambda f, p, xs, n: jax.jacrev(lambda p, xs: jnp.stack([f(p, xs, n), f(p, -xs, n)]), (0, 1))(p, xs),
    "hessian": lambda f, p, *a: jax.hessian(lambda b: f({**p, "b": b}, *a))(p["b"]),
    "gradient penalty": lambda f, p, *a: jax.grad(lambda p: squared_norm(jax.grad(f, 1)(p, *a)))(p),
    "grad of jvp": lambda f, p, xs, n: jax.grad(lambda p: jax.jvp(lambda xs: f(p, xs, n), (xs,), (xs,))[1])(p),
    "per-example gradients": lambda f, p, *a: over_examples(jax.grad(f, (0, 1)))(p, *a),
    "grad of vmap": lambda f, p, *a: jax.grad(lambda p, xs: squared_norm(over_examples(f)(p, xs, a[1])), (0, 1))(
        p, a[0]
    ),
    "vmap over lengths alone": lambda f, p, xs, n: jax.grad(
        lambda p, xs: squared_norm(jax.vmap(f, (None, None, 1))(p, xs, jnp.stack([n, n[::-1]], 1))), (0, 1)
    )(p, xs),
    "ensemble": lambda f, p, *a: over_members(jax.grad(f, (0, 1)))(ensemble(p), *a),
    "grad of an ensemble with a shared part": lambda f, p, xs, n: jax.grad(
        lambda u, p, xs: squared_norm(jax.vmap(lambda u: f({**p, "u": u}, xs, n))(u)), (0, 1, 2)
    )(ensemble(p["u"]), p, xs),
    "grad of nested vmaps": lambda f, p, *a: jax.grad(lambda p: squared_norm(over_members(over_examples(f))(p, *a)))(
        ensemble(p)
    ),
    "grad of vmaps nested the other way": lambda f, p, *a: jax.grad(
        lambda p: squared_norm(over_examples(over_members(f))(p, *a))
    )(ensemble(p)),
    "remat": lambda f, p, *a: jax.grad(jax.checkpoint(f), (0, 1))(p, *a),
    "inside a scan": lambda f, p, xs, n: jax.grad(
        lambda p: jax.lax.scan(lambda c, _: (f(p, xs * jnp.tanh(c), n), None), 1.0, length=2)[0]
    )(p),
}


@pytest.mark.long
@pytest.mark.parametrize("name", TRANSFORMATIONS)
def test_transformation_equals_that_of_the_bare_scan(name, params):
    def transformed(**options):
        return jit(lambda *a: TRANSFORMATIONS[name](make_loss(**options), *a), options)(params, XS, LENGTHS)

    expected = transformed(**ORACLE)
    for backend in ("fused", "hoisted"):
        assert_close(transformed(backend=backend), expected)


def test_second_derivatives_do_not_divide_by_the_residuals_of_skipped_rows():
    def step(p, x, h):
        h = jnp.log(1 + jnp.exp(x @ p["w"] + h @ p["u"])) ** 0.5
        return h, h

    def second(**options):
        p, h = weights(w=(2, 3), u=(3, 3)), normal(3, 4, 3)
        ys, pull_back = jax.vjp(lambda p: fr.unroll(step, p, XS, h, lengths=LENGTHS, **options)[0], p)
        return jax.jvp(pull_back, (ys,), (jnp.ones_like(ys),))

    assert_close(jax.jit(lambda: second(backend="fused"))(), jax.jit(lambda: second(**ORACLE))())


@dataclasses.dataclass(frozen=True)
class DoubledGradient(fr.Cell):
    """h' = h + w x, with a backward pass that gives itself away."""

    def initial_state(self, params, x):
        return jnp.zeros_like(x)

    def forward(self, params, x, state):
        h = state + params * x
        return (h, h), x

    def backward(self, params, residuals, cotangents):
        dh = cotangents[0] + cotangents[1]
        return 2 * (dh * residuals).sum(), dh * params, dh


def test_grad_runs_the_handwritten_pass(backend):
    def gradient(wrap=lambda f: f, layer=DoubledGradient(), **options):
        run = wrap(lambda w, xs: fr.unroll(layer, w, xs, **options)[1])
        return jax.jit(jax.grad(lambda w: run(w, XS).sum()))(1.5)

    assert_close(gradient(backend=backend, backward="autodiff"), XS.sum())
    assert_close(gradient(backend=backend), 2 * XS.sum())
    assert_close(gradient(lambda f: jax.vmap(f, (None, 0)), backend=backend), 2 * XS.sum())
    assert_close(gradient(backend=backend, checkpoint=2, lengths=[5] * 4, key=jax.random.key(0)), 2 * XS.sum())
    assert_close(gradient(layer=fr.with_states(DoubledGradient()), backend=backend), 2 * XS.sum())


def test_a_subclass_that_changes_the_step_loses_the_inherited_backward_pass():
    class Tripled(DoubledGradient):
        def step(self, params, x, state=None, *, key=None):
            return super().step(params, 3 * x, state)

    assert_close(jax.grad(lambda w: fr.unroll(Tripled(), w, XS)[1].sum())(1.5), 3 * XS.sum())


def test_a_step_may_close_over_tracers(backend):
    def loss(u, scale, **options):
        def step(_, x, h):
            h = jnp.tanh(scale * x + h @ u)
            return h, h

        return weighted_sum(fr.unroll(step, None, XS, jnp.ones((4, 2)), **options))

    def gradient(**options):
        each = jax.vmap(jax.grad(lambda *a: loss(*a, **options), (0, 1)), (None, 0))
        return jit(each, options)(normal(0, 2, 2), normal(1, 2))

    assert_close(gradient(backend=backend), gradient(**ORACLE))


@pytest.mark.long
@two_devices
@pytest.mark.parametrize("check_vma", [True, False])
def test_shard_map_with_replicated_parameters_and_no_state(params, backend, check_vma):
    mesh, rows = jax.make_mesh((2,), ("rows",), (jax.sharding.AxisType.Auto,)), jax.P("rows")

    def run(params, xs, lengths, **options):
        return fr.unroll(CELL, params, xs, lengths=lengths, **options)

    def gradient(run, **options):
        loss = jax.value_and_grad(lambda *a: weighted_sum(run(*a, **options)), (0, 1))
        return jit(loss, options)(params, XS, LENGTHS)

    sharded = jax.shard_map(
        lambda *a: run(*a, backend=backend),
        mesh=mesh,
        in_specs=(jax.P(), rows, rows),
        out_specs=rows,
        check_vma=check_vma,
    )
    assert_close(gradient(sharded), gradient(run, **ORACLE))


@two_devices
def test_shard_map_around_a_step_that_closes_over_replicated_weights(backend):
    mesh = jax.make_mesh((2,), ("rows",), (jax.sharding.AxisType.Auto,))

    def run(u, xs, **options):
        return fr.unroll(lambda _, x, h: (h, jnp.tanh(x + h @ u)), None, xs, jnp.ones((len(xs), 2)), **options)

    def gradient(run, **options):
        return jit(jax.grad(lambda *a: weighted_sum(run(*a, **options)), (0, 1)), options)(normal(0, 2, 2), XS)

    specs = {"in_specs": (jax.P(), jax.P("rows")), "out_specs": jax.P("rows")}
    sharded = jax.shard_map(lambda *a: run(*a, backend=backend, checkpoint=2), mesh=mesh, **specs)
    assert_close(gradient(sharded), gradient(run, **ORACLE))


@two_devices
@pytest.mark.parametrize("axis_type", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit], ids=str)
def test_a_sharded_batch_is_never_gathered(params, axis_type):
    def gradient(**options):
        return jit(jax.grad(lambda p, xs: squared_norm(fr.unroll(CELL, p, xs, **options)), (0, 1)), options)

    expected = gradient(**ORACLE)(params, XS)
    with jax.set_mesh(jax.make_mesh((2,), ("rows",), (axis_type,))):
        arguments = jax.device_put(params, jax.P()), jax.device_put(XS, jax.P("rows"))
        compiled = gradient().lower(*arguments).compile()
        assert "all-gather" not in compiled.as_text()
        assert_close(compiled(*arguments), expected)
        assert fr.unroll(CELL, *arguments)[0].sharding.spec[0] == "rows"
        assert "shard_map" in str(fr.explain(CELL, *arguments))


@pytest.mark.parametrize("shape", ["4, 5, 2", "b, t, 2"])
def test_an_exported_program_needs_no_native_code(params, shape):
    function = jax.jit(jax.value_and_grad(lambda p, xs, n: squared_norm(fr.unroll(CELL, p, xs, lengths=n))))
    sizes = jax.export.symbolic_shape(shape)
    exported = jax.export.export(function)(
        params, jax.ShapeDtypeStruct(sizes, XS.dtype), jax.ShapeDtypeStruct(sizes[:1], LENGTHS.dtype)
    )
    assert "custom_call @funcrnn" not in exported.mlir_module()
    assert_close(exported.call(params, XS, LENGTHS), function(params, XS, LENGTHS))


def test_disable_jit_shows_the_step_its_values():
    seen = []

    def step(_, x, h):
        seen.extend([] if isinstance(x, jax.core.Tracer) else [float(x[0])])
        return h + x, h + x

    with jax.disable_jit():
        assert fr.unroll(step, None, jnp.array([1.0, 2.0]), 0.0)[1] == 3
        assert fr.unroll(step, None, jnp.zeros(0), 5.0)[1] == 5
    assert seen == [1, 2]


def test_effects_in_a_step_happen_once_a_step():
    seen = []

    def step(_, x, h):
        jax.debug.callback(lambda x: seen.append(float(x[0])), x, ordered=True)
        return h + x, h + x

    assert fr.unroll(step, None, jnp.array([1.0, 2.0, 4.0]), 0.0, reverse=True)[1] == 7
    jax.effects_barrier()
    assert seen == [4, 2, 1]
    assert "side effects" in str(fr.explain(step, None, jnp.ones(3), 0.0))


def test_effects_in_a_backward_pass_happen_too():
    seen = []

    class Watched(DoubledGradient):
        def backward(self, params, residuals, cotangents):
            jax.debug.callback(lambda x: seen.append(float(x[0])), residuals, ordered=True)
            return super().backward(params, residuals, cotangents)

    jax.grad(lambda w: fr.unroll(Watched(), w, jnp.array([1.0, 2.0, 4.0]))[1])(1.0)
    jax.effects_barrier()
    assert seen == [4, 2, 1]


def test_checkify_sees_a_check_in_the_step():
    def step(_, x, h):
        checkify.check((x > 0).all(), "not positive")
        return h + x, h + x

    run = checkify.checkify(lambda xs: fr.unroll(step, None, xs, 0.0))
    assert run(jnp.array([1.0, 2.0]))[0].get() is None
    assert "not positive" in run(jnp.array([1.0, -2.0]))[0].get()


@pytest.fixture
def compilations():
    events = []

    def listener(event, *_, **__):
        events.extend([event] if event.endswith("backend_compile_duration") else [])

    jax.monitoring.register_event_duration_secs_listener(listener)
    yield events
    jax.monitoring.unregister_event_duration_listener(listener)


def test_a_second_call_compiles_nothing(params, compilations):
    def calls():
        _, state = fr.unroll(fr.lstm(3), params, XS[:3], fr.unroll(fr.lstm(3), params, XS[:3])[1])
        fr.unroll(fr.lstm(3), params, XS[:3], state, lengths=LENGTHS[:3])
        jax.grad(lambda p: fr.unroll(fr.lstm(3), p, XS[:3])[0].sum())(params)
        fr.unroll(lambda _, x, h: (h, jax.nn.relu(h + x)), None, XS, XS[:, 0], lengths=LENGTHS)

    calls()
    assert compilations
    compilations.clear()
    calls()
    assert not compilations


def test_a_returned_state_goes_back_in_without_a_new_trace():
    chex.clear_trace_counter()
    run = jax.jit(chex.assert_max_traces(lambda h: fr.unroll(lambda _, x, h: (h, h + x), None, XS, h)[1], 1))
    first = fr.unroll(lambda _, x, h: (h, h + x), None, XS, jnp.full((4, 2), 0.0))[1]
    assert_close(run(run(first)), 3 * XS.sum(1))


def test_a_closure_that_changes_between_calls_is_not_stale():
    held = {"array": np.ones(2, np.float32), "number": 1.0}

    def step(_, x, h):
        return h, h + held["number"] * held["array"] * x

    @dataclasses.dataclass
    class Mutable(fr.Cell):
        gain: float

        def step(self, params, x, state=None, *, key=None):
            return state, state + self.gain * x

    cell = Mutable(1.0)
    for number, array in [(1.0, 1.0), (2.0, 1.0), (2.0, 3.0)]:
        held.update(number=number, array=np.full(2, array, np.float32))
        cell.gain = number * array
        for layer in (step, fr.with_states(step), cell):
            assert_close(fr.unroll(layer, None, XS, jnp.zeros((4, 2)))[1], number * array * XS.sum(1))


@pytest.mark.parametrize("options", [{}, {"checkpoint": 7}, {"backend": "hoisted"}], ids=str)
def test_the_program_does_not_grow_with_the_length(params, options):
    def lines(steps):
        function = jax.grad(lambda p, xs: fr.unroll(CELL, p, xs, **options)[0].sum())
        return len(
            jax.jit(function).lower(params, jax.ShapeDtypeStruct((4, steps, 2), "float32")).as_text().splitlines()
        )

    # A short loop leaves large totals unsettled, and is never parallel in time, so both of these are long.
    assert lines(100 + 28 * 1000) == lines(100 + 28 * 10_000)
