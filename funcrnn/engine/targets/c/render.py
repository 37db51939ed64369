"""Prints `Code` as C. A small buffer that is only ever reached at constant places becomes a few variables."""

from __future__ import annotations

import collections
from collections.abc import Callable, Container, Mapping, Sequence
from typing import Any

from funcrnn.engine.passes.cost import LINE
from funcrnn.engine.program import tensors as ir
from funcrnn.engine.targets.c.code import Action, Code, Place, Scope, Value, Write, live_statements
from funcrnn.engine.targets.c.memory import MOST_SHUFFLED
from funcrnn.engine.targets.c.vectors import VectorTypes, is_from_scalar

_MOST_VARIABLES = 32  # No processor has more vector registers.
# In one function. GCC 12 took 3 s over a function with none, 4 s with 128, 22 s with 256, and minutes with 1,283.
MOST_PREFETCHES = 128
Slot = tuple[str, int, int]
"""Where an element is: the variable, the lane, and how many lanes the variable holds."""


class Renderer:
    """Attributes:
    in_memory: the temporaries that are used, and are not variables.
    """

    def __init__(
        self,
        types: VectorTypes,
        code: Code,
        results: Sequence[Value],
        names: Mapping[Any, str],
        outputs: Sequence[ir.Buffer],
        never_variables: Container[ir.Buffer] = (),
        ahead: Mapping[Any, int] | None = None,
        in_steps: bool = False,
    ) -> None:
        """`names` has the axes that the function is given, and the operands and results.

        `ahead` has the counters of steps, each with how far ahead of it those arrays are fetched into the cache.
        `in_steps` says that the whole function runs inside their loop.
        """
        self._ahead, self._runs_once = ahead or {}, bool(ahead) and not in_steps
        self._prefetches = 0
        self._types, self._root, self._names = types, code.root, dict(names)
        self._live = live_statements(code.root, results, outputs)
        self._slots: dict[ir.Buffer, dict[int, Slot]] = {}
        self._declarations: list[str] = []
        self._scalars: set[ir.Buffer] = set()
        self._counts: collections.Counter[str] = collections.Counter()
        reads: dict[ir.Buffer, list[Place]] = collections.defaultdict(list)
        writes: dict[ir.Buffer, list[tuple[int, Write]]] = collections.defaultdict(list)
        passed: dict[ir.Buffer, None] = {}
        for scope in sorted(code.root.nested(), key=lambda scope: scope.depth):
            for statement in self._statements(scope):
                if isinstance(statement, Write):
                    writes[statement.place.buffer].append((scope.depth, statement))
                elif isinstance(statement, Action):
                    passed.update((part, None) for part in statement.arguments if isinstance(part, ir.Buffer))
                elif statement.arguments and isinstance(place := statement.arguments[0], Place):
                    reads[place.buffer].append(place)
        self.in_memory = [
            buffer
            for buffer in {**writes, **reads, **passed}
            if buffer not in names
            and (
                buffer in never_variables
                or buffer in passed
                or not self._promote(buffer, reads[buffer], writes[buffer])
            )
        ]

    def _statements(self, scope: Scope) -> list[Any]:
        return [statement for statement in scope.statements if statement in self._live]

    def name(self, thing: Any, stem: str) -> str:
        if thing not in self._names:
            self._counts[stem] += 1
            self._names[thing] = f"{stem}{self._counts[stem]}"
        return self._names[thing]

    def _promote(self, buffer: ir.Buffer, reads: list[Place], writes: list[tuple[int, Write]]) -> bool:
        """The writes in the deepest loop say which elements share a variable."""
        places = [*reads, *(write.place for _, write in writes)]
        if any(place.address.terms or place.stride.terms for place in places):
            return False
        if buffer.size == 1 and buffer.dtype.kind in "iu" and all(place.lanes == 1 for place in places):
            # A counter stays in an integer register. A trip to a vector and back would add 8 cycles to its chain.
            self._declarations.append(f"  {self._types.scalar(buffer.dtype)} {self.name(buffer, 't')}[1] = {{0}};")
            return True
        groups: dict[int, tuple[int, ...]] = {}
        for _, write in sorted(writes, key=lambda pair: -pair[0]):
            if groups.keys().isdisjoint(elements := _elements(write.place)):
                groups.update(dict.fromkeys(elements, elements))
        shuffled = {place for place in places if groups.get(place.address.offset) != _elements(place)}
        variables = list(dict.fromkeys(groups.values()))
        covered = all(element in groups for place in shuffled for element in _elements(place))
        if not covered or len(variables) > _MOST_VARIABLES or sum(p.lanes for p in shuffled) > 2 * MOST_SHUFFLED:
            return False
        self._slots[buffer] = {}
        # A counter stays in an integer register. The trip to a vector one and back takes some ten cycles.
        is_counter = buffer.dtype.kind != "f" and all(is_from_scalar(write.value) for _, write in writes)
        if is_counter and all(place.lanes == 1 for place in places):
            self._scalars.add(buffer)
        kind = self._types.scalar(buffer.dtype) if buffer in self._scalars else self._types.vector(buffer.dtype)
        for i, elements in enumerate(variables):
            name = self.name((buffer, i), "s")
            self._declarations.append(f"  {kind} {name} = {{0}};")
            self._slots[buffer].update((element, (name, lane, len(elements))) for lane, element in enumerate(elements))
        return True

    def lines(self) -> list[str]:
        return [*self._declarations, *self._scope(self._root)]

    def _scope(self, scope: Scope) -> list[str]:
        lines, margin, fetched = [], "  " * (scope.depth + 1), set[Any]()
        for statement in self._statements(scope):
            place = next(iter(statement.arguments), None)
            lines += [margin + line for line in self._prefetch(place, fetched)] if isinstance(place, Place) else []
            if isinstance(statement, Scope):
                header = statement.header.format(*map(self.text, statement.arguments))
                once = self._runs_once
                self._runs_once &= not any(getattr(a, "axis", None) in self._ahead for a in statement.arguments)
                lines += [f"{margin}{header} {{", *self._scope(statement), f"{margin}}}"]
                self._runs_once = once
            elif isinstance(statement, Write):
                lines.append(margin + self._write(statement.place, statement.value))
            elif isinstance(statement, Action):
                lines.append(margin + statement.template.format(*map(self.text, statement.arguments)))
            else:
                if isinstance(place, Place):
                    text = self._read(place, statement)
                else:
                    text = statement.template.format(*map(self.text, statement.arguments))
                lines.append(f"{margin}{self._types.vector(statement.dtype)} {self.name(statement, 'v')} = {text};")
        return lines

    def _prefetch(self, place: Place, fetched: set[Any]) -> list[str]:
        """A task's part of an array jumps at each step, which the processor does not foresee."""
        size, step = place.buffer.dtype.itemsize, [pair for pair in place.address.terms if pair[0] in self._ahead]
        if None not in place.buffer.shape or not step or abs(step[0][1]) * size <= 2 * LINE or place.is_gathered:
            return []
        lines = []
        for lane in range(place.lanes) if abs(place.stride.offset) * size < LINE and not place.stride.terms else ():
            offset = (place.address.offset + lane * place.stride.offset) * size
            line = place.buffer, place.address.terms, offset // LINE
            if line not in fetched and self._prefetches < MOST_PREFETCHES:
                fetched.add(line)
                self._prefetches += 1
                distance = step[0][1] * self._ahead[step[0][0]] * size
                lines.append(f"__builtin_prefetch((void *)((uintptr_t)&{self._element(place, lane)} + {distance}));")
        return lines

    def text(self, argument: Any, lane: int = 0) -> str:
        if isinstance(argument, Value):
            return self._names.get(argument, argument.template)
        if isinstance(argument, ir.Buffer):
            return self.name(argument, "t")
        return self._index(argument, lambda value: self._types.lane(self.text(value), 0 if value.uniform else lane))

    def _index(self, index: ir.Index, scalar: Callable[[Value], str]) -> str:
        def term(one: Any) -> str:
            if isinstance(one, tuple):
                return " * ".join(map(term, one))
            return f"(ptrdiff_t){scalar(one)}" if isinstance(one, Value) else self.name(one, "i")

        parts = [term(one) if factor == 1 else f"{factor} * {term(one)}" for one, factor in index.terms]
        return " + ".join([*parts, str(index.offset)] if index.offset or not parts else parts).replace("+ -", "- ")

    def _element(self, place: Place, lane: int) -> str:
        if place.buffer in self._slots:
            name, own, _ = self._slots[place.buffer][_elements(place)[lane]]
            return self._types.lane(name, own)
        return f"{self.name(place.buffer, 't')}[{self.text(place.address.plus(place.stride.times(lane)), lane)}]"

    def _variable(self, place: Place) -> str | None:
        """The variable that is just this place."""
        own = self._slots.get(place.buffer)
        slots = [own[element] for element in _elements(place)] if own else []
        same = slots and all(slot == (slots[0][0], lane, place.lanes) for lane, slot in enumerate(slots))
        return slots[0][0] if same else None

    def _is_one_vector(self, place: Place) -> bool:
        in_memory = place.buffer not in self._slots
        return in_memory and place.is_contiguous and (place.whole or place.lanes == self._types.lanes)

    def _strided(self, place: Place) -> str | None:
        """The arguments of a call that moves the lanes one by one. Outside the steps, short code matters more."""
        if not self._runs_once or place.lanes <= 4 or place.is_gathered or place.buffer in self._slots:
            return None
        return f"&{self._element(place, 0)}, {self.text(place.stride)}, {place.lanes}"

    def _read(self, place: Place, value: Value) -> str:
        vector = self._types.vector(value.dtype)
        if variable := self._variable(place):
            return f"{self._types.splat(value.dtype)}({variable})" if place.buffer in self._scalars else variable
        if place.lanes == 1:
            return f"{self._types.splat(value.dtype)}({self._element(place, 0)})"
        if self._is_one_vector(place):
            return f"*(const {vector}_in_memory *)&{self._element(place, 0)}"
        if arguments := self._strided(place):
            return f"{self._types.strided(value.dtype, 'load')}({arguments})"
        return f"({vector}){{{', '.join(self._element(place, lane) for lane in range(place.lanes))}}}"

    def _write(self, place: Place, value: Value) -> str:
        text, vector = self.text(value), self._types.vector(value.dtype)
        if variable := self._variable(place):
            return f"{variable} = {self._types.lane(text, 0) if place.buffer in self._scalars else text};"
        if place.lanes > 1 and self._is_one_vector(place):
            return f"*({vector}_in_memory *)&{self._element(place, 0)} = {text};"
        if place.lanes > 3 and place.is_contiguous and place.buffer not in self._slots:
            size = place.lanes * self._types.held_as(value.dtype).itemsize
            return f"{{ {vector} part = {text}; __builtin_memcpy(&{self._element(place, 0)}, &part, {size}); }}"
        if arguments := self._strided(place):
            return f"{self._types.strided(value.dtype, 'store')}({arguments}, {text});"
        statements = []
        for lane in range(place.lanes):
            slot = self._slots[place.buffer][_elements(place)[lane]] if place.buffer in self._slots else None
            if slot is not None and slot[2] == 1:
                statements.append(f"{slot[0]} = {self._types.splat(value.dtype)}({text}[{lane}]);")
            else:
                statements.append(f"{self._element(place, lane)} = {self._types.lane(text, lane)};")
        return " ".join(statements)


def _elements(place: Place) -> tuple[int, ...]:
    return tuple(place.address.offset + lane * place.stride.offset for lane in range(place.lanes))
