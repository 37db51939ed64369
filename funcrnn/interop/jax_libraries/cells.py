"""The cells of Flax, Equinox and Haiku. None of the three is imported: a cell is known by its class's name."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from funcrnn.interop.errors import Refusal
from funcrnn.interop.network import recurrence as form
from funcrnn.interop.network.contents import Choices
from funcrnn.interop.network.recurrence import RELU, Recurrence, chosen

FLAX_CELLS = {"SimpleCell": "elman", "GRUCell": "gru", "LSTMCell": "lstm", "OptimizedLSTMCell": "lstm"}
HAIKU_CELLS = ("VanillaRNN", "GRU", "LSTM")
EQUINOX_CELLS = ("GRUCell", "LSTMCell")


def from_cell(cell: Any, params: Any) -> Recurrence:
    owner = cell if isinstance(cell, type) else type(cell)
    if isinstance(cell, type) and not owner.__module__.startswith("haiku"):
        raise Refusal(f"got the class {owner.__name__}; pass a layer that was made from it")
    match owner.__module__.partition(".")[0], owner.__name__:
        case "haiku", name if name in HAIKU_CELLS:
            return from_haiku(cell, params if isinstance(params, Mapping) else {})
        case "flax", name if name in FLAX_CELLS:
            return from_flax(cell, params)
        case "equinox", name if name in EQUINOX_CELLS:
            return from_equinox(cell.weight_ih, cell.weight_hh, cell.bias, getattr(cell, "bias_n", None))
    raise Refusal(
        f"a {owner.__module__}.{owner.__name__} is not a built-in RNN, GRU or LSTM of PyTorch, Keras, Flax, Equinox or "
        "Haiku; pass the cell itself, or run any JAX cell under `fr.unroll` as a function of (params, x, state)"
    )


def packed(w: Any, u: Any, b: Any = None, b_hn: Any = None, **settings: Any) -> Recurrence:
    """From arrays that are in funcrnn's own layout."""
    w, u = np.asarray(w), np.asarray(u)
    kind = form.kind_from_shape("the recurrent matrix", u.shape, gates_axis=1)
    form.expect_shape("the input matrix", w, "D", u.shape[1])
    if b is not None:
        form.expect_shape("the bias", np.asarray(b), u.shape[1])
    if b_hn is not None:
        if kind != "gru" or b is None:
            raise Refusal("only a GRU with a bias has a second bias, for its candidate")
        form.expect_shape("the candidate's recurrent bias", np.asarray(b_hn), len(u))
        b_hn = form.regate(np.asarray(b_hn), "n", "rzn")
    return form.recurrence(form.GATES[kind], w, u, b, b_hn, **settings)


def from_equinox(weight_ih: Any, weight_hh: Any, bias: Any = None, bias_n: Any = None) -> Recurrence:
    return packed(np.transpose(weight_ih), np.transpose(weight_hh), bias, bias_n)


def from_flax_arrays(arrays: list[np.ndarray], choices: Choices) -> Recurrence:
    return choices.with_activations(packed(*arrays))


def from_flax(cell: Any, params: Any) -> Recurrence:
    kind = FLAX_CELLS[type(cell).__name__]
    if getattr(cell, "residual", False):
        raise Refusal("`fr.elman` cannot express residual=True; run the Flax cell itself under `fr.unroll`")
    gates = [""] if kind == "elman" else form.GATES[kind]
    names = [side + gate for side in "ih" for gate in gates]
    if "nnx" in type(cell).__module__:
        names = ["dense_i", "dense_h"] if hasattr(cell, "dense_i") else names
        layers = [_nnx_linear(getattr(cell, "if_" if name == "if" else name)) for name in names]
    else:
        layers = [_own(params, set(names))[name] for name in names]
    w, b = _joined(layers[: len(layers) // 2])
    u, recurrent_b = _joined(layers[len(layers) // 2 :])
    form.expect_shape("the recurrent kernel", u, len(u), len(gates) * len(u))
    form.expect_shape("the input kernel", w, "D", u.shape[1])
    activations = form.activations(kind, chosen(getattr(cell, "gate_fn", "sigmoid")), chosen(cell.activation_fn))
    return form.recurrence(form.GATES[kind], w, u, b, recurrent_b, activations=activations)


def _nnx_linear(linear: Any) -> dict[str, Any]:
    return {"kernel": linear.kernel[...]} | ({"bias": linear.bias[...]} if linear.use_bias else {})


def _joined(layers: list[Any]) -> tuple[np.ndarray, np.ndarray]:
    """Dense layers side by side, with zeros where one has no bias."""
    layers = [{key: jax.tree.leaves(boxed)[0] for key, boxed in layer.items()} for layer in layers]  # `Partitioned`
    kernels = [form.floats(layer["kernel"]) for layer in layers]
    biases = [form.floats(layer.get("bias", 0 * kernel[0])) for layer, kernel in zip(layers, kernels, strict=True)]
    return np.hstack(kernels), np.hstack(biases)


def _own(params: Any, keys: set[str]) -> Mapping[str, Any]:
    """The cell's own parameters, from under any wrappers such as `{"params": ...}`."""
    while isinstance(params, Mapping) and len(params) == 1 and set(params) != keys:
        (params,) = params.values()
    if not isinstance(params, Mapping) or set(params) != keys:
        got = sorted(params) if isinstance(params, Mapping) else type(params).__name__
        raise Refusal(f"`params` must be this one cell's parameters, with the keys {sorted(keys)}; got {got}")
    return params


def from_haiku(cell: Any, params: Mapping[str, Any]) -> Recurrence:
    """`cell` may be the class itself, since an instance can be made only inside `hk.transform`."""
    name = (cell if isinstance(cell, type) else type(cell)).__name__
    if not isinstance(cell, type):
        params = {key: own for key, own in params.items() if f"{key}/".startswith(f"{cell.module_name}/")} or params
    if name == "LSTM":
        own = _own(params, {"w", "b"})
        return from_haiku_arrays(own["w"], own["b"])
    if name == "GRU":
        own = _own(params, {"w_i", "w_h", "b"})
        return from_haiku_arrays(own["w_i"], own["w_h"], own["b"])
    by_layer = {key.rpartition("/")[2]: own for key, own in params.items()}
    own = _own(by_layer if len(by_layer) == len(params) else params, {"linear", "linear_1"})
    first, second = own["linear"], own["linear_1"]
    return packed(first["w"], second["w"], first["b"] + second.get("b", 0), activations=(RELU,))


def from_haiku_arrays(*arrays: Any) -> Recurrence:
    """An LSTM's `w` and `b`, or a GRU's `w_i`, `w_h` and `b`."""
    *matrices, b = map(form.floats, arrays)
    form.expect_shape("b", b, "GH")
    if len(matrices) == 1:
        size = len(b) // 4
        form.expect_shape("b", b, 4 * size)
        form.expect_shape("w", matrices[0], "D + H", 4 * size)
        w, u = matrices[0][:-size], matrices[0][-size:]
        form.expect_shape("the input's part of w", w, "D", 4 * size)
        return form.recurrence("igfo", w, u, b + np.repeat([0, 0, 1, 0], size).astype(b.dtype))
    size = len(b) // 3
    form.expect_shape("b", b, 3 * size)
    form.expect_shape("w_i", matrices[0], "D", 3 * size)
    form.expect_shape("w_h", matrices[1], size, 3 * size)
    # Haiku's z weights the candidate, and 1 − σ(a) = σ(−a).
    signs = np.repeat([-1, 1, 1], size).astype(b.dtype)
    return form.recurrence("zrn", matrices[0] * signs, matrices[1] * signs, b * signs, reset="before")
