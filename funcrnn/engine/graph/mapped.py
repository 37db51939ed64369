"""Moves the `vmap`s around a loop into its step."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from funcrnn.engine.graph import patches
from funcrnn.engine.graph.avals import reshaped
from funcrnn.engine.graph.bodies import bodies_in
from funcrnn.engine.graph.internals import mapped_axis
from funcrnn.engine.graph.jaxprs import is_in_lax, trace
from funcrnn.engine.graph.loop import FlatFunction, Loop, Mapped, pick
from funcrnn.engine.graph.nodes import StepGraph, Var

Axes = Sequence[int | None]


def with_map_inside(loop: Loop, size: int, operands: Sequence[Any], axes: Axes) -> tuple[Loop, list[Any], Axes]:
    """A loop with no maps under one `vmap`: the new loop, its operands, and where its results have the map's axis.

    The constants and the xs keep the axis where it is, and the ys follow the xs, so that nothing is transposed.
    """
    constants, carry, xs = loop.split_operands(operands)
    on_constants, on_carry, on_xs = loop.split_operands(axes)
    pairs = list(zip(on_xs, loop.x_axes, strict=True))
    in_a_step = [axis if axis is None else axis - (axis > time) for axis, time in pairs]
    body, differs = _mapped_step(loop, size, [*on_constants, *(a if a is None else 0 for a in on_carry), *in_a_step])

    def with_axis(i: int) -> Any:
        place = int(i >= loop.carries - loop.replayed)  # Snapshots come first.
        if (axis := on_carry[i]) is not None:
            return jnp.moveaxis(carry[i], axis, place)
        return jnp.moveaxis(jax.lax.broadcast(carry[i], (size,)), 0, place) if differs[i] else carry[i]

    mapped_xs = [(x.size, axis > time) for x, (axis, time) in zip(xs, pairs, strict=True) if axis is not None]
    time_first = max(mapped_xs, default=(0, False))[1]
    y_axes, result_axes = [], [0 if on else None for on in differs]
    for i, time in enumerate(loop.y_axes):
        stays_first = time == 0 and (time_first or i >= len(loop.y_axes) - loop.snapshots)
        y_axes.append(time + (differs[loop.carries + i] and not stays_first))
        if differs[loop.carries + i] and stays_first:
            result_axes[loop.carries + i] = 1
    inside = dataclasses.replace(
        loop,
        body=body,
        x_axes=tuple(time + (axis is not None and axis <= time) for axis, time in pairs),
        y_axes=tuple(y_axes),
        rows=size,
        reverse_mode=loop.reverse_mode and body,
    )
    return inside, [*constants, *map(with_axis, range(loop.carries)), *xs], result_axes


def mapped_results(loop: Loop, size: int, mapped: Sequence[bool]) -> list[bool]:
    """The results that differ among the members of a `vmap` over these operands."""
    nodes = loop.body.nodes
    if all(is_in_lax(node.primitive) and not bodies_in(node.params) for node in nodes):  # No tracing is needed.
        operands = loop.reached(pick(loop.body.inputs, mapped))
        reached = loop.body.downstream(pick(loop.body.inputs, operands))
        return [*loop.split_operands(operands)[1], *(var in reached for var in (*loop.ys, *loop.sums))]
    return _mapped_step(loop, size, [0 if on else None for on in mapped])[1]


def _mapped_step(loop: Loop, size: int, axes: Axes) -> tuple[StepGraph, list[bool]]:
    """The step under `vmap`, and the results that have its axis, first. JAX's rules say which those are.

    A part of the carry is mapped from the start if it would become so at any step.
    """
    on_constants, on_carry, on_xs = loop.split_operands(axes)
    differs: list[bool] = []

    def step(*operands: Any) -> dict[str, list[Any]]:
        results = loop.body(*operands)
        differs[:] = [mapped_axis(result) is not None for result in results]
        differs[: loop.carries] = [on or axis is not None for on, axis in zip(differs, on_carry, strict=False)]
        return {"own": pick(results, differs), "shared": pick(results, [not on for on in differs])}

    def mapped(*operands: Any) -> list[Any]:
        results = jax.vmap(step, tuple(axes), {"own": 0, "shared": None}, axis_size=size)(*operands)
        own, shared = iter(results["own"]), iter(results["shared"])
        return [next(own if on else shared) for on in differs]

    def widened(var: Var, axis: int | None) -> Any:
        if axis is None:
            return var.aval
        return reshaped(var.aval, (*var.shape[:axis], size, *var.shape[axis:])).update(weak_type=var.aval.weak_type)

    while True:
        axes = [*on_constants, *on_carry, *on_xs]
        body = trace(mapped, list(map(widened, loop.body.inputs, axes)))
        grown = [0 if on else None for on in differs[: loop.carries]]
        if grown == on_carry:
            return body, differs
        on_carry = grown


def with_maps_inside(loop: Loop) -> tuple[Loop, list[Mapped]]:
    """The loop with no maps, and the maps with those parts of the carry marked that differ among the copies."""
    levels: list[Mapped] = []
    for level in reversed(loop.maps):
        constants, _, xs = loop.split_operands(level.operands)
        carry = mapped_results(loop, level.size, level.operands)[: loop.carries]
        levels.insert(0, level._replace(operands=(*constants, *carry, *xs)))
        loop = _mapped(loop, levels[0])
    return dataclasses.replace(loop, maps=()), levels


def around_mapped(loop: Loop, levels: Sequence[Mapped], run: FlatFunction) -> FlatFunction:
    """A function of the operands of `loop`, given one that runs `with_maps_inside(loop)`."""
    sizes, first_replayed = [level.size for level in levels], loop.carries - loop.replayed

    def widened(array: Any, has: Sequence[bool], wants: Sequence[bool]) -> Any:
        has, own = pick(has, wants), jnp.shape(array)[sum(has) :]
        axes = [*pick(range(len(has)), has), *range(len(has), len(has) + len(own))]
        return array if all(has) else jax.lax.broadcast_in_dim(array, (*pick(sizes, wants), *own), axes)

    def function(*operands: Any) -> list[Any]:
        given, inside = (list(zip(*(m.operands for m in maps), strict=True)) for maps in (loop.maps, levels))
        constants, carry, xs = loop.split_operands(list(map(widened, operands, given, inside)))
        on_carry = loop.split_operands(inside)[1]
        carry = [jnp.moveaxis(a, sum(on_carry[i]), 0) if i >= first_replayed else a for i, a in enumerate(carry)]
        carry, ys, sums = loop.split_results(run(*constants, *carry, *xs))
        return [*(widened(a, on, [True] * len(on)) for a, on in zip(carry, on_carry, strict=True)), *ys, *sums]

    return function if levels else run


def _mapped(loop: Loop, level: Mapped) -> Loop:
    out_axes = [*loop.split_operands(level.axes)[1], *[0] * (len(loop.body.outputs) - loop.carries)]

    def member(*operands: Any) -> list[Any]:
        if not loop.sums or not level.shares_sums:
            return loop.body(*operands)
        # Otherwise each member would make a whole gradient for a table that they share.
        carry, ys, sums = loop.split_results(patches.evaluate(loop.body, *operands))
        return [*map(patches.whole, (*carry, *ys)), *sums]

    def step(*operands: Any) -> list[Any]:
        carry, ys, sums = loop.split_results(jax.vmap(member, level.axes, out_axes, axis_size=level.size)(*operands))
        return [*carry, *ys, *(map(patches.summed_over_first_axis, sums) if level.shares_sums else sums)]

    pairs = zip(loop.body.inputs, level.operands, strict=True)
    return dataclasses.replace(
        loop,
        body=trace(step, [reshaped(var.aval, (level.size, *var.shape)) if on else var.aval for var, on in pairs]),
        x_axes=tuple(axis + on for axis, on in zip(loop.x_axes, loop.split_operands(level.operands)[2], strict=True)),
        y_axes=tuple(axis + 1 for axis in loop.y_axes),
    )
