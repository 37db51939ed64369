"""Chooses how a loop runs: the fixed rule behind `backend="auto"`."""

from __future__ import annotations

import contextlib
import functools
import importlib
import math
import warnings
from collections.abc import Sequence
from typing import NamedTuple

import jax

from funcrnn.engine import worth
from funcrnn.engine.autodiff.derivative import Derivative
from funcrnn.engine.graph.all_steps import Multiply
from funcrnn.engine.graph.jaxprs import ClosesOverTracer, has_custom_vjp
from funcrnn.engine.graph.loop import FlatFunction, Loop, Mapped, pick, under_maps
from funcrnn.engine.graph.mapped import around_mapped, with_maps_inside
from funcrnn.engine.graph.masking import with_unwritten_filled
from funcrnn.engine.graph.nodes import StepGraph
from funcrnn.engine.graph.quantized import quantized_block
from funcrnn.engine.lower.loop import Backend, TensorLowering
from funcrnn.engine.lower.placement import first_obstacle, large_states
from funcrnn.engine.lower.reasons import at_line
from funcrnn.engine.lower.rows import analysis, call
from funcrnn.engine.lower.rows.lowering import RowLowering
from funcrnn.engine.lower.rules.callbacks import in_order
from funcrnn.engine.lower.rules.control import differs_from_cpu
from funcrnn.engine.program.unfit import Unfit
from funcrnn.engine.runtime.cores import cores
from funcrnn.engine.targets import c, cpu, time
from funcrnn.engine.targets.cpu import products
from funcrnn.engine.targets.xla.chunks import in_chunks
from funcrnn.engine.targets.xla.hoisted import HoistedScan
from funcrnn.engine.targets.xla.scan import on_scan

NATIVE = ("fused", "compiled")
BACKENDS = ("auto", "scan", "fused", "hoisted", "compiled")
PARTITIONED = "XLA cannot partition a native call over devices; `shard_map` can"
UNTRIED = 'the general kernel has never run on a GPU, so only backend="fused" and backend="compiled" pick it'
_MOST_LAUNCHES = 128
_warned: set[str] = set()


class Choice(NamedTuple):
    """`name` is "fused", "hoisted", "scan", or "batched" (no carry); `reason` says why it is not fused."""

    name: str
    reason: str | None
    run: FlatFunction
    compiled: bool = False
    in_time: bool = False


class LoopReport(NamedTuple):
    """One loop of a layer: its paths, why they are not the fused loop, and where its backward pass comes from."""

    name: str
    forward: str
    backward: str
    forward_reason: str | None
    backward_reason: str | None
    handwritten: bool = False
    compiled: tuple[bool, bool] = (False, False)
    """Whether the fused loop is generated C, or on a GPU the general kernel, forward and backward."""
    in_time: tuple[bool, bool] = (False, False)
    """Whether it is tried in parallel in time, forward and backward."""


def choose(loop: Loop, platform: str, obstacle: str | None = None) -> Choice:
    """How a loop runs. `obstacle` is whatever in the surrounding program rules out a native call."""
    if loop.body.effects and (platform != "cpu" or not loop.carries or loop.backend == "hoisted"):
        return _scan(loop, platform, side_effects(loop.body))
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
            return _on_cpu(loop) if platform == "cpu" else _on_cuda(loop)
        except Unfit as unfit:
            reason = str(unfit)
    hoist = loop.backend == "hoisted" or platform != "cpu"
    return (hoist and _hoisted(loop, platform, "hoisted", reason)) or _scan(loop, platform, reason)


def why_plain_scan(loop: Loop) -> str | None:
    """Why, on a CPU, a user's scan had better stay `lax.scan` itself. It builds nothing, and runs while tracing."""
    if loop.body.effects and not loop.carries:
        return side_effects(loop.body)
    if missing := cpu.unavailable():
        return _warn_once(missing)
    if worth.suits_interpreter(loop) and not loop.body.effects:
        with contextlib.suppress(Unfit):
            _interpreted(loop)
            return None
    if reason := first_obstacle(loop.opened()) or worth.why_not_compile(loop):
        return reason
    if missing := c.unavailable():
        return _warn_once(missing)
    if not worth.may_need_threads(loop):
        return None
    try:
        return c.CompiledLoop(TensorLowering(loop, cores()).program).slower_than_scan()
    except Unfit as unfit:
        return str(unfit)


def differentiate(loop: Loop, wrt: Sequence[bool], platform: str | None = None) -> Derivative:
    """The derivative, with residuals that suit the backend that will probably run it."""
    if _will_compile(loop, platform or jax.default_backend()):
        opened = loop.opened()
        if not first_obstacle(opened):
            large = [opened.carry.index(var) for var in large_states(opened)] if worth.replays(loop) else []
            return Derivative(loop, wrt, None, large)
    return Derivative(loop, wrt, _find_rows)


def compiles_tangents(loop: Loop) -> bool:
    """Whether the forward-mode derivative may be generated code too. Otherwise it is that of the scan."""
    if has_custom_vjp(loop.body.nodes):
        return False  # JAX words the refusal
    return jax.default_backend() == "cpu" and _compiles_first(loop) and not loop.sums and not c.unavailable()


def describe(name: str, loop: Loop | str, platform: str, devices: int) -> LoopReport:
    """A string is the reason why there is no loop, but a bare scan."""
    if isinstance(loop, str):
        return LoopReport(name, "scan", "scan", loop, loop)
    obstacle = PARTITIONED if devices > 1 else None
    with loop.keeping_types():
        forward = choose(loop, platform, obstacle)
        try:
            derivative = differentiate(loop, [var.is_inexact for var in loop.body.inputs], platform)
        except ClosesOverTracer as reason:
            return describe(name, str(reason), platform, devices)
        except Exception as error:  # JAX's, or that of a rule of the user's: `jax.grad` would raise it
            reason = "the step has no gradient: " + str(error).strip().partition("\n")[0]
            compiled, in_time = (forward.compiled, False), (forward.in_time, False)
            return LoopReport(name, forward.name, "scan", forward.reason, reason, False, compiled, in_time)
        backward = choose(derivative.backward(), platform, obstacle)
    handwritten, compiled = loop.reverse_mode is not loop.body, (forward.compiled, backward.compiled)
    paths = forward.name, backward.name, forward.reason, backward.reason
    return LoopReport(name, *paths, handwritten, compiled, (forward.in_time, backward.in_time))


def side_effects(body: StepGraph) -> str:
    node = next(node for node in body.nodes if node.effects)
    if all(type(effect).__name__ == "NamedAxisEffect" for effect in node.effects):
        return at_line(node, f"`{node.name}` works across a named axis", advice="move it out of the loop if you can")
    return at_line(node, "the step has side effects", advice="return the values instead, and use them after the loop")


def refusal(backend: str, reason: str | None) -> ValueError:
    return ValueError(
        f'backend="{backend}" cannot run this step: {reason}. Use backend="auto", which falls back to a scan.'
    )


def _will_compile(loop: Loop, platform: str) -> bool:
    if platform == "cpu":
        return _compiles_first(loop) and not c.unavailable()
    if loop.backend == "fused" and large_states(loop):
        try:
            _in_row_kernel(loop)
        except Unfit:
            return True
    return loop.backend == "compiled"


def _find_rows(loop: Loop) -> tuple[list[int | None], bool]:
    """Only a fused loop cares where the rows of a residual are."""
    if loop.backend in ("scan", "hoisted") or not loop.carries:
        return [None] * len(loop.ys), False
    return analysis.find_rows(loop)


def _scan(loop: Loop, platform: str, reason: str) -> Choice:
    return Choice("scan", reason, on_scan(loop, fill=platform == "cpu"))


def _hoisted(loop: Loop, platform: str, name: str, reason: str | None) -> Choice | None:
    if loop.snapshots or loop.replayed:
        return None
    inside, levels = with_maps_inside(loop)
    if (hoisted := HoistedScan(inside)).split.remakes_weights:
        return None
    run = around_mapped(loop, levels, in_chunks(hoisted.loop, hoisted.split.steps_at_once, hoisted))
    return Choice(name, reason, with_unwritten_filled(loop, run, loop.maps) if platform == "cpu" else run)


def _on_cpu(loop: Loop) -> Choice:
    """Generated code or the interpreter, whichever suits the step; and if that one cannot, the other."""
    if (missing := cpu.unavailable()) is not None:
        raise Unfit(_warn_once(missing) if loop.backend == "auto" else missing)
    if not _compiles_first(loop):
        try:
            return _interpreted(loop)
        except Unfit as unfit:
            if obstacle := first_obstacle(loop.opened()):
                raise Unfit(obstacle) from None
            if reason := (worth.why_not_compile(loop) if loop.backend == "auto" else c.unavailable()):
                raise Unfit(f"{unfit}, and {reason}") from None
        return _compiled(loop)
    try:
        return _compiled(loop)
    except Unfit:
        if not _is_only_compiled(loop):
            with contextlib.suppress(Unfit):
                return _interpreted(loop)
        raise


def _is_only_compiled(loop: Loop) -> bool:
    return loop.backend == "compiled" or loop.snapshots > 0 or loop.replayed > 0 or bool(loop.body.effects)


def _compiles_first(loop: Loop) -> bool:
    if _is_only_compiled(loop):
        return True
    return loop.backend in ("auto", "fused") and loop.carries > 0 and worth.compiling_beats_interpreter(loop)


def _compiled(loop: Loop) -> Choice:
    try:
        if missing := c.unavailable():
            raise c.CompilerError(missing)
        inside, levels = with_maps_inside(loop)
        lowering = TensorLowering(inside, cores())
        compiled = c.CompiledLoop(lowering.program, lowering.private)
        if slower := loop.backend == "auto" and not loop.replayed and compiled.slower_than_scan():
            raise Unfit(slower)
        backend = time.built(lowering.program, compiled, _steps_at_once(loop, lowering), loop.reverse)
    except c.CompilerError as error:
        raise Unfit(_warn_once(str(error)) if loop.backend == "auto" else str(error)) from None
    return _on_tensors(loop, levels, lowering, backend, products.multiply)


def _on_tensors(
    loop: Loop, levels: Sequence[Mapped], lowering: TensorLowering, compiled: Backend, multiply: Multiply | None = None
) -> Choice:
    run = in_chunks(lowering.loop, _steps_at_once(loop, lowering), functools.partial(lowering.run, compiled, multiply))
    run = with_unwritten_filled(loop, around_mapped(loop, levels, in_order(loop, run)), loop.maps)
    return Choice("fused", None, run, compiled=True, in_time=isinstance(compiled, time.ParallelLoop))


def _steps_at_once(loop: Loop, lowering: TensorLowering) -> int:
    return loop.steps if loop.snapshots or loop.replayed else lowering.split.steps_at_once


def _interpreted(loop: Loop) -> Choice:
    lowering = RowLowering(loop, recurrence_only=False, skip=True)
    if lowering.needs_every_row and loop.active is not None:
        lowering = RowLowering(loop, recurrence_only=False, skip=False)
    narrow = any(m.var.dtype.itemsize < 4 or quantized_block(lowering.loop.body, m.var) for m in lowering.matrices)
    slower = cpu.slower_than_scan(lowering.program, _rows(lowering), loop.steps, narrow)
    if slower and loop.backend == "auto":
        raise Unfit(slower)
    run = _on_rows(lowering, cpu.run)
    run = run if lowering.touches_only_active_rows else with_unwritten_filled(loop, run)
    return Choice("fused", None, under_maps(loop, run))


def _on_cuda(loop: Loop) -> Choice:
    """The kernel for row programs; failing that the general one, if a native loop was asked for."""
    if loop.backend == "auto":
        if _is_only_compiled(loop):
            raise Unfit(UNTRIED)
        return _in_row_kernel(loop)
    if _is_only_compiled(loop):
        return _in_general_kernel(loop)
    first, second = (_in_row_kernel, _in_general_kernel)[:: -1 if _is_large_ensemble(loop) else 1]
    with contextlib.suppress(Unfit):
        return first(loop)
    return second(loop)


def _is_large_ensemble(loop: Loop) -> bool:
    """Whether the row kernel, which takes one set of weights at a time, would be launched very many times."""
    if (copies := math.prod(level.size for level in loop.maps)) > _MOST_LAUNCHES:
        with contextlib.suppress(Unfit):
            return copies * loop.rows > _MOST_LAUNCHES * _rows(RowLowering(loop, recurrence_only=True, skip=False))
    return False


def _in_general_kernel(loop: Loop) -> Choice:
    general = importlib.import_module("funcrnn.engine.targets.cuda.tensors")
    inside, levels = with_maps_inside(loop)
    lowering = TensorLowering(inside)
    if node := differs_from_cpu(lowering.loop.body, "cuda"):
        raise Unfit(at_line(node, "the step has a branch of its own for GPUs", advice="choose it outside the loop"))
    return _on_tensors(loop, levels, lowering, general.built(lowering.program))


def _in_row_kernel(loop: Loop) -> Choice:
    cuda = importlib.import_module("funcrnn.engine.targets.cuda")
    try:
        lowering = RowLowering(loop, recurrence_only=True, skip=False)
    except Unfit as unfit:
        raise Unfit(first_obstacle(loop.opened()) or f"{unfit}; {UNTRIED}") from None
    case = (lowering.program, _rows(lowering), lowering.split.steps_at_once, call.matrix_types(lowering))
    if reason := (loop.backend == "auto" and cuda.slower_than_scan(*case)) or cuda.refusal(*case):
        raise Unfit(reason)
    return Choice("fused", None, under_maps(loop, _on_rows(lowering, cuda.run)))


def _on_rows(lowering: RowLowering, backend: call.Backend) -> FlatFunction:
    return in_chunks(lowering.loop, lowering.split.steps_at_once, functools.partial(call.run, lowering, backend))


def _rows(lowering: RowLowering) -> int:
    """The rows of one native call, with the copies that `vmap` can add to them: those that share their weights."""
    loop, weights = lowering.loop, {source.var for source in (*lowering.matrices, *lowering.vectors)}
    sharing = (m for m in loop.maps if weights.isdisjoint(loop.body.downstream(pick(loop.body.inputs, m.operands))))
    merged = (m for m in sharing if m.shares_sums or not loop.sums)
    return loop.rows * math.prod(level.size for level in merged)


def _warn_once(missing: str) -> str:
    """Once in a process: a compiler that fails words its message anew for each loop."""
    if not _warned:
        _warned.add(missing)
        warnings.warn(f"funcrnn runs on lax.scan, which is slower than its fused loop: {missing}", stacklevel=1)
    return missing
