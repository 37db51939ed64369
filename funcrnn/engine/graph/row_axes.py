"""Follows the batch axis through a traced step, to find where one row may reach another."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

import numpy as np

from funcrnn.engine.graph.jaxprs import graph_of, opened, scan_counts, with_rules_in_sight
from funcrnn.engine.graph.loop import split
from funcrnn.engine.graph.nodes import GraphNode, StepGraph, Var, dot_axes
from funcrnn.engine.graph.operations import ALL_CALLS, ELEMENTWISE, FACTORISATIONS

# These keep every axis in its place. Those that cut or join the rows give themselves away by the size of the result.
_IN_PLACE = ELEMENTWISE.union(
    ("acos", "acosh", "asin", "asinh", "atan", "atan2", "atanh", "sinh", "cosh", "cbrt", "erf_inv", "lgamma"),
    ("digamma", "rem", "round", "reduce_precision", "real", "imag", "complex", "conj", "lt_to", "le_to"),
    ("shift_left", "shift_right_logical", "shift_right_arithmetic", "sharding_constraint"),
    ("slice", "split", "concatenate", "tile", "dynamic_slice", "dynamic_update_slice"),
)
_ALONG_AXES = frozenset({"rev", "sort", "top_k", "cumsum", "cumprod", "cummax", "cummin", "cumlogsumexp"})
_REMOVE_AXES = frozenset({"squeeze", "unstack", "argmax", "argmin"}).union(
    f"reduce_{name}" for name in ("sum", "prod", "max", "min", "and", "or")
)


class RowAxes:
    """Where the rows are in the values that are computed from `given`, which holds the axis of some inputs.

    Attributes:
        of: each value's axis of rows. With a single row it is None: the whole value belongs to that row.
        mixing: the nodes that combine rows, or that are not known here and so may.
        bodies: for a branching node or an inner loop that keeps the rows apart, its graphs with their own rows.
    """

    def __init__(self, graph: StepGraph, given: Mapping[Var, int | None], rows: int) -> None:
        self.of: dict[Var, int | None] = dict.fromkeys(graph.downstream(given)) if rows == 1 else dict(given)
        self.mixing: set[GraphNode] = set()
        self.bodies: dict[GraphNode, list[tuple[StepGraph, RowAxes]]] = {}
        for node in graph.nodes:
            if any(var in self.of for var in node.inputs) and (rows != 1 or node.name in ("cond", "scan")):
                self._follow(node, rows)

    def meeting(self, nodes: Sequence[GraphNode], results: Sequence[Var]) -> list[Var]:
        """The values through which a row may reach another, in these nodes or by coming out along another axis."""
        mixed = (var for node in self.mixing.intersection(nodes) for var in node.inputs if var in self.of)
        return [*mixed, *(var for var in results if self.of.get(var))]

    def _follow(self, node: GraphNode, rows: int) -> None:
        body = opened(StepGraph(node.inputs, (node,), node.outputs)) if node.name in ALL_CALLS else None
        if body and all(inner.name not in ALL_CALLS for inner in body.nodes):
            self._follow_call(node, body, node.inputs, rows)
            return
        if node.name == "custom_linear_solve":
            _, _, for_solve, _, right_side = split(node.inputs, *node.params["const_lengths"])
            self._follow_call(node, opened(graph_of(node.params["jaxprs"].solve)), [*for_solve, *right_side], rows)
            return
        if node.name == "scan":
            self._follow_loop(node, rows)
            return
        if node.name == "cond":
            self._follow_branches(node, rows)
            return
        axes = [self.of.get(var) for var in node.inputs]
        axis, *others = {axis_after(node, operand, axis, rows) for operand, axis in enumerate(axes) if axis is not None}
        if axis is None or others:
            self.mixing.add(node)
        else:
            self.of.update(dict.fromkeys(node.outputs, axis))

    def _follow_call(self, node: GraphNode, body: StepGraph, operands: Sequence[Var], rows: int) -> None:
        given = {own: self.of[var] for own, var in zip(body.inputs, operands, strict=True) if var in self.of}
        inner = RowAxes(body, given, rows)
        pairs = zip(node.outputs, body.outputs, strict=True)
        self.of.update((var, inner.of[result]) for var, result in pairs if result in inner.of)
        self.mixing.update([node] if inner.mixing else ())

    def _follow_branches(self, node: GraphNode, rows: int) -> None:
        bodies = []
        for jaxpr in node.params["branches"]:
            branch = with_rules_in_sight(graph_of(jaxpr))
            pairs = zip(branch.inputs, node.inputs[1:], strict=True)
            bodies.append((branch, RowAxes(branch, {own: self.of[var] for own, var in pairs if var in self.of}, rows)))
        found = [
            {inner.of[branch.outputs[i]] for branch, inner in bodies if branch.outputs[i] in inner.of}
            for i in range(len(node.outputs))
        ]
        if any(inner.mixing for _, inner in bodies) or any(len(axes) > 1 for axes in found):
            self.mixing.add(node)
        else:
            self.of.update((var, axes.pop()) for var, axes in zip(node.outputs, found, strict=True) if axes)
            self.bodies[node] = bodies

    def _follow_loop(self, node: GraphNode, rows: int) -> None:
        body, (constants, carries) = with_rules_in_sight(graph_of(node.params["jaxpr"])), scan_counts(node)
        given: dict[Var, int | None] = {}
        for own, var in zip(body.inputs, node.inputs, strict=True):
            if var in self.of:
                axis = self.of[var]
                given[own] = None if axis is None else axis - (len(var.shape) > len(own.shape))
        carry, (following, ys) = body.inputs[constants : constants + carries], split(body.outputs, carries)
        while -1 not in given.values() and not (inner := RowAxes(body, given, rows)).mixing:  # -1: it loops over rows
            carried = {var: inner.of[new] for var, new in zip(carry, following, strict=True) if new in inner.of}
            if any(given.get(var, axis) != axis for var, axis in carried.items()):
                break
            if carried.keys() <= given.keys():
                last, stacked = split(node.outputs, carries)
                self.of.update((var, given[own]) for var, own in zip(last, carry, strict=True) if own in given)
                axes = ((var, inner.of[y]) for var, y in zip(stacked, ys, strict=True) if y in inner.of)
                self.of.update((var, None if axis is None else axis + 1) for var, axis in axes)
                self.bodies[node] = [(body, inner)]
                return
            given |= carried
        self.mixing.add(node)


def axis_after(node: GraphNode, operand: int, axis: int, rows: int) -> int | None:
    """The axis of the results that holds the rows on this axis of an operand, if the node keeps them all, and apart."""
    moved = _moved(node, operand, axis)
    return moved if moved is not None and all(var.shape[moved : moved + 1] == (rows,) for var in node.outputs) else None


def _moved(node: GraphNode, operand: int, axis: int) -> int | None:
    params, before, after = node.params, node.inputs[operand].shape, node.outputs[0].shape if node.outputs else ()
    match node.name:
        case name if name in _IN_PLACE:
            return axis if len(before) == len(after) else None
        case name if name in _ALONG_AXES:
            return None if axis in _named_axes(node) else axis
        case name if name in _REMOVE_AXES:
            return _index(_without(len(before), _named_axes(node)), axis)
        case name if name in FACTORISATIONS:  # All but the last two axes of the first operand are a batch.
            return axis if axis < len(node.inputs[0].shape) - 2 or _is_among_right_sides(node, operand, axis) else None
        case "fft":
            return axis if axis < len(before) - len(params["fft_lengths"]) else None
        case "pad":
            return None if any(params["padding_config"][axis]) else axis
        case "stack":
            return axis + (axis >= params["axis"])
        case "broadcast_in_dim":
            return params["broadcast_dimensions"][axis]
        case "transpose":
            return _index(params["permutation"], axis)
        case "reshape":
            places = [(math.prod(after[:i]), size) for i, size in enumerate(after)]
            return _index(places, (math.prod(before[:axis]), before[axis]))
        case "conv_general_dilated":
            numbers, groups = params["dimension_numbers"], params["batch_group_count"]
            return numbers.out_spec[0] if (operand, axis, groups) == (0, numbers.lhs_spec[0], 1) else None
        case "dot_general":
            free = [(side, i) for side in (0, 1) for i in dot_axes(node, side).free]
            return _index([*((operand, i) for i in dot_axes(node, operand).batch), *free], (operand, axis))
        case "gather":
            return _through_gather(node, operand, axis)
        case name if name.startswith("scatter"):
            return _through_scatter(node, operand, axis)
    return None


def _is_among_right_sides(node: GraphNode, operand: int, axis: int) -> bool:
    """Whether a triangular solve has its right-hand sides along this axis. Each is solved by itself."""
    if node.name != "triangular_solve" or operand != 1:
        return False
    return axis == len(node.inputs[1].shape) - (1 if node.params["left_side"] else 2)


def _named_axes(node: GraphNode) -> list[int]:
    named = next((node.params[name] for name in ("axes", "dimensions", "axis", "dimension") if name in node.params), -1)
    return [int(axis) % len(node.inputs[0].shape) for axis in np.ravel(named)]


def _through_gather(node: GraphNode, operand: int, axis: int) -> int | None:
    numbers = node.params["dimension_numbers"]
    of_indices = dict(enumerate(_without(len(node.outputs[0].shape), numbers.offset_dims)))
    if operand == 1:
        return of_indices.get(axis)
    window = _without(len(node.inputs[0].shape), (*numbers.collapsed_slice_dims, *numbers.operand_batching_dims))
    batches = zip(numbers.operand_batching_dims, map(of_indices.get, numbers.start_indices_batching_dims), strict=True)
    return dict([*zip(window, numbers.offset_dims, strict=True), *batches]).get(axis)


def _through_scatter(node: GraphNode, operand: int, axis: int) -> int | None:
    numbers = node.params["dimension_numbers"]
    of_indices = dict(zip(numbers.scatter_indices_batching_dims, numbers.operand_batching_dims, strict=True))
    if operand < 2:
        return of_indices.get(axis) if operand else axis
    window = _without(len(node.inputs[0].shape), (*numbers.inserted_window_dims, *numbers.operand_batching_dims))
    scattered = _without(len(node.inputs[2].shape), numbers.update_window_dims)
    batches = ((dimension, of_indices.get(i)) for i, dimension in enumerate(scattered))
    moved = dict([*zip(numbers.update_window_dims, window, strict=True), *batches]).get(axis)
    return None if moved in numbers.scatter_dims_to_operand_dims else moved


def _without(rank: int, removed: Sequence[int]) -> list[int]:
    return [axis for axis in range(rank) if axis not in removed]


def _index(items: Sequence[object], item: object) -> int | None:
    return list(items).index(item) if item in items else None
