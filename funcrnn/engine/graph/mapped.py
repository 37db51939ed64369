"""Moves the `vmap`s around a loop into its step, for a backend that finds rows by itself."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax

from funcrnn.engine.graph.avals import reshaped
from funcrnn.engine.graph.jaxprs import trace
from funcrnn.engine.graph.loop import FlatFunction, Loop, Mapped, pick


def with_maps_inside(loop: Loop) -> tuple[Loop, list[Mapped]]:
    """The loop with no maps, and the maps with those parts of the carry marked that differ among the copies."""
    levels: list[Mapped] = []
    for level in reversed(loop.maps):
        levels.insert(0, level._replace(operands=tuple(loop.reached(pick(loop.body.inputs, level.operands)))))
        loop = _mapped(loop, levels[0])
    return dataclasses.replace(loop, maps=()), levels


def around_mapped(loop: Loop, levels: Sequence[Mapped], run: FlatFunction) -> FlatFunction:
    """A function of the operands of `loop`, given one that runs `with_maps_inside(loop)`."""
    sizes, first_replayed = [level.size for level in levels], loop.carries - loop.replayed

    def widened(array: Any, has: Sequence[bool], wants: Sequence[bool]) -> Any:
        has, own = pick(has, wants), array.shape[sum(has) :]
        axes = [*pick(range(len(has)), has), *range(len(has), len(has) + len(own))]
        return array if all(has) else jax.lax.broadcast_in_dim(array, (*pick(sizes, wants), *own), axes)

    def function(*operands: Any) -> list[Any]:
        given, inside = (list(zip(*(m.operands for m in maps), strict=True)) for maps in (loop.maps, levels))
        constants, carry, xs = loop.split_operands(list(map(widened, operands, given, inside)))
        on_carry = loop.split_operands(inside)[1]
        carry = [jax.numpy.moveaxis(a, sum(on_carry[i]), 0) if i >= first_replayed else a for i, a in enumerate(carry)]
        carry, ys, sums = loop.split_results(run(*constants, *carry, *xs))
        return [*(widened(a, on, [True] * len(on)) for a, on in zip(carry, on_carry, strict=True)), *ys, *sums]

    return function if levels else run


def _mapped(loop: Loop, level: Mapped) -> Loop:
    out_axes = [*loop.split_operands(level.axes)[1], *[0] * (len(loop.body.outputs) - loop.carries)]

    def step(*operands: Any) -> list[Any]:
        carry, ys, sums = loop.split_results(jax.vmap(loop.body, level.axes, out_axes, axis_size=level.size)(*operands))
        return [*carry, *ys, *(total.sum(0) if level.shares_sums else total for total in sums)]

    pairs = zip(loop.body.inputs, level.operands, strict=True)
    return dataclasses.replace(
        loop,
        body=trace(step, [reshaped(var.aval, (level.size, *var.shape)) if on else var.aval for var, on in pairs]),
        x_axes=tuple(axis + on for axis, on in zip(loop.x_axes, loop.split_operands(level.operands)[2], strict=True)),
        y_axes=tuple(axis + 1 for axis in loop.y_axes),
    )
