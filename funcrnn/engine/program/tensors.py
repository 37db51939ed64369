"""The tensor program: a whole loop, as nests of loops over arrays of static shapes. The C generator sees nothing else.

A `Nest` runs its stores at every point of its axes, as in `y[b, j] = add over k of h[b, k] * u[k, j]`. That one form
gives maps, reductions, products, gathers and scatters. A `Call` runs a native routine. `Repeat`, `While` and
`Branch` put them in order. The number of steps, `STEPS`, is known only when the program runs.

`tests/engine/tensors_oracle.py` states the meaning in NumPy.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from funcrnn.decompositions import table

BOOL, UINT8, INT32, FLOAT32, FLOAT64 = map(np.dtype, ("bool", "uint8", "int32", "float32", "float64"))

# Each operation means what the `jax.lax` function of its name does, NaN, infinity and overflow included, but for these:
# `select(which, if_false, if_true)`; `fma(a, b, c)`, which may round once; `accumulate`, an `add` that may drop a zero;
# `round` to even; `round_*` to the nearest number of that type; `convert` and `bitcast`, to the result's type.
COMPARISONS = ("eq", "ne", "lt", "le")
ARITHMETIC = (
    *("add", "sub", "mul", "div", "neg", "abs", "sign", "max", "min", "sqrt", "floor", "ceil", "round", "not", "and"),
    *("or", "xor", "shift_left", "shift_right_logical", "shift_right_arithmetic", "population_count", "clz"),
)
FUNCTIONS = table.WITH_OWN_MATHS


@dataclass(frozen=True, eq=False)
class Axis:
    """A variable that takes the values from 0 to `extent` - 1. The extent is None where it is not static."""

    extent: int | None = None


STEPS = Axis()
SETTLED = "settled"
"""The name of a result that is part of a long total. Shares of it may cancel, so they are added in float64."""


@dataclass(frozen=True, eq=False)
class Buffer:
    """An array. In an operand or a result, a size of None stands for the number of steps, or of snapshots if first."""

    shape: tuple[Any, ...]
    dtype: np.dtype
    name: str = ""

    @functools.cached_property
    def size(self) -> int:
        """The elements at one step."""
        return int(np.prod([size for size in self.shape if size is not None], dtype=np.int64))


class Index(NamedTuple):
    """`offset` plus a multiple of each term: an `Axis`, or an integer expression. It is never out of range."""

    offset: int = 0
    terms: tuple[tuple[Any, int], ...] = ()

    @classmethod
    def of(cls, term: Any) -> Index:
        return cls(0, ((term, 1),))

    def plus(self, other: Index | int) -> Index:
        if isinstance(other, int):
            return Index(self.offset + other, self.terms)
        terms = dict(self.terms)
        for term, factor in other.terms:
            terms[term] = terms.get(term, 0) + factor
        return Index(self.offset + other.offset, tuple(pair for pair in terms.items() if pair[1]))

    def times(self, factor: int) -> Index:
        return Index(self.offset * factor, tuple((term, own * factor) for term, own in self.terms if factor))

    @property
    def axis(self) -> Axis | None:
        """The axis, if this is one and nothing more."""
        (term, factor), *others = self.terms or ((None, 0),)
        return term if factor == 1 and not others and not self.offset and isinstance(term, Axis) else None

    @property
    def computed(self) -> list[Expression]:
        return [term for term, _ in self.terms if not isinstance(term, Axis)]


@dataclass(frozen=True, eq=False)
class Number:
    value: Any
    dtype: np.dtype


@dataclass(frozen=True, eq=False)
class Position:
    """An index as a value."""

    index: Index
    dtype: np.dtype = INT32


@dataclass(frozen=True, eq=False)
class Load:
    buffer: Buffer
    indices: tuple[Index, ...]

    @property
    def dtype(self) -> np.dtype:
        return self.buffer.dtype


@dataclass(frozen=True, eq=False)
class Apply:
    operation: str
    arguments: tuple[Expression, ...]
    dtype: np.dtype


Expression = Number | Position | Load | Apply


BFLOAT16, HIGHEST = "bfloat16", "highest"


@dataclass(frozen=True, eq=False)
class Store:
    """Writes `value`; with `combine`, the values reduced by that operation over the axes that `target` leaves out.

    Only a scatter, whose target has a computed index, may write one place twice: its points run in order.
    For a matrix product, `precision` may say that both factors hold `BFLOAT16` numbers, or ask for the `HIGHEST`.
    """

    target: Load
    value: Expression
    combine: str | None = None
    precision: str | None = None

    @functools.cached_property
    def parts(self) -> list[Expression]:
        """Every expression that is evaluated for it, once each."""
        return subexpressions([self.value, *(term for index in self.target.indices for term in index.computed)])

    @functools.cached_property
    def loads(self) -> list[Load]:
        return [part for part in self.parts if isinstance(part, Load)]

    @property
    def depends_on_order(self) -> bool:
        """Whether it is a reduction that rounds otherwise if it takes its terms in another order."""
        return self.combine in ("add", "mul") and self.target.dtype.kind == "f"

    @functools.cached_property
    def scatters(self) -> bool:
        return any(index.computed for index in self.target.indices)


@dataclass(frozen=True, eq=False)
class Nest:
    """At each point the stores run in order. No point reads what another writes, except in a scatter."""

    axes: tuple[Axis, ...]
    stores: tuple[Store, ...]

    @functools.cached_property
    def accesses(self) -> list[Load]:
        return [access for store in self.stores for access in (*store.loads, store.target)]


@dataclass(frozen=True, eq=False)
class Call:
    """Runs the native routine of this name (`runtime/native/routines.h`). If that fails, the loop ends with its error.

    Attributes:
        arguments, results: whole buffers in row-major order, of static shapes and not boolean. The routine only reads
            an argument, and may read a result before it writes it.
        settings: integers for the routine, such as sizes.
        has_effect: whether it does more than write its results. It then runs exactly once, in its turn. Any other call
            may be dropped, or repeated by several threads at once.
        is_divisible: whether it has work enough to share among the task's team of threads.
    """

    routine: str
    arguments: tuple[Buffer, ...]
    results: tuple[Buffer, ...]
    settings: tuple[int | Index, ...] = ()
    has_effect: bool = False
    is_divisible: bool = False

    @property
    def buffers(self) -> tuple[Buffer, ...]:
        return (*self.arguments, *self.results)


@dataclass(frozen=True, eq=False)
class Repeat:
    """Runs the body once for each `per` of `count`, rounded up, but at most `most` times; last first if `reverse`.

    The turns before `start` are left out.
    """

    counter: Axis
    count: Index
    body: tuple[Instruction, ...]
    reverse: bool = False
    per: int = 1
    most: int | None = None
    start: Index = Index()  # noqa: RUF009

    @property
    def follows_steps(self) -> bool:
        """Whether the number of its turns depends on the number of steps."""
        return any(term is STEPS for term, _ in self.count.terms)


@dataclass(frozen=True, eq=False)
class While:
    """Runs the body for as long as `flag`, a buffer of one boolean, is true."""

    flag: Buffer
    body: tuple[Instruction, ...]


@dataclass(frozen=True, eq=False)
class Branch:
    """Runs the body if `flag`, a buffer of one boolean, is true."""

    flag: Buffer
    body: tuple[Instruction, ...]


@dataclass(frozen=True, eq=False)
class Padded:
    """Runs the body. It need not do so for a row whose flag is false, which then keeps its state; see `Padding`.

    Attributes:
        flags: an operand of booleans, (turns, rows), of which `turn` is the current one.
    """

    flags: Buffer
    turn: Index
    body: tuple[Instruction, ...]


@dataclass(frozen=True, eq=False)
class Part:
    """Runs the body, as a C function of its own, once for each value of `piece`, perhaps on several threads."""

    piece: Axis
    body: tuple[Instruction, ...]


@dataclass(frozen=True, eq=False)
class Swap:
    """Two temporaries of one shape change places, without moving an element."""

    one: Buffer
    other: Buffer


Block = Repeat | While | Branch | Padded | Part
Instruction = Nest | Call | Swap | Block


class Padding(NamedTuple):
    """How to leave out the rows that `Padded` instructions do not need.

    Attributes:
        flags: the operand that says which rows each step needs.
        state, dimension: an operand that has the rows, and where. The dimension is None if there is one row.
        repeats: a row that is left out of a step must give what it gave at the step before. Otherwise it gives zeros.
    """

    flags: Buffer
    state: Buffer
    dimension: int | None
    repeats: bool


class Compact(NamedTuple):
    """The operands that hold another in fewer bits: 16-bit floats, or 8-bit integers with a scale for each column."""

    values: Buffer
    scales: Buffer | None = None


@dataclass(frozen=True)
class TensorProgram:
    """Operands are only read, and results only written. Any other buffer is a temporary.

    No nest reads the operands in `compact`. They are there for the product kernels, which can.

    If it `is_repeatable`, a value's last bits follow from its own formula alone, whatever else the program does.
    Each sum of floats takes its terms from the first to the last, so none runs on a kernel, and a function is the same
    for one number as for a vector.
    """

    operands: tuple[Buffer, ...]
    results: tuple[Buffer, ...]
    body: tuple[Instruction, ...]
    compact: Mapping[Buffer, Compact] = dataclasses.field(default_factory=dict, compare=False)
    padding: Padding | None = None
    is_repeatable: bool = False


def identity_of(combine: str, dtype: np.dtype) -> Any:
    """What a reduction of nothing gives."""
    if dtype.kind == "b":
        return combine in ("and", "min", "mul")
    low, high = (-np.inf, np.inf) if dtype.kind == "f" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return {"mul": 1, "max": low, "min": high, "and": high if dtype.kind == "u" else -1}.get(combine, 0)


def subexpressions(roots: Iterable[Expression]) -> list[Expression]:
    found = dict.fromkeys(roots)
    pending = list(found)
    while pending:
        part = pending.pop()
        if isinstance(part, Apply):
            children: Iterable[Expression] = part.arguments
        else:
            indices = part.indices if isinstance(part, Load) else (part.index,) if isinstance(part, Position) else ()
            children = [term for index in indices for term in index.computed]
        for child in children:
            if child not in found:
                found[child] = None
                pending.append(child)
    return list(found)


def walk(body: Iterable[Instruction]) -> Iterator[Instruction]:
    """Every instruction, with those inside others."""
    for instruction in body:
        yield instruction
        if isinstance(instruction, Block):
            yield from walk(instruction.body)


def nests_of(body: Iterable[Instruction]) -> list[Nest]:
    return [instruction for instruction in walk(body) if isinstance(instruction, Nest)]


def calls_of(body: Iterable[Instruction]) -> list[Call]:
    return [instruction for instruction in walk(body) if isinstance(instruction, Call)]


def written_by(body: Iterable[Instruction]) -> set[Buffer]:
    written: set[Buffer] = set()
    for part in walk(body):
        if isinstance(part, Nest):
            written.update(store.target.buffer for store in part.stores)
        elif isinstance(part, Call):
            written.update(part.results)
        elif isinstance(part, Swap):
            written.update((part.one, part.other))
    return written


def buffers_of(part: Instruction) -> list[Buffer]:
    """Those that the instruction itself reads or writes, once for each time. A block's body is left out."""
    if isinstance(part, Nest):
        return [access.buffer for access in part.accesses]
    if isinstance(part, Swap):
        return [part.one, part.other]
    if isinstance(part, While | Branch):
        return [part.flag]
    if isinstance(part, Call):
        return [*part.buffers, *_read_for([setting for setting in part.settings if isinstance(setting, Index)])]
    if isinstance(part, Repeat):
        return _read_for([part.count, part.start])
    return [part.flags] if isinstance(part, Padded) else []


def _read_for(indices: Iterable[Index]) -> list[Buffer]:
    parts = subexpressions(term for index in indices for term in index.computed)
    return [part.buffer for part in parts if isinstance(part, Load)]


def used_by(body: Iterable[Instruction]) -> set[Buffer]:
    return {buffer for part in walk(body) for buffer in buffers_of(part)}


def without_padded(body: Sequence[Instruction]) -> tuple[Instruction, ...]:
    """The same work, with no row left out."""
    plain: list[Instruction] = []
    for part in body:
        if isinstance(part, Padded):
            plain += without_padded(part.body)
        else:
            plain.append(dataclasses.replace(part, body=without_padded(part.body)) if isinstance(part, Block) else part)
    return tuple(plain)


def map_nests(body: Sequence[Instruction], change: Callable[[Nest], Nest]) -> tuple[Instruction, ...]:
    def changed(part: Instruction) -> Instruction:
        if isinstance(part, Block):
            return dataclasses.replace(part, body=map_nests(part.body, change))
        return change(part) if isinstance(part, Nest) else part

    return tuple(map(changed, body))


def rewritten(store: Store, axes: dict[Axis, Index], relocate: Callable[[Load, Load], Load] | None = None) -> Store:
    """`store` with these axes replaced. `relocate(old, new)` then gives what stands for each load, and the target."""
    done: dict[Expression, Any] = {}

    def index(old: Index) -> Index:
        new = Index(old.offset)
        for term, factor in old.terms:
            own = axes.get(term) or Index.of(term) if isinstance(term, Axis) else Index.of(visit(term))
            new = new.plus(own.times(factor))
        return new

    def visit(old: Expression) -> Any:
        if old not in done:
            if isinstance(old, Apply):
                done[old] = Apply(old.operation, tuple(map(visit, old.arguments)), old.dtype)
            elif isinstance(old, Load):
                new = Load(old.buffer, tuple(map(index, old.indices)))
                done[old] = relocate(old, new) if relocate else new
            else:
                done[old] = Position(index(old.index), old.dtype) if isinstance(old, Position) else old
        return done[old]

    return Store(visit(store.target), visit(store.value), store.combine, store.precision)


def relocated(nest: Nest, relocate: Callable[[Load, Load], Load]) -> Nest:
    return Nest(nest.axes, tuple(rewritten(store, {}, relocate) for store in nest.stores))


def renamed(body: Sequence[Instruction], others: dict[Buffer, Buffer]) -> tuple[Instruction, ...]:
    def change(nest: Nest) -> Nest:
        is_affected = any(access.buffer in others for access in nest.accesses)
        return relocated(nest, lambda _, a: Load(others.get(a.buffer, a.buffer), a.indices)) if is_affected else nest

    return map_nests(body, change)


def axes_in(access: Load) -> set[Axis]:
    """The axes on which the place of an access depends."""
    indices = list(access.indices)
    for part in subexpressions(term for index in indices for term in index.computed):
        indices += part.indices if isinstance(part, Load) else (part.index,) if isinstance(part, Position) else ()
    return {term for index in indices for term, _ in index.terms if isinstance(term, Axis)}
