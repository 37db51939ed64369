"""The rules for `jax.vmap`.

A user's loop takes the map into its step at once, as `lax.scan` does, with the axis wherever the operands have it. A
loop with rows or with a hand-written backward pass only records the map, which is then applied last: it is
differentiated for one member, and a target may treat the members as more rows.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.interpreters import batching

from funcrnn.engine import choose
from funcrnn.engine.graph.loop import FlatFunction, Loop, Mapped, pick
from funcrnn.engine.graph.mapped import Axes, mapped_results, with_map_inside
from funcrnn.engine.primitive.loop import for_jax, keeping_types, loop_p
from funcrnn.engine.primitive.tangent import LinearMap, evaluate, tangent_p
from funcrnn.engine.targets.xla.scan import on_scan


@keeping_types
def _map_loop(operands: Sequence[Any], axes: Axes, *, loop: Loop) -> tuple[Sequence[Any], Axes]:
    size = _size(operands, axes)
    if not size or _is_sharded(operands):
        return _map_by_jax(for_jax(loop), operands, axes)
    if loop.maps or loop.has_rows or loop.is_hand_written:
        level = Mapped(size, tuple(axis is not None for axis in axes))
        results = loop_p.bind(*_axes_first(operands, axes), loop=dataclasses.replace(loop, maps=(level, *loop.maps)))
        return _shared_unmapped(results, mapped_results(loop, size, level.operands))

    loop, operands, result_axes = with_map_inside(loop, size, operands, axes)
    # With many members a step may have become one that XLA runs better, and differentiates too.
    may_choose = loop.backend == "auto" and loop.reverse_mode is not None and jax.default_backend() == "cpu"
    if may_choose and choose.why_plain_scan(loop):
        return on_scan(loop)(*operands), result_axes
    return loop_p.bind(*operands, loop=loop), result_axes


@keeping_types
def _map_tangents(operands: Sequence[Any], axes: Axes, *, linear: LinearMap) -> tuple[Sequence[Any], Axes]:
    size = _size(operands, axes)
    if not size or _is_sharded(operands):
        return _map_by_jax(functools.partial(evaluate, linear=linear, plain=True), operands, axes)
    level = Mapped(size, tuple(axis is not None for axis in axes))
    mapped = dataclasses.replace(linear, maps=(level, *linear.maps))
    results = tangent_p.bind(*_axes_first(operands, axes), linear=mapped)

    # A tangent is shared if no mapped operand reaches the result, and no mapped tangent does.
    on_primals, _, on_tangents = linear.split_operands(level.operands)
    through_primals = mapped_results(linear.loop, size, on_primals)
    through_tangents = linear.flow.reached(pick(pick(range(len(on_primals)), linear.takes), on_tangents))
    differs = [a or b for a, b in zip(through_primals, through_tangents, strict=True)]
    return _shared_unmapped(results, pick(differs, linear.gives))


def _size(operands: Sequence[Any], axes: Axes) -> int:
    return next(array.shape[axis] for array, axis in zip(operands, axes, strict=True) if axis is not None)


def _is_sharded(operands: Sequence[Any]) -> bool:
    """Whether an axis is sharded explicitly, which the types of a loop's results cannot say."""
    return any(any(jax.typeof(array).sharding.spec) for array in operands)


def _axes_first(operands: Sequence[Any], axes: Axes) -> list[Any]:
    return [array if axis is None else jnp.moveaxis(array, axis, 0) for array, axis in zip(operands, axes, strict=True)]


def _shared_unmapped(results: Sequence[Any], differs: Sequence[bool]) -> tuple[list[Any], Axes]:
    """Each result has the map's axis first. One that is the same for all members loses it, as with `lax.scan`."""
    return [a if on else a[0] for a, on in zip(results, differs, strict=True)], [0 if on else None for on in differs]


def _map_by_jax(function: FlatFunction, operands: Sequence[Any], axes: Axes) -> tuple[list[Any], Axes]:
    results = list(jax.vmap(function, tuple(axes))(*operands))
    return results, [0] * len(results)


batching.primitive_batchers[loop_p] = _map_loop
batching.primitive_batchers[tangent_p] = _map_tangents
