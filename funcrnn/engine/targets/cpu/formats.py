"""How a product holds its factors, and which way suits each product. See `Format` in native/kernels.h."""

from __future__ import annotations

import enum
from collections.abc import Container

import numpy as np

from funcrnn.engine.program import rows as ir

_DEEPEST_QUADS = (2**31 - 1) // (127 * 128)  # No 32-bit sum can overflow.
_QUADS_TRAILER = 2


class Format(enum.IntEnum):
    """The first four multiply real numbers by a matrix of that type. The others narrow both, for a matrix unit."""

    REAL = 0
    BFLOAT16 = 1
    FLOAT16 = 2
    INT8 = 3
    BFLOAT16_PAIRS = 4
    INT8_QUADS = 5

    @property
    def widened(self) -> Format:
        """The format that multiplies real numbers by the same matrix."""
        return {Format.BFLOAT16_PAIRS: Format.BFLOAT16, Format.INT8_QUADS: Format.INT8}.get(self, self)

    @property
    def in_a_word(self) -> int:
        """How many weights take the memory of one real number."""
        return {Format.REAL: 1, Format.INT8: 4}.get(self.widened, 2)

    def words(self, width: int) -> int:
        """The width of a left factor once it is narrowed."""
        return -(-width // self.in_a_word) + _QUADS_TRAILER * (self == Format.INT8_QUADS)


def of_product(product: ir.Product, matrix_type: np.dtype, offered: Container[Format]) -> Format:
    widened = Format.__members__.get(np.dtype(matrix_type).name.upper(), Format.REAL)
    unit = {Format.BFLOAT16: Format.BFLOAT16_PAIRS, Format.INT8: Format.INT8_QUADS}.get(widened, widened)
    return unit if product.narrow and unit in offered and product.operand.width <= _DEEPEST_QUADS else widened


def of_sum(term: ir.Sum, real: np.dtype, offered: Container[Format]) -> Format:
    narrow = term.narrow and real == np.float32 and Format.BFLOAT16_PAIRS in offered
    return Format.BFLOAT16_PAIRS if narrow else Format.REAL
