"""Random steps that keep several versions of their tables alive, through branches and inner loops."""

import functools
import random

import jax
import jax.numpy as jnp
import pytest
from jax import lax

from tests.engine.lower.test_in_place import arguments_for, in_the_oracle
from tests.engine.targets.c.steps import in_xla
from tests.support import assert_close


class RandomBlock:
    """A few random operations on any of the tables and numbers made so far."""

    def __init__(self, seed, depth, place, *state):
        self.random, self.depth, self.place = random.Random(seed), depth, place
        *self.tables, number = state
        self.numbers = [number]
        plain = [self.write, self.write, self.add, self.shift, self.choose, self.choose, self.reset, self.read]
        for _ in range(self.random.randint(2, 6)):
            self.random.choice(plain + [self.branch, self.scan, self.repeat] * (depth > 0))()
        self.results = self.table(), self.table(), jnp.sin(sum(self.numbers))

    def table(self):
        return self.random.choice([self.tables[-1], self.random.choice(self.tables)])

    def number(self):
        return self.random.choice(self.numbers)

    def row(self):
        return (self.place * self.random.randint(1, 3) + self.random.randint(0, 2)) % 5

    def state(self):
        return self.table(), self.table(), self.number()

    def inner(self):
        seed = self.random.random()
        return lambda turn, state: RandomBlock(seed, self.depth - 1, self.place + turn, *state).results

    def keep(self, state):
        self.tables += state[:2]
        self.numbers.append(state[2])

    def write(self):
        self.tables.append(self.table().at[self.row()].set(self.number()))

    def add(self):
        self.tables.append(self.table().at[jnp.stack([self.row(), self.row()]), 1].add(self.number()))

    def shift(self):
        self.tables.append(lax.dynamic_update_slice(self.table(), self.table()[1:3], (self.row(), 0)))

    def choose(self):
        self.tables.append(lax.select_n(self.row() % 3, self.table(), self.table(), self.table()))

    def reset(self):
        self.tables.append(jnp.where(self.number() > 0.5, self.number(), self.table()))

    def read(self):
        self.numbers += [self.table()[self.row(), 1], self.table()[2, 0]]

    def branch(self):
        branches = [functools.partial(self.inner(), 0), functools.partial(self.inner(), 1), lambda state: state]
        self.keep(lax.switch(self.row() % 3, branches, self.state()))

    def scan(self):
        self.keep(lax.fori_loop(0, self.random.choice([1, 3, 9]), self.inner(), self.state()))

    def repeat(self):
        self.keep(lax.fori_loop(0, self.row(), self.inner(), self.state()))


@pytest.mark.long
@pytest.mark.parametrize("seed", range(12))
def test_every_version_has_the_contents_that_jax_gives_it(seed):
    members = (2,) if seed % 3 == 0 else ()

    def block(first, second, place, number):
        return RandomBlock(seed, 2, place, first, second, number).results

    def step(tables, now):
        first, second, y = (jax.vmap(block) if members else block)(*tables, *now)
        return (first, second), y

    tables, xs = arguments_for(members, rows=64, steps=4)
    assert_close(in_the_oracle(step, tables, xs)[0], in_xla(functools.partial(lax.scan, step), tables, xs), 1e-4)
