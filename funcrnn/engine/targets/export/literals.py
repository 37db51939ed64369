"""Arrays as C initialisers."""

from __future__ import annotations

import numpy as np

from funcrnn.engine.targets.export.scalars import ScalarTypes

_IN_A_LINE = {"f": 7, "i": 16, "u": 16, "b": 32}


def literal(number: np.generic) -> str:
    return ScalarTypes().literal(number.item(), number.dtype)


def initializer(array: np.ndarray, margin: str = "  ") -> str:
    """Of a vector or a matrix, with enough digits to give the same bits."""
    if array.ndim == 2:
        return (
            "{\n"
            + ",\n".join(margin + initializer(row, margin + " ").replace(f"{{\n{margin} ", "{") for row in array)
            + "}"
        )
    usual = array.dtype == np.float32 and np.isfinite(array).all()
    with np.printoptions(legacy=False):  # `str` follows the user's print options, and this one drops digits
        texts = [f"{number!s}f" for number in array] if usual else list(map(literal, array))
    count = _IN_A_LINE[array.dtype.kind] // (1 + array.dtype.itemsize // 8)
    lines = [", ".join(texts[start : start + count]) for start in range(0, len(texts), count)]
    return "{" + f"\n{margin}" * (len(lines) > 1) + f",\n{margin}".join(lines) + "}"
