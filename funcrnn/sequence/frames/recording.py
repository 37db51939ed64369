"""Runs a model in JAX, for the self-test of its export."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from funcrnn.cell import Params, PyTree, State
from funcrnn.engine.program.unfit import Unfit
from funcrnn.retiming import Pace
from funcrnn.sequence.frames.stepping import FrameStep
from funcrnn.values import partition

_MOST_STEPS = 32
_FEWEST_STEPS, _MOST_NUMBERS = 4, 4096
_TOLERANCE, _TOLERANCE_IN_16_BITS = 1e-4, 5e-2
_NUDGE = 2.0**-22


def most_steps(pace: Pace) -> int:
    """The most that are recorded. After long windows, that is enough for a few outputs."""
    return max(_MOST_STEPS, pace.delay + 1 + (_FEWEST_STEPS - 1) * pace.stride)


def recorded(model: FrameStep, params: Params, xs: PyTree, state: State) -> tuple[PyTree, PyTree, float]:
    """The first inputs, their outputs, and the share of an output's size by which another machine may differ.

    Time is first. It stops before a change in the last bits has grown, so that a chaotic model gives no false alarm.
    """
    floats, rebuilt = partition((params, xs, state), _is_floating)
    steps = None if jax.tree.leaves(xs) else most_steps(model.pace)

    @jax.jit
    def run(floats: list[Any], factor: float) -> PyTree:
        params, xs, state = rebuilt(leaf * jnp.asarray(factor, leaf.dtype) for leaf in floats)
        return jax.lax.scan(lambda state, x: model.step(params, x, state)[::-1], state, xs, steps)[1]

    with jax.default_matmul_precision("highest"):
        ys, *nudged = (run(floats, 1 + nudge) for nudge in (0.0, _NUDGE, -_NUDGE))
    times = None
    if model.skips_outputs:
        times = np.flatnonzero(ys[1])
        if not times.size:
            raise Unfit("the example to record ends before the model's first output; pass a longer one")
        ys, *nudged = (jax.tree.map(lambda leaf: leaf[times], each) for each, _ in (ys, *nudged))
    if not (outputs := jax.tree.leaves(ys)):
        raise Unfit("its step has no output")
    narrow = any(leaf.dtype.itemsize < 4 for leaf in (*floats, *filter(_is_floating, outputs)))
    tolerance = _TOLERANCE_IN_16_BITS if narrow else _TOLERANCE
    numbers = sum(leaf.size // len(outputs[0]) for leaf in jax.tree.leaves((xs, ys)))  # for each output
    steady = (
        _steady(y, z, tolerance / 5) for other in nudged for y, z in zip(outputs, jax.tree.leaves(other), strict=True)
    )
    kept = max(1, min(max(_FEWEST_STEPS, _MOST_NUMBERS // max(numbers, 1)), *steady))
    read = kept if times is None else times[kept - 1] + 1
    return jax.tree.map(lambda x: x[:read], xs), jax.tree.map(lambda y: y[:kept], ys), tolerance


def _is_floating(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array | np.ndarray) and jnp.issubdtype(leaf.dtype, jnp.inexact)


def _steady(ys: Any, others: Any, tolerance: float) -> int:
    """The number of steps before the two part."""
    if jnp.issubdtype(ys.dtype, jax.dtypes.prng_key):
        return len(ys)
    a, b = (
        np.nan_to_num(np.asarray(y).astype(complex), posinf=0, neginf=0).reshape(len(y), y.size // len(y))
        for y in (ys, others)
    )
    apart = (abs(a - b) > tolerance * abs(a).max(initial=0)).any(1)
    return int(apart.argmax()) if apart.any() else len(ys)
