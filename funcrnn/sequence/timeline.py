"""One call of `unroll`, as it is handed down through composite layers to the loops at their leaves."""

from __future__ import annotations

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp

from funcrnn.built_in import members
from funcrnn.cell import Cell, Layer, Params, PyTree, State, member_key
from funcrnn.retiming import (
    Steps,
    final_step,
    finals_on,
    has_final,
    has_valid_step,
    on_common_steps,
    on_steps,
    unmarked,
    with_final_passed_on,
)
from funcrnn.sequence.chunks import run_in_chunks
from funcrnn.sequence.course import NO_PROBES, Course, Probes
from funcrnn.sequence.handed import Handed
from funcrnn.sequence.loop import run_loop


@dataclasses.dataclass(frozen=True)
class Unrolling(Course):
    """Implements `funcrnn.cell.Timeline`.

    Attributes:
        carried: the arrays of a state from the batch before. A member that runs backwards in time starts afresh in
            their place, since it would need the state of the batch after.
        handed: what the running layer has received as plain arrays.
    """

    has_time: bool = True
    streams: bool = False
    carried: tuple[jax.Array, ...] = ()
    handed: Handed = dataclasses.field(default_factory=Handed, compare=False)

    for_shapes = False

    def run(self, layer: Layer, params: Params, xs: PyTree, state: State) -> tuple[PyTree, State]:
        if self.checkpoint and isinstance(layer, Cell) and self.steps:
            return self._in_chunks(self.checkpoint, layer, params, xs, state)
        return layer.over_time(self, params, xs, state)

    def member(
        self,
        name: str | None,
        layer: Layer,
        params: Params,
        xs: PyTree,
        state: State,
        *,
        flip: bool = False,
        marks: bool = False,
    ) -> tuple[PyTree, State]:
        timeline = dataclasses.replace(self, reverse=self.reverse != flip, handed=Handed())
        if name is not None:
            probes = self.probes.of(name)
            timeline = dataclasses.replace(
                timeline, key=member_key(self.key, name), probes=probes, names=(*self.names, name)
            )
        if timeline.reverse and self._is_carried(state) and not _only_hands_on_state(layer):
            state = None
        xs = self.handed.with_finals(xs)
        if layer.takes_marks:
            ys, state = timeline.run(layer, params, xs, state)
        else:
            plain, steps = on_common_steps(self, xs)
            timeline = timeline if steps is None else timeline._on(steps, _length(plain, self.time_axis))
            ys, state = timeline._run_with_finals(layer, params, finals_on(plain, xs), state)
            ys = on_steps(ys, steps)
        if not timeline.has_time and isinstance(layer, Cell) and jax.tree.leaves(state):
            raise ValueError(f"{layer!r} needs a sequence, and a layer before it has removed time. Put it earlier.")
        return ys if marks else self.handed.without_finals(ys), state

    def _is_carried(self, state: State) -> bool:
        return any(leaf is own for own in self.carried for leaf in jax.tree.leaves(state))

    def _run_with_finals(self, layer: Layer, params: Params, xs: PyTree, state: State) -> tuple[PyTree, State]:
        """Runs a layer that takes plain arrays, and works out the finals of its outputs from those of `xs`."""
        is_unknown = not layer.stepwise and not type(layer).over_time.__module__.startswith("funcrnn.")
        plain = self.handed.without_finals(xs, are_inputs=True) if is_unknown else unmarked(xs)
        ys, state = self.run(layer, params, plain, state)
        has_state = any(0 not in jnp.shape(leaf)[1:] for leaf in jax.tree.leaves(state))
        if is_unknown:
            return self.handed.with_finals(ys, is_recurrent=has_state), state
        if has_state or not layer.stepwise or not has_final(xs):
            return ys, state
        return with_final_passed_on(ys, lambda: self._on_finals(layer, params, xs)), state

    def _on_finals(self, layer: Layer, params: Params, xs: PyTree) -> PyTree:
        """Runs a layer that treats each step alike on one more step: the finals of its inputs."""
        mask = has_valid_step(self, jax.tree.leaves(xs)[0]) if self.mask is not None or self.steps == 0 else None
        unwatched = dataclasses.replace(self, checkpoint=None, probes=NO_PROBES, observer=None, checks=None)
        return unmarked(unwatched._on(Steps(mask), 1).run(layer, params, final_step(self, xs), None)[0])

    def _on(self, steps: Steps, length: int) -> Unrolling:
        if length != self.steps and jax.tree.leaves(self.probes.every):
            raise ValueError(
                f"bptt gives each state's gradient at the input's {self.steps} steps, and {'/'.join(self.names)} runs "
                f"on {length}. Use `jax.grad` or `jax.vjp` of `fr.unroll` for a model that shortens time."
            )
        mask = None if 0 in (self.rows, length) else steps.mask
        return dataclasses.replace(self, steps=length, mask=mask, resets=steps.resets, has_time=steps.has_time)

    def loop(
        self, cell: Cell, params: Params, xs: PyTree, state: State, chunked: Layer | None = None
    ) -> tuple[PyTree, State]:
        if chunked is None or self.backend != "auto" or self.needs_every_state:
            return run_loop(self, cell, params, xs, state)
        if self.observer is not None:
            observer = functools.partial(self.observer, has_chunked_form=True)
            return run_loop(dataclasses.replace(self, observer=observer), cell, params, xs, state)
        bare = Unrolling(self.rows, self.steps, self.time_axis, self.reverse, None, None, None, None, "auto", "auto")
        return jax.lax.platform_dependent(
            cpu=lambda: run_loop(self, cell, params, xs, state),
            default=lambda: _traced_once(chunked, bare, self.mask, self.resets, params, xs, state),
        )

    def _in_chunks(self, length: int, layer: Cell, params: Params, xs: PyTree, state: State) -> tuple[PyTree, State]:
        def run_chunk(start: Any, steps: int, along_time: Any, state: State, is_first: bool) -> tuple[PyTree, State]:
            xs, mask, resets, every = along_time
            probes = Probes(self.probes.first if is_first else None, every)
            timeline = dataclasses.replace(self, start=start, steps=steps, mask=mask, resets=resets, probes=probes)
            return layer.over_time(dataclasses.replace(timeline, checkpoint=None), params, xs, state)

        along_time = (xs, self.mask, self.resets, self.probes.every)
        return run_in_chunks(run_chunk, along_time, state, self.steps, length, self.time_axis, self.reverse)


def _only_hands_on_state(layer: Layer) -> bool:
    """Whether it is a composite of ours whose members each run in a direction of their own."""
    is_ours = type(layer).over_time.__module__.startswith("funcrnn.")
    return is_ours and not isinstance(layer, Cell) and bool(members(layer))


def _length(xs: PyTree, time_axis: int) -> int:
    return jax.tree.leaves(xs)[0].shape[time_axis]


@functools.partial(jax.jit, static_argnums=(0, 1))
def _traced_once(layer: Layer, bare: Unrolling, mask: Any, resets: Any, *arguments: Any) -> tuple[PyTree, State]:
    """JAX traces every platform's branch. Under this `jit`, a model's equal layers share one trace."""
    return layer.over_time(dataclasses.replace(bare, mask=mask, resets=resets), *arguments)
