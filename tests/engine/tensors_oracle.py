"""The meaning of a tensor program, one nest at a time on whole arrays: the oracle for generated code.

Each operation is the `jax.lax` function of its name, so this shares no arithmetic with the generator.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from funcrnn.engine.program import tensors as ir

_OPERATIONS: dict[str, Callable[..., Any]] = {
    **{"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor, "not": np.invert, "round": np.rint},
    **{"add": np.add, "accumulate": np.add, "sub": np.subtract, "mul": np.multiply, "neg": np.negative},
    **{"max": np.maximum, "min": np.minimum, "eq": np.equal, "ne": np.not_equal, "lt": np.less, "le": np.less_equal},
    **{"exp2": np.exp2, "log2": np.log2},
    "select": lambda which, if_false, if_true: np.where(which, if_true, if_false),
    "fma": lambda a, b, c: a * b + c,
    "round_bfloat16": lambda a: a.astype(jnp.bfloat16),
    "round_float16": lambda a: a.astype(np.float16),
}
ROUTINES: dict[str, Callable[..., None]] = {}
"""What a native routine means, as a function of its settings and then its arrays. It writes its results in place."""


@np.errstate(all="ignore")
def run(body: Sequence[ir.Instruction], arrays: dict[ir.Buffer, np.ndarray], values: dict[ir.Axis, Any]) -> None:
    """Runs instructions on `arrays`, which hold the operands and the results. `values` gives `STEPS`."""
    for instruction in body:
        match instruction:
            case ir.Nest():
                _run_nest(instruction, arrays, values)
            case ir.Call():
                settings = [s if isinstance(s, int) else int(_index(s, arrays, values)) for s in instruction.settings]
                ROUTINES[instruction.routine](settings, *(_array_of(b, arrays) for b in instruction.buffers))
            case ir.Repeat():
                count = -(-_index(instruction.count, arrays, values) // instruction.per)
                turns = range(_index(instruction.start, arrays, values), min(count, instruction.most or count))
                for turn in reversed(turns) if instruction.reverse else turns:
                    run(instruction.body, arrays, {**values, instruction.counter: turn})
            case ir.Padded():
                run(instruction.body, arrays, values)
            case ir.While():
                while arrays[instruction.flag]:
                    run(instruction.body, arrays, values)
            case ir.Branch():
                run(instruction.body if arrays[instruction.flag] else (), arrays, values)


def _array_of(buffer: ir.Buffer, arrays: dict[ir.Buffer, np.ndarray]) -> np.ndarray:
    if buffer not in arrays:
        arrays[buffer] = np.zeros(buffer.shape, buffer.dtype)
    return arrays[buffer]


def _run_nest(nest: ir.Nest, arrays: dict[ir.Buffer, np.ndarray], values: dict[ir.Axis, Any]) -> None:
    shape = tuple(axis.extent or 0 for axis in nest.axes)
    for store in nest.stores:
        buffer = store.target.buffer
        target = _array_of(buffer, arrays)
        for point in np.ndindex(*shape) if store.scatters else [np.indices(shape, sparse=True)]:
            here = {**values, **dict(zip(nest.axes, point, strict=True))}
            size = () if store.scatters else shape
            value = np.broadcast_to(_evaluate(store.value, arrays, here), size)
            places = [np.broadcast_to(place, size) for place in _places(store.target, arrays, here)]
            flat = np.ravel_multi_index(places, target.shape) if places else np.zeros(size, int)
            if store.combine is None:
                target.reshape(-1)[flat] = value
            else:
                target.reshape(-1)[flat] = ir.identity_of(store.combine, buffer.dtype)
                _OPERATIONS[store.combine].at(target.reshape(-1), flat.ravel(), value.ravel())  # pyright: ignore


def _places(access: ir.Load, arrays: dict[ir.Buffer, np.ndarray], values: dict[ir.Axis, Any]) -> tuple[Any, ...]:
    places = tuple(_index(index, arrays, values) for index in access.indices)
    assert all(np.all(place >= 0) for place in places), "an index is negative"
    return places


def _index(index: ir.Index, arrays: dict[ir.Buffer, np.ndarray], values: dict[ir.Axis, Any]) -> Any:
    terms = (
        factor * (values[term] if isinstance(term, ir.Axis) else _evaluate(term, arrays, values).astype(np.int64))
        for term, factor in index.terms
    )
    return sum(terms, index.offset)


def _evaluate(value: ir.Expression, arrays: dict[ir.Buffer, np.ndarray], values: dict[ir.Axis, Any]) -> np.ndarray:
    match value:
        case ir.Number():
            result = value.value
        case ir.Position():
            result = _index(value.index, arrays, values)
        case ir.Load():
            result = arrays[value.buffer][_places(value, arrays, values)]
        case ir.Apply():
            result = apply(value.operation, value.dtype, *(_evaluate(a, arrays, values) for a in value.arguments))
    return np.asarray(result).astype(value.dtype)


def apply(operation: str, dtype: np.dtype, *arguments: np.ndarray) -> Any:
    """One operation, with NumPy's broadcasting."""
    if operation in _OPERATIONS:
        return _OPERATIONS[operation](*arguments)
    casts = {"convert": jax.lax.convert_element_type, "bitcast": jax.lax.bitcast_convert_type}
    function = (
        functools.partial(casts[operation], new_dtype=dtype) if operation in casts else getattr(jax.lax, operation)
    )
    with jax.enable_x64(), jax.ensure_compile_time_eval():
        return function(*map(jnp.asarray, np.broadcast_arrays(*arguments)))  # JAX leaves casts of NumPy's to NumPy
