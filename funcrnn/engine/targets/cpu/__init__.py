"""Runs row programs on the CPU, in one prebuilt C++ interpreter.

The modules here turn a program into a plan: `translate`, `fuse`, `schedule`, `storage` and `encode`, in that order,
with the sizes that `tuning` picks. The interpreter in native/ checks the plan against its arrays, and runs it.
"""

from __future__ import annotations

import jax
import numpy as np

from funcrnn.engine.program.rows import Operands, Program, Results
from funcrnn.engine.targets.cpu import fuse, library, schedule, storage, tuning
from funcrnn.engine.targets.cpu.encode import encode
from funcrnn.engine.targets.cpu.translate import Translation
from funcrnn.engine.targets.cpu.tuning import slower_than_scan

__all__ = ["plan", "run", "slower_than_scan", "unavailable"]


def unavailable() -> str | None:
    """Why the native library cannot be used, or None if it can."""
    loaded = library.load()
    return loaded if isinstance(loaded, str) else None


def run(program: Program, operands: Operands, tuned: tuning.Tuning | None = None) -> Results:
    """Runs the program, as one native call."""
    translation = Translation(program, operands)
    if not translation.results:
        return Results([], [], [])
    call = jax.ffi.ffi_call(library.TARGET, translation.results, vmap_method="sequential")
    results = call(*translation.arguments, plan=plan(translation, tuned))
    states, streams = len(operands.states), len(operands.states) + len(program.outputs)
    return Results(results[:states], results[states:streams], results[streams:])


def plan(translation: Translation, tuned: tuning.Tuning | None = None) -> np.ndarray:
    """Optimises the translation's code, in place, and encodes it."""
    code, program, (rows, steps, *_) = translation.code, translation.program, translation.operands
    tuned = tuned or tuning.choose(program, rows, steps, translation.formats)
    fuse.fuse_scales(code)
    fuse.fuse_products(code, hoist=tuned.hoist)
    fuse.fuse_outer_products(code)
    schedule.assign_phases(code, hoist=tuned.hoist, lean_loop=tuned.lean_loop)
    schedule.narrow_left_factors(code, tuned.packs)
    fuse.fuse_maps(code, library.loaded().operations)
    schedule.order(code)
    schedule.expand_concatenations(code)
    storage.drop_copies(code)
    storage.assign_layouts(code)
    return encode(code, tuned, program, rows, steps)
