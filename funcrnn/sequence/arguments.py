"""Checks the arguments of `unroll`, before anything is traced."""

from __future__ import annotations

import math
import numbers
from collections.abc import Callable
from typing import Any, NamedTuple, cast

import jax
import jax.core
import jax.numpy as jnp
import numpy as np

from funcrnn.cell import FunctionCell, Layer, PyTree, State, check_key
from funcrnn.display import describe
from funcrnn.engine.choose import BACKENDS
from funcrnn.values import check_choice, is_integer

GUESSED_UNBATCHED = (
    "xs was taken to be one sequence, (T, D). If it is a batch of scalar sequences, pass x[..., None] or batched=True."
)
_GUESSED_BATCHED = "xs was taken to be a batch. If it is one sequence, pass batched=False."


class CallSettings(NamedTuple):
    """The static part of a call. `rows` is 1 for an unbatched one; `concrete` is whether its inputs have values."""

    rows: int
    steps: int
    batched: bool
    time_major: bool
    reverse: bool
    checkpoint: int | None
    backend: str
    backward: str
    concrete: bool


class CallArrays(NamedTuple):
    """The traced part of a call, parameters aside."""

    xs: PyTree
    state: State
    lengths: Any
    mask: Any
    resets: Any
    key: Any


def as_layer(layer: Layer | Callable[..., Any]) -> Layer:
    if isinstance(layer, Layer):
        return layer
    rule = "unroll takes a layer, or a function (params, x, state) -> (y, state)"
    if isinstance(layer, type):
        raise TypeError(f"{rule}; received {layer!r}. Make a layer by calling its constructor, as in fr.lstm(64).")
    if not callable(layer):
        raise TypeError(f"{rule}; received {describe(layer)}. The order is (layer, params, xs).")
    return FunctionCell(layer)


def check_arguments(
    xs: PyTree,
    state: State,
    *,
    reverse: bool = False,
    lengths: Any = None,
    mask: Any = None,
    resets: Any = None,
    time_major: bool = False,
    batched: bool | None = None,
    steps: int | None = None,
    key: jax.Array | None = None,
    checkpoint: int | bool | None = None,
    backend: str = "auto",
    backward: str = "auto",
) -> tuple[CallSettings, CallArrays]:
    check_choice("backend", backend, BACKENDS)
    check_choice("backward", backward, ("auto", "autodiff"))
    if key is not None:
        check_key(key)
    if batched is None:
        batched = has_batch_axis(xs, 1) if jax.tree.leaves(xs) else has_batch_axis(state, 0)
        hint = " " + (_GUESSED_BATCHED if batched else GUESSED_UNBATCHED)
    else:
        batched, hint = bool(batched), ""
    rows, steps = _sizes(xs, state, steps, batched, time_major, hint)
    shape = (steps,) if not batched else (steps, rows) if time_major else (rows, steps)
    mask, resets = _booleans("mask", mask, shape, hint), _booleans("resets", resets, shape, hint)
    lengths = _lengths(lengths, (rows,) if batched else (), steps, hint)
    concrete = all(map(_has_values, jax.tree.leaves((xs, lengths, mask))))
    layout = rows, steps, batched, bool(time_major), bool(reverse)
    settings = CallSettings(*layout, chunk_length(checkpoint, steps), backend, backward, concrete)
    return settings, CallArrays(xs, state, lengths, mask, resets, key)


def check_values(layer: Layer, settings: CallSettings, arrays: CallArrays) -> None:
    if settings.concrete:
        layer.check_values(arrays.xs, counted_steps(np, settings, arrays.lengths, arrays.mask))


def counted_steps(xp: Any, settings: CallSettings, lengths: Any, mask: Any) -> Any:
    """The mask with the lengths folded in, by `xp`: NumPy or its JAX twin."""
    mask = None if mask is None else xp.asarray(mask).astype(bool)
    if lengths is None:
        return mask
    times = xp.arange(settings.steps, dtype="int32")
    within = (times[None] if settings.batched else times) < xp.asarray(lengths)[..., None]
    within = within.T if settings.time_major else within
    return within if mask is None else within & mask


def checked_steps(steps: Any) -> int:
    if not is_integer(steps) or steps < 0:
        raise ValueError(f"steps must be a Python integer, 0 or more (static under jit); received {steps!r}.")
    return int(steps)


def chunk_length(checkpoint: Any, steps: int) -> int | None:
    if checkpoint is None or checkpoint is False or not isinstance(steps, int):
        return None
    if checkpoint is True:
        return math.isqrt(steps) + 1
    if not isinstance(checkpoint, numbers.Integral) or checkpoint < 1:
        raise ValueError(
            f"checkpoint must be a number of steps, 1 or more, or True for about √T; received {checkpoint!r}."
        )
    return int(checkpoint)


def has_batch_axis(tree: PyTree, time_axes: int) -> bool:
    """Whether any leaf has an axis besides those for time and, if it is floating, one for its features."""
    leaves = jax.tree.leaves(tree)
    return any(jnp.ndim(leaf) > time_axes + jnp.issubdtype(jnp.result_type(leaf), jnp.inexact) for leaf in leaves)


def _sizes(xs: PyTree, state: State, steps: Any, batched: bool, time_major: bool, hint: str) -> tuple[int, int]:
    if steps is not None and not jax.export.is_symbolic_dim(steps):
        steps = checked_steps(steps)
    leaves = jax.tree.leaves_with_path(xs)
    if not leaves:
        if steps is None or not jax.tree.leaves(state):
            raise ValueError("With xs=None, unroll needs steps= for the length and a state for the batch size.")
        return (jnp.shape(jax.tree.leaves(state)[0]) or (1,))[0] if batched else 1, cast(int, steps)
    layout = "(T, ...)" if not batched else "(T, B, ...)" if time_major else "(B, T, ...)"
    leading = jnp.shape(leaves[0][1])[: 1 + batched]
    for path, leaf in leaves:
        if not hasattr(leaf, "shape"):
            raise TypeError(
                f"xs must hold arrays; xs{jax.tree_util.keystr(path)} is {leaf!r}. Convert a list with jnp.asarray."
            )
        if len(leaf.shape) <= batched or leaf.shape[: 1 + batched] != leading:
            raise ValueError(
                f"Every leaf of xs must be {layout}, with the same sizes; received shapes "
                f"{[jnp.shape(leaf) for _, leaf in leaves]}. Pad ragged sequences and pass lengths=.{hint}"
            )
    rows, length = (1, leading[0]) if not batched else leading[::-1] if time_major else leading
    if steps is not None and steps != length:
        raise ValueError(f"steps is for xs=None; received steps={steps} and xs with {length} steps. Leave steps out.")
    return rows, length


def _has_values(array: Any) -> bool:
    return not isinstance(array, jax.core.Tracer | jax.ShapeDtypeStruct)


def _as_array(value: Any) -> Any:
    if hasattr(value, "dtype"):
        return value
    return np.asarray(value) if all(map(_has_values, jax.tree.leaves(value))) else jnp.asarray(value)


def _booleans(name: str, value: Any, shape: tuple[int, ...], hint: str) -> Any:
    if value is None:
        return None
    value = _as_array(value)
    if value.shape != shape:
        fix = "Transpose it, or set time_major." if value.shape[::-1] == shape else "Give it one boolean for each step."
        raise ValueError(f"{name} must have the leading shape of xs, {shape}; received {value.shape}. {fix}{hint}")
    if value.dtype != bool and _has_values(value) and not np.isin(value, (0, 1)).all():
        raise ValueError(
            f"{name} must hold booleans, or 0 and 1; received other {value.dtype} values. Pass a comparison."
        )
    return value


def _lengths(lengths: Any, shape: tuple[int, ...], steps: int, hint: str) -> Any:
    if lengths is None:
        return None
    lengths = _as_array(lengths)
    if lengths.shape != shape:
        raise ValueError(f"lengths must have shape {shape}, one for each sequence; received {lengths.shape}.{hint}")
    if not jnp.issubdtype(lengths.dtype, jnp.integer) and lengths.size:
        raise TypeError(f"lengths must be integers; received {lengths.dtype}. Cast them, or pass booleans as mask=.")
    if isinstance(lengths, jax.ShapeDtypeStruct):
        return lengths.update(dtype=np.dtype("int32"))
    if not _has_values(lengths) and lengths.size:  # clipped first, so that the cast cannot wrap round
        return jnp.minimum(jnp.maximum(lengths, 0), min(jnp.iinfo(lengths.dtype).max, 2**31 - 1)).astype(jnp.int32)
    if _has_values(lengths) and isinstance(steps, int):
        values = np.asarray(lengths)
        if (wrong := values[(values < 0) | (values > steps)]).size:
            raise ValueError(
                f"lengths must lie between 0 and T = {steps}; received {wrong[0]}. Pad xs further, or check time_major."
            )
    return lengths.astype("int32")
