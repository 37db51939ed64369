"""The meaning of a row program, in plain NumPy: the oracle for every native backend."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np

from funcrnn.engine.targets.cuda.rows import program as ir

_OPERATIONS: dict[str, Callable[..., Any]] = {
    **{name: getattr(np, name) for name in ("abs", "sign", "floor", "ceil", "sqrt", "exp", "expm1", "log", "log1p")},
    **{name: getattr(np, name) for name in ("tanh", "sin", "cos", "add")},
    "neg": np.negative,
    "rsqrt": lambda a: 1 / np.sqrt(a),
    "logistic": lambda a: 1 / (1 + np.exp(-a)),
    "erf": np.vectorize(math.erf),
    "erfc": np.vectorize(math.erfc),
    "not": np.logical_not,
    "round_bfloat16": lambda a: a.astype(jnp.bfloat16),
    "round_float16": lambda a: a.astype(np.float16),
    "round_float32": lambda a: a.astype(np.float32),
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "max": np.maximum,
    "min": np.minimum,
    "pow": np.power,
    "eq": np.equal,
    "ne": np.not_equal,
    "lt": np.less,
    "le": np.less_equal,
    "and": np.logical_and,
    "or": np.logical_or,
    "select": lambda which, if_zero, otherwise: np.where(which == 0, if_zero, otherwise),
}


@np.errstate(all="ignore")
def run(program: ir.Program, operands: ir.Operands) -> ir.Results:
    """Runs the program on concrete arrays."""
    streams = [_swap_layout(np.asarray(a), s) for a, s in zip(operands.streams, program.streams, strict=True)]
    states: list[Any] = [np.asarray(state) for state in operands.states]
    outputs = [np.zeros((operands.steps, operands.rows, stream.width), stream.dtype) for stream, _ in program.outputs]
    for t in reversed(range(operands.steps)) if program.reverse else range(operands.steps):
        values = _step(program, operands, [stream[t] for stream in streams], states)
        active = np.ones((operands.rows, 1), bool) if program.active is None else streams[program.active][t]
        states = [np.where(active, _read(values, s), old) for s, old in zip(program.next_states, states, strict=True)]
        for output, (_, span) in zip(outputs, program.outputs, strict=True):
            output[t] = np.where(active, _read(values, span), 0)
    written: list[Any] = [_swap_layout(a, stream) for a, (stream, _) in zip(outputs, program.outputs, strict=True)]
    return ir.Results(states, written)


def _swap_layout(array: np.ndarray, stream: ir.Stream) -> np.ndarray:
    return array if stream.time_major else array.swapaxes(0, 1)


def _read(values: list[np.ndarray], span: ir.Span) -> np.ndarray:
    columns = [span.start] * span.width if span.repeated else range(span.start, span.start + span.width)
    return values[span.value][:, columns]


def _step(program: ir.Program, operands: ir.Operands, inputs: list[Any], states: list[Any]) -> list[np.ndarray]:
    values: list[np.ndarray] = []
    for value in program.values:
        arguments = [_read(values, span) for span in ir.operands_of(value)]
        match value:
            case ir.Input():
                result = inputs[value.index]
            case ir.Carried():
                result = states[value.index]
            case ir.Context():
                result = operands.contexts[value.index]
            case ir.Vector():
                result = operands.vectors[value.index]
            case ir.Literal():
                result = value.number
            case ir.Map():
                result = _OPERATIONS[value.operation](*arguments)
            case ir.Reduce():
                result = _OPERATIONS[value.operation].reduce(arguments[0], axis=1, keepdims=True)  # pyright: ignore
            case ir.Concat():
                result = np.concatenate(arguments, axis=1)
            case ir.Product():
                matrix = np.asarray(operands.matrices[value.matrix]).astype(program.dtype)
                result = arguments[0] @ (matrix.T if value.transposed else matrix)
        values.append(np.broadcast_to(np.asarray(result).astype(program.dtype), (operands.rows, value.width)))
    return values
