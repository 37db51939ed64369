"""Puts a stream's weights in the order in which they are read, the same for every width of vector."""

from __future__ import annotations

import collections
import dataclasses
import math
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np

from funcrnn.engine.passes import cost
from funcrnn.engine.passes.reuse import without_copies
from funcrnn.engine.passes.tiles import last_dimension
from funcrnn.engine.program import tensors as ir
from funcrnn.engine.program.stream import StreamProgram

_USUAL_LANES = 8
_FEW = 64  # elements, which may be stored twice


class Packed(NamedTuple):
    """Each of the `padded` constants is read along its last dimension, which is to be padded to whole vectors."""

    stream: StreamProgram
    padded: frozenset[ir.Buffer]


class _Reading(NamedTuple):
    """The axes of a packed copy, and a key that is equal for two reads that can share one."""

    axes: tuple[ir.Axis, ...]
    key: Hashable

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(axis.extent or 1 for axis in self.axes)


def packed(stream: StreamProgram) -> Packed:
    """A constant stays as it is if copies would be larger, as for a table that is also a head's matrix."""
    body = _scaled_afterwards(without_copies(stream.program).body)
    readings = {nest: _readings(nest, stream) for nest in ir.nests_of(body)}
    sizes: dict[ir.Buffer, dict[Hashable, float]] = collections.defaultdict(dict)
    for load, reading in (pair for own in readings.values() for pair in own.items()):
        sizes[load.buffer][reading and reading.key] = math.prod(reading.shape) if reading else math.inf
    constants = {b: stream.constants[b] for b, own in sizes.items() if sum(own.values()) > b.size + _FEW}
    copies: dict[Hashable, ir.Buffer] = {}

    def with_copies(nest: ir.Nest) -> ir.Nest:
        def relocate(old: ir.Load, new: ir.Load) -> ir.Load:
            reading = readings[nest].get(old)
            if reading is None or old.buffer in constants:
                return new
            if reading.key not in copies:
                name = old.buffer.name + (
                    f" part {_place(sizes[old.buffer], reading.key)}" * (len(sizes[old.buffer]) > 1)
                )
                copies[reading.key] = ir.Buffer(reading.shape, old.dtype, name)
                constants[copies[reading.key]] = _gathered(stream.constants[old.buffer], old, reading)
            return ir.Load(copies[reading.key], tuple(map(ir.Index.of, reading.axes)))

        return ir.relocated(nest, relocate)

    body = ir.map_nests(body, with_copies)
    in_order = dict(sorted(constants.items(), key=lambda pair: pair[0].name))
    padded = frozenset(copy for copy in copies.values() if copy.shape)
    return Packed(dataclasses.replace(stream, constants=in_order, body=body), padded)


def _place(keys: dict[Hashable, float], key: Hashable) -> int:
    """From 1, by where each starts."""
    return sorted(keys, key=lambda own: own[1]).index(key) + 1  # pyright: ignore


def _readings(nest: ir.Nest, stream: StreamProgram) -> dict[ir.Load, _Reading | None]:
    shape = cost.shape_of(nest, last_dimension, stream.constants)
    place = cost.cheapest(shape, tuple(axis.extent or 1 for axis in nest.axes), _USUAL_LANES)[1]
    vector = None if place is None else nest.axes[place]

    def reading(load: ir.Load) -> _Reading | None:
        if load.dtype == ir.BOOL or any(index.computed for index in load.indices):
            return None
        used = dict.fromkeys(term for index in load.indices for term, _ in index.terms)
        axes = tuple(sorted(used, key=lambda axis: (axis in nest.axes, axis is vector)))
        starts = tuple(index.offset for index in load.indices)
        strides = tuple((axis.extent, *(dict(index.terms).get(axis, 0) for index in load.indices)) for axis in axes)
        return _Reading(axes, (load.buffer, starts, strides))

    return {load: reading(load) for load in nest.accesses if load.buffer in stream.constants}


def _gathered(array: np.ndarray, load: ir.Load, reading: _Reading) -> np.ndarray:
    points = dict(zip(reading.axes, np.indices(reading.shape, sparse=True), strict=True))
    places = (sum((by * points[axis] for axis, by in index.terms), index.offset) for index in load.indices)
    return np.asarray(array[tuple(places)])


def _scaled_afterwards(body: Sequence[ir.Instruction]) -> tuple[ir.Instruction, ...]:
    """Takes the scales of an 8-bit matrix out of the sums of a product."""
    done: list[ir.Instruction] = []
    for part in body:
        if not isinstance(part, ir.Nest):
            assert isinstance(part, ir.Block), "a stream calls no routine, and swaps nothing"
            done.append(dataclasses.replace(part, body=_scaled_afterwards(part.body)))
        elif (found := _scale_of(store := part.stores[0])) is None:
            done.append(part)
        else:
            term, scale = found
            own = {axis: ir.Axis(axis.extent) for axis in part.axes if axis in ir.axes_in(store.target)}
            scaling = ir.Store(store.target, ir.Apply("mul", (store.target, scale), scale.dtype))
            done.append(ir.Nest(part.axes, (ir.Store(store.target, term, "add"),)))
            done.append(
                ir.Nest(tuple(own.values()), (ir.rewritten(scaling, {a: ir.Index.of(b) for a, b in own.items()}),))
            )
    return tuple(done)


def _scale_of(store: ir.Store) -> tuple[ir.Expression, ir.Load] | None:
    """The term of a sum without its scale, and that scale."""
    term = store.value
    if store.combine != "add" or not isinstance(term, ir.Apply) or term.operation != "mul":
        return None
    for weight, other in (term.arguments, term.arguments[::-1]):
        match weight:
            case ir.Apply("mul", (ir.Apply("convert", (ir.Load() as values,)) as widened, ir.Load() as scale)):
                if values.dtype == np.int8 and ir.axes_in(scale) <= ir.axes_in(store.target):
                    return ir.Apply("mul", (other, widened), term.dtype), scale
    return None
