"""Large matrix products as row programs, for the work before and after a generated loop.

XLA copies the operands of a product that sums over their leading axes, as a weight's gradient does, and then multiplies
at a fraction of the processor's rate. The interpreter reads them in place.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from funcrnn.decompositions import complex as pairs
from funcrnn.engine.program import rows as ir
from funcrnn.engine.runtime.cores import cores
from funcrnn.engine.targets import cpu

_LEAST_WORK, _SHORTEST_SIDE, _MOST_BLOCKS = 100_000, 8, 64
_TYPES = ("float32", "float64", "complex64", "complex128")


def multiply(a: jax.Array, b: jax.Array, numbers: Any) -> jax.Array | None:
    """`lax.dot_general(a, b, numbers)` for operands of one type, or None if it is better left to XLA."""
    summed, batch = numbers
    free = [[i for i in range(x.ndim) if i not in (*summed[k], *batch[k])] for k, x in enumerate((a, b))]
    blocks, *sides = _size(a, batch[0]), _size(a, summed[0]), _size(a, free[0]), _size(b, free[1])
    sums_rows = 0 in summed[0] and 0 in summed[1]
    is_large = min(sides) >= _SHORTEST_SIDE and blocks * math.prod(sides) >= _LEAST_WORK
    if a.dtype.name not in _TYPES or not is_large or blocks > (_MOST_BLOCKS if sums_rows else 1):
        return None
    if jnp.iscomplexobj(a):
        on_parts: Any = functools.partial(multiply, numbers=numbers)
        return jax.lax.complex(*pairs.multiply((a.real, a.imag), (b.real, b.imag), on_parts))
    left, right = [*batch[0], *free[0]], [*batch[1], *free[1]]
    if sums_rows:
        result = _outer_sums(_matrix(a, summed[0], left), _matrix(b, summed[1], right), blocks)
    elif 0 in summed[1]:
        result = _product(_matrix(a, left, summed[0]), _matrix(b, summed[1], right), transposed=False)
    else:
        result = _product(_matrix(a, left, summed[0]), _matrix(b, right, summed[1]), transposed=True)
    return result.reshape(*(a.shape[i] for i in left), *(b.shape[i] for i in free[1]))


def _size(array: jax.Array, axes: Sequence[int]) -> int:
    return math.prod(array.shape[i] for i in axes)


def _matrix(array: jax.Array, rows: Sequence[int], columns: Sequence[int]) -> jax.Array:
    return array.transpose(*rows, *columns).reshape(_size(array, rows), -1)


def _outer_sums(left: jax.Array, right: jax.Array, blocks: int) -> jax.Array:
    """`left.T @ right` for each block of columns."""
    height, width = left.shape[1] // blocks, right.shape[1] // blocks
    sums = tuple(ir.Sum(ir.Span(0, i * height, height), ir.Span(1, i * width, width)) for i in range(blocks))
    return jnp.stack(_run([left, right], sums=sums).sums)


def _product(rows: jax.Array, matrix: jax.Array, transposed: bool) -> jax.Array:
    width = matrix.shape[0 if transposed else 1]
    product = ir.Product(ir.Span(0, 0, rows.shape[1]), 0, transposed, width, precise=True)
    output = ir.Stream(width, rows.dtype, time_major=False), ir.Span(1, 0, width)
    return _run([rows], [matrix], (product,), (output,)).outputs[0]


def _run(
    arrays: Sequence[jax.Array],
    matrices: Sequence[jax.Array] = (),
    values: tuple[ir.Value, ...] = (),
    outputs: tuple[tuple[ir.Stream, ir.Span], ...] = (),
    sums: tuple[ir.Sum, ...] = (),
) -> ir.Results:
    """Each thread takes a run of consecutive rows, which the program sees as the steps of one row."""
    count, dtype = len(arrays[0]), arrays[0].dtype
    runs = max(n for n in range(1, cores() + 1) if count % n == 0)
    inputs = tuple(ir.Input(i, array.shape[1]) for i, array in enumerate(arrays))
    streams = tuple(ir.Stream(array.shape[1], dtype, time_major=False) for array in arrays)
    program = ir.Program(dtype, (*inputs, *values), streams, (), outputs, sums, reverse=False, active=None)
    by_run = [array.reshape(runs, count // runs, -1) for array in arrays]
    return cpu.run(program, ir.Operands(runs, count // runs, by_run, [], [], [], matrices))
