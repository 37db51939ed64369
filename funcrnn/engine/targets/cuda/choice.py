"""Chooses between the GPU's two kernels: the one for row programs, and the general one for tensor programs."""

from __future__ import annotations

import contextlib
import functools
import math

from funcrnn.engine.graph.loop import FlatFunction, Loop, pick, under_maps
from funcrnn.engine.graph.mapped import around_mapped, with_maps_inside
from funcrnn.engine.lower.loop import TensorLowering
from funcrnn.engine.lower.placement import first_obstacle, large_states
from funcrnn.engine.lower.reasons import at_line
from funcrnn.engine.lower.rules.control import differs_from_cpu
from funcrnn.engine.program.unfit import Unfit
from funcrnn.engine.targets import UNTRIED, cuda
from funcrnn.engine.targets.cuda import tensors
from funcrnn.engine.targets.cuda.rows import call
from funcrnn.engine.targets.cuda.rows.analysis import find_rows
from funcrnn.engine.targets.cuda.rows.lowering import RowLowering
from funcrnn.engine.targets.xla.chunks import in_chunks

__all__ = ["find_rows", "kernel_for", "takes_general_kernel"]

_MOST_LAUNCHES = 128  # An estimate: so many take a millisecond.


def kernel_for(loop: Loop) -> tuple[FlatFunction, bool]:
    """What runs the loop, and whether that is the general kernel. Raises `Unfit`."""
    needs_general = loop.backend == "compiled" or loop.snapshots > 0 or loop.replayed > 0
    if loop.backend == "auto":
        if needs_general:
            raise Unfit(UNTRIED)
        return _in_row_kernel(loop), False
    if needs_general:
        return _in_general_kernel(loop), True
    if _is_large_ensemble(loop):
        with contextlib.suppress(Unfit):
            return _in_general_kernel(loop), True
        return _in_row_kernel(loop), False
    with contextlib.suppress(Unfit):
        return _in_row_kernel(loop), False
    return _in_general_kernel(loop), True


def takes_general_kernel(loop: Loop) -> bool:
    """Whether it is sure to. Its derivative then need not suit the row kernel, and can keep snapshots."""
    if loop.backend == "fused" and large_states(loop):
        try:
            _in_row_kernel(loop)
        except Unfit:
            return True
    return loop.backend == "compiled"


def _in_general_kernel(loop: Loop) -> FlatFunction:
    inside, levels = with_maps_inside(loop)
    lowering = TensorLowering(inside)
    if node := differs_from_cpu(lowering.loop.body, "cuda"):
        raise Unfit(at_line(node, "the step has a branch of its own for GPUs", advice="choose it outside the loop"))
    run = functools.partial(lowering.run, tensors.built(lowering.program))
    return around_mapped(loop, levels, in_chunks(lowering.loop, lowering.steps_at_once, run))


def _in_row_kernel(loop: Loop) -> FlatFunction:
    try:
        lowering = RowLowering(loop)
    except Unfit as unfit:
        raise Unfit(first_obstacle(loop.opened()) or f"{unfit}; {UNTRIED}") from None
    case = (lowering.program, _rows(lowering), lowering.split.steps_at_once, call.matrix_types(lowering))
    if reason := (loop.backend == "auto" and cuda.slower_than_scan(*case)) or cuda.refusal(*case):
        raise Unfit(reason)
    run = functools.partial(call.run, lowering, cuda.run)
    return under_maps(loop, in_chunks(lowering.loop, lowering.split.steps_at_once, run))


def _is_large_ensemble(loop: Loop) -> bool:
    """Whether the row kernel, which takes one set of weights at a time, would be launched very many times."""
    if (copies := math.prod(level.size for level in loop.maps)) > _MOST_LAUNCHES:
        with contextlib.suppress(Unfit):
            return copies * loop.rows > _MOST_LAUNCHES * _rows(RowLowering(loop))
    return False


def _rows(lowering: RowLowering) -> int:
    """The rows of one native call, with the copies that `vmap` can add to them: those that share their weights."""
    loop, weights = lowering.loop, {source.var for source in (*lowering.matrices, *lowering.vectors)}
    sharing = (m for m in loop.maps if weights.isdisjoint(loop.body.downstream(pick(loop.body.inputs, m.operands))))
    merged = (m for m in sharing if m.shares_sums or not loop.sums)
    return loop.rows * math.prod(level.size for level in merged)
