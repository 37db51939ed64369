"""A step that decides by a norm gives the same bits when a gradient runs it again. See `graph/adaptive.py`."""

import functools

import jax
import jax.numpy as jnp
import pytest
from jax import lax

import funcrnn as fr
from funcrnn.engine import worth
from funcrnn.engine.graph.adaptive import must_be_repeatable
from funcrnn.engine.on_cpu import CpuLoop
from tests.support import assert_close, normal

STEPS = 60
FIELDS = {
    "a few numbers": ((3,), 20, lambda w, y: jnp.tanh(y @ w) @ w.T + jnp.stack([y[1], jnp.sin(y[0]), y[2] * y[0]])),
    "long sums": ((50,), 70, lambda w, y: jax.nn.softmax(y @ w) @ w.T * 9 + (y * y[::-1]).mean() + (y**2 + 1) ** 0.3),
    "large products": ((24, 130), 300, lambda w, y: jax.nn.gelu(y @ w) @ w.T),
}


def with_while_loop(step, state):
    return fr.while_loop(lambda state: state[0] < STEPS, step, state, max_steps=100)


def with_checkpoints(step, state):
    return fr.scan(lambda state, _: (step(state), None), state, length=STEPS, checkpoint=20)[0]


def plainly(step, state, steps=STEPS):
    return lax.scan(lambda state, _: (step(state), None), state, length=steps)[0]


def with_checkpoints_of_jax(step, state):
    return fr.accelerate(functools.partial(plainly, jax.checkpoint(lambda s: plainly(step, s, 20)), steps=3))(state)


def with_checkpoints_of_equinox(step, state):
    loop = pytest.importorskip("equinox.internal").while_loop
    options = {"max_steps": 100, "kind": "checkpointed"}
    return fr.accelerate(lambda state: loop(lambda state: state[0] < STEPS, step, state, **options))(state)


def with_while_loop_inside_a_scan(step, state):
    return plainly(functools.partial(with_while_loop, step), state, 1)


WAYS = [with_while_loop, with_checkpoints, with_checkpoints_of_jax, with_checkpoints_of_equinox]


def last_number(way, field, gain, w, y):
    """Its derivative by `gain` is the same number, as the backward pass has made it again."""

    def step(state):
        count, y, _ = state
        y = jnp.sin(3 * y + 2 * field(w, y))
        y = jnp.where(jnp.sqrt((y * y).mean()) < 0.7, y, 0.99 * y)
        return count + 1, y, gain * lax.stop_gradient(y).ravel()[0] + 0 * y.sum()

    return way(step, (0, y, jnp.float32(0)))[2]


def arguments_for(name):
    shape, width, _ = FIELDS[name]
    return jnp.float32(1), normal(0, shape[-1], width) / width**0.5, normal(1, *shape)


@pytest.mark.parametrize(
    ("way", "name"),
    [
        *((way, "a few numbers") for way in (*WAYS, with_while_loop_inside_a_scan)),
        (with_while_loop, "long sums"),
        (with_while_loop, "large products"),
        *(pytest.param(way, name, marks=pytest.mark.long) for way in WAYS[1:] for name in list(FIELDS)[1:]),
    ],
)
def test_a_chaotic_run_ends_in_the_same_bits_when_the_gradient_repeats_it(way, name):
    function = functools.partial(last_number, way, FIELDS[name][2])
    value, gradients = jax.jit(jax.value_and_grad(function, (0, 1, 2)))(*arguments_for(name))
    assert value == gradients[0] != 0


@pytest.mark.parametrize("name", FIELDS)
def test_sums_in_order_are_right(name):
    def value_and_gradients(way):
        def loss(w, y):
            def step(state):
                count, y = state
                y = 0.99 * y + 0.01 * FIELDS[name][2](w, y)
                return count + 1, jnp.where(jnp.linalg.norm(y) < 1e3, y, 0)

            return jnp.sin(way(step, (0, y))[1]).sum()

        return jax.jit(jax.value_and_grad(loss, (0, 1)))(*arguments_for(name)[1:])

    assert_close(value_and_gradients(with_while_loop), value_and_gradients(plainly), 1e-4)


@pytest.fixture
def built(monkeypatch):
    """The loops that are built as native code."""
    loops, build = [], CpuLoop.build
    monkeypatch.setattr(CpuLoop, "build", lambda self: loops.append(self._loop) or build(self))
    return loops


@pytest.mark.parametrize("way", WAYS)
def test_no_limit_on_length_parts_a_solve_from_its_gradient(way, built, monkeypatch):
    monkeypatch.setattr(worth, "MOST_OPERATIONS", 40)
    function = functools.partial(last_number, way, FIELDS["a few numbers"][2])
    value, gradients = jax.jit(jax.value_and_grad(function, (0, 1, 2)))(*arguments_for("a few numbers"))
    assert len(built) >= 2
    assert value == gradients[0] != 0


def test_training_with_checkpoints_and_clipping_keeps_its_fast_products(built):
    @jax.checkpoint
    def layer(w, h):
        return jax.nn.relu(jax.nn.standardize(h @ w))

    def update(w, x):
        gradient = jax.grad(lambda w: (layer(w, layer(w, x)) * x).sum())(w)
        norm = jnp.linalg.norm(gradient)
        return w - 0.01 * jnp.where(norm < 1, gradient, gradient / norm), None

    w, xs = normal(0, 8, 8), normal(1, STEPS, 4, 8)
    assert_close(jax.jit(lambda w: fr.scan(update, w, xs)[0])(w), lax.scan(update, w, xs)[0], 1e-4)
    assert [must_be_repeatable(loop) for loop in built] == [False]
