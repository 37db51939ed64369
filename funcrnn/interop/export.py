"""funcrnn's layers as ONNX models, PyTorch state dicts and Keras weights."""

from __future__ import annotations

import os
from typing import Any

import numpy as np

from funcrnn.atomic import write_atomically
from funcrnn.cell import Layer, Params
from funcrnn.interop.files.source import require
from funcrnn.interop.keras.versions import KERAS_3
from funcrnn.interop.keras.write import weight_list
from funcrnn.interop.network.layers import to_network
from funcrnn.interop.network.recurrence import warn_of_namesakes
from funcrnn.interop.onnx.write import onnx_model
from funcrnn.interop.torch.write import TORCH_ACTIVATIONS, state_dict


def to_onnx(
    layer: Layer,
    params: Params,
    path: str | os.PathLike[str] | None = None,
    *,
    lengths: bool = False,
    state: bool = True,
) -> Any:
    """An `onnx.ModelProto` of real RNN, GRU and LSTM nodes, in float32. It is also written to `path`, if one is given.

    The input `x` is (batch, time, D), or (batch, time) int64 before an embedding, and the output `y` is
    (batch, time, width). Both axes are free. Each leaf of the state is an input named by its path, as in
    `state.lstm_0.h`, and an output, `next_state.lstm_0.h`: start with zeros, and pass it on to stream.
    With `lengths=True` there is also an int32 input `lengths`, (batch), with its meaning in `unroll`.
    With `state=False` the model takes no state, and starts each call from zeros.

    >>> import funcrnn as fr, jax, jax.numpy as jnp
    >>> model = fr.stack(fr.lstm(8), fr.affine(2))
    >>> exported = fr.interop.to_onnx(model, model.init(jax.random.key(0), jnp.ones((5, 3))))
    >>> [value.name for value in exported.graph.input]
    ['x', 'state.lstm_0.h', 'state.lstm_0.c']
    """
    model = onnx_model(to_network(layer, params, "ONNX"), lengths=lengths, takes_state=state)
    if path is not None:
        write_atomically(path, model.SerializeToString())
    return model


def to_torch(layer: Layer, params: Params, *, numpy: bool = False) -> dict[str, Any]:
    """A state dict for `load_state_dict`. With `numpy=True` its values are NumPy arrays, and PyTorch is not needed.

    A cell, a bidirectional layer, or a stack of equal ones gives the keys of one `nn.RNN`, `nn.GRU` or `nn.LSTM`. Any
    other stack gives those of an `nn.ModuleDict` of its members, where an affine layer is an `nn.Linear`.

    >>> import funcrnn as fr, jax, jax.numpy as jnp
    >>> model = fr.stack(rnn=fr.gru(8, bias=False), head=fr.affine(2))
    >>> list(fr.interop.to_torch(model, model.init(jax.random.key(0), jnp.ones((5, 3))), numpy=True))
    ['rnn.weight_ih_l0', 'rnn.weight_hh_l0', 'head.weight', 'head.bias']
    """
    network = to_network(layer, params, "PyTorch")
    arrays = state_dict(network)
    warn_of_namesakes(network, "PyTorch", TORCH_ACTIVATIONS)
    convert = np.asarray if numpy else require("torch", "`to_torch` without `numpy=True`", "torch").from_numpy
    return {name: convert(np.array(array, order="C")) for name, array in arrays.items()}


def to_keras(layer: Layer, params: Params) -> list[np.ndarray]:
    """The list for `set_weights` of the matching Keras layer, or of a `Sequential` of a stack's members.

    Build the Keras layers with the same settings: activations, `use_bias`, `reset_after` and `merge_mode`.
    An activation that Keras 3 would read as another function, such as Keras 2's `hard_sigmoid`, gets a warning.

    >>> import funcrnn as fr, jax, jax.numpy as jnp
    >>> cell = fr.gru(8)
    >>> [array.shape for array in fr.interop.to_keras(cell, cell.init(jax.random.key(0), jnp.ones((5, 3))))]
    [(3, 24), (8, 24), (2, 24)]
    """
    network = to_network(layer, params, "Keras")
    arrays = weight_list(network)
    warn_of_namesakes(network, "Keras 3", KERAS_3)
    return [np.array(array) for array in arrays]
