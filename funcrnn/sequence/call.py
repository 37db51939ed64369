"""Carries out a checked call: adds a missing batch axis, sets explicit sharding aside, and compiles once."""

from __future__ import annotations

import dataclasses
import functools
import types
from collections.abc import Callable
from typing import Any, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np

from funcrnn.cell import FunctionCell, Layer, Params, PyTree, State
from funcrnn.sequence.arguments import Arrays, Settings, counted_steps
from funcrnn.sequence.timeline import NO_PROBES, Probes, Timeline

Result = TypeVar("Result")


def run(
    layer: Layer, settings: Settings, params: Params, arrays: Arrays, probes: Probes = NO_PROBES, observer: Any = None
) -> tuple[PyTree, State]:
    time_axis = 0 if settings.time_major else 1

    def with_batch_axis(params: Params, arrays: Arrays, probes: Probes) -> tuple[PyTree, State]:
        xs, state = jax.tree.map(_strongly_typed, arrays.xs), arrays.state
        mask = counted_steps(jnp, settings, arrays.lengths, arrays.mask)
        resets = counted_steps(jnp, settings, None, arrays.resets)
        if not settings.batched:
            along_time = (xs, mask, resets, probes.every)
            xs, mask, resets, every = jax.tree.map(lambda a: jnp.expand_dims(a, 1 - time_axis), along_time)
            state, first = jax.tree.map(lambda leaf: jnp.expand_dims(leaf, 0), (state, probes.first))
            probes = Probes(first, every)
        timeline = Timeline(
            rows=settings.rows,
            steps=settings.steps,
            time_axis=time_axis,
            reverse=settings.reverse,
            mask=mask,
            resets=resets,
            key=arrays.key,
            checkpoint=settings.checkpoint,
            backend=settings.backend,
            backward=settings.backward,
            probes=probes,
            observer=observer,
        )
        ys, state = timeline.run(layer, params, xs, state)
        if settings.batched:
            return ys, state
        return jax.tree.map(lambda y: y.squeeze(1 - time_axis), ys), jax.tree.map(lambda leaf: leaf[0], state)

    shardings = _result_shardings(settings, params, arrays)
    if shardings is None:
        return with_batch_axis(params, arrays, probes)
    automatic = cast(Any, jax.sharding.auto_axes(with_batch_axis, out_sharding=shardings))
    return automatic(params, arrays, probes)


def _strongly_typed(leaf: Any) -> jax.Array:
    """So that the step meets the same types on every path."""
    array = jnp.asarray(leaf)
    return jax.lax.convert_element_type(array, array.dtype) if jax.typeof(array).weak_type else array


def _result_shardings(settings: Settings, params: Params, arrays: Arrays) -> tuple[Any, Any] | None:
    """With explicit mesh axes, the shardings of the outputs and the state: rows are split like the input's."""
    avals = [jax.typeof(leaf) for leaf in jax.tree.leaves((arrays, params)) if isinstance(leaf, jax.Array)]
    mesh = next((aval.sharding.mesh for aval in avals if aval.sharding.mesh.explicit_axes), None)
    if mesh is None:
        return None
    inputs = jax.tree.leaves(arrays.xs)
    leaf, axis = (inputs[0], int(settings.time_major)) if inputs else (jax.tree.leaves(arrays.state)[0], 0)
    rows = jax.typeof(leaf).sharding.spec[axis] if settings.batched else None
    if rows is None:
        return jax.NamedSharding(mesh, jax.P()), jax.NamedSharding(mesh, jax.P())
    return jax.NamedSharding(mesh, jax.P(*[None] * settings.time_major, rows)), jax.NamedSharding(mesh, jax.P(rows))


def compiled_once(function: Callable[..., Result], layer: Layer, settings: Settings, *operands: Any) -> Result:
    """`function(layer, settings, *operands)`, under a `jit` keyed on the layer's value where that says all about it.

    A bare function or a mutable layer may have changed since the last call, so it is traced again; its loops are then
    looked up by what they compute.
    """
    traceable = (jax.Array, np.ndarray, np.generic, float)
    if _is_value(layer) and all(isinstance(leaf, traceable) for leaf in jax.tree.leaves(operands)):
        return _jitted(function)(layer, settings, *operands)
    return function(layer, settings, *operands)


@functools.cache
def _jitted(function: Callable[..., Result]) -> Callable[..., Result]:
    return jax.jit(function, static_argnums=(0, 1))


def _is_value(part: Any) -> bool:
    if isinstance(part, tuple | frozenset):
        return all(map(_is_value, part))
    if isinstance(part, type):
        return True
    if dataclasses.is_dataclass(part):
        options = vars(type(part)).get("__dataclass_params__", getattr(part, "__dataclass_params__"))  # noqa: B009
        fields = dataclasses.fields(part)
        complete = getattr(part, "__dict__", {}).keys() <= {field.name for field in fields} | _cached_names(type(part))
        settled = options.frozen and options.eq and complete and not isinstance(part, FunctionCell)
        return settled and all(field.compare and _is_value(getattr(part, field.name)) for field in fields)
    if callable(part):
        return (getattr(part, "__module__", None) or "").partition(".")[0] in (
            "jax",
            "jaxlib",
            "funcrnn",
        ) and _is_plain(part)
    return part is None or isinstance(part, str | int | float | complex | np.dtype)


@functools.cache
def _cached_names(kind: type) -> set[str]:
    return {name for name in dir(kind) if isinstance(getattr(kind, name, None), functools.cached_property)}


def _is_plain(function: Any) -> bool:
    """Whether a library function holds no array or function of the user's."""
    held = [cell.cell_contents for cell in getattr(function, "__closure__", None) or ()]
    is_bound = isinstance(function, Layer | functools.partial | types.MethodType)
    return not is_bound and all(map(_is_value, held))
