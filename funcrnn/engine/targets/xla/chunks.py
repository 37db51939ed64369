"""Runs a loop some steps at a time, so that what is computed for many steps at once stays small."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.lax import scan  # by name, since a user may put `fr.scan` in its place

from funcrnn.engine.graph.avals import accumulator_dtype, zeros
from funcrnn.engine.graph.loop import FlatFunction, Loop


def in_chunks(loop: Loop, length: int, run: Callable[..., Sequence[Any]]) -> FlatFunction:
    """`run(loop, *operands)`, on `length` steps at a time, and then on those that are left."""

    def chunked(*operands: Any) -> Sequence[Any]:
        if length >= loop.steps:
            return run(loop, *operands)
        constants, carry, xs = loop.split_operands(operands)

        def advance(state: Any, done: Any, steps: int) -> Any:
            start = loop.steps - done - steps if loop.reverse else done
            inputs = [jax.lax.dynamic_slice_in_dim(x, start, steps, a) for x, a in zip(xs, loop.x_axes, strict=True)]
            results = run(dataclasses.replace(loop, steps=steps), *constants, *state[0], *inputs)
            carry, ys, sums = loop.split_results(results)
            places = zip(state[1], ys, loop.y_axes, strict=True)
            ys = [jax.lax.dynamic_update_slice_in_dim(whole, y, start, axis) for whole, y, axis in places]
            return carry, ys, [total + term.astype(total.dtype) for total, term in zip(state[2], sums, strict=True)]

        _, ys, sums = loop.split_results(list(map(zeros, dataclasses.replace(loop, maps=()).result_avals())))
        state = carry, ys, [total.astype(accumulator_dtype(total.dtype)) for total in sums]
        rest = loop.steps % length
        starts = jnp.arange(0, loop.steps - rest, length)
        state, _ = scan(lambda state, done: (advance(state, done, length), None), state, starts)
        carry, ys, totals = advance(state, loop.steps - rest, rest) if rest else state
        return [*carry, *ys, *(total.astype(var.dtype) for total, var in zip(totals, loop.sums, strict=True))]

    return chunked
