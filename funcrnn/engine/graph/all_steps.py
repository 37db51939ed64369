"""Evaluates parts of a step outside the loop, for all steps at once."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.lax import scan  # by name, since a user may put `fr.scan` in its place

from funcrnn.engine.graph.avals import accumulator_dtype, allowing_wide_types, typed_like, zeros
from funcrnn.engine.graph.jaxprs import inner_nodes, is_in_lax, with_inner_nodes
from funcrnn.engine.graph.loop import Loop
from funcrnn.engine.graph.nodes import GraphNode, Var
from funcrnn.engine.graph.operations import ALL_CALLS, FACTORISATIONS, FUSIBLE
from funcrnn.engine.graph.patches import Patch
from funcrnn.engine.graph.sums import SumPlan, widened

_MAPPED_BY_THEIR_PARTS = ALL_CALLS | {"funcrnn_loop"}


class AllSteps:
    """The values of a step at every step, computed on demand from the loop's operands and from what the loop gave."""

    def __init__(self, loop: Loop, operands: Sequence[Any], axis_for: Callable[[Var], int] | None = None) -> None:
        self._graph, self._loop = loop.body, loop
        self._axis_for = axis_for or loop.usual_time_axis
        constants, _, xs = loop.split_operands(list(zip(loop.body.inputs, operands, strict=True)))
        self._values: dict[Var, tuple[Any, int | None]] = {var: (array, None) for var, array in constants}
        self._values.update((var, (array, axis)) for (var, array), axis in zip(xs, loop.x_axes, strict=True))

    def provide(self, var: Var, stacked: jax.Array, time_axis: int) -> None:
        self._values.setdefault(var, (typed_like(stacked, var.aval), time_axis))

    def get(self, var: Var) -> tuple[Any, int | None]:
        """The value, and its time axis: None if it is the same at every step."""
        if var.constant is not None:
            return var.constant, None
        if var not in self._values:
            for node in self._graph.upstream([var], self._values):
                self._evaluate(node)
        return self._values[var]

    def once(self, var: Var) -> Any:
        """A value that depends on the constants alone."""
        return self.get(var)[0]

    def stacked(self, var: Var, time_axis: int) -> jax.Array:
        array, axis = self.get(var)
        if axis is None:
            array, axis = jax.lax.broadcast(array, (self._loop.steps,)), 0
        return jnp.moveaxis(array, axis, time_axis)

    def _evaluate(self, node: GraphNode) -> None:
        arrays, axes = self._operands(node)
        if all(axis is None for axis in axes):
            results, out_axes = node.apply(*arrays), [None] * len(node.outputs)
        else:
            out_axes = [self._axis_for(var) for var in node.outputs]
            results = _at_every_step(node, arrays, axes, out_axes)
        for var, result, axis in zip(node.outputs, results, out_axes, strict=True):
            self._values.setdefault(var, (result, axis))

    def _operands(self, node: GraphNode) -> tuple[list[Any], list[int | None]]:
        axes = [None if self.get(var)[1] is None else self._axis_for(var) for var in node.inputs]
        return [self.once(v) if a is None else self.stacked(v, a) for v, a in zip(node.inputs, axes, strict=True)], axes

    def sums(self, plan: SumPlan, totals: Mapping[Var, jax.Array], has_float64: bool = True) -> list[Any]:
        """The loop's sums. Terms that are not among `totals` are totalled here."""
        tables = plan.meeting_in_tables - totals.keys() if has_float64 else set()
        is_wide = bool(tables) or any(jnp.finfo(total.dtype).bits == 64 for total in totals.values())
        precise = {*tables, *(term for term in plan.terms if is_wide and term not in self._loop.varying)}
        own = [totals[term] if term in totals else self._total(term, term in precise) for term in plan.terms]
        sums = plan.finish([self.once(var) for var in plan.fixed], own)
        with allowing_wide_types(is_wide):
            return [typed_like(jnp.asarray(total), var.aval) for total, var in zip(sums, self._loop.sums, strict=True)]

    def _total(self, term: Var, is_wide: bool) -> jax.Array:
        node, dtype = self._graph.producer.get(term), accumulator_dtype(term.dtype)
        if term not in self._loop.varying:
            value = self.once(term)
            with allowing_wide_types(is_wide):
                return jnp.asarray(value, np.promote_types(dtype, np.float64) if is_wide else dtype) * self._loop.steps
        if node is not None and term not in self._values:
            changing = [self.get(var)[1] is not None for var in node.inputs]
            if node.name == "dot_general" and all(changing):
                return self._total_product(node)
            if node.name == "scatter-add" and changing == [False, True, True]:
                return self._total_scatter(node, is_wide)
            if any(changing) and term.aval.size > sum(
                var.aval.size for var in node.inputs if self.get(var)[1] is not None
            ):
                return self._total_step_by_step(node, term)
        array, axis = self.get(term)
        return array.sum(axis, dtype=dtype)

    def _total_product(self, node: GraphNode) -> jax.Array:
        """One product that contracts time too."""
        arrays, times = self._operands(node)
        summed, batch = _with_time(node, times)
        pairs = sorted([tuple(times), *zip(*summed, strict=True)])
        numbers, dtype = (tuple(zip(*pairs, strict=True)), tuple(batch)), widened(node.outputs[0].dtype)
        return node.apply(*arrays, dimension_numbers=numbers, preferred_element_type=dtype)[0]

    def _total_scatter(self, node: GraphNode, is_wide: bool) -> jax.Array:
        """One scatter of every step's updates: an embedding's gradient."""
        target, indices, updates = node.inputs
        numbers, mode = node.params["dimension_numbers"], node.params["mode"]
        patch = Patch(self.stacked(indices, 0), self.stacked(updates, 0), numbers, mode).of_stacked()
        start = self._total(target, is_wide)
        with allowing_wide_types(is_wide):
            return patch.added_to(start)

    def _total_step_by_step(self, node: GraphNode, term: Var) -> jax.Array:
        """For a term too large to stack."""
        changing = {i: self.stacked(v, 0) for i, v in enumerate(node.inputs) if self.get(v)[1] is not None}

        def add(total: jax.Array, current: dict[int, Any]) -> tuple[jax.Array, None]:
            results = node.apply(*(current[i] if i in current else self.once(v) for i, v in enumerate(node.inputs)))
            return total + results[node.outputs.index(term)].astype(total.dtype), None

        return scan(add, zeros(term.aval).astype(accumulator_dtype(term.dtype)), changing)[0]


def _with_time(product: GraphNode, times: Sequence[int | None]) -> list[list[tuple[int, ...]]]:
    """The product's dimension numbers, for operands that have gained these axes."""
    return [
        [tuple(i + (time is not None and i >= time) for i in axes) for axes, time in zip(pair, times, strict=True)]
        for pair in product.params["dimension_numbers"]
    ]


def _at_every_step(
    node: GraphNode, arrays: Sequence[Any], axes: Sequence[int | None], out_axes: Sequence[int]
) -> list[Any]:
    """By `vmap` where that is sure to give the same, at no greater cost. Otherwise one step after another."""
    nodes, mapped = with_inner_nodes([node]), jax.vmap(node.apply, axes, out_axes)

    def in_turn(*arrays: Any) -> list[Any]:
        changing = {i: jnp.moveaxis(arrays[i], axis, 0) for i, axis in enumerate(axes) if axis is not None}
        _, results = scan(lambda _, now: ((), node.apply(*(now.get(i, a) for i, a in enumerate(arrays)))), (), changing)
        return [jnp.moveaxis(result, 0, axis) for result, axis in zip(results, out_axes, strict=True)]

    if all(map(_can_be_mapped, nodes)):
        with contextlib.suppress(NotImplementedError):
            # On a CPU a large batch of these waits for XLA's other threads, so several at once can wait for ever.
            if any(inner.primitive.name in FACTORISATIONS for inner in nodes):
                return jax.lax.platform_dependent(*arrays, cpu=in_turn, default=mapped)
            return mapped(*arrays)
    return in_turn(*arrays)


def _can_be_mapped(node: GraphNode) -> bool:
    if node.name == "cond":
        # Every branch would run at every step. One that is guarded may never end, or be dear and seldom taken.
        return all(inner.name in FUSIBLE for inner in inner_nodes(node))
    if node.name == "while":
        # The body would also run on the last state of the steps that have finished, where an inner one may never end.
        return not any(inner.name == "while" for inner in inner_nodes(node))
    # Only Threefry is known to give each key of a batch its own draws; `rbg` uses the first key for all.
    keys = [var.dtype for var in node.inputs if jnp.issubdtype(var.dtype, jax.dtypes.prng_key)]
    if node.name == "rng_bit_generator" or any(str(dtype) != "key<fry>" for dtype in keys):
        return False
    # A callback, or another library's primitive, may mean something else when it is mapped.
    return is_in_lax(node.primitive) or node.name in FUSIBLE or node.name in _MAPPED_BY_THEIR_PARTS
