"""Trained models and recurrent layers from other frameworks' files, objects and arrays."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from funcrnn.cell import Layer, Params
from funcrnn.interop import formats
from funcrnn.interop.errors import Refusal, printable, warn
from funcrnn.interop.jax_libraries import cells as jax_cells
from funcrnn.interop.keras import layout as keras_layout
from funcrnn.interop.network.contents import Choices, ModelContents
from funcrnn.interop.network.layers import to_layer
from funcrnn.interop.onnx import layout as onnx_layout
from funcrnn.interop.torch import layout as torch_layout
from funcrnn.interop.torch.live import as_array

# Each layout's reader, the most arrays that it takes, and their names.
_LAYOUTS: dict[str, tuple[Any, int, str]] = {
    "torch": (torch_layout.from_arrays, 5, "weight_ih, weight_hh[, bias_ih, bias_hh][, weight_hr]"),
    "keras": (keras_layout.from_arrays, 3, "kernel, recurrent_kernel[, bias]"),
    "onnx": (onnx_layout.from_arrays, 4, "W, R[, B[, P]]"),
    "flax": (jax_cells.from_flax_arrays, 4, "input kernel, recurrent kernel[, bias[, the bias of hn]]"),
    "equinox": (lambda arrays, _: jax_cells.from_equinox(*arrays), 4, "weight_ih, weight_hh[, bias[, bias_n]]"),
    "haiku": (lambda arrays, _: jax_cells.from_haiku_arrays(*arrays), 3, "w, b of an LSTM, or w_i, w_h, b of a GRU"),
}
_BY_HAND = (
    "To build the model by hand, take its recurrent layers from `fr.interop.load` and its other weights from "
    "`fr.interop.tensors`, and join them with `fr.stack`."
)


def load_model(source: Any) -> tuple[Layer, Params]:
    """Another framework's whole model. `fr.unroll(layer, params, xs)[0]` is what that framework predicts.

    The layer is a `stack` or a `graph` whose members keep their names, so it can be trained further, saved and
    exported like any other. A layer that has no counterpart here is an error that names it. Nothing in a file is run.

    Args:
        source: A file that records an architecture: `.keras`, Keras `.h5`, TensorFlow.js's `model.json`, RTNeural's or
            GuitarML's JSON, or Neural Amp Modeler's `.nam`. Or a live Keras model. Or a Transformers folder of Mamba or
            Mamba-2. For PyTorch and ONNX, use `load`.

    >>> import funcrnn as fr, json, pathlib
    >>> gru = {"type": "gru", "weights": [[[1, 2, 3]], [[4, 5, 6]]]}
    >>> document = {"in_shape": [None, None, 1], "layers": [gru, {"type": "dense", "weights": [[[2]], [0]]}]}
    >>> _ = pathlib.Path("pedal.json").write_text(json.dumps(document))
    >>> fr.interop.load_model("pedal.json")[0]
    stack(gru_0=gru(1, bias=False), dense_0=affine(1))
    """
    with formats.opened(source) as (_, contents):
        try:
            return contents.model()
        except Refusal as refusal:
            raise Refusal(f"{refusal}. {_BY_HAND}") from refusal.__cause__


def load(
    source: Any,
    *,
    activation: Any = None,
    gate_activation: Any = None,
    reset: Any = None,
    go_backwards: Any = None,
    merge: Any = None,
) -> dict[str, tuple[Layer, Params]]:
    """Every recurrent layer in another framework's model, as `{name: (layer, params)}`, in the model's order.

    One module, layer or node is one entry: a bare cell if it has one layer and one direction, else a `stack`, a
    `bidirectional` or a `reverse`. Nothing in a file is executed, and neither PyTorch nor TensorFlow is needed.
    A recurrent layer that cannot be read is named, in an error or a warning.

    The keywords fill in choices that the file does not record. Each is one value for every such layer, or
    `{name: value}`. A warning says what was assumed for those that you leave out. One that applies to no layer is an
    error.

    Args:
        source: A file, whose format is told from its content: safetensors, npz, `torch.save`, `.keras`, Keras `.h5`,
            TensorFlow.js's `model.json`, or ONNX. Or a live PyTorch module, state dict or Keras model.
        activation: Of a PyTorch RNN, or of any layer in a Keras weights file. By default tanh.
        gate_activation: Keras's `recurrent_activation`. By default that of the version which wrote the file.
        reset: "after" or "before", for a GRU with no bias in a Keras weights file.
        go_backwards: For a layer in a Keras weights file. By default False.
        merge: For a `Bidirectional` in a Keras weights file. By default "concat".

    >>> import funcrnn as fr, numpy as np
    >>> state_dict = {"rnn.weight_ih_l0": np.ones((8, 3)), "rnn.weight_hh_l0": np.ones((8, 8))}
    >>> layer, params = fr.interop.load(state_dict, activation="relu")["rnn"]
    >>> layer, params["w"].shape
    (elman(8, bias=False, activation='relu'), (3, 8))
    """
    choices = Choices(
        activation=activation, gate_activation=gate_activation, reset=reset, go_backwards=go_backwards, merge=merge
    )
    with formats.opened(source) as (_, contents):
        layers = _layers(contents, choices)
    choices.warn()
    return layers


def tensors(source: Any) -> dict[str, np.ndarray]:
    """Every array in a model, by its name there and in the framework's own layout: embeddings, read-outs and the rest.

    `source` is anything that `load` takes. It need hold no recurrent layer.

    >>> import funcrnn as fr, numpy as np
    >>> fr.interop.tensors({"model": {"head.weight": np.ones((2, 8))}})["model.head.weight"].shape
    (2, 8)
    """
    with formats.opened(source) as (_, contents):
        arrays = {name: read() for name, read in contents.arrays.items()}
    if packed := [name for name in contents.tensors if name not in arrays]:
        warn(f"{_counted(len(packed), 'tensor')} left out as quantised, sparse or frozen, such as {packed[:4]}")
    return arrays


def describe(source: Any) -> str:
    """Every layer that has weights: those that `load` reads, with what it had to assume, and the rest. Safe to print.

    >>> import funcrnn as fr, numpy as np
    >>> state_dict = {"rnn.weight_ih_l0": np.ones((8, 3)), "rnn.weight_hh_l0": np.ones((8, 8))}
    >>> print(fr.interop.describe(state_dict | {"head.weight": np.ones((2, 8))}))
    dict: 1 recurrent layer, 3 tensors
    'rnn': elman(8, bias=False), 3 inputs, 88 parameters
      not recorded, so assumed: activation='tanh'
    'head': not read (weight)
    """
    choices, lines = Choices(), []
    with formats.opened(source) as (form, contents):
        try:
            layers = _layers(contents, choices)
            others = {name: (layer, layer.unread) for name, layer in contents.left_out(layers).items()}
        except Refusal as refusal:
            if not contents.stored:
                raise
            layers, lines = {}, [f"`load` refuses it: {refusal}"]
            others = {name: (layer, list(layer.weights)) for name, layer in contents.stored.items()}
    lines.insert(0, f"{form}: {_counted(len(layers), 'recurrent layer')}, {_counted(len(contents.arrays), 'tensor')}")
    if contents.sample_rate:
        lines.append(f"sample rate: {contents.sample_rate} Hz")
    for name, (layer, params) in layers.items():
        size = sum(leaf.size for leaf in jax.tree.leaves(params))
        lines.append(f"{name!r}: {layer!r}, {_counted(_inputs(params), 'input')}, {_counted(size, 'parameter')}")
        if assumed := choices.assumed(name):
            lines.append(f"  not recorded, so assumed: {assumed}")
        lines += [f"  {note}" for note in choices.notes.pop(name, ())]
    for name, (layer, weights) in others.items():
        details = ": ".join(filter(None, [layer.kind, ", ".join(weights)]))
        lines.append(f"{name!r}: not read ({details})")
        lines += [f"  {note}" for note in choices.notes.pop(name, ())]
    lines += [f"{name!r}: {note}" for name, notes in choices.notes.items() for note in notes]
    return "\n".join(printable(line, limit=2000) for line in lines)


def from_module(
    module: Any, params: Any = None, *, activation: Any = None, gate_activation: Any = None
) -> tuple[Layer, Params]:
    """`(layer, params)` for one live recurrent layer of another library. The weights are copied.

    Args:
        module: A PyTorch RNN, GRU or LSTM, one of their cells, or its state dict; a built Keras layer or cell; or a
            built-in cell of Flax (NNX or linen), Equinox or Haiku. For Haiku the class will do, as in `hk.LSTM`.
        params: The parameters of a linen or Haiku cell. The other libraries' objects hold their own.
        activation, gate_activation: As in `load`.

    The result has funcrnn's state: an LSTM's is (h, c), where Flax's is (c, h).

    >>> import funcrnn as fr, equinox as eqx, jax
    >>> layer, params = fr.interop.from_module(eqx.nn.GRUCell(3, 8, key=jax.random.key(0)))
    >>> layer, sorted(params)
    (gru(8), ['b', 'b_hn', 'u', 'w'])
    """
    choices = Choices(activation=activation, gate_activation=gate_activation)
    if params is not None and (formats.is_model(module) or formats.comes_from(module, "equinox", "flax.nnx")):
        raise Refusal(f"a {type(module).__name__} holds its own weights, so `params` must be left out")
    if not formats.is_model(module):
        network = jax_cells.from_cell(module, params)
        choices.check_all_used()
        return to_layer(network)
    with formats.opened(module) as (_, contents):
        layers = _layers(contents, choices)
        if len(layers) > 1:
            raise Refusal(f"it holds the recurrent layers {list(layers)}, not one; `load` returns them all")
    choices.warn()
    return next(iter(layers.values()))


def from_arrays(
    layout: str, *arrays: Any, activation: Any = None, gate_activation: Any = None, reset: str | None = None
) -> tuple[Layer, Params]:
    """`(layer, params)` from one layer's arrays, in a framework's own layout. Their shapes tell the kind of cell.

        "torch"     weight_ih (GH, D), weight_hh (GH, H)[, bias_ih, bias_hh][, weight_hr]
        "keras"     kernel (D, GH), recurrent_kernel (H, GH)[, bias], with the defaults of Keras 3
        "onnx"      W (directions, GH, D), R (directions, GH, H)[, B[, P]]
        "flax"      input kernel (D, GH), recurrent kernel (H, GH)[, bias[, the bias of hn]], gates side by side
        "equinox"   weight_ih (GH, D), weight_hh (GH, H)[, bias[, bias_n]]
        "haiku"     an LSTM's w (D + H, 4H) and b, as in TensorFlow 1 too; or a GRU's w_i, w_h and b

    The keywords are for choices that the framework leaves open; `reset="after"` is ONNX's `linear_before_reset`.

    >>> import funcrnn as fr, numpy as np
    >>> layer, params = fr.interop.from_arrays("keras", np.ones((3, 24)), np.ones((8, 24)), np.ones(24))
    >>> layer
    gru(8, reset='before')
    """
    choices = Choices(activation=activation, gate_activation=gate_activation, reset=reset)
    if layout not in _LAYOUTS:
        raise Refusal(f"the layout must be one of {', '.join(_LAYOUTS)}; got {layout!r}")
    read, most, names = _LAYOUTS[layout]
    while arrays and arrays[-1] is None:  # a layer without a bias
        arrays = arrays[:-1]
    if not 2 <= len(arrays) <= most:
        raise Refusal(f"the {layout} layout takes the arrays {names}; got {len(arrays)}")
    network = read([as_array(f"array {index}", array) for index, array in enumerate(arrays)], choices)
    choices.check_all_used()
    return to_layer(network)


def _layers(contents: ModelContents, choices: Choices) -> dict[str, tuple[Layer, Params]]:
    networks = contents.networks(choices)
    lost = contents.lost(networks)
    if lost and not networks:
        raise Refusal("; ".join(f"layer {name!r} cannot be read: {why}" for name, why in lost.items()))
    if not networks:
        shown = ", ".join(repr(name[:60]) for name in list(contents.arrays)[:4])
        fix = f" (such as {shown}); for weights under other names, use `tensors` and `from_arrays`"
        if not shown:
            fix = "; save the model's own weights, as a state dict in PyTorch, before quantising or freezing it"
        raise Refusal(f"there is no recurrent layer among its {_counted(len(contents.arrays), 'tensor')}{fix}")
    choices.check_all_used()
    for name, why in lost.items():
        choices.notes[name].append(f"it is left out: {why}")
    return {name: to_layer(network) for name, network in networks.items()}


def _inputs(params: Mapping[str, Any]) -> int:
    return len(params["w"]) if "w" in params else _inputs(next(iter(params.values())))


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
