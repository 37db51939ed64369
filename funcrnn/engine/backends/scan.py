"""The loop on `lax.scan`: its meaning, and the path that every step can take."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp

from funcrnn.engine.trace.avals import accumulator_dtype, zeros
from funcrnn.engine.trace.loop import Loop


def scan(loop: Loop, *operands: Any) -> list[Any]:
    constants, carry, xs = loop.split_operands(operands)
    terms = loop.sums

    def step(carried: Any, x: Any) -> Any:
        carry, ys, sums = loop.split_results(loop.body(*constants, *carried[0], *x))
        return (carry, [total + term.astype(total.dtype) for total, term in zip(carried[1], sums, strict=True)]), ys

    totals = [zeros(term.aval).astype(accumulator_dtype(term.dtype)) for term in terms]
    xs = [jnp.moveaxis(x, axis, 0) for x, axis in zip(xs, loop.x_axes, strict=True)]
    (carry, totals), ys = jax.lax.scan(step, (carry, totals), xs, length=loop.steps, reverse=loop.reverse)
    ys = [jnp.moveaxis(y, 0, axis) for y, axis in zip(ys, loop.y_axes, strict=True)]
    return [*carry, *ys, *(total.astype(term.dtype) for total, term in zip(totals, terms, strict=True))]
