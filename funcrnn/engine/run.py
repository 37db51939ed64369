"""The engine's entrance: traces a step over pytrees once, and runs it over time."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.lax import scan  # by name, since a user may put `fr.scan` in its place

from funcrnn.engine import choose
from funcrnn.engine.graph.avals import reshaped
from funcrnn.engine.graph.jaxprs import trace_open
from funcrnn.engine.graph.loop import FlatFunction, Loop, split
from funcrnn.values import is_array, is_traced, partition, vary, varying_axes

Step = Callable[[Any, Any, "Inputs"], tuple[Any, Any]]
"""`(constants, carry, inputs) -> (carry, y)`. Every leaf of the carry and of `y` starts with the rows."""


class Inputs(NamedTuple):
    """What changes from step to step.

    Attributes:
        active: booleans, or None. Where false, the step holds the carry and outputs zeros, so it may be skipped.
        time: the number of each step, with no axis for rows, or None.
        rows: any pytree with axes for rows and time.
    """

    active: Any
    time: Any
    rows: Any


@dataclasses.dataclass(frozen=True)
class LoopCall:
    """A step with its operands.

    `handwritten` is the same step with hand-written backward passes in it, or None. With `bare`, and the "scan"
    backend, nothing but `lax.scan` is used. `rows_apart` promises that rows never meet, so that any may be skipped.
    """

    step: Step
    handwritten: Step | None
    constants: Any
    carry: Any
    inputs: Inputs
    rows: int
    steps: int
    time_axis: int
    reverse: bool
    backend: str
    bare: bool = False
    rows_apart: bool = False

    def __call__(self) -> tuple[Any, Any]:
        """The last carry, and the ys."""
        from funcrnn.engine.primitive import loop_p  # on first use: `jax.extend` is slow to import

        run = self._on_one_mesh()
        traced = run._trace()
        if isinstance(traced, str):
            if self.backend in choose.NATIVE and traced not in (EMPTY, NO_JIT):
                raise choose.refusal(self.backend, traced)
            return run._bare_scan()
        loop, operands, results = traced
        return results.unflatten(loop_p.bind(*operands, loop=loop))

    def describe(self, name: str, platform: str, devices: int) -> choose.LoopReport:
        traced = self._on_one_mesh()._trace()
        return choose.describe(name, traced if isinstance(traced, str) else traced[0], platform, devices)

    def _on_one_mesh(self) -> LoopCall:
        """Inside `shard_map`, makes every operand vary over the same axes; transposing that sums the gradients."""
        trees = (self.constants, self.carry, self.inputs)
        if not (axes := varying_axes(trees)):
            return self
        constants, carry, inputs = vary(trees, axes)

        def varying(step: Step) -> Step:
            return lambda *arguments: vary(step(*arguments), axes)

        steps = {"step": varying(self.step), "handwritten": self.handwritten and varying(self.handwritten)}
        return dataclasses.replace(self, constants=constants, carry=carry, inputs=inputs, **steps)

    def _time_axes(self) -> list[int]:
        axes = Inputs(self.time_axis, 0, self.time_axis)
        return [axis for axis, part in zip(axes, self.inputs, strict=True) for _ in jax.tree.leaves(part)]

    def _trace(self) -> tuple[Loop, list[Any], Any] | str:
        """The loop, its operands and the structure of its results; or the reason why a bare scan must run."""
        operands, rebuilt = partition((self.constants, self.carry, self.inputs), is_array)
        if reason := self._needs_bare_scan(operands):
            return reason
        carries, x_axes, results = len(jax.tree.leaves(self.carry)), self._time_axes(), None
        constants, carry, xs = split(operands, len(operands) - carries - len(x_axes), carries)

        def flat(step: Step, ignored: int, *operands: Any) -> list[Any]:
            nonlocal results
            leaves, results = jax.tree.flatten(step(*rebuilt(operands[ignored:])))
            return leaves

        one_step = [
            reshaped(jax.typeof(x), np.delete(x.shape, axis).tolist()) for x, axis in zip(xs, x_axes, strict=True)
        ]
        body, captured = trace_open(functools.partial(flat, self.step, 0), [*constants, *carry, *one_step])
        if body.effects:
            return choose.side_effects(body)
        reverse_mode: FlatFunction = body
        # A hand-written pass knows nothing of a traced value that the step closes over, so it cannot give its gradient.
        if self.handwritten is not None and not any(map(is_traced, captured)):
            reverse_mode = functools.partial(flat, self.handwritten, len(captured))
        loop = Loop(
            body=body,
            constants=len(captured) + len(constants),
            carries=carries,
            x_axes=tuple(x_axes),
            y_axes=(self.time_axis,) * (len(body.outputs) - len(carry)),
            rows=self.rows,
            steps=self.steps,
            reverse=self.reverse,
            backend=self.backend,
            active=0 if self.inputs.active is not None and self.rows_apart else None,
            reverse_mode=reverse_mode,
            has_rows=True,
        )
        return loop, [*captured, *operands], results

    def _needs_bare_scan(self, operands: list[Any]) -> str | None:
        if self.bare and self.backend == "scan":
            return 'backend="scan" was asked for'
        if not all(isinstance(size, int) for size in (self.steps, *(n for a in operands for n in a.shape))):
            return "the shapes are symbolic"
        if not self.rows or not self.steps:
            return EMPTY
        return NO_JIT if jax.config.jax_disable_jit else None  # pyright: ignore[reportAttributeAccessIssue]

    def _bare_scan(self) -> tuple[Any, Any]:
        leaves, structure = jax.tree.flatten(self.inputs)
        inputs = structure.unflatten(
            jnp.moveaxis(x, axis, 0) for x, axis in zip(leaves, self._time_axes(), strict=True)
        )
        length = None if leaves else self.steps  # scan takes a symbolic length only from its inputs
        with jax.disable_jit(jax.config.jax_disable_jit and self.steps != 0):  # pyright: ignore[reportAttributeAccessIssue]
            carry, ys = scan(
                lambda carry, x: self.step(self.constants, carry, x), self.carry, inputs, length, self.reverse
            )
        return carry, jax.tree.map(lambda y: jnp.moveaxis(y, 0, self.time_axis), ys)


EMPTY = "there are no steps or no rows"
NO_JIT = "jit is disabled"
