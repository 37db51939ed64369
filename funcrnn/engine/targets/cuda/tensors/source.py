"""Prints a program's tasks as a CUDA kernel. It takes the operands, the results, the scratch and two counts."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from funcrnn.engine.program import tensors as ir
from funcrnn.engine.targets.cuda.device import Device
from funcrnn.engine.targets.cuda.source import braced
from funcrnn.engine.targets.cuda.tensors import memory
from funcrnn.engine.targets.cuda.tensors.expressions import Expressions, applied, literal, type_of
from funcrnn.engine.targets.cuda.tensors.points import count_of, deal
from funcrnn.engine.targets.cuda.tensors.stages import Stages
from funcrnn.engine.targets.cuda.tensors.tasks import Tasks, temporaries_of

_SHARED_BYTES_AMONG_MANY = 48 << 10  # So that several blocks fit on a multiprocessor.


class KernelSource(NamedTuple):
    """The bytes are those of one block."""

    text: str
    shared_bytes: int
    scratch_bytes: int


def kernel_source(tasks: Tasks, device: Device) -> KernelSource:
    return _Printer(tasks, device.shared_bytes if tasks.blocks <= device.processors else _SHARED_BYTES_AMONG_MANY)()


class _Printer:
    def __init__(self, tasks: Tasks, shared_bytes: int) -> None:
        self._tasks, self._program, self._alone = tasks, tasks.tiling.program, tasks.team == 1
        self._temporaries = temporaries_of(self._program)
        self._deals = {nest: deal(nest, tasks.team) for nest in ir.nests_of(self._program.body)}
        self._stages = Stages(() if self._alone else self._program.body, self._deals, set(self._temporaries))
        self._shared, self._scratch = memory.placed(self._stages.lives, shared_bytes)
        self._barrier = [] if self._alone else ["sync_block();"]
        outside = enumerate((*self._program.operands, *self._program.results))
        self._names: dict[Any, str] = {buffer: f"{buffer.name or 'array'}{i}" for i, buffer in outside}
        self._names |= {ir.STEPS: "steps", **{buffer: f"t{i}" for i, buffer in enumerate(self._temporaries)}}

    def __call__(self) -> KernelSource:
        groups = (("const ", self._program.operands), ("", self._program.results))
        arrays = [f"{const}{type_of(b.dtype)}* __restrict__ {self._names[b]}" for const, own in groups for b in own]
        header = f"KERNEL(THREADS) loop({', '.join(arrays)}, char* scratch, int tasks, int steps)"
        body = [*self._rows(), *map(self._declaration, self._temporaries), *self._body(self._program.body)]
        includes = (f'#include "{name}.cuh"' for name in ("hardware", "operations"))
        lines = [f"constexpr int THREADS = {self._tasks.threads};", *includes, *braced(header, body), ""]
        return KernelSource("\n".join(lines), memory.bytes_in(self._shared), memory.bytes_in(self._scratch))

    def _rows(self) -> Iterator[str]:
        if self._alone:
            yield "const int task = block_index() * THREADS + thread_index();"
            yield "if (task >= tasks) return;"
        else:
            yield "const int task = block_index(), thread = thread_index();"
            yield f"scratch += task * {memory.bytes_in(self._scratch)}ll;"
        cuts = self._tasks.tiling.cuts
        yield from self._coordinates([cut.number for cut in cuts], "task", "tile")
        for i, cut in enumerate(cuts):
            self._names[cut.first] = f"row{i}"
            yield f"const int row{i} = op_min(tile{i} * {cut.size}, {cut.extent - cut.size});"

    def _declaration(self, buffer: ir.Buffer) -> str:
        name, kind = self._names[buffer], type_of(buffer.dtype)
        if self._alone:
            return f"{kind} {name}[{buffer.size}];"
        if buffer in self._shared:
            return f"{kind}* const {name} = &shared<{kind}>({self._shared[buffer].start});"
        return f"{kind}* const {name} = reinterpret_cast<{kind}*>(scratch + {self._scratch[buffer].start});"

    def _body(self, body: Sequence[ir.Instruction]) -> Iterator[str]:
        for part in body:
            if isinstance(part, ir.Nest):
                yield from self._barrier if part in self._stages.waiting else ()
                yield from self._nest(part)
            else:
                assert isinstance(part, ir.Repeat | ir.While | ir.Branch)
                yield from self._barrier
                yield from braced(self._header(part), [*self._body(part.body), *self._barrier])

    def _header(self, part: ir.Repeat | ir.While | ir.Branch) -> str:
        if not isinstance(part, ir.Repeat):
            return f"{'while' if isinstance(part, ir.While) else 'if'} ({self._names[part.flag]}[0])"
        count = Expressions(self._names).index(part.count)
        count = count if part.per == 1 else f"({count} + {part.per - 1}) / {part.per}"
        count = f"op_min({count}, {part.most})" if part.most else count
        turn = self._names[part.counter] = f"turn{len(self._names)}"
        if part.reverse:
            return f"for (int {turn} = {count} - 1; {turn} >= 0; --{turn})"
        return f"for (int {turn} = 0; {turn} < {count}; ++{turn})"

    def _nest(self, nest: ir.Nest) -> list[str]:
        (store,), (parallel, inner, lanes) = nest.stores, self._deals[nest]
        outer, within = self._coordinates(parallel, "point", "i"), self._coordinates(inner, "term", "k")
        if store.combine:
            return self._reduction(store, outer, within, count_of(parallel), count_of(inner), lanes)
        values = Expressions(self._names)
        write = f"{values.element(store.target)} = {values.value(store.value)};"
        lines = [*values.lines, write]
        lines = self._terms(count_of(inner), 1, [*within, *lines]) if inner else lines
        return self._points(count_of(parallel), [*outer, *lines])

    def _reduction(
        self, store: ir.Store, outer: list[str], within: list[str], results: int, terms: int, lanes: int
    ) -> list[str]:
        combine, dtype, value, values = store.combine or "", store.target.dtype, store.value, Expressions(self._names)
        if combine == "add" and dtype.kind == "f" and isinstance(value, ir.Apply) and value.operation == "mul":
            update = applied("fma", dtype, *map(values.value, value.arguments), "total")
        else:
            update = applied(combine, dtype, "total", values.value(value))
        start = f"{type_of(dtype)} total = {literal(ir.identity_of(combine, dtype), dtype)};"
        loop = self._terms(terms, lanes, [*within, *values.lines, f"total = {update};"])
        write = f"{values.element(store.target)} = total;"
        if lanes == 1:
            return self._points(results, [*outer, start, *loop, write])
        # Every thread of a warp takes part in a shuffle, even one that has no point.
        neighbour = applied(combine, dtype, "total", "swap_with_lane(total, distance)")
        return braced(
            f"for (int first = 0; first < {results}; first += THREADS / {lanes})",
            [
                f"const int point = first + thread / {lanes}, lane = thread % {lanes};",
                *outer,
                start,
                *braced(f"if (point < {results})", loop),
                f"for (int distance = {lanes // 2}; distance > 0; distance /= 2) total = {neighbour};",
                f"if (point < {results} && lane == 0) {write}",
            ],
        )

    def _points(self, count: int, lines: Iterable[str]) -> list[str]:
        if self._alone:
            return ["#pragma unroll", *braced(f"for (int point = 0; point < {count}; ++point)", lines)]
        if count <= self._tasks.threads:
            return braced(f"if (const int point = thread; point < {count})", lines)
        return braced(f"for (int point = thread; point < {count}; point += THREADS)", lines)

    def _terms(self, count: int, lanes: int, lines: Iterable[str]) -> list[str]:
        header = f"for (int term = {'lane' if lanes > 1 else 0}; term < {count}; term += {lanes})"
        return ["#pragma unroll" if self._alone else "#pragma unroll 8", *braced(header, lines)]

    def _coordinates(self, axes: Sequence[ir.Axis], number: str, stem: str) -> list[str]:
        """Names the axes, and takes their values from one number, in which the last changes fastest."""
        self._names |= {axis: f"{stem}{i}" for i, axis in enumerate(axes)}
        return [
            f"const int {stem}{i} = unsigned({number}) / {count_of(axes[i + 1 :])}{f' % {axis.extent}' * (i > 0)};"
            for i, axis in enumerate(axes)
        ]
