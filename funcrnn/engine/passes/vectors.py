"""Gives each nest the axis that runs along the lanes of its vectors."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence

from funcrnn.engine.passes import cost
from funcrnn.engine.passes.plan import Machine, Tiling, lanes_for, last_dimension, widest_float
from funcrnn.engine.program import tensors as ir

# A step of up to so many operations, on arrays of up to so many elements, may be quicker with no vectors at all.
# The small systems of `benchmarks/recurrences.py` are.
_LONGEST_SCALAR_STEP, _LARGEST_SCALAR_ARRAY = 250, 16
_SHORTEST_VECTOR_BYTES = 16


def vectors_for(
    tiling: Tiling, machine: Machine, fixed: Collection[ir.Buffer]
) -> tuple[dict[ir.Nest, ir.Axis | None], int]:
    """The axis of each nest, and the lanes of the program's vectors. The `fixed` operands will be packed."""
    program, lanes = tiling.program, lanes_for(tiling.program, machine)

    def vector_axis(nest: ir.Nest) -> ir.Axis | None:
        shape = cost.shape_of(nest, lambda buffer: tiling.innermost.get(buffer, last_dimension(buffer)), fixed)
        if program.is_repeatable and nest.stores[0].depends_on_order:
            shape = shape._replace(may_fill=shape.reductions[0].axes)
        _, place = cost.cheapest(shape, tuple(axis.extent or 1 for axis in nest.axes), lanes)
        return None if place is None else nest.axes[place]

    vector_of = {nest: vector_axis(nest) for nest in ir.nests_of(program.body)}
    nests = nests_of_steps(program.body)
    if _is_better_in_scalars(nests, vector_of):
        vector_of |= dict.fromkeys(nests)
    longest = max((axis.extent or 1 for nest in nests if (axis := vector_of[nest])), default=1)
    enough = max(_SHORTEST_VECTOR_BYTES // widest_float(program), 1 << (longest - 1).bit_length())
    return vector_of, min(lanes, enough)


def nests_of_steps(body: Sequence[ir.Instruction]) -> list[ir.Nest]:
    """The nests that run at every step."""
    return ir.nests_of([part for part in body if isinstance(part, ir.Repeat) and part.follows_steps] or body)


def _is_better_in_scalars(nests: Sequence[ir.Nest], vector_of: dict[ir.Nest, ir.Axis | None]) -> bool:
    """A short step that builds its vectors a number at a time would spend its time on shuffles."""
    by_number = ir.written_by(nest for nest in nests if vector_of[nest] is None)
    loads = (load for nest in nests if vector_of[nest] for load in nest.stores[0].loads)
    if not any(load.buffer in by_number and load.buffer.size > 1 for load in loads):
        return False
    operations = sum(math.prod(axis.extent or 1 for axis in nest.axes) * cost.instructions_of(nest) for nest in nests)
    largest = max(access.buffer.size for nest in nests for access in nest.accesses)
    return operations <= _LONGEST_SCALAR_STEP and largest <= _LARGEST_SCALAR_ARRAY
