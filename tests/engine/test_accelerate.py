import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import funcrnn as fr
from tests.engine.fuzz.nesting import NESTINGS
from tests.support import assert_close, normal

XS = normal(0, 60, 4)


def smoothed(gain):
    return lax.scan(lambda h, x: (jnp.sin(gain * h + x), None), jnp.zeros(4) * gain, XS)[0]


def halvings(x):
    return lax.while_loop(lambda s: s[0] > 1, lambda s: (s[0] / 2, s[1] + jnp.sin(s[0])), (x, 0 * x))[1]


def loops_left(function, *arguments):
    """How many loops XLA runs, and how many run as native code."""
    text = jax.jit(function).lower(*arguments).as_text()
    return text.count("stablehlo.while"), text.count("custom_call @funcrnn")


@pytest.mark.parametrize("jit", [lambda f: f, jax.jit], ids=["directly", "inside jit"])
@pytest.mark.parametrize("name", NESTINGS)
def test_a_loop_is_found_inside(name, jit):
    function = jit(lambda gain: NESTINGS[name](smoothed, gain))
    left, native = loops_left(fr.accelerate(function), 0.7)
    assert native and not left
    assert_close(fr.accelerate(function)(0.7), function(0.7))


@pytest.mark.long
@pytest.mark.parametrize("order", ["before", "after", "before, inside jit"])
@pytest.mark.parametrize("name", sorted(NESTINGS.keys() - {"while"}))
def test_gradients(name, order):
    def loss(gain):
        return NESTINGS[name](smoothed, gain).sum()

    inner = jax.jit(loss) if "jit" in order else loss
    gradient = fr.accelerate(jax.grad(inner)) if order == "after" else jax.grad(fr.accelerate(inner))
    assert_close(jax.jit(gradient)(0.7), jax.jit(jax.grad(loss))(0.7))
    left, native = loops_left(gradient, 0.7)
    assert name == "custom_jvp" or (native and not left)  # JAX itself splits the loop in such a rule.


@pytest.mark.parametrize("transform", [lambda f: f, jax.jacfwd], ids=["value", "jvp"])
@pytest.mark.parametrize("inside", [False, True])
def test_a_while_loop_under_vmap(transform, inside):
    starts, whole = jnp.array([0.5, 3, 1000]), lambda f: jax.vmap(transform(f))
    ours = fr.accelerate(whole(halvings)) if inside else whole(fr.accelerate(halvings))
    assert_close(jax.jit(ours)(starts), whole(halvings)(starts))
    assert loops_left(ours, starts)[0] == 0


def test_a_while_loop_has_the_error_that_it_has_in_jax():
    with pytest.raises(ValueError, match="Reverse-mode differentiation does not work"):
        jax.grad(fr.accelerate(halvings))(9.0)


def test_what_would_not_gain_is_left_exactly_as_it_was():
    def function(x):
        short = lax.scan(lambda h, _: (jnp.sin(h), None), x, length=3, unroll=2)[0]
        return jax.jit(jax.nn.relu)(short)

    assert str(jax.make_jaxpr(fr.accelerate(function))(1.0)) == str(jax.make_jaxpr(function)(1.0))


def test_an_inner_jit_keeps_its_name_and_its_donation():
    def donating(h):
        return h + smoothed(h[0])

    (call,) = jax.make_jaxpr(fr.accelerate(jax.jit(donating, donate_argnums=0)))(XS[0]).eqns
    assert (call.params["name"], call.params["donated_invars"][-1]) == ("donating", True)
    assert "funcrnn_loop" in str(call)


def test_a_jit_that_has_run_before_is_accelerated_too(monkeypatch):
    from funcrnn.engine import choose

    function, chosen, original = jax.jit(lambda gain: smoothed(gain)), [], choose.choose
    expected = function(0.7)
    monkeypatch.setattr(choose, "choose", lambda *arguments: chosen.append(1) or original(*arguments))
    for _ in range(3):
        assert_close(fr.accelerate(function)(0.7), expected)
    assert len(chosen) == 1


def test_python_runs_as_it_would_without():
    calls = []

    @fr.accelerate
    def function(gain, label, *, table):
        """Words."""
        calls.append(type(table))
        return {"label": label * 2, "large": bool(smoothed(gain)[0] > 5), "mean": table.mean(), "other": calls}

    result = function(0.7, "ab", table=np.arange(3.0))
    assert result == {"label": "abab", "large": False, "mean": 1, "other": [np.ndarray]}
    assert (function.__name__, function.__doc__) == ("function", "Words.")


def test_it_decorates_a_method():
    class Filter:
        gain = 0.7

        @fr.accelerate
        def run(self):
            return smoothed(self.gain)

    assert_close(Filter().run(), smoothed(0.7))


def test_it_decorates_a_method_of_a_flax_module():
    from flax import linen

    class Model(linen.Module):
        @fr.accelerate
        @linen.compact
        def __call__(self, gain):
            return linen.Dense(2)(smoothed(gain))

    ys, params = Model().init_with_output(jax.random.key(0), 0.7)
    assert_close(ys, smoothed(0.7) @ params["params"]["Dense_0"]["kernel"])


def test_types_are_kept():
    def function(x):
        return lax.scan(lambda h, _: (h * 0.5 + 1, h), x, length=99), lax.while_loop(lambda i: i < 9, jnp.cosh, x)

    assert jax.tree.map(jax.typeof, fr.accelerate(function)(1.0)) == jax.tree.map(jax.typeof, function(1.0))


def test_a_reference_inside_a_loop_is_left_to_jax():
    def function(x):
        total = jax.new_ref(x)
        lax.fori_loop(0, 99, lambda i, _: jax.ref.addupdate(total, ..., 1.0 * i), None)
        return total[...]

    assert jax.jit(fr.accelerate(function))(jnp.float32(1)) == 4852


def test_flax_state_may_change_inside():
    nnx = pytest.importorskip("flax.nnx", exc_type=Exception)
    layer = nnx.BatchNorm(4, rngs=nnx.Rngs(0))
    fr.accelerate(lambda layer: layer(XS))(layer)
    assert_close(layer.mean[...], 0.01 * XS.mean(0))


def test_equinoxs_own_primitives_are_compiled():
    loops = pytest.importorskip("equinox.internal")

    def loss(gain, stop):
        def body(s):
            return s[0] + 1, jnp.sin(gain * s[1]), s[2].at[s[0]].set(s[1])

        first = 0, 1.0, jnp.zeros(20)
        run = functools.partial(loops.while_loop, max_steps=20, buffers=lambda s: s[2], kind="checkpointed")
        return run(lambda s: s[0] < stop, body, first)[2].sum()

    ours, theirs = (jax.vmap(jax.grad(f), (None, 0)) for f in (fr.accelerate(loss), loss))
    assert_close(jax.jit(ours)(0.9, jnp.array([2, 17])), jax.jit(theirs)(0.9, jnp.array([2, 17])))
    assert loops_left(ours, 0.9, jnp.array([2, 17]))[0] == 0


def test_explain_has_a_row_for_each_loop():
    def function(gain, label):
        short = lax.fori_loop(0, 2, lambda _, h: jnp.sin(h), gain)
        return jax.jit(smoothed)(short), halvings(gain), label

    report = fr.accelerate(function).explain(jax.ShapeDtypeStruct((), "float32"), "text")
    assert [(row.forward, row.backward) for row in report.loops] == [("scan",) * 2, ("fused",) * 2, ("fused", "none")]
    assert f"{__file__}:{smoothed.__code__.co_firstlineno + 1}" in report.loops[1].name
    assert len(report.reasons) == 1 and "too short" in str(report)
    assert "No loop" not in str(report) and "No loop was found" in str(fr.accelerate(jnp.sin).explain(1.0))


def test_it_takes_a_function():
    with pytest.raises(TypeError, match="takes a function"):
        fr.accelerate(XS)
