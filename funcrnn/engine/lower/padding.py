"""Says which rows a masked loop needs at each step.

A step that does not count still gives values besides its outputs: the residuals, and whatever is finished after the
loop. They are never zeros, since the backward pass may take their logarithm or divide by them, and 0 · NaN is NaN.
But they are the same at each such step of a row. So the first of a run is computed, and the others repeat it:

    active  1 1 0 0 0 1 0 0
    needed  1 1 1 0 0 1 1 0
"""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from funcrnn.engine.graph.loop import SNAPSHOT_INTERVAL, Loop, Mapped
from funcrnn.engine.graph.nodes import Var
from funcrnn.engine.graph.row_axes import RowAxes

_FEWEST_STEPS = 8  # Sorting the rows takes XLA some microseconds, which a shorter loop would not win back.


class RowMask(NamedTuple):
    """Where a masked loop has its rows, once its `vmap`s are inside the step.

    Attributes:
        rows: how many there are. A single row has no axis.
        axes: for each operand that is known to have the rows, by its place, their axis in one step's value.
        carry: the place in the carry of a part that has them.
    """

    rows: int
    axes: Mapping[int, int | None]
    carry: int

    def axis_of_carry(self, loop: Loop) -> int | None:
        return self.axes[loop.constants + self.carry]


def row_mask(loop: Loop, levels: Sequence[Mapped]) -> RowMask | None:
    """For `with_maps_inside(loop)`, which gave these levels. None if no row is to be skipped."""
    if loop.active is None or loop.steps < _FEWEST_STEPS or loop.body.effects:
        return None
    first_x, inputs = loop.constants + loop.carries, loop.body.inputs
    residuals = {first_x + i for i in loop.stored}
    places = [i for i in range(loop.constants, len(inputs)) if i not in residuals]
    places = [i for i in places if inputs[i].shape[:1] == (loop.rows,) and inputs[i].aval.size]
    masking = [depth for depth, level in enumerate(levels) if level.operands[first_x + loop.active] and level.size > 1]

    axes: Mapping[int, int | None]
    if loop.rows > 1:
        count, axes = loop.rows, {i: sum(level.operands[i] for level in levels) for i in places}
    elif masking:  # a `vmap` over single sequences
        own, outer = levels[masking[0]], levels[: masking[0]]
        count, axes = own.size, {i: sum(level.operands[i] for level in outer) for i in places if own.operands[i]}
    else:
        count, axes = 1, dict.fromkeys(places)
    carries = [i for i in range(loop.carries - loop.replayed) if loop.constants + i in axes]
    carry = max(carries, key=lambda i: loop.carry[i].aval.size, default=None)
    return None if carry is None else RowMask(count, axes, carry)


class Flags:
    """The mask of one call.

    Attributes:
        active: (steps, rows), whether a row counts at a step in any member of the `vmap`s.
    """

    def __init__(self, loop: Loop, mask: RowMask, operands: Sequence[Any]) -> None:
        assert loop.active is not None
        self._loop, self._mask = loop, mask
        place = loop.constants + loop.carries + loop.active
        active, axis = jnp.moveaxis(operands[place], loop.x_axes[loop.active], 0), mask.axes[place]
        others = [i for i in range(1, active.ndim) if axis is None or i != axis + 1]
        self.active = active.any(others).reshape(loop.steps, mask.rows)

    @functools.cached_property
    def needed(self) -> jax.Array:
        """The active steps, and the first of each run of the others, in running order."""
        first, active = jnp.ones_like(self.active[:1]), self.active
        return active | jnp.concatenate([active[1:], first] if self._loop.reverse else [first, active[:-1]])

    def by_chunk(self, flags: jax.Array) -> jax.Array:
        """Whether any step between two snapshots is flagged. Those are in the running order of the forward loop."""
        flags = flags if self._loop.reverse else flags[::-1]
        flags = jnp.pad(flags, [(0, -len(flags) % SNAPSHOT_INTERVAL), (0, 0)])
        return flags.reshape(-1, SNAPSHOT_INTERVAL, self._mask.rows).any(1)

    @functools.cached_property
    def _row_axes(self) -> dict[Var, int | None]:
        graph = self._loop.body
        return RowAxes(graph, {graph.inputs[i]: axis for i, axis in self._mask.axes.items()}, self._mask.rows).of

    def spread(self, flags: jax.Array, var: Var, time_axis: int, axes: Sequence[int]) -> jax.Array | None:
        """The flags for each point of these axes of a stacked value, or None if those lack the rows or the steps."""
        if var not in self._row_axes:
            return None
        shape = [*var.shape[:time_axis], len(flags), *var.shape[time_axis:]]
        row_axis = self._row_axes[var]
        own = [time_axis] if row_axis is None else [time_axis, row_axis + (row_axis >= time_axis)]
        if not set(own) <= set(axes):
            return None
        places = [list(axes).index(axis) for axis in own]
        flags = flags[:, 0] if row_axis is None else flags if places[0] < places[1] else flags.T
        return jax.lax.broadcast_in_dim(flags, [shape[axis] for axis in axes], sorted(places))
