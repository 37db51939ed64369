"""Calls a compiled loop through `jax.ffi`."""

from __future__ import annotations

import hashlib

import jax
import numpy as np

from funcrnn.engine.backends import installed
from funcrnn.engine.backends.cuda import nvrtc
from funcrnn.engine.backends.cuda.arguments import as_results, operand_arrays, result_shapes
from funcrnn.engine.backends.cuda.layout import KernelLayout
from funcrnn.engine.backends.cuda.source import source_of
from funcrnn.engine.program.rows import Operands, Results

TARGET = installed.TARGETS["cuda"]


def launch(layout: KernelLayout, operands: Operands) -> Results:
    """Compiles the kernel for the layout, and runs it as one custom call."""
    team, cubin = layout.team, nvrtc.cubin_of(source_of(layout), layout.device.architecture)
    sizes = {
        "blocks": layout.teams(operands.rows) * team.blocks,
        "threads": layout.threads,
        "shared_bytes": layout.shared_bytes,
        "cluster": team.blocks if team.scope == "cluster" else 1,
        "rows": operands.rows,
        "steps": operands.steps,
    }
    call = jax.ffi.ffi_call(TARGET, result_shapes(layout, operands.rows, operands.steps), vmap_method="sequential")
    arrays = call(
        *operand_arrays(layout, operands),
        cubin=cubin,
        digest=hashlib.sha256(cubin + str(layout.shared_bytes).encode()).hexdigest(),
        cooperative=team.scope == "grid",
        **{name: np.int64(size) for name, size in sizes.items()},
    )
    return as_results(layout.lanes.program, arrays)
