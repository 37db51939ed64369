"""The forward-mode derivative of a loop, as one loop that carries the state and its tangent."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any, TypeVar

import jax

from funcrnn.engine.autodiff.flow import TangentFlow
from funcrnn.engine.graph.avals import reshaped
from funcrnn.engine.graph.jaxprs import trace
from funcrnn.engine.graph.loop import Loop, merge, pick, split

Item = TypeVar("Item")


def with_tangents(loop: Loop, wrt: Sequence[bool], primals: Sequence[Item], tangents: Sequence[Item]) -> list[Item]:
    """The operands of `tangent_loop`: the constants, the carry and the xs, each followed by their tangents."""
    groups = zip(loop.split_operands(primals), split(tangents, *map(sum, loop.split_operands(wrt)[:2])), strict=True)
    return [item for own, moving in groups for item in (*own, *moving)]


def tangent_loop(loop: Loop, flow: TangentFlow) -> Loop:
    """Its results are the carry, and then the tangents of those results of `loop` that have one."""
    wrt = flow.operands
    on_constants, on_carry, on_xs = loop.split_operands(wrt)
    sizes = loop.constants, sum(on_constants), loop.carries, sum(on_carry), len(on_xs)

    def step(*operands: Any) -> list[Any]:
        constants, dconstants, carry, dcarry, xs, dxs = split(operands, *sizes)
        primals = [*constants, *carry, *xs]

        def differentiable(*chosen: Any) -> tuple[list[Any], list[Any]]:
            results = loop.body(*merge(wrt, chosen, primals))
            return pick(results, flow.results), results[: loop.carries]

        _, moved, carry = jax.jvp(differentiable, pick(primals, wrt), [*dconstants, *dcarry, *dxs], has_aux=True)
        return [*carry, *moved]

    avals = [var.aval for var in loop.body.inputs]
    tangents = [reshaped(aval, aval.shape) for aval in pick(avals, wrt)]
    return dataclasses.replace(
        loop,
        body=trace(step, with_tangents(loop, wrt, avals, tangents)),
        constants=sum(sizes[:2]),
        carries=sum(sizes[2:4]),
        x_axes=(*loop.x_axes, *pick(loop.x_axes, on_xs)),
        y_axes=tuple(pick(loop.y_axes, flow.results[loop.carries :])),
        backend="auto",
        active=None,
        maps=(),
        reverse_mode=None,
        repeated=None,
    )
