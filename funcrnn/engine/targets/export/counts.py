"""What one step of a stream computes."""

from __future__ import annotations

import collections
import math
from collections.abc import Sequence

from funcrnn.engine.program import tensors as ir

MULTIPLY_ADDS, OTHERS = "multiply-adds", "other operations"


def operations(body: Sequence[ir.Instruction], times: int = 1) -> collections.Counter[str]:
    """Multiply-adds, each function by name, and the rest. Every branch counts, and one turn of each `while`."""
    counts: collections.Counter[str] = collections.Counter()
    for part in body:
        if not isinstance(part, ir.Nest):
            counted = isinstance(part, ir.Repeat) and not part.count.terms
            counts += operations(part.body, times * (part.count.offset if counted else 1))  # pyright: ignore
            continue
        points = times * math.prod(axis.extent or 1 for axis in part.axes)
        for store in part.stores:
            summed = store.value if store.combine == "add" and getattr(store.value, "operation", "") == "mul" else None
            counts[OTHERS] += points * bool(store.combine and not summed)
            for applied in (own for own in store.parts if isinstance(own, ir.Apply)):
                fused, name = applied is summed or applied.operation == "fma", applied.operation
                counts[MULTIPLY_ADDS if fused else name if name in ir.FUNCTIONS else OTHERS] += points
    return counts
