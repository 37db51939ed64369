"""Straight-line vector code inside C loops. Nothing is computed twice, and nothing that goes unused is kept.

Every value is a vector of one length. A single number is a *uniform* vector, with that number in each lane: that costs
nothing more, has no branches, and gives the same bits as the same operation on an array.
"""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from funcrnn.engine.graph.reach import reachable
from funcrnn.engine.program import tensors as ir


@dataclasses.dataclass(eq=False)
class Scope:
    """The body of a function, a loop or a branch. `header` is its first line, as a template of `arguments`."""

    depth: int
    header: str = ""
    arguments: tuple[Any, ...] = ()
    statements: list[Value | Write | Action | Scope] = dataclasses.field(default_factory=list)
    is_open: bool = True

    def nested(self) -> list[Scope]:
        """This scope, and all inside it."""
        return [self, *(inner for part in self.statements if isinstance(part, Scope) for inner in part.nested())]


@dataclasses.dataclass(eq=False, slots=True)
class Value:
    """A C expression: a template of its arguments, which are values, indices or one `Place`."""

    template: str
    arguments: tuple[Any, ...]
    dtype: np.dtype
    uniform: bool
    scope: Scope
    number: Any = None

    @property
    def is_plain_bound(self) -> bool:
        """Whether it is a number against which neither a NaN nor the sign of a zero needs care."""
        return self.number is not None and abs(self.number) > 0


class Place(NamedTuple):
    """The first `lanes` lanes of a vector in memory. A value among the terms of `address` may differ by lane.

    `whole` says that the other lanes of a contiguous vector may be touched too.
    """

    buffer: ir.Buffer
    address: ir.Index
    stride: ir.Index
    lanes: int
    whole: bool = False

    @property
    def is_gathered(self) -> bool:
        return any(not value.uniform for value in values_in(self.address))

    @property
    def is_contiguous(self) -> bool:
        return self.stride == ir.Index(1) and not self.is_gathered


@dataclasses.dataclass(eq=False, slots=True)
class Write:
    place: Place
    value: Value

    @property
    def arguments(self) -> tuple[Place, Value]:
        return self.place, self.value


@dataclasses.dataclass(eq=False, slots=True)
class Action:
    """A C statement that is always kept. Its arguments may also be buffers, which it reads or writes whole."""

    template: str
    arguments: tuple[Any, ...]


def terms_in(index: ir.Index) -> list[Any]:
    return [term[1] if isinstance(term, tuple) else term for term, _ in index.terms]


def values_in(argument: Any) -> list[Value]:
    """The values that an argument of a template reads."""
    if isinstance(argument, Value):
        return [argument]
    index = argument.address if isinstance(argument, Place) else argument
    return [term for term in terms_in(index) if isinstance(term, Value)] if isinstance(index, ir.Index) else []


class Code:
    """Builds one C function.

    Attributes:
        floor: a value is computed in the outermost scope where it can be, but in none outside this one.
    """

    def __init__(self) -> None:
        self.root = self.scope = self.floor = Scope(0)
        self._known: dict[Any, Value] = {}
        self._counters: dict[ir.Axis, Scope] = {}

    def value(
        self,
        template: str,
        dtype: np.dtype,
        *arguments: Any,
        uniform: bool | None = None,
        version: Any = None,
        floor: Scope | None = None,
    ) -> Value:
        """`version` tells apart reads of one place before and after a write."""
        key = template, dtype, arguments, version
        known = self._known.get(key)
        if known is not None and known.scope.is_open:
            return known
        scope = floor or self.floor
        for argument in arguments:
            for needed in self._scopes_of(argument):
                scope = needed if needed.depth > scope.depth else scope
        if uniform is None:
            uniform = all(value.uniform for argument in arguments for value in values_in(argument))
        self._known[key] = made = Value(template, arguments, dtype, uniform, scope)
        scope.statements.append(made)
        return made

    def _scopes_of(self, argument: Any) -> Sequence[Scope]:
        if isinstance(argument, Value):
            return (argument.scope,)
        terms = terms_in(argument.address if isinstance(argument, Place) else argument)
        return [term.scope if isinstance(term, Value) else self._counters.get(term, self.root) for term in terms]

    def write(self, place: Place, value: Value) -> None:
        self.scope.statements.append(Write(place, value))

    def act(self, template: str, *arguments: Any) -> None:
        self.scope.statements.append(Action(template, arguments))

    @contextlib.contextmanager
    def block(self, header: str, *arguments: Any, counter: ir.Axis | None = None) -> Iterator[None]:
        outer = self.scope
        self.scope = inner = Scope(outer.depth + 1, header, arguments)
        if counter is not None:
            self._counters[counter] = inner
        yield
        inner.is_open = False
        outer.statements.append(inner)
        self.scope = outer


def live_statements(root: Scope, results: Sequence[Value], outputs: Sequence[ir.Buffer]) -> set[Any]:
    """The statements that the results, or the writes to `outputs`, depend on."""
    parent = {statement: scope for scope in root.nested() for statement in scope.statements}
    writes: dict[ir.Buffer, list[Write]] = {}
    for write in (statement for statement in parent if isinstance(statement, Write)):
        writes.setdefault(write.place.buffer, []).append(write)

    def needs(statement: Any) -> Iterator[Any]:
        yield parent.get(statement, root)
        for argument in statement.arguments:
            yield from values_in(argument)
            if isinstance(argument, Place | ir.Buffer):
                yield from writes.pop(argument.buffer if isinstance(argument, Place) else argument, ())

    actions = [statement for statement in parent if isinstance(statement, Action)]
    return reachable([*results, *actions, *(write for buffer in outputs for write in writes.pop(buffer, ()))], needs)
