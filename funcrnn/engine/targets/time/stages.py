"""Sets apart the parts of a state that can never forget their start, so that the others can still run in parallel.

In this step, `level` forgets, but `t` and `total` do not:

    level = 0.9 * level + table[t % 7] * x
    t = t + 1
    total = total + log(level)

A counter such as `t` is cheap to run *ahead*, alone, which gives each chunk its exact start. A total such as `total`
runs *after* the chunks, in order, on terms that they pass on, so it is rounded just as in the plain loop. A wrong
sorting here can only cost time: the chunks must still meet in every part that they carry.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

from funcrnn.engine.program import tensors as ir
from funcrnn.engine.program.unfit import Unfit
from funcrnn.engine.targets.time.flow import Flow, is_over_steps, is_stream, named, only_for, reads

# How an operation keeps an operand in its result, and the places where that operand may stand.
_KEEPS = {
    **dict.fromkeys(("add", "accumulate"), ("add", (0, 1))),
    "sub": ("add", (0,)),
    "fma": ("add", (2,)),
    **{name: (name, (0, 1)) for name in ("max", "min", "and", "or", "xor")},
}


class TimeStages(NamedTuple):
    """Programs on the loop's own operands and results, and on those `passed` from `chunks` to `after`.

    `settling` has the first values of those parts of the state that may forget, and depend on no input or counter.
    """

    ahead: ir.TensorProgram | None
    chunks: ir.TensorProgram
    after: ir.TensorProgram | None
    passed: tuple[ir.Buffer, ...]
    settling: frozenset[ir.Buffer]


class _Part(NamedTuple):
    """Of the state. `held` is the temporary that has it from step to step."""

    first: ir.Buffer
    held: ir.Buffer
    last: ir.Buffer


def in_stages(program: ir.TensorProgram, reverse: bool) -> TimeStages:
    """For a program with no branch. Raises `Unfit` if nothing in its state may forget."""
    flow = Flow(program.body)
    pairs = zip(named(program.operands, "first"), named(program.results, "last"), strict=True)
    parts = [_Part(first, _source_of(last, flow), last) for first, last in pairs if last.size]
    inputs = set(filter(is_stream, program.operands))
    ahead, late = _sorted(parts, flow, inputs)
    if all(part in ahead or part.held in late for part in parts):
        raise Unfit("the state only counts or adds up, so it never forgets its start")

    passing = _Passing(late, program.operands, reverse)
    body = passing.applied_to(program.body)
    operands, passed = program.operands, tuple(passing.buffers)

    def stage(results: Sequence[ir.Buffer], operands: Sequence[ir.Buffer]) -> ir.TensorProgram:
        return only_for(results, body, operands, {part.first for part in parts if part.last in results})

    driven = flow.downstream([*inputs, *late, *(part.held for part in ahead)])
    late_results = [buffer for buffer in program.results if buffer in late]
    return TimeStages(
        stage([part.last for part in ahead], operands) if ahead else None,
        stage([*(buffer for buffer in program.results if buffer not in late), *passed], operands),
        stage(late_results, (*operands, *passed)) if late_results else None,
        passed,
        frozenset(part.first for part in parts if part.held not in driven),
    )


def _source_of(last: ir.Buffer, flow: Flow) -> ir.Buffer:
    return next((load.buffer for store in flow.stores[last] for load in store.loads), last)


def _sorted(parts: Sequence[_Part], flow: Flow, inputs: set[ir.Buffer]) -> tuple[list[_Part], set[ir.Buffer]]:
    """The parts that run ahead, and all the buffers that are made after the chunks."""
    sources = {part: flow.upstream([part.held]) for part in parts}
    floats = {part.held for part in parts if part.held.dtype.kind == "f"}

    def is_clock(part: _Part) -> bool:
        """A count that wraps around, or a random key."""
        return part.held.dtype.kind in "iu" and sources[part].isdisjoint(inputs | floats)

    lasting = [part for part in parts if is_clock(part) or _accumulates(part.held, flow)]
    others = {part.held for part in parts if part not in lasting}
    needed = flow.upstream(others)
    ahead = [
        part
        for part in lasting
        if sources[part].isdisjoint(others) and (part.held in needed or sources[part].isdisjoint(inputs))
    ]
    return ahead, flow.downstream(part.held for part in lasting if part not in ahead)


def _accumulates(held: ir.Buffer, flow: Flow) -> bool:
    """Whether a step can only add to it, or only raise it, or the like. `max(s + x, 0)` does two, and forgets."""
    cycle = flow.upstream([held]) & flow.downstream([held])
    ways: set[str] = set()

    def keeps(value: ir.Expression) -> bool:
        if not isinstance(value, ir.Apply):
            return isinstance(value, ir.Load) and value.buffer in cycle
        places = [i for i, argument in enumerate(value.arguments) if reads(argument, cycle)]
        if value.operation == "select":
            if places in ([0, 1], [0, 2]):  # as in `where(x > best, x, best)`
                ways.add("record")
                return keeps(value.arguments[places[1]])
            return places == [1, 2] and all(map(keeps, value.arguments[1:]))
        way, allowed = _KEEPS.get(value.operation, ("", ()))
        ways.add(way)
        return len(places) == 1 and places[0] in allowed and keeps(value.arguments[places[0]])

    made = (buffer for buffer in cycle if buffer.dtype == held.dtype)  # and not the conditions
    stores = (store for buffer in made for store in flow.stores[buffer] if not _is_first_value(store))
    return all(keeps(store.value) and not store.combine for store in stores) and len(ways) == 1


def _is_first_value(store: ir.Store) -> bool:
    return isinstance(store.value, ir.Load) and store.value.buffer.name == "first"


class _Passing:
    """Cuts the expressions that make the `late` buffers, where they stop depending on those.

    So `total = fma(a, log(level), total)` becomes `passed[t] = log(level)` and `total = fma(a, passed[t], total)`.
    """

    def __init__(self, late: set[ir.Buffer], operands: Sequence[ir.Buffer], reverse: bool) -> None:
        self._late, self._operands, self._reverse = late, set(operands), reverse
        self.buffers: list[ir.Buffer] = []

    def applied_to(self, body: Sequence[ir.Instruction], loops: Sequence[ir.Repeat] = ()) -> tuple[ir.Instruction, ...]:
        parts: list[ir.Instruction] = []
        for part in body:
            if isinstance(part, ir.Repeat):
                parts.append(dataclasses.replace(part, body=self.applied_to(part.body, (*loops, part))))
            elif isinstance(part, ir.Nest) and part.stores[0].target.buffer in self._late:
                parts += self._cut(part, self._time_in(loops))
            else:
                parts.append(part)
        return tuple(parts)

    def _time_in(self, loops: Sequence[ir.Repeat]) -> ir.Index | None:
        """The step's place in a stream, if what is inside these loops runs once at each step."""
        if not loops or loops[-1].per != 1 or not all(map(is_over_steps, loops)):
            return None
        number = ir.Index(0, tuple((loop.counter, loop.per) for loop in loops))
        return number if loops[-1].reverse == self._reverse else ir.Index.of(ir.STEPS).plus(number.times(-1)).plus(-1)

    def _cut(self, nest: ir.Nest, time: ir.Index | None) -> list[ir.Nest]:
        """The nests that pass values on, and then the nest that reads them."""
        nests: list[ir.Nest] = []
        done: dict[ir.Expression, ir.Expression] = {}

        def index(old: ir.Index) -> ir.Index:
            terms = ((term if isinstance(term, ir.Axis) else visit(term), factor) for term, factor in old.terms)
            return ir.Index(old.offset, tuple(terms))

        def place(old: ir.Load) -> ir.Load:
            return ir.Load(old.buffer, tuple(map(index, old.indices)))

        def visit(old: ir.Expression) -> ir.Expression:
            if old not in done:
                done[old] = changed(old)
            return done[old]

        def changed(old: ir.Expression) -> ir.Expression:
            if isinstance(old, ir.Load) and (old.buffer in self._late or old.buffer in self._operands):
                return place(old)
            if isinstance(old, ir.Apply) and reads(old, self._late):
                return ir.Apply(old.operation, tuple(map(visit, old.arguments)), old.dtype)
            if not any(isinstance(part, ir.Load) for part in ir.subexpressions([old])):
                return old
            if time is None or reads(old, self._late):
                raise Unfit("a running total cannot be set apart from the rest of the state")
            nests.append(self._passed(old, nest, time))
            target = nests[-1].stores[0].target
            return ir.Load(target.buffer, self._indices(old, nest, time))

        (store,) = nest.stores
        late = ir.Nest(nest.axes, (ir.Store(place(store.target), visit(store.value), store.combine),))
        return [*nests, late]

    def _indices(self, value: ir.Expression, nest: ir.Nest, time: ir.Index) -> tuple[ir.Index, ...]:
        return time, *map(ir.Index.of, _axes_of(value, nest))

    def _passed(self, value: ir.Expression, nest: ir.Nest, time: ir.Index) -> ir.Nest:
        axes = _axes_of(value, nest)
        self.buffers.append(ir.Buffer((None, *(axis.extent for axis in axes)), value.dtype, "passed"))
        store = ir.Store(ir.Load(self.buffers[-1], self._indices(value, nest, time)), value)
        own = {axis: ir.Axis(axis.extent) for axis in axes}  # no two nests share an axis
        return ir.Nest(tuple(own.values()), (ir.rewritten(store, {old: ir.Index.of(new) for old, new in own.items()}),))


def _axes_of(value: ir.Expression, nest: ir.Nest) -> list[ir.Axis]:
    used = ir.axes_in(ir.Load(nest.stores[0].target.buffer, (ir.Index.of(value),)))
    return [axis for axis in nest.axes if axis in used]
