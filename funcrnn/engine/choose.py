"""Chooses how a loop runs: the fixed rule behind `backend="auto"`.

`CONDITIONS` is that rule. The first condition that gives a reason sends the loop to the path beside it. A loop that
meets none runs as native code, unless building that shows a reason of its own.
"""

from __future__ import annotations

import dataclasses
import functools
import importlib
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax

from funcrnn.engine import worth
from funcrnn.engine.autodiff.derivative import Derivative
from funcrnn.engine.graph.jaxprs import ClosesOverTracer, has_custom_vjp
from funcrnn.engine.graph.loop import FlatFunction, Loop
from funcrnn.engine.graph.mapped import around_mapped, with_maps_inside
from funcrnn.engine.graph.nodes import StepGraph
from funcrnn.engine.lower.placement import first_obstacle
from funcrnn.engine.lower.reasons import at_line
from funcrnn.engine.on_cpu import CpuLoop
from funcrnn.engine.program.unfit import Unfit
from funcrnn.engine.targets import c
from funcrnn.engine.targets.xla.chunks import in_chunks
from funcrnn.engine.targets.xla.hoisted import HoistedScan
from funcrnn.engine.targets.xla.scan import on_scan

NATIVE = ("fused", "compiled")
BACKENDS = ("auto", "scan", "fused", "hoisted", "compiled")
PARTITIONED = "XLA cannot partition a native call over devices; `shard_map` can"
_warned: set[str] = set()


class Choice(NamedTuple):
    """`name` is "fused", "hoisted", "scan", or "batched" (no carry); `reason` says why it is not fused."""

    name: str
    reason: str | None
    run: FlatFunction
    compiled: bool = False
    in_time: bool = False


class LoopReport(NamedTuple):
    """One loop of a layer: its paths, why they are not native code, and where its backward pass comes from."""

    name: str
    forward: str
    backward: str
    forward_reason: str | None
    backward_reason: str | None
    handwritten: bool = False
    compiled: tuple[bool, bool] = (False, False)
    """Whether the native code is generated C, or on a GPU the general kernel, forward and backward."""
    in_time: tuple[bool, bool] = (False, False)
    """Whether it is tried in parallel in time, forward and backward."""


@dataclasses.dataclass(frozen=True)
class Case:
    """A loop where it is to run. `obstacle` is whatever in the surrounding program rules out a native call."""

    loop: Loop
    platform: str
    obstacle: str | None = None

    @property
    def is_on_cpu(self) -> bool:
        return self.platform == "cpu"

    @functools.cached_property
    def opened(self) -> Loop:
        return self.loop.opened()


# The conditions. Each gives a reason, or None.


def _has_effects(case: Case) -> str | None:
    """Only generated C can call back, and only the turns of a real loop keep such calls in order."""
    loop = case.loop
    calls_back = case.is_on_cpu and loop.carries and loop.backend != "hoisted"
    return side_effects(loop.body) if loop.body.effects and not calls_back else None


def _asks_for(backend: str) -> Callable[[Case], str | None]:
    return lambda case: f'backend="{backend}" was asked for' if case.loop.backend == backend else None


def _has_no_state(case: Case) -> str | None:
    # Run for all steps at once, an inner loop would take as many turns in each as in the longest.
    runs_in_turn = case.is_on_cpu and not case.loop.has_rows and case.loop.has_inner_loop
    return None if case.loop.carries or runs_in_turn else "there is no state"


def _cannot_call_native_code(case: Case) -> str | None:
    if case.platform not in ("cpu", "cuda"):
        return case.obstacle or "there is native code only for CPUs and NVIDIA GPUs"
    return case.obstacle


def _is_too_long(case: Case) -> str | None:
    return worth.too_long(case.loop) if case.is_on_cpu else None


def _has_unknown_operation(case: Case) -> str | None:
    return first_obstacle(case.opened) if case.is_on_cpu else None


def _may_choose(case: Case) -> bool:
    loop = case.loop
    return case.is_on_cpu and loop.backend == "auto" and not loop.snapshots and not loop.replayed


def _has_large_transforms(case: Case) -> str | None:
    return worth.has_large_transforms(case.loop) if _may_choose(case) else None


def _is_too_short(case: Case) -> str | None:
    return worth.too_short(case.loop) if _may_choose(case) else None


def _has_no_compiler(case: Case) -> str | None:
    return _warned_of(case.loop, missing) if case.is_on_cpu and (missing := c.unavailable()) else None


# The paths on XLA.


def _scan(case: Case, reason: str) -> Choice:
    return Choice("scan", reason, on_scan(case.loop))


def _hoisted(case: Case, reason: str, name: str = "hoisted") -> Choice:
    """Or the plain scan, if moving work out of the loop would take too much memory."""
    loop = case.loop
    if loop.snapshots or loop.replayed:
        return _scan(case, reason)
    inside, levels = with_maps_inside(loop)
    hoisted = HoistedScan(inside)
    if hoisted.split.remakes_weights:
        return _scan(case, reason)
    run = around_mapped(loop, levels, in_chunks(hoisted.loop, hoisted.split.steps_at_once, hoisted))
    return Choice(name, None if name == "batched" else reason, run)


def _all_steps_at_once(case: Case, reason: str) -> Choice:
    return _hoisted(case, reason, "batched")


def _best_scan(case: Case, reason: str) -> Choice:
    """Hoisting gains on an accelerator, where each operation of a step is a launch."""
    return _scan(case, reason) if case.is_on_cpu else _hoisted(case, reason)


CONDITIONS: tuple[tuple[Callable[[Case], str | None], Callable[[Case, str], Choice]], ...] = (
    (_has_effects, _scan),
    (_asks_for("scan"), _scan),
    (_has_no_state, _all_steps_at_once),
    (_asks_for("hoisted"), _hoisted),
    (_cannot_call_native_code, _best_scan),
    (_is_too_long, _scan),
    (_has_unknown_operation, _scan),
    (_is_too_short, _scan),
    (_has_large_transforms, _scan),
    (_has_no_compiler, _scan),
)


def choose(loop: Loop, platform: str, obstacle: str | None = None) -> Choice:
    """How a loop runs. `obstacle` is whatever in the surrounding program rules out a native call."""
    case = Case(loop, platform, obstacle)
    for condition, path in CONDITIONS:
        if reason := condition(case):
            return path(case, reason)
    try:
        return _on_cpu(loop) if case.is_on_cpu else _on_cuda(loop)
    except c.CompilerError as error:
        return _best_scan(case, _warned_of(loop, str(error)))
    except Unfit as unfit:
        return _best_scan(case, str(unfit))


def _first_reason(case: Case) -> str | None:
    return next(filter(None, (condition(case) for condition, _ in CONDITIONS)), None)


# The native paths.


def _on_cpu(loop: Loop) -> Choice:
    planned = CpuLoop(loop)
    return Choice("fused", None, planned.build(), compiled=True, in_time=planned.in_time is not None)


def _on_cuda(loop: Loop) -> Choice:
    run, is_general = _cuda().kernel_for(loop)
    return Choice("fused", None, run, compiled=is_general)


def _cuda() -> Any:
    """Imported on first use, which most programs never come to."""
    return importlib.import_module("funcrnn.engine.targets.cuda.choice")


# What the transformations ask.


def why_plain_scan(loop: Loop) -> str | None:
    """Why, on a CPU, a user's scan had better stay `lax.scan` itself. It builds nothing, and runs while tracing."""
    case = Case(loop, "cpu")
    conditions = (condition for condition, path in CONDITIONS if path is _scan)
    if reason := next(filter(None, (condition(case) for condition in conditions)), None):
        return reason
    if worth.may_need_threads(loop):
        try:
            CpuLoop(loop)
        except Unfit as unfit:
            return str(unfit)
    return None


def differentiate(loop: Loop, wrt: Sequence[bool], platform: str | None = None) -> Derivative:
    """The derivative. It is right on any path; native code is also given snapshots in place of large residuals."""
    case = Case(loop, platform or jax.default_backend())
    if _takes_tensor_program(case):
        opened = case.opened
        large = [opened.carry.index(var) for var in worth.replayed_states(opened)]
        return Derivative(loop, wrt, compiled=True, large=large)
    if case.platform in ("cuda", "gpu") and loop.carries and loop.backend not in ("scan", "hoisted"):
        # The row kernel needs the rows of each residual first.
        return Derivative(loop, wrt, compiled=False, find_rows=_cuda().find_rows)
    return Derivative(loop, wrt, compiled=False)


def _takes_tensor_program(case: Case) -> bool:
    if case.is_on_cpu:
        return not _first_reason(case)
    is_native = case.platform in ("cuda", "gpu") and case.loop.backend in NATIVE
    return is_native and _cuda().takes_general_kernel(case.loop) and not first_obstacle(case.opened)


def compiles_tangents(loop: Loop) -> bool:
    """Whether the forward-mode derivative may be native code too. Otherwise it is that of the scan."""
    if has_custom_vjp(loop.body.nodes):
        return False  # JAX words the refusal
    return jax.default_backend() == "cpu" and not loop.sums and not _first_reason(Case(loop, "cpu"))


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


# Messages.


def side_effects(body: StepGraph) -> str:
    node = next(node for node in body.nodes if node.effects)
    if all(type(effect).__name__ == "NamedAxisEffect" for effect in node.effects):
        return at_line(node, f"`{node.name}` works across a named axis", advice="move it out of the loop if you can")
    return at_line(node, "the step has side effects", advice="return the values instead, and use them after the loop")


def refusal(backend: str, reason: str | None) -> ValueError:
    return ValueError(
        f'backend="{backend}" cannot run this step: {reason}. Use backend="auto", which falls back to a scan.'
    )


def _warned_of(loop: Loop, missing: str) -> str:
    """Warns once in a process, since a compiler that fails words its message anew for each loop."""
    if loop.backend == "auto" and not _warned:
        _warned.add(missing)
        warnings.warn(f"funcrnn runs on lax.scan, which is slower than its native code: {missing}", stacklevel=1)
    return missing
