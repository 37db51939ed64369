"""One of ONNX's operators as a JAX primitive, so that JAX code can mix it with its own. It can only be traced."""

from __future__ import annotations

import dataclasses
from typing import Any

import jax
import jax.core
import jax.extend.core


@dataclasses.dataclass(frozen=True, eq=False)
class OperatorCall:
    """`inputs` has `...` for each traced operand, and otherwise whatever `OnnxGraph.node` takes."""

    operator: str
    inputs: tuple[Any, ...]
    attributes: dict[str, Any]
    results: list[tuple[Any, Any]]


_primitive = jax.extend.core.Primitive("onnx_operator")
_primitive.multiple_results = True
_primitive.def_abstract_eval(lambda *_, call: [jax.core.ShapedArray(tuple(s), dtype) for s, dtype in call.results])


def operator(kind: str, inputs: list[Any], results: list[tuple[Any, Any]], /, **attributes: Any) -> list[jax.Array]:
    """`results` has the shape and the type of each output."""
    template = tuple(... if isinstance(each, jax.Array) else each for each in inputs)
    operands = [each for each in inputs if isinstance(each, jax.Array)]
    return _primitive.bind(*operands, call=OperatorCall(kind, template, attributes, results))


def reshaped(x: jax.Array, *shape: Any) -> jax.Array:
    """JAX's own `reshape` refuses a product of symbolic sizes that it cannot prove to be positive."""
    return x if x.shape == shape else operator("Reshape", [x, list(shape)], [(shape, x.dtype)], allowzero=1)[0]
