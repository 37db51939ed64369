"""How a step with a matrix for each head is arranged: passes over the state, the order of axes, and the tasks."""

import math
import re

import jax
import jax.numpy as jnp
import pytest

import funcrnn as fr
from funcrnn.engine import on_cpu
from funcrnn.engine.passes import fuse
from funcrnn.engine.program import tensors as ir
from funcrnn.engine.targets import c
from tests.support import ORACLE, assert_close, normal, value_and_gradients

ROWS, STEPS, HEADS, SIZE, WIDTH = 3, 35, 2, 32, 24
PARAMS = normal(0, WIDTH, 2 * HEADS * SIZE) / 5, normal(1, HEADS * SIZE, WIDTH) / 8
XS, FIRST = normal(2, ROWS, STEPS, WIDTH), normal(3, ROWS, HEADS, SIZE, SIZE)


def step(params, x, s):
    k, v = (part.reshape(-1, HEADS, SIZE) for part in jnp.split(jnp.tanh(x @ params[0]), 2, -1))
    s = 0.9 * s + k[..., None] * v[..., None, :]
    q = jnp.sin(k)  # Made between the two uses of the state.
    return jnp.tanh(jnp.einsum("bhk,bhkv->bhv", q, s).reshape(len(x), -1) / 8) @ params[1], s


def lowered():
    loss = lambda *arguments: fr.unroll(step, *arguments, backend="compiled")[0].var()  # noqa: E731
    return jax.jit(jax.grad(loss, (0, 1))).lower(PARAMS, XS, FIRST)


@pytest.mark.parametrize("threads", [pytest.param(2, id="by rows"), pytest.param(6, id="by heads")])
def test_values_and_gradients(threads, monkeypatch):
    for module in (c, on_cpu):
        monkeypatch.setattr(module, "cores", lambda: threads)
    arguments = step, PARAMS, XS, FIRST
    options = {"lengths": jnp.array([STEPS, 17, 4])}
    expected = value_and_gradients(*arguments, **options, **ORACLE)
    assert_close(value_and_gradients(*arguments, **options, backend="compiled"), expected)


def test_the_forward_step_passes_over_the_state_once(monkeypatch):
    found, fused = [], fuse.fused
    monkeypatch.setattr(fuse, "fused", lambda *given, **named: found.append(fused(*given, **named)) or found[-1])
    for module in (c, on_cpu):
        monkeypatch.setattr(module, "cores", lambda: 1)
    lowered()
    forward = next(body for body in found if any(getattr(part, "per", 1) > 1 for part in body))
    (steps,) = (part for part in ir.walk(forward) if isinstance(part, ir.Repeat) and part.most)
    sizes = [math.prod(axis.extent for axis in nest.axes) for nest in ir.nests_of(steps.body)]
    assert sum(size >= SIZE * SIZE for size in sizes) == 1


def test_sequences_stay_in_the_callers_order():
    text = lowered().as_text()
    assert re.search(rf"tensor<{ROWS}x{STEPS}x{2 * HEADS * SIZE}x", text)
    assert not re.search(rf"tensor<{STEPS}x{ROWS}x", text)
