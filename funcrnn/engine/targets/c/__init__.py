"""Runs tensor programs on the CPU, as C that is generated and compiled for each.

In order: `reuse` drops copies; `rows` and `tiles` cut the program into tasks; `fuse`, `schedule` and `layout` arrange a
task's loops and memory; `nests` writes them as vector operations; `render` and `source` print them; `compiler` builds
them.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Collection, Sequence

import jax
import numpy as np

from funcrnn.engine.program import tensors as ir
from funcrnn.engine.runtime import compiler, installed, loader
from funcrnn.engine.runtime.compiler import CompilerError
from funcrnn.engine.runtime.cores import cores
from funcrnn.engine.targets.c import source

__all__ = ["CompiledLoop", "CompilerError", "unavailable"]

_CYCLES_PER_THREAD = 50_000  # Waking one takes some 10 microseconds.
_LONGEST_LONE_STEP, _FEW_SHARES = 200_000, 16


def unavailable() -> str | None:
    """Why no code can be generated and run, or None."""
    if isinstance(native := installed.register("cpu"), str):
        return native
    try:
        compiler.find()
    except CompilerError as error:
        return str(error)
    return None


class CompiledLoop:
    """A program that is cut into tasks. The `private` operands and results are laid out to suit it."""

    def __init__(self, program: ir.TensorProgram, private: Collection[ir.Buffer] = ()) -> None:
        self._compiler = compiler.find()
        self._machine = source.Machine(self._compiler.vector_bytes, self._compiler.registers, cores())
        self.tiling = source.plan(program, private, self._machine)

    def slower_than_scan(self) -> str | None:
        if self.tiling.tasks == 1 < self._machine.threads and self.tiling.cycles > _LONGEST_LONE_STEP:
            return "the step is large and mixes all of its rows, so only XLA can share it among threads"
        return None

    def build(self) -> None:
        """Raises `CompilerError` if the code does not compile, or does not load."""
        self.source = source.generate(self.tiling, self._machine)
        self._words = loader.Library(self._compiler.library(self.source.text)).words

    def __call__(self, operands: Sequence[jax.Array], steps: int, lengths: Sequence[int]) -> list[jax.Array]:
        """`lengths` has, for each result, the size that its buffer leaves open."""
        tiling, layouts = self.tiling, self.source.layouts
        program = tiling.program
        types = [
            jax.ShapeDtypeStruct([length if b.shape[i] is None else b.shape[i] for i in layouts[b].order], b.dtype)
            for b, length in zip(program.results, lengths, strict=True)
        ]
        workers = min(self._machine.threads, tiling.tasks, 1 + int(tiling.cycles * steps / _CYCLES_PER_THREAD))
        sizes = {"steps": steps, "tasks": tiling.tasks, "workers": workers, "scratch_bytes": self.source.scratch_bytes}
        has_effect = any(call.has_effect for call in ir.calls_of(program.body))
        results = jax.ffi.ffi_call(installed.GENERATED, types, vmap_method="sequential", has_side_effect=has_effect)(
            *(array.transpose(layouts[b].order) for array, b in zip(operands, program.operands, strict=True)),
            library=self._words,
            routines=np.frombuffer("".join(f"{name} " for name in self.source.routines).encode() or b" ", np.uint8),
            **{name: np.int64(size) for name, size in sizes.items()},
        )
        arrays = (
            array.transpose(np.argsort(layouts[b].order)) for array, b in zip(results, program.results, strict=True)
        )
        return [_added(array, b, tiling.shares.get(b, ())) for array, b in zip(arrays, program.results, strict=True)]


def _added(shares: jax.Array, buffer: ir.Buffer, axes: Sequence[int]) -> jax.Array:
    """XLA adds a few slices far faster than it reduces a short axis."""
    with jax.enable_x64(True):
        if buffer.name == ir.SETTLED:
            shares = shares.astype(np.float64)
        for axis in reversed(axes):
            if shares.shape[axis] <= _FEW_SHARES:
                shares = functools.reduce(operator.add, jax.numpy.unstack(shares, axis=axis))
            else:
                shares = shares.sum(axis, shares.dtype)
    return shares
