"""Which rule or rewrite lowers a node, and why none does."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from funcrnn.engine.graph.nodes import GraphNode
from funcrnn.engine.graph.operations import IDENTITIES
from funcrnn.engine.lower.reasons import check_algorithm
from funcrnn.engine.lower.rewrites import complex as complex_numbers
from funcrnn.engine.lower.rewrites import linalg, ordering, precision, random
from funcrnn.engine.lower.rules import control, elementwise, indexing, rearranging, reductions
from funcrnn.engine.lower.types import NARROW_FLOATS, is_key, parts_of
from funcrnn.engine.program.unfit import Unfit

RULES = {**elementwise.RULES, **rearranging.RULES, **reductions.RULES, **indexing.RULES}
REWRITES = {**ordering.REWRITES, **linalg.REWRITES, **precision.REWRITES, **random.REWRITES}
TAKE_PIECES = elementwise.TAKE_PIECES | rearranging.TAKE_PIECES
TAKE_EDITS = frozenset({*IDENTITIES, *indexing.WRITES, "select_n", "convert_element_type"})
"""These rules can hand on a table's edits without carrying them out."""
OPERATIONS = {*RULES, *REWRITES, *control.RULES, *complex_numbers.REWRITES, *random.ON_KEYS}
_MOVING = {*rearranging.RULES, "select_n", "dynamic_slice", "dynamic_update_slice", "scatter", "empty", "empty2"}
_LONGEST_INNER_LOOP = 128
_ADVICE = {
    **dict.fromkeys(("eigh", "eig", "svd", "schur"), "use `cholesky` or `solve` if one of them will do"),
    **dict.fromkeys(("qr", "geqrf", "geqp3"), "for a few columns, write Gram-Schmidt's steps, or use `cholesky`"),
    **dict.fromkeys(("pure_callback", "ffi_call"), "write that function in JAX"),
    **dict.fromkeys(("random_seed", "random_gamma"), "draw before the loop, and pass the draws in with the inputs"),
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


def rewrite_of_pairs(node: GraphNode) -> Callable[..., Any] | None:
    pairs = _pairs(node)
    return (random.ON_KEYS if is_key(pairs[0]) else complex_numbers.REWRITES).get(node.name) if pairs else None


def obstacle(node: GraphNode) -> Obstacle | None:
    """Why this node, or one inside it, cannot be lowered."""
    if node.name != "platform_index" and (found := _problem(node)):
        return Obstacle(node, *found)
    bodies = control.bodies_of(node) if node.name in control.RULES else ()
    return next(filter(None, (obstacle(inner) for body in bodies for inner in body.nodes)), None)


def _problem(node: GraphNode) -> tuple[str, str] | None:
    name, types = node.name, [var.dtype for var in (*node.inputs, *node.outputs)]
    if name not in OPERATIONS or node.effects:
        return "is not an operation of the fused loop", _ADVICE.get(name, _ANY_ADVICE)
    if unknown := [dtype for dtype in types if not parts_of(dtype)]:
        return f"works on {unknown[0].name}", "use JAX's default keys" if is_key(unknown[0]) else "use a wider type"
    if name == "funcrnn_loop" and node.params["loop"].steps > _LONGEST_INNER_LOOP:
        return "is a long inner loop", "it is a fused loop of its own, so little is lost"
    if name in control.RULES:
        return None
    if not rewrite_of_pairs(node) and (_pairs(node) or name not in {*RULES, *REWRITES}):
        return f"works on {(_pairs(node) or types)[0].name}", "write it with the real and imaginary parts"
    if name in ("bitcast_convert_type", "nextafter") and (
        any(dtype in NARROW_FLOATS for dtype in types) or len({dtype.itemsize for dtype in types}) > 1
    ):
        return "works on 16-bit floats, or changes the width", "use 32-bit types"
    try:
        if "precision" in node.params:
            check_algorithm(node)
    except Unfit as unfit:
        return str(unfit), "convert the operands yourself, and leave the product's settings out"
    return _too_large(node) or (_bad_indexing(node) if name in indexing.RULES else None)


def _too_large(node: GraphNode) -> tuple[str, str] | None:
    p, shape = node.params, (*node.inputs, *node.outputs)[0].shape
    if node.name == "sort" and shape[p["dimension"]] > ordering.LONGEST_SORT:
        return f"has over {ordering.LONGEST_SORT} elements", "use `lax.top_k` if the largest few will do"
    if node.name in linalg.REWRITES and shape[-1] > linalg.LARGEST_MATRIX:
        return f"has over {linalg.LARGEST_MATRIX} columns", "at that size LAPACK does the work, so little is lost"
    if node.name == "fft" and (len(p["fft_lengths"]) > 1 or p["fft_lengths"][0] > complex_numbers.LONGEST_FFT):
        return f"has several axes, or over {complex_numbers.LONGEST_FFT} points", "keep the state in one domain"
    return None


def _bad_indexing(node: GraphNode) -> tuple[str, str] | None:
    if not node.inputs[0].aval.size and node.outputs[0].aval.size:
        return "reads an empty array", "leave that read out"
    if "mode" in node.params and node.params["mode"].name not in indexing.MODES:
        return f"is in mode {node.params['mode'].name}", 'use mode="clip" or "fill"'
    return None
