"""A model as it runs one step at a time with final parameters: what `compile_step` and `to_c` both start from."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from funcrnn.built_in import members
from funcrnn.cell import Cell, Layer, Params, PyTree, State, call_step
from funcrnn.display import shortened
from funcrnn.engine.program.unfit import Unfit
from funcrnn.engine.stream import FinalStep
from funcrnn.sequence.arguments import as_layer, check_arguments
from funcrnn.sequence.mistakes import naming_the_cause
from funcrnn.sequence.recording import MOST_STEPS, recorded
from funcrnn.sequence.states import first_state
from funcrnn.values import is_traced


def cell_of(layer: Layer | Callable[..., Any], caller: str) -> Cell:
    """Raises a `TypeError` that names the part which has no step, and says why."""
    layer, path = as_layer(layer), []
    if isinstance(layer, Cell):
        return layer
    while whole := [member for member in members(layer) if not isinstance(member, Cell)]:
        inner = min(whole, key=lambda member: not hasattr(member, "step"))
        path += [name for name, member in getattr(layer, "members", ()) if member is inner][:1]
        layer = inner
    reason = getattr(layer, "why_no_step", "it needs the whole sequence")
    where = f"In its member {'/'.join(path)!r}, " if path else ""
    raise TypeError(
        f"{caller} needs a model that runs one step at a time. {where}{shortened(repr(layer))} has no step: {reason}."
    )


def final_params(caller: str, params: Params, *others: PyTree) -> Params:
    """The parameters as JAX's arrays, which a step can index with a traced value. No argument may be traced."""
    if any(is_traced(leaf) for leaf in jax.tree.leaves((params, others))):
        raise TypeError(f"{caller} needs the values of its arguments. Call it outside `jit`, `grad` and `vmap`.")
    return jax.tree.map(lambda leaf: jax.device_put(leaf) if isinstance(leaf, np.ndarray) else leaf, params)


def c_files(
    cell: Cell, params: Params, xs: PyTree, state: State, name: str, *, record_example: bool, sample_rate: float | None
) -> tuple[str, str]:
    """The header and the source for one stream, which starts as the first row of `xs` and of `state` does."""
    params = final_params("to_c", params, xs, state)
    xs = jax.tree.map(_with_values, xs)
    with naming_the_cause(params, xs):
        steps = None if jax.tree.leaves(xs) else MOST_STEPS
        settings, _ = check_arguments(xs, state, steps=steps)
        if not settings.rows or not settings.steps:
            raise ValueError("to_c needs an example with at least one row and one step; `xs` is empty.")

        def first_row(leaf: Any) -> Any:
            if not settings.batched:
                return jnp.expand_dims(leaf, 0)
            return leaf[:1] if jnp.ndim(leaf) else leaf

        xs = jax.tree.map(lambda leaf: jnp.asarray(first_row(leaf)[:, :MOST_STEPS]), xs)
        cell.check_values(xs, None)
        xs = jax.tree.map(lambda leaf: jnp.swapaxes(leaf, 0, 1), xs)
        if not record_example:
            xs = jax.tree.map(lambda leaf: jnp.asarray(_random((MOST_STEPS, *leaf.shape[1:]), leaf.dtype)), xs)
        x = jax.tree.map(lambda leaf: leaf[0], xs)
        state = first_state(cell, params, x, jax.tree.map(first_row, state), 1, None)
    try:
        final = FinalStep(functools.partial(call_step, cell, key=None), params, x, state)
        return final.c_files(name, *recorded(cell, params, xs, state), sample_rate)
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
