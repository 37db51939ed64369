"""A connection that skips a layer."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from funcrnn.cell import Cell, Layer, Params, PyTree, State, Timeline
from funcrnn.compose.members import Wrapper, check_one_pace, masked
from funcrnn.compose.wrappers import CellWrapper
from funcrnn.display import describe
from funcrnn.layers.function import LayerLike, as_layer
from funcrnn.layers.products import output_type
from funcrnn.layers.sliding import zero_unless
from funcrnn.layers.windowed import carries_windows
from funcrnn.retiming import (
    EVERY_STEP,
    final_step,
    finals_on,
    has_final,
    has_valid_step,
    joined_paces,
    on_common_steps,
    on_steps,
    with_final_passed_on,
)


def residual(layer: LayerLike) -> Layer:
    """y = x + layer(x), for a layer whose output has its input's shape. Names, parameters and state are the layer's.

    >>> import funcrnn as fr, jax, jax.numpy as jnp
    >>> model = fr.stack(fr.gru(8), fr.residual(fr.gru(8)), fr.residual(fr.bidirectional(fr.gru(4))))
    >>> list(model.init(jax.random.key(0), jnp.ones((2, 5, 3))))
    ['gru_0', 'gru_1', 'bidirectional_0']
    """
    layer = as_layer(layer, "residual")
    return (CellResidual if isinstance(layer, Cell) else Residual)(layer)


class Residual(Wrapper):
    made_by = "residual"

    @property
    def takes_marks(self) -> bool:  # pyright: ignore[reportIncompatibleVariableOverride]
        return not isinstance(self, Cell)

    @property
    def streams(self) -> bool:
        return self.layer.streams

    def paces(self, incoming: PyTree) -> PyTree:
        return joined_paces((incoming, self.layer.paces(incoming)))

    def over_time(self, timeline: Timeline, params: Params, xs: PyTree, state: State) -> tuple[PyTree, State]:
        if carries_windows(state):
            check_one_pace(repr(self), self.paces(EVERY_STEP))
        plain, steps = on_common_steps(timeline, xs)
        xs = on_steps(finals_on(plain, xs), steps)
        ys, state = timeline.member(None, self.layer, params, xs, state, marks=True)
        both, steps = on_common_steps(timeline, (xs, ys))
        sums = on_steps(masked(steps or timeline, self._sum(*both)), steps)
        if not has_final((xs, ys)):
            return sums, state

        def final() -> PyTree:
            ends = self._sum(final_step(timeline, xs), final_step(timeline, ys))
            return jax.tree.map(lambda y, end: zero_unless(has_valid_step(timeline, y), end), sums, ends)

        return with_final_passed_on(sums, final), state

    @property
    def why_no_step(self) -> str:
        return f"{self.layer!r} needs the whole sequence"

    def _sum(self, x: PyTree, y: PyTree) -> PyTree:
        if jax.tree.map(jnp.shape, x) != jax.tree.map(jnp.shape, y):
            raise ValueError(
                f"residual adds a layer's input to its output, so they must match; {self.layer!r} made {describe(y)} "
                f"from {describe(x)}. Give the layer its input's width, or put `fr.affine` before it."
            )
        return jax.tree.map(lambda a, b: a.astype(output_type(a, b)) + b.astype(output_type(a, b)), x, y)


class CellResidual(Residual, CellWrapper):
    outputs_state: Any = False

    def step(self, params: Params, x: PyTree, state: State = None, *, key: Array | None = None) -> tuple[Any, Any]:
        y, state = CellWrapper.step(self, params, x, state, key=key)
        return self._sum(x, y), state
