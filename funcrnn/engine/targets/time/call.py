"""Builds the kernels of a plan, and calls `runtime/native/time/` with them."""

from __future__ import annotations

import concurrent.futures
import ctypes
from collections.abc import Sequence

import jax
import numpy as np

from funcrnn.engine.passes.reuse import without_copies
from funcrnn.engine.passes.tiles import Tiling
from funcrnn.engine.program import tensors as ir
from funcrnn.engine.runtime import compiler, installed, loader
from funcrnn.engine.targets.c import CompiledLoop, source
from funcrnn.engine.targets.time.flow import is_stream, outer_size
from funcrnn.engine.targets.time.lanes import in_lanes
from funcrnn.engine.targets.time.plan import TimePlan, is_total
from funcrnn.engine.targets.time.stages import TimeStages

# As `Role` in `runtime/native/time/plan.h`.
_FIXED, _READ, _WRITTEN, _PASSED, _FIRST, _LAST, _TOTAL = range(7)


class ParallelLoop:
    """Stands in for the plain loop, which it holds too. Raises `CompilerError`."""

    def __init__(self, plan: TimePlan, plain: CompiledLoop) -> None:
        self._plan, self._plain = plan, plain
        stages, found = plan.stages, compiler.find()
        machine = source.Machine(found.vector_bytes, found.registers, 1)
        programs = {"lanes": in_lanes(stages.chunks, plan.settings.width), "ahead": stages.ahead, "after": stages.after}
        # The C compiler works on each of these while Python writes the next.
        with concurrent.futures.ThreadPoolExecutor() as pool:
            building = {}
            for name, program in programs.items():
                if program:
                    code = source.generate(Tiling(without_copies(program), (), {}, {}), machine)
                    building[name] = code, pool.submit(found.library, code.text)
            plain.build()
        self._code = {
            name: code.words(loader.Library(library.result()).words) for name, (code, library) in building.items()
        }

    def __call__(self, operands: Sequence[jax.Array], steps: int, lengths: Sequence[int]) -> list[jax.Array]:
        """As `CompiledLoop`. Every result that has a size left open has one for each step."""
        program, tiling, layouts = self._plan.program, self._plain.tiling, self._plain.source.layouts
        theirs = dict(zip(program.results, tiling.program.results, strict=True))
        # The plain loop has a layout of its own for a total, with a share for each task, and so an array of its own.
        apart = {
            total: ir.Buffer(
                tuple(theirs[total].shape[i] for i in layouts[theirs[total]].order), total.dtype, total.name
            )
            for total in filter(is_total, program.results)
        }
        results = [*program.results, *apart.values()]
        pairs = zip(operands, tiling.program.operands, strict=True)
        plain_arrays = [*program.operands, *(apart.get(buffer, buffer) for buffer in program.results)]
        with jax.enable_x64(True):
            types = [_type_of(buffer, steps) for buffer in results]
            made = jax.ffi.ffi_call(installed.PARALLEL, types, vmap_method="sequential")(
                *(array.transpose(layouts[buffer].order) for array, buffer in pairs),
                **self._attributes(results, plain_arrays, steps),
            )
            arrays = dict(zip(results, made, strict=True))

            def finished(own: ir.Buffer) -> jax.Array:
                array = arrays[apart.get(own, own)].transpose(np.argsort(layouts[theirs[own]].order))
                if own not in apart:
                    return array
                total = array.sum(tiling.shares.get(theirs[own], ())) + arrays[own]
                return total if own.name == ir.SETTLED else total.astype(own.dtype)

            return [finished(buffer) for buffer in program.results]

    def _attributes(
        self, results: Sequence[ir.Buffer], plain_arrays: Sequence[ir.Buffer], steps: int
    ) -> dict[str, np.ndarray]:
        """What `runtime/native/time/ffi.cc` reads."""
        operands, stages = self._plan.program.operands, self._plan.stages
        place = {buffer: i for i, buffer in enumerate((*operands, *results, *stages.passed))}
        roles = [
            *(_READ if is_stream(b) else _FIRST if b.name == "first" else _FIXED for b in operands),
            *(_WRITTEN if is_stream(b) else _TOTAL if is_total(b) else _LAST for b in results),
            *[_PASSED] * len(stages.passed),
        ]
        words = {
            "settings": self._plan.settings._replace(steps=steps),
            "arrays": [word for pair in zip(place, roles, strict=True) for word in _described(*pair, stages)],
        }

        def kernel(buffers: Sequence[ir.Buffer], code: np.ndarray) -> np.ndarray:
            return np.concatenate([[len(buffers), *(place[buffer] for buffer in buffers)], code])

        words["whole"] = kernel(plain_arrays, self._plain.words(steps))
        for name, stage in (("lanes", stages.chunks), ("ahead", stages.ahead), ("after", stages.after)):
            words[name] = kernel([*stage.operands, *stage.results], self._code[name]) if stage else [0]
        return {name: np.asarray(own, np.int64) for name, own in words.items()}


def steps_in_parallel() -> int:
    """How many steps this process has run in parallel so far, from which a test can tell the path that a call took."""
    count = installed.register("cpu").funcrnn_steps_in_parallel  # pyright: ignore[reportAttributeAccessIssue]
    count.restype = ctypes.c_int64
    return count()


def _type_of(result: ir.Buffer, steps: int) -> jax.ShapeDtypeStruct:
    shape = [steps if size is None else size for size in result.shape]
    return jax.ShapeDtypeStruct(shape, np.float64 if is_total(result) else result.dtype)


def _described(buffer: ir.Buffer, role: int, stages: TimeStages) -> tuple[int, ...]:
    """As `Array` in `runtime/native/time/plan.h`."""
    outer = outer_size(buffer) if is_stream(buffer) else 1
    return (
        role,
        buffer.dtype.itemsize,
        outer,
        buffer.size // max(outer, 1),
        buffer.dtype.kind == "f",
        buffer in stages.settling,
    )
