"""`loop_p`: its types, and how it runs and compiles."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import jax.extend.core as jex
from jax.interpreters import mlir

from funcrnn.engine import choose
from funcrnn.engine.graph.avals import shaped_like
from funcrnn.engine.graph.jaxprs import has_only_callbacks, trace
from funcrnn.engine.graph.loop import FlatFunction, Loop, pick
from funcrnn.engine.graph.pruning import pruned
from funcrnn.engine.targets.xla.scan import on_scan


class _LoopPrimitive(jex.Primitive):
    multiple_results = True

    def in_plain_jax(self, loop: Loop) -> FlatFunction:
        """The same function, on `lax.scan`."""
        return on_scan(loop)


loop_p = _LoopPrimitive("funcrnn_loop")
loop_p.is_effectful = lambda params: bool(params["loop"].body.effects)  # pyright: ignore[reportAttributeAccessIssue]


def keeping_types(rule: Callable[..., Any]) -> Callable[..., Any]:
    """For a rule of either primitive, whose one parameter is a loop or holds one. See `Loop.keeping_types`."""

    @functools.wraps(rule)
    def kept(*arguments: Any, **params: Any) -> Any:
        (value,) = params.values()
        with getattr(value, "loop", value).keeping_types():
            return rule(*arguments, **params)

    return kept


def for_jax(loop: Loop) -> FlatFunction:
    """The same function in plain JAX, for a transformation that is left to JAX's own rules."""
    return on_scan(differentiable(loop))


def differentiable(loop: Loop) -> Loop:
    if loop.repeated is None:
        return loop
    body = trace(loop.repeated.as_scans, [var.aval for var in loop.body.inputs])
    return dataclasses.replace(loop, body=body, reverse_mode=None, repeated=None)


def run_for(loop: Loop, operands: Sequence[Any], wanted: Sequence[bool]) -> list[Any]:
    """The results of the loop, with None for those that are not wanted, and no work for them."""
    smaller, read, given = pruned(loop, wanted)
    if not any(given) and not smaller.body.effects:
        return [None] * len(wanted)
    # A backward pass may work across a named axis, which only JAX's own rules can follow.
    run = functools.partial(loop_p.bind, loop=smaller) if has_only_callbacks(smaller.body) else on_scan(smaller)
    results = iter(run(*pick(operands, read)))
    return [next(results) if on else None for on in given]


@dataclasses.dataclass(frozen=True)
class _ByValue:
    fingerprint: Hashable
    loop: Loop = dataclasses.field(compare=False)


@functools.lru_cache(maxsize=256)
def _compiled(key: _ByValue) -> FlatFunction:
    return jax.jit(functools.partial(loop_p.bind, loop=key.loop))


@loop_p.def_impl
@keeping_types
def _run_eagerly(*operands: Any, loop: Loop) -> Sequence[Any]:
    if jax.config.jax_debug_nans or jax.config.jax_debug_infs:  # pyright: ignore[reportAttributeAccessIssue]
        return on_scan(loop)(*operands)  # On finding one, a `jit` would run this again without end.
    # Keyed on what the step computes: a bare function is traced anew at each call, since its closure may have changed.
    with jax.disable_jit(False):
        return _compiled(_ByValue(loop.fingerprint, loop))(*operands)


@loop_p.def_effectful_abstract_eval
def _types(*_: Any, loop: Loop) -> tuple[list[Any], frozenset[Any]]:
    return loop.result_avals(), loop.body.effects


@keeping_types
def _lower(platform: str, ctx: Any, *operands: Any, loop: Loop) -> Any:
    path = choose.choose(loop, platform, _obstacle(ctx.module_context))
    if loop.backend in choose.NATIVE and path.name not in ("fused", "batched"):
        raise choose.refusal(loop.backend, path.reason)
    if not loop.sums:
        return mlir.lower_fun(path.run)(ctx, *operands)
    # Totals may be finished in float64. Only the last stage needs to allow that, so no default type changes.
    traced = jax.make_jaxpr(path.run)(*map(shaped_like, ctx.avals_in))
    with jax.enable_x64(True):
        return mlir.lower_fun(jex.jaxpr_as_fun(traced))(ctx, *operands)


def _obstacle(module: Any) -> str | None:
    if module.lowering_parameters.for_export:
        return "an exported program must run without funcrnn's native library"
    axes = module.axis_context
    if isinstance(axes, mlir.SPMDAxisContext):
        partitioned = any(size > 1 and name not in axes.manual_axes for name, size in axes.mesh.shape.items())
    else:
        partitioned = getattr(axes, "num_devices", 1) > 1
    return choose.PARTITIONED if partitioned else None


mlir.register_lowering(loop_p, functools.partial(_lower, "other"))
mlir.register_lowering(loop_p, functools.partial(_lower, "cpu"), platform="cpu")
mlir.register_lowering(loop_p, functools.partial(_lower, "cuda"), platform="cuda")
