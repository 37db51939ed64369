"""The gradient of `fr.while_loop`, beside Equinox's checkpointed loop and a `lax.scan` that knows the number of steps.

The bound is a million in every case. Time should follow the steps that are taken.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from equinox import internal
from timing import machine, normal, print_table, race

import funcrnn as fr

BOUND = 1_000_000
LOOPS: dict[str, Callable[..., Any]] = {
    "funcrnn": functools.partial(fr.while_loop, max_steps=BOUND),
    "Equinox": functools.partial(internal.while_loop, max_steps=BOUND, kind="checkpointed"),
}


def loss(loop: Callable[..., Any], matrix: jax.Array, steps: Any) -> jax.Array:
    def body(state: Any) -> Any:
        count, x = state
        return count + 1, x + 0.01 * jnp.tanh(x @ matrix - x)

    return loop(lambda state: state[0] < steps, body, (0, jnp.ones(len(matrix))))[1].sum()


def main() -> None:
    print(machine())
    rows = []
    for width in (4, 64):
        matrix = jnp.asarray(normal(width, width) / width**0.5)
        for steps in (10, 1000, 100_000):
            known = {
                "lax.scan": lambda _, body, first, steps=steps: jax.lax.fori_loop(0, steps, lambda _, s: body(s), first)
            }
            gradients = {
                name: jax.jit(jax.grad(functools.partial(loss, loop))) for name, loop in (LOOPS | known).items()
            }
            compiled = {name: gradient.lower(matrix, steps).compile() for name, gradient in gradients.items()}
            ms = race({name: functools.partial(_run, program, matrix, steps) for name, program in compiled.items()})
            rows.append([width, steps, *ms.values(), min(ms["Equinox"], ms["lax.scan"]) / ms["funcrnn"]])
    print_table("Gradient, ms", ["State", "Steps", *LOOPS, "lax.scan", "Ratio"], rows)


def _run(program: Any, *arguments: Any) -> None:
    program(*arguments).block_until_ready()


if __name__ == "__main__":
    main()
