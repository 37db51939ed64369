"""Splits the reverse-mode derivative of a loop into two loops: one that stores residuals, and one that reads them."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from funcrnn.engine.autodiff.flow import flow_of
from funcrnn.engine.autodiff.residuals import choose_residuals
from funcrnn.engine.autodiff.shared_weights import with_products_joined
from funcrnn.engine.autodiff.sparsity import zero_values
from funcrnn.engine.autodiff.writes import with_cheap_writes
from funcrnn.engine.graph.adaptive import gradient_runs_steps_again
from funcrnn.engine.graph.avals import reshaped, zeros
from funcrnn.engine.graph.jaxprs import ClosesOverTracer, has_custom_vjp, opened, trace
from funcrnn.engine.graph.loop import Loop, merge, pick, split
from funcrnn.engine.graph.nodes import GraphNode, StepGraph, Var
from funcrnn.engine.graph.operations import PLAIN_CALLS, REMAT_CALLS
from funcrnn.engine.graph.patches import with_small_gradients

_CACHE_BYTES = 8 << 20
RowFinder = Callable[[Loop], tuple[Sequence[int | None], bool]]
"""Each y's axis of rows, if that is known, and whether the step is known to keep its rows apart."""


class NoGradient(Exception):
    """JAX has no reverse-mode derivative of the step, as with a `while_loop`. It may still have a forward-mode one."""


class Derivative:
    """The derivative of `loop` with respect to the operands marked in `wrt`, which include every carry that they reach.

    It is right on every path. The options only say how the residuals had best be kept.

    Args:
        compiled: whether the loops will be generated code, which repeats cheap work and lays residuals out by itself.
        large: the places in the carry of which only snapshots may be kept. The steps between them are replayed.
        find_rows: for storing residuals with their rows first, like any other input of a loop.

    Attributes:
        forward: the loop, with the residuals after its own ys.
        moving: which of the loop's results have derivatives.
    """

    def __init__(
        self,
        loop: Loop,
        wrt: Sequence[bool],
        *,
        compiled: bool,
        large: Sequence[int] = (),
        find_rows: RowFinder | None = None,
    ) -> None:
        flow = flow_of(loop, wrt)
        if gradient_runs_steps_again(loop):
            loop = dataclasses.replace(loop, is_run_again=True)
        self.loop, self.wrt, self.moving = loop, flow.operands, flow.results
        ys = loop.body.outputs[loop.carries :]
        joint, turn = _without_marks(self._trace_joint(), len(loop.body.inputs))
        self._primals, self._cotangents = split(joint.inputs, len(loop.body.inputs))
        results, self._gradients = split(joint.outputs, len(loop.body.outputs))
        carry = loop.split_operands(self._primals)[1]

        # The backward loop may repeat forward work, but not its effects.
        first, second = split(joint.nodes, turn)
        self._once = [var for node in first if node.effects for var in node.outputs]
        self._joint = dataclasses.replace(joint, nodes=(*map(_without_effect, first), *second))

        self._compiled = compiled
        self._residuals, self._replayed = self._choose_what_to_keep({carry[i]: results[i] for i in large})
        kept = [*results, *self._residuals, *self._replayed]
        forward_effects = dataclasses.replace(joint, nodes=(*first, *map(_without_effect, second)))
        stored = forward_effects.between(self._primals, kept, effects=True)
        self._time_axes = list(map(loop.time_axis_for if self._compiled else loop.usual_time_axis, self._residuals))
        forward = dataclasses.replace(
            loop,
            body=stored,
            y_axes=(*loop.y_axes, *self._time_axes, *[0] * len(self._replayed)),
            reverse_mode=None,
            repeated=None,
            residuals=len(self._residuals) + len(self._replayed),
            snapshots=len(self._replayed),
        )
        row_axes, rows_are_apart = find_rows(forward) if find_rows else ([None] * len(forward.ys), compiled)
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

    def _trace_joint(self) -> StepGraph:
        """`(operands, cotangents) -> (results, gradients)`, for one step."""
        body, count = self.loop.body, len(self.wrt)
        step = self.loop.reverse_mode if self.loop.is_hand_written else functools.partial(with_cheap_writes, body)
        assert step is not None

        def joint(*arguments: Any) -> list[Any]:
            operands, cotangents = split(arguments, count)

            def differentiable(*chosen: Any) -> tuple[list[Any], Sequence[Any]]:
                results = step(*merge(self.wrt, chosen, operands))
                return pick(results, self.moving), results

            _, pull_back, results = jax.vjp(differentiable, *pick(operands, self.wrt), has_aux=True)
            cotangents = list(map(jax.lax.copy_p.bind, cotangents))  # These mark where the backward pass begins.
            return [*results, *pull_back(cotangents)]

        cotangents = [reshaped(var.aval, var.shape) for var in pick(body.outputs, self.moving)]
        try:
            return trace(joint, [*(var.aval for var in body.inputs), *cotangents])
        except ClosesOverTracer:
            raise
        except Exception as error:  # Forward mode may still work, so this waits until a gradient is asked for.
            if self.loop.is_hand_written:
                raise
            raise NoGradient(str(error)) from error

    def _choose_what_to_keep(self, large: dict[Var, Var]) -> tuple[list[Var], dict[Var, Var]]:
        """The residuals, and the large states, with their next values, that are replayed from snapshots instead."""
        plain = self._choose_residuals({})
        # A ring buffer is large too, but its gradient needs only the few numbers that a step has read.
        large = {state: following for state, following in large.items() if 2 * _bytes(plain) > state.nbytes}
        if large and 2 * _bytes(residuals := self._choose_residuals(large)) <= _bytes(large):
            return residuals, large
        return plain, {}

    def _choose_residuals(self, replayed: dict[Var, Var]) -> list[Var]:
        joint = self._joint
        _, carry, xs = self.loop.split_operands(self._primals)
        backward = joint.downstream(self._cotangents)
        known = joint.downstream((*carry, *xs, *self._once)) - backward - {*xs, *replayed}
        effects = [var for node in joint.nodes if node.effects for var in node.inputs]
        needed = joint.frontier([*self._gradients, *effects, *replayed.values()], known)
        free = {*joint.inputs, *joint.producer} - known
        choose = functools.partial(choose_residuals, joint, needed, set(carry), free, replayed=replayed)
        residuals = choose(compiled=self._compiled)
        times = math.prod((self.loop.steps, *(level.size for level in self.loop.maps)))
        past_cache = self._compiled and times * _bytes(residuals) > _CACHE_BYTES
        return choose(compiled=True, dear=True) if past_cache else residuals

    def backward(self, live: Sequence[bool] | None = None) -> Loop:
        """The loop `(constants, dcarry, (xs, residuals, dys)) -> (dcarry, dxs, dconstants)`, with no maps.

        The replayed states follow `dcarry`. It has cotangents only for the results that `live` marks, by default all
        that have derivatives. The others are zero at every step.
        """
        loop, live = self.loop, self.moving if live is None else live
        constants, _, xs = loop.split_operands(self._primals)
        on_constants, on_carry, on_xs = loop.split_operands(self.wrt)
        live_carry, live_ys = split(pick(live, self.moving), sum(on_carry))
        dcarry, dys = split(self._cotangents, sum(on_carry))
        dconstants, next_dcarry, dxs = split(self._gradients, sum(on_constants), sum(on_carry))
        dcarry = [*pick(dcarry, live_carry), *self._replayed]
        next_dcarry = [*pick(next_dcarry, live_carry), *self._replayed.values()]
        dys = pick(dys, live_ys)

        read = [*constants, *dcarry, *xs, *self._residuals, *dys]
        absent = [var for var in self._cotangents if var not in read]
        graph = self._joint.between([*read, *absent], [*next_dcarry, *dxs, *dconstants], effects=True)
        vanishing = absent
        if absent:
            graph = opened(graph, PLAIN_CALLS | REMAT_CALLS)
            given, by_jax = set(read), not loop.is_hand_written and not has_custom_vjp(loop.body.nodes)
            found = zero_values(graph, self._cotangents, absent, by_jax=by_jax)
            vanishing = [*absent, *(var for var in found if var not in given)]
            graph = graph.between([*read, *vanishing], graph.outputs, effects=True)

        def step(*operands: Any) -> list[Any]:
            shared, residuals, given = split(operands, len(constants) + len(dcarry) + len(xs), len(self._residuals))
            residuals = [jnp.moveaxis(r, 0, a) if a else r for r, a in zip(residuals, self._row_axes, strict=True)]
            return graph(*shared, *residuals, *given, *(zeros(var.aval) for var in vanishing))

        if any(self._row_axes) or absent:
            stored = self.forward.body.outputs[len(loop.body.outputs) :][: len(self._residuals)]
            body = trace(step, [var.aval for var in (*constants, *dcarry, *xs, *stored, *dys)])
        else:
            body = graph
        dy_axes = pick(loop.y_axes, loop.split_results(live)[1])
        backward = dataclasses.replace(
            loop,
            body=body,
            carries=len(dcarry),
            x_axes=(*loop.x_axes, *self._time_axes, *dy_axes),
            y_axes=tuple(pick(loop.x_axes, on_xs)),
            reverse=not loop.reverse,
            active=self.forward.active,
            stored=tuple(range(len(xs), len(xs) + len(self._residuals))),
            replayed=len(self._replayed),
            maps=(),
            reverse_mode=None,
            repeated=None,
        )
        return with_small_gradients(with_products_joined(backward))


def _without_marks(joint: StepGraph, operands: int) -> tuple[StepGraph, int]:
    """The graph without the copies of its cotangents, and the number of nodes that came before those."""
    cotangents = set(joint.inputs[operands:])
    marks = [node for node in joint.nodes if not cotangents.isdisjoint(node.inputs)]
    copies = {node.inputs[0]: node.outputs[0] for node in marks}
    inputs = tuple(copies.get(var, var) for var in joint.inputs)
    nodes = tuple(node for node in joint.nodes if node not in marks)
    return StepGraph(inputs, nodes, joint.outputs), joint.nodes.index(marks[0]) if marks else len(nodes)


def _bytes(variables: Iterable[Var]) -> int:
    return sum(var.nbytes for var in variables)


def _without_effect(node: GraphNode) -> GraphNode:
    return dataclasses.replace(node, effects=frozenset()) if node.effects else node
