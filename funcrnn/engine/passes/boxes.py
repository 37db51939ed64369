"""Bounds the elements that an access touches, to tell that two accesses never meet."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from funcrnn.engine.program import tensors as ir


class Interval(NamedTuple):
    """The indices from `low` to `high`, plus terms that are the same all through the nest, such as a step's number."""

    low: float
    high: float
    terms: frozenset[tuple[Any, int]]


Box = tuple[Interval, ...]


def ranges_of(nest: ir.Nest) -> dict[ir.Axis, range]:
    return {axis: range(axis.extent or 1) for axis in nest.axes}


def box_of(access: ir.Load, ranges: Mapping[ir.Axis, range]) -> Box:
    """Where it may be while the nest's axes stay in these ranges."""
    return tuple(_interval(index, ranges) for index in access.indices)


def _interval(index: ir.Index, ranges: Mapping[ir.Axis, range]) -> Interval:
    if index.computed:
        return Interval(-float("inf"), float("inf"), frozenset())
    low = high = index.offset
    for axis, factor in index.terms:
        if axis in ranges:
            ends = factor * ranges[axis][0], factor * ranges[axis][-1]
            low, high = low + min(ends), high + max(ends)
    return Interval(low, high, frozenset(pair for pair in index.terms if pair[0] not in ranges))


def may_meet(one: Box, other: Box) -> bool:
    return all(a.terms != b.terms or (a.low <= b.high and b.low <= a.high) for a, b in zip(one, other, strict=True))
