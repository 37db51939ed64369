"""One call of `unroll`, as it is handed down through composite layers to the loops at their leaves."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from funcrnn.cell import Cell, Layer, Params, PyTree, State, call_step, member_key
from funcrnn.engine.run import Inputs, LoopCall, Step
from funcrnn.engine.trace.masking import fill_inactive
from funcrnn.handwritten import has_handwritten_pass, with_handwritten_passes
from funcrnn.sequence import wrappers
from funcrnn.sequence.chunks import run_in_chunks
from funcrnn.sequence.states import first_state


class Probes(NamedTuple):
    """Zeros shaped like the state, added to the first state and to every later one. `bptt` reports their gradients."""

    first: State
    every: State

    def of(self, name: str) -> Probes:
        return Probes(*(None if part is None else part.get(name) for part in self))


NO_PROBES = Probes(None, None)


@dataclasses.dataclass(frozen=True)
class Timeline:
    """Implements `funcrnn.cell.Timeline`.

    Attributes:
        start: the number of the first of these steps in the whole sequence, which decides their random draws.
        names: the way from the outermost layer to this one.
        observer: is shown each loop, with its `names`, before it runs.
    """

    rows: int
    steps: int
    time_axis: int
    reverse: bool
    mask: jax.Array | None
    resets: jax.Array | None
    key: jax.Array | None
    checkpoint: int | None
    backend: str
    backward: str
    start: Any = 0
    probes: Probes = NO_PROBES
    names: tuple[str, ...] = ()
    observer: Callable[[tuple[str, ...], LoopCall], None] | None = None

    @property
    def needs_every_state(self) -> bool:
        return self.probes.every is not None

    def run(self, layer: Layer, params: Params, xs: PyTree, state: State) -> tuple[PyTree, State]:
        if self.checkpoint and isinstance(layer, Cell) and self.steps:
            return self._in_chunks(self.checkpoint, layer, params, xs, state)
        return layer.over_time(self, params, xs, state)

    def member(
        self, name: str | None, layer: Layer, params: Params, xs: PyTree, state: State, *, flip: bool = False
    ) -> tuple[PyTree, State]:
        timeline = dataclasses.replace(self, reverse=self.reverse != flip)
        if name is not None:
            probes = self.probes.of(name)
            timeline = dataclasses.replace(
                timeline, key=member_key(self.key, name), probes=probes, names=(*self.names, name)
            )
        return timeline.run(layer, params, xs, state)

    def without_padding(self, xs: PyTree) -> PyTree:
        mask = self.mask
        return xs if mask is None else jax.tree.map(lambda leaf: fill_inactive(leaf, mask), xs)

    def loop(self, cell: Cell, params: Params, xs: PyTree, state: State) -> tuple[PyTree, State]:
        xs = self.without_padding(xs)
        x = jax.tree.map(self._first_step, xs)
        state = first_state(cell, params, x, state, self.rows, self.key)
        state = state if self.probes.first is None else wrappers.add_probe(state, self.probes.first)
        step_key = time = None
        if self.key is not None:
            sequence_key, step_key = jax.random.split(self.key)
            cell, params = cell.draw_noise(sequence_key, params, x, state)
            time = self.start + jnp.arange(self.steps, dtype=jnp.int32)

        resets = self.resets if jax.tree.leaves(state) else None
        active = self._active(resets)
        moments = wrappers.Moment(xs, None if active is self.mask else self.mask, resets, self.probes.every)
        handwritten = with_handwritten_passes(cell) if self.backward == "auto" and has_handwritten_pass(cell) else None
        run = LoopCall(
            step=self._step(cell, cell, resets),
            handwritten=None if handwritten is None else self._step(handwritten, cell, resets),
            constants=(params, step_key),
            carry=state,
            inputs=Inputs(active, time, moments),
            rows=self.rows,
            steps=self.steps,
            time_axis=self.time_axis,
            reverse=self.reverse,
            backend=self.backend,
            bare=self.backward == "autodiff",
        )
        if self.observer is not None:
            self.observer(self.names or (cell.kind,), run)
        state, ys = run()
        return ys, state

    def _first_step(self, leaf: jax.Array) -> jax.Array:
        if isinstance(self.steps, int) and not self.steps:
            return jnp.zeros((self.rows, *leaf.shape[2:]), leaf.dtype)
        return jax.lax.index_in_dim(leaf, -1 if self.reverse else 0, self.time_axis, keepdims=False)

    def _active(self, resets: jax.Array | None) -> jax.Array | None:
        """The steps at which anything happens: a reset acts at a masked step too, and a probe at every step."""
        if self.mask is None or self.needs_every_state:
            return None
        return self.mask if resets is None else self.mask | resets

    def _step(self, cell: Cell, original: Cell, resets: jax.Array | None) -> Step:
        """Resets go to the initial state of `original`: a graph cannot size its wires through wrapped nodes."""

        def plain(params: Params, now: wrappers.Moment, state: State) -> tuple[PyTree, State]:
            y, state = call_step(cell, params, now.x, state, now.key)
            return jax.tree.map(jnp.asarray, (y, state))

        step = plain if self.mask is None else wrappers.masked(plain)
        step = wrappers.probed(step) if self.needs_every_state else step
        step = step if resets is None else wrappers.resetting(step, original, self.reverse)

        def for_engine(constants: Any, state: State, inputs: Inputs) -> tuple[State, PyTree]:
            params, key = constants
            now = inputs.rows._replace(
                mask=inputs.active if inputs.rows.mask is None else inputs.rows.mask,
                key=None if key is None else jax.random.fold_in(key, inputs.time),
            )
            y, state = step(params, now, state)
            return state, y

        return for_engine

    def _in_chunks(self, length: int, layer: Cell, params: Params, xs: PyTree, state: State) -> tuple[PyTree, State]:
        def run_chunk(start: Any, steps: int, along_time: Any, state: State, is_first: bool) -> tuple[PyTree, State]:
            xs, mask, resets, every = along_time
            probes = Probes(self.probes.first if is_first else None, every)
            timeline = dataclasses.replace(self, start=start, steps=steps, mask=mask, resets=resets, probes=probes)
            return layer.over_time(dataclasses.replace(timeline, checkpoint=None), params, xs, state)

        along_time = (xs, self.mask, self.resets, self.probes.every)
        return run_in_chunks(run_chunk, along_time, state, self.steps, length, self.time_axis, self.reverse)
