"""The adding problem: give the sum of the two marked numbers in a long sequence. Guessing has an error of 0.167."""

from __future__ import annotations

import argparse
import time
from typing import Any

import jax
import jax.numpy as jnp
import optax
from timing import machine, print_table

import funcrnn as fr

GOAL, ROWS, ROUND, MOST_UPDATES = 0.01, 50, 100, 10_000


def cells(steps: int, size: int) -> dict[str, fr.Layer]:
    small = jax.nn.initializers.normal(0.01)
    return {
        "lstm": fr.lstm(size, chrono=steps),
        "gru": fr.gru(size),
        "ind_rnn": fr.stack(*[fr.ind_rnn(size, max_gain=2 ** (1 / steps), w_init=small)] * 2),
    }


def batch(key: jax.Array, rows: int, steps: int) -> tuple[jax.Array, jax.Array]:
    """Numbers from U(0, 1), with one mark in each half."""
    values_key, marks_key = jax.random.split(key)
    values = jax.random.uniform(values_key, (rows, steps))
    places = jax.random.randint(marks_key, (rows, 2), jnp.array([0, steps // 2]), jnp.array([steps // 2, steps]))
    marks = jax.nn.one_hot(places, steps).sum(1)
    return jnp.stack([values, marks], -1), (values * marks).sum(1)


def solve(cell: fr.Layer, steps: int, seed: int) -> tuple[int, float]:
    """Trains until a validation set is under half the goal. Returns the updates made, and the error on a test set."""
    model = fr.stack(cell, fr.affine(1))
    optimizer = optax.chain(optax.clip_by_global_norm(1.0), fr.rmsprop(2e-3, momentum=0.5))
    init_key, train_key, validation_key, test_key = jax.random.split(jax.random.key(seed), 4)

    def error(params: Any, xs: jax.Array, sums: jax.Array) -> jax.Array:
        return jnp.mean((fr.unroll(model, params, xs)[0][:, -1, 0] - sums) ** 2)

    def update(carry: Any, key: jax.Array) -> tuple[Any, None]:
        changes, state = optimizer.update(jax.grad(error)(carry[0], *batch(key, ROWS, steps)), carry[1], carry[0])
        return (optax.apply_updates(carry[0], changes), state), None

    train = jax.jit(lambda carry, key: jax.lax.scan(update, carry, jax.random.split(key, ROUND))[0])
    held_out = jax.jit(lambda params, key: error(params, *batch(key, 1000, steps)))
    params = model.init(init_key, jnp.zeros(2))
    carry, updates = (params, optimizer.init(params)), 0
    while updates < MOST_UPDATES and not held_out(carry[0], validation_key) < GOAL / 2:
        carry, updates = train(carry, jax.random.fold_in(train_key, updates)), updates + ROUND
    return updates, float(held_out(carry[0], test_key))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cells", nargs="+", choices=list(cells(2, 1)), default=list(cells(2, 1)))
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--size", type=int, default=64)
    parser.add_argument("--seed", type=int, default=0)
    options, rows = parser.parse_args(), []
    for name in options.cells:
        start = time.perf_counter()
        updates, error = solve(cells(options.steps, options.size)[name], options.steps, options.seed)
        rows.append((name, updates, error, time.perf_counter() - start))
    print_table(f"Adding problem, T = {options.steps}; {machine()}", ["cell", "updates", "test error", "seconds"], rows)
    if not all(row[2] < GOAL for row in rows):
        raise SystemExit(f"Not every cell reached an error under {GOAL}.")


if __name__ == "__main__":
    main()
