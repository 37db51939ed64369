"""The loop on `lax.scan`: its meaning, and the path that every step can take."""

from __future__ import annotations

import functools
from typing import Any

import jax.numpy as jnp
from jax.lax import scan as lax_scan  # by name, since a user may put `fr.scan` in its place

from funcrnn.engine.graph import patches
from funcrnn.engine.graph.avals import accumulator_dtype, zeros
from funcrnn.engine.graph.loop import SNAPSHOT_INTERVAL, FlatFunction, Loop, split
from funcrnn.engine.graph.mapped import around_mapped, with_maps_inside


def on_scan(loop: Loop) -> FlatFunction:
    """The loop with its maps."""
    inside, levels = with_maps_inside(loop)
    return around_mapped(loop, levels, functools.partial(scan, inside))


def scan(loop: Loop, *operands: Any) -> list[Any]:
    constants, carry, xs = loop.split_operands(operands)
    carry, snapshots = split(carry, loop.carries - loop.replayed)
    xs, terms = [jnp.moveaxis(x, axis, 0) for x, axis in zip(xs, loop.x_axes, strict=True)], loop.sums
    states = _replay(loop, constants, [a[0] for a in snapshots], xs) if snapshots else []
    # The gradient of a row of a table is added to that row alone.
    body = functools.partial(patches.evaluate, loop.body) if terms else loop.body

    def step(carried: Any, now: Any) -> Any:
        carry, ys, sums = loop.split_results(body(*constants, *carried[0], *now))
        carry, ys = (list(map(patches.whole, values)) for values in (carry[: len(carried[0])], ys))
        return (carry, list(map(patches.plus, carried[1], sums))), ys

    totals = [zeros(term.aval).astype(accumulator_dtype(term.dtype)) for term in terms]
    (carry, totals), ys = lax_scan(step, (carry, totals), [*states, *xs], length=loop.steps, reverse=loop.reverse)
    ys, kept = split(ys, len(ys) - loop.snapshots)
    ys += [(y[::-1] if loop.reverse else y)[::SNAPSHOT_INTERVAL] for y in kept]
    ys = [jnp.moveaxis(y, 0, axis) for y, axis in zip(ys, loop.y_axes, strict=True)]
    totals = [total.astype(term.dtype) for total, term in zip(totals, terms, strict=True)]
    return [*carry, *(zeros(var.aval) for var in loop.carry[len(carry) :]), *ys, *totals]


def _replay(loop: Loop, constants: list[Any], first: list[Any], xs: list[Any]) -> list[Any]:
    """The replayed states at every step."""
    fixed, own = loop.body.inputs[: loop.constants], slice(loop.carries - loop.replayed, None)
    advance = loop.body.between([*fixed, *loop.carry[own], *loop.xs], loop.next_carry[own])
    return lax_scan(lambda s, x: (advance(*constants, *s, *x), s), first, xs, loop.steps, not loop.reverse)[1]
