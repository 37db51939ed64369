"""Carries out a checked call: adds a missing batch axis, sets explicit sharding aside, and compiles once."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np

from funcrnn.built_in import is_built_in
from funcrnn.cell import Layer, Params, PyTree, State
from funcrnn.quantized import has_quantized, without_gradient
from funcrnn.retiming import Steps, steps_of, unmarked
from funcrnn.sequence.arguments import CallArrays, CallSettings, counted_steps
from funcrnn.sequence.course import NO_PROBES, Probes
from funcrnn.sequence.deferred import DeferredCheck, DeferredChecks
from funcrnn.sequence.timeline import Unrolling

Result = TypeVar("Result")


def run(
    layer: Layer,
    settings: CallSettings,
    params: Params,
    arrays: CallArrays,
    probes: Probes = NO_PROBES,
    *,
    streams: bool = True,
    **hooks: Any,
) -> tuple[PyTree, State]:
    """`hooks` are an `Unrolling`'s `observer` and `checks`."""
    time_axis = 0 if settings.time_major else 1

    def with_batch_axis(params: Params, arrays: CallArrays, probes: Probes) -> tuple[PyTree, State]:
        xs, state = jax.tree.map(_strongly_typed, arrays.xs), arrays.state
        mask = counted_steps(jnp, settings, arrays.lengths, arrays.mask)
        resets = counted_steps(jnp, settings, None, arrays.resets)
        if not settings.batched:
            along_time = (xs, mask, resets, probes.every)
            xs, mask, resets, every = jax.tree.map(lambda a: jnp.expand_dims(a, 1 - time_axis), along_time)
            state, first = jax.tree.map(lambda leaf: jnp.expand_dims(leaf, 0), (state, probes.first))
            probes = Probes(first, every)
        timeline = Unrolling(
            rows=settings.rows,
            steps=settings.steps,
            time_axis=time_axis,
            reverse=settings.reverse,
            mask=None if 0 in (settings.rows, settings.steps) else mask,
            resets=resets,
            key=arrays.key,
            checkpoint=settings.checkpoint,
            backend=settings.backend,
            backward=settings.backward,
            probes=probes,
            streams=streams,
            **hooks,
        )
        ys, state = timeline.run(layer, params, xs, state)
        state = state if settings.batched else jax.tree.map(lambda leaf: leaf[0], state)
        results = jax.tree.map(without_added_axes, ys), state
        return without_gradient(results) if has_quantized(params) else results

    def without_added_axes(y: Any) -> Any:
        added = [] if settings.batched else [1 - time_axis]
        added += [] if (steps_of(y) or Steps()).has_time else [time_axis]
        return jnp.squeeze(unmarked(y), added) if added else unmarked(y)

    shardings = _result_shardings(settings, params, arrays)
    if shardings is None:
        return with_batch_axis(params, arrays, probes)
    automatic = cast(Any, jax.sharding.auto_axes(with_batch_axis, out_sharding=shardings))
    return automatic(params, arrays, probes)


def _strongly_typed(leaf: Any) -> jax.Array:
    """So that the step meets the same types on every path."""
    array = jnp.asarray(leaf)
    return jax.lax.convert_element_type(array, array.dtype) if jax.typeof(array).weak_type else array


def _result_shardings(settings: CallSettings, params: Params, arrays: CallArrays) -> tuple[Any, Any] | None:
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


def carry_out(function: Callable[..., Result], layer: Layer, settings: CallSettings, *operands: Any) -> Result:
    """`function(layer, settings, params, arrays, ...)`, and then the checks that its steps asked for.

    Built-in layers run under a `jit` keyed on their settings. Code of the user's may read a global, a helper or a
    closure that has changed since the last call, so it is traced again; its loops are looked up by what they compute.
    """
    traceable = all(isinstance(a, jax.Array | np.ndarray | np.generic | float) for a in jax.tree.leaves(operands))
    call = _compiled if traceable and is_built_in(layer) else _with_checks
    result, checks = call(function, layer, settings, *operands)
    for deferred in checks:
        values = deferred.values, deferred.mask
        deferred.check(
            *(values if settings.batched else jax.tree.map(lambda a: a.squeeze(+settings.time_major), values))
        )
    return result


def _with_checks(
    function: Callable[..., Result],
    layer: Layer,
    settings: CallSettings,
    params: Params,
    arrays: CallArrays,
    *rest: Any,
) -> tuple[Result, list[DeferredCheck]]:
    checks = DeferredChecks() if settings.concrete else None
    result = function(layer, settings, params, arrays, *rest, checks=checks)
    if checks and checks.missed and (settings.checkpoint or function is not run):
        run(layer, settings._replace(checkpoint=None), params, arrays, checks=checks)  # jit keeps only what they read
    return result, checks.found if checks else []


_compiled = jax.jit(_with_checks, static_argnums=(0, 1, 2))
