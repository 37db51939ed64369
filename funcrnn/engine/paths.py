"""Chooses how a loop runs: the fixed rule behind `backend="auto"`."""

from __future__ import annotations

import functools
import importlib
import math
import warnings
from typing import NamedTuple

from funcrnn.engine import fused
from funcrnn.engine.backends import cpu
from funcrnn.engine.columns import Unfit
from funcrnn.engine.hoisted import HoistedScan
from funcrnn.engine.loop import FlatFunction, Loop, scan, under_maps, with_unwritten_filled
from funcrnn.engine.lowering import Lowering

BACKENDS = ("auto", "scan", "fused", "hoisted")
PARTITIONED = "XLA cannot partition a native call over devices; `shard_map` can"


class Path(NamedTuple):
    """`name` is "fused", "hoisted", "scan", or "batched" (no carry); `reason` says why it is not fused."""

    name: str
    reason: str | None
    run: FlatFunction


def choose(loop: Loop, platform: str, obstacle: str | None = None) -> Path:
    """The path for a loop. `obstacle` is whatever in the surrounding program rules out a native call."""
    path = _choose(loop, platform, obstacle)
    return path._replace(run=under_maps(loop, path.run))


def refuse_fused(reason: str | None) -> ValueError:
    return ValueError(
        f'backend="fused" cannot run this step: {reason}. Use backend="auto", which falls back to a scan.'
    )


def _choose(loop: Loop, platform: str, obstacle: str | None) -> Path:
    if loop.body.effects:
        return _scan(loop, platform, "the step has side effects", hoist=False)
    if loop.backend == "scan":
        return _scan(loop, platform, 'backend="scan" was asked for', hoist=False)
    if not loop.carries:
        path = _scan(loop, platform, "there is no state", hoist=True)
        return Path("batched", None, path.run) if path.name == "hoisted" else path
    if loop.backend == "hoisted":
        return _scan(loop, platform, 'backend="hoisted" was asked for', hoist=True)
    try:
        if obstacle is not None or platform not in ("cpu", "cuda"):
            raise Unfit(obstacle or "there is a fused loop only for CPUs and NVIDIA GPUs")
        return Path("fused", None, _on_cpu(loop) if platform == "cpu" else _on_cuda(loop))
    except Unfit as unfit:
        return _scan(loop, platform, str(unfit), hoist=platform != "cpu")


def _scan(loop: Loop, platform: str, reason: str, *, hoist: bool) -> Path:
    hoisted = HoistedScan(loop) if hoist else None
    name, run = ("scan", functools.partial(scan, loop)) if hoisted is None or hoisted.too_wide else ("hoisted", hoisted)
    return Path(name, reason, with_unwritten_filled(loop, run) if platform == "cpu" else run)


def _on_cpu(loop: Loop) -> FlatFunction:
    if (missing := cpu.unavailable()) is not None:
        if loop.backend == "auto":
            _warn_once(missing)
        raise Unfit(missing)
    lowering = Lowering(loop, recurrence_only=False, skip=True)
    if lowering.needs_every_row and loop.active is not None:
        lowering = Lowering(loop, recurrence_only=False, skip=False)
    if loop.backend == "auto" and (slower := cpu.slower_than_scan(lowering.program, _rows(loop), loop.steps)):
        raise Unfit(slower)
    run = functools.partial(fused.run, lowering, cpu.run)
    return run if lowering.touches_only_active_rows else with_unwritten_filled(loop, run)


def _on_cuda(loop: Loop) -> FlatFunction:
    cuda = importlib.import_module("funcrnn.engine.backends.cuda")
    lowering = Lowering(loop, recurrence_only=True, skip=False)
    case = (lowering.program, _rows(loop), loop.steps, fused.matrix_types(lowering))
    if reason := (loop.backend == "auto" and cuda.slower_than_scan(*case)) or cuda.refusal(*case):
        raise Unfit(reason)
    return functools.partial(fused.run, lowering, cuda.run)


def _rows(loop: Loop) -> int:
    """The rows of one native call, with the copies that `vmap` can add to them."""
    has_sums = bool(loop.split_results(loop.body.outputs)[2])
    merged = (m for m in loop.maps if not any(m.operands[: loop.constants]) and (m.shares_sums or not has_sums))
    return loop.rows * math.prod(level.size for level in merged)


@functools.cache
def _warn_once(missing: str) -> None:
    warnings.warn(f"funcrnn runs on lax.scan, which is slower than its fused loop: {missing}", stacklevel=1)
