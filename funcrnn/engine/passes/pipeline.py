"""The passes, in order. `passes` lists them; each takes a `Plan` a little nearer to code."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Collection, Sequence

from funcrnn.engine.passes import (
    branches,
    changing,
    cost,
    functions,
    fuse,
    groups,
    kernels,
    padding,
    reuse,
    swaps,
    threads,
    tiles,
    unrolling,
)
from funcrnn.engine.passes.layout import Layouts, Packing
from funcrnn.engine.passes.plan import Machine, Tiling, fixed_operands, lanes_for
from funcrnn.engine.passes.rows import directions_of
from funcrnn.engine.passes.schedule import NestSchedule, length_in_full, with_terms_in_order
from funcrnn.engine.passes.vectors import vectors_for
from funcrnn.engine.program import tensors as ir


@dataclasses.dataclass
class Plan:
    """A program, and all that has been decided about it.

    Attributes:
        private: the operands and results that the caller will lay out as `tiling.innermost` asks.
        steps: how many are expected. The code is right for any number.
        can_be_divided: whether threads could share a step. They do not if its data would cross between them.
        limit: nests of up to so many instructions are written out.
        once: the nests that pack fixed operands, which a thread runs before its first task.
    """

    tiling: Tiling
    machine: Machine
    private: Collection[ir.Buffer] = ()
    steps: int = 64
    has_kernels: bool = False
    can_be_divided: bool = False
    lanes: int = 1
    vector_of: dict[ir.Nest, ir.Axis | None] = dataclasses.field(default_factory=dict)
    schedules: dict[ir.Nest, NestSchedule] = dataclasses.field(default_factory=dict)
    limit: int = 0
    layouts: Layouts = dataclasses.field(init=False)
    once: Sequence[ir.Nest] = ()

    @property
    def body(self) -> tuple[ir.Instruction, ...]:
        return self.tiling.program.body

    @body.setter
    def body(self, body: tuple[ir.Instruction, ...]) -> None:
        self.tiling = self.tiling.with_body(body)


Watcher = Callable[[str, Plan], None]
"""Is shown the name of each pass, and the plan after it."""


def passes() -> dict[str, Callable[[Plan], None]]:
    """Up to "padding", they cut the program into tasks. The rest arrange the loops and the memory of one task."""
    return {
        "reuse": _reuse,  # drops copies, so that a state is updated in place
        "tasks": _tasks,  # finds the rows, and cuts them into tiles or groups
        "kernels": _kernels,  # turns large products with weights into calls of the prebuilt kernels
        "factors": _factors,  # stores the factors of large products that have no fixed weights
        "padding": _padding,  # lets rows end early
        "swaps": _swaps,  # swaps pointers in place of the large copies that are left
        "vectors": _vectors,  # gives each nest an axis for the lanes
        "fuse": _fuse,  # joins nests that pass over the same points
        "threads": _threads,  # shares a large step among the threads that have no task
        "changing": _changing,  # turns those products, or each thread's band of one, into calls too
        "branches": _branches,  # takes a mask out of the large nests
        "schedule": _schedule,  # orders and unrolls each nest's loops, and pads its arrays
        "order": _order,  # looks rows up in the order of their lengths
        "packing": _packing,  # copies small weights into the order in which they are read
        "functions": _functions,  # cuts long code into functions
    }


def run_passes(plan: Plan, first: str = "reuse", last: str = "functions", watch: Watcher | None = None) -> Plan:
    """Runs those from `first` to `last`, and shows `watch` the plan after each."""
    names = list(table := passes())
    for name in names[names.index(first) : names.index(last) + 1]:
        table[name](plan)
        if watch:
            watch(name, plan)
    return plan


def _reuse(plan: Plan) -> None:
    plan.body = reuse.without_copies(plan.tiling.program).body


def _tasks(plan: Plan) -> None:
    machine, directions = plan.machine, directions_of(plan.tiling.program)
    program, padded = padding.padded_rows(plan.tiling.program, directions)
    grouped = groups.in_groups(program, directions, padded, machine, plan.steps)
    plan.has_kernels = grouped is not None
    lanes = lanes_for(program, machine)
    plan.tiling = grouped or tiles.tiled(program, plan.private, lanes, machine.threads, directions, padded)


def _kernels(plan: Plan) -> None:
    if plan.has_kernels:
        plan.tiling = kernels.on_kernels(plan.tiling, plan.machine, plan.steps)


def _factors(plan: Plan) -> None:
    if plan.machine.kernels:
        plan.tiling = changing.with_factors_stored(plan.tiling, lanes_for(plan.tiling.program, plan.machine))


def _padding(plan: Plan) -> None:
    plan.tiling = padding.ending_early(plan.tiling)


def _swaps(plan: Plan) -> None:
    plan.tiling = swaps.with_swaps(plan.tiling)


def _vectors(plan: Plan) -> None:
    plan.vector_of, plan.lanes = vectors_for(plan.tiling, plan.machine, fixed_operands(plan.tiling.program))


def _fuse(plan: Plan) -> None:
    plan.body = fuse.fused(plan.body, plan.vector_of, sums_in_order=plan.tiling.program.is_repeatable)


def _threads(plan: Plan) -> None:
    tiling = plan.tiling
    members = tiling.members if tiling.members > 1 else plan.machine.threads // tiling.tasks
    if members > 1 and tiling.order is None:  # Sorted rows are found by their axes, which bands would replace.
        sharing = threads.Sharing(members, plan.vector_of, plan.lanes)
        plan.body = sharing.applied_to(plan.body)
        plan.can_be_divided = sharing.has_divided
        has_parts = any(isinstance(part, ir.Part) for part in ir.walk(plan.body))
        if has_parts or any(call.is_divisible for call in ir.calls_of(plan.body)):
            plan.tiling = dataclasses.replace(plan.tiling, members=members)


def _changing(plan: Plan) -> None:
    if plan.machine.kernels:
        plan.tiling = changing.with_calls(plan.tiling, plan.machine.kernels)


def _branches(plan: Plan) -> None:
    plan.body = branches.with_branches(plan.body, plan.vector_of)


def _schedule(plan: Plan) -> None:
    most = cost.LONGEST_NEST_BESIDE_KERNELS if plan.has_kernels else math.inf
    schedules = unrolling.schedules_for(plan.body, plan.vector_of, plan.lanes, plan.machine.registers, most)
    plan.schedules, plan.limit = schedules
    if plan.tiling.program.is_repeatable:
        plan.schedules = {nest: with_terms_in_order(nest, own) for nest, own in plan.schedules.items()}
    plan.layouts = Layouts(plan.tiling, plan.schedules, plan.lanes)


def _order(plan: Plan) -> None:
    def ordered(part: ir.Instruction, counters: tuple[ir.Axis, ...]) -> ir.Instruction:
        if isinstance(part, ir.Block):
            counters = (*counters, part.counter) if isinstance(part, ir.Repeat) else counters
            return dataclasses.replace(part, body=tuple(ordered(inner, counters) for inner in part.body))
        if isinstance(part, ir.Nest):
            plan.schedules[nest := padding.in_order(part, counters, plan.tiling)] = plan.schedules[part]
            return nest
        return part

    if plan.tiling.order:
        plan.body = tuple(ordered(part, ()) for part in plan.body)


def _packing(plan: Plan) -> None:
    packing = Packing(plan.tiling, plan.schedules, plan.layouts, plan.lanes)
    body = packing.applied_to(plan.body)
    plan.body, plan.once = (*packing.own, *body), packing.shared


def _functions(plan: Plan) -> None:
    lengths = {nest: length_in_full(nest, own.vector, plan.lanes) for nest, own in plan.schedules.items()}
    copies_of = functools.partial(unrolling.written_out, lengths=lengths, limit=plan.limit)
    plan.body = functions.in_functions(plan.body, plan.schedules, copies_of)
