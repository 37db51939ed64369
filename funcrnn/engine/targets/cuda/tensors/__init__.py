"""The general kernel: runs a tensor program on an NVIDIA GPU in one launch. No GPU has run one, so `auto` picks none.

`tasks` gives each thread, or each block, some rows to take through all steps; `points` deals a nest's points to a
block's threads; `stages` puts barriers between nests; `memory` places the temporaries; `source` and `expressions` print
the kernel on top of kernel/operations.cuh.
"""

from __future__ import annotations

from collections.abc import Sequence

import jax
import numpy as np

from funcrnn.engine.program import tensors as ir
from funcrnn.engine.program.unfit import Unfit
from funcrnn.engine.runtime import installed
from funcrnn.engine.targets.cuda import launch, nvrtc
from funcrnn.engine.targets.cuda.device import Device, local_device
from funcrnn.engine.targets.cuda.tensors.source import kernel_source
from funcrnn.engine.targets.cuda.tensors.tasks import tasks_of

_MOST_ARRAYS = 500  # A kernel's parameters may take 4 KB.


def built(program: ir.TensorProgram) -> GeneralKernel:
    """The kernel for this process's GPU, compiled.

    Raises:
        Unfit: with the reason, if it cannot run here.
    """
    if isinstance(missing := installed.register("cuda"), str):
        raise Unfit(missing)
    kernel = GeneralKernel(program, local_device())
    nvrtc.cubin_of(kernel.source.text, kernel.device.architecture)
    return kernel


class GeneralKernel:
    """A program that is arranged for a device, and printed."""

    def __init__(self, program: ir.TensorProgram, device: Device) -> None:
        if (arrays := len(program.operands) + len(program.results)) > _MOST_ARRAYS:
            raise Unfit(f"a kernel takes at most {_MOST_ARRAYS} arrays, and this loop has {arrays}: stack some")
        if calls := ir.calls_of(program.body):
            raise Unfit(f"the step needs the routine `{calls[0].routine}`, which runs only on a CPU")
        self.device, self.tasks = device, tasks_of(program, device)
        self.source = kernel_source(self.tasks, device)

    def __call__(self, operands: Sequence[jax.Array], steps: int, lengths: Sequence[int]) -> list[jax.Array]:
        """`lengths` has, for each result, the size that its buffer leaves open."""
        tasks, source, results = self.tasks, self.source, self.tasks.tiling.program.results
        shapes = [
            jax.ShapeDtypeStruct([length if size is None else size for size in buffer.shape], buffer.dtype)
            for buffer, length in zip(results, lengths, strict=True)
        ]
        scratch = jax.ShapeDtypeStruct((tasks.blocks, source.scratch_bytes), np.uint8)
        grid = launch.Grid(tasks.blocks, tasks.threads, source.shared_bytes, tasks.tiling.tasks, steps)
        *arrays, _ = launch.call(source.text, self.device, grid, operands, [*shapes, scratch])
        return [
            array.sum(axes, array.dtype) if (axes := tasks.tiling.shares.get(buffer)) else array
            for array, buffer in zip(arrays, results, strict=True)
        ]
