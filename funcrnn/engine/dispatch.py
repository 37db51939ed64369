"""Chooses how a loop runs: the fixed rule behind `backend="auto"`."""

from __future__ import annotations

import functools
import importlib
import math
import warnings
from typing import NamedTuple

from funcrnn.engine.backends import cpu
from funcrnn.engine.backends.chunks import in_chunks
from funcrnn.engine.backends.hoisted import HoistedScan
from funcrnn.engine.backends.scan import scan
from funcrnn.engine.lower.rows import analysis, call
from funcrnn.engine.lower.rows.lowering import RowLowering
from funcrnn.engine.lower.unfit import Unfit
from funcrnn.engine.trace.loop import FlatFunction, Loop, pick, under_maps
from funcrnn.engine.trace.masking import with_unwritten_filled

BACKENDS = ("auto", "scan", "fused", "hoisted")
PARTITIONED = "XLA cannot partition a native call over devices; `shard_map` can"


class Choice(NamedTuple):
    """`name` is "fused", "hoisted", "scan", or "batched" (no carry); `reason` says why it is not fused."""

    name: str
    reason: str | None
    run: FlatFunction


def choose(loop: Loop, platform: str, obstacle: str | None = None) -> Choice:
    """How a loop runs. `obstacle` is whatever in the surrounding program rules out a native call."""
    if loop.body.effects:
        return _scan(loop, platform, "the step has side effects")
    if loop.backend == "scan":
        return _scan(loop, platform, 'backend="scan" was asked for')
    if not loop.carries:
        return _hoisted(loop, platform, "batched", None) or _scan(loop, platform, "there is no state")
    if loop.backend == "hoisted":
        reason = 'backend="hoisted" was asked for'
    elif obstacle is not None or platform not in ("cpu", "cuda"):
        reason = obstacle or "there is a fused loop only for CPUs and NVIDIA GPUs"
    else:
        try:
            return Choice("fused", None, under_maps(loop, _on_cpu(loop) if platform == "cpu" else _on_cuda(loop)))
        except Unfit as unfit:
            reason = str(unfit)
    hoist = loop.backend == "hoisted" or platform != "cpu"
    return (hoist and _hoisted(loop, platform, "hoisted", reason)) or _scan(loop, platform, reason)


def find_rows(loop: Loop) -> tuple[list[int | None], bool]:
    """For `Derivative`. Only a fused loop cares where the rows of a residual are."""
    if loop.backend in ("scan", "hoisted") or not loop.carries:
        return [None] * len(loop.ys), False
    return analysis.find_rows(loop)


def refuse_fused(reason: str | None) -> ValueError:
    return ValueError(
        f'backend="fused" cannot run this step: {reason}. Use backend="auto", which falls back to a scan.'
    )


def _scan(loop: Loop, platform: str, reason: str) -> Choice:
    return Choice("scan", reason, _on_xla(loop, platform, functools.partial(scan, loop)))


def _hoisted(loop: Loop, platform: str, name: str, reason: str | None) -> Choice | None:
    hoisted = HoistedScan(loop)
    if hoisted.split.remakes_weights:
        return None
    return Choice(name, reason, _on_xla(loop, platform, in_chunks(hoisted.loop, hoisted.split.steps_at_once, hoisted)))


def _on_xla(loop: Loop, platform: str, run: FlatFunction) -> FlatFunction:
    return under_maps(loop, with_unwritten_filled(loop, run) if platform == "cpu" else run)


def _on_cpu(loop: Loop) -> FlatFunction:
    if (missing := cpu.unavailable()) is not None:
        if loop.backend == "auto":
            _warn_once(missing)
        raise Unfit(missing)
    lowering = RowLowering(loop, recurrence_only=False, skip=True)
    if lowering.needs_every_row and loop.active is not None:
        lowering = RowLowering(loop, recurrence_only=False, skip=False)
    if loop.backend == "auto" and (slower := cpu.slower_than_scan(lowering.program, _rows(lowering), loop.steps)):
        raise Unfit(slower)
    run = _on_rows(lowering, cpu.run)
    return run if lowering.touches_only_active_rows else with_unwritten_filled(loop, run)


def _on_cuda(loop: Loop) -> FlatFunction:
    cuda = importlib.import_module("funcrnn.engine.backends.cuda")
    lowering = RowLowering(loop, recurrence_only=True, skip=False)
    case = (lowering.program, _rows(lowering), lowering.split.steps_at_once, call.matrix_types(lowering))
    if reason := (loop.backend == "auto" and cuda.slower_than_scan(*case)) or cuda.refusal(*case):
        raise Unfit(reason)
    return _on_rows(lowering, cuda.run)


def _on_rows(lowering: RowLowering, backend: call.Backend) -> FlatFunction:
    return in_chunks(lowering.loop, lowering.split.steps_at_once, functools.partial(call.run, lowering, backend))


def _rows(lowering: RowLowering) -> int:
    """The rows of one native call, with the copies that `vmap` can add to them: those that share their weights."""
    loop, weights = lowering.loop, {source.var for source in (*lowering.matrices, *lowering.vectors)}
    sharing = (m for m in loop.maps if weights.isdisjoint(loop.body.downstream(pick(loop.body.inputs, m.operands))))
    merged = (m for m in sharing if m.shares_sums or not loop.sums)
    return loop.rows * math.prod(level.size for level in merged)


@functools.cache
def _warn_once(missing: str) -> None:
    warnings.warn(f"funcrnn runs on lax.scan, which is slower than its fused loop: {missing}", stacklevel=1)
