"""What real programs do around their steps. Each twist turns a way to run a case into another such way.

The other options beside these: `forward_mode` takes `jax.jvp` for `jax.vjp`. `axis` is where a `vmap` has its axis.
`nesting` runs `lax.scan` inside those primitives under `fr.accelerate`, which is applied before the derivative if
`accelerated_first`. `as_while` runs the steps in `fr.while_loop`. A `long` case is judged against float64.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

BUFFER = 80


def twisted(case, run):
    for twist, is_on in (
        (_with_key, case.options.key),
        (_with_ignored_leaves, case.options.ignored),
        (_with_guarded_branch, case.options.guarded),
        (_with_buffer, case.options.buffer),
    ):
        run = functools.partial(twist, run) if is_on else run
    return run


def _rows(case):
    return case.batch if case.family == "unroll" else ()


def _summary(case, leaves):
    """One real number for each row."""
    parts = [jnp.real(leaf).astype(case.real).reshape(*_rows(case), -1) for leaf in leaves]
    return jnp.tanh(jnp.concatenate(parts, -1)).mean(-1)


def _adding(run, case, first, extra, step, params, state, xs, timing):
    """The run with one more part of the state, and one more output: `extra(part, params, new, x) -> (part, y)`."""

    def longer(params, state, x):
        new, ys = step(params, state[:-1], x)
        part, y = extra(state[-1], params, new, x)
        return [*new, part], [*ys, y]

    return run(case, longer, params, [*state, first], xs, timing)


def _with_key(run, case, *arguments):
    def draw(key, *_):
        key, own = jax.random.split(key)
        return key, jax.random.uniform(own, (3,))

    state, ys = _adding(run, case, jax.random.key(0, impl=case.options.key), draw, *arguments)
    return [*state[:-1], jax.random.key_data(state[-1])], ys


def _with_ignored_leaves(run, case, *arguments):
    """A part of the state and an output whose slopes are NaN, and which nothing reads."""

    def singular(total, value):
        return total + jnp.sqrt((value - lax.stop_gradient(value)) ** 2), jnp.log(value - value)

    def log(total, params, new, _):
        if case.options.ignored == "plainly":
            return singular(total, _summary(case, new))
        return lax.cond(params["unused"] > -1, singular, lambda *pair: pair, total, _summary(case, new))

    state, ys = _adding(run, case, jnp.zeros(_rows(case), case.real), log, *arguments)
    return state[:-1], ys[:-1]


def _refusing(value):
    assert value > 0, "a branch ran that was not taken"
    return np.sqrt(value)


def _with_guarded_branch(run, case, *arguments):
    """A callback that raises outside its guard. It depends on the inputs alone, so it may leave the loop."""

    def call(value):
        return jax.pure_callback(_refusing, jax.ShapeDtypeStruct((), case.real), value, vmap_method="sequential")

    def guarded(total, params, _, x):
        value = lax.stop_gradient(_summary(case, x or [params["unused"]]))
        root = lax.cond(value > 0.01, call, jnp.zeros_like, value)
        return total / 2 + root, root

    return _adding(run, case, jnp.zeros((), case.real), guarded, *arguments)


def _with_buffer(run, case, step, params, *rest):
    """A long array of which a step touches a few places. Its last element counts the steps."""
    kind, table = case.options.buffer, jnp.cos(params["unused"] + np.arange(BUFFER, dtype=case.real))

    def for_a_row(line, value):
        count = lax.stop_gradient(line[-1])
        place = (7 * count.astype("int32")) % (BUFFER - 2)
        line, y = line.at[-1].set(count + 1), value * line[place] + line[place + 1]
        writes = [lambda: line.at[place].set(value), lambda: line, lambda: line.at[place + 1].add(jnp.sin(y))]
        match kind:
            case "where":
                return jnp.where(place % 3 > 0, writes[0](), line), y
            case "cond":
                return lax.cond(place % 2 == 0, *writes[:2]), y
            case "switch":
                return lax.switch(place % 3, writes), y
            case "ring":
                return lax.dynamic_update_slice(line, jnp.stack([value, jnp.sin(y)]), (place,)), y
        return line, y * table[place] + lax.dynamic_slice(table, (place,), (2,)).prod()

    def update(line, _, new, __):
        return (jax.vmap(for_a_row) if _rows(case) else for_a_row)(line, _summary(case, new))

    first = jnp.broadcast_to(table.at[-1].set(0), (*_rows(case), BUFFER))
    return _adding(run, case, first, update, step, params, *rest)
