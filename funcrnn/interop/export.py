"""funcrnn's layers as C files, ONNX models, PyTorch state dicts, Keras weights, and modules of Flax and Equinox."""

from __future__ import annotations

import os
import pathlib
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np

from funcrnn.atomic import write_atomically
from funcrnn.cell import FunctionCell, Layer, Params, PyTree, State
from funcrnn.interop.c.write import write_c
from funcrnn.interop.errors import Refusal
from funcrnn.interop.files.source import require
from funcrnn.interop.keras.versions import KERAS_3
from funcrnn.interop.keras.write import weight_list
from funcrnn.interop.network.example import signature_of
from funcrnn.interop.network.layers import to_network
from funcrnn.interop.network.recurrence import warn_of_namesakes
from funcrnn.interop.torch.write import TORCH_ACTIVATIONS, state_dict
from funcrnn.sequence.arguments import as_layer


def to_c(
    layer: Layer | Callable[..., Any],
    params: Params,
    xs: PyTree,
    folder: str | os.PathLike[str],
    *,
    state: State = None,
    name: str = "model",
    record_example: bool = False,
) -> tuple[pathlib.Path, pathlib.Path]:
    """Writes a model as `NAME.h` and `NAME.c`: C99 for one stream, with constant weights. Returns the two paths.

    The header declares `NAME_state`, `NAME_reset`, `NAME_step` and `NAME_run`, and states the shapes, memory and
    operations of a step. Dropout is off. With `last()` in a stack, each output is that for the sequence so far.

    A model with a stride, a pool or "valid" padding does not give an output for every step. Then `NAME_step` returns
    whether it wrote one, and `NAME_run` how many it wrote.

    Args:
        layer: Any model that needs no later inputs, or a function `(params, x, state) -> (y, state)`.
        xs: An example of the input, as for `unroll`. It gives the shapes and the types.
        folder: Is made if it does not exist.
        state: What `NAME_reset` sets, as for `unroll`; of a batch, the first row. A bare function needs it.
        name: Starts the names of the files and functions, so that several models link into one program.
        record_example: Writes the start of the example's first row into the source, for the self-test. Without
            it, the self-test runs on random inputs, and the files hold none of your data.

    >>> import funcrnn as fr, jax, jax.numpy as jnp
    >>> model, xs = fr.stack(fr.gru(8), fr.affine(1)), jnp.ones((100, 1))
    >>> [path.name for path in fr.interop.to_c(model, model.init(jax.random.key(0), xs), xs, "build", name="pedal")]
    ['pedal.h', 'pedal.c']
    """
    return write_c(layer, params, xs, pathlib.Path(folder), state=state, name=name, record_example=record_example)


def to_onnx(
    layer: Layer | Callable[..., Any],
    params: Params,
    path: str | os.PathLike[str] | None = None,
    *,
    lengths: bool = False,
    state: Any = True,
    xs: PyTree = None,
    scan: bool = False,
) -> Any:
    """Any layer or step function as an `onnx.ModelProto`, in float32. It is also written to `path`, if one is given.

    A cell that ONNX has becomes an RNN, GRU or LSTM node, and any other a `Scan` over its step.

    The input `x` is (batch, time, ...), and int64 for tokens. The output `y` is what `unroll` gives. The batch size and
    the length are free. Each leaf of the state is an input named by its path, as in `state.lstm_0.h`, and an output,
    `next_state.lstm_0.h`: start with the layer's initial state, which is zeros for most, and pass it on to stream.
    Inputs and outputs that are pytrees are named likewise, and a complex array is a pair, `.re` and `.im`.

    A model with a stride, a pool or "valid" padding takes each call as a whole sequence. It cannot carry on, so its
    outputs are named `final_state` in place of `next_state`. To stream such a model, use `to_c`.

    Args:
        lengths: Adds an int32 input `lengths`, (batch), with its meaning in `unroll`.
        state: With False, the model takes no state, and starts each call from the initial one. For a bare function,
            its first state, as for `unroll`.
        xs: An example of the input, as for `unroll`. It is needed only where the parameters leave its shape open.
        scan: Writes every cell as a `Scan`, for a runtime without recurrent nodes. onnxruntime runs that more slowly.

    >>> import funcrnn as fr, jax, jax.numpy as jnp
    >>> model = fr.stack(fr.lstm(8), fr.affine(2))
    >>> exported = fr.interop.to_onnx(model, model.init(jax.random.key(0), jnp.ones((5, 3))))
    >>> [value.name for value in exported.graph.input]
    ['x', 'state.lstm_0.h', 'state.lstm_0.c']
    """
    from funcrnn.interop.onnx.write.model import onnx_model  # which imports the slow `jax.extend`

    if isinstance(layer, Mapping):
        raise Refusal("the layer comes first and its parameters second; got a dict as the layer")
    layer, is_flag = as_layer(layer), state is None or isinstance(state, int | np.bool_)
    if is_flag and isinstance(layer, FunctionCell):
        raise Refusal("a bare function has no initial state; pass its first state, (B, ...), as `state=`")
    signature = signature_of(layer, params, xs, None if is_flag else state)
    model = onnx_model(layer, params, signature, lengths=lengths, takes_state=not is_flag or bool(state), scan=scan)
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


def as_nnx(layer: Layer, xs: PyTree, *, rngs: Any, params: Params = None) -> Any:
    """The layer as an `nnx.Module`, called as `ys, state = module(xs, state=None, **unroll_options)`.

    Dropout is on, as in Flax's own layers, until `module.eval()`. It draws from a stream that is split off the
    `dropout` stream of `rngs`. Each parameter is an `nnx.Param`, but for a frozen one, which no optimiser then changes.
    `module.layer` and `module.params` are what `fr.save_model` and the exporters take.

    Args:
        xs: An example of the input, as for `unroll`.
        rngs: An `nnx.Rngs`.
        params: Trained parameters to start from, in place of new ones.

    >>> import funcrnn as fr, jax.numpy as jnp
    >>> from flax import nnx
    >>> xs = jnp.ones((2, 5, 3))
    >>> module = fr.interop.as_nnx(fr.stack(fr.gru(8), fr.dropout(0.1)), xs, rngs=nnx.Rngs(0))
    >>> module(xs, lengths=jnp.array([5, 2]))[0].shape
    (2, 5, 8)
    """
    nnx = require("flax.nnx", "`as_nnx`", "flax")
    from funcrnn.interop.jax_libraries.in_nnx import NNXLayer

    if not isinstance(rngs, nnx.Rngs):
        raise TypeError(f"as_nnx takes Flax's own `rngs`, such as `nnx.Rngs(0)`; received a {type(rngs).__name__}.")
    return NNXLayer(_with_init(layer, "as_nnx"), xs, rngs, params)


def as_equinox(layer: Layer, xs: PyTree, *, key: jax.Array | None = None, params: Params = None) -> Any:
    """The layer as an `eqx.Module`, called as `ys, state = module(xs, state=None, **unroll_options)`.

    Dropout is on, as in Equinox's own layers, until `eqx.nn.inference_mode`. While it is on, a call needs `key=`.
    The module takes a batch, or one sequence under `jax.vmap`. `module.layer` and `module.params` are what
    `fr.save_model` and the exporters take.

    A frozen parameter gets no gradient and no weight decay, since the module holds its bits in an array of integers.
    So give the optimiser `eqx.filter(module, eqx.is_inexact_array)`, as for any module with integer arrays.

    Args:
        xs: An example of the input, as for `unroll`.
        key: Draws the parameters, unless you pass them.
        params: Trained parameters to start from, in place of new ones.

    >>> import funcrnn as fr, equinox as eqx, jax, jax.numpy as jnp
    >>> xs = jnp.ones((2, 5, 3))
    >>> module = fr.interop.as_equinox(fr.stack(fr.gru(8), fr.dropout(0.1)), xs, key=jax.random.key(0))
    >>> eqx.nn.inference_mode(module)(xs)[0].shape
    (2, 5, 8)
    """
    require("equinox", "`as_equinox`", "equinox")
    from funcrnn.interop.jax_libraries.in_equinox import EquinoxLayer

    layer = _with_init(layer, "as_equinox")
    if params is not None:
        return EquinoxLayer(layer, xs, params)
    if key is None:
        raise TypeError("as_equinox needs `key=` to draw parameters, or trained ones as `params=`; received neither.")
    return EquinoxLayer(layer, xs, layer.init(key, xs))


def _with_init(layer: Layer, caller: str) -> Layer:
    if not isinstance(layer, Layer):
        raise TypeError(
            f"{caller} takes a layer, such as `fr.lstm(8)`; received a {type(layer).__name__}. "
            "A step function has no parameters or first state of its own: make it a subclass of `fr.Cell`."
        )
    return layer
