"""The backward pass of a bounded `while`, whose forward pass has stored nothing but the number of steps.

The steps are reversed a *block* at a time, from the last: a block runs forward and stores its residuals, as a scan
would, and then runs backward. A stack of checkpoints of a fixed size leads to the state before each block. They are
placed as in Griewank's binomial schedule (1992), for the blocks that were really taken: with `s` checkpoints,
`comb(s + r, r)` blocks can be reversed while running none more than `r` times. So time follows the steps that were
taken, and memory hardly depends on the bound.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_derivatives import SymbolicZero

from funcrnn.engine.autodiff.derivative import Derivative
from funcrnn.engine.autodiff.flow import symbolic_jvp
from funcrnn.engine.graph import patches
from funcrnn.engine.graph.avals import accumulator_dtype, zeros
from funcrnn.engine.graph.loop import Loop, pick, split
from funcrnn.engine.graph.pruning import pruned
from funcrnn.values import ceil_div, vary, varying_axes

# The room for a block's residuals is cleared at each call, however few steps were taken, and so is the stack. This
# much takes a few microseconds. A larger state gets as much room as it has itself, so copying it is no dearer than a
# block: a step that touches one place of a ring buffer must not pay for all of it.
_ROOM = 64 << 10
# With 32, no block of a million runs more than six times. There is no need for more than make do with three runs.
_MOST_CHECKPOINTS, _ENOUGH_RUNS = 32, 3

While = Callable[[Callable[[Any], Any], Callable[[Any], Any], Any, int], Any]


class _Stack(NamedTuple):
    """Checkpoint `i` is the state before block `blocks[i]`. Those up to `top` are in use."""

    top: Any
    blocks: Any
    states: list[Any]


class _Count(NamedTuple):
    """The steps that were taken. Under `vmap`, a member that has stopped runs on with the others, and may make NaN.

    Its results are dropped, but a derivative of this pass would still multiply that NaN by zero. So for a derivative
    the steps are `guarded`. They are not otherwise, since that gives each member a copy of the weights.
    """

    steps: Any
    guarded: bool

    def operands_of(self, number: Any, values: Sequence[Any]) -> Sequence[Any]:
        """The values, for the step of this number."""

        def guard(value: Any) -> Any:
            is_real = jnp.issubdtype(jax.typeof(value).dtype, jnp.inexact)
            return jnp.where(number < self.steps, value, lax.stop_gradient(value)) if is_real else value

        return list(map(guard, values)) if self.guarded else values


class Reversal:
    """For the operands of `steps` that `wrt` marks. Its own loops are `bounded`, so that it has a gradient too."""

    def __init__(self, steps: Loop, wrt: Sequence[bool], bounded: While) -> None:
        self._steps, self._wrt, self._bounded = steps, wrt, bounded
        derivative = Derivative(dataclasses.replace(steps, steps=1), wrt, compiled=True)
        self._backward = derivative.backward()
        # A checkpoint holds only what the residuals depend on, and so no log that the steps merely write.
        is_residual = [i >= steps.carries for i in range(len(derivative.forward.body.outputs))]
        self._forward, self._operands, _ = pruned(derivative.forward, is_residual)

        state, residuals = (sum(var.nbytes for var in group) for group in (self._forward.carry, self._forward.ys))
        self._block = max(min(max(_ROOM, state) // max(residuals, 1), steps.steps), 1)
        self._blocks = max(ceil_div(steps.steps, self._block), 1)
        enough = next(s for s in itertools.count(1) if math.comb(s + _ENOUGH_RUNS, s) >= self._blocks)
        self._slots = min(max(min(enough, _MOST_CHECKPOINTS), _ROOM // max(state, 64)), self._blocks)

    def __call__(self, operands: Sequence[Any], count: Any, dcarry: list[Any]) -> list[Any]:
        """The gradients of the marked constants, and then those of the marked parts of the first carry."""
        gradients = jax.custom_jvp(functools.partial(self._gradients, False))
        gradients.defjvp(self._derivative, symbolic_zeros=True)
        return gradients(count, *operands, *dcarry)

    def _derivative(self, primals: Sequence[Any], tangents: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        given = [None if isinstance(tangent, SymbolicZero) else tangent for tangent in tangents]
        results, moved = symbolic_jvp(functools.partial(self._gradients, True), primals, given)
        pairs = zip(results, moved, strict=True)
        return results, [SymbolicZero(jax.typeof(a).to_tangent_aval()) if d is None else d for a, d in pairs]

    def _gradients(self, guarded: bool, steps: Any, *arguments: Any) -> list[Any]:
        operands, dcarry = split(arguments, len(self._wrt))
        count, constants = _Count(steps, guarded), operands[: self._steps.constants]
        read, first, _ = self._forward.split_operands(pick(operands, self._operands))
        taken = largest(steps)
        none = vary(jnp.zeros((), np.int32), varying_axes(taken))

        def reverse_block(state: Any) -> Any:
            end, stack, totals, dcarry = state
            stack = self._up_to(end, stack, read, count)
            start = (end - 1) * self._block
            stop = start + jnp.minimum(taken - start, self._block)
            residuals = self._run(start, stop, _latest(stack), read, count, storing=True)[1]
            totals, dcarry = self._run_backward(start, stop, residuals, constants, count, totals, dcarry)
            return end - 1, stack._replace(top=stack.top - 1), totals, dcarry

        rooms = [lax.broadcast(array, (self._slots + 1,)) for array in (none, *first)]
        variables = pick(self._steps.body.inputs[: len(constants)], self._wrt[: len(constants)])
        totals = [zeros(var.aval).astype(accumulator_dtype(var.dtype)) for var in variables]
        start = (taken - 1) // self._block + 1, _Stack(none, rooms[0], rooms[1:]), totals, dcarry
        *_, totals, dcarry = self._bounded(lambda state: state[0] > 0, reverse_block, start, self._blocks)
        return [*(total.astype(var.dtype) for total, var in zip(totals, variables, strict=True)), *dcarry]

    def _run(self, start: Any, stop: Any, carry: list[Any], constants: list[Any], count: _Count, storing: bool) -> Any:
        """The carry after these steps, and their residuals. Under `vmap` a member stops at its own `count`."""

        def step(state: Any) -> Any:
            number, carry, stored = state
            results = self._forward.body(*count.operands_of(number, [*constants, *carry]))
            following, residuals, _ = self._forward.split_results(results)
            carry = [jnp.where(number < count.steps, new, old) for new, old in zip(following, carry, strict=True)]
            stored = [_put(room, value, number - start) for room, value in zip(stored, residuals, strict=False)]
            return number + 1, carry, stored

        rooms = [lax.broadcast(zeros(var.aval), (self._block,)) for var in self._forward.ys if storing]
        bound = self._block if storing else self._steps.steps
        return self._bounded(lambda state: state[0] < stop, step, (start, carry, rooms), bound)[1:]

    def _run_backward(
        self,
        start: Any,
        stop: Any,
        residuals: list[Any],
        constants: Sequence[Any],
        count: _Count,
        *gradients: list[Any],
    ) -> Any:
        def step(state: Any) -> Any:
            end, totals, dcarry = state
            stored = [_get(room, end - 1 - start) for room in residuals]
            operands = count.operands_of(end - 1, [*constants, *dcarry, *stored])
            earlier, terms = split(patches.evaluate(self._backward.body, *operands), len(dcarry))
            counts = end <= count.steps
            totals = [patches.plus(total, patches.only_if(counts, t)) for total, t in zip(totals, terms, strict=True)]
            dcarry = [jnp.where(counts, patches.whole(new), old) for new, old in zip(earlier, dcarry, strict=True)]
            return end - 1, totals, dcarry

        return self._bounded(lambda state: state[0] > start, step, (stop, *gradients), self._block)[1:]

    def _up_to(self, end: Any, stack: _Stack, constants: list[Any], count: _Count) -> _Stack:
        """Adds checkpoints until the latest is the state before block `end - 1`."""

        def push(stack: _Stack) -> _Stack:
            here, top = _get(stack.blocks, stack.top), stack.top + 1
            there = here + self._stride(end - here, self._slots - stack.top)
            carry, _ = self._run(here * self._block, there * self._block, _latest(stack), constants, count, False)
            states = [_put(room, value, top) for room, value in zip(stack.states, carry, strict=True)]
            return _Stack(top, _put(stack.blocks, there, top), states)

        if self._blocks == 1:
            return stack
        return self._bounded(lambda stack: _get(stack.blocks, stack.top) < end - 1, push, stack, self._slots)

    def _stride(self, blocks: Any, free: Any) -> Any:
        """How far to run before the next checkpoint, with so many blocks to reverse and so many checkpoints free."""
        most_runs = next(r for r in itertools.count(1) if math.comb(self._slots + r, r) >= self._blocks)
        rows = ([min(math.comb(s + r, r), self._blocks) for r in range(most_runs + 1)] for s in range(self._slots + 1))
        reach = jnp.asarray(np.array(list(rows), np.int32))
        runs = (reach[free] < blocks).sum(dtype=np.int32)
        # What follows the checkpoint has one fewer for itself. What precedes it has had one of its runs.
        return jnp.maximum(blocks - reach[free - 1, runs], reach[free, jnp.maximum(runs - 2, 0)])


def _latest(stack: _Stack) -> list[Any]:
    return [_get(room, stack.top) for room in stack.states]


def _get(room: Any, place: Any) -> Any:
    return lax.dynamic_index_in_dim(room, place, keepdims=False, allow_negative_indices=False)


def _put(room: Any, value: Any, place: Any) -> Any:
    return lax.dynamic_update_index_in_dim(room, value, place, 0, allow_negative_indices=False)


@jax.custom_batching.custom_vmap
def largest(count: Any) -> Any:
    """Under `vmap`, the largest of all members. They then share one schedule, and one place in their stacks."""
    return count


@largest.def_vmap
def _largest_of_all(_size: int, _mapped: Any, counts: Any) -> tuple[Any, bool]:
    return largest(counts.max(initial=0)), False
