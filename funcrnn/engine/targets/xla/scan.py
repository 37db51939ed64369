"""The loop on `lax.scan`: its meaning, and the path that every step can take."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp

from funcrnn.engine.graph.avals import accumulator_dtype, zeros
from funcrnn.engine.graph.loop import SNAPSHOT_INTERVAL, Loop, split


def scan(loop: Loop, *operands: Any) -> list[Any]:
    constants, carry, xs = loop.split_operands(operands)
    carry, snapshots = split(carry, loop.carries - loop.replayed)
    xs, terms = [jnp.moveaxis(x, axis, 0) for x, axis in zip(xs, loop.x_axes, strict=True)], loop.sums
    states = _replay(loop, constants, [a[0] for a in snapshots], xs) if snapshots else []

    def step(carried: Any, now: Any) -> Any:
        carry, ys, sums = loop.split_results(loop.body(*constants, *carried[0], *now))
        totals = [total + term.astype(total.dtype) for total, term in zip(carried[1], sums, strict=True)]
        return (carry[: len(carried[0])], totals), ys

    totals = [zeros(term.aval).astype(accumulator_dtype(term.dtype)) for term in terms]
    (carry, totals), ys = jax.lax.scan(step, (carry, totals), [*states, *xs], length=loop.steps, reverse=loop.reverse)
    ys, kept = split(ys, len(ys) - loop.snapshots)
    ys += [(y[::-1] if loop.reverse else y)[::SNAPSHOT_INTERVAL] for y in kept]
    ys = [jnp.moveaxis(y, 0, axis) for y, axis in zip(ys, loop.y_axes, strict=True)]
    totals = [total.astype(term.dtype) for total, term in zip(totals, terms, strict=True)]
    return [*carry, *(zeros(var.aval) for var in loop.carry[len(carry) :]), *ys, *totals]


def _replay(loop: Loop, constants: list[Any], first: list[Any], xs: list[Any]) -> list[Any]:
    """The replayed states at every step."""
    fixed, own = loop.body.inputs[: loop.constants], slice(loop.carries - loop.replayed, None)
    advance = loop.body.between([*fixed, *loop.carry[own], *loop.xs], loop.next_carry[own])
    return jax.lax.scan(lambda s, x: (advance(*constants, *s, *x), s), first, xs, loop.steps, not loop.reverse)[1]
