"""The text of the two C files for a model."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from funcrnn.cell import Params, PyTree, State
from funcrnn.engine.program.unfit import Unfit
from funcrnn.engine.stream import FinalStep, Timing
from funcrnn.sequence.arguments import check_arguments
from funcrnn.sequence.frames.recording import most_steps, recorded
from funcrnn.sequence.frames.stepping import FrameStep, final_params
from funcrnn.sequence.mistakes import naming_the_cause


def c_files(
    model: FrameStep,
    params: Params,
    xs: PyTree,
    state: State,
    name: str,
    *,
    record_example: bool,
    sample_rate: float | None,
) -> tuple[str, str]:
    """The header and the source for one stream, which starts as the first row of `xs` and of `state` does."""
    params = final_params("to_c", params, xs, state)
    is_fresh = state is None
    xs, longest = jax.tree.map(_with_values, xs), most_steps(model.pace)
    with naming_the_cause(params, xs):
        steps = None if jax.tree.leaves(xs) else longest
        settings, _ = check_arguments(xs, state, steps=steps)
        if not settings.rows or not settings.steps:
            raise ValueError("to_c needs an example with at least one row and one step; `xs` is empty.")

        def first_row(leaf: Any) -> Any:
            if not settings.batched:
                return jnp.expand_dims(leaf, 0)
            return leaf[:1] if jnp.ndim(leaf) else leaf

        xs = jax.tree.map(lambda leaf: jnp.asarray(first_row(leaf)[:, :longest]), xs)
        model.layer.check_values(xs, None)
        xs = jax.tree.map(lambda leaf: jnp.swapaxes(leaf, 0, 1), xs)
        if not record_example:
            xs = jax.tree.map(lambda leaf: jnp.asarray(_random((longest, *leaf.shape[1:]), leaf.dtype)), xs)
        x = jax.tree.map(lambda leaf: leaf[0], xs)
        state = model.first_state(params, x, jax.tree.map(first_row, state), 1)
    try:
        final = FinalStep(model.step, params, x, state, skips_outputs=model.skips_outputs)
        timing = Timing(sample_rate, model.pace.stride, model.pace.delay if is_fresh else None)
        return final.c_files(name, timing, *recorded(model, params, xs, state))
    except Unfit as unfit:
        raise ValueError(f"This model cannot be written as C: {unfit}.") from None


def _with_values(leaf: Any) -> Any:
    """For an example that is only a shape and a type."""
    return _random(leaf.shape, leaf.dtype) if isinstance(leaf, jax.ShapeDtypeStruct) else leaf


def _random(shape: tuple[int, ...], dtype: Any) -> Any:
    """Numbers between −1 and 1, or the tokens 0 and 1, which any vocabulary has."""
    if jnp.issubdtype(dtype, jax.dtypes.prng_key):
        return jax.random.split(jax.random.key(0, dtype=dtype), shape)
    random = np.random.default_rng(0)
    values = random.uniform(-1, 1, shape) if jnp.issubdtype(dtype, jnp.inexact) else random.integers(0, 2, shape)
    return values.astype(dtype)
