"""Runs one cell over time: wraps its step in the call's mask, resets and key, and hands it to the engine."""

from __future__ import annotations

import dataclasses

import jax
import jax.numpy as jnp

from funcrnn.cell import Cell, Params, PyTree, State
from funcrnn.engine.graph.masking import first_active, first_valid_row
from funcrnn.engine.run import Inputs, LoopCall, Step
from funcrnn.handwritten import has_handwritten_pass, with_handwritten_passes
from funcrnn.sequence.course import Course
from funcrnn.sequence.deferred import DeferredCheck, marked
from funcrnn.sequence.idle_noise import warn_of_dropped_key
from funcrnn.sequence.masking import padding, wrappers
from funcrnn.sequence.masking.wrappers import StepConstants, StepInputs
from funcrnn.sequence.states import first_state
from funcrnn.sequence.traced import TracedFunction
from funcrnn.values import by_row


def run_loop(call: Course, cell: Cell, params: Params, xs: PyTree, state: State) -> tuple[PyTree, State]:
    x = _first_step(call, xs)
    state = first_state(cell, params, x, state, call.rows, call.key)
    state = state if call.probes.first is None else wrappers.add_probe(state, call.probes.first)
    step_key = time = None
    if call.key is not None:
        warn_of_dropped_key(cell)
        sequence_key, step_key = jax.random.split(call.key)
        cell, params = cell.draw_noise(sequence_key, params, x, state)
        time = call.start + jnp.arange(call.steps, dtype=jnp.int32)
    fixed, resets = StepConstants(params, step_key), call.resets if jax.tree.leaves(state) else None

    traced = _traced(cell, fixed, x, state) if call.mask is not None or call.checks is not None else None
    mixing = padding.Mixing.of(traced, call.rows) if traced and call.mask is not None else padding.Mixing()
    checks, to_check = marked(traced, call.rows) if traced and call.checks is not None else ([], None)
    if call.mask is not None:
        if mixing.anywhere:
            xs = padding.filled_from_each_step(call.without_padding(xs), call.mask, call.time_axis)
        initial = None if resets is None else wrappers.or_zeros(cell.initial_state(params, x), state)
        first = padding.first_valid_state(state, initial, resets, call.mask, call.time_axis, call.reverse)
        any_valid, _ = first_valid_row(call.mask.ravel(), None)
        fixed = fixed._replace(x=None if mixing.anywhere else x, state=first, any_valid=any_valid)

    def wrapped(running: Cell) -> Step:
        step = wrappers.plain(running) if not checks else wrappers.also_giving(wrappers.plain(running), to_check)
        step = step if call.mask is None else wrappers.masked(step, mixing, handwritten=running is not cell)
        step = wrappers.probed(step) if call.needs_every_state else step
        # Resets go to the initial state of `cell`: a graph cannot size its wires through wrapped nodes.
        return _for_engine(step if resets is None else wrappers.resetting(step, cell, call.reverse))

    active = _active(call, resets)
    has_pass = call.backward == "auto" and has_handwritten_pass(cell)
    run = LoopCall(
        step=wrapped(cell),
        handwritten=wrapped(with_handwritten_passes(cell)) if has_pass else None,
        constants=fixed,
        carry=state,
        inputs=Inputs(
            active, time, StepInputs(xs, None if active is call.mask else call.mask, resets, call.probes.every)
        ),
        rows=call.rows,
        steps=call.steps,
        time_axis=call.time_axis,
        reverse=call.reverse,
        backend=call.backend,
        bare=call.backward == "autodiff",
        rows_apart=not mixing.anywhere,
    )
    if call.observer is not None:
        call.observer(call.names or (cell.kind,), run)
        run = dataclasses.replace(run, backend="scan", bare=True)  # only its types are wanted, and this refuses nothing
    state, ys = run()
    if call.checks is not None and checks:
        ys, values = ys
        call.checks.add([DeferredCheck(value, call.mask, check) for value, check in zip(values, checks, strict=True)])
    return ys, state


def _first_step(call: Course, xs: PyTree) -> PyTree:
    """Each row's first input that counts."""
    if call.mask is not None:
        return first_active(xs, call.mask, call.time_axis, call.reverse)
    if isinstance(call.steps, int) and not call.steps:
        return jax.tree.map(lambda leaf: jnp.zeros((call.rows, *leaf.shape[2:]), leaf.dtype), xs)
    return jax.tree.map(lambda leaf: jax.lax.index_in_dim(leaf, -call.reverse, call.time_axis, keepdims=False), xs)


def _traced(cell: Cell, fixed: StepConstants, x: PyTree, state: State) -> TracedFunction | None:
    step = wrappers.plain(cell)
    try:
        return TracedFunction(lambda x, state: step(fixed, StepInputs(x, key=fixed.key), state), x, state)
    except jax.errors.JAXTypeError:  # `first_state` lets this pass only where jit is disabled
        return None


def _active(call: Course, resets: jax.Array | None) -> jax.Array | None:
    """The steps at which anything happens: a reset acts at a masked step too, and a probe at every step."""
    if call.mask is None or call.needs_every_state:
        return None
    return call.mask if resets is None else call.mask | resets


def _for_engine(step: wrappers.Step) -> Step:
    def for_engine(fixed: StepConstants, state: State, inputs: Inputs) -> tuple[State, PyTree]:
        mask = inputs.active if inputs.rows.mask is None else inputs.rows.mask
        now = inputs.rows._replace(
            x=inputs.rows.x if fixed.x is None else by_row(mask, inputs.rows.x, fixed.x),
            mask=mask,
            key=None if fixed.key is None else jax.random.fold_in(fixed.key, inputs.time),
        )
        return step(fixed, now, state)[::-1]

    return for_engine
