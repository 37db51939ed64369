"""`save_model` and `load_model`: parameters and architecture in one file."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from typing import Any

from funcrnn.cell import Layer, Params
from funcrnn.compose.members import NamedMembers, entries
from funcrnn.display import describe, printable, shortened
from funcrnn.layers.function import as_layer
from funcrnn.storage import architecture, checkpoint
from funcrnn.storage.checkpoint import Checkpoint, FilePath

_FAULTS = (ValueError, LookupError, TypeError, AttributeError, RecursionError, OverflowError)


def save_model(path: FilePath, layer: Layer | Callable[..., Any], params: Params, *, metadata: Any = None) -> None:
    """Writes a model's architecture, as data, and its parameters to one safetensors file, atomically.

    Of a layer or a function of your own, the file holds the name, and a dataclass's settings, but never the code.
    `metadata` is plain JSON values or arrays, such as a scaler's means; `fr.load(path).metadata` gives it back.

    >>> import funcrnn as fr, jax, jax.numpy as jnp, tempfile
    >>> model = fr.stack(fr.gru(8), fr.last(), fr.affine(1))
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     fr.save_model(f"{folder}/model.safetensors", model, model.init(jax.random.key(0), jnp.ones((5, 3))))
    ...     loaded, params = fr.load_model(f"{folder}/model.safetensors")
    >>> loaded == model
    True
    """
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"`save_model` takes (path, layer, params); received a {type(path).__name__} first.")
    layer = as_layer(layer, "save_model(path, layer, params)")
    if isinstance(params, Checkpoint):
        raise TypeError("`save_model` takes the parameters, and received a whole Checkpoint. Pass its `.result`.")
    if isinstance(layer, NamedMembers):
        entries(layer, dict(layer.members), params, None)  # complains of another model's parameters
    checkpoint.write(path, Checkpoint(params, metadata=metadata), model=architecture.encode(layer))


def load_model(path: FilePath, custom: Mapping[str, Any] | None = None) -> tuple[Layer, Params]:
    """The layer and its parameters, from a file that `save_model` wrote, or `fit` when it was given a model.

    It runs no code from the file, and imports nothing that the file names.

    Args:
        path: The file.
        custom: Your own layers and functions, by name; the error lists those that are needed. For a layer that is a
            dataclass, pass its class. An initialiser of your own may be left out: the layer then has its default one.

    >>> import funcrnn as fr, tempfile
    >>> def double(x):
    ...     return 2 * x
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     fr.save_model(f"{folder}/model.safetensors", fr.stack(double, fr.last()), {})
    ...     fr.load_model(f"{folder}/model.safetensors", custom={"double": double})[0]
    stack(double_0=double, last_0=last())
    """
    if not isinstance(custom, Mapping | None):
        raise TypeError(f'`custom` is a dict by name, such as {{"MyCell": MyCell}}; received {describe(custom)}.')
    saved, _, model = checkpoint.read(path)
    if model is None:
        raise ValueError(
            f"{path} holds parameters and no architecture. Build the model as before, and take its parameters from "
            "`fr.load(path).result`. `fr.save_model` then stores both."
        )
    try:
        return architecture.decode(model, custom or {}), saved.result
    except architecture.MissingCustom as error:
        names = [printable(repr(name)) for name in error.args[0]]
        raise ValueError(
            f"{path} uses {', '.join(names)}: code that is not funcrnn's, and that a file never holds. Pass it in by "
            f"name: `fr.load_model(path, custom={{{', '.join(f'{name}: ...' for name in names)}}})`."
        ) from None
    except _FAULTS as error:
        raise ValueError(_cannot_build(path, error)) from error


def describe_model(path: FilePath, model: Any) -> str:
    try:
        return architecture.shown(model)
    except _FAULTS as error:
        return _cannot_build(path, error)


def _cannot_build(path: FilePath, error: Exception) -> str:
    return f"The model in {path} cannot be built: {shortened(printable(str(error)), 400).rstrip('.')}."
