"""Adds up a value over the steps of a loop, without losing digits however many steps there are."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from funcrnn.engine.lower.builder import Builder
from funcrnn.engine.lower.rules.elementwise import accumulate
from funcrnn.engine.lower.tensor import Tensor, apply, filled, mapped

# Settling passes over three arrays once in 16 steps, which is felt only for a matrix of weights. In a loop of up to 256
# steps such a total is left plain, unless it may cancel against another: it is then as exact as that of `lax.scan`.
_LARGE_TOTAL, _FEW_STEPS = 1024, 256


class RunningTotal:
    """A total that may later cancel against others: those of the other rows, or of the other side of a subtraction.

    A plain float32 total of a million terms is off by more than the size of one term, and after cancelling that error
    is all that is left. So `recent` takes only a few steps' terms. `settle` then moves it to `high`, and keeps what
    that addition rounded away in `low` (Dekker's Fast2Sum). Together the two have about twice the digits.

    Attributes:
        parts: `[high, low]`; or `[recent]` for a total that is never settled.
    """

    def __init__(self, builder: Builder, shape: Sequence[int], dtype: np.dtype, steps: int, may_cancel: bool) -> None:
        self._builder = builder
        self._zero = filled(shape, 0, dtype)
        self._recent = builder.copy(self._zero)
        self.settles = may_cancel or self._zero.size <= _LARGE_TOTAL or steps > _FEW_STEPS
        self.parts = [builder.copy(self._zero), builder.copy(self._zero)] if self.settles else [self._recent]

    def add(self, term: Tensor) -> None:
        self._add(self._recent, term)

    def _add(self, total: Tensor, term: Tensor) -> None:
        for piece in term.pieces:
            self._add(total.view(piece.tensor.shape, piece.place), piece.tensor)
        if not term.pieces and term.number != 0:
            self._builder.write(mapped(accumulate, total.dtype, total, term), total)

    def settle(self) -> None:
        if not self.settles:
            return
        high, low = self.parts
        plus, minus = (functools.partial(mapped, functools.partial(apply, name), high.dtype) for name in ("add", "sub"))
        lost = minus(self._recent, minus(plus(high, self._recent), high))
        self._builder.write(plus(low, lost), low)
        self._builder.write(plus(high, self._recent), high)
        self._builder.write(self._zero, self._recent)


def joined_total(parts: Sequence[jax.Array]) -> jax.Array:
    """The value of a total, from the arrays that a program gave for its `parts`. A settled one is in float64."""
    if len(parts) == 1:
        return parts[0]
    with jax.enable_x64(True):
        high, low = (part.astype(np.float64) for part in parts)
        return jnp.where(jnp.isfinite(high), high + low, high)  # Once `high` is infinite, `low` is NaN.
