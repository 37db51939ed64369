"""`tangent_p`: the derivative of a loop, as a linear map. Its operands are `(primals, residuals, tangents)`."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.extend.core as jex
from jax.interpreters import mlir

from funcrnn.engine import choose
from funcrnn.engine.autodiff.derivative import Derivative
from funcrnn.engine.autodiff.flow import TangentFlow, symbolic_jvp
from funcrnn.engine.autodiff.tangents import tangent_loop, with_tangents
from funcrnn.engine.graph.avals import zeros
from funcrnn.engine.graph.loop import Item, Loop, Mapped, merge, pick, split
from funcrnn.engine.graph.pruning import without_effects
from funcrnn.engine.primitive.loop import differentiable, keeping_types, run_for
from funcrnn.engine.targets.xla.scan import on_scan


@dataclasses.dataclass(frozen=True, eq=False)
class LinearMap:
    """From the tangents of some operands of `loop` to those of some results.

    Attributes:
        derivative: the two loops of reverse mode, or None if JAX cannot transpose the whole step.
        takes, gives: which operands' tangents it takes, and which results' it gives.
        maps: the `vmap`s around it. Each marks operands of `tangent_p`, not of the loop.
    """

    loop: Loop
    flow: TangentFlow
    derivative: Derivative | None
    takes: tuple[bool, ...]
    gives: tuple[bool, ...]
    maps: tuple[Mapped, ...]

    def __repr__(self) -> str:
        return f"LinearMap({self.loop})"

    def split_operands(self, items: Sequence[Item]) -> list[list[Item]]:
        """Primals, residuals, tangents."""
        return split(items, len(self.takes), len(items) - len(self.takes) - sum(self.takes))


tangent_p = jex.Primitive("funcrnn_tangent_loop")
tangent_p.multiple_results = True


def evaluate(*operands: Any, linear: LinearMap, plain: bool = False) -> Sequence[Any]:
    """With `plain`, in a form that JAX's own rules can transform."""
    function = functools.partial(_forward_mode, linear, plain)
    for level in reversed(linear.maps):
        function = jax.vmap(function, level.axes, axis_size=level.size)
    return function(*operands)


def _forward_mode(linear: LinearMap, plain: bool, *operands: Any) -> list[Any]:
    primals, _, given = linear.split_operands(operands)
    tangents = merge(linear.takes, given, [None] * len(primals))
    # The steps run again beside their tangents, but their effects have happened.
    loop = differentiable(linear.loop) if plain else linear.loop
    loop = dataclasses.replace(loop, body=without_effects(loop.body), maps=(), reverse_mode=None)
    flow = linear.flow
    if not plain and choose.compiles_tangents(loop) and not choose.why_plain_scan(both := tangent_loop(loop, flow)):
        pairs = pick(zip(primals, tangents, strict=True), flow.operands)
        filled = [zeros(jax.typeof(primal)) if tangent is None else tangent for primal, tangent in pairs]
        wanted = [*[False] * loop.carries, *pick(linear.gives, flow.results)]
        return pick(run_for(both, with_tangents(loop, flow.operands, primals, filled), wanted), wanted)
    pairs = pick(zip(*symbolic_jvp(on_scan(loop), primals, tangents), strict=True), linear.gives)
    return [zeros(jax.typeof(result)) if tangent is None else tangent for result, tangent in pairs]


@tangent_p.def_abstract_eval
def _types(*_: Any, linear: LinearMap) -> list[Any]:
    return pick(dataclasses.replace(linear.loop, maps=linear.maps).result_avals(), linear.gives)


tangent_p.def_impl(keeping_types(evaluate))
mlir.register_lowering(tangent_p, keeping_types(mlir.lower_fun(evaluate)))
