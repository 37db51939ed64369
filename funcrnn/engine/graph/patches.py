"""Keeps the gradient of a small read from a large array small.

JAX writes the gradient of `table[i]` as a whole array of zeros with one row set, and then adds that to another. In a
loop this costs the whole table at every step. Here such a value stays a list of *patches*, each a place and what is
added there, through additions, branches and inner loops:

    d_line + update(zeros, a, i) + update(zeros, b, j)    becomes    d_line.at[i].add(a).at[j].add(b)
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.lax import scan  # by name, since a user may put `fr.scan` in its place

from funcrnn.engine.graph.avals import typed_like, zeros
from funcrnn.engine.graph.jaxprs import graph_of, opened, scan_counts, trace, with_inner_nodes
from funcrnn.engine.graph.loop import Loop, merge, pick, split
from funcrnn.engine.graph.nodes import GraphNode, StepGraph, Var
from funcrnn.engine.graph.operations import PLAIN_CALLS, REMAT_CALLS
from funcrnn.engine.graph.sums import is_blank

# An array of up to four vectors is added whole sooner than a place in it is found.
_SMALLEST_ARRAY = 65
# A slice at a fixed place is a patch only if it is this many times smaller. A stencil's shifts must stay as they are.
_TIMES_SMALLER = 64
_ADDITIONS = ("add", "add_any")


@functools.partial(
    jax.tree_util.register_dataclass, data_fields=["indices", "updates"], meta_fields=["numbers", "mode"]
)
@dataclasses.dataclass(frozen=True)
class Patch:
    """The operands of a `lax.scatter_add`."""

    indices: Any
    updates: Any
    numbers: lax.ScatterDimensionNumbers
    mode: Any

    def added_to(self, array: jax.Array) -> jax.Array:
        return lax.scatter_add(array, self.indices, self.updates.astype(array.dtype), self.numbers, mode=self.mode)

    def of_stacked(self) -> Patch:
        """For arrays that have gained a first axis: the one patch that adds them all, in order."""
        numbers = self.numbers._replace(
            update_window_dims=tuple(i + 1 for i in self.numbers.update_window_dims),
            scatter_indices_batching_dims=tuple(i + 1 for i in self.numbers.scatter_indices_batching_dims),
        )
        return dataclasses.replace(self, numbers=numbers)


@functools.partial(jax.tree_util.register_dataclass, data_fields=["base", "patches"], meta_fields=["aval"])
@dataclasses.dataclass(frozen=True)
class Patched:
    """An array, or zeros if `base` is None, plus the patches."""

    aval: Any
    base: Any
    patches: tuple[Patch, ...]

    def whole(self) -> jax.Array:
        start = zeros(self.aval) if self.base is None else self.base
        return functools.reduce(lambda array, patch: patch.added_to(array), self.patches, start)

    def as_terms(self) -> jax.Array:
        """The same, as a sum in which patches meet only zeros, so that each can be totalled for all steps at once."""
        alike: dict[Any, list[Patch]] = {}
        for patch in self.patches:
            kind = patch.numbers, patch.mode, jax.typeof(patch.indices), jax.typeof(patch.updates)
            alike.setdefault(kind, []).append(patch)
        # Patches of one kind are added step by step, as `lax.scan` adds them, so what cancels at a step still does.
        joined = [jax.tree.map(lambda *parts: jnp.stack(parts), *group).of_stacked() for group in alike.values()]
        terms = [patch.added_to(zeros(self.aval)) for patch in joined] + [self.base] * (self.base is not None)
        return functools.reduce(lax.add, terms) if terms else zeros(self.aval)


def with_small_gradients(loop: Loop) -> Loop:
    """The same backward loop, in which a step touches only those parts of a large gradient that change."""
    if not _makes_patches(loop.body.nodes):
        return loop
    body = opened(loop.body, PLAIN_CALLS | REMAT_CALLS)  # A checkpoint has done its work by now.

    def step(*operands: Any) -> list[Any]:
        carry, ys, sums = loop.split_results(evaluate(body, *operands))
        return [*map(whole, (*carry, *ys)), *(a.as_terms() if isinstance(a, Patched) else a for a in sums)]

    return dataclasses.replace(loop, body=trace(step, [var.aval for var in loop.body.inputs]))


def evaluate(graph: StepGraph, *operands: Any) -> list[Any]:
    """The graph's outputs, each an array or `Patched`."""

    def apply(node: GraphNode, *values: Any) -> Sequence[Any]:
        rule = _RULES.get(node.name) if any(map(is_large, node.outputs)) else None
        return (rule and rule(graph, node, *values)) or node.apply(*map(whole, values))

    return graph(*operands, apply=apply)


def whole(value: Any) -> Any:
    return value.whole() if isinstance(value, Patched) else value


def plus(total: jax.Array, term: Any) -> jax.Array:
    """In the type of `total`."""
    if not isinstance(term, Patched):
        return total + term.astype(total.dtype)
    return dataclasses.replace(term, base=total if term.base is None else plus(total, term.base)).whole()


def only_if(condition: Any, value: Any) -> Any:
    """The value, or zeros if the scalar `condition` is false."""
    if not isinstance(value, Patched):
        return jnp.where(condition, value, 0)
    base = None if value.base is None else only_if(condition, value.base)
    kept = (dataclasses.replace(patch, updates=only_if(condition, patch.updates)) for patch in value.patches)
    return Patched(value.aval, base, tuple(kept))


def summed_over_first_axis(value: Any) -> jax.Array:
    """Of a value that `jax.vmap` has returned."""
    if not isinstance(value, Patched):
        return value.sum(0)
    base = None if value.base is None else value.base.sum(0)
    return Patched(value.aval, base, tuple(patch.of_stacked() for patch in value.patches)).as_terms()


def is_large(var: Var) -> bool:
    return var.is_inexact and var.aval.size >= _SMALLEST_ARRAY


def is_uniform(graph: StepGraph, var: Var) -> bool:
    """Whether it is one number, or one that has been broadcast."""
    maker = graph.producer.get(var)
    return not var.shape or (maker is not None and maker.name == "broadcast_in_dim" and not maker.inputs[0].shape)


def _makes_patches(nodes: Sequence[GraphNode]) -> bool:
    makers = (node for node in with_inner_nodes(nodes) if node.name in ("dynamic_update_slice", "scatter-add", "pad"))
    return any(is_large(node.outputs[0]) and (node.name != "pad" or _is_speck(node)) for node in makers)


def _is_speck(pad: GraphNode) -> bool:
    is_plain = all(min(low, high) >= 0 and not between for low, high, between in pad.params["padding_config"])
    return is_plain and _TIMES_SMALLER * pad.inputs[0].aval.size <= pad.outputs[0].aval.size


def _patched(graph: StepGraph, var: Var, value: Any) -> Patched:
    if isinstance(value, Patched):
        return value
    return Patched(var.aval, None if is_blank(graph, var) else value, ())


def _window(result: Var, update: Any, starts: Sequence[Any]) -> list[Patched] | None:
    """Zeros, but for `update`. Axes that it fills get no index, so they are still seen to hold rows."""
    axes = tuple(i for i, size in enumerate(result.shape) if update.shape[i] < size)
    if not axes:
        return None
    numbers = lax.ScatterDimensionNumbers(tuple(range(update.ndim)), (), axes)
    patch = Patch(jnp.stack([starts[i] for i in axes]), update, numbers, lax.GatherScatterMode.CLIP)
    return [Patched(result.aval, None, (patch,))]


def _update_slice(graph: StepGraph, node: GraphNode, _: Any, update: Any, *starts: Any) -> list[Patched] | None:
    return _window(node.outputs[0], whole(update), starts) if is_blank(graph, node.inputs[0]) else None


def _pad(graph: StepGraph, node: GraphNode, update: Any, _: Any) -> list[Patched] | None:
    if not _is_speck(node) or not is_blank(graph, node.inputs[1]):
        return None
    return _window(node.outputs[0], whole(update), [np.int32(low) for low, _, _ in node.params["padding_config"]])


def _scatter_add(graph: StepGraph, node: GraphNode, target: Any, indices: Any, updates: Any) -> list[Patched]:
    patch = Patch(indices, whole(updates), node.params["dimension_numbers"], node.params["mode"])
    target = _patched(graph, node.inputs[0], target)
    return [Patched(node.outputs[0].aval, target.base, (*target.patches, patch))]


def _add(graph: StepGraph, node: GraphNode, *values: Any) -> list[Patched] | None:
    if not any(isinstance(value, Patched) for value in values) or len({var.shape for var in node.inputs}) > 1:
        return None
    left, right = map(functools.partial(_patched, graph), node.inputs, values)
    bases = [side.base for side in (left, right) if side.base is not None]
    base = node.apply(*bases)[0] if len(bases) == 2 else next(iter(bases), None)
    return [Patched(node.outputs[0].aval, base, left.patches + right.patches)]


def _select(graph: StepGraph, node: GraphNode, which: Any, *values: Any) -> list[Patched] | None:
    """A choice between arrays of patches, which is the same for every element."""
    cases = list(map(functools.partial(_patched, graph), node.inputs[1:], values))
    if not is_uniform(graph, node.inputs[0]) or any(case.base is not None for case in cases):
        return None
    chosen = jnp.ravel(which)[0].astype(np.int32)
    patches = (patch for i, case in enumerate(cases) for patch in only_if(chosen == i, case).patches)
    return [Patched(node.outputs[0].aval, None, tuple(patches))]


def _cond(_: StepGraph, node: GraphNode, which: Any, *values: Any) -> list[Any] | None:
    """A result that is only patches in every branch leaves as patches. Those of the other branches add zeros."""
    if node.params.get("branches_platforms") or not _makes_patches([node]):
        return None
    operands = list(map(whole, values))

    def results_of(branch: StepGraph) -> list[Patched]:
        return list(map(functools.partial(_patched, branch), branch.outputs, evaluate(branch, *operands)))

    branches = list(map(graph_of, node.params["branches"]))
    outlines = [_outline(functools.partial(results_of, branch)) for branch in branches]
    sparse = [is_large(var) and all(own[i].base is None for own in outlines) for i, var in enumerate(node.outputs)]

    def run(number: int) -> tuple[list[Any], list[list[Patched]]]:
        results = results_of(branches[number])
        patched = [jax.tree.map(zeros, pick(outline, sparse)) for outline in outlines]
        patched[number] = pick(results, sparse)
        return [None if on else whole(result) for result, on in zip(results, sparse, strict=True)], patched

    dense, patched = lax.switch(which, [functools.partial(run, i) for i in range(len(branches))])
    joined = (Patched(own[0].aval, None, sum((a.patches for a in own), ())) for own in zip(*patched, strict=True))
    return merge(sparse, joined, dense)


def _outline(function: Callable[[], Any]) -> Any:
    """The function's result, with types in place of arrays."""
    found = []
    jax.eval_shape(lambda: found.append(jax.tree.map(jax.typeof, function())))
    return found[0]


def _scan(graph: StepGraph, node: GraphNode, *values: Any) -> list[Any] | None:
    """An inner loop gives out the patches that it would only have added to a part of its carry."""
    if not _makes_patches([node]):
        return None
    body, (fixed, carries) = graph_of(node.params["jaxpr"]), scan_counts(node)
    constants, first, xs = split(values, fixed, carries)
    constants, xs = list(map(whole, constants)), list(map(whole, xs))
    own = body.inputs[fixed : fixed + carries]
    empty = [Patched(var.aval, None, ()) for var in own]

    def gives_only_patches(i: int) -> bool:
        def results() -> Any:
            operands = [empty[i] if var is own[i] else zeros(var.aval) for var in body.inputs]
            return _patched(body, body.outputs[i], evaluate(body, *operands)[i])

        return is_large(own[i]) and _only_added_to(body, own[i], body.outputs[i]) and _outline(results).base is None

    sparse = list(map(gives_only_patches, range(carries)))

    def step(carry: list[Any], now: list[Any]) -> tuple[list[Any], Any]:
        results, ys = split(evaluate(body, *constants, *merge(sparse, pick(empty, sparse), carry), *now), carries)
        carry = [
            None if on else typed_like(jnp.asarray(whole(a)), v.aval)
            for a, v, on in zip(results, own, sparse, strict=True)
        ]
        return carry, (list(map(whole, ys)), [result.patches for result in pick(results, sparse)])

    start = [None if on else whole(value) for value, on in zip(first, sparse, strict=True)]
    last, (ys, stacked) = scan(step, start, xs, node.params["length"], node.params["reverse"])
    before = map(functools.partial(_patched, graph), pick(node.inputs[fixed:][:carries], sparse), pick(first, sparse))
    after = (
        dataclasses.replace(old, patches=(*old.patches, *(patch.of_stacked() for patch in patches)))
        for old, patches in zip(before, stacked, strict=True)
    )
    return [*merge(sparse, after, last), *ys]


def _only_added_to(body: StepGraph, var: Var, result: Var) -> bool:
    """Whether `result` is `var` plus other things, and nothing else sees `var` or a partial sum."""
    while var is not result:
        readers = body.readers.get(var, [])
        if var in body.outputs or len(readers) != 1:
            return False
        (reader,) = readers
        if reader.name not in _ADDITIONS and (reader.name != "scatter-add" or reader.inputs[0] is not var):
            return False
        var = reader.outputs[0]
    return var in body.producer and var not in body.readers and body.outputs.count(var) == 1


_RULES: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(_ADDITIONS, _add),
    "dynamic_update_slice": _update_slice,
    "pad": _pad,
    "scatter-add": _scatter_add,
    "select_n": _select,
    "cond": _cond,
    "scan": _scan,
}
