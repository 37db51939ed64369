"""Prints a tensor program, for people to read.

program(fixed_0: float32[3], first_1: float32[3], xs_2: float32[T, 3]) -> (last_3: float32[3])
  for i in 3: t0[i] = first_1[i]
  repeat n0 < T:
    for i in 3: t0[i] = fma(fixed_0[i], t0[i], xs_2[n0, i])
  for i in 3: last_3[i] = t0[i]
"""

from __future__ import annotations

import collections
from collections.abc import Iterator, Sequence
from typing import Any

from funcrnn.engine.program import tensors as ir

_LETTERS = "ijklmpqrs"
_INFIX = {"add": "+", "accumulate": "+", "sub": "-", "mul": "*", "div": "/", "lt": "<", "le": "<=", "eq": "=="}


def text_of(program: ir.TensorProgram, setup: Sequence[ir.Instruction] = ()) -> str:
    """`setup` is what runs once before it."""
    printer = _ProgramPrinter((*program.operands, *program.results))
    operands, results = (", ".join(map(printer.declared, group)) for group in (program.operands, program.results))
    before = ["  setup:", *printer.lines(setup, "    ")] if setup else []
    return "\n".join([f"program({operands}) -> ({results})", *before, *printer.lines(program.body, "  ")])


class _ProgramPrinter:
    def __init__(self, outside: Sequence[ir.Buffer]) -> None:
        self._names: dict[Any, str] = {buffer: f"{buffer.name or 'array'}_{i}" for i, buffer in enumerate(outside)}
        self._names[ir.STEPS] = "T"
        self._counts: collections.Counter[str] = collections.Counter()

    def name(self, thing: ir.Buffer | ir.Axis) -> str:
        if thing not in self._names:
            stem = "t" if isinstance(thing, ir.Buffer) else "n"
            self._names[thing] = f"{stem}{self._counts[stem]}"
            self._counts[stem] += 1
        return self._names[thing]

    def declared(self, buffer: ir.Buffer) -> str:
        sizes = ", ".join("T" if size is None else str(size) for size in buffer.shape)
        return f"{self.name(buffer)}: {buffer.dtype.name}[{sizes}]"

    def lines(self, body: Sequence[ir.Instruction], margin: str) -> Iterator[str]:
        for part in body:
            if isinstance(part, ir.Nest):
                yield from (margin + line for line in self._nest(part))
            elif isinstance(part, ir.Call):
                settings = (str(s) if isinstance(s, int) else self._index(s) for s in part.settings)
                results = ", ".join(map(self.name, part.results))
                arguments = ", ".join([*map(self.name, part.arguments), *settings])
                yield f"{margin}{results}{' = ' if results else ''}call {part.routine}({arguments})"
            elif isinstance(part, ir.Swap):
                yield f"{margin}swap {self.name(part.one)}, {self.name(part.other)}"
            else:
                yield f"{margin}{self._header(part)}:"
                yield from self.lines(part.body, margin + "  ")

    def _header(self, block: ir.Block) -> str:
        if isinstance(block, ir.Part):
            return f"part {self.name(block.piece)} < {block.piece.extent}"
        if isinstance(block, ir.Padded):
            return f"for the rows of {self.name(block.flags)}[{self._index(block.turn)}]"
        if not isinstance(block, ir.Repeat):
            return f"{'while' if isinstance(block, ir.While) else 'if'} {self.name(block.flag)}"
        count = self._index(block.count) + (f" / {block.per}" if block.per > 1 else "")
        count = f"min({count}, {block.most})" if block.most else count
        start = f"{self._index(block.start)} <= " if block.start != ir.Index() else ""
        return f"repeat {start}{self.name(block.counter)} < {count}{', last first' if block.reverse else ''}"

    def _nest(self, nest: ir.Nest) -> list[str]:
        for i, axis in enumerate(nest.axes):
            self._names[axis] = _LETTERS[i] if i < len(_LETTERS) else f"i{i}"
        stores = [self._store(store, nest) for store in nest.stores]
        if not nest.axes:
            return stores
        header = f"for {', '.join(f'{self.name(axis)} in {axis.extent}' for axis in nest.axes)}:"
        return [f"{header} {stores[0]}"] if len(stores) == 1 else [header, *(f"  {store}" for store in stores)]

    def _store(self, store: ir.Store, nest: ir.Nest) -> str:
        over = ", ".join(self.name(axis) for axis in nest.axes if axis not in ir.axes_in(store.target))
        reduction = f"{store.combine} over {over} of " if store.combine else ""
        return f"{self._value(store.target)} = {reduction}{self._value(store.value)}"

    def _value(self, value: ir.Expression, nested: bool = False) -> str:
        if isinstance(value, ir.Number):
            return str(value.value)
        if isinstance(value, ir.Position):
            return f"({self._index(value.index)})"
        if isinstance(value, ir.Load):
            return self.name(value.buffer) + (
                f"[{', '.join(map(self._index, value.indices))}]" if value.indices else ""
            )
        if value.operation in _INFIX:
            text = f" {_INFIX[value.operation]} ".join(self._value(argument, True) for argument in value.arguments)
            return f"({text})" if nested else text
        name = value.dtype.name if value.operation == "convert" else value.operation
        return f"{name}({', '.join(map(self._value, value.arguments))})"

    def _index(self, index: ir.Index) -> str:
        terms = []
        for term, factor in index.terms:
            text = self.name(term) if isinstance(term, ir.Axis) else self._value(term, True)
            terms.append({1: text, -1: f"-{text}"}.get(factor, f"{factor} * {text}"))
        terms += [str(index.offset)] if index.offset or not terms else []
        return " + ".join(terms).replace("+ -", "- ")
