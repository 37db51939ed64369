"""Estimates what a nest costs, in processor cycles, and holds every number that the passes are tuned by.

Each number says where it comes from: a property of current x86 and Arm cores, or a benchmark that it was set by.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Container, Iterable, Iterator
from typing import NamedTuple

from funcrnn.engine.program import tensors as ir
from funcrnn.values import ceil_div

# The processor

LINE = 64  # The bytes of a cache line.
PER_CYCLE = 2  # Vector instructions of one kind.
LATENCY = 4  # The cycles until the result of a multiplication can be used.
MEMORY_LATENCY = 800  # The cycles until a line arrives from main memory, on a busy server.
FIRST_CACHE = 32 << 10  # The smallest in use.
SECOND_CACHE = 768 << 10  # Three quarters of the usual 1 MB: the rest goes to what passes through.
THIRD_CACHE_BYTES_PER_CYCLE = 24  # To one core. Fitted to LSTMs of 512 units on 2 to 24 rows, on a Zen 5.
# The length of each function in `targets/c/maths.py`, roughly. Division is one instruction, but a slow one.
_INSTRUCTIONS = {**dict.fromkeys(ir.FUNCTIONS, 20), "exp": 12, "pow": 80, "lgamma": 200, "div": 6, "sqrt": 6, "max": 3}

# Threads

CYCLES_PER_THREAD = 50_000  # Waking one takes some 10 microseconds, or 40,000 cycles.
CYCLES_PER_SHARE = 8  # For a number that goes out to memory, to be added to those of other tasks.
MOST_SHARE_BYTES = 256 << 20  # For the shares that all tasks have of the weights' gradients.
ROWS_TO_PAY_FOR_SHARE = 2048  # Adding a share costs what multiplying 40 rows into it does, which is then 2%.
PRODUCT_WORTH_SHARING = 160 << 10  # `kWorthSharing` in the runtime.
CYCLES_TO_HAND_OVER = 2000  # Part of a step to a waiting thread, and to hear back.
LEAST_CYCLES_SAVED = 2 * CYCLES_TO_HAND_OVER
CYCLES_PER_LINE_OF_FACTOR = 30  # That another core reads. Fitted to the backward pass of LSTMs on 4 to 16 rows.
CYCLES_PER_LINE_MOVED = 60  # To another core, and taken back. Set so that a 2-D FFT stays on one thread.
USES_TO_HIDE_MOVING = 32  # Of each element. The next lines then arrive meanwhile, as in a product but not in an FFT.
CYCLES_PER_LINE_HIDDEN = 15  # What is then left. Set so that training 64 x 64 weights on 64 rows stays on one thread.
LEAST_SHARE_SAVED = 0.25  # Of the step. With less, the one thread that does the rest must fetch the others' data.

# Matrix products

LEAST_SHARE_OF_PRODUCTS = 0.25  # Below this, the tiles matter more to the rest of the step than the kernels gain.
# A kernel reads its matrix back and forth, which gains once that outgrows the first cache. On one row it was 15%
# faster than generated code for a GRU of 64 units, and 20% slower for an LSTM of 50.
FEW_ROWS, MANY_WEIGHTS_FOR_FEW_ROWS = 2, 12_288
MOST_BLOCKS = 64  # Each is a call of its own, and so a line of C.
ROWS_TO_READ_MATRIX = 4  # Reading a matrix from the second cache takes as long as multiplying so many rows by it.
MOST_ROWS_AT_ONCE = 48  # Eight tiles. With more, what a step makes of 256 units no longer fits beside the weights.
# For a product whose factors both change. Generated code was quicker on 16 rows, on sides of 24, and on 48 x 48 x 48.
SHORTEST_SIDE_TO_PACK, LEAST_WORK_TO_PACK = 32, 128 << 10
STRIP_BYTES, SLAB_BYTES = 256, 256 << 10  # A row of the kernels' widest tall tile, and `kSlabBytes` in the runtime.
MOST_BYTES_PACKED_FOR_FEW_ROWS = 64 << 20  # Twice a large third cache.

# The length of the code, in instructions. The C compiler's time grows faster than a function's length.

LONGEST_PROGRAM = 6000  # Up to here, nests are written out in full.
LONGEST_NESTS = 160, 64, 24, 8, 0  # The limits that are tried for that, in turn.
LONGEST_NEST_BESIDE_KERNELS = 8  # No register outlasts a call, so longer code would only be slower to compile.
LONGEST_REPEAT, MOST_TURNS_IN_FULL = 600, 8  # For an inner loop that is written out.
LONGEST_FUNCTION, USUAL_FUNCTION = 8000, 1500  # Longer code than the first is cut into functions like the second.

# Memory

SMALLEST_SWAPPED = 512  # Elements. A smaller state may be in 32 registers, where a copy costs nothing.
FEWEST_POINTS_BRANCHED = 1024  # Fewer are in the first cache, where reading both sides of a choice costs little.
FURTHEST_AHEAD = 16  # The steps by which a prefetch may lead. A core has room for about so many lines on their way.


class AccessShape(NamedTuple):
    """Axes are given by their places in the nest. `contiguous` are those along which a vector is one load.

    `interleaved` has those along which it is a column of short rows, each with the length of such a row.
    """

    axes: tuple[int, ...]
    contiguous: tuple[int, ...]
    interleaved: tuple[tuple[int, int], ...] = ()


class NestShape(NamedTuple):
    """All that the cost of a nest depends on, besides its extents."""

    instructions: int
    accesses: tuple[AccessShape, ...]
    reductions: tuple[AccessShape, ...]
    may_fill: tuple[int, ...]


def instructions_of(nest: ir.Nest) -> int:
    """At one point."""
    operations = (part.operation for store in nest.stores for part in store.parts if isinstance(part, ir.Apply))
    return sum(_INSTRUCTIONS.get(operation, 1) for operation in operations)


WIDEST_INTERLEAVED = 8
"""Rows of up to so many numbers are moved as whole vectors. Each takes about as many shuffles as a row has numbers."""


def column_axes(access: ir.Load, rows: ir.Axis, is_target: bool) -> list[ir.Axis] | None:
    """If the access goes along `rows` of a few numbers each, in an array over the steps: its axes within a row."""
    shape = access.buffer.shape
    place = next((i for i, index in enumerate(access.indices) if dict(index.terms).get(rows) == 1), None)
    if place is None or None not in shape[:place] or not 1 < math.prod(shape[place + 1 :]) <= WIDEST_INTERLEAVED:
        return None
    within = [(index, size) for index, size in zip(access.indices, shape, strict=True)][place + 1 :]
    is_whole = all(size == 1 or (index.axis and index.axis.extent == size) for index, size in within)
    if any(index.computed for index in access.indices) or (is_target and not is_whole):
        return None
    return [term for index, _ in within for term, _ in index.terms]


def shape_of(nest: ir.Nest, innermost: Callable[[ir.Buffer], int | None], packed: Container[ir.Buffer]) -> NestShape:
    """`innermost` gives the dimension of a buffer that is contiguous. `packed` ones can be read in any order."""
    place = {axis: i for i, axis in enumerate(nest.axes)}

    def access_shape(access: ir.Load) -> AccessShape:
        axes = sorted(place[axis] for axis in ir.axes_in(access) if axis in place)
        if access.buffer in packed and not any(index.computed for index in access.indices):
            return AccessShape(tuple(axes), tuple(axes))
        inner = innermost(access.buffer)
        if inner is None:
            return AccessShape(tuple(axes), ())
        indices = list(access.indices)
        own = indices[inner].terms
        indices[inner] = ir.Index(0, tuple(pair for pair in own if pair[0] not in place))
        elsewhere = ir.axes_in(ir.Load(access.buffer, tuple(indices)))
        contiguous = tuple(place[a] for a, by in own if a in place and by == 1 and a not in elsewhere)
        interleaved = []
        for i in axes if math.prod(size or 2 for size in access.buffer.shape[inner + 1 :]) == 1 else ():
            if (columns := column_axes(access, nest.axes[i], access is store.target)) is not None:
                interleaved.append((i, math.prod(axis.extent or 1 for axis in columns)))
        return AccessShape(tuple(axes), contiguous, tuple(interleaved))

    (store,) = nest.stores
    target = access_shape(store.target)
    # Two lanes of a scatter must never meet.
    distinct = {term for index in store.target.indices if not index.computed for term, _ in index.terms}
    return NestShape(
        instructions_of(nest),
        tuple(sorted([*map(access_shape, store.loads), *([] if store.combine else [target])])),
        (target,) if store.combine else (),
        tuple(i for axis, i in place.items() if axis in distinct or not store.scatters),
    )


@functools.lru_cache(maxsize=1 << 14)
def cheapest(shape: NestShape, extents: tuple[int, ...], lanes: int, memory: float = 1) -> tuple[float, int | None]:
    """The cycles, and the place of the axis for the lanes. `memory` is the cost of a load: 1 from the first cache."""
    choices = [None, *(i for i in reversed(shape.may_fill) if extents[i] > 1)]
    return min(((_cycles(shape, extents, lanes, memory, i), i) for i in choices), key=lambda pair: pair[0])


def _cycles(shape: NestShape, extents: tuple[int, ...], lanes: int, memory: float, vector: int | None) -> float:
    turns = [ceil_div(extent, lanes) if i == vector else extent for i, extent in enumerate(extents)]

    def moving(access: AccessShape) -> float:
        count = math.prod(turns[i] for i in access.axes)
        if vector is None or vector not in access.axes:
            return count
        if vector in dict(access.interleaved) and extents[vector] % lanes == 0:
            return count * (memory + max(dict(access.interleaved)[vector], 2))
        return count * (memory if vector in access.contiguous else 2 * min(extents[vector], lanes))

    points = math.prod(turns)
    total = points * shape.instructions + sum(map(moving, (*shape.accesses, *shape.reductions)))
    for target in shape.reductions:
        across = vector is not None and vector not in target.axes
        total += points * (not shape.instructions) + across * (8 + 4 * math.prod(turns[i] for i in target.axes))
    return (total + 2 * (vector is not None)) / PER_CYCLE


def cycles_of(nest: ir.Nest, vector: ir.Axis | None, lanes: int) -> float:
    """Of a nest that may be fused, if every access is a whole vector from the first cache."""
    points = math.prod(ceil_div(axis.extent or 1, lanes if axis is vector else 1) for axis in nest.axes)
    accesses = {(access.buffer, access.indices) for access in nest.accesses if ir.axes_in(access) >= set(nest.axes)}
    return points * max(instructions_of(nest) + len(accesses), 1) / PER_CYCLE


def weighted_nests(body: Iterable[ir.Instruction], weight: float = 1 / 64) -> Iterator[tuple[ir.Nest, float]]:
    """Each nest, and about how often it runs for one step of a loop of 64."""
    for part in body:
        if isinstance(part, ir.Nest):
            yield part, weight
        elif isinstance(part, ir.Block):
            yield from weighted_nests(part.body, weight * _turns_of(part))


def _turns_of(block: ir.Block) -> float:
    if isinstance(block, ir.Repeat):
        count = 64 if block.count.terms else block.count.offset
        return min(count / block.per, block.most or count)
    if isinstance(block, ir.Part):
        return block.piece.extent or 1
    return 4 if isinstance(block, ir.While) else 1
