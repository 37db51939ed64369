"""The loop as a JAX primitive, arranged so that every transformation still works.

`loop_p` runs a loop on the path that suits the platform. Its derivative is a loop that stores residuals, followed by
`tangent_p`, which is linear in the tangents. That evaluates as the forward-mode derivative, and transposes
to the backward loop. So reverse mode gets the hand-written, fused backward pass without `jax.custom_vjp` ruling out
forward mode.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import jax.extend.core as jex
import jax.numpy as jnp
from jax.interpreters import ad, batching, mlir
from jax.interpreters import partial_eval as pe

from funcrnn.engine import choose
from funcrnn.engine.autodiff.derivative import Derivative, NoGradient
from funcrnn.engine.autodiff.sparsity import moving_operands
from funcrnn.engine.autodiff.tangents import tangent_loop, with_tangents
from funcrnn.engine.graph.avals import shaped_like, zeros
from funcrnn.engine.graph.jaxprs import ClosesOverTracer
from funcrnn.engine.graph.loop import FlatFunction, Loop, Mapped, merge, pick, split, under_maps
from funcrnn.engine.graph.masking import with_unwritten_filled
from funcrnn.engine.targets.xla.scan import scan


class _LoopPrimitive(jex.Primitive):
    multiple_results = True

    def in_plain_jax(self, loop: Loop) -> FlatFunction:
        """For a loop inside the step of another, which is then compiled as a whole."""
        return _on_scan(loop)


loop_p = _LoopPrimitive("funcrnn_loop")
tangent_p = jex.Primitive("funcrnn_tangent_loop")
tangent_p.multiple_results = True


def _keeping_types(rule: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(rule)
    def kept(*arguments: Any, **params: Any) -> Any:
        with (params["loop"] if "loop" in params else params["derivative"].loop).keeping_types():
            return rule(*arguments, **params)

    return kept


@dataclasses.dataclass(frozen=True)
class _ByValue:
    fingerprint: Hashable
    loop: Loop = dataclasses.field(compare=False)


@functools.lru_cache(maxsize=256)
def _compiled(key: _ByValue) -> FlatFunction:
    return jax.jit(functools.partial(loop_p.bind, loop=key.loop))


@loop_p.def_impl
@_keeping_types
def _run_eagerly(*operands: Any, loop: Loop) -> Sequence[Any]:
    # Keyed on what the step computes: a bare function is traced anew at each call, since its closure may have changed.
    with jax.disable_jit(False):
        return _compiled(_ByValue(loop.fingerprint, loop))(*operands)


@loop_p.def_effectful_abstract_eval
def _loop_types(*_: Any, loop: Loop) -> tuple[list[Any], frozenset[Any]]:
    return loop.result_avals(), loop.body.effects


@_keeping_types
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


def _on_scan(loop: Loop) -> FlatFunction:
    return under_maps(loop, with_unwritten_filled(loop, functools.partial(scan, loop)))


def _jvp_of(function: FlatFunction, primals: Sequence[Any], tangents: Sequence[Any]) -> tuple[list[Any], list[Any]]:
    """`jax.jvp` with symbolic zeros in and out."""
    moving = [not isinstance(tangent, ad.Zero) for tangent in tangents]

    def of_moving(*chosen: Any) -> list[Any]:
        return list(function(*merge(moving, chosen, primals)))

    results, derivatives = jax.jvp(of_moving, pick(primals, moving), pick(tangents, moving))
    return results, [_zero(r) if d.dtype == jax.dtypes.float0 else d for r, d in zip(results, derivatives, strict=True)]


def _zero(primal: Any) -> ad.Zero:
    return ad.Zero(jax.typeof(primal).to_tangent_aval())


@_keeping_types
def _loop_jvp(primals: Sequence[Any], tangents: Sequence[Any], *, loop: Loop) -> tuple[list[Any], list[Any]]:
    if loop.reverse_mode is None:
        return _jvp_of(_on_scan(loop), primals, tangents)
    wrt = moving_operands(loop, [not isinstance(tangent, ad.Zero) for tangent in tangents])
    try:
        derivative = choose.differentiate(loop, wrt)
    except (NoGradient, ClosesOverTracer) as reason:
        if isinstance(reason, ClosesOverTracer) and loop.backend in choose.NATIVE:
            raise choose.refusal(loop.backend, str(reason)) from None
        return _jvp_of(_on_scan(loop), primals, tangents)
    results, residuals = split(loop_p.bind(*primals, loop=derivative.forward), len(loop.body.outputs))
    tangents = [zeros(t.aval) if isinstance(t, ad.Zero) else t for t in pick(tangents, wrt)]
    maps = tuple(
        m._replace(operands=(*m.operands, *[True] * len(residuals), *pick(m.operands, wrt))) for m in loop.maps
    )
    moved = tangent_p.bind(*primals, *residuals, *tangents, derivative=derivative, maps=maps)
    return results, merge(derivative.inexact, moved, map(_zero, results))


@_keeping_types
def _loop_transpose(cotangents: Sequence[Any], *operands: Any, loop: Loop) -> list[Any]:
    """For `jax.linear_transpose` of a linear loop, such as a backward one."""
    linear = {i: zeros(operand.aval) for i, operand in enumerate(operands) if ad.is_undefined_primal(operand)}
    given = [not isinstance(cotangent, ad.Zero) for cotangent in cotangents]
    _, pull_back = jax.vjp(
        lambda a: pick(_on_scan(loop)(*(a.get(i, b) for i, b in enumerate(operands))), given), linear
    )
    (gradients,) = pull_back(pick(cotangents, given))
    return [gradients.get(i) for i in range(len(operands))]


ad.primitive_jvps[loop_p] = _loop_jvp
ad.primitive_transposes[loop_p] = _loop_transpose


def _outermost_map(operands: Sequence[Any], axes: Sequence[int | None]) -> tuple[list[Any], Mapped]:
    operands = [a if axis is None else jnp.moveaxis(a, axis, 0) for a, axis in zip(operands, axes, strict=True)]
    mapped = tuple(axis is not None for axis in axes)
    return operands, Mapped(pick(operands, mapped)[0].shape[0], mapped)


def _is_sharded(operands: Sequence[Any], level: Mapped) -> bool:
    """Whether the mapped axis is sharded explicitly, which the types of a loop's results cannot say."""
    return any(any(jax.typeof(a).sharding.spec) for a in pick(operands, level.operands))


def _mapped_by_jax(function: FlatFunction, operands: Sequence[Any], level: Mapped) -> tuple[list[Any], list[int]]:
    results = list(jax.vmap(function, level.axes)(*operands))
    return results, [0] * len(results)


@_keeping_types
def _loop_batch(operands: Sequence[Any], axes: Sequence[int | None], *, loop: Loop) -> tuple[list[Any], list[int]]:
    operands, level = _outermost_map(operands, axes)
    if _is_sharded(operands, level):
        return _mapped_by_jax(_on_scan(loop), operands, level)
    loop = dataclasses.replace(loop, maps=(level, *loop.maps))
    results = loop_p.bind(*operands, loop=loop) if level.size else [zeros(aval) for aval in loop.result_avals()]
    return results, [0] * len(results)


batching.primitive_batchers[loop_p] = _loop_batch


def _drop_unused(used: list[bool], *rest: Any) -> tuple[list[bool], Any]:
    eqn = next(item for item in rest if isinstance(item, jex.JaxprEqn))  # later versions of JAX pass more than this
    loop: Loop = eqn.params["loop"]
    if not any(used) and not eqn.effects:
        return [False] * len(eqn.invars), None
    kept = [*[True] * loop.carries, *used[loop.carries :]]
    if not all(kept):
        eqn = eqn.replace(outvars=pick(eqn.outvars, kept), params={"loop": loop.keeping(kept)})
    return [True] * len(eqn.invars), eqn


pe.dce_rules[loop_p] = _drop_unused


def _split_tangent_operands(derivative: Derivative, items: Sequence[Any]) -> list[list[Any]]:
    """Primals, residuals, tangents."""
    return split(items, len(derivative.wrt), len(derivative.forward.y_axes) - len(derivative.loop.y_axes))


@tangent_p.def_impl
@_keeping_types
def _tangents(*operands: Any, derivative: Derivative, maps: tuple[Mapped, ...]) -> Sequence[Any]:
    def unmapped(*operands: Any) -> list[Any]:
        primals, _, moving = _split_tangent_operands(derivative, operands)
        loop, wrt = derivative.loop, derivative.wrt
        if choose.compiles_tangents(loop):
            both = tangent_loop(loop, wrt, derivative.inexact)
            if not choose.why_plain_scan(both):
                return loop_p.bind(*with_tangents(loop, wrt, primals, moving), loop=both)[loop.carries :]
        tangents = merge(wrt, moving, map(_zero, primals))
        return pick(_jvp_of(functools.partial(scan, loop), primals, tangents)[1], derivative.inexact)

    function = unmapped
    for level in reversed(maps):
        function = jax.vmap(function, level.axes, axis_size=level.size)
    return function(*operands)


@tangent_p.def_abstract_eval
def _tangent_types(*_: Any, derivative: Derivative, maps: tuple[Mapped, ...]) -> list[Any]:
    return pick(dataclasses.replace(derivative.loop, maps=maps).result_avals(), derivative.inexact)


@_keeping_types
def _tangent_batch(
    operands: Sequence[Any], axes: Sequence[int | None], *, derivative: Derivative, maps: tuple[Mapped, ...]
) -> tuple[list[Any], list[int]]:
    operands, level = _outermost_map(operands, axes)
    if _is_sharded(operands, level):
        return _mapped_by_jax(functools.partial(_tangents, derivative=derivative, maps=maps), operands, level)
    results = tangent_p.bind(*operands, derivative=derivative, maps=(level, *maps))
    return results, [0] * len(results)


@_keeping_types
def _transpose(
    cotangents: Sequence[Any], *operands: Any, derivative: Derivative, maps: tuple[Mapped, ...]
) -> list[Any]:
    if smaller := derivative.without_idle_rules([not isinstance(d, ad.Zero) for d in cotangents]):
        return _transpose_in_place_of(derivative, smaller, cotangents, operands, maps)
    loop = derivative.loop
    on_constants, on_carry, _ = map(sum, loop.split_operands(derivative.wrt))
    dcarry, dys = split(cotangents, on_carry)
    dcarry = [zeros(d.aval) if isinstance(d, ad.Zero) else d for d in dcarry]
    has_cotangent = [not isinstance(dy, ad.Zero) for dy in dys]
    dys = pick(dys, has_cotangent)

    def arrange(items: Sequence[Any], dcarry: list[Any], dys: list[Any]) -> tuple[Any, ...]:
        primals, residuals, _ = _split_tangent_operands(derivative, items)
        constants, _, xs = loop.split_operands(primals)
        residuals, snapshots = split(residuals, len(residuals) - derivative.forward.snapshots)
        return (*constants, *dcarry, *snapshots, *xs, *residuals, *dys)

    mapped_tangents = [_split_tangent_operands(derivative, level.operands)[2] for level in maps]
    levels = tuple(
        Mapped(level.size, arrange(level.operands, [True] * len(dcarry), [True] * len(dys)), not any(on[:on_constants]))
        for level, on in zip(maps, mapped_tangents, strict=True)
    )
    backward = dataclasses.replace(derivative.backward(has_cotangent), maps=levels)
    dcarry, dxs, dconstants = backward.split_results(loop_p.bind(*arrange(operands, dcarry, dys), loop=backward))

    def unmapped(i: int, gradient: Any) -> Any:
        present = [
            on[i]
            for on, level in zip(mapped_tangents, levels, strict=True)
            if i >= on_constants or not level.shares_sums
        ]
        return gradient if all(present) else gradient.sum([axis for axis, on in enumerate(present) if not on])

    tangents = _split_tangent_operands(derivative, operands)[2]
    gradients = [
        unmapped(i, gradient) if ad.is_undefined_primal(tangent) else None
        for i, (gradient, tangent) in enumerate(zip((*dconstants, *dcarry[:on_carry], *dxs), tangents, strict=True))
    ]
    return [*[None] * (len(operands) - len(tangents)), *gradients]


def _transpose_in_place_of(
    derivative: Derivative, loop: Loop, cotangents: Sequence[Any], operands: Sequence[Any], maps: Sequence[Mapped]
) -> list[Any]:
    """The gradients of a loop with the same operands and results, which runs again for residuals of its own."""
    primals, _, tangents = _split_tangent_operands(derivative, operands)
    own = choose.differentiate(loop, derivative.wrt)
    on_primals = tuple(m._replace(operands=m.operands[: len(primals)]) for m in maps)
    residuals = loop_p.bind(*primals, loop=dataclasses.replace(own.forward, maps=on_primals))[len(loop.body.outputs) :]
    levels = tuple(
        m._replace(operands=(*m.operands[: len(primals)], *[True] * len(residuals), *m.operands[-len(tangents) :]))
        for m in maps
    )
    gradients = _transpose(cotangents, *primals, *residuals, *tangents, derivative=own, maps=levels)
    return [*[None] * (len(operands) - len(tangents)), *gradients[-len(tangents) :]]


mlir.register_lowering(tangent_p, _keeping_types(mlir.lower_fun(_tangents)))
ad.primitive_jvps[tangent_p] = _keeping_types(
    lambda primals, tangents, **params: _jvp_of(functools.partial(_tangents, **params), primals, tangents)
)
ad.primitive_transposes[tangent_p] = _transpose
batching.primitive_batchers[tangent_p] = _tangent_batch
