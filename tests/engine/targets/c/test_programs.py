"""Generated code against the NumPy oracle, on the programs of whole loops, however they are cut into tasks."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import funcrnn as fr
from funcrnn.engine.graph.loop import SNAPSHOT_INTERVAL
from funcrnn.engine.program import tensors as ir
from funcrnn.engine.targets import c
from tests.engine import tensors_oracle
from tests.engine.targets.c.steps import in_xla
from tests.support import assert_close

STEPS = SNAPSHOT_INTERVAL + 2


def oscillators(w, s, x):
    s = jnp.stack([s[:, 1] + x, jnp.sin(s[:, 0] * w[0]) - w[1] * s[:, 1] / 4], -1) / 2
    return s, s.sum(-1)


def dense(w, h, x):
    h = jnp.tanh(h @ w / 6 + x)
    return h, jax.nn.softmax(h)


def memory(w, s, x):
    s = jax.nn.sigmoid(w) * s + x[..., None] * jnp.cos(x)[..., None, :]
    return s, jnp.einsum("bhk,bhkv->bhv", x, s)


def ring(w, h, x):
    def row(h, x):
        places = (4 * x).astype(int)
        return h.at[places].add(w * x) / 2, h.at[places].get(mode="fill", fill_value=1)

    return jax.vmap(row)(h, x)


def inner_loops(w, h, x):
    def turn(s, t):
        u = jnp.sin(s * w + t)
        return lax.cond(t > 0, jnp.flip, jnp.negative, u) / 2, u[x.argmax()]

    h, ys = lax.scan(turn, h, x)
    return (h + ys) / 2, ys


# A step, and the shapes of its weights, its state and one input.
LOOPS = {
    "rows along the lanes": (oscillators, (2,), (131, 2), (131,)),
    "a shared matrix": (dense, (37, 37), (7, 37), (7, 37)),
    "a matrix for each head": (memory, (19,), (3, 2, 19, 19), (3, 2, 19)),
    "computed places": (ring, (3,), (5, 7), (5, 3)),
    "inner loops": (inner_loops, (12,), (12,), (12,)),
}


@functools.cache
def programs_of(name):
    """The forward program and the backward one, each with its private buffers."""
    (step, w, h, x), found, build = LOOPS[name], [], c.CompiledLoop

    def loss(w, h, xs):
        return sum((a * a).sum() for a in fr.scan(functools.partial(step, w), h, xs, backend="compiled"))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(build, "build", lambda _: None)
        patch.setattr(build, "__call__", lambda self, _, __, lengths: blank_results(found[-1][0], lengths))
        patch.setattr(c, "CompiledLoop", lambda *arguments: found.append(arguments) or build(*arguments))
        jax.jit(jax.grad(loss, (0, 1, 2))).lower(*(jnp.zeros(shape) for shape in (w, h, (STEPS, *x))))
    assert len(found) == 2
    return found


def shape_of(buffer, length):
    return [length if size is None else size for size in buffer.shape]


def blank_results(program, lengths):
    return [np.zeros(shape_of(b, length), b.dtype) for b, length in zip(program.results, lengths, strict=True)]


def check(name, cores, monkeypatch):
    monkeypatch.setattr(c, "cores", lambda: cores)
    rng = np.random.default_rng(0)
    for program, *options in programs_of(name):
        operands = [rng.uniform(0.1, 0.9, shape_of(buffer, STEPS)) for buffer in program.operands]
        operands = [
            (a if b.dtype.kind == "f" else 3 * a // 1).astype(b.dtype)
            for a, b in zip(operands, program.operands, strict=True)
        ]
        lengths = [2 if buffer.name == "snapshots" else STEPS for buffer in program.results]
        expected = blank_results(program, lengths)
        arrays = dict(zip((*program.operands, *program.results), (*operands, *expected), strict=True))
        tensors_oracle.run(program.body, arrays, {ir.STEPS: STEPS})
        compiled = c.CompiledLoop(program, *options)
        compiled.build()
        with jax.enable_x64():
            actual = in_xla(functools.partial(compiled, steps=STEPS, lengths=lengths), operands)
        assert_close(with_totals_joined(program, actual), with_totals_joined(program, expected))


def with_totals_joined(program, arrays):
    """The second part of a settled total is what the first rounded away, so only their sum means anything."""
    settled = [np.float64(a) for a, b in zip(arrays, program.results, strict=True) if b.name == ir.SETTLED]
    others = [a for a, b in zip(arrays, program.results, strict=True) if b.name != ir.SETTLED]
    return others + [high + low for high, low in zip(settled[::2], settled[1::2], strict=True)]


@pytest.mark.parametrize("name", LOOPS)
def test_programs(name, monkeypatch):
    check(name, 3, monkeypatch)


def test_other_compilers_and_processors(each_compiler, monkeypatch):
    check("a shared matrix", 3, monkeypatch)
