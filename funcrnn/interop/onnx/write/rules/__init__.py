"""How each of JAX's primitives is written, by name.

A rule takes the graph, the output's type, the operands and the primitive's parameters, and returns names.
A decomposition is a JAX function of the operands and the parameters that uses simpler primitives. Those that generated
code uses too come from `decompositions/table.py`.
"""

from collections.abc import Callable
from typing import Any

from funcrnn.decompositions import table
from funcrnn.interop.onnx.write.rules import (
    bits,
    control,
    elementwise,
    functions,
    indexing,
    linalg,
    products,
    rearranging,
    reductions,
)

CONTROL = control.CONTROL
RULES: dict[str, Callable[..., Any]] = elementwise.RULES | rearranging.RULES | reductions.RULES | indexing.RULES
DECOMPOSITIONS: dict[str, Callable[..., Any]] = {
    name: function
    for name, function in table.DECOMPOSITIONS.items()
    if name not in RULES and name not in table.names_in(table.Family.FACTORISATION)  # `linalg` has those that fit
}
for _family in (bits, functions, rearranging, reductions, indexing, products, linalg):
    DECOMPOSITIONS |= _family.DECOMPOSITIONS
