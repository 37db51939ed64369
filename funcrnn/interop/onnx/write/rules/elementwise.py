"""Operations on each element by itself."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np

from funcrnn.interop.errors import Refusal
from funcrnn.interop.onnx.write.graph import OnnxGraph, OnnxValue
from funcrnn.interop.onnx.write.inlining import InliningGraph
from funcrnn.interop.onnx.write.primitive import OperatorCall
from funcrnn.interop.onnx.write.rules.bits import clears_low_bits, without_low_bits
from funcrnn.interop.onnx.write.rules.integers import quotient, remainder, saturated

_SAME_NAME = "abs neg exp log tanh sqrt sin cos tan asin acos atan sinh cosh asinh acosh atanh erf floor ceil"
_OPERATORS = {name: name.capitalize() for name in f"{_SAME_NAME} add sub mul max min".split()} | {
    "add_any": "Add",
    "sign": "Sign",
    "eq": "Equal",
    "lt": "Less",
    "le": "LessOrEqual",
    "gt": "Greater",
    "ge": "GreaterOrEqual",
}
_IDENTITIES = ("copy", "copy_p", "stop_gradient", "name", "pvary", "reshard", "sharding_constraint", "device_put")


def _operands(out: Any, *operands: OnnxValue) -> list[str]:
    """ONNX broadcasts by itself, so long as one operand has the whole shape."""
    whole = [k for k, x in enumerate(operands) if x.shape == out.shape]
    kept = next((k for k in whole if not operands[k].unexpanded), whole[0] if whole else None)
    return [x.name if k == kept else x.unexpanded or x.name for k, x in enumerate(operands)]


def _rounded(graph: OnnxGraph, x: str, dtype: Any) -> str:
    narrow = getattr(graph.onnx.TensorProto, jnp.dtype(dtype).name.upper())
    return graph.cast(graph.node("Cast", x, to=narrow), np.float32)


def _plain(kind: str, graph: OnnxGraph, out: Any, *operands: OnnxValue) -> str:
    names = zip(_operands(out, *operands), operands, strict=True)
    y = graph.node(kind, *(graph.widened(name, x.dtype) for name, x in names))
    if out.dtype == jnp.float16:
        return _rounded(graph, y, out.dtype)  # which overflows where JAX does
    return graph.narrowed(y, out.dtype) if out.dtype == operands[0].dtype else y


def _divide(graph: InliningGraph, out: Any, a: OnnxValue, b: OnnxValue) -> str | OnnxValue:
    if jnp.issubdtype(out.dtype, jnp.integer):
        return graph.inline(quotient, a, b)
    # onnxruntime joins a `Div` of 1 to the product after it, and may then run it before its operand.
    if a.known and (a.unexpanded or not a.shape) and b.shape == out.shape and np.all(a.known() == 1):
        return _plain("Reciprocal", graph, out, b)
    return _plain("Div", graph, out, a, b)


def _remainder(graph: InliningGraph, out: Any, a: OnnxValue, b: OnnxValue) -> str | OnnxValue:
    return graph.inline(remainder, a, b) if jnp.issubdtype(out.dtype, jnp.integer) else graph.node("Mod", a, b, fmod=1)


def _power(graph: OnnxGraph, out: Any, x: OnnxValue, y: OnnxValue) -> str:
    """As in JAX, an integer exponent becomes a float first."""
    exponent = y if y.dtype == x.dtype else OnnxValue(graph.cast(y, x.dtype), y.shape, x.dtype)
    return _plain("Pow", graph, out, x, exponent)


def _logical(kind: str, graph: InliningGraph, out: Any, *operands: OnnxValue) -> str | OnnxValue:
    mask = operands[-1]
    if kind == "And" and mask.known and not mask.shape and clears_low_bits(mask.known()):
        return graph.inline(without_low_bits, *operands)
    if out.dtype != jnp.bool_:
        raise Refusal(f"ONNX cannot express the operation `{kind.lower()}` on the bits of integers")
    return graph.node(kind, *_operands(out, *operands))


def _select(graph: OnnxGraph, out: Any, which: OnnxValue, *cases: OnnxValue) -> str:
    index, *names = _operands(out, which, *cases)
    names = [graph.widened(name, out.dtype) for name in names]
    chosen = names[0]
    for number, name in enumerate(names[1:], 1):
        holds = index if which.dtype == jnp.bool_ else graph.node("Equal", index, np.array(number, which.dtype))
        chosen = graph.node("Where", holds, name, chosen)
    return graph.narrowed(chosen, out.dtype)


def _convert(graph: InliningGraph, out: Any, x: OnnxValue, *, new_dtype: Any) -> str | OnnxValue:
    if new_dtype in (jnp.float16, jnp.bfloat16):
        return _rounded(graph, x.name, new_dtype)
    if jnp.issubdtype(new_dtype, jnp.floating) and jnp.dtype(new_dtype).itemsize < 4:
        raise Refusal(f"ONNX cannot express values of the type {new_dtype}")
    if jnp.issubdtype(x.dtype, jnp.floating) and jnp.issubdtype(new_dtype, jnp.integer):
        return graph.inline(functools.partial(saturated, dtype=new_dtype), x)
    return x if x.dtype == new_dtype else graph.cast(x, new_dtype)


def _operator(graph: OnnxGraph, out: list[Any], *operands: OnnxValue, call: OperatorCall) -> list[str]:
    remaining = iter(operands)
    inputs = [next(remaining) if each is ... else each for each in call.inputs]
    stem = f"{call.attributes.get('name', call.operator)}.weights"
    inputs = [graph.constant(each, stem) if isinstance(each, np.ndarray) else each for each in inputs]
    return graph.node_of(len(out), call.operator, *inputs, **call.attributes)


RULES: dict[str, Callable[..., Any]] = {
    **{name: functools.partial(_plain, kind) for name, kind in _OPERATORS.items()},
    **{name: functools.partial(_logical, name.capitalize()) for name in ("and", "or", "xor", "not")},
    **dict.fromkeys((*_IDENTITIES, "optimization_barrier"), lambda graph, out, *operands, **_: list(operands)),
    "div": _divide,
    "rem": _remainder,
    "pow": _power,
    "select_n": _select,
    "convert_element_type": _convert,
    "onnx_operator": _operator,
}
