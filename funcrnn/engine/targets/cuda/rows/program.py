"""The row program: one step of a loop, written for one row of the batch. It is all that the kernel sees.

A program is a list of values in the order of their computation; each value is a row of numbers with a fixed width. It
names neither the number of rows B nor the number of steps T. Rows never see each other.

All arithmetic is in `Program.dtype`. Arrays may be stored in narrower types, and are converted when read and rounded
when written. A boolean is 0 or 1. `tests/engine/rows_oracle.py` states the meaning in NumPy.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import jax
import numpy as np

from funcrnn.engine.graph.reach import leading_to, reachable

# Each operation has the meaning of the `jax.lax` function of its name, NaN and infinity included, except for these:
# `select(which, if_zero, otherwise)`; `not`, `and` and `or`, on 0 and 1; `round_*`, to the nearest number of that type.
UNARY = (
    *("neg", "abs", "sign", "floor", "ceil", "sqrt", "rsqrt", "exp", "expm1", "log", "log1p", "tanh", "logistic"),
    *("erf", "erfc", "sin", "cos", "not", "round_bfloat16", "round_float16", "round_float32"),
)
BINARY = ("add", "sub", "mul", "div", "max", "min", "pow", "eq", "ne", "lt", "le", "and", "or")
REDUCTIONS = ("add", "max", "min")


class Span(NamedTuple):
    """`width` columns of `Program.values[value]`, from `start`. If `repeated`, column `start`, `width` times."""

    value: int
    start: int
    width: int
    repeated: bool = False


@dataclass(frozen=True)
class _Operand:
    index: int
    width: int


class Input(_Operand):
    """This row of `streams[index]` at this step."""


class Carried(_Operand):
    """This row of `states[index]`, as the step before left it."""


class Context(_Operand):
    """This row of `contexts[index]`: the same at every step."""


class Vector(_Operand):
    """`vectors[index]`: the same for every row and step."""


@dataclass(frozen=True)
class Literal:
    """One number."""

    number: float
    width: int = 1


@dataclass(frozen=True)
class Map:
    """An operation on each column. Every operand has this width."""

    operation: str
    operands: tuple[Span, ...]
    width: int


@dataclass(frozen=True)
class Reduce:
    """One of `REDUCTIONS` along the row. The operand is not repeated."""

    operation: str
    operand: Span
    width: int = 1


@dataclass(frozen=True)
class Concat:
    """The pieces side by side."""

    pieces: tuple[Span, ...]
    width: int


@dataclass(frozen=True)
class Product:
    """`operand @ matrices[matrix]`, or `operand @ matrices[matrix].T` if `transposed`. The operand is not repeated.

    `precise` forbids TF32. With `narrow`, a backend may round the operand to the matrix's type.
    """

    operand: Span
    matrix: int
    transposed: bool
    width: int
    precise: bool = False
    narrow: bool = False


Value = Input | Carried | Context | Vector | Literal | Map | Reduce | Concat | Product


@dataclass(frozen=True)
class Stream:
    """An array with a row for each step: (T, B, width) if `time_major`, else (B, T, width)."""

    width: int
    dtype: np.dtype
    time_major: bool


@dataclass(frozen=True)
class Program:
    """A step, its results, and the direction in which it runs.

    Attributes:
        dtype: float32 or float64.
        values: each reads only earlier ones. None has width 0.
        streams: what `Input` reads.
        next_states: what each state becomes, all at once at the end of the step. Any span may stand here, another
            state's too.
        outputs: the streams written, and what is written to each.
        reverse: steps run from T - 1 to 0.
        active: the index of a boolean stream of width 1. Where it is false the row's states are held and its outputs
            are zeros, whatever its inputs hold (NaN too).
    """

    dtype: np.dtype
    values: tuple[Value, ...]
    streams: tuple[Stream, ...]
    next_states: tuple[Span, ...]
    outputs: tuple[tuple[Stream, Span], ...]
    reverse: bool
    active: int | None


class Operands(NamedTuple):
    """The arrays that a program reads, for B ≥ 1 rows and T ≥ 1 steps. There may be no stream at all."""

    rows: int
    steps: int
    streams: Sequence[jax.Array]
    """Shaped and typed as `Program.streams` says: boolean, or floating and no wider than `Program.dtype`."""
    states: Sequence[jax.Array]
    """(B, width), in `Program.dtype`."""
    contexts: Sequence[jax.Array]
    """(B, width), in `Program.dtype`."""
    vectors: Sequence[jax.Array]
    """(width,), in `Program.dtype`."""
    matrices: Sequence[jax.Array]
    """Of rank 2, floating and no wider than `Program.dtype`."""


class Results(NamedTuple):
    """The last states (B, width) in `Program.dtype`, and the output streams."""

    states: Sequence[jax.Array]
    outputs: Sequence[jax.Array]


def operands_of(value: Value) -> tuple[Span, ...]:
    """The spans that a value reads."""
    match value:
        case Map():
            return value.operands
        case Concat():
            return value.pieces
        case Reduce() | Product():
            return (value.operand,)
        case _:
            return ()


def needed_by(spans: Iterable[Span], values: Sequence[Value]) -> set[int]:
    """The indices of the values that the spans read, directly or through others."""
    return reachable((span.value for span in spans), lambda index: (s.value for s in operands_of(values[index])))


def recurrent(values: Sequence[Value]) -> set[int]:
    """The indices of the values that depend on a state."""
    states = (index for index, value in enumerate(values) if isinstance(value, Carried))
    return leading_to(states, range(len(values)), lambda index: (span.value for span in operands_of(values[index])))
