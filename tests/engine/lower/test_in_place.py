"""A step that writes a few places of a carried table costs those places, however the write is guarded."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import funcrnn as fr
from funcrnn.engine.graph.jaxprs import trace
from funcrnn.engine.graph.loop import Loop
from funcrnn.engine.lower.loop import TensorLowering
from funcrnn.engine.passes.reuse import without_copies
from funcrnn.engine.program import tensors as ir
from tests.engine import tensors_oracle
from tests.engine.targets.c.steps import in_xla
from tests.support import assert_close, normal

STEPS, MEMBERS, WIDTH = 6, 3, 2


# Each takes a table, a row of it and a number, and gives the next table and an output.
def under_where(table, i, x):
    return jnp.where(x > 0, table.at[i].set(x), table), x


def under_cond(table, i, x):
    return lax.cond(x > 0, lambda t: t.at[i].set(t[i - 1] + 1), lambda t: t, table), x


def chosen_by_cond(table, i, x):
    new = lax.dynamic_update_slice(table, jnp.full((2, WIDTH), x), (i, 0))
    return lax.cond(x > 0, lambda: new, lambda: table), new[i + 1].sum()


def under_switch(table, i, x):
    def scaled(t):
        t = t.at[i].mul(x)
        return t.at[i + 1].set(t[i]), t[i, 0]

    return lax.switch(i % 3, [scaled, lambda t: (t, t[0, 0]), lambda t: (t.at[i, 1].add(x), t[i, 1])], table)


def nested_guards(table, i, x):
    def inner(t):
        return lax.cond(i % 2 == 0, lambda: jnp.where(x < 1, t.at[i].add(x), t.at[2].set(-x)), lambda: t)

    return lax.cond(x > -1, inner, lambda t: t.at[0].set(x), table), x


def old_rows_read_afterwards(table, i, x):
    new = table.at[i].add(x)
    return new, table[jnp.where(new[i, 0].real > 0, i, 0)].sum() + table[0, 0] * new[1, 1]


def rows_that_meet(table, i, x):
    new = table.at[jnp.stack([i, 3, i, 10**6])].add(x)
    return jnp.where(new[i, 0] > 0, new, table), new[3, 1]


def _smeared(table, i):
    return lax.fori_loop(0, 3, lambda k, t: t.at[i + k % 2].add(t[i + 1] / 2), table)


def in_an_inner_scan(table, i, x):
    return _smeared(table, i), table[i, 0]


def inner_scan_under_cond(table, i, x):
    return lax.cond(x > 0, _smeared, lambda t, _: t, table, i), x


def in_an_inner_while(table, i, x):
    def turn(state):
        k, t = state
        return k + 1, lax.cond(k != 1, _smeared, lambda t, _: t, t, i + k)

    return lax.while_loop(lambda state: state[0] < i % 4, turn, (0, table))[1], x


def trial_that_is_kept_or_not(table, i, x):
    def turn(state):
        k, t = state
        return k + 1, t.at[i].add(x).at[k].mul(-1)

    new = lax.while_loop(lambda state: state[0] < i % 4, turn, (0, table))[1]
    return jnp.where(new[i, 0] > 0, new, table), new[0, 0]


def rarely_reset(table, i, x):
    return jnp.where(x > 100, 0, table).at[i].set(x), x


def rarely_scaled(table, i, x):
    return lax.cond(x > 100, lambda t: t / 2, lambda t: t, table), table[i, 0]


GUARDED = [under_where, under_cond, chosen_by_cond, under_switch, nested_guards, old_rows_read_afterwards]
GUARDED += [rows_that_meet, in_an_inner_scan, inner_scan_under_cond, in_an_inner_while, trial_that_is_kept_or_not]
CASES = {
    **{update.__name__: (update, ()) for update in [*GUARDED, rarely_reset, rarely_scaled]},
    **{f"{update.__name__}, mapped": (jax.vmap(update), (MEMBERS,)) for update in GUARDED},
}


def two_tables(update):
    def step(tables, now):
        first, y = update(tables[0], *now)
        second, y = update(tables[1], now[0] + 1, y)
        return (first, second), y

    return step


def arguments_for(members, rows, steps=STEPS):
    places = np.random.default_rng(0).integers(0, 12, (steps, *members), np.int32)
    tables = tuple(normal(seed, *members, rows, WIDTH) for seed in (1, 2))
    return tables, (places, normal(3, steps, *members))


def in_the_oracle(step, tables, xs):
    """The results of the step's program, and the points of its nests that ran inside the loop."""
    counts = []

    def flat_step(first, second, *now):
        return jax.tree.leaves(step((first, second), now))

    def backend(operands, steps, lengths):
        program = without_copies(lowering.program)
        shapes = [[steps if size is None else size for size in buffer.shape] for buffer in program.results]
        results = [np.zeros(shape, buffer.dtype) for shape, buffer in zip(shapes, program.results, strict=True)]
        arrays = dict(zip((*program.operands, *program.results), (*map(np.asarray, operands), *results), strict=True))
        run_nest = tensors_oracle._run_nest

        def counting(nest, *rest):
            counts.append(0 if nest in program.body else math.prod(axis.extent for axis in nest.axes))
            run_nest(nest, *rest)

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(tensors_oracle, "_run_nest", counting)
            tensors_oracle.run(program.body, arrays, {ir.STEPS: steps})
        return list(map(jnp.asarray, results))

    body = trace(flat_step, [*tables, *(x[0] for x in xs)])
    loop = Loop(body, 0, 2, x_axes=(0, 0), y_axes=(0,), rows=1, steps=len(xs[0]), reverse=False, backend="compiled")
    lowering = TensorLowering(loop)
    *last, ys = lowering.run(backend, lowering.loop, *tables, *xs)
    return (tuple(last), ys), sum(counts)


@pytest.mark.long
@pytest.mark.parametrize("name", CASES)
def test_a_step_costs_less_than_one_pass_over_a_table(name):
    update, members = CASES[name]
    step, (tables, xs) = two_tables(update), arguments_for(members, rows=20_000)
    results, points = in_the_oracle(step, tables, xs)
    assert_close(results, in_xla(functools.partial(lax.scan, step), tables, xs))
    assert 0 < points < tables[0].size / 4


def test_the_count_sees_a_copy():
    step = two_tables(lambda table, i, x: (table[::-1].at[i].set(x), x))
    tables, xs = arguments_for((), rows=20_000)
    assert in_the_oracle(step, tables, xs)[1] > STEPS * tables[0].size


@pytest.mark.long
@pytest.mark.parametrize(("members", "dtype"), [((), "float32"), ((MEMBERS,), "float32"), ((), "complex64")])
def test_generated_code_with_tables_so_small_that_journals_overflow(members, dtype):
    def all_of_them(table, i, x):
        for update in GUARDED if dtype == "float32" else [under_where, old_rows_read_afterwards, inner_scan_under_cond]:
            table, y = update(table, i, x)
            i, x = i + 1, jnp.sin(y.real + x)
        return jnp.where(x > 0.9, 0.5, table), x

    def step(table, now):
        return (jax.vmap(all_of_them) if members else all_of_them)(table, *now)

    (table, _), xs = arguments_for(members, rows=64, steps=12)
    actual = in_xla(functools.partial(fr.scan, step, backend="compiled"), table.astype(dtype), xs)
    assert_close(actual, in_xla(functools.partial(lax.scan, step), table.astype(dtype), xs), 1e-4)
