"""The LSTM and GRU of other frameworks, each in its own default layout. Each is imported only when it is asked for."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from timing import Call, Shape, jax_call, normal, random_params

from funcrnn.engine.runtime.cores import cores

GATES = {"lstm": 4, "gru": 3}


def torch_call(function: Callable[[Any], Any], weights: list[Any], shape: Shape, training: bool) -> Call:
    """`function` takes and gives time-major tensors."""
    import torch

    torch.set_num_threads(cores())
    xs = torch.from_numpy(normal(shape.steps, shape.rows, shape.features)).requires_grad_(training)
    d_outputs = torch.from_numpy(normal(shape.steps, shape.rows, shape.size))
    if training:
        return lambda: torch.autograd.grad(function(xs), [xs, *weights], d_outputs)
    return torch.inference_mode()(lambda: function(xs))


def pytorch(cell: str, shape: Shape, training: bool) -> Call:
    import torch

    module = getattr(torch.nn, cell.upper())(shape.features, shape.size)
    return torch_call(lambda xs: module(xs)[0], list(module.parameters()), shape, training)


def onnx_runtime(cell: str, shape: Shape, training: bool) -> Call | None:
    """It takes a first state and gives the last, as a streaming caller needs. It does not train."""
    if training:
        return None
    columns = GATES[cell] * shape.size
    sizes = (1, columns, shape.features), (1, columns, shape.size), (1, 2 * columns)
    model, feed = onnx_model(cell, shape, [normal(*size) / columns**0.5 for size in sizes])
    session = onnx_session(model.SerializeToString())
    return lambda: session.run(None, feed)


def onnx_model(cell: str, shape: Shape, weights: Sequence[np.ndarray]) -> tuple[Any, dict[str, np.ndarray]]:
    """One node with ONNX's W, R and B, and inputs for it."""
    from onnx import TensorProto, helper, numpy_helper

    states = ["h", "c"] if cell == "lstm" else ["h"]
    feed = {"x": normal(shape.steps, shape.rows, shape.features)} | dict.fromkeys(
        states, normal(1, shape.rows, shape.size)
    )
    outputs, options = ["y", *(f"last_{name}" for name in states)], {"linear_before_reset": 1} if cell == "gru" else {}
    graph = helper.make_graph(
        [helper.make_node(cell.upper(), ["x", *"wrb", "", *states], outputs, hidden_size=shape.size, **options)],
        cell,
        [helper.make_tensor_value_info(name, TensorProto.FLOAT, array.shape) for name, array in feed.items()],
        [helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in outputs],
        list(map(numpy_helper.from_array, weights, "wrb")),
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8), feed


def onnx_session(model: bytes) -> Any:
    import onnxruntime

    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = cores()
    return onnxruntime.InferenceSession(model, settings, providers=["CPUExecutionProvider"])


def flax(cell: str, shape: Shape, training: bool) -> Call:
    import flax.linen as nn

    module, xs = nn.RNN((nn.OptimizedLSTMCell if cell == "lstm" else nn.GRUCell)(shape.size)), normal(*shape[:3])
    return jax_call(module.apply, random_params(module.init, xs), xs, training)


def equinox(cell: str, shape: Shape, training: bool) -> Call:
    import equinox as eqx

    def one_sequence(module: Any, xs: Any) -> Any:
        def step(state: Any, x: Any) -> Any:
            state = module(x, state)
            return state, state[0] if cell == "lstm" else state

        zeros = jnp.zeros(shape.size)
        return jax.lax.scan(step, (zeros, zeros) if cell == "lstm" else zeros, xs)[1]

    kind = eqx.nn.LSTMCell if cell == "lstm" else eqx.nn.GRUCell
    module = random_params(lambda key: kind(shape.features, shape.size, key=key))
    return jax_call(jax.vmap(one_sequence, (None, 0)), module, normal(*shape[:3]), training)


def haiku(cell: str, shape: Shape, training: bool) -> Call:
    import haiku as hk

    def unroll(xs: Any) -> Any:
        core = (hk.LSTM if cell == "lstm" else hk.GRU)(shape.size)
        return hk.dynamic_unroll(core, xs, core.initial_state(shape.rows))[0]

    model, xs = hk.without_apply_rng(hk.transform(unroll)), normal(shape.steps, shape.rows, shape.features)
    return jax_call(model.apply, random_params(model.init, xs), xs, training)


def keras(cell: str, shape: Shape, training: bool) -> Call:
    os.environ.setdefault("KERAS_BACKEND", "jax")
    import keras

    zeros = {"kernel_initializer": "zeros", "recurrent_initializer": "zeros"}
    layer = getattr(keras.layers, cell.upper())(shape.size, return_sequences=True, **zeros)
    layer.build(shape[:3])
    fixed = [np.asarray(variable) for variable in layer.non_trainable_variables]
    weights = random_params(lambda _: [variable.value for variable in layer.trainable_variables])
    return jax_call(
        lambda weights, xs: layer.stateless_call(weights, fixed, xs)[0], weights, normal(*shape[:3]), training
    )


PEERS: dict[str, Callable[[str, Shape, bool], Call | None]] = {
    "PyTorch": pytorch,
    "onnxruntime": onnx_runtime,
    "Flax": flax,
    "Equinox": equinox,
    "Haiku": haiku,
    "Keras": keras,
}
