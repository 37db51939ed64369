"""What a program tells the product routines in `runtime/native/product_routines.cc`.

| Routine | Buffers | Settings |
|---|---|---|
| `prepare_product` | matrix, scales | number, the matrix's settings |
| `multiply` | left, target | number, rows, the offset and stride of each buffer in bytes, the step's number |
| `begin_outer_sums` | the totals | number, set, format, which block of each total, width, count, each height |
| `add_outer_products` | right, the lefts | number, rows, count, the offset and stride of each buffer in bytes |
| `finish_outer_sums` | the totals | number |
| `multiply_once` | left, matrix, target, panels | rows, 2 × (offset, stride), step, slab, offset, the matrix's |
| `multiply_all_rows` | left, matrix, scales, flags, target | rows, rows from step to step or 0, the matrix's settings |
| `sum_all_outer_products` | left, right, flags, sums | set, format, rows, height, width, runs, blocks, strips, masked |

The first five serve a step, and know a product by its number. `multiply_once` is for a matrix that changes at every
step, and packs `slab` columns of it at a time; the numbers of a row of its left factor are `step` bytes apart.
The last two take all steps at once.
"""

from __future__ import annotations

import enum
from typing import NamedTuple

import numpy as np

from funcrnn.engine.program import tensors as ir

Settings = list[int | ir.Index]

MANY_WEIGHTS = 16_384  # In a step. On an LSTM, generated products and the kernels are level here.
MOST_SUMS_TOGETHER = 4  # `kMostLefts` there.

# Packing reads and writes the matrix once, and an unpacked product is slower by a pass over its sums for every four
# rows of the matrix. They are level at about so many rows in all. A single row gains least from packing.
_MOST_ROWS_UNPACKED, _MOST_STEPS_UNPACKED = 16, 32
_DEEPEST_QUADS = (2**31 - 1) // (127 * 128)  # No 32-bit sum can overflow.
# Cutting a row into parts takes some 200 cycles. The unit wins that back on a matrix of so many weights, and on a
# quarter of that if there are too few rows to share the widening of each weight.
_FEWEST_IN_QUADS, _FEW_ROWS = 32_768, 2


def is_large_matrix(height: int, width: int) -> bool:
    """Whether a kernel gains on it. A call costs 1,024 multiply-adds, and a side under 8 wastes its tiles."""
    return height * width >= 1024 and min(height, width) >= 8


class Format(enum.IntEnum):
    """How a product holds its factors. The first five widen the matrix; the last two are for a matrix unit."""

    FLOAT32 = 0
    FLOAT64 = 1
    BFLOAT16 = 2
    FLOAT16 = 3
    INT8 = 4
    BFLOAT16_PAIRS = 5
    INT8_QUADS = 6

    @classmethod
    def of(cls, dtype: np.dtype) -> Format:
        return cls[dtype.name.upper()]


class InstructionSet(NamedTuple):
    """One build of the kernels. `number` is its place in the native library's list."""

    name: str
    number: int
    formats: frozenset[Format]


class StoredMatrix(NamedTuple):
    """The right factor of a product, where it lies in an array.

    Attributes:
        offset, stride: in elements, to the first row and from one to the next.
        transposed: whether those are `width` rows of `depth` numbers, rather than the other way round.
        first_scale: where the scales of its columns start, if it has any.
        precision: that of `ir.Store`.
    """

    dtype: np.dtype
    offset: int | ir.Index
    stride: int
    transposed: bool
    depth: int
    width: int
    first_scale: int | None = None
    precision: str | None = None

    def settings(self, kernels: InstructionSet, rows_at_once: int, all_rows: int, may_pack: bool = True) -> Settings:
        """For a matrix that multiplies `all_rows` rows in one native call."""
        format = self._unit(kernels, rows_at_once)
        if format is None:
            packs = all_rows > (_MOST_STEPS_UNPACKED if rows_at_once == 1 else _MOST_ROWS_UNPACKED)
        else:  # There is less to pack, and more to gain.
            packs = all_rows > _MOST_ROWS_UNPACKED // 4
        packs = packs and may_pack
        format = format if format is not None and packs else Format.of(self.dtype)
        return self.settings_as(format, kernels, rows_at_once, packs)

    def settings_as(self, format: Format, kernels: InstructionSet, rows_at_once: int, packs: bool) -> Settings:
        place = self.offset, self.stride, int(self.transposed), self.depth, self.width
        first_scale = -1 if self.first_scale is None else self.first_scale
        return [kernels.number, int(format), *place, first_scale, rows_at_once, int(packs)]

    def _unit(self, kernels: InstructionSet, rows: int) -> Format | None:
        """A matrix unit narrows the left factor too, so it serves only where that changes next to nothing."""
        format = None
        if self.dtype.name == "bfloat16" and self.precision == ir.BFLOAT16:
            format = Format.BFLOAT16_PAIRS
        is_large = self.depth * self.width >= _FEWEST_IN_QUADS // (4 if rows <= _FEW_ROWS else 1)
        if self.dtype == np.int8 and self.precision != ir.HIGHEST and is_large and self.depth <= _DEEPEST_QUADS:
            format = Format.INT8_QUADS
        return format if format in kernels.formats else None


def format_of_sum(dtype: np.dtype, precision: str | None, kernels: InstructionSet) -> int:
    """For a sum of outer products."""
    in_pairs = dtype == ir.FLOAT32 and precision == ir.BFLOAT16 and Format.BFLOAT16_PAIRS in kernels.formats
    return int(Format.BFLOAT16_PAIRS if in_pairs else Format.of(dtype))
