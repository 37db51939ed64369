"""Calls a compiled loop through `jax.ffi`."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np

from funcrnn.engine.runtime import installed
from funcrnn.engine.targets.cuda import nvrtc
from funcrnn.engine.targets.cuda.arguments import as_results, operand_arrays, result_shapes
from funcrnn.engine.targets.cuda.device import Device
from funcrnn.engine.targets.cuda.layout import KernelLayout
from funcrnn.engine.targets.cuda.rows.program import Operands, Results
from funcrnn.engine.targets.cuda.source import source_of

TARGET = installed.TARGETS["cuda"]


class Grid(NamedTuple):
    """How a kernel is launched. `rows` and `steps` are its last two parameters."""

    blocks: int
    threads: int
    shared_bytes: int
    rows: int
    steps: int
    cluster: int = 1
    cooperative: bool = False


def launch(layout: KernelLayout, operands: Operands) -> Results:
    """Runs a row program in the kernel for this layout."""
    shapes, grid = result_shapes(layout, operands.rows, operands.steps), grid_of(layout, operands)
    arrays = call(source_of(layout), layout.device, grid, operand_arrays(layout, operands), shapes)
    return as_results(layout.lanes.program, arrays)


def grid_of(layout: KernelLayout, operands: Operands) -> Grid:
    team, blocks = layout.team, layout.teams(operands.rows) * layout.team.blocks
    cluster, cooperative = team.blocks if team.scope == "cluster" else 1, team.scope == "grid"
    return Grid(blocks, layout.threads, layout.shared_bytes, operands.rows, operands.steps, cluster, cooperative)


def call(
    source: str, device: Device, grid: Grid, arrays: Sequence[jax.Array], shapes: Sequence[jax.ShapeDtypeStruct]
) -> Sequence[jax.Array]:
    """Compiles a kernel, and runs it as one custom call."""
    cubin = nvrtc.cubin_of(source, device.architecture)
    return jax.ffi.ffi_call(TARGET, shapes, vmap_method="sequential")(
        *arrays,
        cubin=cubin,
        digest=hashlib.sha256(cubin + str(grid.shared_bytes).encode()).hexdigest(),
        **{name: size if name == "cooperative" else np.int64(size) for name, size in grid._asdict().items()},
    )
