"""Prints code for people to read: a value that is used once stands where it is used, and a matrix has two indices."""

from __future__ import annotations

import collections
import re
from collections.abc import Mapping, Sequence
from typing import Any

from funcrnn.engine.program import tensors as ir
from funcrnn.engine.targets.c.code import Code, Place, Scope, Value, Write, values_in
from funcrnn.engine.targets.c.render import Renderer
from funcrnn.engine.targets.c.vectors import VectorTypes

_WIDTH = 116
_INNERMOST_BRACKETS = re.compile(r"\([^()\[\]]*\)|\[[^()\[\]]*\]")
_ARGUMENT = re.compile(r"(?<=\w\()\{(\d+)\}(?=[,)])|(?<=, )\{(\d+)\}(?=[,)])")


class ReadableRenderer(Renderer):
    """`row_lengths` has the buffers that are declared as matrices, and `stems` the names of some temporaries."""

    def __init__(
        self,
        types: VectorTypes,
        code: Code,
        names: Mapping[Any, str],
        outputs: Sequence[ir.Buffer],
        row_lengths: Mapping[ir.Buffer, int],
        stems: Mapping[ir.Buffer, str],
    ) -> None:
        self._row_lengths, self._stems = row_lengths, stems
        super().__init__(types, code, [], names, outputs)
        self._uses: collections.Counter[Value] = collections.Counter()
        self._count_uses(code.root)
        self._waiting: dict[Value, tuple[str, set[object]]] = {}
        self._words_read: set[str] = set()

    def _count_uses(self, scope: Scope) -> None:
        for statement in self._statements(scope):
            if isinstance(statement, Write):
                place = statement.place
                at_once = self._types.lanes == 1 or self._variable(place) or self._is_one_vector(place)
                self._uses.update([statement.value] * (1 if at_once else 2) + 2 * values_in(place))
                continue
            for i, argument in enumerate(statement.arguments):
                plain = isinstance(argument, Value) and isinstance(statement, Value)
                self._uses.update(values_in(argument) * (statement.template.count(f"{{{i}}}") if plain else 2))
            if isinstance(statement, Scope):
                self._count_uses(statement)

    def name(self, thing: Any, stem: str) -> str:
        return super().name(thing, self._stems.get(thing[0] if isinstance(thing, tuple) else thing, stem))

    def lines(self) -> list[str]:
        lines = super().lines()
        variables = dict.fromkeys(name for slots in self._slots.values() for name, _, _ in slots.values())
        return [*lines, *(f"  (void){name};" for name in variables if name not in self._words_read)]

    def _scope(self, scope: Scope) -> list[str]:
        lines, margin = [], "  " * (scope.depth + 1)

        def declare(values: Sequence[Value]) -> None:
            for value in values:
                text = self._waiting.pop(value)[0]
                lines.append(f"{margin}{self._types.vector(value.dtype)} {self.name(value, 'v')} = {text};")

        for statement in self._statements(scope):
            if isinstance(statement, Scope):
                declare(list(self._waiting))
                header = statement.header.format(*map(self.text, statement.arguments))
                lines += [f"{margin}{header} {{", *self._scope(statement), f"{margin}}}"]
                continue
            arguments = [statement.value] if isinstance(statement, Write) else statement.arguments
            parts = [value for value in dict.fromkeys(arguments) if value in self._waiting]
            while parts and len(margin) + len(self._statement(statement)) + 14 * isinstance(statement, Value) > _WIDTH:
                declare([parts.pop(max(range(len(parts)), key=lambda i: len(self._waiting[parts[i]][0])))])
            text = self._statement(statement)
            reads = {region for part in parts for region in self._waiting.pop(part)[1]}
            if isinstance(statement, Write):
                changed = self._region(statement.place)
                declare([value for value, (_, read) in self._waiting.items() if changed in read])
                lines.append(margin + text)
            else:
                self._waiting[statement] = text, reads | {self._region(a) for a in arguments if isinstance(a, Place)}
                declare([statement] * (self._uses[statement] > 1))
        return lines

    def _region(self, place: Place) -> object:
        """Equal for places that may overlap: temporaries take turns in the scratch, and an output may be an input."""
        return "scratch" if place.buffer in self.in_memory else "steps" if None in place.buffer.shape else place.buffer

    def _statement(self, statement: Value | Write) -> str:
        if isinstance(statement, Write):
            text = self._write(statement.place, statement.value)
            waiting = self._waiting.get(statement.value, ("",))[0]
            return text.replace(f"= ({waiting});", f"= {waiting};")
        first = statement.arguments[0] if statement.arguments else None
        if isinstance(first, Place):
            text = self._element(first, 0) if self._types.lanes == 1 else self._read(first, statement)
            self._words_read.update(re.findall(r"\w+", text))
            return text
        # A whole argument of a call needs no brackets.
        template = _ARGUMENT.sub(lambda match: f"{{bare[{match[1] or match[2]}]}}", statement.template)
        bare = [self._waiting[a][0] if a in self._waiting else self.text(a) for a in statement.arguments]
        return template.format(*map(self.text, statement.arguments), bare=bare)

    def text(self, argument: Any, lane: int = 0) -> str:
        if not isinstance(argument, Value) or argument not in self._waiting:
            return super().text(argument, lane)
        text = outermost = self._waiting[argument][0]
        while _INNERMOST_BRACKETS.search(outermost):
            outermost = _INNERMOST_BRACKETS.sub("", outermost)
        return text if text[0].isalpha() and " " not in outermost else f"({text})"

    def _element(self, place: Place, lane: int) -> str:
        if (length := self._row_lengths.get(place.buffer)) is None:
            return super()._element(place, lane)
        offset, terms = place.address.plus(place.stride.times(lane))
        row = ir.Index(offset // length, tuple((term, by // length) for term, by in terms if by >= length))
        column = ir.Index(offset % length, tuple((term, by) for term, by in terms if by < length))
        start = f"{self.name(place.buffer, 't')}[{self.text(row)}]"
        if column.terms and self._types.lanes == 1:  # so that GCC keeps one pointer, and not one for each column
            return f"({start} + {self.text(column._replace(offset=0))})[{column.offset}]"
        return f"{start}[{self.text(column)}]"
