"""Splits the reverse-mode derivative of a loop into two loops: one that stores residuals, and one that reads them."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from funcrnn.engine.autodiff.residuals import choose_residuals
from funcrnn.engine.autodiff.sparsity import idle_results, zero_values
from funcrnn.engine.graph.avals import reshaped, zeros
from funcrnn.engine.graph.jaxprs import opened, trace
from funcrnn.engine.graph.loop import FlatFunction, Loop, merge, pick, split
from funcrnn.engine.graph.nodes import StepGraph, Var
from funcrnn.engine.graph.operations import PLAIN_CALLS, REMAT_CALLS

_CACHE_BYTES = 8 << 20
RowFinder = Callable[[Loop], tuple[Sequence[int | None], bool]]
"""Each y's axis of rows, if that is known, and whether the step is known to keep its rows apart."""


class NoGradient(Exception):
    """JAX has no reverse-mode derivative of the step, as with a `while_loop`. It may still have a forward-mode one."""


class Derivative:
    """The derivative of `loop` with respect to the operands marked in `wrt`, which include every carry that they reach.

    Residuals are stored with their rows first, like any other input of a loop, where `find_rows` finds them. It is
    None for a loop that will be compiled, which lays them out by itself. Such a loop can also keep only snapshots of
    the `large` parts of its carry, and replay the steps between them.

    Attributes:
        forward: the loop, with the residuals after its own ys.
        inexact: which of the loop's results have derivatives.
    """

    def __init__(self, loop: Loop, wrt: Sequence[bool], find_rows: RowFinder | None, large: Sequence[int] = ()) -> None:
        self.loop, self.wrt = loop, tuple(wrt)
        ys = loop.body.outputs[loop.carries :]
        self.inexact = [*loop.split_operands(wrt)[1], *(var.is_inexact for var in ys)]
        self._joint = joint = self._trace_joint()
        self._primals, self._cotangents = split(joint.inputs, len(loop.body.inputs))
        results, self._gradients = split(joint.outputs, len(loop.body.outputs))
        _, carry, xs = loop.split_operands(self._primals)

        self._compiled = find_rows is None
        self._replayed = {carry[i]: results[i] for i in large}
        self._residuals = self._choose_residuals(carry, xs)
        if large and 2 * sum(var.nbytes for var in self._residuals) > sum(var.nbytes for var in self._replayed):
            self._replayed = {}
            self._residuals = self._choose_residuals(carry, xs)
        stored = joint.between(self._primals, [*results, *self._residuals, *self._replayed])
        self._time_axes = list(map(self._time_axis_for, self._residuals))
        forward = dataclasses.replace(
            loop,
            body=stored,
            y_axes=(*loop.y_axes, *self._time_axes, *[0] * len(self._replayed)),
            reverse_mode=None,
            residuals=len(self._residuals) + len(self._replayed),
            snapshots=len(self._replayed),
        )
        row_axes, rows_are_apart = find_rows(forward) if find_rows else ([None] * len(forward.ys), False)
        self._row_axes = row_axes[len(ys) : len(ys) + len(self._residuals)]

        def rows_first(*operands: Any) -> list[Any]:
            results, residuals = split(stored(*operands), len(loop.body.outputs))
            residuals = [jnp.moveaxis(r, a, 0) if a else r for r, a in zip(residuals, self._row_axes, strict=True)]
            return [*results, *residuals]

        self.forward = dataclasses.replace(
            forward,
            body=trace(rows_first, [var.aval for var in self._primals]) if any(self._row_axes) else stored,
            # Where rows meet, as in batch statistics, the backward pass needs the residuals of masked rows too.
            active=loop.active if rows_are_apart else None,
        )

    def __repr__(self) -> str:
        return f"Derivative({self.loop}, {len(self._residuals)} residuals)"

    def _time_axis_for(self, residual: Var) -> int:
        if self._compiled:
            return self.loop.time_axis_for(residual)
        return 0 if self.loop.carries else min(max(self.loop.x_axes), len(residual.shape))

    def _trace_joint(self) -> StepGraph:
        """`(operands, cotangents) -> (results, gradients)`, for one step."""
        step, count = self.loop.reverse_mode, len(self.wrt)
        assert step is not None

        def joint(*arguments: Any) -> list[Any]:
            operands, cotangents = split(arguments, count)

            def differentiable(*chosen: Any) -> tuple[list[Any], Sequence[Any]]:
                results = step(*merge(self.wrt, chosen, operands))
                return pick(results, self.inexact), results

            _, pull_back, results = jax.vjp(differentiable, *pick(operands, self.wrt), has_aux=True)
            return [*results, *pull_back(cotangents)]

        body = self.loop.body
        cotangents = [reshaped(var.aval, var.shape) for var in pick(body.outputs, self.inexact)]
        try:
            return trace(joint, [*(var.aval for var in body.inputs), *cotangents])
        except (ValueError, NotImplementedError, AssertionError) as error:
            if step is not body:  # a fault in a hand-written pass
                raise
            raise NoGradient(str(error)) from error

    def _choose_residuals(self, carry: list[Var], xs: list[Var]) -> list[Var]:
        joint = self._joint
        backward = joint.downstream(self._cotangents)
        known = joint.downstream((*carry, *xs)) - backward - {*xs, *self._replayed}
        effects = [var for node in joint.nodes if node.effects for var in node.inputs]
        needed = joint.frontier([*self._gradients, *effects, *self._replayed.values()], known)
        free = {*joint.inputs, *joint.producer} - known
        choose = functools.partial(choose_residuals, joint, needed, set(carry), free, replayed=self._replayed)
        residuals = choose(compiled=self._compiled)
        times = math.prod((self.loop.steps, *(m.size for m in self.loop.maps)))
        past_cache = self._compiled and times * sum(var.nbytes for var in residuals) > _CACHE_BYTES
        return choose(compiled=True, dear=True) if past_cache else residuals

    def without_idle_rules(self, given: Sequence[bool]) -> Loop | None:
        """The loop with no gradient through the results that get none, if a `custom_vjp` leads to nothing else.

        JAX does not call such a rule, and it might send a gradient back although it receives none. `given` marks the
        inexact results that have a cotangent.
        """
        loop, step = self.loop, self.loop.reverse_mode
        if step is None or not (stopped := idle_results(loop, merge(self.inexact, given, self.inexact))):
            return None

        def stopping(function: FlatFunction) -> FlatFunction:
            return lambda *a: [jax.lax.stop_gradient(r) if i in stopped else r for i, r in enumerate(function(*a))]

        body = trace(stopping(loop.body), [var.aval for var in loop.body.inputs])
        return dataclasses.replace(loop, body=body, reverse_mode=body if step is loop.body else stopping(step))

    def backward(self, has_cotangent: Sequence[bool]) -> Loop:
        """The loop `(constants, dcarry, (xs, residuals, dys)) -> (dcarry, dxs, dconstants)`, with no maps.

        The replayed states follow `dcarry`. It takes the cotangents of only those inexact ys that `has_cotangent`
        marks; the others are zero.
        """
        loop = self.loop
        constants, _, xs = loop.split_operands(self._primals)
        on_constants, on_carry, on_xs = loop.split_operands(self.wrt)
        dcarry, dys = split(self._cotangents, sum(on_carry))
        dconstants, next_dcarry, dxs = split(self._gradients, sum(on_constants), sum(on_carry))
        dcarry += self._replayed
        read = [*constants, *dcarry, *xs, *self._residuals, *dys]
        graph = self._joint.between(read, [*next_dcarry, *self._replayed.values(), *dxs, *dconstants], effects=True)
        vanishing: list[Var] = []
        if absent := [dy for dy, has in zip(dys, has_cotangent, strict=True) if not has]:
            graph = opened(graph, PLAIN_CALLS | REMAT_CALLS)
            given = set(read)
            vanishing = [var for var in zero_values(graph, self._cotangents, absent) if var not in given]
            graph = graph.between([*read, *vanishing], graph.outputs, effects=True)

        def step(*operands: Any) -> list[Any]:
            shared, residuals, given = split(operands, len(constants) + len(dcarry) + len(xs), len(self._residuals))
            cotangents = merge(has_cotangent, given, (zeros(dy.aval) for dy in dys))
            residuals = [jnp.moveaxis(r, 0, a) if a else r for r, a in zip(residuals, self._row_axes, strict=True)]
            return graph(*shared, *residuals, *cotangents, *(zeros(var.aval) for var in vanishing))

        if any(self._row_axes) or not all(has_cotangent):
            stored = self.forward.body.outputs[len(loop.body.outputs) :][: len(self._residuals)]
            body = trace(step, [var.aval for var in (*constants, *dcarry, *xs, *stored, *pick(dys, has_cotangent))])
        else:
            body = graph
        dy_axes = pick(pick(loop.y_axes, loop.split_results(self.inexact)[1]), has_cotangent)
        return dataclasses.replace(
            loop,
            body=body,
            carries=len(dcarry),
            x_axes=(*loop.x_axes, *self._time_axes, *dy_axes),
            y_axes=tuple(pick(loop.x_axes, on_xs)),
            reverse=not loop.reverse,
            active=self.forward.active,
            unwritten=tuple(len(xs) + i for i, axis in enumerate(self._row_axes) if axis is not None),
            stored=tuple(range(len(xs), len(xs) + len(self._residuals))),
            replayed=len(self._replayed),
            maps=(),
            reverse_mode=None,
        )
