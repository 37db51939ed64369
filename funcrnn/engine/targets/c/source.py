"""From a tensor program to the C source of one task."""

from __future__ import annotations

import math
from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from funcrnn.engine.passes.fuse import fused
from funcrnn.engine.passes.pipeline import Plan, run_passes
from funcrnn.engine.passes.plan import Machine, Tiling, widest_float
from funcrnn.engine.passes.schedule import NestSchedule
from funcrnn.engine.passes.unrolling import schedules_for
from funcrnn.engine.passes.vectors import vectors_for
from funcrnn.engine.program import tensors as ir
from funcrnn.engine.targets.c.body import BodyWriter
from funcrnn.engine.targets.c.task import TaskSource, TaskWriter
from funcrnn.engine.targets.c.vectors import VectorTypes

__all__ = ["BodyWriter", "Machine", "Scheduled", "TaskSource", "generate", "scheduled"]


def generate(tiling: Tiling, machine: Machine) -> TaskSource:
    """For a program that is cut into tasks already."""
    return TaskWriter(run_passes(Plan(tiling, machine), first="swaps")).source()


class Scheduled(NamedTuple):
    """A program's fused nests, each with its schedule. Those of up to `limit` instructions are written out."""

    body: tuple[ir.Instruction, ...]
    types: VectorTypes
    schedules: dict[ir.Nest, NestSchedule]
    limit: int


def scheduled(tiling: Tiling, machine: Machine, fixed: Collection[ir.Buffer], most: float = math.inf) -> Scheduled:
    """The passes that code with no runtime needs. No nest of over `most` instructions is written out."""
    vector_of, lanes = vectors_for(tiling, machine, fixed)
    body = fused(tiling.program.body, vector_of)
    types = VectorTypes(lanes, np.dtype(f"i{widest_float(tiling.program)}"))
    return Scheduled(body, types, *schedules_for(body, vector_of, lanes, machine.registers, most))
