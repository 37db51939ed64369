"""The kernel's arrays: its operands, with each matrix in the order in which the workers load it, and its results."""

from __future__ import annotations

from collections.abc import Sequence

import jax
import jax.numpy as jnp

from funcrnn.engine.targets.cuda.lanes import LanePiece
from funcrnn.engine.targets.cuda.layout import CHUNK, ELEMENT_BYTES, RING_TURNS, KernelLayout, PlacedProduct
from funcrnn.engine.targets.cuda.rows import program as ir
from funcrnn.engine.targets.cuda.source import reads_of


def operand_arrays(layout: KernelLayout, operands: ir.Operands) -> list[jax.Array]:
    """What the kernel reads, in the order of its parameters."""
    kinds = {
        ir.Input: operands.streams,
        ir.Carried: operands.states,
        ir.Context: operands.contexts,
        ir.Vector: operands.vectors,
    }
    read = [arrays[index] for kind, arrays in kinds.items() for index in reads_of(layout, kind)]
    return [*read, *(_packed(layout, p, operands.matrices[p.matmul.product.matrix]) for p in layout.products)]


def result_shapes(layout: KernelLayout, rows: int, steps: int) -> list[jax.ShapeDtypeStruct]:
    """The last states, the output streams and, for a grid, the rings, which the launcher fills with ones beforehand."""
    program = layout.lanes.program
    shapes = [jax.ShapeDtypeStruct((rows, span.width), program.dtype) for span in program.next_states]
    for stream, _ in program.outputs:
        leading = (steps, rows) if stream.time_major else (rows, steps)
        shapes.append(jax.ShapeDtypeStruct((*leading, stream.width), stream.dtype))
    if layout.team.scope == "grid":
        shapes.append(jax.ShapeDtypeStruct((layout.teams(rows), RING_TURNS, layout.ring_bytes), jnp.uint8))
    return shapes


def as_results(program: ir.Program, arrays: Sequence[jax.Array]) -> ir.Results:
    """The results among the arrays of `result_shapes`."""
    states = len(program.next_states)
    return ir.Results(list(arrays[:states]), list(arrays[states : states + len(program.outputs)]))


def _packed(layout: KernelLayout, product: PlacedProduct, matrix: jax.Array) -> jax.Array:
    """The weights as [block][slot][worker][chunk]."""
    matmul, tiling, blocks = product.matmul, product.tiling, layout.team.blocks
    per_chunk = CHUNK // ELEMENT_BYTES[tiling.element]
    if tiling.element == "tf32":
        matrix = jax.lax.reduce_precision(matrix.astype(jnp.float32), exponent_bits=8, mantissa_bits=10)
    else:
        matrix = matrix.astype(tiling.element)
    by_column = _dealt(layout, matrix if matmul.product.transposed else matrix.T, matmul.results)
    by_column = _padded(by_column, 1, tiling.columns).reshape(blocks * tiling.columns, -1)
    weights = _dealt(layout, by_column.T, matmul.terms).reshape(-1, blocks * tiling.columns)
    weights = _padded(weights, 0, tiling.splits * tiling.chunks * per_chunk)
    if not tiling.on_tensor_cores:
        weights = weights.reshape(tiling.chunks, tiling.splits, per_chunk, blocks, tiling.across, tiling.groups)
        return jnp.einsum("csebag->bcasge", weights).reshape(blocks, -1)
    # In lane 4n + q, word 2k + m of a tile holds column 8m + n and word q of the kth chunk of a pair.
    depth = (tiling.chunks // 4, tiling.splits, 2, 2, 4, per_chunk // 4)
    weights = weights.reshape(*depth, blocks, tiling.groups, tiling.across, 2, 8)
    return jnp.einsum("cspkqebgamn->bcpasgnqkme", weights).reshape(blocks, -1)


def _dealt(layout: KernelLayout, array: jax.Array, pieces: Sequence[LanePiece]) -> jax.Array:
    """The pieces of the first axis as [block][that block's share of every piece], padded with zeros."""
    blocks = layout.team.blocks
    parts = [_padded(array[p.start : p.start + p.width], 0, blocks * layout.share(p.width)) for p in pieces]
    return jnp.concatenate([part.reshape(blocks, -1, array.shape[1]) for part in parts], axis=1)


def _padded(array: jax.Array, axis: int, size: int) -> jax.Array:
    return jnp.pad(array, [(0, size - n if a == axis else 0) for a, n in enumerate(array.shape)])
