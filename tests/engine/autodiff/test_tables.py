"""The gradient of a few places of a large array costs those places, in time and in memory."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import funcrnn as fr
from funcrnn.engine import choose
from funcrnn.engine.graph.jaxprs import with_inner_nodes
from funcrnn.engine.graph.operations import INDEXING
from tests.support import assert_close, normal

STEPS, ROWS, WIDTH = 50, 700, 3
PLACES, XS = np.random.default_rng(0).integers(0, 9, STEPS, np.int32), normal(0, STEPS, WIDTH)
TABLE = normal(1, ROWS, WIDTH)

READS = {
    "a row": lambda table, i: table[i],
    "two rows": lambda table, i: table[i] * table[i + 1] - table[5],
    "a slice": lambda table, i: lax.dynamic_slice_in_dim(table, i * 90, 4).prod(0),
    "tokens": lambda table, i: table[jnp.stack([i, 3, i])].sum(0),
    "in a branch": lambda table, i: lax.switch(i % 3, [lambda: table[i], lambda: XS[0], lambda: jnp.sin(table[i + 1])]),
    "in a checkpoint": jax.checkpoint(lambda table, i: jnp.sin(table[i])),
    "in a loop": lambda table, i: lax.fori_loop(0, 3, lambda k, h: jnp.sin(h) * table[i + k], XS[0]),
}
WRITES = {
    "a ring": lambda line, i, x: line.at[i].set(x),
    "a window": lambda line, i, x: lax.dynamic_update_slice_in_dim(line, jnp.stack([x, -x]), i, 0),
    "taps that meet": lambda line, i, x: line.at[jnp.stack([i, 3, 2 * i])].set(jnp.stack([x, -x, x * x])),
    "under where": lambda line, i, x: jnp.where(x[0] > 0, line.at[i].set(x).at[i + 1].add(x), line),
    "either of two": lambda line, i, x: jnp.where(
        x[0] > 0, lax.dynamic_update_index_in_dim(line, x, i, 0), line.at[2].set(x)
    ),
    "under cond": lambda line, i, x: lax.cond(x[0] > 0, lambda: line.at[i].set(x * line[i + 1]), lambda: line),
}


def reading(read, scan, table, xs):
    return scan(lambda h, now: (jnp.tanh(h / 2 + now[1] * read(table, now[0])),) * 2, xs[0], (PLACES, xs))[1].sum()


def writing(write, scan, line, xs):
    def step(line, now):
        y = jnp.tanh(now[1] + line[now[0]] * line[now[0] + 1])
        return write(line, now[0], y), y

    line, ys = scan(step, line, (PLACES, xs))
    return ys.sum() + (line * TABLE).sum()


LOSSES = {
    **{name: functools.partial(reading, read) for name, read in READS.items()},
    **{name: functools.partial(writing, write) for name, write in WRITES.items()},
}


def whole_passes(loop):
    """The operations of a step that make a large array other than by changing a few places of one."""
    in_place = {*INDEXING, "cond", "scan"}
    nodes = with_inner_nodes(loop.body.upstream([*loop.next_carry, *loop.ys]))
    terms = [loop.body.producer[var].name for var in loop.sums]
    large = [node.name for node in nodes if any(var.aval.size >= TABLE.size for var in node.outputs)]
    return [name for name in large if name not in in_place] + sorted({*terms} - {"scatter-add", "add"})


@pytest.mark.parametrize("name", LOSSES)
def test_a_step_and_its_gradient_touch_only_their_places(name, monkeypatch):
    loops, original = [], choose.choose
    monkeypatch.setattr(choose, "choose", lambda loop, *rest: loops.append(loop) or original(loop, *rest))
    ours, theirs = (jax.jit(jax.grad(functools.partial(LOSSES[name], s), (0, 1))) for s in (fr.scan, lax.scan))
    assert_close(ours(TABLE, XS), theirs(TABLE, XS))

    forward, backward = loops
    assert whole_passes(forward.opened()) == whole_passes(backward.opened()) == []
    assert sum(math.prod(var.shape) for var in forward.ys) < 30 * WIDTH


@pytest.mark.parametrize("write", ["set", "add", "subtract"])
def test_a_write_to_the_whole_array_is_kept_only_where_it_is_chosen(write):
    def under_where(line, i, x):
        return jnp.where(x[0] > 0, getattr(line.at[:], write)(x).at[i].add(x), line)

    scans = functools.partial(fr.scan, backend="fused"), lax.scan
    losses = (functools.partial(writing, under_where, scan) for scan in scans)
    assert_close(*(jax.jit(jax.value_and_grad(loss, (0, 1)))(TABLE, XS) for loss in losses))


def test_members_of_a_vmap_share_the_gradient_of_their_table():
    def loss(table, **options):
        def cell(table, i, h):
            return (jnp.tanh(h / 2 + table[i]),) * 2

        def member(places):
            return fr.unroll(cell, table, places, jnp.zeros((2, WIDTH)), batched=True, **options)[0]

        return jax.vmap(member)(np.resize(PLACES, (5, 2, STEPS + 1))).sum()

    gradient = jax.jit(jax.grad(loss))
    assert f"5x{ROWS}x" not in gradient.lower(TABLE).as_text()
    assert_close(gradient(TABLE), jax.grad(loss)(TABLE, backend="scan", backward="autodiff"))
