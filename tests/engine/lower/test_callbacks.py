"""Callbacks run from the native loop as they do from `lax.scan`."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import io_callback

import funcrnn as fr
from tests.support import assert_close, normal

XS = normal(0, 12, 3)
COMPILED = functools.partial(fr.scan, backend="compiled")


def logged(program, scan):
    """What `program(scan, note)` returns, and the notes that it made."""
    notes = []

    def note(label, *arrays):
        notes.append((label, *(np.asarray(array).tolist() for array in arrays)))

    results = jax.block_until_ready(jax.jit(lambda: program(scan, note))())
    jax.effects_barrier()
    return results, notes


def assert_as_in_lax_scan(program, arranged=list):
    (actual, ours), (expected, theirs) = logged(program, COMPILED), logged(program, lax.scan)
    assert_close(actual, expected)
    assert theirs and arranged(ours) == arranged(theirs)


def test_ordered_callbacks_keep_their_order_in_the_loop_and_around_it():
    def program(scan, note):
        def say(label, *arrays):
            jax.debug.callback(functools.partial(note, label), *arrays, ordered=True)

        def step(carry, x):
            t, h = carry
            say("step")
            lax.cond(t % 3 == 1, lambda: say("branch", t, x > 0), lambda: None)
            lax.fori_loop(0, t % 2, lambda k, _: say("inner", k), None)
            return (t + 1, jnp.tanh(h + x)), h

        slow = lax.fori_loop(0, 200_000, lambda _, a: jnp.sin(a) + 1, XS[0, 0])
        say("before", slow > 0)
        results = scan(step, (0, XS[0]), XS)
        say("after")
        return results

    assert_as_in_lax_scan(program)


def test_a_callback_gives_the_next_state_and_may_use_jax():
    def program(scan, note):
        def counted(t):
            note("io", t)
            return 2 * t

        def pure(z, flags, narrow, empty):
            return jnp.exp(1j * z.real) + z.imag / 2, ~flags, narrow * 2, empty

        def step(carry, x):
            t, z = carry
            given = z + x, x > 0, x.astype("bfloat16"), x[:0]
            z, flags, narrow, _ = jax.pure_callback(pure, given, *given)
            return (io_callback(counted, t, t, ordered=True) % 7 + 1, z), (flags, narrow)

        return scan(step, (jnp.int32(1), jnp.zeros(3, "complex64")), XS)

    with jax.numpy_dtype_promotion("standard"):
        assert_as_in_lax_scan(program)


def test_each_member_of_a_vmap_calls_once_and_a_gradient_does_not_call_again():
    def program(scan, note):
        def loss(gain, xs):
            def step(h, x):
                jax.debug.callback(functools.partial(note, "x"), x)
                return jnp.tanh(gain * h + x), h

            return scan(step, 0.0, xs)[1].sum()

        return jax.vmap(jax.grad(loss), (None, 1))(0.5, XS)

    assert_as_in_lax_scan(program, sorted)


def test_a_print(capsys):
    def step(total, x):
        jax.debug.print("{} and {x}", total, x=x, ordered=True)
        return total + x, None

    COMPILED(step, 0, jnp.arange(3))
    jax.effects_barrier()
    assert capsys.readouterr().out.splitlines() == ["0 and 0", "0 and 1", "1 and 2"]


@pytest.mark.parametrize(
    ("callback", "message"),
    [
        (lambda t: int("seven"), "ValueError: invalid literal"),
        (lambda t: np.zeros(2, t.dtype), "Incorrect output shape"),
    ],
)
def test_an_exception_ends_the_loop_and_comes_out_as_in_jax(callback, message):
    def step(limit, t, _):
        return lax.cond(t == limit, lambda: jax.pure_callback(callback, t, t), lambda: t + 1), None

    kinds = []
    for scan in (lax.scan, COMPILED):
        run = jax.jit(lambda limit, scan=scan: scan(functools.partial(step, limit), jnp.int32(0), length=9)[0])
        with pytest.raises(Exception, match=message) as caught:
            run(4).block_until_ready()
        kinds.append(caught.type)
        assert run(-1) == 9
    assert kinds[0] is kinds[1]


def test_the_default_backend_compiles_a_step_with_a_callback():
    def step(h, x):
        lax.cond(h.sum() > 100, lambda: jax.debug.print("{}", h), lambda: None)
        return jnp.tanh(h + x), h

    assert "funcrnn_generated_loop" in jax.jit(lambda xs: fr.scan(step, xs[0], xs)).lower(normal(0, 200, 3)).as_text()
