"""Live PyTorch modules and state dicts."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from funcrnn.interop.errors import Refusal
from funcrnn.interop.files.source import LazyArray, check_depth
from funcrnn.interop.network.contents import ModelContents
from funcrnn.interop.torch import layout


def contents(model: Any) -> ModelContents:
    if isinstance(model, Mapping):
        return layout.contents(dict(_flattened(model, "", 0)))
    if not hasattr(model, "named_modules"):
        raise Refusal("it is not a module or a state dict; for one layer's bare tensors, use `from_arrays`")
    members = model.named_modules(remove_duplicate=False)
    known = {name: each.nonlinearity for name, each in members if getattr(each, "nonlinearity", "") in ("tanh", "relu")}
    return layout.contents(dict(_flattened(model.state_dict(), "", 0)), known)


def _flattened(tree: Any, prefix: str, depth: int) -> Any:
    check_depth(depth)
    for key, value in tree.items() if isinstance(tree, Mapping) else enumerate(tree):
        if isinstance(value, (Mapping, list, tuple)):
            yield from _flattened(value, f"{prefix}{key}.", depth + 1)
        elif type(value).__name__ == "ScriptObject":  # packed, quantised weights
            yield f"{prefix}{key}", None
        elif hasattr(value, "shape"):
            yield f"{prefix}{key}", LazyArray(as_array, f"{prefix}{key}", value)


def as_array(name: str, value: Any) -> np.ndarray:
    """A copy, so that further training in the other library changes nothing here."""
    if not hasattr(value, "detach"):
        return np.array(value)
    try:
        narrow = str(value.dtype).startswith(("torch.bfloat16", "torch.float8"))
        return np.array((value.float() if narrow else value).numpy(force=True))
    except (TypeError, RuntimeError, ValueError) as error:
        raise Refusal(f"{name!r} must be a dense tensor that holds its values: {error}") from error
