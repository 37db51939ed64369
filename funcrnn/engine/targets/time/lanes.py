"""Rewrites a program for one series into one that runs a chunk of it in each lane of the vectors."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Sequence

from funcrnn.engine.program import tensors as ir
from funcrnn.engine.program.unfit import Unfit
from funcrnn.engine.targets.time.flow import Flow, is_stream, named


def in_lanes(program: ir.TensorProgram, width: int) -> ir.TensorProgram:
    """Whatever differs among the chunks gains a last axis of this width. Every expression stays as it is."""
    changing = [*named(program.operands, "first"), *filter(is_stream, program.operands), *program.results]
    wide = {
        buffer: ir.Buffer((*buffer.shape, width), buffer.dtype, buffer.name)
        for buffer in Flow(program.body).downstream(changing)
    }

    def widened(nest: ir.Nest) -> ir.Nest:
        if nest.stores[0].target.buffer not in wide:
            return nest
        lane = ir.Axis(width)

        def relocate(_: ir.Load, access: ir.Load) -> ir.Load:
            if access.buffer not in wide:
                return access
            return ir.Load(wide[access.buffer], (*access.indices, ir.Index.of(lane)))

        return ir.Nest((*nest.axes, lane), ir.relocated(nest, relocate).stores)

    operands = tuple(wide.get(buffer, buffer) for buffer in program.operands)
    results = tuple(wide[buffer] for buffer in program.results)
    return ir.TensorProgram(operands, results, ir.map_nests(program.body, widened))


def without_branches(program: ir.TensorProgram) -> ir.TensorProgram:
    """Lanes cannot go separate ways. So every branch runs, and its flag says whether what it hands on is kept."""
    uses, places = _uses(program.body), _holding_places(program.body)

    def flattened(body: Sequence[ir.Instruction]) -> tuple[ir.Instruction, ...]:
        parts: list[ir.Instruction] = []
        for part in body:
            if isinstance(part, ir.Branch):
                handed_on = {buffer for buffer, count in _uses(part.body).items() if count < uses[buffer]}
                if places & handed_on & ir.written_by(part.body):  # If it is not taken, they hold anything at all.
                    raise Unfit("a branch notes the places that it writes, in order to undo that")
                parts += _only_if(part.flag, flattened(part.body), handed_on | set(program.results))
            elif isinstance(part, ir.Repeat):
                parts.append(dataclasses.replace(part, body=flattened(part.body)))
            else:
                parts.append(part)
        return tuple(parts)

    return dataclasses.replace(program, body=flattened(program.body))


def _uses(body: Sequence[ir.Instruction]) -> collections.Counter[ir.Buffer]:
    return collections.Counter(access.buffer for nest in ir.nests_of(body) for access in nest.accesses)


def _holding_places(body: Sequence[ir.Instruction]) -> set[ir.Buffer]:
    """The buffers whose numbers serve as indices just as they are, with no clamp."""
    indices = (index for nest in ir.nests_of(body) for access in nest.accesses for index in access.indices)
    return {term.buffer for index in indices for term in index.computed if isinstance(term, ir.Load)}


def _only_if(flag: ir.Buffer, body: Sequence[ir.Instruction], kept: set[ir.Buffer]) -> tuple[ir.Instruction, ...]:
    def guarded(nest: ir.Nest) -> ir.Nest:
        (store,) = nest.stores
        if store.target.buffer not in kept:
            return nest
        if store.combine:
            raise Unfit("a branch reduces straight into its result")
        old = ir.Load(store.target.buffer, store.target.indices)
        value = ir.Apply("select", (ir.Load(flag, ()), old, store.value), old.dtype)
        return ir.Nest(nest.axes, (ir.Store(store.target, value),))

    return ir.map_nests(body, guarded)
