"""Operations on each element by itself."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from funcrnn.interop.errors import Refusal
from funcrnn.interop.onnx.write.graph import OnnxGraph, OnnxValue
from funcrnn.interop.onnx.write.primitive import OperatorCall, operator

_SAME_NAME = "abs neg exp log tanh sqrt sin cos tan asin acos atan sinh cosh asinh acosh atanh erf floor ceil"
_OPERATORS = {name: name.capitalize() for name in f"{_SAME_NAME} add sub mul div pow max min".split()} | {
    "add_any": "Add",
    "logistic": "Sigmoid",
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


def _logical(kind: str, graph: OnnxGraph, out: Any, *operands: OnnxValue) -> str:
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


def _convert(graph: OnnxGraph, out: Any, x: OnnxValue, *, new_dtype: Any) -> str | OnnxValue:
    if new_dtype in (jnp.float16, jnp.bfloat16):
        return _rounded(graph, x.name, new_dtype)
    if jnp.issubdtype(new_dtype, jnp.floating) and jnp.dtype(new_dtype).itemsize < 4:
        raise Refusal(f"ONNX cannot express values of the type {new_dtype}")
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
    "rem": lambda graph, out, a, b: graph.node("Mod", a, b, fmod=1),
    "select_n": _select,
    "convert_element_type": _convert,
    "onnx_operator": _operator,
}


def _log1p(x: Array) -> Array:
    """Dividing by what was really added to 1 cancels the error of that sum."""
    u = 1 + x
    return jnp.where((u == 1) | (x == jnp.inf), x, jnp.log(u) * (x / (u - 1)))


def _expm1(x: Array) -> Array:
    series = functools.reduce(lambda rest, k: 1 + x * rest / k, range(8, 1, -1), jnp.ones((), x.dtype))
    return jnp.where(abs(x) < 0.5, x * series, jnp.exp(x) - 1)


def _integer_pow(x: Array, *, y: int) -> Array:
    if y < 0:
        return 1 / _integer_pow(x, y=-y)
    if y < 2:
        return x if y else jnp.ones_like(x)
    half = _integer_pow(x, y=y // 2)
    return half * half * x if y % 2 else half * half


def _round(x: Array, *, rounding_method: Any) -> Array:
    (even,) = operator("Round", [x], [(x.shape, x.dtype)])
    if rounding_method == lax.RoundingMethod.TO_NEAREST_EVEN:
        return even
    return jnp.where(abs(x - even) == 0.5, x + jnp.sign(x) / 2, even)


def _atan2(y: Array, x: Array) -> Array:
    half_turn = jnp.where(1 / y < 0, -math.pi, math.pi)  # by the sign of a zero too
    return jnp.where(y == 0, 0, jnp.arctan(y / x)) + jnp.where(1 / x < 0, half_turn, 0)


DECOMPOSITIONS: dict[str, Callable[..., Any]] = {
    "ne": lambda a, b: ~(a == b),
    "is_finite": lambda x: abs(x) < jnp.inf,
    "clamp": lambda low, x, high: jnp.minimum(jnp.maximum(x, low), high),
    "square": lambda x: x * x,
    "one_minus_square": lambda x: (1 + x) * (1 - x),
    "fmuladd": lambda a, b, c: a * b + c,
    "rsqrt": lambda x: 1 / jnp.sqrt(x),
    "cbrt": lambda x: jnp.sign(x) * abs(x) ** (1 / 3),
    "exp2": lambda x: jnp.exp(x * math.log(2)),
    "log2": lambda x: jnp.log(x) / math.log(2),
    "erfc": lambda x: 1 - lax.erf(x),
    "log1p": _log1p,
    "expm1": _expm1,
    "integer_pow": _integer_pow,
    "round": _round,
    "atan2": _atan2,
}
