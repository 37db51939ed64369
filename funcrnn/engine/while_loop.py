"""A `while` with a bound on its steps, and a reverse-mode gradient.

The forward pass stores nothing but the number of steps. The backward pass keeps a stack of checkpoints of a fixed size,
runs forward from the latest until it stands before the last step that is still to be reversed, and reverses that one.
It places the checkpoints as in Griewank's binomial schedule (1992), for the steps that were really taken: with `s` of
them, `comb(s + r, r)` steps can be reversed while running none more than `r` times. So time follows the steps that were
taken, and memory hardly depends on the bound.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_derivatives import SymbolicZero
from jax.lax import while_loop as lax_while_loop  # by name, since a user may put ours in its place

from funcrnn.engine.autodiff.flow import flow_of
from funcrnn.engine.graph import patches
from funcrnn.engine.graph.avals import accumulator_dtype, reshaped, zeros
from funcrnn.engine.graph.jaxprs import graph_of, trace
from funcrnn.engine.graph.loop import FlatFunction, Loop, merge, pick, split
from funcrnn.engine.graph.nodes import GraphNode
from funcrnn.engine.graph.pruning import pruned, without_effects
from funcrnn.engine.intercept import intercepting
from funcrnn.engine.primitive import loop_p
from funcrnn.engine.scan import guessed_rows, node_of, remembered, why_no_loop
from funcrnn.values import vary, varying_axes

MOST_STEPS = 2**31 - 1
# The stack is cleared at each call, however few steps were taken. This much takes some ten microseconds.
_STACK_BYTES = 256 << 10
# With 32, no step of a million runs more than six times. Beyond 1,024, a million need no fewer runs.
_FEWEST_CHECKPOINTS, _MOST_CHECKPOINTS = 32, 1024


def bounded_while(cond: Callable[[Any], Any], body: Callable[[Any], Any], init: Any, max_steps: int) -> Any:
    """JAX traces the two functions, so the types and the errors are `lax.while_loop`'s."""

    def handle(primitive: Any, operands: Sequence[Any], params: Mapping[str, Any]) -> Any:
        if primitive.name != "while":
            return primitive.bind(*operands, **params)
        node = node_of(primitive, operands, params)
        bounded = remembered(node, ("bounded", max_steps), functools.partial(_BoundedWhile, node, max_steps))
        return bounded.run(*operands, bounded.no_steps())[:-1]

    with intercepting(handle):
        return lax_while_loop(cond, body, init)


class _BoundedWhile:
    """Its operands are those of the `while`, and then the count of steps, which is the last part of the carry."""

    def __init__(self, node: GraphNode, max_steps: int) -> None:
        self._max_steps, self._for_condition = max_steps, node.params["cond_nconsts"]
        self._condition, body = graph_of(node.params["cond_jaxpr"]), graph_of(node.params["body_jaxpr"])
        self._mesh_axes = self._condition.outputs[0].aval.manual_axis_type.varying
        constants, carries = len(node.inputs) - len(node.outputs), len(node.outputs) + 1
        avals = [var.aval for var in (*self._condition.inputs[: self._for_condition], *body.inputs)]
        avals.append(jax.typeof(self.no_steps()))

        def counting(*operands: Any) -> list[Any]:
            return [*body(*operands[self._for_condition : -1]), operands[-1] + 1]

        step, rows = trace(counting, avals), guessed_rows(node.outputs)
        self._step = Loop(step, constants, carries, (), (), rows, max_steps, reverse=False, backend="auto")
        self._with_gradient = jax.custom_vjp(self._plain)
        self._with_gradient.defvjp(self._forward, self._backward, symbolic_zeros=True)
        self._whole = None
        if not why_no_loop(node):
            whole = trace(self._plain, avals)
            self._whole = dataclasses.replace(
                self._step, body=whole, steps=1, reverse_mode=self._with_gradient, repeated=step
            )

    def no_steps(self) -> jax.Array:
        return vary(jnp.zeros((), np.int32), self._mesh_axes)

    def run(self, *operands: Any) -> Sequence[Any]:
        return self._with_gradient(*operands) if self._whole is None else loop_p.bind(*operands, loop=self._whole)

    def _plain(self, *operands: Any) -> list[Any]:
        constants, first, _ = self._step.split_operands(operands)

        def goes_on(carry: list[Any]) -> Any:
            return self._condition(*constants[: self._for_condition], *carry[:-1])[0] & (carry[-1] < self._max_steps)

        return lax_while_loop(goes_on, lambda carry: self._step.body(*constants, *carry), first)

    def _forward(self, *primals: Any) -> tuple[list[Any], Any]:
        operands = [primal.value for primal in primals]
        results = list(self.run(*operands))
        # An empty tuple marks an operand that has a tangent. Unlike a boolean, it does not become an array.
        return results, (operands, results[-1], [() if primal.perturbed else None for primal in primals])

    def _backward(self, saved: Any, cotangents: Sequence[Any]) -> tuple[Any, ...]:
        operands, count, marks = saved
        step = dataclasses.replace(self._step, body=without_effects(self._step.body))
        flow = flow_of(step, [mark is not None for mark in marks])
        given = [on and not isinstance(d, SymbolicZero) for on, d in zip(flow.results, cotangents, strict=True)]
        needed = flow.needed(given)
        live, on_constants = needed.results, needed.operands[: step.constants]
        triples = pick(zip(cotangents, given, step.carry, strict=True), live)
        dcarry = [d if on else zeros(var.aval) for d, on, var in triples]
        reversal = _Reversal(step, [*on_constants, *live], self._max_steps)
        return tuple(merge([*on_constants, *live], reversal(operands, count, dcarry), [None] * len(operands)))


class _Stack(NamedTuple):
    """Checkpoint `i` is the state before step `steps[i]`. Those up to `top` are in use."""

    top: Any
    steps: Any
    states: list[Any]


class _Reversal:
    """The backward pass, for the operands that `wrt` marks. It is made of bounded loops, so it has a gradient too."""

    def __init__(self, step: Loop, wrt: Sequence[bool], max_steps: int) -> None:
        self._step, self._wrt, self._max_steps = step, wrt, max_steps
        live = wrt[step.constants :]

        def pull_back(*arguments: Any) -> Sequence[Any]:
            operands, cotangents = split(arguments, len(wrt))
            _, function = jax.vjp(lambda *a: pick(step.body(*merge(wrt, a, operands)), live), *pick(operands, wrt))
            return function(cotangents)

        cotangents = [reshaped(var.aval, var.shape) for var in pick(step.carry, live)]
        self._pull_back = graph = trace(pull_back, [*(var.aval for var in step.body.inputs), *cotangents])
        # A checkpoint holds only what the gradient reads, and so no log that the steps merely write.
        is_read = [var in graph.readers for var in graph.inputs[step.constants : len(wrt)]]
        self._advance, self._inputs, self._kept = pruned(step, is_read)
        size = sum(var.nbytes for var in self._advance.carry)
        self._slots = min(max(_STACK_BYTES // max(size, 1), _FEWEST_CHECKPOINTS), _MOST_CHECKPOINTS, max(max_steps, 1))

    def __call__(self, operands: Sequence[Any], count: Any, dcarry: list[Any]) -> list[Any]:
        constants, first, _ = self._step.split_operands(operands)
        on_constants = self._wrt[: len(constants)]

        def reverse_one(state: Any) -> Any:
            end, stack, totals, dcarry = state
            stack = self._up_to(end, stack, constants, count)
            carry = merge(self._kept, (array[stack.top] for array in stack.states), first)
            terms, earlier = split(patches.evaluate(self._pull_back, *constants, *carry, *dcarry), len(totals))
            # Under `vmap` a member may have stopped before this step.
            taken = end <= count
            totals = [patches.plus(total, patches.only_if(taken, t)) for total, t in zip(totals, terms, strict=True)]
            dcarry = [jnp.where(taken, patches.whole(new), old) for new, old in zip(earlier, dcarry, strict=True)]
            return end - 1, stack._replace(top=stack.top - 1), totals, dcarry

        def room_for(array: Any) -> jax.Array:
            return lax.broadcast(array, (self._slots + 1,))

        end = _largest(count)
        none = vary(jnp.zeros((), np.int32), varying_axes(end))
        stack = _Stack(none, room_for(none), list(map(room_for, pick(first, self._kept))))
        variables = pick(self._step.body.inputs[: len(constants)], on_constants)
        totals = [zeros(var.aval).astype(accumulator_dtype(var.dtype)) for var in variables]
        start = end, stack, totals, dcarry
        *_, totals, dcarry = bounded_while(lambda state: state[0] > 0, reverse_one, start, self._max_steps)
        return [*(total.astype(var.dtype) for total, var in zip(totals, variables, strict=True)), *dcarry]

    def _up_to(self, end: Any, stack: _Stack, constants: Sequence[Any], count: Any) -> _Stack:
        """Adds checkpoints until the latest is the state before step `end - 1`."""
        advance = functools.partial(self._advance.body, *pick(constants, self._inputs[: len(constants)]))

        def one_step(state: Any) -> Any:
            number, carry = state
            return number + 1, [jnp.where(number < count, a, b) for a, b in zip(advance(*carry), carry, strict=True)]

        def push(stack: _Stack) -> _Stack:
            start, top = stack.steps[stack.top], stack.top + 1
            stop = start + self._stride(end - start, self._slots - stack.top)
            latest = [array[stack.top] for array in stack.states]
            _, carry = bounded_while(lambda state: state[0] < stop, one_step, (start, latest), self._max_steps)
            put: FlatFunction = functools.partial(lax.dynamic_update_index_in_dim, index=top, axis=0)
            return _Stack(top, put(stack.steps, stop), list(map(put, stack.states, carry)))

        return bounded_while(lambda stack: stack.steps[stack.top] < end - 1, push, stack, self._slots)

    def _stride(self, steps: Any, free: Any) -> Any:
        """How far to run before the next checkpoint, with so many steps to reverse and so many checkpoints free."""
        most_runs = next(r for r in itertools.count(1) if math.comb(self._slots + r, r) >= self._max_steps)
        table = [[min(math.comb(s + r, r), MOST_STEPS) for r in range(most_runs + 1)] for s in range(self._slots + 1)]
        reach = jnp.asarray(np.array(table, np.int32))
        runs = (reach[free] < steps).sum(dtype=np.int32)
        # What follows the checkpoint has one fewer for itself. What precedes it has had one of its runs.
        return jnp.maximum(steps - reach[free - 1, runs], reach[free, jnp.maximum(runs - 2, 0)])


@jax.custom_batching.custom_vmap
def _largest(count: Any) -> Any:
    """Under `vmap`, the largest of all members. They then share one schedule, and one place in their stacks."""
    return count


@_largest.def_vmap
def _largest_of_all(_size: int, _mapped: Any, counts: Any) -> tuple[Any, bool]:
    return _largest(counts.max(initial=0)), False
