"""Each program takes a scan, and must give the same with `fr.scan` as with `lax.scan`: values, types and errors."""

import functools
import gc
import inspect
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, lax

import funcrnn as fr
from tests.support import assert_close, normal, weighted_sum

T = 50  # enough for "auto" to compile
W, H, XS = (np.asarray(normal(seed, *shape), "float32") for seed, shape in enumerate([(3,), (3,), (T, 3)]))
COMPILED = functools.partial(fr.scan, backend="compiled")


def smooth(scan, w=W, h=H, xs=XS, **options):
    return scan(lambda h, x: (jnp.sin(h * w / 4 + x), h.sum() * x), h, xs, **options)


def loss(scan, *arguments, **options):
    return weighted_sum(smooth(scan, *arguments, **options))


def described(leaf):
    aval = jax.typeof(leaf)
    return isinstance(leaf, jax.Array), aval.shape, aval.dtype, aval.weak_type, aval.sharding.spec


def assert_same(program, scan):
    actual, expected = program(scan), program(lax.scan)
    assert jax.tree.map(described, actual) == jax.tree.map(described, expected)

    def numbers(leaf):
        if jnp.issubdtype(jax.typeof(leaf).dtype, jax.dtypes.prng_key):
            return jax.random.key_data(leaf)
        return None if jax.typeof(leaf).dtype == jax.dtypes.float0 else (np.asarray(leaf).real, np.asarray(leaf).imag)

    assert_close(jax.tree.map(numbers, actual), jax.tree.map(numbers, expected))


def cases(programs):
    return pytest.mark.parametrize("program", programs.values(), ids=programs)


@cases(
    {
        "python scalars": lambda scan: scan(lambda c, _: ((c[0] + 1, c[1] / 2, not True), c), (0, 1.0, True), None, T),
        "a weak carry that is promoted": lambda scan: scan(lambda c, x: (c + x[0], c * 2), 0, XS),
        "float64 from NumPy": lambda scan: scan(lambda c, x: (c + x, 1.5), np.float64(1), np.arange(T) / 3),
        "a carry and an input that pass through": lambda scan: scan(
            lambda c, x: ((c[0], c[1], c[2] + x), (x, c[0], c[2])), (2.0, H, H), XS
        ),
        "carries that trade places": lambda scan: scan(lambda c, x: ((c[1], c[0] + x), c), (H, W), XS, reverse=True),
        "empty trees": lambda scan: scan(lambda c, x: ({"a": c["a"] + 1, "b": None}, ()), {"a": 0, "b": None}, (), T),
        "nothing at all": lambda scan: scan(lambda c, x: (None, None), None, None, T),
        "no carry": lambda scan: scan(lambda c, x: (c, (jnp.cumsum(x), 2)), None, XS),
        "no steps": lambda scan: smooth(scan, xs=XS[:0]),
        "one step": lambda scan: smooth(scan, xs=XS[:1]),
        "arrays with no elements": lambda scan: smooth(scan, W[:0], H[:0], XS[:, :0]),
        "one array with no elements": lambda scan: scan(
            lambda c, x: ((c[0] * 2, c[1] + c[0].sum() + x), c), (np.ones((0, 2)), H), XS
        ),
        "a length from NumPy, unrolled": lambda scan: smooth(scan, length=np.int64(T), unroll=True),
        "keys": lambda scan: scan(lambda k, _: tuple(jax.random.split(k)), jax.random.key(0), length=T),
        "narrow and complex types": lambda scan: scan(
            lambda c, x: ((c[0] * 3 + 1, c[1] + 0.5, c[2] * 1j + x), c), (np.int8(1), jnp.bfloat16(1), H * 1j), XS
        ),
    }
)
def test_results_and_types(program):
    assert_same(program, COMPILED)


def in_a_reference(scan):
    total = jax.new_ref(jnp.zeros(3))

    def step(h, x):
        total[...] += h
        return h / 2 + x, None

    return scan(step, H, XS), total[...]


def with_its_own_reference(h, x):
    own = jax.new_ref(h)
    own[0] = x[0]
    return own[...] / 2 + x, h


def by_callback(h, x):
    return jax.pure_callback(np.sin, jax.ShapeDtypeStruct((3,), "float32"), h + x), h


def with_a_float0_carry(scan):
    zeros = np.zeros(3, jax.dtypes.float0)
    return scan(lambda c, x: ((c[1], c[0], c[2] + x), c[0]), (zeros, zeros, H), XS)


def at_trace_time(scan):
    with jax.ensure_compile_time_eval():
        return float(loss(scan))


def not_jitted(scan):
    with jax.disable_jit():
        return scan(lambda c, x: (c + x if x[0] > 0 else c, c), H, XS[:3])


def collective(scan, h, xs):
    return scan(lambda h, x: (h / 2 + lax.pmean(h * x, "i") + lax.axis_index("i"), h), h, xs)


@cases(
    {
        "a reference outside": in_a_reference,
        "a reference inside": lambda scan: scan(with_its_own_reference, H, XS),
        "a reference to scan over": lambda scan: scan(lambda h, x: (h + x[...], h), H, jax.new_ref(jnp.asarray(XS))),
        "a callback": lambda scan: scan(by_callback, H, XS),
        "a float0 carry": with_a_float0_carry,
        "other keys": lambda scan: scan(
            lambda k, _: tuple(jax.random.split(k)), jax.random.key(0, impl="rbg"), None, T
        ),
        "float8": lambda scan: scan(lambda c, x: (c + x, c), jnp.float8_e5m2(1), XS[:, 0].astype(jnp.float8_e5m2)),
        "a collective": lambda scan: jax.vmap(collective, (None, 0, 1), axis_name="i")(scan, H, XS),
        "at trace time": lambda scan: jax.jit(lambda: at_trace_time(scan))(),
        "with jit disabled": not_jitted,
    }
)
def test_programs_that_generated_code_cannot_run(program):
    assert_same(program, fr.scan)


@jax.custom_vjp
def clipped(a):
    return a


clipped.defvjp(lambda a: (a, None), lambda _, g: (jnp.clip(g, -0.1, 0.1),))


@jax.custom_jvp
def fired(a):
    return (a > 0).astype(a.dtype)


fired.defjvp(lambda a, da: (fired(*a), da[0] / (1 + a[0] ** 2)))


def with_rules(scan, w):
    return weighted_sum(scan(lambda h, x: (clipped(h * w) / 2 + fired(h + x), h), H, XS))


def with_a_rule_that_closes_over(scan, w, scale):
    @jax.custom_jvp
    def bent(a):
        return jnp.sin(a)

    bent.defjvp(lambda a, da: (bent(*a), scale * da[0]))
    return weighted_sum(scan(lambda h, x: (bent(h * w + x), h), H, XS))


def with_a_while_loop(scan, w):
    def step(h, x):
        return lax.while_loop(lambda a: abs(a).max() > 1, lambda a: a / 2, h * w + x), h

    return scan(step, H, XS)


def with_a_counter(scan, n, h):
    (n, h), ys = scan(lambda c, x: ((c[0] + 1, c[1] / 2 + x * c[0]), c[1]), (n, h), XS)
    return weighted_sum((h, ys))


def nested(scan, w):
    def outer(h, scale):
        inner = functools.partial(smooth, scan, w * scale)
        return lax.cond(scale > 0, inner, lambda h: (h, jnp.zeros_like(XS)), h)

    return weighted_sum(scan(outer, H, XS[:, 0]))


def with_branches(scan, w):
    def step(h, x):
        return lax.cond(x[0] > 0, lambda h: jnp.sin(h * w + x), lambda h: jnp.tanh(h[:2].prod()) * x, h), h

    return weighted_sum(scan(step, H, XS))


def linear(scan, xs):
    return scan(lambda h, x: (h / 2 + x, h), jnp.zeros(3), xs)[1]


TRANSFORMED = {
    "grad": lambda scan: jax.grad(loss, (1, 2, 3))(scan, W, H, XS),
    "jvp": lambda scan: jax.jvp(functools.partial(smooth, scan), (W, H), (H, W)),
    "linearize": lambda scan: jax.linearize(functools.partial(smooth, scan), W)[1](H),
    "hessian": lambda scan: jax.hessian(loss, 1)(scan, W),
    "grad of grad": lambda scan: jax.grad(lambda w: jax.grad(loss, 1)(scan, w) @ H)(W),
    "jacrev": lambda scan: jax.jacrev(lambda w: smooth(scan, w)[0])(W),
    "linear_transpose": lambda scan: jax.linear_transpose(functools.partial(linear, scan), XS)(XS),
    "a python scalar": lambda scan: jax.grad(lambda a: scan(lambda c, _: (c * a, c), 1.0, None, T)[0])(W[0] + 1),
    "vmap of the closure": lambda scan: jax.vmap(functools.partial(smooth, scan), 1)(XS.T),
    "vmap in vmap": lambda scan: jax.vmap(lambda h: jax.vmap(lambda w: smooth(scan, w, h))(XS[:2]))(XS[2:7]),
    "vmap over nothing": lambda scan: jax.vmap(functools.partial(smooth, scan))(XS[:0]),
    "jax.checkpoint": lambda scan: jax.grad(jax.checkpoint(functools.partial(loss, scan)))(W),
    "custom rules": lambda scan: jax.value_and_grad(with_rules, 1)(scan, W),
    "an integer carry": lambda scan: jax.grad(with_a_counter, (1, 2), allow_int=True)(scan, 1, H),
    "jvp of a while loop": lambda scan: jax.jvp(functools.partial(with_a_while_loop, scan), (W,), (H,)),
    "in a scan and a cond": lambda scan: jax.grad(nested, 1)(scan, W),
    "grad of a cond": lambda scan: jax.grad(with_branches, 1)(scan, W),
    "in a while loop": lambda scan: lax.while_loop(
        lambda c: c[0] < 2, lambda c: (c[0] + 1, smooth(scan, h=c[1])[0]), (0, H)
    ),
}


@pytest.mark.long
@cases(TRANSFORMED)
def test_transformations(program):
    with jax.checking_leaks():
        assert_same(lambda scan: jax.jit(functools.partial(program, scan))(), COMPILED)


@cases({name: TRANSFORMED[name] for name in ("grad", "jvp", "vmap of the closure")})
def test_transformations_with_no_jit_around_them(program):
    assert_same(program, fr.scan)


@pytest.mark.skipif(jax.__version_info__ >= (0, 11), reason="later versions of `lax.scan` refuse it too")
def test_a_derivative_rule_that_closes_over_a_tracer():
    def program(scan):
        return jax.jit(lambda scale: jax.grad(with_a_rule_that_closes_over, 1)(scan, W, scale))(0.3)

    assert_same(program, fr.scan)


@pytest.mark.parametrize("checkpoint, reverse", [(True, False), (5, True), (100, False)])
def test_checkpoint_changes_no_result(checkpoint, reverse):
    def program(scan):
        return jax.jit(jax.value_and_grad(functools.partial(loss, scan, reverse=reverse), (0, 1, 2)))(W, H, XS)

    assert_same(program, functools.partial(COMPILED, checkpoint=checkpoint))


def test_float64(float64):
    def program(scan):
        return scan(lambda c, x: ((c[0] + 1, c[1] * 0.9 + x / 3), c), (2**40, 0.1), XS[:, 0].astype("float64"))

    assert_same(program, COMPILED)
    assert_close(program(COMPILED), program(lax.scan), 1e-14)


def with_a_64_bit_clock(scan, xs):
    def step(time, x):
        return time + x.astype(jnp.float64) * 1e-9, ((time - 1) * 1e9).astype(jnp.float32)

    with jax.enable_x64():
        return scan(step, jnp.ones(3, jnp.float64), xs)[1]


@cases(
    {
        "plain": lambda scan: with_a_64_bit_clock(scan, XS),
        "grad": lambda scan: jax.grad(lambda xs: with_a_64_bit_clock(scan, xs).sum())(XS),
        "jvp": lambda scan: jax.jvp(jax.jit(functools.partial(with_a_64_bit_clock, scan)), (XS,), (XS,)),
        "vmap": lambda scan: jax.vmap(jax.jit(functools.partial(with_a_64_bit_clock, scan)))(np.stack([XS, -XS])),
    }
)
def test_float64_in_one_part_of_a_program(program):
    assert_same(lambda scan: jax.jit(lambda: program(scan))(), COMPILED)


def test_each_draw_keeps_the_threefry_setting_that_it_was_traced_under():
    def draws(key):
        with jax.threefry_partitionable(False):
            older = jax.random.split(key)[0], jax.random.uniform(key, (3,)), jax.random.gamma(key, 2.0)
        return older[0], (*older[1:], jax.random.uniform(key, (3,)))

    assert_same(lambda scan: scan(lambda key, _: draws(key), jax.random.key(0), length=T), COMPILED)


def test_strict_promotion():
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        step = lambda h, x: (lax.cumsum(h * x) / 2 + lax.sort(h), lax.argmax(h, 0, "int32"))  # noqa: E731
        assert_same(lambda scan: jax.jit(jax.vmap(lambda h: scan(step, h, XS)))(XS[:2]), COMPILED)


@cases(
    {
        "no function": lambda scan: scan(None, H, XS),
        "no pair": lambda scan: scan(lambda h, x: (h, h, h), H, XS),
        "a carry that changes shape": lambda scan: scan(lambda h, x: (h[:2], h), H, XS),
        "a carry that changes type": lambda scan: scan(lambda n, x: (n + x[0], n), np.int32(0), XS),
        "no length": lambda scan: scan(lambda h, x: (h, h), H),
        "two lengths": lambda scan: smooth(scan, length=3),
        "a scalar input": lambda scan: smooth(scan, xs=1.0),
        "a string": lambda scan: smooth(scan, h="h"),
        "a negative unroll": lambda scan: smooth(scan, unroll=-1),
        "a traced length": lambda scan: jax.jit(lambda n: scan(lambda h, x: (h, h), H, None, n))(3),
        "a branch on the carry": lambda scan: scan(lambda h, x: (h if h[0] else x, h), H, XS),
        "grad of a while loop": lambda scan: jax.grad(lambda w: with_a_while_loop(scan, w)[0].sum())(W),
        "jvp of a custom_vjp": lambda scan: jax.jvp(functools.partial(with_rules, scan), (W,), (H,)),
    }
)
def test_errors(program):
    def error_of(scan):
        with pytest.raises((TypeError, ValueError, IndexError)) as caught:
            program(scan)
        return caught.type, str(caught.value).partition("\n")[0]

    assert error_of(fr.scan) == error_of(lax.scan)


@jax.custom_vjp
def penalised(a):
    return a


penalised.defvjp(lambda a: (a, a), lambda a, g: (g + a,))


@pytest.mark.parametrize("used", [False, True])
def test_a_rule_that_leads_to_a_state_is_called_only_if_a_gradient_reaches_that(used):
    def loss(scan, xs):
        (last, _), ys = scan(lambda s, x: ((s[1] / 2, penalised(x)), jnp.where(s[0] > 0, x, 2 * x)), (H, W), xs)
        return weighted_sum((ys, last) if used else ys)

    assert_close(*(jax.jit(jax.grad(functools.partial(loss, scan)))(XS) for scan in (fr.scan, lax.scan)))


@pytest.mark.parametrize("members", ["none", "inside", "outside"])
def test_a_rule_that_leads_only_to_an_unused_output_is_not_called(members):
    def program(scan):
        def loss(w):
            last, (_, used) = scan(lambda h, x: (jnp.tanh(h * w + x), (penalised(h), penalised(h * x))), H, XS)
            return weighted_sum((last, used))

        several = jnp.stack([W, -W])
        if members == "inside":
            return jax.grad(lambda ws: jax.vmap(loss)(ws).sum())(several)
        return jax.vmap(jax.grad(loss))(several) if members == "outside" else jax.grad(loss)(W)

    assert_close(jax.jit(lambda: program(fr.scan))(), jax.jit(lambda: program(lax.scan))())


@pytest.mark.parametrize("used", [False, True])
@pytest.mark.parametrize("around", ["checkpoint", "cond", "scan", "own"])
def test_an_idle_rule_is_found_in_a_body_that_has_other_results(around, used):
    def plain(s, x):
        h, total = s
        return (jnp.tanh(h * W + x + (total > 0)), total / 2 + penalised(h * x)), (h, penalised(x))

    def loss(scan, xs):
        step = {
            "checkpoint": jax.checkpoint(plain),
            "cond": lambda s, x: lax.cond(x[0] > 0, plain, lambda s, x: plain(s, -x), s, x),
            "scan": lambda s, x: lax.scan(plain, s, jnp.stack([x, x * x])),
            "own": lambda s, x: scan(plain, s, jnp.stack([x, x * x])),
        }[around]
        (_, total), (ys, _) = scan(step, (H, W), xs)
        return weighted_sum((ys, total) if used else ys)

    assert_close(*(jax.jit(jax.grad(functools.partial(loss, scan)))(XS) for scan in (COMPILED, lax.scan)))


def test_side_effects_happen_in_order():
    seen = []
    fr.scan(lambda n, _: (n + 1, jax.debug.callback(seen.append, n, ordered=True)), 0, length=T)
    jax.effects_barrier()
    assert seen == list(range(T))


def on_two_devices(kind):
    return jax.make_mesh((2,), ("rows",), (kind,), devices=jax.devices("cpu")[:2])


def rows_and_clock(scan, w, h, xs):
    """The clock is the same on every device, and so are the weights."""
    (h, clock), ys = scan(lambda c, x: ((jnp.sin(c[0] * w + x), c[1] + 1), c[0] * c[1]), (h, 0.0), xs)
    return h, clock, ys


def sharded_gradient(function):
    """A jitted function, and arguments whose rows are to be shared out."""

    def total(*arguments):
        return sum(jnp.sum(leaf**2) for leaf in function(*arguments))

    return jax.jit(jax.value_and_grad(total, (0, 1, 2))), (W, XS[:4], np.asarray(normal(5, T, 4, 3)))


SPECS = P(), P("rows"), P(None, "rows")


@pytest.mark.parametrize("check_vma", [True, False])
def test_shard_map_runs_generated_code_on_each_device(check_vma):
    def program(scan):
        mesh, out_specs = on_two_devices(jax.sharding.AxisType.Auto), (P("rows"), P(), P(None, "rows"))
        function, arguments = sharded_gradient(
            jax.shard_map(
                functools.partial(rows_and_clock, scan),
                mesh=mesh,
                in_specs=SPECS,
                out_specs=out_specs,
                check_vma=check_vma,
            )
        )
        return function(*arguments)

    assert_same(program, COMPILED)


@pytest.mark.parametrize("by_row", [False, True])
@pytest.mark.parametrize("kind", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
def test_sharded_arrays(kind, by_row):
    def program(scan):
        mesh, function = on_two_devices(kind), functools.partial(rows_and_clock, scan)
        function, arguments = sharded_gradient(jax.vmap(function, (None, 0, 1)) if by_row else function)
        with jax.set_mesh(mesh):
            results = function(*map(jax.device_put, arguments, SPECS))
        return results

    assert_same(program, fr.scan)


@pytest.mark.parametrize("shape", [f"{T}, 3", "t, 3"])
def test_an_exported_program_needs_no_funcrnn(shape):
    def program(scan):
        function = jax.jit(lambda xs: jax.value_and_grad(lambda w: smooth(scan, w, xs=xs)[1].sum())(W))
        exported = jax.export.export(function)(jax.ShapeDtypeStruct(jax.export.symbolic_shape(shape), "float32"))
        assert "custom_call @funcrnn" not in exported.mlir_module()
        return exported.call(XS)

    assert_same(program, fr.scan)


def test_a_closure_that_changes_is_seen():
    def program(scan):
        w, places, results = W.copy(), np.array([1, 2, 0]), []
        for factor in (0.5, 0.25):
            results.append(scan(lambda h, x: (h[places] * w * factor + x, None), H, XS)[0].block_until_ready())  # noqa: B023
            w, places = w[::-1].copy(), places[::-1].copy()
        return results

    assert_same(program, fr.scan)


def test_no_array_is_kept_alive():
    def run():
        arrays = [jnp.array(array) for array in (W, H, XS)]
        jax.block_until_ready((smooth(fr.scan, *arrays), jax.grad(loss, 1)(fr.scan, *arrays)))
        return [weakref.ref(array) for array in arrays]

    references = run()
    gc.collect()
    assert [reference() for reference in references] == [None] * 3


def test_auto_compiles_a_long_loop_and_leaves_a_short_one_to_jax():
    def text(scan, steps):
        return jax.jit(lambda xs: smooth(scan, xs=xs)).lower(XS[:steps]).as_text()

    assert "funcrnn_generated_loop" in text(fr.scan, T)
    assert text(fr.scan, 3) == text(lax.scan, 3)


def test_an_iterative_solver_is_compiled():
    def solving(scan, w):
        def step(h, x):
            h, _ = jax.scipy.sparse.linalg.cg(lambda v: (2 + w * w) * v + v.sum(), jnp.tanh(h) + x, maxiter=6)
            return h, h

        return weighted_sum(scan(step, H, XS))

    ours, theirs = (jax.jit(jax.value_and_grad(functools.partial(solving, scan)))(W) for scan in (COMPILED, lax.scan))
    assert_close(ours, theirs)


def line_of(function, offset):
    return f"({__file__}:{inspect.getsourcelines(function)[1] + offset})"


def test_explain_names_the_line_and_what_to_write():
    def step(a, x):
        a = jnp.tanh(a + x)
        return a.at[0].apply(jnp.cos), None

    report = fr.explain_scan(step, jnp.eye(3), jax.ShapeDtypeStruct((T, 3), "float32"))
    assert (report.forward, report.backward) == ("scan", "scan")
    assert report.reasons[0].startswith("step: `scatter") and f"{line_of(step, 2)}; write `a.at" in report.reasons[0]
    with pytest.raises(ValueError, match=r'backend="compiled" cannot run this step: `scatter'):
        COMPILED(step, jnp.eye(3), XS)


def test_explain_names_the_line_inside_an_inner_loop():
    def step(a, x):
        def turn(_, a):
            return (a + x).at[0].apply(jnp.cos)

        return lax.fori_loop(0, 2, turn, a), None

    assert line_of(step, 2) in fr.explain_scan(step, jnp.eye(3), XS).reasons[0]


def test_explain_names_the_line_whose_gradient_is_in_the_way():
    def step(h, x):
        h = h + x
        return lax.reduce_window(h, -np.inf, lax.max, (2,), (1,), "SAME"), None

    report = fr.explain_scan(step, H, XS)
    assert (report.forward, report.backward) == ("fused", "scan")
    assert line_of(step, 2) in report.reasons[0]


def test_a_step_that_prints_is_native_code():
    def step(h, x):
        jax.debug.print("{}", h)
        return h + x, None

    assert fr.explain_scan(step, H, XS).forward == "fused"


def test_explain_reports_generated_code():
    report = fr.explain_scan(lambda h, x: (jnp.sin(h + x), h), H, XS)
    assert not report.reasons and report.loops[0].compiled == (True, True)
