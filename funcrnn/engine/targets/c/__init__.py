"""Runs tensor programs on the CPU, as C that is generated and compiled for each.

`passes/pipeline.py` arranges the program. Then `nests` writes it as vector operations, `body` and `task` put those in
loops and functions, `render` prints them, and `runtime/compiler.py` builds them.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Collection, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from funcrnn.engine.passes import cost
from funcrnn.engine.passes.pipeline import Plan, Watcher, run_passes
from funcrnn.engine.passes.plan import Machine, Tiling
from funcrnn.engine.program import tensors as ir
from funcrnn.engine.runtime import compiler, installed, kernels, loader
from funcrnn.engine.runtime.compiler import CompilerError
from funcrnn.engine.runtime.cores import cores, second_cache_bytes
from funcrnn.engine.targets.c.task import TaskWriter

__all__ = ["CompiledLoop", "CompilerError", "unavailable"]

_LONGEST_LONE_STEP = 200_000  # Cycles. Past this, XLA's threads save more than its handing over costs.
_FEW_SHARES = 16  # XLA adds so many slices far faster than it reduces a short axis.
_MORE_TURNS = 16  # For waking threads, a `while` is taken to run so many times more often than the costs assume.


def unavailable() -> str | None:
    """Why no code can be generated and run, or None."""
    if isinstance(native := installed.register("cpu"), str):
        return native
    try:
        compiler.find()
    except CompilerError as error:
        return str(error)
    return None


def this_machine() -> Machine:
    found = compiler.find()
    kept = second_cache_bytes() * 3 // 4  # The rest goes to what passes through.
    return Machine(found.vector_bytes, found.registers, cores(), kept, kernels.chosen())


class CompiledLoop:
    """A program that is cut into tasks, for about so many steps. The `private` arrays are laid out to suit it.

    `watch` is shown the plan after each pass.
    """

    def __init__(
        self,
        program: ir.TensorProgram,
        private: Collection[ir.Buffer] = (),
        steps: int = 64,
        watch: Watcher | None = None,
    ) -> None:
        self._compiler, self._machine, self._watch = compiler.find(), this_machine(), watch
        if program.is_repeatable:
            self._machine = self._machine._replace(kernels=None)
        whole = Plan(Tiling(program, (), {}, {}), self._machine, private, steps)
        self._plan = run_passes(whole, last="padding", watch=watch)
        self.tiling = self._plan.tiling

    @functools.cached_property
    def _arranged(self) -> Plan:
        return run_passes(self._plan, first="swaps", watch=self._watch)

    def slower_than_scan(self) -> str | None:
        tiling = self.tiling
        if tiling.tasks > 1 or self._machine.threads == 1 or tiling.cycles <= _LONGEST_LONE_STEP:
            return None
        arranged = self._arranged
        if arranged.tiling.members > 1 or arranged.can_be_divided or not _has_work_for_threads(tiling.program.body):
            return None
        return "the step is large, and only XLA can share it among threads"

    def generate(self) -> None:
        self.source = TaskWriter(self._arranged).source()

    def build(self) -> None:
        """Raises `CompilerError` if the code does not compile, or does not load."""
        self.generate()
        self._library = loader.Library(self._compiler.library(self.source.text)).words

    def words(self, steps: int) -> np.ndarray:
        """All that `runtime/native/generated.h` needs for a call of so many steps."""
        tiling = self._arranged.tiling
        has_while = any(isinstance(part, ir.While) for part in ir.walk(tiling.program.body))
        cycles = tiling.cycles * steps * (_MORE_TURNS if has_while else 1)
        threads = min(self._machine.threads, 1 + int(cycles / cost.CYCLES_PER_THREAD))
        workers = max(1, min(tiling.tasks, threads // tiling.members))
        return self.source.words(self._library, workers, min(tiling.members, threads))

    def __call__(self, operands: Sequence[jax.Array], steps: int, lengths: Sequence[int]) -> list[jax.Array]:
        """`lengths` has, for each result, the size that its buffer leaves open."""
        tiling, layouts = self.tiling, self.source.layouts
        program = tiling.program
        arguments = [
            np.int8(0) if buffer in self.source.unused else array.transpose(layouts[buffer].order)
            for array, buffer in zip([*operands, *self._row_order(operands)], program.operands, strict=True)
        ]
        types = [
            jax.ShapeDtypeStruct([length if b.shape[i] is None else b.shape[i] for i in layouts[b].order], b.dtype)
            for b, length in zip(program.results, lengths, strict=True)
        ]
        has_effect = any(call.has_effect for call in ir.calls_of(program.body))
        call = jax.ffi.ffi_call(installed.GENERATED, types, vmap_method="sequential", has_side_effect=has_effect)
        results = call(*arguments, loop=self.words(steps), steps=np.int64(steps))
        return [
            _finished(array, buffer, layouts[buffer].order, tiling.shares.get(buffer, ()))
            for array, buffer in zip(results, program.results, strict=True)
        ]

    def _row_order(self, operands: Sequence[jax.Array]) -> list[jax.Array]:
        """The operand that says which row has which place in the tiles, if the tiling has one."""
        program, order = self.tiling.program, self.tiling.order
        if order is None or program.padding is None:
            return []
        lengths = operands[program.operands.index(program.padding.flags)].sum(0, dtype=np.int32)
        _, longest_first = jax.lax.sort([-lengths, jnp.arange(len(lengths), dtype=np.int32)], num_keys=2)
        return [longest_first if list(order.ranks) == sorted(order.ranks) else longest_first[np.array(order.ranks)]]


def _has_work_for_threads(body: Sequence[ir.Instruction]) -> bool:
    """XLA runs a scatter on one thread too, and a branch may hold a large copy that seldom runs."""
    always = [part for part in ir.walk(body) if isinstance(part, ir.Block) and not isinstance(part, ir.Branch)]
    nests = [nest for block in always for nest in block.body if isinstance(nest, ir.Nest)]
    shared = sum(cost.cycles_of(nest, None, 1) for nest in nests if not nest.stores[0].scatters)
    return shared > 4 * _LONGEST_LONE_STEP  # These cycles are those of scalar code.


def _finished(array: jax.Array, buffer: ir.Buffer, order: Sequence[int], shares: Sequence[int]) -> jax.Array:
    """A result whose dimensions lie in `order`, with its shares added up and the rest put back in their own order.

    The transpose comes last, since it often cancels one that follows, as in the gradient of a matrix.
    """
    kept = [dimension for dimension in order if dimension not in shares]
    with jax.enable_x64(True):
        if buffer.name == ir.SETTLED:
            array = array.astype(np.float64)
        for axis in sorted(map(order.index, shares), reverse=True):
            if array.shape[axis] <= _FEW_SHARES:
                array = functools.reduce(operator.add, jnp.unstack(array, axis=axis))
            else:
                array = array.sum(axis, array.dtype)
        return array.transpose(np.argsort(kept))
