"""Chooses, of all the teams that fit the GPU, the one with the least estimated time. Nothing is timed."""

from __future__ import annotations

import itertools
from collections.abc import Iterator

import jax
import numpy as np

from funcrnn.engine.program.unfit import Unfit
from funcrnn.engine.targets.cuda.cost import nanoseconds_per_step
from funcrnn.engine.targets.cuda.device import Device
from funcrnn.engine.targets.cuda.lanes import Lanes
from funcrnn.engine.targets.cuda.layout import KernelLayout, Team
from funcrnn.engine.targets.cuda.rows import program as ir
from funcrnn.engine.targets.cuda.statements import STORED_TYPES
from funcrnn.values import ceil_div

MOST_NODES = 4000
_ROWS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32)
_UNITS = (8, 16, 24, 32, 48, 64, 96, 128, 192, 256, 512)


def plan(program: ir.Program, rows: int, matrices: tuple[jax.ShapeDtypeStruct, ...], device: Device) -> KernelLayout:
    """The best layout.

    Raises:
        Unfit: if there is none.
    """
    layouts = list(candidates(program, rows, matrices, device))
    if not layouts:
        size = sum(matrix.size * np.dtype(matrix.dtype).itemsize for matrix in matrices)
        raise Unfit(
            f"the step, with {size / 2**20:.1f} MiB of weights, does not fit the GPU's registers and shared memory"
        )
    return min(layouts, key=lambda layout: nanoseconds_per_step(layout, rows))


def candidates(
    program: ir.Program, rows: int, matrices: tuple[jax.ShapeDtypeStruct, ...], device: Device
) -> Iterator[KernelLayout]:
    """Every layout that fits."""
    for stream in (*program.streams, *(stream for stream, _ in program.outputs)):
        if np.dtype(stream.dtype).name not in STORED_TYPES:
            raise Unfit(f"the kernel cannot read or write {np.dtype(stream.dtype).name}")
    lanes = Lanes(program)
    if len(lanes.live) > MOST_NODES:
        raise Unfit(f"the step has {len(lanes.live)} operations, and the kernel takes {MOST_NODES}")
    layouts = (KernelLayout(lanes, matrices, team, device) for team in _teams(lanes, rows, device))
    return (layout for layout in layouts if layout.fits)


def _teams(lanes: Lanes, rows: int, device: Device) -> Iterator[Team]:
    row_counts = [n for n, smaller in zip(_ROWS, (0, *_ROWS), strict=False) if smaller < rows]
    workers = (
        itertools.product((128, 256, 384, 512), (False, True), (False, True)) if lanes.matmuls else [(0, False, False)]
    )
    for (scope, blocks), count, how in itertools.product(_scopes(lanes, device), row_counts, workers):
        if count * ceil_div(lanes.widths[-1], blocks) <= 1024:
            yield Team(scope, blocks, count, *how)


def _scopes(lanes: Lanes, device: Device) -> Iterator[tuple[str, int]]:
    counts = sorted({ceil_div(lanes.widths[-1], units) for units in _UNITS} - {1})
    yield "block", 1
    if lanes.last_phase == 0:
        yield from (("block", blocks) for blocks in counts)
        return
    yield from (("cluster", blocks) for blocks in counts if blocks <= device.largest_cluster)
    # Half of a float64 may be all ones, which in a grid's ring means "not yet written".
    if np.dtype(lanes.program.dtype) == np.float32:
        yield from (("grid", blocks) for blocks in counts if blocks <= device.processors)
