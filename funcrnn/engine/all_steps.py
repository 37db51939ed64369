"""Evaluates parts of a step outside the loop, for all steps at once."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from funcrnn.engine import rearranging
from funcrnn.engine.graph import Graph, Node, Var, vary, varying_axes, zeros
from funcrnn.engine.loop import Loop, accumulator_dtype

_LINEAR = frozenset({*rearranging.RULES, "add", "add_any", "sub", "neg", "copy", "pvary", "psum_invariant"})
_LINEAR_OPERANDS = {"div": (0,), "gather": (0,), "dynamic_slice": (0,), "scatter-add": (0, 2), "select_n": (1, 2)}
_WIDEST_STACKED_VALUE = 64


class SumPlan:
    """Writes a loop's sums as a linear function, applied once after the loop, of the totals of simpler terms.

    Attributes:
        terms: the values to total over time.
        finish: the graph from `fixed` and the totals to the sums.
        fixed: the values that `finish` reads which are the same at every step.
    """

    def __init__(
        self, graph: Graph, sums: Sequence[Var], varying: Container[Var], is_term: Callable[[Var], bool]
    ) -> None:
        self.terms: list[Var] = []
        nodes: list[Node] = []
        totals: dict[Var, Var] = {}
        fixed: dict[Var, None] = {}

        def total(var: Var) -> Var:
            if var not in totals:
                node = graph.producer.get(var)
                linear = linear_operands(node, varying) if node and var in varying and not is_term(var) else None
                if node is None or linear is None:
                    self.terms.append(var)
                    totals[var] = Var(var.aval)
                else:
                    inputs = tuple(total(v) if i in linear else v for i, v in enumerate(node.inputs))
                    fixed.update((v, None) for i, v in enumerate(node.inputs) if i not in linear)
                    outputs = tuple(Var(v.aval) for v in node.outputs)
                    nodes.append(Node(node.primitive, node.params, inputs, outputs))
                    for old, new in zip(node.outputs, outputs, strict=True):
                        totals.setdefault(old, new)
            return totals[var]

        results = tuple(map(total, sums))
        self.fixed = list(fixed)
        self.finish = Graph((*self.fixed, *(totals[term] for term in self.terms)), tuple(nodes), results)


def linear_operands(node: Node, varying: Container[Var]) -> Sequence[int] | None:
    """The operands in which `node` is linear, if all the others are the same at every step."""
    changing = [i for i, var in enumerate(node.inputs) if var in varying]
    if node.name in _LINEAR or node.name in ("convert_element_type", "reduce_sum"):
        linear: Sequence[int] = range(len(node.inputs))
    elif node.name in ("mul", "dot_general"):
        linear = changing[:1]
    elif node.name != "select_n" or len(node.inputs) == 3:
        linear = _LINEAR_OPERANDS.get(node.name, ())
    else:
        return None
    inexact = all(node.inputs[i].is_inexact for i in linear) and all(var.is_inexact for var in node.outputs)
    return linear if inexact and set(changing) <= set(linear) else None


def term_inputs(graph: Graph, term: Var) -> tuple[Var, ...]:
    """What `AllSteps.total` needs stacked over time to total this term."""
    node = graph.producer.get(term)
    return (term,) if node is None else node.inputs


def too_wide_to_stack(graph: Graph, loop: Loop, stacked: Iterable[Var], given: Container[Var]) -> bool:
    """Whether these values, or one on the way to them, would take far more memory than the loop's own arrays."""
    _, carry, xs = loop.split_operands(graph.inputs)
    varying = graph.downstream((*carry, *xs))
    own = sum(var.aval.size for var in (*carry, *xs, *loop.split_results(graph.outputs)[1]))
    values = [var for node in graph.upstream(stacked, given) for var in node.outputs if var in varying]
    return any(var.aval.size > _WIDEST_STACKED_VALUE * own and var.shape[:1] != (loop.rows,) for var in values)


class AllSteps:
    """The values of a step at every step, computed on demand from the loop's operands and from what the loop gave."""

    def __init__(self, graph: Graph, loop: Loop, operands: Sequence[Any]) -> None:
        self._graph, self._loop = graph, loop
        # Without a loop to feed, values stay in the caller's layout and nothing is transposed.
        self._time_axis = 0 if loop.carries else max((*loop.x_axes, 0))
        constants, _, xs = loop.split_operands(list(zip(graph.inputs, operands, strict=True)))
        self._values: dict[Var, tuple[Any, int | None]] = {var: (array, None) for var, array in constants}
        self._values.update((var, (array, axis)) for (var, array), axis in zip(xs, loop.x_axes, strict=True))

    def provide(self, var: Var, stacked: jax.Array, time_axis: int) -> None:
        self._values.setdefault(var, (typed_like(stacked, var), time_axis))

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

    def _evaluate(self, node: Node) -> None:
        arrays, axes = self._operands(node)
        if all(axis is None for axis in axes):
            results, out_axes = node.apply(*arrays), [None] * len(node.outputs)
        else:
            out_axes = [self._axis_for(var) for var in node.outputs]
            results = _at_every_step(node, arrays, axes, out_axes)
        for var, result, axis in zip(node.outputs, results, out_axes, strict=True):
            self._values.setdefault(var, (result, axis))

    def _operands(self, node: Node) -> tuple[list[Any], list[int | None]]:
        axes = [None if self.get(var)[1] is None else self._axis_for(var) for var in node.inputs]
        return [self.once(v) if a is None else self.stacked(v, a) for v, a in zip(node.inputs, axes, strict=True)], axes

    def _axis_for(self, var: Var) -> int:
        return min(self._time_axis, len(var.shape))

    def sums(self, plan: SumPlan, totals: Mapping[Var, jax.Array]) -> list[Any]:
        """The loop's sums. Terms that are not among `totals` are totalled here."""
        terms = [typed_like(totals[term] if term in totals else self._total(term), term) for term in plan.terms]
        return plan.finish(*map(self.once, plan.fixed), *terms)

    def _total(self, term: Var) -> jax.Array:
        node, dtype = self._graph.producer.get(term), accumulator_dtype(term.dtype)
        if node is not None and term not in self._values:
            changing = [self.get(var)[1] is not None for var in node.inputs]
            if node.name == "dot_general" and all(changing):
                return self._total_product(node)
            if node.name == "scatter-add" and changing == [False, True, True]:
                return self._total_scatter(node)
            if any(changing) and term.aval.size > sum(
                var.aval.size for var in node.inputs if self.get(var)[1] is not None
            ):
                return self._total_step_by_step(node, term)
        array, axis = self.get(term)
        return jnp.asarray(array, dtype) * self._loop.steps if axis is None else array.sum(axis, dtype=dtype)

    def _total_product(self, node: Node) -> jax.Array:
        """One product that contracts time too."""
        arrays, times = self._operands(node)
        summed, batch = (
            [tuple(i + (i >= (time or 0)) for i in axes) for axes, time in zip(pair, times, strict=True)]
            for pair in node.params["dimension_numbers"]
        )
        pairs = sorted([tuple(times), *zip(*summed, strict=True)])
        return node.apply(*arrays, dimension_numbers=(tuple(zip(*pairs, strict=True)), tuple(batch)))[0]

    def _total_scatter(self, node: Node) -> jax.Array:
        """One scatter of every step's updates: an embedding's gradient."""
        target, indices, updates = node.inputs
        numbers = node.params["dimension_numbers"]
        numbers = numbers._replace(
            update_window_dims=tuple(i + 1 for i in numbers.update_window_dims),
            scatter_indices_batching_dims=tuple(i + 1 for i in numbers.scatter_indices_batching_dims),
        )
        dtype = accumulator_dtype(target.dtype)
        start = self.once(target).astype(dtype) * self._loop.steps
        added = self.stacked(updates, 0).astype(dtype)
        return jax.lax.scatter_add(start, self.stacked(indices, 0), added, numbers, mode=node.params["mode"])

    def _total_step_by_step(self, node: Node, term: Var) -> jax.Array:
        """For a term too large to stack."""
        changing = {i: self.stacked(v, 0) for i, v in enumerate(node.inputs) if self.get(v)[1] is not None}

        def add(total: jax.Array, current: dict[int, Any]) -> tuple[jax.Array, None]:
            results = node.apply(*(current[i] if i in current else self.once(v) for i, v in enumerate(node.inputs)))
            return total + results[node.outputs.index(term)].astype(total.dtype), None

        return jax.lax.scan(add, zeros(term.aval).astype(accumulator_dtype(term.dtype)), changing)[0]


def _at_every_step(node: Node, arrays: Sequence[Any], axes: Sequence[int | None], out_axes: Sequence[int]) -> list[Any]:
    """By `vmap`, unless that changes the result (`rbg` keys draw otherwise) or has no rule (a callback)."""
    keys = [var.dtype for var in node.inputs if jnp.issubdtype(var.dtype, jax.dtypes.prng_key)]
    if all(str(dtype) == "key<fry>" for dtype in keys):
        with contextlib.suppress(NotImplementedError):
            return jax.vmap(node.apply, axes, out_axes)(*arrays)
    changing = {i: jnp.moveaxis(arrays[i], axis, 0) for i, axis in enumerate(axes) if axis is not None}
    results = jax.lax.map(lambda now: node.apply(*(now.get(i, a) for i, a in enumerate(arrays))), changing)
    return [jnp.moveaxis(result, 0, axis) for result, axis in zip(results, out_axes, strict=True)]


def typed_like(array: Any, var: Var) -> jax.Array:
    return vary(array if array.dtype == var.dtype else array.astype(var.dtype), varying_axes(var.aval))
