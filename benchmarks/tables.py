"""Steps that touch a few places of a large array, beside `lax.scan`, at one size of array and at ten times that.

A step should cost what it touches, so our time should not follow the size. The last table is a `vmap` over the second
axis, as reinforcement learning has it.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from timing import jitted, machine, normal, print_table, race

import funcrnn as fr

STEPS, WIDTH = 2000, 8
READS = {
    "a row": lambda table, i: table[i],
    "a slice": lambda table, i: lax.dynamic_slice_in_dim(table, i, 4).sum(0),
    "four tokens": lambda table, i: table[i // jnp.arange(1, 5)].sum(0),
    "a row under cond": lambda table, i: lax.cond(i % 2 == 0, lambda: table[i], lambda: jnp.ones(WIDTH)),
}
WRITES = {
    "a ring buffer": lambda log, i, row: log.at[i].set(row),
    "a log under where": lambda log, i, row: jnp.where(row[0] > 0, log.at[i].set(row), log),
    "a log under cond": lambda log, i, row: lax.cond(row[0] > 0, lambda: log.at[i].set(row), lambda: log),
}


def reading(read: Any, scan: Any, table: jax.Array, places: jax.Array) -> jax.Array:
    def step(state: jax.Array, place: jax.Array) -> tuple[jax.Array, jax.Array]:
        state = jnp.tanh(state / 2 + read(table, place))
        return state, state.sum()

    return scan(step, jnp.zeros(WIDTH), places)[1].sum()


def writing(write: Any, scan: Any, log: jax.Array, places: jax.Array) -> jax.Array:
    def step(log: jax.Array, place: jax.Array) -> tuple[jax.Array, jax.Array]:
        row = jnp.tanh(log[place] + log[place - 1])
        return write(log, place, row), row.sum()

    return scan(step, log, places)[1].sum()


def returns(scan: Any, rewards: jax.Array) -> jax.Array:
    def of_one(rewards: jax.Array) -> jax.Array:
        return scan(lambda later, reward: (reward + 0.99 * later,) * 2, 0.0, rewards, reverse=True)[1]

    return jax.vmap(of_one, 1, 1)(rewards)


def times(make: Callable[[Any], Any], *arguments: Any) -> list[float]:
    ms = race({"lax": jitted(make(lax.scan), *arguments), "ours": jitted(make(fr.scan), *arguments)}, seconds=0.1)
    return [ms["lax"], ms["ours"], ms["lax"] / ms["ours"]]


def main() -> None:
    print(machine())
    losses = {name: functools.partial(reading, read) for name, read in READS.items()}
    losses |= {name: functools.partial(writing, write) for name, write in WRITES.items()}
    headers = ["lax.scan, ms", "fr.scan, ms", "Ratio"]
    for title, derive in (("Forward", lambda f: f), ("Gradient", jax.grad)):
        rows = []
        for name, loss in losses.items():
            for size in (1000, 10_000):
                arguments = normal(size, WIDTH), np.random.default_rng(0).integers(1, size - 4, STEPS, np.int32)
                make = functools.partial(_derived, derive, loss)
                rows.append([name, size, *times(make, *arguments)])
        print_table(title, ["Step", "Rows", *headers], rows)
    shapes = (128, 2048), (1000, 64), (64, 20_000)
    rows = [[shape, *times(lambda scan: functools.partial(returns, scan), normal(*shape))] for shape in shapes]
    print_table("Discounted returns, time first", ["Steps, members", *headers], rows)


def _derived(derive: Any, loss: Any, scan: Any) -> Any:
    return derive(functools.partial(loss, scan))


if __name__ == "__main__":
    main()
