"""Whole loops in the general kernel, forward and backward, against `lax.scan`."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import funcrnn as fr
from funcrnn.engine.graph.loop import SNAPSHOT_INTERVAL
from funcrnn.engine.targets.cuda import nvrtc
from funcrnn.engine.targets.cuda.device import A100
from funcrnn.engine.targets.cuda.tensors import stages
from tests.engine.targets.cuda.tensors.harness import general_kernels
from tests.support import UNOPTIMISED, assert_close

pytestmark = pytest.mark.usefixtures("machine", "compiler")


def kalman(p, belief, seen):
    def one(mean, spread, seen):
        mean, spread = p["move"] @ mean, p["move"] @ spread @ p["move"].T + jnp.eye(2)
        total, error = spread @ spread.T + jnp.eye(2), seen - mean
        gain = jnp.linalg.solve(total, spread).T
        return (mean + gain @ error, spread - gain @ spread), error @ error + jnp.linalg.slogdet(total)[1]

    return jax.vmap(one)(*belief, seen)


def oscillators(p, s, force):
    def slope(s):
        return jnp.stack([s[:, 1], force - p["k"][0] * jnp.sin(s[:, 0]) - p["k"][1] * s[:, 1]], -1)

    s = s + 0.1 * slope(s + 0.05 * slope(s))
    return s, s.max(-1)


def sampling(p, state, noise):
    h = jnp.tanh(state[0] @ p["hidden"] + p["table"][state[1].astype(int) % 11])
    token = (h @ p["head"] + noise).argmax(-1)
    return (h, token.astype(float)), (token, h)


def world_model(p, state, noise):
    h = jnp.tanh(state[0] + jax.nn.standardize(state[1] @ p["enter"]))
    logits = (h @ p["guess"]).reshape(noise.shape)
    chances = jax.nn.softmax(logits)
    drawn = jax.nn.one_hot((logits + noise).argmax(-1), 8) + chances - lax.stop_gradient(chances)
    return (h, drawn.reshape(len(h), -1)), h


def matrix_memory(p, s, x):
    s = jax.nn.sigmoid(p["keep"]) * s + x[:, :, None] * (x - jnp.einsum("bkv,bk->bv", s, x) / 17)[:, None]
    return s, jnp.einsum("bkv,bk->bv", s, jnp.cos(x))


def control(p, h, x):
    def turn(s, t):
        u = jnp.sin(s * p["w"] + t)
        return lax.cond(t > 0, jnp.flip, jnp.negative, u), u[x.argmax()]

    h, ys = lax.scan(turn, h, x)
    halvings = lax.while_loop(lambda c: c[0].max() > 0.1, lambda c: (c[0][::-1] / 2, c[1] + 1), (h, 0))[1]
    h = h.at[(3 * x).astype(int)].add(ys) / (1 + halvings)
    return h, jnp.sort(h)


# A step, and the shapes of its parameters, its state and its inputs.
LOOPS = {
    "kalman": (kalman, {"move": [2, 2]}, ([3, 2], [3, 2, 2]), [4, 3, 2]),
    "oscillators": (oscillators, {"k": [2]}, [37, 2], [5, 37]),
    "sampling": (sampling, {"table": [11, 21], "hidden": [21, 21], "head": [21, 11]}, ([2, 21], [2]), [4, 2, 11]),
    "world model": (world_model, {"enter": [24, 18], "guess": [18, 24]}, ([2, 18], [2, 24]), [3, 2, 3, 8]),
    "matrix memory": (matrix_memory, {"keep": [17]}, [2, 17, 17], [SNAPSHOT_INTERVAL + 2, 2, 17]),
    "control": (control, {"w": [9]}, [9], [3, 9]),
}


def drawn(shapes):
    rng = np.random.default_rng(0)
    return jax.tree.map(lambda s: rng.normal(0, 0.5, s).astype("f"), shapes, is_leaf=lambda s: isinstance(s, list))


def values_and_gradients(scan, name, members=0):
    step, *shapes = LOOPS[name]
    params, init, xs = drawn(tuple(shapes))

    def run(params, init, xs):
        return scan(functools.partial(step, params), init, xs)

    def loss(*arguments):
        values = (jax.vmap(run, (0, None, None)) if members else run)(*arguments)
        return sum(jnp.sin(leaf).sum() for leaf in jax.tree.leaves(values)), values

    if members:
        params = jax.tree.map(lambda a: a * np.linspace(0.5, 1, members, dtype="f").reshape(-1, *[1] * a.ndim), params)
    return jax.jit(jax.grad(loss, (0, 1, 2), has_aux=True), compiler_options=UNOPTIMISED)(params, init, xs)


@functools.cache
def expected(name, members=0):
    return values_and_gradients(lax.scan, name, members)


def check(name, members=0, backend="compiled", count=2, **arrangement):
    with general_kernels(**arrangement) as kernels:
        actual = values_and_gradients(functools.partial(fr.scan, backend=backend), name, members)
    assert_close(actual, expected(name, members), 5e-5)
    assert len(kernels) == count
    return kernels


@pytest.mark.long
@pytest.mark.parametrize(("name", "members", "rows"), [("kalman", 0, 3), ("oscillators", 2, 74)])
def test_a_thread_for_each_small_row(name, members, rows):
    for kernel in check(name, members):
        assert kernel.tasks.team == 1
        assert kernel.tasks.tiling.tasks >= rows
        report = nvrtc.compile_source(kernel.source.text, A100.architecture)[1]
        assert "warning" not in report
        assert re.findall(r"(\d+) bytes spill stores", report) == ["0"]


@pytest.mark.long
@pytest.mark.parametrize(("name", "backend", "count"), [("sampling", "fused", 1), ("world model", "compiled", 2)])
def test_a_block_for_each_large_row(name, backend, count):
    """A backward pass only reads where the `argmax` was, so with "fused" it may run in the row kernel."""
    for kernel in check(name, backend=backend, count=count):
        assert kernel.tasks.team > 1
        assert kernel.tasks.blocks >= 2


@pytest.mark.long
def test_a_matrix_state_is_made_again_from_snapshots_in_scratch_memory():
    _, backward = check("matrix memory", backend="fused", blocks_only=True, shared_bytes=2048)
    assert "snapshots" in [buffer.name for buffer in backward.tasks.tiling.program.operands]
    assert backward.source.scratch_bytes > SNAPSHOT_INTERVAL * 17 * 17 * 4


@pytest.mark.long
@pytest.mark.parametrize("blocks_only", [False, True])
def test_loops_branches_and_scatters_inside_a_step(blocks_only):
    assert {kernel.tasks.team > 1 for kernel in check("control", blocks_only=blocks_only)} == {blocks_only}


@pytest.mark.skipif(jax.default_backend() == "gpu", reason="a real race need not show")
def test_the_emulator_notices_missing_barriers(monkeypatch):
    monkeypatch.setattr(stages, "_differs", lambda *_: False)
    with pytest.raises(AssertionError, match="Not equal to tolerance"):
        check("sampling")
