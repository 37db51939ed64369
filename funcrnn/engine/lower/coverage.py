"""Which rule or rewrite lowers a node, and why none does."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import jax

from funcrnn.decompositions import table
from funcrnn.engine.graph.internals import defining_function
from funcrnn.engine.graph.nodes import GraphNode, dot_sizes
from funcrnn.engine.graph.operations import CALLBACKS, FACTORISATIONS, IDENTITIES
from funcrnn.engine.lower.reasons import check_algorithm
from funcrnn.engine.lower.rewrites import complex as complex_numbers
from funcrnn.engine.lower.rewrites import linalg, ordering, precision, random
from funcrnn.engine.lower.rules import callbacks, control, elementwise, indexing, rearranging, reductions, routines
from funcrnn.engine.lower.types import NARROW_FLOATS, is_key, parts_of
from funcrnn.engine.program.unfit import Unfit


def _decomposed(node: GraphNode, *arrays: Any) -> Any:
    return table.decomposed(node.name, node.params, *arrays)


def _as_defined(node: GraphNode, *arrays: Any) -> Any:
    if (function := defining_function(node.primitive)) is None:
        raise Unfit(f"this version of JAX does not write `{node.name}` in JAX")
    return function(*arrays, **node.params)


RULES = {**elementwise.RULES, **rearranging.RULES, **reductions.RULES, **indexing.RULES}
"""These take one tensor for each operand, and are applied to each part of a complex number or a key."""
WHOLE_RULES = {**control.RULES, **routines.RULES, **callbacks.RULES}
"""These take all the parts of each operand at once."""
REWRITES = {
    **{name: _decomposed for name in table.DECOMPOSITIONS if name not in RULES},
    **dict.fromkeys(("igamma", "igammac", "igamma_grad_a", "regularized_incomplete_beta"), _as_defined),
    **ordering.REWRITES,
    **linalg.REWRITES,
    **precision.REWRITES,
    **random.REWRITES,
}
"""These are written in JAX."""
_ON_COMPLEX = {**complex_numbers.REWRITES, **linalg.REWRITES}
OPERATIONS = {*RULES, *REWRITES, *control.RULES, *_ON_COMPLEX, *random.ON_KEYS}

TAKE_PIECES = elementwise.TAKE_PIECES | rearranging.TAKE_PIECES
TAKE_EDITS = frozenset({*IDENTITIES, *indexing.WRITES, "select_n", "convert_element_type"})
"""These rules can hand on a table's edits without carrying them out."""
_MOVING = {*rearranging.RULES, "select_n", "dynamic_slice", "dynamic_update_slice", "scatter", "empty", "empty2"}

# An inner loop with large products gains from having those moved out of it and shared among threads, which only a
# loop of its own gets. One of this size takes over 50 microseconds, and calling it from XLA's loop about 5.
_LONG_INNER_LOOP, _LARGE_PRODUCT = 128, 16_384
_ADVICE = {
    "ffi_call": "write that function in JAX",
    "scatter[update_jaxpr]": "write `a.at[i].set(f(a[i]))`",
    "reduce": "use `sum`, `prod`, `max`, `min`, `any` or `all`",
}
_ANY_ADVICE = "apply it to the inputs or the outputs rather than the state, or write it with simpler operations"


class Obstacle(NamedTuple):
    """`problem` completes a sentence that starts with the node's name."""

    node: GraphNode
    problem: str
    advice: str


def _pairs(node: GraphNode) -> list[Any]:
    """The complex and key types that the node treats as a whole, rather than a part at a time."""
    if node.name in _MOVING or node.name in complex_numbers.LINEAR:
        return []
    return [var.dtype for var in (*node.inputs, *node.outputs) if len(parts_of(var.dtype)) == 2]


def rewrite_for_types(node: GraphNode) -> Callable[..., Any] | None:
    """The rewrite, if any, for a node on types that a program does not hold as they are."""
    if pairs := _pairs(node):
        return (random.ON_KEYS if is_key(pairs[0]) else _ON_COMPLEX).get(node.name)
    if node.name == "bitcast_convert_type":
        types = node.inputs[0].dtype, node.outputs[0].dtype
        if types[0].itemsize != types[1].itemsize or any(dtype in NARROW_FLOATS for dtype in types):
            return precision.bitcast
    return None


def obstacle(node: GraphNode) -> Obstacle | None:
    """Why this node, or one inside it, cannot be lowered."""
    if node.name == "platform_index":
        return None
    for check in (_unknown_operation, _unknown_type, _unknown_case):
        if found := check(node):
            return Obstacle(node, *found)
    bodies = control.bodies_of(node) if node.name in control.RULES else ()
    return next(filter(None, (obstacle(inner) for body in bodies for inner in body.nodes)), None)


def needing_a_routine(node: GraphNode) -> GraphNode | None:
    """This node, or one inside it, if it is lowered to a call of funcrnn's native library."""
    if node.name in CALLBACKS or ordering.is_long_sort(node):
        return node
    if node.name in FACTORISATIONS and not linalg.is_decomposed(node):
        return node
    bodies = control.bodies_of(node) if node.name in control.RULES else ()
    return next(filter(None, (needing_a_routine(inner) for body in bodies for inner in body.nodes)), None)


def _unknown_operation(node: GraphNode) -> tuple[str, str] | None:
    """The effects of a loop or a branch are those of the nodes inside it."""
    if node.name not in WHOLE_RULES and (node.name not in OPERATIONS or node.effects):
        return "has no native form", _ADVICE.get(node.name, _ANY_ADVICE)
    return None


def _unknown_type(node: GraphNode) -> tuple[str, str] | None:
    types = [var.dtype for var in (*node.inputs, *node.outputs)]
    if unknown := next((dtype for dtype in types if not parts_of(dtype)), None):
        return f"works on {unknown.name}", "use JAX's default keys" if is_key(unknown) else "use a wider type"
    if node.name in WHOLE_RULES or rewrite_for_types(node):
        return None
    if _pairs(node) or not (node.name in RULES or node.name in REWRITES):
        return f"works on {(_pairs(node) or types)[0].name}", "write it with the real and imaginary parts"
    if node.name == "nextafter" and types[0] in NARROW_FLOATS:
        return "works on 16-bit floats", "use 32-bit types"
    return None


def _unknown_case(node: GraphNode) -> tuple[str, str] | None:
    if node.name == "funcrnn_loop" and _is_better_alone(node.params["loop"]):
        return "is a long inner loop with large products", "it is a native loop of its own, so little is lost"
    if node.name in FACTORISATIONS and not all(var.aval.size for var in node.inputs):
        return "is given an empty array", "leave that call out"
    if isinstance(node.params.get("accuracy"), jax.lax.Tolerance):
        return "is given a tolerance", "leave it out: generated code is within a few units in the last place"
    if node.params.get("num_streams", 1) != 1:
        return "draws several streams at once", "draw each with a key of its own"
    if node.name in indexing.RULES:
        return _bad_indexing(node)
    try:
        if "precision" in node.params:
            check_algorithm(node)
    except Unfit as unfit:
        return str(unfit), "convert the operands yourself, and leave the product's settings out"
    return None


def _is_better_alone(loop: Any) -> bool:
    products = [node for node in loop.opened().body.nodes if node.name == "dot_general"]
    work = sum(node.outputs[0].aval.size * dot_sizes(node, 0)[2] for node in products)
    return loop.steps > _LONG_INNER_LOOP and work >= _LARGE_PRODUCT


def _bad_indexing(node: GraphNode) -> tuple[str, str] | None:
    if not node.inputs[0].aval.size and node.outputs[0].aval.size:
        return "reads an empty array", "leave that read out"
    if "mode" in node.params and node.params["mode"].name not in indexing.MODES:
        return f"is in mode {node.params['mode'].name}", 'use mode="clip" or "fill"'
    return None
