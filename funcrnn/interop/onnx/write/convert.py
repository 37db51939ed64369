"""Walks a jaxpr, and writes each equation by a rule, as other primitives, or as the constant that it computes."""

from __future__ import annotations

import dataclasses
import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.extend.core
import jax.numpy as jnp
import numpy as np

from funcrnn.interop.errors import Refusal
from funcrnn.interop.onnx.write.graph import OnnxValue
from funcrnn.interop.onnx.write.inlining import InliningGraph
from funcrnn.interop.onnx.write.rules import CONTROL, DECOMPOSITIONS, RULES
from funcrnn.interop.onnx.write.rules.complex import Pair, on_pairs

_CALLS = {"jit", "closed_call", "core_call", "eval_jaxpr", "remat2", "checkpoint"}
_CALLS |= {"custom_jvp_call", "custom_vjp_call", "custom_vmap_call"}
# Parameters that change no value. Any other that is set must be one that the rule names.
_HINTS = {"sharding", "out_sharding", "precision", "accuracy", "weak_type", "indices_are_sorted", "unique_indices"}

Value = OnnxValue | Pair


class Converter(InliningGraph):
    def __init__(self, names: dict[int, str]) -> None:
        """`names` has those of the parameters, by each array's `id`."""
        super().__init__()
        self._names = names

    def run(self, jaxpr: Any, arguments: Sequence[Value]) -> list[Value]:
        constants = [self.embedded(array) for array in getattr(jaxpr, "consts", ())]
        jaxpr = getattr(jaxpr, "jaxpr", jaxpr)
        values = dict(zip((*jaxpr.constvars, *jaxpr.invars), (*constants, *arguments), strict=True))

        def read(atom: Any) -> Value:
            return self.embedded(np.asarray(atom.val, atom.aval.dtype)) if _is_literal(atom) else values[atom]

        for equation in _live(jaxpr):
            values.update(
                zip(equation.outvars, self._equation(equation, list(map(read, equation.invars))), strict=True)
            )
        return list(map(read, jaxpr.outvars))

    def embedded(self, array: Any) -> Value:
        stem = self._names.get(id(array), "constant")
        if jnp.issubdtype(array.dtype, jax.dtypes.prng_key):
            raise Refusal("ONNX cannot express JAX's random numbers; pass the noise in as an input")
        array = np.asarray(array)
        parts = (array.real, array.imag) if np.iscomplexobj(array) else (array,)
        values = [
            OnnxValue(self.constant(p, stem), p.shape, p.dtype, known=functools.partial(np.asarray, p)) for p in parts
        ]
        return Pair(*values) if len(values) == 2 else values[0]

    def _equation(self, equation: Any, arguments: list[Value]) -> list[Value]:
        name, params = equation.primitive.name, equation.params
        if name in _CALLS:
            return self.run(next(params[key] for key in ("jaxpr", "call_jaxpr", "call") if key in params), arguments)
        fixed = all(isinstance(size, int) for var in equation.outvars for size in var.aval.shape)
        if not fixed or name == "onnx_operator" or not all(part.known for part in jax.tree.leaves(arguments)):
            return self._translated(equation, arguments)

        @functools.cache
        def computed() -> list[Any]:
            return _bound(equation, *map(_known, arguments))

        def knowing(index: int, value: Any, part: Callable[[Any], Any] = np.asarray) -> Value:
            if isinstance(value, Pair):
                return Pair(*map(functools.partial(knowing, index), value, (np.real, np.imag)))
            return dataclasses.replace(value, known=lambda: part(computed()[index]))

        try:
            return [knowing(*pair) for pair in enumerate(self._translated(equation, arguments))]
        except Refusal:
            return list(map(self.embedded, computed()))

    def _translated(self, equation: Any, arguments: list[Any]) -> list[Value]:
        name, outputs = equation.primitive.name, [var.aval for var in equation.outvars]
        params = {key: value for key, value in equation.params.items() if value is not None and key not in _HINTS}
        if name in CONTROL:
            return CONTROL[name](self, arguments, outputs, equation.params)
        if any(jnp.issubdtype(var.aval.dtype, jnp.complexfloating) for var in (*equation.invars, *equation.outvars)):
            return _listed(self.inline(on_pairs(equation.primitive, equation.params, outputs), *arguments))
        if name in DECOMPOSITIONS:
            return _listed(self.inline(_with(DECOMPOSITIONS[name], name, arguments, params), *arguments))
        if name not in RULES:
            raise Refusal(f"ONNX cannot express the operation `{name}`")
        given = [self, outputs if equation.primitive.multiple_results else outputs[0], *arguments]
        results = _listed(_with(RULES[name], name, given, params)(*given))
        typed = zip(results, outputs, strict=True)
        return [y if isinstance(y, OnnxValue) else OnnxValue(y, like.shape, like.dtype) for y, like in typed]


def _with(rule: Callable[..., Any], name: str, arguments: list[Any], params: dict[str, Any]) -> Callable[..., Any]:
    try:
        inspect.signature(rule).bind(*arguments, **params)
    except TypeError:
        raise Refusal(f"ONNX cannot express the operation `{name}` with the parameters {sorted(params)}") from None
    return functools.partial(rule, **params)


def _known(value: Any) -> Any:
    return value.re.known() + 1j * value.im.known() if isinstance(value, Pair) else value.known()


def _bound(equation: Any, *arrays: Any) -> list[Any]:
    typed = (jnp.asarray(array, var.aval.dtype) for array, var in zip(arrays, equation.invars, strict=True))
    return _listed(equation.primitive.bind(*typed, **equation.primitive.get_bind_params(equation.params)))


def _listed(results: Any) -> list[Any]:
    return list(results) if type(results) in (list, tuple) else [results]


def _is_literal(atom: Any) -> bool:
    return isinstance(atom, jax.extend.core.Literal)


def _live(jaxpr: Any) -> list[Any]:
    """The equations that the outputs depend on, which a print is not."""
    kept, read = [], {atom for atom in jaxpr.outvars if not _is_literal(atom)}
    for equation in reversed(jaxpr.eqns):
        if read.intersection(equation.outvars):
            kept.append(equation)
            read.update(atom for atom in equation.invars if not _is_literal(atom))
    return kept[::-1]
