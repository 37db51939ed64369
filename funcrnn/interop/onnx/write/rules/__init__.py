"""How each of JAX's primitives is written, by name.

A rule takes the graph, the output's type, the operands and the primitive's parameters, and returns names.
A decomposition is a JAX function of the operands and the parameters that uses simpler primitives.
"""

from collections.abc import Callable
from typing import Any

from funcrnn.interop.onnx.write.rules import (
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
    for family in (functions, rearranging, reductions, indexing, products, linalg)
    for name, function in family.DECOMPOSITIONS.items()
}
