"""Runs a lowered loop: shapes JAX's arrays into a row program's operands, and its results back."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from funcrnn.engine.graph.all_steps import AllSteps
from funcrnn.engine.graph.avals import typed_like
from funcrnn.engine.graph.loop import Loop
from funcrnn.engine.graph.nodes import Var
from funcrnn.engine.targets.cuda.rows import program as ir
from funcrnn.engine.targets.cuda.rows.analysis import RowSource
from funcrnn.engine.targets.cuda.rows.lowering import RowLowering
from funcrnn.engine.targets.cuda.rows.rules.products import Matrix

Backend = Callable[[ir.Program, ir.Operands], ir.Results]
_Arrays = list[list[jax.Array]]


def run(lowering: RowLowering, backend: Backend, loop: Loop, *operands: Any) -> list[Any]:
    """Runs `lowering.loop`, or the same with fewer steps."""
    program, values = lowering.program, AllSteps(loop, operands)
    arrays = _operands(lowering, values, loop.split_operands(operands)[1])
    states, outputs = _under_maps(program, backend, loop.steps, len(loop.maps))(arrays)

    for (var, time_axis), output in zip(lowering.exported.items(), outputs, strict=True):
        from_rows = functools.partial(_from_rows, var, lowering.rows.of[var].axis)
        values.provide(var, jax.vmap(from_rows, time_axis, time_axis)(output), time_axis)
    totals = {
        term: _from_rows(term, lowering.rows.of[term].axis, state)
        for term, state in zip(lowering.accumulated, states[loop.carries :], strict=True)
    }

    carry = [typed_like(state.reshape(var.shape), var.aval) for var, state in zip(loop.carry, states, strict=False)]
    ys = [values.stacked(var, axis) for var, axis in zip(loop.ys, loop.y_axes, strict=True)]
    return [*carry, *ys, *values.sums(lowering.sums, totals)]


def matrix_types(lowering: RowLowering) -> list[jax.ShapeDtypeStruct]:
    return [jax.ShapeDtypeStruct(matrix.shape[1:], _matrix_dtype(matrix, lowering)) for matrix in lowering.matrices]


def _operands(lowering: RowLowering, values: AllSteps, carry: Sequence[jax.Array]) -> _Arrays:
    program, rows = lowering.program, lowering.loop.rows

    def stream(source: RowSource, layout: ir.Stream) -> jax.Array:
        axis = 0 if layout.time_major else 1
        to_rows = jax.vmap(functools.partial(_to_rows, source, rows), axis, axis)
        return to_rows(values.stacked(source.var, axis)).astype(layout.dtype)

    def fixed(source: RowSource, rows: int) -> jax.Array:
        return _to_rows(source, rows, values.once(source.var)).astype(program.dtype)

    def matrix(m: Matrix) -> jax.Array:
        blocks = jnp.transpose(jnp.asarray(values.once(m.var)), m.order).reshape(m.shape)
        return blocks[m.block].astype(_matrix_dtype(m, lowering))

    accumulators = [jnp.zeros((rows, span.width), program.dtype) for span in program.next_states[len(carry) :]]
    return [
        list(map(stream, lowering.streams, program.streams)),
        [*(state.reshape(rows, -1).astype(program.dtype) for state in carry), *accumulators],
        [fixed(source, rows) for source in lowering.contexts],
        [fixed(source, 1)[0] for source in lowering.vectors],
        list(map(matrix, lowering.matrices)),
    ]


def _matrix_dtype(matrix: Matrix, lowering: RowLowering) -> Any:
    return min(matrix.var.dtype, lowering.dtype, key=lambda dtype: dtype.itemsize)


def _to_rows(source: RowSource, rows: int, array: jax.Array) -> jax.Array:
    corner = jax.lax.slice(array, (0,) * len(source.shape), source.shape)
    if source.axis is None:
        return jnp.broadcast_to(corner.reshape(1, -1), (rows, corner.size))
    return jnp.moveaxis(corner, source.axis, 0).reshape(rows, -1)


def _from_rows(var: Var, axis: int | None, array: jax.Array) -> jax.Array:
    if axis is None:
        return array.reshape(var.shape)
    return jnp.moveaxis(array.reshape(len(array), *var.shape[:axis], *var.shape[axis + 1 :]), 0, axis)


def _under_maps(program: ir.Program, backend: Backend, steps: int, maps: int) -> Callable[[_Arrays], _Arrays]:
    """The native call. Under `vmap`, copies that share their weights become more rows; others run one after another."""
    if not maps:
        return lambda arrays: list(map(list, backend(program, ir.Operands(len(arrays[1][0]), steps, *arrays))))
    inner = _under_maps(program, backend, steps, maps - 1)
    call = jax.custom_batching.custom_vmap(_under_maps(program, backend, steps, 0))

    @call.def_vmap
    def _(size: int, mapped: Any, arrays: _Arrays) -> tuple[_Arrays, Any]:
        on = mapped[0]
        if any((*on[3], *on[4])):
            results = jax.lax.map(
                lambda i: inner(jax.tree.map(lambda a, m: a[i] if m else a, arrays, on)), jnp.arange(size)
            )
            return results, jax.tree.map(lambda _: True, results)
        by_rows = jax.tree.map(lambda a, m: a if m else jax.lax.broadcast(a, (size,)), arrays[:3], on[:3])
        streams = [_merge(array, layout.time_major) for array, layout in zip(by_rows[0], program.streams, strict=True)]
        states, outputs = inner([streams, *jax.tree.map(_merge, by_rows[1:]), *arrays[3:]])
        states = [_unmerge(state, size) for state in states]
        outputs = [
            _unmerge(a, size, layout.time_major) for a, (layout, _) in zip(outputs, program.outputs, strict=True)
        ]
        return [states, outputs], [[True] * len(states), [True] * len(outputs)]

    return call


def _merge(array: jax.Array, time_major: bool = False) -> jax.Array:
    """Merges the leading axis into the rows."""
    return jax.lax.collapse(array.swapaxes(0, 1), 1, 3) if time_major else jax.lax.collapse(array, 0, 2)


def _unmerge(array: jax.Array, size: int, time_major: bool = False) -> jax.Array:
    if time_major:
        return array.reshape(len(array), size, -1, array.shape[-1]).swapaxes(0, 1)
    return array.reshape(size, -1, *array.shape[1:])
