"""Chooses, of all the teams that fit the GPU, the one with the least estimated time. Nothing is timed."""

from __future__ import annotations

import itertools
from collections.abc import Iterator

import jax
import numpy as np

from funcrnn.engine import program as ir
from funcrnn.engine.cuda.cuts import Unsupported
from funcrnn.engine.cuda.device import Device
from funcrnn.engine.cuda.lanes import Apply, Fold, Lanes
from funcrnn.engine.cuda.layout import CHUNK, WARP, Layout, Team, ceil_div
from funcrnn.engine.cuda.statements import STORED_TYPES

MOST_NODES = 4000
_ROWS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32)
_UNITS = (8, 16, 24, 32, 48, 64, 96, 128, 192, 256, 512)

# Clock cycles, measured on an H100.
_LATENCY = {"block": 60, "cluster": 450, "grid": 1300}
_BYTES_PER_CYCLE = {"block": float("inf"), "cluster": 24, "grid": 28}


def plan(program: ir.Program, rows: int, matrices: tuple[jax.ShapeDtypeStruct, ...], device: Device) -> Layout:
    """The best layout.

    Raises:
        Unsupported: if there is none.
    """
    layouts = list(candidates(program, rows, matrices, device))
    if not layouts:
        size = sum(matrix.size * np.dtype(matrix.dtype).itemsize for matrix in matrices)
        raise Unsupported(
            f"the step, with {size / 2**20:.1f} MiB of weights, does not fit the GPU's registers and shared memory"
        )
    return min(layouts, key=lambda layout: cycles_per_step(layout, rows))


def candidates(
    program: ir.Program, rows: int, matrices: tuple[jax.ShapeDtypeStruct, ...], device: Device
) -> Iterator[Layout]:
    """Every layout that fits."""
    if program.sums:
        raise Unsupported("the step sums over rows")
    for stream in (*program.streams, *(stream for stream, _ in program.outputs)):
        if np.dtype(stream.dtype).name not in STORED_TYPES:
            raise Unsupported(f"the kernel cannot read or write {np.dtype(stream.dtype).name}")
    lanes = Lanes(program)
    if len(lanes.live) > MOST_NODES:
        raise Unsupported(f"the step has {len(lanes.live)} operations, and the kernel takes {MOST_NODES}")
    layouts = (Layout(lanes, matrices, team, device) for team in _teams(lanes, rows, device))
    return (layout for layout in layouts if layout.fits)


def cycles_per_step(layout: Layout, rows: int) -> float:
    """An estimate of the clock cycles in which all rows advance one step."""
    team = layout.team
    exchanges = len({message.phase for message in layout.messages}) * _LATENCY[team.scope]
    traffic = sum(message.part_bytes for message in layout.messages) * team.blocks / _BYTES_PER_CYCLE[team.scope]
    products = 0.0
    for product in layout.products:
        tiling = product.tiling
        passes = ceil_div(team.rows, 8 if tiling.on_tensor_cores else layout.rows_together)
        spilled = passes * (tiling.slots - product.in_registers) * tiling.workers * CHUNK / 128
        products += 100 + layout.product_cycles(tiling, len(product.matmul.results)) + 0.7 * spilled
    crowding = max(2, layout.lane_threads / (4 * WARP))
    streams = 8 * (len(layout.queues) + sum(map(len, layout.lanes.outputs))) * crowding
    arithmetic = (3 * len(layout.lanes.of_kind(Apply)) + 20 * len(layout.lanes.of_kind(Fold))) * crowding
    hidden = 0.2 if team.apart else 1 if team.scope == "block" else 0.4
    return (exchanges + traffic + products + arithmetic + hidden * streams) * _waves(layout, rows)


def _waves(layout: Layout, rows: int) -> int:
    """How many teams run one after another. A cluster lies within one of the GPU's eight or so groups of processors."""
    team, processors = layout.team, layout.device.processors
    usable = processors * 10 // 11 if team.scope == "cluster" and team.blocks > 2 else processors
    return ceil_div(ceil_div(rows, team.rows), max(1, usable // team.blocks)) * ceil_div(team.blocks, processors)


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
