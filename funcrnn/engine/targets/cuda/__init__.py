"""Runs a row program on an NVIDIA GPU, as one kernel for the whole loop.

`cuts` and `lanes` rewrite the program for one thread; `plan`, `layout` and `cost` spread it over the chip; `source` and
`statements` write CUDA on top of the headers in kernel/; `nvrtc` compiles it; `arguments` and `launch` call it.
The steps that no row program can hold are for the general kernel, in tensors/.
"""

from __future__ import annotations

from collections.abc import Sequence

import jax
import numpy as np

from funcrnn.engine.program.unfit import Unfit
from funcrnn.engine.runtime import installed
from funcrnn.engine.targets.cuda import launch, nvrtc
from funcrnn.engine.targets.cuda.cost import nanoseconds_per_step
from funcrnn.engine.targets.cuda.device import H100, local_device
from funcrnn.engine.targets.cuda.layout import KernelLayout
from funcrnn.engine.targets.cuda.plan import plan
from funcrnn.engine.targets.cuda.rows.program import Operands, Program, Results
from funcrnn.engine.targets.cuda.source import source_of

Matrices = Sequence[jax.ShapeDtypeStruct]

FEWEST_STEPS = 16
# About the least that a step of the hoisted scan takes on an H100: it launches kernels for each product or reduction.
_SCAN_NANOSECONDS, _SCAN_NANOSECONDS_A_PHASE = 3000, 1000
_OPT_IN = 'it runs only with backend="fused"'


def refusal(program: Program, rows: int, steps: int, matrices: Matrices) -> str | None:
    """Why the kernel cannot run this program in this process, or None if it can. It compiles the kernel to be sure."""
    if rows * steps >= 2**31:
        return f"the kernel takes fewer than 2**31 steps in all, and B × T is {rows * steps}"
    if isinstance(missing := installed.register("cuda"), str):
        return missing
    try:
        layout = _layout(program, rows, matrices)
        nvrtc.cubin_of(source_of(layout), layout.device.architecture)
    except Unfit as reason:
        return str(reason)
    return None


def slower_than_scan(program: Program, rows: int, steps: int, matrices: Matrices) -> str | None:
    """Why `backend="auto"` leaves this to the hoisted scan, or None where the kernel was measured to be faster."""
    try:
        layout = _layout(program, rows, matrices)
    except Unfit as reason:
        return str(reason)
    if layout.device != H100:
        return f"the kernel has been timed only on an H100 and an H200, so on this GPU {_OPT_IN}"
    if program.dtype != np.float32 or not layout.products:
        return f"the kernel has not been timed in float64 or without a recurrent product, so {_OPT_IN}"
    if steps < FEWEST_STEPS:
        return f"the kernel pays off from {FEWEST_STEPS} steps; for fewer {_OPT_IN}"
    if nanoseconds_per_step(layout, rows) > _SCAN_NANOSECONDS + _SCAN_NANOSECONDS_A_PHASE * layout.lanes.last_phase:
        return f"a step this large may be faster in a scan, so {_OPT_IN}"
    return None


def run(program: Program, operands: Operands) -> Results:
    """Runs a program for which there is no `refusal`."""
    return launch.launch(_layout(program, operands.rows, operands.matrices), operands)


def _layout(program: Program, rows: int, matrices: Matrices | Sequence[jax.Array]) -> KernelLayout:
    return plan(program, rows, tuple(jax.ShapeDtypeStruct(m.shape, m.dtype) for m in matrices), local_device())
